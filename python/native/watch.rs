//! Notices, at each step and in little time, that the user has changed something that was checked before.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString};
use pyo3::{PyTraverseError, PyVisit, ffi};

use crate::hints::{Hint, fetch_ahead};
use crate::layout::Layout;

/// What was seen in an object. Objects are held, so that no other can take their identity.
enum Seen {
    /// A list's items, or a dict's keys and values in turn.
    Contents(Vec<Py<PyAny>>),
    Attribute(Py<PyString>, Py<PyAny>),
    Tensor(Layout, u64),
}

#[pyclass(module = "recipe_optim._native")]
#[derive(Default)]
pub struct ChangeDetector(Vec<(Py<PyAny>, Seen)>, Vec<Hint>);

/// Whether a list or a dict holds these very objects.
fn holds(container: &Bound<'_, PyAny>, seen: &[Py<PyAny>]) -> bool {
    if let Ok(list) = container.cast::<PyList>() {
        return list.len() == seen.len() && list.iter().zip(seen).all(|(item, seen)| item.is(seen));
    }
    let (mut position, mut key, mut value) = (0, std::ptr::null_mut(), std::ptr::null_mut());
    let mut pairs = seen.chunks(2);
    // SAFETY: `contents` takes only lists and dicts, and the pointers are only compared.
    while unsafe { ffi::PyDict_Next(container.as_ptr(), &mut position, &mut key, &mut value) } != 0 {
        if pairs.next().is_none_or(|pair| (pair[0].as_ptr(), pair[1].as_ptr()) != (key, value)) {
            return false;
        }
    }
    pairs.next().is_none()
}

#[pymethods]
impl ChangeDetector {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Watches which objects a list or a dict holds.
    fn contents(&mut self, container: Bound<'_, PyAny>) -> PyResult<()> {
        let seen: Vec<_> = match container.cast::<PyList>() {
            Ok(list) => list.iter().map(Bound::unbind).collect(),
            Err(_) => container.cast::<PyDict>()?.iter().flat_map(<[_; 2]>::from).map(Bound::unbind).collect(),
        };
        self.1.push(Hint::contents(&container, &seen));
        self.0.push((container.unbind(), Seen::Contents(seen)));
        Ok(())
    }

    /// Watches which object an attribute is.
    fn attribute(&mut self, object: Bound<'_, PyAny>, name: &str) -> PyResult<()> {
        let name = PyString::intern(object.py(), name);
        let value = object.getattr(&name)?;
        self.1.push(Hint::object(&object));
        self.0.push((object.unbind(), Seen::Attribute(name.unbind(), value.unbind())));
        Ok(())
    }

    /// Watches a tensor's address, type, device, shape and strides.
    fn tensor(&mut self, tensor: Bound<'_, PyAny>) -> PyResult<()> {
        let (layout, address) = Layout::of(&tensor)?;
        self.1.push(Hint::layout(&tensor));
        self.0.push((tensor.unbind(), Seen::Tensor(layout, address)));
        Ok(())
    }

    /// Whether all of it is as it was.
    pub fn intact(&self, py: Python<'_>) -> bool {
        let items = self.0.iter().enumerate().inspect(|&(n, _)| fetch_ahead(&self.1, n));
        items.map(|(_, item)| item).all(|(object, seen)| match seen {
            Seen::Contents(seen) => holds(object.bind(py), seen),
            Seen::Attribute(name, seen) => object.bind(py).getattr(name).is_ok_and(|value| value.is(seen)),
            Seen::Tensor(layout, address) => layout.address(object.bind(py)) == Some(*address),
        })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        for (object, seen) in &self.0 {
            visit.call(object)?;
            match seen {
                Seen::Contents(objects) => objects.iter().try_for_each(|object| visit.call(object))?,
                Seen::Attribute(_, value) => visit.call(value)?,
                Seen::Tensor(..) => {}
            }
        }
        Ok(())
    }

    fn __clear__(&mut self) {
        self.0.clear();
    }
}
