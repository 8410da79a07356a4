//! The host's share of an offloaded step: what it does with copies that have landed, early or in the step itself.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use super::buffers::Buffers;
use super::checksum::checksum_on;
use super::link::{Event, Link};
use super::stages::{Side, Stages};
use crate::Result;
use crate::runtime::exec::Exchange;

/// The copies of one tensor in a bucket.
#[derive(Clone, Copy, Default)]
pub struct Arrival {
    pub tensor: usize,
    /// Whether its weights come too, with no checksum from the device.
    pub brings_weights: bool,
    /// Whether its gradient lands in the spare buffer, to be added to an earlier one.
    pub adds: bool,
    pub is_previewed: bool,
}

/// Copies that land together.
pub struct Bucket {
    pub arrivals: Vec<Arrival>,
    pub landed: Arc<dyn Event>,
}

impl Bucket {
    fn tensors(&self, keep: impl Fn(&Arrival) -> bool) -> Vec<usize> {
        self.arrivals.iter().filter(|arrival| keep(arrival)).map(|arrival| arrival.tensor).collect()
    }
}

/// What has been worked out for a tensor before the step, and from what.
pub struct Preview {
    /// The checksum of the gradient as it landed, unless that has been released.
    pub grad: Option<u64>,
    /// That of the state, from when the caller was first given a chance to write it.
    pub state: Option<u64>,
    /// The operands of each phase.
    operands: Vec<Vec<u64>>,
    /// Whether its last pass has run, and the spare buffer holds the new weights.
    is_finished: bool,
}

/// All that the worker thread uses. That thread owns it while it runs, so nothing else can touch it meanwhile.
///
/// # Safety
///
/// For each unsafe method: the promises of [`Stages`], and no copy into a buffer that it uses may be under way.
pub struct Host {
    pub stages: Stages,
    pub link: Arc<dyn Link>,
    pub buffers: Vec<Buffers>,
    pub releases: bool,
    /// The checksum of each tensor's weights in its buffer, once they are there.
    pub weights: Vec<Option<u64>>,
    pub previews: Vec<Option<Preview>>,
}

#[allow(clippy::undocumented_unsafe_blocks, reason = "each has the promise that the type asks for")]
impl Host {
    /// Waits for a bucket, and completes its tensors' buffers.
    unsafe fn receive(&mut self, bucket: &Bucket) -> Result<()> {
        bucket.landed.wait()?;
        for &Arrival { tensor, brings_weights, adds, .. } in &bucket.arrivals {
            let (buffers, pool) = (self.buffers[tensor], self.stages.pool());
            self.previews[tensor] = None;
            if brings_weights {
                self.weights[tensor] = Some(unsafe { checksum_on(pool, buffers.weights) });
            }
            if adds {
                unsafe { buffers.add_spare(pool) };
            }
        }
        Ok(())
    }

    /// The worker's task during a backward pass. It ends once the sender has gone and all buckets are in.
    ///
    /// Reductions come first, since they serve even a step that is clipped. The last pass fills the waits for copies.
    pub unsafe fn serve(&mut self, buckets: &Receiver<Bucket>) -> Result<()> {
        let (mut due, mut unfinished) = (VecDeque::<Bucket>::new(), VecDeque::<Vec<usize>>::new());
        loop {
            self.link.before_task();
            let is_open = loop {
                match buckets.try_recv() {
                    Ok(bucket) => due.push_back(bucket),
                    Err(why) => break why == std::sync::mpsc::TryRecvError::Empty,
                }
            };
            let is_idle = due.front().map_or(Ok(is_open), |next| next.landed.has_happened().map(|has| !has))?;
            if let Some(tensors) = unfinished.pop_front_if(|_| is_idle) {
                unsafe { self.finish_previews(&tensors)? };
            } else if let Some(bucket) = due.pop_front().or_else(|| buckets.recv().ok()) {
                let tensors = bucket.tensors(|arrival| arrival.is_previewed);
                unsafe { self.receive(&bucket).and_then(|()| self.start_previews(&tensors))? };
                unfinished.push_back(tensors);
            } else {
                return Ok(());
            }
        }
    }

