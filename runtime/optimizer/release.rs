//! A step with `step.release` and no offload: each tensor is updated as soon as it has its gradient.

use std::ops::Range;

use crate::Result;
use crate::compiler::back::abi::Frame;
use crate::runtime::device::Stream;
use crate::runtime::exec::{Exchange, Executor};
use crate::runtime::layout::geometry::Geometry;

/// The two [halves](crate::compiler::plan::Plan::halves) of a step.
pub(crate) struct Release {
    pub halves: [Box<dyn Executor>; 2],
    geometry: Geometry,
    /// For each tensor, whether the first half has run on it in this call.
    pub is_done: Vec<bool>,
}

impl Release {
    pub fn new(halves: [Box<dyn Executor>; 2], geometry: &Geometry) -> Self {
        Self { halves, geometry: geometry.clone(), is_done: vec![false; geometry.records.len()] }
    }

    /// Runs the first half on some tensors.
    ///
    /// # Safety
    ///
    /// As for [`Executor::run`], for those tensors.
    pub unsafe fn update(
        &mut self,
        tensors: Range<usize>,
        frame: &Frame,
        grads: &[u64],
        stream: Stream,
        exchange: Exchange<'_>,
    ) -> Result<()> {
        let frame = self.geometry.narrowed(frame, tensors.clone());
        // SAFETY: the caller's promise.
        unsafe { self.halves[0].run(&frame, grads, stream, exchange)? };
        self.is_done[tensors].fill(true);
        Ok(())
    }

    /// Runs the first half on the tensors that have not had it, and then the second.
    ///
    /// # Safety
    ///
    /// As for [`Executor::run`].
    pub unsafe fn finish(
        &mut self,
        frame: &Frame,
        grads: &[u64],
        stream: Stream,
        exchange: Exchange<'_>,
    ) -> Result<u64> {
        while let Some(start) = self.is_done.iter().position(|&is_done| !is_done) {
            let count = self.is_done[start..].iter().take_while(|&&is_done| !is_done).count();
            // SAFETY: the caller's promise.
            unsafe { self.update(start..start + count, frame, grads, stream, exchange)? };
        }
        self.is_done.fill(false);
        // SAFETY: the caller's promise.
        unsafe { self.halves[1].run(frame, grads, stream, exchange) }
    }
}
