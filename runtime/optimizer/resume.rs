//! An optimizer's state, to and from a [`Checkpoint`]. The names are listed in `docs/rust.md`.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Optimizer;
use crate::Result;
use crate::compiler::front::{ParamSpec, Tensor, lower};
use crate::compiler::ir::{Flag, HISTORY, Program, TensorField, Var};
use crate::error::bail;
use crate::runtime::checkpoint::reconcile::{edited_rules, reconcile};
use crate::runtime::checkpoint::variables::{SavedValue, VariableNames, check_count, check_variable};
use crate::runtime::checkpoint::{Checkpoint, StoredTensor};
use crate::runtime::layout::parts::{Part, stored_type};

pub(super) const KEY: &str = "optimizer";

/// What a checkpoint calls a part of a tensor's state.
pub(super) fn state_name(tensor: &Tensor, part: &str) -> String {
    format!("{KEY}/state/{}/{part}", tensor.name)
}

/// What the state belongs to.
#[derive(Serialize, Deserialize)]
struct Description {
    recipe: Value,
    /// Each trained parameter's name, and its type and shape as text.
    parameters: Vec<(String, String)>,
    /// The text of each rule, by name.
    #[serde(default)]
    rules: BTreeMap<String, String>,
    /// The run-level states that are to start afresh.
    #[serde(default)]
    restarts: Vec<String>,
    #[serde(default)]
    diverged: Option<String>,
}

/// A tensor of the checkpoint, and where it lies in the workspace.
struct StateLocation {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    is_variable: bool,
    bytes: Range<usize>,
}

impl StateLocation {
    /// Where a checkpoint lacks this it is 0, which leaves it to the update count.
    fn is_clip_start(&self) -> bool {
        !self.is_variable && self.name.ends_with(lower::CLIP_STARTED)
    }
}