    /// Runs all of the preview but its last pass.
    unsafe fn start_previews(&mut self, tensors: &[usize]) -> Result<()> {
        let last = self.stages.last();
        tensors.iter().for_each(|&n| self.stages.grads[n] = self.buffers[n].grad.address);
        unsafe { self.stages.run(Side::Preview, 0..last, tensors)? };
        for &n in tensors {
            let grad = (!self.releases).then(|| unsafe { checksum_on(self.stages.pool(), self.buffers[n].grad) });
            let operands = (0..=last).map(|phase| unsafe { self.stages.operands(Side::Preview, phase, n) }).collect();
            self.previews[n] = Some(Preview { grad, state: None, operands, is_finished: false });
        }
        Ok(())
    }

    /// Runs the preview's last pass.
    unsafe fn finish_previews(&mut self, tensors: &[usize]) -> Result<()> {
        let last = self.stages.last();
        unsafe { self.stages.run(Side::Preview, last..last + 1, tensors)? };
        for &n in tensors {
            if let Some(preview) = &mut self.previews[n] {
                // The run's cells are those of the latest bucket, whose settings may have been others.
                preview.operands[last] = unsafe { self.stages.operands(Side::Preview, last, n) };
                preview.is_finished = true;
            }
        }
        Ok(())
    }

    unsafe fn stands(&mut self, phase: usize, tensor: usize) -> bool {
        let assumed = self.previews[tensor].as_ref().map(|preview| &preview.operands[phase]);
        assumed.is_some_and(|assumed| *assumed == unsafe { self.stages.operands(Side::Step, phase, tensor) })
    }

    /// Runs every phase of the step but the last. The first pass takes each of `buckets` as it lands.
    pub unsafe fn settle(&mut self, mut buckets: Vec<Bucket>, exchange: Exchange<'_>) -> Result<()> {
        unsafe { self.stages.view().keep_history() };
        for phase in 0..self.stages.last() {
            if !self.stages.is_pass(phase) {
                unsafe { self.stages.run_all(phase, exchange)? };
                continue;
            }
            let mut is_due = vec![true; self.buffers.len()];
            buckets.iter().flat_map(|bucket| &bucket.arrivals).for_each(|arrival| is_due[arrival.tensor] = false);
            let (done, here): (Vec<usize>, Vec<usize>) =
                (0..is_due.len()).filter(|&n| is_due[n]).partition(|&n| unsafe { self.stands(phase, n) });
            done.into_iter().for_each(|n| unsafe { self.stages.take_folds(phase, n) });
            unsafe { self.stages.run(Side::Step, phase..phase + 1, &here)? };
            for bucket in buckets.drain(..) {
                unsafe { self.receive(&bucket)? };
                unsafe { self.stages.run(Side::Step, phase..phase + 1, &bucket.tensors(|_| true))? };
            }
        }
        Ok(())
    }

    /// Whether a settled step updates a tensor to just what its preview gives.
    pub unsafe fn has_standing_preview(&mut self, tensor: usize) -> bool {
        unsafe { self.stages.updates(tensor) && self.stands(self.stages.last(), tensor) }
    }

    pub fn is_finished(&self, tensor: usize) -> bool {
        self.previews[tensor].as_ref().is_some_and(|preview| preview.is_finished)
    }

    /// Puts these tensors' new weights in their spare buffers, from the cells of a settled step.
    pub unsafe fn preview_settled(&mut self, tensors: &[usize]) -> Result<()> {
        let last = self.stages.last();
        unsafe { self.stages.run(Side::SettledPreview, last..last + 1, tensors) }
    }

    /// Runs the step's last pass.
    pub unsafe fn commit(&mut self, tensors: &[usize]) -> Result<()> {
        let last = self.stages.last();
        unsafe { self.stages.run(Side::Step, last..last + 1, tensors) }
    }
}
