//! Makes several changes as one. Python can be interrupted between any two of its lines, and this code cannot.

use pyo3::exceptions::PyException;
use pyo3::prelude::*;

/// Calls each action until it returns, and only then raises the first exception. Actions must be idempotent.
///
/// A signal handler may raise anything, so an ordinary exception counts as the action's own only when it comes twice.
#[pyfunction]
pub fn finish(py: Python<'_>, actions: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
    let mut first = None;
    for action in actions {
        let mut failures = 0;
        while failures < 2
            && let Err(error) = action.call0()
        {
            failures += u8::from(error.is_instance_of::<PyException>(py));
            first.get_or_insert(error);
        }
    }
    first.map_or(Ok(()), Err)
}
