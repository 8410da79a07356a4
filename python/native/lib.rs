//! `recipe_optim._native`. It is private: the package checks every tensor before its address gets here.

mod recipes;
mod step;
mod tensors;
mod training;
mod watch;

use pyo3::prelude::*;
use recipe::ErrorKind;
use recipe::internal::hosted;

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

/// Converts between fp32 values and a format of two parts, all of them dense and on the host.
#[pyfunction]
fn convert(encode: bool, types: [String; 2], parts: [u64; 2], values: u64, size: [usize; 2]) -> PyResult<()> {
    // SAFETY: the package passes the addresses of tensors whose types and shapes it has checked.
    unsafe { hosted::convert(encode, [&types[0], &types[1]], parts, values, size) }.map_err(raise)
}

/// Asks for huge pages under host memory that has not been touched yet.
#[pyfunction]
fn ask_for_huge_pages(address: usize, bytes: usize) {
    hosted::ask_for_huge_pages(address, bytes);
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("HISTORY", hosted::HISTORY)?;
    module.add_class::<recipes::Recipe>()?;
    module.add_class::<step::Step>()?;
    module.add_class::<tensors::Tensors>()?;
    module.add_class::<watch::Watch>()?;
    module.add_function(wrap_pyfunction!(training::main, module)?)?;
    module.add_function(wrap_pyfunction!(convert, module)?)?;
    module.add_function(wrap_pyfunction!(ask_for_huge_pages, module)?)
}
