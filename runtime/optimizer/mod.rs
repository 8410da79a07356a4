//! The optimizer: a compiled recipe with its state.

mod backward;
pub mod builder;
mod convert;
pub mod param;
pub mod ranks;
mod release;
mod resume;
pub mod runner;
mod state;
pub mod stats;

use std::collections::VecDeque;
use std::fmt::{self, Display};

use self::builder::OptimizerBuilder;
use self::param::{Param, RawParam};
use self::ranks::Ranks;
use self::runner::Runner;
use self::stats::Stats;
use super::device::{Device, Stream};
use super::exec::cpu::Ieee;
use super::exec::{Collective, Executor};
use super::layout::footprint::explain;
use super::layout::workspace::Workspace;
use crate::Result;
use crate::compiler::front::{Binding, ParamSpec, Recipe, Settings, Tensor, lower};
use crate::compiler::ir::{Array, Flag, Fusion, HISTORY, Program, TensorField, Var};
use crate::compiler::plan::Plan;
use crate::error::bail;

/// A recipe, compiled for one model on one device, with the state of the optimizer, the scaler and
/// the clock. The caller owns the parameters and gradients, and lends them to each step.
///
/// On a GPU, [`step`](Self::step) only queues work. Whatever returns statistics or state waits for it.
pub struct Optimizer {
    pub(super) recipe: Recipe,
    pub(super) device: Device,
    pub(super) binding: Binding,
    pub(super) compiled: CompiledStep,
    pub(super) warnings: Vec<String>,
    /// The stream of the last step, which changes to settings and state are queued on.
    pub(super) stream: Stream,
    /// The number of calls so far, which is the clock under `clock = "attempted"`.
    pub(super) calls: u64,
    /// How many stalls have been reported as errors so far.
    pub(super) stalls: u64,
    /// The bit of each flag whose warning has been given.
    pub(super) warned: u64,
    /// Whether the recipe or the binding has changed since the settings table was uploaded.
    pub(super) settings_changed: bool,
    specs: Vec<ParamSpec>,
    head_dim: Option<usize>,
    /// This step's gradients.
    grads: Vec<u64>,
    /// Stand-ins for them that mark the tensors of a magnitude reset, and are never read.
    searched: Vec<u64>,
    /// Whether any gradient has been offered since the last call.
    has_offers: bool,
    warned_idle: bool,
    /// With `step.eager`: how many previews each of the last calls used, and the applied steps since one used any.
    previewed: VecDeque<u64>,
    unpreviewed: u64,
}

/// The code and the memory of an optimizer.
pub(super) struct CompiledStep {
    /// It comes first, so that any thread of its own has ended before the workspace goes.
    pub runner: Runner,
    pub search: Option<Box<dyn Executor>>,
    pub workspace: Workspace,
    pub ranks: Option<Ranks>,
    pub fusion: Fusion,
    pub program: Program,
    pub plan: Plan,
}

impl Optimizer {
    /// Starts making an optimizer for a recipe.
    pub fn builder(recipe: &Recipe) -> OptimizerBuilder {
        OptimizerBuilder::new(recipe)
    }

    pub(super) fn assemble(
        recipe: Recipe,
        device: Device,
        specs: Vec<ParamSpec>,
        head_dim: Option<usize>,
        binding: Binding,
        compiled: CompiledStep,
    ) -> Self {
        let (warnings, grads) = (binding.warnings.clone(), vec![0; binding.tensors.len()]);
        let is_reset = |tensor: &Tensor| tensor.spec.elements() > 0 && binding.classes[tensor.variant].resets;
        let searched = binding.tensors.iter().map(|tensor| is_reset(tensor).into()).collect();
        Self {
            recipe,
            device,
            binding,
            compiled,
            warnings,
            stream: 0,
            calls: 0,
            stalls: 0,
            warned: 0,
            settings_changed: true,
            specs,
            head_dim,
            grads,
            searched,
            has_offers: false,
            warned_idle: false,
            previewed: VecDeque::new(),
            unpreviewed: 0,
        }
    }

