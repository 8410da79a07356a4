//! The state that a framework must allocate for a model. Working it out needs no device.

use serde::Serialize;

use crate::Result;
use crate::compiler::front::{self, Binding, ParamSpec, Recipe, Start, lower};
use crate::compiler::ir::{Fusion, Input, Level, Op, Place, Program, Role};
use crate::compiler::plan::{Layout, Plan};
use crate::runtime::layout::footprint::{Footprint, explain};
use crate::runtime::layout::parts::{Part, parts};

/// What a recipe makes of a model.
#[derive(Serialize)]
pub struct ModelLayout {
    /// The trained ones.
    tensors: Vec<TensorLayout>,
    variables: Vec<String>,
    /// Whether a reset searches for a threshold, which each tensor then keeps.
    searches: bool,
    /// See [`is_coupled`].
    coupled: bool,
    warnings: Vec<String>,
    explanation: String,
    /// What offload needs, or 0.
    host_bytes: u64,
}

#[derive(Serialize)]
struct TensorLayout {
    /// Among all parameters.
    position: usize,
    /// Tensors with the same number here get their settings from the same sources.
    choice: usize,
    parts: Vec<PartLayout>,
    /// Whether the step needs each row's elements together.
    by_row: bool,
    /// Whether it needs all of them in order.
    in_order: bool,
    /// Whether any part of the elements would do as a shard, since nothing depends on where one lies.
    is_pointwise: bool,
    /// The variables that restart its rule's run-level state.
    restarts: Vec<String>,
}

#[derive(Serialize)]
struct PartLayout {
    name: String,
    dtype: &'static str,
    shape: Vec<usize>,
    /// A level, or `group` for the scales of a grouped format.
    per: &'static str,
    /// Whether a reset clears it.
    resets: bool,
    /// None for a start at 0.
    start: Option<StartValue>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum StartValue {
    Number(f64),
    Word(&'static str),
}

/// Lays out a model for a recipe from [`host`](super::host).
pub fn layout(recipe: &Recipe, specs: &[ParamSpec], head_dim: Option<usize>) -> Result<ModelLayout> {
    let binding = Binding::new(recipe.config(), specs, head_dim)?;
    let program = lower::step(recipe.config(), &binding.classes, Fusion::Fused)?;
    let is_sharded = specs.iter().any(|spec| spec.shard.is_some());
    let plan = Plan::for_ranks(&program, is_sharded.then_some(1));
    let mode = recipe.config().step.mode;
    let draws: Vec<bool> = (0..binding.classes.len()).map(|variant| draws_noise(&program, variant)).collect();
    let lay_out = |own: &front::Tensor| lay_out(own, &binding.choices[own.choice], &plan, draws[own.variant]);
    Ok(ModelLayout {
        tensors: binding.tensors.iter().map(lay_out).collect(),
        searches: lower::threshold_search(recipe.config(), &program).is_some(),
        coupled: is_coupled(&program),
        explanation: explain(mode, &binding, specs, &plan),
        host_bytes: Footprint::new(mode, &binding, specs, &plan).total().host.0,
        variables: plan.variables,
        warnings: binding.warnings,
    })
}

fn lay_out(tensor: &front::Tensor, choice: &front::Choice, plan: &Plan, draws_noise: bool) -> TensorLayout {
    let Layout { arrays, uses, has_extents, .. } = &plan.layouts[tensor.variant];
    let part = |Part { array, index, name, dtype, shape, .. }| {
        let array = &arrays[array];
        let per = if index == 1 && array.format.is_grouped() { "group" } else { array.level.noun() };
        let start = choice.start(&name).filter(|&start| start != Start::Number(0.0)).map(|start| match start {
            Start::Number(value) => StartValue::Number(value),
            Start::Param => StartValue::Word("param"),
            Start::Computed => StartValue::Word("computed"),
        });
        PartLayout { name, dtype: dtype.name(), shape, per, resets: array.role == Role::OptimizerState, start }
    };
    let by_row = uses[Level::Row as usize] || uses[Level::Block as usize];
    let in_order = tensor.spec.is_stack || *has_extents || uses[Level::Column as usize];
    TensorLayout {
        position: tensor.position,
        choice: tensor.choice,
        parts: parts(tensor, arrays, |_| 0..0).into_iter().map(part).collect(),
        by_row,
        in_order,
        is_pointwise: !(by_row || in_order || draws_noise),
        restarts: lower::restarts(&choice.bound.rule).filter(|name| plan.variables.contains(name)).collect(),
    }
}

/// Whether a variant's elements get random bits, which follow from their indices.
fn draws_noise(Program { graph, variants, .. }: &Program, variant: usize) -> bool {
    variants[variant].arrays.iter().any(|array| array.format.is_stochastic())
        || graph.ids().any(|id| matches!(graph[id].op, Op::Noise(_)) && graph[id].variant == Some(variant))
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