impl Optimizer {
    /// A copy of all its state: the rules', the master weights' remainders, the scaler's and the
    /// clock's. The parameters themselves are the caller's to add.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        self.compiled.runner.refuse_half_a_step("a checkpoint")?;
        self.compiled.runner.wait_for_commit()?;
        let mut checkpoint = Checkpoint::default();
        let workspace = &self.compiled.workspace;
        for StateLocation { name, dtype, shape, is_variable, bytes } in self.locations() {
            let memory = if is_variable { &workspace.variables } else { &workspace.memory };
            let bytes = memory.read(bytes.start, bytes.len())?;
            checkpoint.tensors.insert(name, StoredTensor { dtype, shape, bytes });
        }
        checkpoint.set_metadata(KEY, serde_json::json!(self.description()?).to_string());
        Ok(checkpoint)
    }

    /// Continues from a checkpoint, on any device. With the same parameters and gradients, the run then
    /// has the same bits as one that never stopped.
    ///
    /// Nothing changes unless all of it fits. Where the checkpoint's hyperparameters differ from the
    /// recipe's they win, with a warning, except for `steps`. State of another `precision.state` is converted.
    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let Some(Ok(saved)) = checkpoint.metadata(KEY).map(serde_json::from_str::<Description>) else {
            bail!(Checkpoint, "the checkpoint holds no optimizer");
        };
        self.check_parameters(&saved)?;
        let (locations, (converted, warning)) = (self.locations(), self.in_own_formats(checkpoint).unzip());
        let entries = self.entries(converted.as_ref().unwrap_or(checkpoint), &locations)?;
        check_numbers(&entries)?;
        self.before_writing_state()?;
        self.previewed.clear();
        let (adopted, differences) = reconcile(&self.recipe, &saved.recipe, |recipe| self.rebind(recipe).ok()?);

        self.warnings.extend(
            differences.iter().map(ToString::to_string).chain(edited_rules(&self.recipe, &saved.rules)).chain(warning),
        );
        adopted.into_iter().for_each(|(recipe, binding)| self.adopt(recipe, binding));
        self.flush(self.stream)?;
        let workspace = &mut self.compiled.workspace;
        for location in locations.iter().filter(|location| location.is_clip_start()) {
            workspace.memory.zero(location.bytes.start, location.bytes.len(), self.stream)?;
        }
        for (location, entry) in entries {
            let memory = if location.is_variable { &mut workspace.variables } else { &mut workspace.memory };
            memory.write(location.bytes.start, &entry.bytes, self.stream)?;
        }
        let (names, mut values) = (self.variable_names(), self.variables()?);
        // An offender is stored as its position, and the parameters may have been put in another order.
        let tensors = saved.parameters.iter().map(|(name, _)| name.clone()).collect();
        let saved_names = VariableNames { tensors, ..names.clone() };
        for (name, value) in names.variables.iter().zip(&mut values) {
            if let Some(state) = Program::restarted(&names.variables, name) {
                *value = saved.restarts.iter().any(|restart| restart == state).into();
            }
        }
        let mut by_name = saved_names.export(&values);
        by_name[Flag::Diverged.index(values.len())].1 = SavedValue::Tensor(saved.diverged);
        (values, self.warned) = (names.resume(&by_name, &self.recipe), 0);
        (self.calls, self.stalls) = (values[Var::Step as usize] as u64, values[Var::Stalls as usize] as u64);
        values.resize(values.len() * (1 + HISTORY), 0.0);
        self.compiled.workspace.variables.write(0, &values, self.stream)?;
        self.device.synchronize()
    }

    /// Puts its own recipe's tables into a checkpoint, so that restoring that keeps their numbers.
    #[cfg(feature = "trainer")]
    pub(crate) fn retune(&self, checkpoint: &mut Checkpoint) {
        if let Some(Ok(mut saved)) = checkpoint.metadata(KEY).map(serde_json::from_str::<Description>) {
            saved.recipe = self.recipe.config().to_json();
            checkpoint.set_metadata(KEY, serde_json::json!(saved).to_string());
        }
    }

    pub(crate) fn variable_names(&self) -> VariableNames {
        let tensors = self.binding.tensors.iter().map(|tensor| tensor.name.clone()).collect();
        VariableNames { variables: self.compiled.plan.variables.clone(), tensors }
    }

    fn description(&self) -> Result<Description> {
        let (names, values) = (&self.compiled.plan.variables, self.variables()?);
        let pending = names.iter().zip(&values).filter(|(_, value)| **value != 0.0);
        Ok(Description {
            recipe: self.recipe.config().to_json(),
            parameters: self.parameters(),
            rules: self.recipe.config().rule_texts(),
            restarts: pending.filter_map(|(name, _)| Some(Program::restarted(names, name)?.to_owned())).collect(),
            diverged: self.variable_names().tensor(values[Flag::Diverged.index(names.len())]),
        })
    }

    fn parameters(&self) -> Vec<(String, String)> {
        let kind = |spec: &ParamSpec| {
            let shard = spec.shard.as_ref().map(|shard| format!(", shard {shard:?}"));
            format!("{} {:?}{}", spec.dtype, spec.shape, shard.unwrap_or_default())
        };
        self.binding.tensors.iter().map(|tensor| (tensor.name.clone(), kind(&tensor.spec))).collect()
    }

    fn locations(&self) -> Vec<StateLocation> {
        let workspace = &self.compiled.workspace;
        let number = |name, dtype, is_variable, at: usize| StateLocation {
            name,
            dtype,
            shape: vec![],
            is_variable,
            bytes: at..at + 8,
        };
        // The description has the restarts and the flags.
        let names = &self.compiled.plan.variables;
        let variables = names[..names.len() - Flag::ALL.len()].iter().enumerate();
        let variables = variables.filter(|(_, name)| Program::restarted(names, name).is_none());
        let mut locations: Vec<StateLocation> =
            variables.map(|(n, name)| number(format!("{KEY}/run/{name}"), Dtype::F64, true, 8 * n)).collect();
        for (n, tensor) in self.binding.tensors.iter().enumerate() {
            let named = |name: &str| state_name(tensor, name);
            let fields =
                [("step", Dtype::I64, TensorField::Count), ("reset.threshold", Dtype::F64, TensorField::Threshold)];
            for (name, dtype, field) in fields.into_iter().take(1 + usize::from(self.compiled.search.is_some())) {
                locations.push(number(named(name), dtype, false, workspace.offset(workspace.field(field)) + 8 * n));
            }
            for Part { name, dtype, shape, bytes, .. } in workspace.parts[n].iter().cloned() {
                let (name, dtype) = (named(&name), stored_type(dtype));
                locations.push(StateLocation { name, dtype, shape, is_variable: false, bytes });
            }
        }
        locations
    }

    fn check_parameters(&self, saved: &Description) -> Result<()> {
        let own = self.parameters();
        let mut theirs: BTreeMap<_, _> = saved.parameters.iter().map(|(name, kind)| (name, kind)).collect();
        for (name, kind) in &own {
            match theirs.remove(name) {
                Some(saved) if saved == kind => {}
                Some(saved) => {
                    bail!(Checkpoint, "`{name}` is {saved} in the checkpoint, and {kind} here")
                }
                None => bail!(Checkpoint, "the checkpoint has no state for the parameter `{name}`"),
            }
        }
        match theirs.keys().next() {
            Some(name) => {
                bail!(Checkpoint, "the checkpoint has state for `{name}`, which is not a trained parameter here")
            }
            None => Ok(()),
        }
    }

    /// What the checkpoint has for each location. Only reports may be left over, and only they and a clip's start may be missing.
    fn entries<'a>(
        &self,
        checkpoint: &'a Checkpoint,
        locations: &'a [StateLocation],
    ) -> Result<Vec<(&'a StateLocation, &'a StoredTensor)>> {
        let (report, why) =
            (format!("{KEY}/run/{}", Program::REPORT), "it was made with other rules, blocks or precision");
        let mut entries = Vec::new();
        for location @ StateLocation { name, dtype, shape, .. } in locations {
            match checkpoint.tensors.get(name) {
                Some(entry) if (entry.dtype, &entry.shape) == (*dtype, shape) => entries.push((location, entry)),
                Some(entry) => bail!(
                    Checkpoint,
                    "the checkpoint's `{name}` is {} {:?}, not {dtype} {shape:?}: {why}",
                    entry.dtype,
                    entry.shape
                ),
                None if name.starts_with(&report) || location.is_clip_start() => {}
                None => bail!(Checkpoint, "the checkpoint has no `{name}`: {why}"),
            }
        }
        let known: HashSet<&str> = locations.iter().map(|location| location.name.as_str()).collect();
        let prefix = format!("{KEY}/");
        match checkpoint
            .names()
            .find(|name| name.starts_with(&prefix) && !name.starts_with(&report) && !known.contains(name))
        {
            Some(name) => bail!(Checkpoint, "the checkpoint's `{name}` has no place here: {why}"),
            None => Ok(entries),
        }
    }
}

/// A checksum shows that a file is as it was written, but another program may have written it.
fn check_numbers(entries: &[(&StateLocation, &StoredTensor)]) -> Result<()> {
    for (StateLocation { name, dtype, .. }, entry) in entries {
        if let Some(variable) = name.strip_prefix(&format!("{KEY}/run/")) {
            check_variable(variable, name, &SavedValue::Number(bytemuck::pod_read_unaligned(&entry.bytes)))?;
        } else if *dtype == Dtype::I64 {
            check_count(name, &SavedValue::Number(bytemuck::pod_read_unaligned::<i64>(&entry.bytes) as f64))?;
        }
    }
    Ok(())
}
