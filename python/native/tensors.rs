//! Collects a step's gradients.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit, intern};
use recipe::RawParam;

use crate::hints::{Hint, fetch_ahead};
use crate::layout::{Layout, is_negated};

/// A parameter whose gradient is looked up at each step.
struct GradSource {
    position: usize,
    param: Py<PyAny>,
    value: u64,
    /// What a gradient must be like to be read where it lies.
    layout: Layout,
    /// A DTensor's placements.
    placements: Option<Py<PyAny>>,
}

/// The addresses that a step gets.
#[pyclass(module = "recipe_optim._native")]
pub struct Tensors {
    pub addresses: Vec<RawParam>,
    /// This step's gradients.
    pub held: Vec<Py<PyAny>>,
    sources: Vec<GradSource>,
    /// For each source's parameter, and for its last gradient, whose place the next one often takes.
    hints: [Vec<Hint>; 2],
    /// The types of tensor that hold their own elements.
    plain: Py<PyTuple>,
}

impl GradSource {
    /// The address of a gradient that needs no staging.
    fn in_place(&self, grad: &Bound<'_, PyAny>, plain: &Bound<'_, PyTuple>) -> Option<u64> {
        let py = grad.py();
        let local = match &self.placements {
            None => grad.clone(),
            Some(placements) => {
                grad.getattr(intern!(py, "placements")).ok()?.eq(placements).ok()?.then_some(())?;
                grad.getattr(intern!(py, "_local_tensor")).ok()?
            }
        };
        plain.iter_borrowed().any(|kind| kind.as_ptr() == local.get_type_ptr().cast()).then_some(())?;
        // A negated view has the address and the layout of what it negates.
        (!is_negated(&local)?).then_some(())?;
        self.layout.address(&local).filter(|&address| address != self.value && !may_be_freed(&local, address))
    }
}

/// Once a storage is freed, a tensor's address is just its offset there. No storage holds a terabyte.
fn may_be_freed(tensor: &Bound<'_, PyAny>, address: u64) -> bool {
    let offset = || tensor.call_method0(intern!(tensor.py(), "storage_offset"))?.extract::<u64>();
    address < 1 << 40 && offset().is_ok_and(|offset| address <= 4 * offset)
}

impl Tensors {
    /// Asks for the parameters' versions, which a step has pushed out of the cache.
    pub fn fetch_versions(&self) {
        self.hints[0].iter().for_each(Hint::fetch);
    }
}

#[pymethods]
impl Tensors {
    #[new]
    fn new(count: usize, plain: Py<PyTuple>) -> Self {
        Self {
            addresses: vec![RawParam::new(0, None); count],
            held: vec![],
            sources: vec![],
            hints: Default::default(),
            plain,
        }
    }

    /// Gives a parameter's addresses. A gradient's is 0 if there is none.
    fn lend(&mut self, position: usize, value: u64, grad: u64) -> PyResult<()> {
        let slot = self.addresses.get_mut(position);
        *slot.ok_or_else(|| crate::ParameterError::new_err("no such position"))? = RawParam::new(value, Some(grad));
        Ok(())
    }

    /// From now on, `collect` lends `value` and this parameter's gradient. That must be laid out as
    /// `value` is, and have the type of `kind`.
    fn follow(
        &mut self,
        position: usize,
        param: Py<PyAny>,
        value: &Bound<'_, PyAny>,
        kind: &Bound<'_, PyAny>,
        placements: Option<Py<PyAny>>,
    ) -> PyResult<()> {
        let (layout, value) = Layout::of(value)?;
        let layout = layout.with_type_of(&Layout::of(kind)?.0);
        self.lend(position, value, 0)?;
        self.hints.iter_mut().for_each(|hints| hints.push(Hint::autograd(param.bind(kind.py()))));
        self.sources.push(GradSource { position, param, value, layout, placements });
        Ok(())
    }

    /// Lends the gradients that can be read where they lie, and gives the positions of the others. With `only`, it
    /// looks at the parameter in that position alone.
    #[pyo3(signature = (only = None))]
    pub fn collect(&mut self, py: Python<'_>, only: Option<usize>) -> PyResult<Vec<usize>> {
        let mut others = Vec::new();
        self.held.clear();
        let sources = match only {
            None => 0..self.sources.len(),
            Some(position) => {
                let found = self.sources.binary_search_by_key(&position, |source| source.position);
                found.map_or(0..0, |n| n..n + 1)
            }
        };
        for n in sources {
            self.hints.iter().for_each(|hints| fetch_ahead(hints, n));
            let source = &self.sources[n];
            let grad = source.param.bind(py).getattr(intern!(py, "grad"))?;
            let address = if grad.is_none() { Some(0) } else { source.in_place(&grad, self.plain.bind(py)) };
            if address.is_none() {
                others.push(source.position);
            }
            self.addresses[source.position] = RawParam::new(source.value, address);
            self.hints[1][n] = Hint::layout(&grad);
            self.held.push(grad.unbind());
        }
        Ok(others)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.sources.iter().map(|source| &source.param).chain(&self.held).try_for_each(|object| visit.call(object))
    }

    fn __clear__(&mut self) {
        (self.sources, self.held) = (vec![], vec![]);
    }
}
