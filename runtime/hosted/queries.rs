//! What a framework asks about a recipe and a model, in JSON. None of it needs a device.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::dtype;
use crate::compiler::front::{self, Binding, Fusion, Host, HostGroup, ParamSpec, Recipe, lower};
use crate::compiler::ir::Level;
use crate::compiler::plan::{Layout, Plan};
use crate::runtime::resume;
use crate::runtime::workspace::{self, Part};
use crate::{Error, ErrorKind, Result};

/// Keys and values of each of the framework's groups.
pub type Groups = [Vec<(String, String)>];

#[derive(Deserialize)]
struct Spec {
    label: String,
    names: Vec<String>,
    shape: Vec<usize>,
    dtype: String,
    grad_dtype: String,
    group: usize,
    shard: Option<[usize; 2]>,
    copies: usize,
}

fn read<T: DeserializeOwned>(json: &str, what: &str) -> Result<T> {
    serde_json::from_str(json)
        .map_err(|cause| Error::new(ErrorKind::Parameter, format!("{what} is unreadable: {cause}")))
}

/// Reads a JSON list of parameters.
pub fn specs(json: &str) -> Result<Vec<ParamSpec>> {
    let specs: Vec<Spec> = read(json, "the list of parameters")?;
    let convert = |Spec { label, names, shape, dtype: own, grad_dtype, group, shard, copies }| {
        let (dtype, grad, shard) = (dtype(&own)?, dtype(&grad_dtype)?, shard.map(|[start, end]| start..end));
        Ok(ParamSpec { names, shape, dtype, grad, shard, copies, label: Some(label), group })
    };
    specs.into_iter().map(convert).collect()
}

fn host_groups(groups: &Groups) -> Result<Vec<HostGroup>> {
    groups.iter().map(|group| HostGroup::new(group)).collect()
}

/// A recipe with all of these changes, for a run of this length.
pub fn amend(recipe: &Recipe, changes: &[(String, String)], steps: Option<u64>) -> Result<Recipe> {
    let recipe = recipe.with_all(changes.iter().map(|(key, value)| (key.as_str(), value.as_str())))?;
    steps.map_or(Ok(recipe.clone()), |steps| recipe.for_steps(steps))
}

/// A recipe's resolved tables, its rules' texts, the keys that a group may have, and every variable that
/// a model may give it.
pub fn describe(recipe: &Recipe) -> Result<Value> {
    let classes = front::foreseen(recipe)?;
    let hypers = classes.iter().flat_map(|class| &class.bound.rule.hypers).map(|hyper| hyper.name.text());
    Ok(json!({
        "name": recipe.name(),
        "tables": recipe.to_json(),
        "rules": recipe.rule_texts(),
        "hypers": hypers.chain([front::LR_SCALE]).collect::<Vec<_>>(),
        "variables": lower::step(recipe, &classes, Fusion::Fused)?.variables,
    }))
}

/// The rule and the settings that each parameter gets, with the recipe's `[[group]]`s applied last.
pub fn resolve(recipe: &Recipe, groups: &Groups, specs: &[ParamSpec]) -> Result<Value> {
    let recipe = recipe.hosted(Host { groups: host_groups(groups)?, ..Host::default() });
    let (choices, chosen) = front::choose(&recipe, specs)?;
    let choice = |choice: &front::Choice| json!({ "rule": choice.bound.rule.name.text(), "frozen": choice.frozen, "settings": choice.settings() });
    Ok(json!({ "choices": choices.iter().map(choice).collect::<Value>(), "chosen": chosen }))
}

/// The settings of a parameter in this group that no `[[group]]` selects.
pub fn defaults(recipe: &Recipe, group: &[(String, String)]) -> Result<Value> {
    let choice = recipe.base.choose(&[], &[], recipe.steps(), &Host::default(), 0)?;
    Ok(choice.with(&HostGroup::new(group)?, recipe.steps())?.settings())
}

/// The recipe with the framework's groups applied last. With `scales`, the framework has the scaler.
pub fn host(recipe: &Recipe, groups: &Groups, scales: bool) -> Result<Recipe> {
    Ok(recipe.hosted(Host { groups: host_groups(groups)?, groups_win: true, scales }))
}

/// What a recipe from [`host`] makes of a model: the state that each trained tensor needs, the run's
/// variables, warnings and an explanation.
pub fn layout(recipe: &Recipe, specs: &[ParamSpec], head_dim: Option<usize>) -> Result<Value> {
    let binding = Binding::new(recipe, specs, head_dim)?;
    let program = lower::step(recipe, &binding.classes, Fusion::Fused)?;
    let is_sharded = specs.iter().any(|spec| spec.shard.is_some());
    let plan = Plan::for_ranks(&program, is_sharded.then_some(1));
    let tensor = |tensor: &front::Tensor| {
        let Layout { arrays, uses, .. } = &plan.layouts[tensor.variant];
        let part = |Part { array: index, index: part, name, dtype, shape, .. }| {
            let array = &arrays[index];
            let per = if part == 1 && array.format.is_grouped() { "group" } else { array.level.noun() };
            let resets = array.is_optimizer_state(index);
            json!({ "name": name, "dtype": dtype.to_string(), "shape": shape, "per": per, "resets": resets })
        };
        let parts: Value = workspace::parts(tensor, arrays, |_| 0..0).into_iter().map(part).collect();
        let by_row = uses[Level::Row as usize] || uses[Level::Block as usize];
        json!({ "position": tensor.position, "parts": parts, "by_row": by_row })
    };
    Ok(json!({
        "tensors": binding.tensors.iter().map(tensor).collect::<Value>(),
        "variables": plan.variables,
        "searches": lower::threshold_search(recipe, &program).is_some(),
        "warnings": binding.warnings,
        "explanation": format!("{plan}\n{}", binding.explain(specs)),
    }))
}

/// The recipe with the numbers of the tables that a checkpoint holds, and a warning for each difference.
pub fn reconcile(recipe: &Recipe, saved: &str) -> Result<(Recipe, Vec<String>)> {
    let (adopted, warnings) = resume::reconcile(recipe, &read(saved, "the checkpoint's recipe")?, |_| Some(()));
    Ok((adopted.map_or(recipe.clone(), |adopted| adopted.0), warnings))
}

/// A recipe as JSON that [`from_source`] reads.
pub fn source(recipe: &Recipe) -> String {
    json!(recipe.source()).to_string()
}

/// Makes a recipe again.
pub fn from_source(json: &str) -> Result<Recipe> {
    Recipe::from_source(read(json, "the stored recipe")?)
}
