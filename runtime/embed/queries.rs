//! What a framework asks about a recipe and a model, in JSON. None of it needs a device.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::dtype;
use crate::compiler::front::{self, Binding, Host, HostGroup, ParamSpec, Precedence, Recipe, Start, lower};
use crate::compiler::ir::{Fusion, Input, Level, Op, Place, Program, Role};
use crate::compiler::plan::{Layout, Plan};
use crate::runtime::checkpoint::reconcile;
use crate::runtime::layout::parts::{Part, parts};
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
    let classes = front::foreseen(recipe.config())?;
    let hypers = classes.iter().flat_map(|class| &class.bound.rule.hypers).map(|hyper| hyper.name.text());
    let derived = classes.iter().flat_map(|class| {
        let rule = &class.bound.rule;
        rule.hypers.iter().filter(|hyper| !hyper.is_const && rule.is_derived(hyper)).map(|hyper| hyper.name.text())
    });
    Ok(json!({
        "name": recipe.name(),
        "derived": derived.collect::<Vec<_>>(),
        "tables": recipe.config().to_json(),
        "rules": recipe.config().rule_texts(),
        "hypers": hypers.chain([front::LR_SCALE]).collect::<Vec<_>>(),
        "variables": lower::step(recipe.config(), &classes, Fusion::Fused)?.variables,
    }))
}

/// The rule and the settings that each parameter gets, with the recipe's `[[group]]`s applied last, and the keys
/// among them that the parameter's group has no say in.
pub fn resolve(recipe: &Recipe, groups: &Groups, specs: &[ParamSpec]) -> Result<Value> {
    let recipe = recipe.hosted(Host { groups: host_groups(groups)?, ..Host::default() });
    let (choices, chosen) = front::choose(recipe.config(), specs)?;
    let choice = |choice: &front::Choice| {
        let (rule, settings) = (choice.bound.rule.name.text(), choice.settings());
        let is_given = |key: &str| groups[choice.group].iter().any(|(given, _)| given == key);
        let keys = settings.as_object().into_iter().flat_map(|settings| settings.keys());
        let fixed: Vec<_> = keys
            .filter(|key| !choice.takes(key, if is_given(key) { Precedence::Given } else { Precedence::Default }))
            .collect();
        let lr_ratio = if is_given("lr") || !choice.takes("lr", Precedence::Default) { 1.0 } else { choice.lr_ratio };
        json!({ "rule": rule, "frozen": choice.frozen, "settings": settings, "fixed": fixed, "lr_ratio": lr_ratio })
    };
    Ok(json!({ "choices": choices.iter().map(choice).collect::<Value>(), "chosen": chosen }))
}

/// The settings of a parameter in this group that no `[[group]]` selects.
pub fn defaults(recipe: &Recipe, group: &[(String, String)]) -> Result<Value> {
    let choice = recipe.config().base.choose(&[], &[], recipe.config().steps(), &Host::default(), 0)?;
    Ok(choice.with(&HostGroup::new(group)?, recipe.config().steps())?.settings())
}

/// The recipe with the framework's groups applied last. With `scales`, the framework has the scaler.
pub fn host(recipe: &Recipe, groups: &Groups, scales: bool) -> Result<Recipe> {
    Ok(recipe.hosted(Host { groups: host_groups(groups)?, groups_win: true, scales }))
}

/// What a recipe from [`host`] makes of a model: the state that each trained tensor needs, the run's
/// variables, warnings and an explanation.
pub fn layout(recipe: &Recipe, specs: &[ParamSpec], head_dim: Option<usize>) -> Result<Value> {
    let binding = Binding::new(recipe.config(), specs, head_dim)?;
    let program = lower::step(recipe.config(), &binding.classes, Fusion::Fused)?;
    let is_sharded = specs.iter().any(|spec| spec.shard.is_some());
    let plan = Plan::for_ranks(&program, is_sharded.then_some(1));
    let tensor = |tensor: &front::Tensor| {
        let Layout { arrays, uses, .. } = &plan.layouts[tensor.variant];
        let choice = &binding.choices[tensor.choice];
        let part = |Part { array: index, index: part, name, dtype, shape, .. }| {
            let array = &arrays[index];
            let per = if part == 1 && array.format.is_grouped() { "group" } else { array.level.noun() };
            let resets = array.role == Role::OptimizerState;
            // As text, because JSON has no infinity.
            let start = choice.start(&name).filter(|&start| start != Start::Number(0.0)).map(|start| match start {
                Start::Number(value) => value.to_string(),
                Start::Param => "param".to_owned(),
                Start::Computed => "computed".to_owned(),
            });
            let dtype = dtype.to_string();
            json!({ "name": name, "dtype": dtype, "shape": shape, "per": per, "resets": resets, "start": start })
        };
        let parts: Value = parts(tensor, arrays, |_| 0..0).into_iter().map(part).collect();
        let by_row = uses[Level::Row as usize] || uses[Level::Block as usize];
        let rule = &choice.bound.rule;
        let restart = |state| format!("{}{}.{state}", Program::RESTART, rule.name.text());
        let restarts: Vec<_> = rule.run_states().map(restart).filter(|name| plan.variables.contains(name)).collect();
        json!({ "position": tensor.position, "parts": parts, "by_row": by_row, "restarts": restarts })
    };
    Ok(json!({
        "tensors": binding.tensors.iter().map(tensor).collect::<Value>(),
        "variables": plan.variables,
        "searches": lower::threshold_search(recipe.config(), &program).is_some(),
        "coupled": is_coupled(&program),
        "warnings": binding.warnings,
        "explanation": format!("{plan}\n{}", binding.explain(specs)),
    }))
}

/// Whether a tensor's settings, count or state above element level reach a value of the whole run. A rank must then
/// know those of the tensors that it holds no part of.
fn is_coupled(Program { graph, .. }: &Program) -> bool {
    let mut depends = Vec::new();
    graph.ids().any(|id| {
        let node = &graph[id];
        depends.push(match node.op {
            Op::Input(Input::Hyper(_)) | Op::Read(Place::TensorField(_)) => true,
            Op::Read(Place::Array(_)) => node.level != Level::Element,
            ref op => op.operands().iter().any(|operand| depends[operand.index()]),
        });
        node.level == Level::Run && depends[id.index()]
    })
}

/// A warning for each rule whose text is not the one that a checkpoint holds.
pub fn edited_rules(recipe: &Recipe, saved: &BTreeMap<String, String>) -> Vec<String> {
    reconcile::edited_rules(recipe, saved)
}

/// The recipe with the numbers of the tables that a checkpoint holds, and each difference.
pub fn reconcile(recipe: &Recipe, saved: &str) -> Result<(Recipe, Vec<reconcile::Difference>)> {
    let (adopted, differences) = reconcile::reconcile(recipe, &read(saved, "the checkpoint's recipe")?, |_| Some(()));
    Ok((adopted.map_or(recipe.clone(), |adopted| adopted.0), differences))
}

/// A recipe as JSON that [`from_source`] reads.
pub fn source(recipe: &Recipe) -> String {
    json!(recipe.config().source()).to_string()
}

/// Makes a recipe again.
pub fn from_source(json: &str) -> Result<Recipe> {
    Recipe::from_source(read(json, "the stored recipe")?)
}
