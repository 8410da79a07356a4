//! The compiled step.

use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;
use recipe::internal::embed::{self, Allocation, EmbeddedOptimizer, ExternalAllocator};
use recipe::{Device, ErrorKind, Optimizer, Partials};

use crate::finish::finish;
use crate::recipes::{Recipe, Settings, read_group, read_groups, read_specs};
use crate::tensors::Tensors;
use crate::{raise, to_python};

/// The exception of a callback, which is raised in place of the error that it caused.
#[derive(Clone, Default)]
struct Raised(Arc<Mutex<Option<PyErr>>>);

impl Raised {
    fn keep<T>(&self, result: PyResult<T>) -> Option<T> {
        result.map_err(|error| *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(error)).ok()
    }

    fn or(&self, error: recipe::Error) -> PyErr {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take().unwrap_or_else(|| raise(error))
    }
}

/// Adds a stretch of the first of `blocks` over a process group. It runs no Python code, in which a signal could end
/// a step halfway.
fn all_reduce(group: &Bound<'_, PyAny>, blocks: &Bound<'_, PyAny>, partials: &Partials<'_>) -> PyResult<()> {
    let tables = blocks.get_item(0)?;
    let first = (partials.address() - tables.call_method0("data_ptr")?.extract::<u64>()?) / 8;
    let stretch = tables.call_method1("narrow", (0, first, partials.len()))?;
    group.call_method1("allreduce", (vec![stretch],))?.call_method0("wait").map(drop)
}

#[pyclass(module = "recipe_optim._native")]
pub struct Step {
    embedded: EmbeddedOptimizer,
    raised: Raised,
    /// It holds the lent memory, and so is dropped after the optimizer.
    _allocator: ExternalAllocator,
}

#[pymethods]
impl Step {
    /// `lend(is_variables, bytes)` gives an address. `ranks` is this one, their number, their process group,
    /// and a list to which `lend` adds its f64 tensors, the tables first.
    #[new]
    #[expect(clippy::too_many_arguments, reason = "Python passes them by keyword")]
    fn new(
        py: Python<'_>,
        recipe: &Recipe,
        groups: Vec<Settings<'_>>,
        scales: bool,
        specs: &Bound<'_, PyAny>,
        head_dim: Option<usize>,
        gpu: Option<usize>,
        lend: Py<PyAny>,
        ranks: Option<(usize, usize, Py<PyAny>, Py<PyAny>)>,
    ) -> PyResult<Self> {
        let (groups, specs, raised) = (read_groups(groups)?, read_specs(specs)?, Raised::default());
        let (for_lend, for_reduce) = (raised.clone(), raised.clone());
        let allocator = ExternalAllocator(Arc::new(move |block, bytes| {
            let arguments = (matches!(block, Allocation::Variables), bytes);
            for_lend.keep(Python::attach(|py| lend.call1(py, arguments)?.extract(py)))
        }));
        let build = || {
            let device = gpu.map_or(Ok(Device::cpu_with_threads(1)), Device::cuda)?;
            let mut builder = Optimizer::builder(&embed::host(&recipe.0, &groups, scales)?).device(&device);
            if let Some(rows) = head_dim {
                builder = builder.head_dim(rows);
            }
            if let Some((rank, count, group, blocks)) = ranks {
                builder = builder.sharded(rank, count, move |partials: &mut Partials<'_>| {
                    let called = Python::attach(|py| all_reduce(group.bind(py), blocks.bind(py), partials));
                    for_reduce.keep(called).ok_or_else(|| "it raised an exception".into())
                });
            }
            // SAFETY: the package lends whole tensors, which the callback keeps alive.
            unsafe { EmbeddedOptimizer::new(builder, allocator.clone(), &specs) }
        };
        let embedded = py.detach(build).map_err(|error| raised.or(error))?;
        Ok(Self { embedded, raised, _allocator: allocator })
    }

    fn offsets<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &self.embedded.offsets())
    }

    fn setting_offsets(&self, group: usize, key: &str) -> Vec<usize> {
        self.embedded.setting_offsets(group, key)
    }

    fn point(&mut self, tensor: usize, addresses: Vec<u64>) -> PyResult<()> {
        self.embedded.point(tensor, &addresses).map_err(raise)
    }

    fn set_group(&mut self, group: usize, settings: Settings<'_>) -> PyResult<bool> {
        self.embedded.set_group(group, &read_group(settings)?).map_err(raise)
    }

    fn set_recipe(&mut self, recipe: &Recipe, groups: Vec<Settings<'_>>, scales: bool) -> PyResult<bool> {
        let groups = read_groups(groups)?;
        embed::host(&recipe.0, &groups, scales).and_then(|recipe| self.embedded.set_recipe(recipe)).map_err(raise)
    }

    fn resume(&mut self, clock: u64, stalls: u64) {
        self.embedded.resume(clock, stalls);
    }

    fn flush(&mut self, stream: usize) -> PyResult<()> {
        // SAFETY: the package passes torch's current stream, and torch never destroys one.
        unsafe { self.embedded.flush(stream) }.map_err(raise)
    }

    /// Takes a step, [finishes](finish) the actions that complete it, and gives any new warnings.
    #[pyo3(signature = (tensors, stream, threads, then = vec![]))]
    fn run(
        &mut self,
        py: Python<'_>,
        tensors: &mut Tensors,
        stream: usize,
        threads: usize,
        then: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<Vec<String>> {
        // SAFETY: the package has checked the tensors, and `tensors` keeps the gradients alive. On a GPU
        // torch reuses their memory only after what is queued on the stream.
        let result = py.detach(|| unsafe { self.embedded.step(&tensors.addresses, stream, threads) });
        tensors.held.clear();
        // A stall is reported after the call's work, and on a GPU that call may have been applied.
        if result.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Stalled) {
            finish(py, then)?;
        }
        result.map_err(|error| self.raised.or(error))?;
        Ok(self.embedded.optimizer().take_warnings())
    }

    fn flag_warnings(&self, values: Vec<f64>) -> PyResult<Vec<String>> {
        self.embedded.flag_warnings(&values).map_err(raise)
    }

    /// Raises for a stall that no step has reported yet.
    fn check_stall(&mut self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.embedded.optimizer().stats()).map(drop).map_err(raise)
    }
}
