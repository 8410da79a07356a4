//! `recipe_optim._native`. It is private: the package checks every tensor before its address gets here.

mod collectives;
mod finish;
mod hints;
mod layout;
mod recipes;
mod step;
mod tensors;
mod threads;
mod training;
mod variables;
mod watch;

use pyo3::prelude::*;
use recipe::ErrorKind;
use recipe::internal::embed;
use recipe::internal::ir::{Extra, Outcome};

pyo3::import_exception!(recipe_optim.errors, RecipeError);
pyo3::import_exception!(recipe_optim.errors, ParameterError);
pyo3::import_exception!(recipe_optim.errors, StalledError);
pyo3::import_exception!(recipe_optim.errors, DeviceError);

fn raise(error: recipe::Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Parameter | ErrorKind::Checkpoint => ParameterError::new_err(message),
        ErrorKind::Stalled => StalledError::new_err(message),
        ErrorKind::Device | ErrorKind::Io => DeviceError::new_err(message),
        _ => RecipeError::new_err(message),
    }
}

fn to_python<'py>(py: Python<'py>, value: &impl serde::Serialize) -> PyResult<Bound<'py, PyAny>> {
    Ok(pythonize::pythonize(py, value)?)
}

/// Converts between fp32 values and a format of two parts, all of them dense and on the host.
#[pyfunction]
fn convert(encode: bool, types: [String; 3], parts: [u64; 2], values: u64, size: [usize; 2]) -> PyResult<()> {
    // SAFETY: the package passes the addresses of tensors whose types and shapes it has checked.
    unsafe { embed::convert(encode, types.each_ref().map(String::as_str), parts, values, size) }.map_err(raise)
}

/// Zeroes blocks of host memory that have not been touched yet, each an address and a length.
#[pyfunction]
fn zero_new(py: Python<'_>, blocks: Vec<(usize, usize)>, threads: usize) {
    // SAFETY: the package passes dense tensors that it has just made.
    py.detach(|| threads::on_torch_threads(threads, || unsafe { embed::zero_new(&blocks, threads) }));
}

/// Refuses to offload more than the host has room for.
#[pyfunction]
fn require_host_memory(bytes: u64) -> PyResult<()> {
    embed::require_host_memory(bytes).map_err(raise)
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("HISTORY", embed::HISTORY)?;
    module.add("APPLIED", Outcome::Applied.code())?;
    module.add("OVERFLOW", Outcome::Overflow.code())?;
    module.add("CLIP_STARTED", recipe::internal::front::lower::CLIP_STARTED)?;
    module.add("SCALE_SUFFIX", Extra::Scale.suffix())?;
    module.add("REMAINDER_SUFFIX", Extra::Remainder.suffix())?;
    module.add("GROUPED_FORMATS", to_python(module.py(), &embed::grouped_formats())?)?;
    module.add("REMAINDER_TYPES", embed::remainder_types())?;
    module.add_function(wrap_pyfunction!(finish::finish, module)?)?;
    module.add_function(wrap_pyfunction!(variables::check_variable, module)?)?;
    module.add_function(wrap_pyfunction!(variables::check_variables, module)?)?;
    module.add_class::<variables::VariableNames>()?;
    module.add_class::<recipes::Recipe>()?;
    module.add_class::<step::Step>()?;
    module.add_class::<tensors::Tensors>()?;
    module.add_class::<watch::ChangeDetector>()?;
    module.add_function(wrap_pyfunction!(training::main, module)?)?;
    module.add_function(wrap_pyfunction!(require_host_memory, module)?)?;
    module.add_function(wrap_pyfunction!(threads::use_openmp, module)?)?;
    module.add_function(wrap_pyfunction!(convert, module)?)?;
    module.add_function(wrap_pyfunction!(zero_new, module)?)
}
