//! The commands, with a way back into Python for `recipe run --model`.

use std::ffi::OsString;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use recipe::internal::{PythonHost, main_in_python};

/// `recipe_optim._train.runner.Runner.answer`.
struct Answer(Py<PyAny>);

impl PythonHost for Answer {
    fn answer(&self, request: &str, data: &[u8]) -> Result<(String, Vec<u8>), String> {
        Python::attach(|py| {
            let call = || -> PyResult<_> {
                let reply = self.0.bind(py).call1((request, PyBytes::new(py, data)))?;
                let (reply, data): (String, Bound<'_, PyBytes>) = reply.extract()?;
                Ok((reply, data.as_bytes().to_vec()))
            };
            call().map_err(|error| error.to_string())
        })
    }
}

/// Runs a command line, and gives its exit code.
#[pyfunction]
pub fn main(py: Python<'_>, arguments: Vec<OsString>, answer: Py<PyAny>) -> u8 {
    let host = Answer(answer);
    py.detach(|| main_in_python(&arguments, &host))
}
