//! The run's variables: their statistics, and their form in a state dict.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict};
use recipe::internal::embed::{self, SavedValue, SavedVariables};

use crate::recipes::Recipe;
use crate::{ParameterError, raise, to_python};

#[pyclass(frozen, module = "recipe_optim._native")]
pub struct VariableNames(embed::VariableNames);

fn saved_value(value: &Bound<'_, PyAny>) -> SavedValue {
    let number = value.extract().ok().filter(|_| !value.is_instance_of::<PyBool>()).map(SavedValue::Number);
    number
        .or_else(|| value.extract().ok().map(SavedValue::Tensor))
        .unwrap_or_else(|| SavedValue::Other(value.to_string()))
}

fn from_dict(saved: &Bound<'_, PyDict>) -> SavedVariables {
    saved.iter().map(|(name, value)| (name.to_string(), saved_value(&value))).collect()
}

fn to_dict(py: Python<'_>, saved: SavedVariables) -> PyResult<Bound<'_, PyDict>> {
    let dict = PyDict::new(py);
    saved.iter().try_for_each(|(name, value)| dict.set_item(name, to_python(py, value)?))?;
    Ok(dict)
}

impl VariableNames {
    /// `values` must be one or more whole rows.
    fn check(&self, values: &[f64]) -> PyResult<()> {
        let is_whole = !values.is_empty() && values.len().is_multiple_of(self.0.variables.len());
        is_whole.then_some(()).ok_or_else(|| ParameterError::new_err("these are not the values of these variables"))
    }
}

#[pymethods]
impl VariableNames {
    #[new]
    fn new(variables: Vec<String>, tensors: Vec<String>) -> Self {
        Self(embed::VariableNames { variables, tensors })
    }

    fn stats<'py>(&self, py: Python<'py>, values: Vec<f64>) -> PyResult<Bound<'py, PyAny>> {
        self.check(&values)?;
        to_python(py, &embed::stats(&values, &self.0))
    }

    /// The rows of the variables and their history that are in use, oldest first.
    fn history(&self, values: Vec<f64>) -> PyResult<Vec<Vec<f64>>> {
        self.check(&values)?;
        Ok(embed::history(&values, &self.0).into_iter().map(<[f64]>::to_vec).collect())
    }

    fn export<'py>(&self, py: Python<'py>, values: Vec<f64>) -> PyResult<Bound<'py, PyDict>> {
        to_dict(py, self.0.export(&values))
    }

    /// The values for these names. With a recipe they are those with which a saved run goes on under it.
    fn values(&self, saved: &Bound<'_, PyDict>, recipe: Option<&Recipe>) -> Vec<f64> {
        let saved = from_dict(saved);
        recipe.map_or_else(|| self.0.import(&saved), |recipe| self.0.resume(&saved, &recipe.0))
    }

    fn after_foreign_steps<'py>(&self, py: Python<'py>, values: Vec<f64>, steps: f64) -> PyResult<Bound<'py, PyDict>> {
        self.check(&values)?;
        to_dict(py, self.0.after_foreign_steps(&values, steps))
    }
}

#[pyfunction]
pub fn check_variables(saved: &Bound<'_, PyDict>) -> PyResult<()> {
    embed::check_variables(&from_dict(saved)).map_err(raise)
}

#[pyfunction]
pub fn check_variable(name: &str, label: &str, value: &Bound<'_, PyAny>) -> PyResult<()> {
    embed::check_variable(name, label, &saved_value(value)).map_err(raise)
}
