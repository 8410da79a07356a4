//! An optimizer inside a framework, which owns all lasting memory and the groups' hyperparameters.
//!
//! The framework can therefore drop it and build another at any time, and lose nothing.

use std::fmt;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::builder::OptimizerBuilder;
use super::cpu::{self, Isa};
use super::optimizer::Optimizer;
use super::param::RawParam;
use super::resume;
use super::workspace::{self, Part};
use crate::compiler::front::{self, Binding, Fixed, Fusion, Host, HostGroup, ParamSpec, Recipe, Settings, lower};
use crate::compiler::ir::{Column, DType, Format, Level};
use crate::compiler::plan::{Layout, Plan};
use crate::error::bail;
use crate::{Error, ErrorKind, Result};

pub use super::memory::ask_for_huge_pages;
pub use crate::compiler::ir::HISTORY;

/// Keys and values of each of the framework's groups.
pub type Groups = [Vec<(String, String)>];

/// The two blocks that a framework lends.
#[derive(Clone, Copy, Debug)]
pub enum Block {
    /// Tables, columns and scratch. It must be zeroed.
    Tables,
    /// The run's variables and their history, which the framework fills.
    Variables,
}

/// Gives the address of at least that many bytes on the optimizer's device.
#[derive(Clone)]
pub struct Lender(pub Arc<dyn Fn(Block, usize) -> Option<u64> + Send + Sync>);

impl fmt::Debug for Lender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Lender")
    }
}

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

fn dtype(name: &str) -> Result<DType> {
    match [DType::F32, DType::BF16, DType::F16].into_iter().find(|dtype| dtype.to_string() == name) {
        Some(dtype) => Ok(dtype),
        None => bail!(Parameter, "`{name}` is not fp32, bf16 or fp16"),
    }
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
/// variables, warnings and an explanation. It needs no device.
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

/// The format whose main and extra part have these types.
fn format(types: [&str; 2]) -> Result<Format> {
    Ok(match types {
        ["int8", "bf16"] => Format::Int8,
        ["uint8", "bf16"] => Format::Root8,
        [main @ ("fp16" | "bf16"), "int16"] => Format::Split16(dtype(main)?),
        [main @ ("fp16" | "bf16"), "int8"] => Format::Split8(dtype(main)?),
        [main, extra] => bail!(Parameter, "no format is made of {main} and {extra}"),
    })
}

/// Converts between fp32 values and a format of two parts, on the host.
///
/// # Safety
///
/// `values` must have that many elements, and `parts` must be those of such an array with that many rows.
pub unsafe fn convert(
    encode: bool,
    types: [&str; 2],
    parts: [u64; 2],
    values: u64,
    [elements, rows]: [usize; 2],
) -> Result<()> {
    let format = format(types)?;
    if elements > 0 {
        // SAFETY: the caller's promise.
        unsafe {
            let values = std::slice::from_raw_parts_mut(values as *mut f32, elements);
            match encode {
                true => cpu::encode_all(Isa::best(), format, parts, values, rows, 0),
                false => values.copy_from_slice(&cpu::decode_all(Isa::best(), format, parts, elements, rows)),
            }
        }
    }
    Ok(())
}

/// The optimizer.
pub struct Hosted(Optimizer);

impl Hosted {
    /// Builds it, for a recipe from [`host`].
    ///
    /// # Safety
    ///
    /// The lender's blocks must be aligned to 16 bytes, and outlive it.
    pub unsafe fn new(mut builder: OptimizerBuilder, lender: Lender, specs: &[ParamSpec]) -> Result<Self> {
        builder.lender = Some(lender);
        let mut optimizer = builder.build(specs)?;
        // The framework has had these from `layout`.
        optimizer.warnings.clear();
        Ok(Self(optimizer))
    }

    /// Where the columns and the outside scaler's two settings lie in [`Block::Tables`].
    pub fn offsets(&self) -> Value {
        let workspace = &self.0.compiled.workspace;
        let column = |column: Column| workspace.offset(workspace.column(column));
        json!({
            "counts": column(Column::Count),
            "norms": column(Column::Norm),
            "thresholds": column(Column::Threshold),
            "outside_scaler": workspace.offset(workspace.frame.settings) + 8 * Fixed::OutsideScale as usize,
        })
    }

    /// Where a group's hyperparameter lies there, for a framework that has its value on the device.
    pub fn setting_offsets(&self, group: usize, key: &str) -> Vec<usize> {
        let (workspace, choices) = (&self.0.compiled.workspace, &self.0.binding.choices);
        let rows = choices.iter().zip(Settings::new(&self.0.recipe, choices).rows);
        let entries = rows.filter(|(choice, _)| choice.group == group);
        let entries = entries.filter_map(|(choice, row)| Some(row + 1 + choice.bound.rule.hyper(key)?));
        entries.map(|entry| workspace.offset(workspace.frame.settings) + 8 * entry).collect()
    }

    /// Gives the addresses of the n-th trained tensor's state, in the order of [`layout`].
    pub fn point(&mut self, n: usize, addresses: &[u64]) -> Result<()> {
        let workspace = &mut self.0.compiled.workspace;
        if workspace.parts.get(n).map(Vec::len) != Some(addresses.len()) {
            bail!(Usage, "these are not the parts of trained tensor {n}");
        }
        for (part, &address) in addresses.iter().enumerate() {
            let Part { array, index, .. } = workspace.parts[n][part];
            workspace.point_at(n, array, index, address);
        }
        Ok(())
    }

    /// Takes on new settings for one group, or says that they need other code.
    pub fn set_group(&mut self, group: usize, settings: &[(String, String)]) -> Result<bool> {
        let (Optimizer { recipe, binding, settings_changed, .. }, new) = (&mut self.0, HostGroup::new(settings)?);
        for choice in binding.choices.iter_mut().filter(|choice| choice.group == group) {
            let changed = choice.with(&new, recipe.steps())?;
            if !changed.bound.same_code(&choice.bound) {
                return Ok(false);
            }
            (*choice, *settings_changed) = (changed, true);
        }
        Ok(true)
    }

    /// Takes on another recipe from [`host`], or says that it needs other code.
    pub fn set_recipe(&mut self, recipe: Recipe) -> Result<bool> {
        let Some(binding) = self.0.rebind(&recipe)? else { return Ok(false) };
        self.0.adopt(recipe, binding);
        Ok(true)
    }

    /// Tells it what the framework has put in the variables.
    pub fn resume(&mut self, clock: u64, stalls: u64) {
        (self.0.calls, self.0.stalls) = (clock, stalls);
    }

    /// Queues what has changed in the settings, after which the framework may write its scaler's entries.
    ///
    /// # Safety
    ///
    /// As for the stream of [`Optimizer::step_raw`].
    pub unsafe fn flush(&mut self, stream: usize) -> Result<()> {
        self.0.flush(stream)
    }

    /// Takes a step.
    ///
    /// # Safety
    ///
    /// As for [`Optimizer::step_raw`], also for the state, which must have been [pointed](Self::point) at.
    pub unsafe fn step(&mut self, params: &[RawParam], stream: usize, threads: usize) -> Result<()> {
        let compiled = &mut self.0.compiled;
        let threads = threads.clamp(1, compiled.workspace.most_jobs());
        compiled.search.iter_mut().chain([&mut compiled.step]).for_each(|executor| executor.set_threads(threads));
        // SAFETY: the caller's promise.
        unsafe { self.0.step_raw(params, stream) }
    }

    /// For what reads no state: warnings and statistics.
    pub fn optimizer(&mut self) -> &mut Optimizer {
        &mut self.0
    }
}
