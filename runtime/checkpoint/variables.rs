//! The run's variables by name, as checkpoints hold them. This needs no compiled step, so a framework uses it too.

use std::fmt;

use serde::Serialize;

use crate::Result;
use crate::compiler::front::Recipe;
use crate::compiler::ir::{Flag, Program, Var};
use crate::error::bail;

/// The variables that count something, and that a checkpoint must have.
const COUNTS: [Var; 9] = {
    use Var::{Applied, Calls, Growth, Overflows, Settled, Skipped, Stalls, Step, Streak};
    [Applied, Calls, Growth, Overflows, Settled, Skipped, Stalls, Step, Streak]
};

/// A variable's value outside the step.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum SavedValue {
    /// A number.
    Number(f64),
    /// A tensor's name, or none. The step holds its position, which another model may not share.
    Tensor(Option<String>),
    /// Anything else that a file had, as text for the error.
    Other(String),
}

impl fmt::Display for SavedValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(value) => write!(f, "{value:?}"),
            Self::Tensor(Some(name)) => write!(f, "'{name}'"),
            Self::Tensor(None) => f.write_str("null"),
            Self::Other(text) => f.write_str(text),
        }
    }
}

/// Variables by name.
pub type SavedVariables = Vec<(String, SavedValue)>;

fn is_one_of(variables: &[Var], name: &str) -> bool {
    variables.iter().any(|&var| Var::NAMES[var as usize] == name)
}

fn names_a_tensor(name: &str) -> bool {
    is_one_of(&[Var::Offender, Var::StallOffender], name) || name == Flag::NAMES[Flag::Diverged as usize]
}

/// Refuses anything but a whole number that an f64 holds exactly.
pub fn check_count(name: &str, value: &SavedValue) -> Result<()> {
    match value {
        SavedValue::Number(count) if count.fract() == 0.0 && (0.0..=2_f64.powi(53)).contains(count) => Ok(()),
        _ => bail!(Checkpoint, "the checkpoint's `{name}` is {value}, which is no count"),
    }
}

/// Refuses a value that no step leaves in this variable. `label` is what the file calls it.
pub fn check_variable(name: &str, label: &str, value: &SavedValue) -> Result<()> {
    if is_one_of(&COUNTS, name) {
        return check_count(label, value);
    }
    let is_scale = is_one_of(&[Var::Scale], name);
    let is_valid = match value {
        SavedValue::Number(scale) if is_scale => (0.0..2_f64.powi(128)).contains(scale),
        SavedValue::Number(number) => {
            number.is_finite() || !(names_a_tensor(name) || is_one_of(&[Var::WasSkipped, Var::Reset], name))
        }
        SavedValue::Tensor(_) => names_a_tensor(name),
        SavedValue::Other(_) => false,
    };
    if !is_valid {
        let kind = if is_scale { "loss scale" } else { "value that it can have" };
        bail!(Checkpoint, "the checkpoint's `{label}` is {value}, which is no {kind}");
    }
    Ok(())
}

/// Refuses variables that are damaged, or that lack the scale or a count.
pub fn check_variables(saved: &SavedVariables) -> Result<()> {
    let mut required = COUNTS.into_iter().chain([Var::Scale]).map(|var| Var::NAMES[var as usize]);
    if let Some(name) = required.find(|name| saved.iter().all(|(own, _)| own != name)) {
        bail!(Checkpoint, "the checkpoint is damaged: it has no `{name}`");
    }
    saved.iter().try_for_each(|(name, value)| check_variable(name, name, value))
}

/// The nearest scale that a recipe allows, or without one its first.
pub fn clamp_scale(recipe: &Recipe, scale: Option<f64>) -> f64 {
    let scaler = recipe.config().scaler.as_ref();
    scaler.map_or(1.0, |scaler| scale.unwrap_or(scaler.init).max(scaler.floor).min(scaler.cap))
}

/// What a step's variables are called, and the trained tensors, which a variable that names one counts from 1.
#[derive(Clone, Debug)]
pub struct VariableNames {
    /// In the order of [`Program::variables`].
    pub variables: Vec<String>,
    /// In the order of the step's tables.
    pub tensors: Vec<String>,
}

impl VariableNames {
    /// The tensor that a variable's value stands for.
    pub fn tensor(&self, code: f64) -> Option<String> {
        self.tensors.get((code as usize).checked_sub(1)?).cloned()
    }

    /// A step's values by name.
    pub fn export(&self, values: &[f64]) -> SavedVariables {
        let entry = |(name, &value): (&String, &f64)| {
            let value =
                if names_a_tensor(name) { SavedValue::Tensor(self.tensor(value)) } else { SavedValue::Number(value) };
            (name.clone(), value)
        };
        self.variables.iter().zip(values).map(entry).collect()
    }

    /// The values for these names. What `saved` lacks is 0, and a rule's state that it lacks is to start afresh.
    pub fn import(&self, saved: &SavedVariables) -> Vec<f64> {
        let find = |name: &str| saved.iter().find(|(own, _)| own == name).map(|(_, value)| value);
        let value = |name: &String| match find(name) {
            _ if Program::restarted(&self.variables, name).is_some_and(|state| find(state).is_none()) => 1.0,
            Some(SavedValue::Number(value)) => *value,
            Some(SavedValue::Tensor(Some(tensor))) => {
                self.tensors.iter().position(|own| own == tensor).map_or(0.0, |n| n as f64 + 1.0)
            }
            _ => 0.0,
        };
        self.variables.iter().map(value).collect()
    }

    /// The values with which a saved run goes on under a recipe, whose scaler and schedule may be others.
    pub fn resume(&self, saved: &SavedVariables, recipe: &Recipe) -> Vec<f64> {
        let mut values = self.import(saved);
        let has_scale = saved.iter().any(|(name, _)| is_one_of(&[Var::Scale], name));
        values[Var::Scale as usize] = clamp_scale(recipe, has_scale.then_some(values[Var::Scale as usize]));
        values[Flag::Ended.index(self.variables.len())] = 0.0;
        values
    }

    /// What to resume from after another optimizer has taken this many steps: the scaler and the statistics stay as
    /// they are in `values`, and the rules' run-level state starts.
    pub fn after_foreign_steps(&self, values: &[f64], steps: f64) -> SavedVariables {
        let mut values = values.to_vec();
        for var in [Var::Step, Var::Applied, Var::Calls] {
            values[var as usize] = steps;
        }
        values[Var::Settled as usize] = (steps - 1.0).max(0.0);
        values[Flag::Diverged.index(self.variables.len())] = 0.0;
        let states: Vec<_> =
            self.variables.iter().filter_map(|name| Program::restarted(&self.variables, name)).collect();
        self.export(&values).into_iter().filter(|(name, _)| !states.contains(&name.as_str())).collect()
    }
}
