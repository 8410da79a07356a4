//! The part of a step that starts during the backward pass, with `step.eager` or `step.release`. Frameworks drive it.

use super::param::RawParam;
use super::runner::Runner;
use super::{CompiledStep, Optimizer, exchange};
use crate::Result;
use crate::compiler::ir::{HISTORY, Outcome, Var};
use crate::error::bail;
use crate::runtime::exec::cpu::Ieee;
use crate::runtime::offload::link::Span;

/// After this many applied steps in a row without a preview that stood, `step.eager` gets a warning.
const PATIENCE: u64 = 100;

/// These are no part of the interface.
#[doc(hidden)]
impl Optimizer {
    /// Hands over the gradient of the n-th trained tensor. `is_last` says that no further one is expected in this step.
    ///
    /// # Safety
    ///
    /// As for [`step_raw`](Self::step_raw), for this tensor. With offload the gradient may be written meanwhile, unless
    /// it is released: then it must stay as it is until [`land`](Self::land) has counted it.
    pub unsafe fn offer(&mut self, n: usize, param: RawParam, stream: usize, is_last: bool) -> Result<()> {
        let Some(tensor) = self.binding.tensors.get(n) else { bail!(Usage, "there is no trained tensor {n}") };
        let (param, name, mode) = (param.checked(tensor)?, &tensor.name, self.recipe.config().step.mode);
        if let Runner::Released(release) = &self.compiled.runner
            && release.is_done[n]
        {
            bail!(
                Usage,
                "`{name}` has a second gradient before step(), and `step.release` has already updated it with the \
                 first. Call step() after each backward pass, even one that has failed. To accumulate over several, \
                 add `step.offload`. If the weight is used inside and outside a reentrant checkpoint, pass \
                 `use_reentrant=False`"
            );
        }
        let has_nothing = tensor.spec.elements() == 0 || param.grad == 0;
        if !(mode.release || (mode.eager && is_last)) || (mode.offload && has_nothing) {
            return Ok(());
        }
        let _ieee = Ieee::enter();
        self.lend(n, param)?;
        self.flush(stream)?;
        // Under offload, only the step itself talks to other ranks.
        if !self.has_offers && (mode.is_per_tensor() || (mode.eager && self.compiled.ranks.is_none())) {
            self.search(stream)?;
        }
        self.has_offers = true;
        let CompiledStep { runner, workspace, ranks, .. } = &mut self.compiled;
        let frame = workspace.frame;
        // SAFETY: the caller's promise.
        unsafe {
            if let Runner::Released(release) = runner {
                release.update(n..n + 1, &frame, &self.grads, stream, &mut exchange(workspace, ranks, stream))?;
            }
            runner.offload().map_or(Ok(()), |offload| offload.offer(n, stream, is_last))
        }
    }

    /// With offload and release, how many more of the offered gradients may now be freed, oldest first. It waits so that
    /// few are left, or at the end of a backward pass none. Tensors without elements are not counted.
    pub fn land(&mut self, is_end: bool) -> Result<usize> {
        self.compiled.runner.offload().map_or(Ok(0), |offload| offload.land(is_end))
    }

    /// Forgets the gradients that have been offered to the host for these trained tensors.
    pub fn drop_gradients(&mut self, tensors: &[usize]) -> Result<()> {
        self.compiled.runner.offload().map_or(Ok(()), |offload| offload.drop_gradients(tensors))
    }

    /// The host's sum of the n-th trained tensor's released gradients. With `adopt`, the caller fills it in.
    pub fn held_gradient(&mut self, n: usize, adopt: bool) -> Result<Option<Span>> {
        let exists = self.binding.tensors.get(n).is_some_and(|tensor| tensor.spec.elements() > 0);
        self.compiled.runner.offload().filter(|_| exists).map_or(Ok(None), |offload| offload.held_gradient(n, adopt))
    }

    /// Waits until the state is that after the last step.
    pub fn wait_for_commit(&self) -> Result<()> {
        self.compiled.runner.wait_for_commit()
    }

    /// The same for a caller who may then write the state by itself. The next step will notice if it has.
    ///
    /// # Safety
    ///
    /// The state must be where it was in the last step or offer.
    pub unsafe fn expose_state(&mut self) -> Result<()> {
        let CompiledStep { runner, workspace, .. } = &mut self.compiled;
        // SAFETY: the caller's promise.
        runner.offload().map_or(Ok(()), |offload| unsafe { offload.check_state(workspace, true) })
    }

    /// Whether a backward pass has updated tensors, and the call that ends their step is still to come.
    pub fn is_half_done(&self) -> bool {
        self.compiled.runner.is_half_done()
    }

    /// The error for `what`, if it is.
    pub fn refuse_half_a_step(&self, what: &str) -> Result<()> {
        self.compiled.runner.refuse_half_a_step(what)
    }

    /// How many previews the last call used. Unlike [`stats`](Self::stats), it does not wait for the commit.
    pub fn previewed(&self) -> u64 {
        self.previewed.back().copied().unwrap_or(0)
    }
}

impl Optimizer {
    pub(super) fn before_writing_state(&mut self) -> Result<()> {
        self.compiled.runner.refuse_half_a_step("a change to the state")?;
        self.compiled.runner.offload().map_or(Ok(()), |offload| offload.drop_previews())
    }

    /// Notes how many previews a call has used.
    pub(super) fn count_previews(&mut self, count: u64) {
        self.previewed.drain(..(self.previewed.len() + 1).saturating_sub(HISTORY));
        self.previewed.push_back(count);
        // The commit does not write this variable.
        let outcome = self.compiled.workspace.variables.read::<f64>(8 * Var::Outcome as usize, 1);
        if outcome.is_ok_and(|outcome| outcome == [Outcome::Applied.code()]) && self.unpreviewed < PATIENCE {
            self.unpreviewed = if count == 0 { self.unpreviewed + 1 } else { 0 };
            if self.unpreviewed == PATIENCE {
                self.warnings.push(format!(
                    "`step.eager` has been of no use for {PATIENCE} steps in a row, and only costs time and memory. A \
                     preview is lost when a global clip acts, when gradients or settings change after the backward \
                     pass, under DDP, and always with matrix products. Turn `step.eager` off, or raise the clip's limit"
                ));
            }
        }
    }
}
