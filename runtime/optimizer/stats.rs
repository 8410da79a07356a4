//! What the run's variables mean to a caller.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::compiler::front::Recipe;
use crate::compiler::ir::{Flag, HISTORY, Outcome, Program, Var};
use crate::runtime::checkpoint::variables::VariableNames;
use crate::{Error, ErrorKind};

pub const IDLE_CAUSES: &str = "Likely causes: no backward pass ran, the gradients were cleared before the step, \
    or the loss does not depend on the optimizer's parameters";

/// The state of a run after its last call.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The clock that schedules and resets follow.
    pub step: u64,
    /// Steps that were applied.
    pub applied: u64,
    /// Whether the last call was skipped. An idle call, one without any gradient, is not.
    pub skipped: bool,
    /// Calls that were skipped.
    pub skipped_total: u64,
    /// What to multiply the loss by before the next backward pass; 1 without a scaler.
    pub scale: f64,
    /// The L2 norm of the last call's gradients, unscaled and before clipping.
    pub grad_norm: f64,
    /// The learning rate of the first trained parameter in the last applied step.
    pub lr: f64,
    /// Whether the last call made a reset.
    pub reset: bool,
    /// The first tensor that overflowed in the last skipped call. A rule's `skip if` has none.
    pub offender: Option<String>,
    /// The first tensor that a step gave a weight or a state that is not finite, from finite gradients. It stays
    /// until a checkpoint is restored. A rank knows of its own shards only.
    pub diverged: Option<String>,
    /// What the rules reported in the last call; NaN where its gradients or its skip left no value.
    pub reports: BTreeMap<String, f64>,
    /// With `step.eager`, how many tensors' previews the last call used.
    #[serde(skip)]
    pub previewed: u64,
}

/// Of the variables and the copies that follow them, the rows of the last [`HISTORY`] calls, oldest first.
pub fn history<'a>(values: &'a [f64], names: &VariableNames) -> Vec<&'a [f64]> {
    let calls = |row: &[f64]| row[Var::Calls as usize];
    let oldest = (calls(values) - HISTORY as f64).max(0.0);
    let mut rows: Vec<_> = values.chunks(names.variables.len()).filter(|row| calls(row) > oldest).collect();
    rows.sort_by(|a, b| calls(a).total_cmp(&calls(b)));
    rows
}

impl Stats {
    pub(crate) fn new(values: &[f64], names: &VariableNames) -> Self {
        let get = |var: Var| values[var as usize];
        let report = |(name, &value): (&String, &f64)| Some((name.strip_prefix(Program::REPORT)?.to_owned(), value));
        Self {
            step: get(Var::Step) as u64,
            applied: get(Var::Applied) as u64,
            skipped: get(Var::WasSkipped) != 0.0,
            skipped_total: get(Var::Skipped) as u64,
            scale: get(Var::Scale),
            grad_norm: get(Var::Norm),
            lr: get(Var::Lr),
            reset: get(Var::Reset) != 0.0,
            offender: names.tensor(get(Var::Offender)),
            diverged: names.tensor(values[Flag::Diverged.index(names.variables.len())]),
            reports: names.variables.iter().zip(values).filter_map(report).collect(),
            previewed: 0,
        }
    }
}

/// The warning for a flag, if it is raised.
pub(crate) fn warning(flag: Flag, values: &[f64], names: &VariableNames) -> Option<String> {
    let value = values[flag.index(values.len())];
    match flag {
        Flag::Diverged => names.tensor(value).map(|name| {
            format!(
                "training has diverged: a step gave `{name}` a weight or a state that is infinite or NaN, though its \
                 gradients were finite. Look for a division by zero, a negative root or too high a learning rate in \
                 the recipe, and go back to an earlier checkpoint"
            )
        }),
        Flag::Ended => (value != 0.0).then(|| {
            "the schedule has ended at a learning rate of 0, so further steps train nothing. Make `steps` the length \
             of the whole run, counted in optimizer steps"
                .to_owned()
        }),
    }
}

/// The error for the latest stall.
pub(crate) fn stalled(values: &[f64], names: &VariableNames, recipe: &Recipe) -> Error {
    let (outcome, scale) = (values[Var::StallOutcome as usize], values[Var::StallScale as usize]);
    let cause = if outcome == Outcome::Idle.code() {
        format!("The last had no gradient at all. {IDLE_CAUSES}")
    } else if let Some(name) = names.tensor(values[Var::StallOffender as usize]) {
        let why = match &recipe.config().scaler {
            _ if recipe.config().host().scales => "The scale is that of the outside scaler",
            Some(scaler) if scale > scaler.floor => {
                "The scale is still coming down: lower `scaler.init`, or on a resume `scaler.cap`, or raise `step.max_skips`"
            }
            Some(_) => "The scale is at its floor, so the model itself makes infinities or NaNs",
            None => "There is no scaler, so the model itself makes infinities or NaNs",
        };
        format!("In the last, the gradient of `{name}` was the first to overflow. {why}")
    } else if outcome == Outcome::Overflow.code() {
        "In the last, the outside scaler found an infinity or a NaN".to_owned()
    } else {
        "The last was skipped by the clip rule's `skip if`, or because a formula of `step` left its range or \
         the schedule's factor was not finite"
            .to_owned()
    };
    let calls = recipe.config().step.max_skips;
    Error::new(
        ErrorKind::Stalled,
        format!("training has stalled: {calls} calls in a row updated nothing, and the scale is {scale}. {cause}"),
    )
}
