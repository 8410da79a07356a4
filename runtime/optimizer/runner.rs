//! The three ways of taking a step, which `[step]` chooses between.

use std::sync::{Mutex, PoisonError};

use super::release::Release;
use crate::Result;
use crate::compiler::back::abi::Frame;
use crate::error::bail;
use crate::runtime::device::Stream;
use crate::runtime::exec::{Exchange, Executor};
use crate::runtime::offload::Offload;

pub(crate) enum Runner {
    /// All at once, where the parameters are.
    Whole(Box<dyn Executor>),
    Released(Box<Release>),
    /// The lock lets calls that only read the optimizer wait for the commit.
    Offloaded(Box<Mutex<Offload>>),
}

impl Runner {
    pub fn offload(&mut self) -> Option<&mut Offload> {
        let Self::Offloaded(offload) = self else { return None };
        Some(offload.get_mut().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn set_threads(&mut self, threads: usize) -> Result<()> {
        match self {
            Self::Whole(step) => step.set_threads(threads),
            Self::Released(release) => release.halves.iter_mut().for_each(|half| half.set_threads(threads)),
            Self::Offloaded(_) => {}
        }
        self.offload().map_or(Ok(()), |offload| offload.pause(Some(threads)))
    }

    /// Takes the step, or what is left of it. Returns what [`Executor::run`] does, and how many previews stood.
    ///
    /// # Safety
    ///
    /// As for `Executor::run`, and under offload for [`Offload::step`].
    pub unsafe fn run(
        &mut self,
        frame: &Frame,
        grads: &[u64],
        stream: Stream,
        exchange: Exchange<'_>,
    ) -> Result<(u64, usize)> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Whole(step) => Ok((step.run(frame, grads, stream, exchange)?, 0)),
                Self::Released(release) => Ok((release.finish(frame, grads, stream, exchange)?, 0)),
                Self::Offloaded(offload) => {
                    offload.get_mut().unwrap_or_else(PoisonError::into_inner).step(frame, grads, stream, exchange)
                }
            }
        }
    }

    /// Waits until the workspace holds all that the last step has done.
    pub fn wait_for_commit(&self) -> Result<()> {
        let Self::Offloaded(offload) = self else { return Ok(()) };
        offload.lock().unwrap_or_else(PoisonError::into_inner).wait_for_commit()
    }

    /// Whether a backward pass has updated tensors, and the call that ends their step is still to come.
    pub fn is_half_done(&self) -> bool {
        matches!(self, Self::Released(release) if release.is_done.contains(&true))
    }

    /// The error for `what`, if it is.
    pub fn refuse_half_a_step(&self, what: &str) -> Result<()> {
        if self.is_half_done() {
            bail!(
                Usage,
                "with `step.release` the backward pass has updated the weights, and only step() moves the scaler and \
                 the clock. So {what} cannot come between the two: call step() first"
            );
        }
        Ok(())
    }
}
