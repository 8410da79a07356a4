//! Gradient release: a verdict for each tensor, and which rules can update one before the other gradients exist.

use super::Lowering;
use super::rule::Lowered;
use crate::Result;
use crate::compiler::front::rule::ast::{Kind, Rule};
use crate::compiler::ir::{Cover, Id, Level, Op, Prim, Reduction};

impl Lowering<'_> {
    /// Keeps the tensors whose gradient is not finite out of the clip rule's totals.
    pub(super) fn leave_out_non_finite(&mut self, grads: &[Id]) {
        let g = &mut self.graph;
        for (variant, (active, &grad)) in self.active.iter_mut().zip(grads).enumerate() {
            let peak = g.reduce(variant, Reduction::Bound, grad, [Level::Element, Level::Tensor], Cover::Active);
            let is_finite = g.with(Prim::AtMost, peak, f32::MAX.into());
            *active = g.only(*active, is_finite);
        }
    }

    /// Refuses a rule that needs every gradient at once.
    pub(super) fn check_releasable(&self, rule: &Rule, lowered: &Lowered) -> Result<()> {
        let (graph, needs) = (&self.graph, self.graph.needs_total());
        let states = || lowered.states.iter().flat_map(|state| &state.value);
        let mut of_tensors = lowered.result.iter().chain(states()).filter(|value| value.level > Level::Run);
        let of_run = states().map(|value| value.id).chain(lowered.reports.iter().map(|report| report.1));
        let is_nested = |id: Id| match &graph[id].op {
            Op::Total(_, operands) => operands.iter().any(|operand| needs[operand.index()]),
            _ => false,
        };
        let cause = if of_tensors.any(|value| needs[value.id.index()]) || lowered.starts().any(|id| needs[id.index()]) {
            "needs a reduction over `all` tensors before it can update one"
        } else if !lowered.skips.is_empty() {
            "has a `skip if`, which decides for all tensors at once"
        } else if graph.ancestors(of_run, |_| true).into_iter().any(is_nested) {
            "has one reduction over `all` inside another"
        } else {
            return Ok(());
        };
        let others = match rule.kind {
            Kind::Clip => "clip each tensor by itself with `tensor_norm` or `agc`, or use `stable_adamw` with no clip",
            _ => "reduce over `tensor`, or use a value that the last step left in run-level state",
        };
        let (kind, name) = (rule.kind, rule.name.text());
        Err(self.recipe.header("step").error(
            format!("`step.release` updates each tensor during the backward pass, and the {kind} `{name}` {cause}"),
            format!("add `step.offload`, with which every rule works; or {others}"),
        ))
    }
}
