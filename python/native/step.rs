//! The compiled step.

use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;
use recipe::internal::embed::{self, Allocation, EmbeddedOptimizer, ExternalAllocator};
use recipe::{Device, ErrorKind, Optimizer, Partials, Transfers};

use crate::collectives::{Ranks, all_reduce, all_to_all};
use crate::finish::finish;
use crate::recipes::{Recipe, Settings, read_group, read_groups, read_specs};
use crate::tensors::Tensors;
use crate::threads::on_torch_threads;
use crate::watch::ChangeDetector;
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

#[pyclass(module = "recipe_optim._native")]
pub struct Step {
    embedded: EmbeddedOptimizer,
    raised: Raised,
    /// It holds the lent memory, and so is dropped after the optimizer.
    _allocator: ExternalAllocator,
    /// Likewise, what keeps the state alive for a commit that is still running.
    #[pyo3(set)]
    kept: Vec<Py<PyAny>>,
}

#[pymethods]
impl Step {
    /// `lend(is_variables, bytes)` gives an address.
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
        ranks: Option<Ranks>,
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
            if let Some(ranks) = ranks.map(Arc::new) {
                let (own, raised) = (ranks.clone(), for_reduce.clone());
                builder = builder.all_to_all(move |transfers: &mut Transfers<'_>| {
                    let called = Python::attach(|py| all_to_all(py, &own, transfers));
                    raised.keep(called).ok_or_else(|| "it raised an exception".into())
                });
                builder = builder.sharded(ranks.0, ranks.1, move |partials: &mut Partials<'_>| {
                    let called = Python::attach(|py| all_reduce(py, &ranks, partials));
                    for_reduce.keep(called).ok_or_else(|| "it raised an exception".into())
                });
            }
            // SAFETY: the package lends whole tensors, which the callback keeps alive.
            unsafe { EmbeddedOptimizer::new(builder, allocator.clone(), &specs) }
        };
        let embedded = py.detach(build).map_err(|error| raised.or(error))?;
        Ok(Self { embedded, raised, _allocator: allocator, kept: vec![] })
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

    fn warnings(&self) -> Vec<String> {
        self.embedded.warnings().to_vec()
    }

    fn resume(&mut self, clock: u64, stalls: u64) {
        self.embedded.resume(clock, stalls);
    }

    fn flush(&mut self, py: Python<'_>, stream: usize) -> PyResult<()> {
        // SAFETY: the package passes torch's current stream, and torch never destroys one.
        py.detach(|| unsafe { self.embedded.flush(stream) }).map_err(raise)
    }

    /// Takes a step, [finishes](finish) the actions that complete it, and gives any new warnings. With `step.eager`,
    /// the count of previews that it has used is appended to `previewed`.
    #[pyo3(signature = (tensors, stream, threads, then = vec![], previewed = None))]
    fn run(
        &mut self,
        py: Python<'_>,
        tensors: &mut Tensors,
        stream: usize,
        threads: usize,
        then: Vec<Bound<'_, PyAny>>,
        previewed: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Vec<String>> {
        // SAFETY: the package has checked the tensors, and `tensors` keeps the gradients alive. On a GPU
        // torch reuses their memory only after what is queued on the stream.
        let step = || unsafe { self.embedded.step(&tensors.addresses, stream, threads) };
        let result = py.detach(|| on_torch_threads(threads, step));
        tensors.fetch_versions();
        tensors.held.clear();
        // A stall is reported after the call's work, and on a GPU that call may have been applied.
        if result.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Stalled) {
            previewed
                .map(|counts| counts.call_method1("append", (self.embedded.optimizer().previewed(),)))
                .transpose()?;
            finish(py, then)?;
        }
        result.map_err(|error| self.raised.or(error))?;
        Ok(self.embedded.optimizer().take_warnings())
    }

    /// Checks, collects and [runs](Self::run) in one call. It gives None, and has done nothing,
    /// if one of the `watches` has seen a change or a gradient cannot be read where it lies.
    fn run_if_intact(
        &mut self,
        py: Python<'_>,
        watches: [PyRef<'_, ChangeDetector>; 2],
        tensors: &mut Tensors,
        stream: usize,
        threads: usize,
        then: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<Option<Vec<String>>> {
        let is_ready = watches.into_iter().all(|watch| watch.intact(py)) && tensors.collect(py, None)?.is_empty();
        is_ready.then(|| self.run(py, tensors, stream, threads, then, None)).transpose()
    }

    /// Hands over the gradient of the n-th trained tensor, whose position `tensors` has collected, and finishes `then`.
    #[expect(clippy::too_many_arguments, reason = "it is one call, so that no interrupt can divide it")]
    fn offer(
        &mut self,
        py: Python<'_>,
        tensors: &mut Tensors,
        place: [usize; 2],
        stream: usize,
        threads: usize,
        is_last: bool,
        then: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let [n, position] = place;
        let param =
            *tensors.addresses.get(position).ok_or_else(|| crate::ParameterError::new_err("no such position"))?;
        let result = py.detach(|| {
            self.embedded.set_threads(threads)?;
            // SAFETY: as in `run`. The package keeps a gradient alive until it has landed.
            on_torch_threads(threads, || unsafe { self.embedded.optimizer().offer(n, param, stream, is_last) })
        });
        tensors.held.clear();
        result.map_err(|error| self.raised.or(error))?;
        finish(py, then)
    }

    fn land(&mut self, py: Python<'_>, is_end: bool) -> PyResult<usize> {
        py.detach(|| self.embedded.optimizer().land(is_end)).map_err(raise)
    }

    fn drop_gradients(&mut self, py: Python<'_>, tensors: Vec<usize>) -> PyResult<()> {
        py.detach(|| self.embedded.optimizer().drop_gradients(&tensors)).map_err(raise)
    }

    /// The address of the host's sum of a tensor's released gradients. With `adopt`, the package fills it in.
    fn held_gradient(&mut self, py: Python<'_>, n: usize, adopt: bool) -> PyResult<Option<u64>> {
        let held = py.detach(|| self.embedded.optimizer().held_gradient(n, adopt)).map_err(raise)?;
        Ok(held.map(|span| span.address))
    }

    /// Waits for the commit. With `may_write`, the next step also notices a write to the state.
    fn wait(&mut self, py: Python<'_>, may_write: bool) -> PyResult<()> {
        let optimizer = self.embedded.optimizer();
        // SAFETY: `kept` holds the state.
        py.detach(|| if may_write { unsafe { optimizer.expose_state() } } else { optimizer.wait_for_commit() })
            .map_err(raise)
    }

    fn is_half_done(&mut self) -> bool {
        self.embedded.optimizer().is_half_done()
    }

    fn refuse_half_a_step(&mut self, what: &str) -> PyResult<()> {
        self.embedded.optimizer().refuse_half_a_step(what).map_err(raise)
    }

    fn flag_warnings(&self, values: Vec<f64>) -> PyResult<Vec<String>> {
        self.embedded.flag_warnings(&values).map_err(raise)
    }

    /// Raises for a stall that no step has reported yet.
    fn check_stall(&mut self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.embedded.optimizer().stats()).map(drop).map_err(raise)
    }
}
