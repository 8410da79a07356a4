//! What a framework asks about a recipe and its groups. None of it needs a device.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::compiler::front::{self, Host, HostGroup, HostValue, ParamSpec, Precedence, Recipe, lower};
use crate::compiler::ir::{DType, Fusion};
use crate::error::bail;
use crate::runtime::checkpoint::reconcile;
use crate::{Error, ErrorKind, Result};

/// Keys and values of one of the framework's groups.
pub type GroupValues = Vec<(String, HostValue)>;

/// A parameter as a framework describes it.
#[derive(Deserialize)]
pub struct HostParam {
    label: String,
    names: Vec<String>,
    shape: Vec<usize>,
    dtype: String,
    grad_dtype: String,
    group: usize,
    shard: Option<[usize; 2]>,
    copies: usize,
    #[serde(default)]
    shards: Vec<[usize; 2]>,
    own_shape: Option<Vec<usize>>,
}

fn dtype(name: &str) -> Result<DType> {
    match DType::ALL.into_iter().find(|dtype| dtype.to_string() == name) {
        Some(dtype) => Ok(dtype),
        None => bail!(Parameter, "`{name}` is not fp32, bf16 or fp16"),
    }
}

fn read<T: DeserializeOwned>(json: &str, what: &str) -> Result<T> {
    serde_json::from_str(json)
        .map_err(|cause| Error::new(ErrorKind::Parameter, format!("{what} is unreadable: {cause}")))
}

/// Checks a framework's parameters.
pub fn specs(params: Vec<HostParam>) -> Result<Vec<ParamSpec>> {
    let convert =
        |HostParam { label, names, shape, dtype: own, grad_dtype, group, shard, copies, shards, own_shape }| {
            let (dtype, grad, shard) = (dtype(&own)?, dtype(&grad_dtype)?, shard.map(|[start, end]| start..end));
            let shards = shards.into_iter().map(|[start, end]| start..end).collect();
            Ok(ParamSpec {
                names,
                shape,
                dtype,
                grad,
                shard,
                copies,
                own_shape,
                shards,
                is_stack: false,
                label: Some(label),
                group,
            })
        };
    params.into_iter().map(convert).collect()
}

fn host_groups(groups: &[GroupValues]) -> Result<Vec<HostGroup>> {
    groups.iter().map(|group| HostGroup::new(group)).collect()
}

/// A recipe with all of these changes, for a run of this length.
pub fn amend(recipe: &Recipe, changes: &[(String, String)], steps: Option<u64>) -> Result<Recipe> {
    let recipe = recipe.with_all(changes.iter().map(|(key, value)| (key.as_str(), value.as_str())))?;
    steps.map_or(Ok(recipe.clone()), |steps| recipe.for_steps(steps))
}

/// What a recipe is before it meets a model.
#[derive(Serialize)]
pub struct Description {
    name: String,
    /// With their defaults filled in.
    tables: Value,
    /// Each rule's text, by name.
    rules: BTreeMap<String, String>,
    /// The keys that a group may have, and those of them whose default follows others.
    hypers: Vec<String>,
    derived: Vec<String>,
    /// Those that all groups must agree on.
    per_run: Vec<String>,
    /// Every variable that a model may give the run.
    variables: Vec<String>,
    /// Whether it has matrix products.
    multiplies: bool,
}

/// Describes a recipe.
pub fn describe(recipe: &Recipe) -> Result<Description> {
    let classes = front::foreseen(recipe.config())?;
    let hypers = classes.iter().flat_map(|class| &class.bound.rule.hypers).map(|hyper| hyper.name.text());
    let derived = classes.iter().flat_map(|class| {
        let rule = &class.bound.rule;
        rule.hypers.iter().filter(|hyper| !hyper.is_const && rule.is_derived(hyper)).map(|hyper| hyper.name.text())
    });
    let per_run = classes.iter().flat_map(|class| &class.bound.rule.hypers).filter(|hyper| hyper.is_per_run);
    let program = lower::step(recipe.config(), &classes, Fusion::Fused)?;
    let multiplies = program.multiplies().next().is_some();
    Ok(Description {
        name: recipe.name().to_owned(),
        tables: recipe.config().to_json(),
        rules: recipe.config().rule_texts(),
        hypers: hypers.chain([front::LR_SCALE]).map(str::to_owned).collect(),
        derived: derived.map(str::to_owned).collect(),
        per_run: per_run.map(|hyper| hyper.name.text().to_owned()).collect(),
        variables: program.variables,
        multiplies,
    })
}

/// What some parameters get.
#[derive(Serialize)]
pub struct Resolved {
    rule: String,
    frozen: bool,
    settings: Value,
    /// The keys that their group has no say in.
    fixed: Vec<String>,
    /// Their rate over the one that stands in for `[optimizer]`'s in their group.
    lr_ratio: f64,
}

/// What parameters get with the recipe's `[[group]]`s applied last, and for each parameter its index among those.
pub fn resolve(recipe: &Recipe, groups: &[GroupValues], specs: &[ParamSpec]) -> Result<(Vec<Resolved>, Vec<usize>)> {
    let recipe = recipe.hosted(Host { groups: host_groups(groups)?, ..Host::default() });
    let (choices, chosen) = front::choose(recipe.config(), specs)?;
    let resolved = |choice: &front::Choice| {
        let (rule, settings) = (choice.bound.rule.name.text().to_owned(), choice.settings());
        let is_given = |key: &str| groups[choice.group].iter().any(|(given, _)| given == key);
        let keys = settings.as_object().into_iter().flat_map(|settings| settings.keys());
        let fixed = keys
            .filter(|key| !choice.takes(key, if is_given(key) { Precedence::Given } else { Precedence::Default }))
            .cloned()
            .collect();
        let lr_ratio = if is_given("lr") || !choice.takes("lr", Precedence::Default) { 1.0 } else { choice.lr_ratio };
        Resolved { rule, frozen: choice.frozen, settings, fixed, lr_ratio }
    };
    Ok((choices.iter().map(resolved).collect(), chosen))
}

/// The settings of a parameter in this group that no `[[group]]` selects.
pub fn defaults(recipe: &Recipe, group: &[(String, HostValue)]) -> Result<Value> {
    let choice = recipe.config().base.choose(&[], &[], recipe.config().steps(), &Host::default(), 0)?;
    Ok(choice.with(&HostGroup::new(group)?, recipe.config().steps())?.settings())
}

/// The recipe with the framework's groups applied last. With `scales`, the framework has the scaler.
pub fn host(recipe: &Recipe, groups: &[GroupValues], scales: bool) -> Result<Recipe> {
    Ok(recipe.hosted(Host { groups: host_groups(groups)?, groups_win: true, scales }))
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
