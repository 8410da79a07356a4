//! A checked recipe, and what it makes of a model. Structured values cross as JSON.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use recipe::internal::embed;

use crate::raise;

pub type Settings = Vec<(String, String)>;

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

    fn amend(&self, changes: Settings, steps: Option<u64>) -> PyResult<Self> {
        embed::amend(&self.0, &changes, steps).map(Self).map_err(raise)
    }

    fn describe(&self) -> PyResult<String> {
        Ok(embed::describe(&self.0).map_err(raise)?.to_string())
    }

    fn resolve(&self, groups: Vec<Settings>, specs: &str) -> PyResult<String> {
        let resolved = embed::specs(specs).and_then(|specs| embed::resolve(&self.0, &groups, &specs));
        Ok(resolved.map_err(raise)?.to_string())
    }

    fn defaults(&self, group: Settings) -> PyResult<String> {
        Ok(embed::defaults(&self.0, &group).map_err(raise)?.to_string())
    }

    fn layout(&self, groups: Vec<Settings>, specs: &str, head_dim: Option<usize>) -> PyResult<String> {
        let layout = || embed::layout(&embed::host(&self.0, &groups, false)?, &embed::specs(specs)?, head_dim);
        Ok(layout().map_err(raise)?.to_string())
    }

    fn edited_rules(&self, saved: BTreeMap<String, String>) -> Vec<String> {
        embed::edited_rules(&self.0, &saved)
    }

    fn reconcile(&self, saved: &str) -> PyResult<(Self, Vec<Difference>)> {
        let (recipe, differences) = embed::reconcile(&self.0, saved).map_err(raise)?;
        Ok((Self(recipe), differences.iter().map(|it| (it.key.clone(), it.is_adopted, it.to_string())).collect()))
    }
}