    /// Unscales, checks, clips and updates, and moves the scaler, the schedule and the resets on.
    ///
    /// `params` are in the order that they were declared in, frozen ones included. A step with a
    /// non-finite gradient is skipped, which is no error. The `step.max_skips`-th skipped or idle call
    /// in a row gives [`ErrorKind::Stalled`](crate::ErrorKind::Stalled): at once on the CPU, and 32
    /// calls later on a GPU. The call that returns it has still done its work. A step that stores a value
    /// which is not finite leaves a [warning](Self::take_warnings), with the same delay.
    pub fn step(&mut self, params: &mut [Param<'_>]) -> Result<()> {
        self.require_count(params.len())?;
        for n in 0..self.binding.tensors.len() {
            let tensor = &self.binding.tensors[n];
            self.lend(n, params[tensor.position].checked(tensor, self.device.id())?)?;
        }
        // SAFETY: the sizes, types and device were checked, and the borrows rule out overlaps. On a GPU
        // every later use of a buffer is ordered after this work.
        unsafe { self.launch(0) }
    }

    /// As [`step`](Self::step), on memory and a stream that belong to another library.
    ///
    /// `stream` is a `CUstream`, or 0 for the default stream and on the CPU. After one ordinary step
    /// with the same parameters, the call can be captured in a CUDA graph, unless the recipe has a
    /// magnitude reset.
    ///
    /// # Safety
    ///
    /// - Each address must be that of a dense tensor on this device, with the declared shape and type.
    /// - No parameter may overlap another parameter or a gradient.
    /// - Until the work has ended, nothing else may use the parameters, or write the gradients.
    /// - The stream must belong to the device's primary context, and outlive this optimizer's next
    ///   step. If it is not the last step's stream, the caller must have ordered it after that one.
    pub unsafe fn step_raw(&mut self, params: &[RawParam], stream: usize) -> Result<()> {
        self.require_count(params.len())?;
        for n in 0..self.binding.tensors.len() {
            let tensor = &self.binding.tensors[n];
            self.lend(n, params[tensor.position].checked(tensor)?)?;
        }
        // SAFETY: the caller's promise.
        unsafe { self.launch(stream) }
    }

    fn require_count(&self, given: usize) -> Result<()> {
        if given != self.specs.len() {
            bail!(
                Parameter,
                "the step was given {given} parameters, and the optimizer was made for {}",
                self.specs.len()
            );
        }
        Ok(())
    }

    fn lend(&mut self, n: usize, param: RawParam) -> Result<()> {
        let (tensor, CompiledStep { runner, workspace, ranks, .. }) = (&self.binding.tensors[n], &mut self.compiled);
        let exists = tensor.spec.elements() > 0;
        let lent = [param.value, if exists { param.grad } else { 0 }];
        let [value, grad] = runner.offload().map_or(lent, |offload| offload.lend(n, lent));
        workspace.point_at(n, Array::PARAM, 0, value);
        // Another rank may have a gradient for its shard.
        self.grads[n] =
            if grad == 0 && exists && ranks.is_some() { workspace.zeros(&self.binding.tensors)? } else { grad };
        Ok(())
    }

    /// Queues what has changed in the settings and the addresses.
    pub(super) fn flush(&mut self, stream: Stream) -> Result<()> {
        let CompiledStep { runner, workspace, .. } = &mut self.compiled;
        if let Some(offload) = runner.offload().filter(|_| self.settings_changed || workspace.has_moved()) {
            offload.pause(None)?;
        }
        self.stream = stream;
        if self.settings_changed {
            let values = Settings::new(self.recipe.config(), &self.binding.choices).values;
            workspace.memory.write(workspace.offset(workspace.frame.settings), &values, stream)?;
            self.settings_changed = false;
        }
        workspace.flush(stream)
    }

    /// # Safety
    ///
    /// As for `step_raw`, for what `lend` was given.
    unsafe fn launch(&mut self, stream: Stream) -> Result<()> {
        let _ieee = Ieee::enter();
        self.flush(stream)?;
        if !self.compiled.runner.is_half_done() {
            self.search(stream)?;
        }
        let CompiledStep { runner, workspace, ranks, .. } = &mut self.compiled;
        let frame = workspace.frame;
        // SAFETY: the caller's promise.
        let (news, previewed) = unsafe {
            runner.offload().map_or(Ok(()), |offload| offload.check_state(workspace, false))?;
            runner.run(&frame, &self.grads, stream, &mut exchange(workspace, ranks, stream))?
        };
        self.calls += 1;
        let has_offers = std::mem::take(&mut self.has_offers) && self.recipe.config().step.mode.is_per_tensor();
        let holds_any = || ranks.is_none() || self.grads.iter().any(|&grad| grad != 0);
        if !self.warned_idle
            && !has_offers
            && self.grads.iter().all(|&grad| grad == 0 || grad == frame.zeros)
            && holds_any()
        {
            self.warned_idle = true;
            let what = if ranks.is_some() { " on this rank" } else { ", and updated nothing" };
            self.warnings.push(format!("a step had no gradient at all{what}. {}", stats::IDLE_CAUSES));
        }
        if self.recipe.config().step.mode.eager {
            self.count_previews(previewed as u64);
        }
        if news & !Flag::STALLS & !self.warned != 0 {
            self.report_flags(&self.variables()?);
        }
        if news & Flag::STALLS > self.stalls { self.report_stall(&self.variables()?) } else { Ok(()) }
    }

    /// Finds the thresholds of a magnitude reset, if one falls on this call. A skip changes no state, so they hold
    /// until the reset is applied.
    fn search(&mut self, stream: Stream) -> Result<()> {
        let CompiledStep { runner, search, workspace, ranks, .. } = &mut self.compiled;
        let is_due = || self.recipe.config().reset.as_ref().is_some_and(|reset| reset.falls_on(self.calls));
        let Some(search) = search.as_mut().filter(|_| is_due()) else { return Ok(()) };
        runner.offload().map_or(Ok(()), |offload| offload.pause(None))?;
        let (frame, mut exchange) = (workspace.frame, exchange(workspace, ranks, stream));
        // SAFETY: the search reads the workspace alone.
        (0..lower::SEARCH_ROUNDS)
            .try_for_each(|_| unsafe { search.run(&frame, &self.searched, stream, &mut exchange) }.map(drop))
    }

    /// Warns of each raised flag, once.
    fn report_flags(&mut self, variables: &[f64]) {
        let names = self.variable_names();
        for flag in Flag::ALL {
            if self.warned & flag.bit() == 0
                && let Some(warning) = stats::warning(flag, variables, &names)
            {
                self.warnings.push(warning);
                self.warned |= flag.bit();
            }
        }
    }

    /// The error for a stall that the caller has not been told of.
    fn report_stall(&mut self, variables: &[f64]) -> Result<()> {
        let stalls = variables[Var::Stalls as usize] as u64;
        if std::mem::replace(&mut self.stalls, stalls) < stalls {
            return Err(stats::stalled(variables, &self.variable_names(), &self.recipe));
        }
        Ok(())
    }

    /// The state of the run after the last call. A stall that no step has reported yet is an error here,
    /// once, unless the step is sharded: ranks must all fail at the same call.
    pub fn stats(&mut self) -> Result<Stats> {
        let variables = self.variables()?;
        self.report_flags(&variables);
        if self.compiled.ranks.is_none() {
            self.report_stall(&variables)?;
        }
        Ok(Stats { previewed: self.previewed(), ..Stats::new(&variables, &self.variable_names()) })
    }

    /// The statistics after each of the last 1,024 calls, oldest first, for one wait. Calls before a
    /// [`restore`](Self::restore) are left out, but for the last.
    pub fn history(&self) -> Result<Vec<Stats>> {
        self.compiled.runner.wait_for_commit()?;
        let names = self.variable_names();
        let values = self.compiled.workspace.variables.read::<f64>(0, names.variables.len() * (1 + HISTORY))?;
        let mut all: Vec<_> = stats::history(&values, &names).into_iter().map(|row| Stats::new(row, &names)).collect();
        all.iter_mut().rev().zip(self.previewed.iter().rev()).for_each(|(stats, &count)| stats.previewed = count);
        Ok(all)
    }

    /// The address, on the device, of the f64 scale for the next backward pass. A kernel that reads
    /// it there spares the host the wait for [`stats`](Self::stats). It must not be written. With `step.offload`
    /// it is an address on the host.
    pub fn scale_address(&self) -> u64 {
        self.compiled.workspace.frame.variables + 8 * Var::Scale as u64
    }

    /// Each trained parameter's name, and the norm of its unscaled gradient in the last call.
    pub fn grad_norms(&self) -> Result<Vec<(String, f64)>> {
        Ok(self.binding.tensors.iter().map(|tensor| tensor.name.clone()).zip(self.field(TensorField::Norm)?).collect())
    }

    /// Changes a number of the recipe, from the next step on: `set("clip.max_norm", 0.5)`.
    ///
    /// Nothing is compiled again, so a key that decides the code or the state is refused. A new cap
    /// or floor takes hold at the end of the next step, whose gradients may already be scaled.
    pub fn set(&mut self, key: &str, value: impl Display) -> Result<()> {
        let recipe = self.recipe.with(key, value)?;
        let Some(binding) = self.rebind(&recipe)? else {
            bail!(Recipe, "this change to `{key}` needs other code or state; make a new optimizer with it");
        };
        self.adopt(recipe, binding);
        self.flush(self.stream)
    }

    /// Binds another recipe, if the code and state that there are would serve it.
    pub(super) fn rebind(&self, recipe: &Recipe) -> Result<Option<Binding>> {
        let _ieee = Ieee::enter();
        let binding = Binding::new(recipe.config(), &self.specs, self.head_dim)?;
        let same = binding.tensors == self.binding.tensors
            && recipe.config().step.mode == self.recipe.config().step.mode
            && lower::step(recipe.config(), &binding.classes, self.compiled.fusion)? == self.compiled.program;
        Ok(same.then_some(binding))
    }

    pub(super) fn adopt(&mut self, recipe: Recipe, binding: Binding) {
        (self.recipe, self.binding, self.settings_changed) = (recipe, binding, true);
    }

    /// The recipe as it is now.
    pub fn recipe(&self) -> &Recipe {
        &self.recipe
    }

    /// The warnings that have come up since the last call, from building, stepping and restoring.
    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    /// A description of the plan, of the rule, block and settings that each parameter got, and of the memory.
    pub fn explain(&self) -> String {
        let (plan, mode) = (&self.compiled.plan, self.recipe.config().step.mode);
        format!("{} on {}\n{}", self.recipe.name(), self.device, explain(mode, &self.binding, &self.specs, plan))
    }

    pub(super) fn variables(&self) -> Result<Vec<f64>> {
        self.compiled.runner.wait_for_commit()?;
        self.compiled.workspace.variables.read(0, self.compiled.plan.variables.len())
    }

    pub(super) fn field(&self, field: TensorField) -> Result<Vec<f64>> {
        let workspace = &self.compiled.workspace;
        let words = workspace.memory.read(workspace.offset(workspace.field(field)), self.binding.tensors.len())?;
        let value = |word: u64| if field == TensorField::Count { word as f64 } else { f64::from_bits(word) };
        Ok(words.into_iter().map(value).collect())
    }
}

/// Runs collectives on a workspace.
fn exchange(
    workspace: &mut Workspace,
    ranks: &Option<Ranks>,
    stream: Stream,
) -> impl FnMut(Collective<'_>) -> Result<()> {
    let stream = if workspace.device.is_cuda() { stream } else { 0 };
    move |collective| ranks.as_ref().map_or(Ok(()), |ranks| ranks.run(collective, workspace, stream))
}

impl fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Optimizer({} for {} tensors on {})", self.recipe.name(), self.binding.tensors.len(), self.device)
    }
}
