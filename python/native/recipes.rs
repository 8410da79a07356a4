//! A checked recipe, and what it makes of a model.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyString;
use recipe::ParamSpec;
use recipe::internal::embed::{self, GroupValues, HostValue};

use crate::{raise, to_python};

/// A group's keys, each with a number or with TOML.
pub type Settings<'py> = Vec<(String, Bound<'py, PyAny>)>;

pub fn read_group(settings: Settings<'_>) -> PyResult<GroupValues> {
    let read = |value: Bound<'_, PyAny>| match value.is_instance_of::<PyString>() {
        true => value.extract().map(HostValue::Text),
        false => value.extract().map(HostValue::Number),
    };
    settings.into_iter().map(|(key, value)| Ok((key, read(value)?))).collect()
}

pub fn read_groups(groups: Vec<Settings<'_>>) -> PyResult<Vec<GroupValues>> {
    groups.into_iter().map(read_group).collect()
}

pub fn read_specs(specs: &Bound<'_, PyAny>) -> PyResult<Vec<ParamSpec>> {
    embed::specs(pythonize::depythonize(specs)?).map_err(raise)
}

/// A key that differs in a checkpoint, whether the checkpoint's value is used, and the warning.
type Difference = (String, bool, String);

#[pyclass(frozen, module = "recipe_optim._native")]
pub struct Recipe(pub recipe::Recipe);

#[pymethods]
impl Recipe {
    /// The recipe that `__reduce__` wrote down.
    #[new]
    fn new(json: &str) -> PyResult<Self> {
        embed::from_source(json).map(Self).map_err(raise)
    }

    fn __reduce__(&self, py: Python<'_>) -> (Py<PyAny>, (String,)) {
        (py.get_type::<Self>().into_any().unbind(), (embed::source(&self.0),))
    }

    fn __deepcopy__(this: Py<Self>, _memo: &Bound<'_, PyAny>) -> Py<Self> {
        this
    }

    #[staticmethod]
    fn load(path_or_name: PathBuf) -> PyResult<Self> {
        recipe::Recipe::load(path_or_name).map(Self).map_err(raise)
    }

    #[staticmethod]
    fn parse(toml: &str) -> PyResult<Self> {
        recipe::Recipe::parse(toml).map(Self).map_err(raise)
    }

    fn amend(&self, changes: Vec<(String, String)>, steps: Option<u64>) -> PyResult<Self> {
        embed::amend(&self.0, &changes, steps).map(Self).map_err(raise)
    }

    fn describe<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &embed::describe(&self.0).map_err(raise)?)
    }

    fn resolve<'py>(&self, groups: Vec<Settings<'py>>, specs: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        to_python(specs.py(), &embed::resolve(&self.0, &read_groups(groups)?, &read_specs(specs)?).map_err(raise)?)
    }

    fn defaults<'py>(&self, py: Python<'py>, group: Settings<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &embed::defaults(&self.0, &read_group(group)?).map_err(raise)?)
    }

    fn layout<'py>(
        &self,
        groups: Vec<Settings<'py>>,
        specs: &Bound<'py, PyAny>,
        head_dim: Option<usize>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let recipe = embed::host(&self.0, &read_groups(groups)?, false).map_err(raise)?;
        to_python(specs.py(), &embed::layout(&recipe, &read_specs(specs)?, head_dim).map_err(raise)?)
    }

    fn clamp_scale(&self, scale: Option<f64>) -> f64 {
        embed::clamp_scale(&self.0, scale)
    }

    fn edited_rules(&self, saved: BTreeMap<String, String>) -> Vec<String> {
        embed::edited_rules(&self.0, &saved)
    }

    fn reconcile(&self, saved: &str) -> PyResult<(Self, Vec<Difference>)> {
        let (recipe, differences) = embed::reconcile(&self.0, saved).map_err(raise)?;
        Ok((Self(recipe), differences.iter().map(|it| (it.key.clone(), it.is_adopted, it.to_string())).collect()))
    }
}
