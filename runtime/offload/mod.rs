//! A step on the host for parameters on a device: preview, then commit.
//!
//! The host holds the state, and a copy of each tensor's weights and gradient. Gradients that are
//! [offered](Offload::offer) during the backward pass are copied at once, and a thread works out their tensors' new
//! weights. [`Offload::step`] then settles the verdict, uploads the previews that stand, and steps the other tensors in
//! the ordinary way. The thread writes the state afterwards. Nothing that lasts is written before the verdict, so
//! there is never anything to undo, and the bits are those of the ordinary CPU step.
//!
//! The caller may write its tensors at any time and in any way. So the step takes a checksum of each on the device, and
//! copies again whatever differs from the host's copy.

mod buffers;
pub mod checksum;
mod cuda;
mod host;
pub mod link;
mod stages;
mod worker;

use std::collections::VecDeque;
use std::sync::Arc;

use self::buffers::Buffers;
use self::checksum::checksum_on;
use self::cuda::CudaLink;
use self::host::{Arrival, Bucket, Host};
use self::link::{Event, HostLink, Link, Span};
use self::stages::Stages;
use self::worker::Worker;
use super::device::isa::Isa;
use super::device::memory::Memory;
use super::device::{Device, Stream};
use super::exec::Exchange;
use super::layout::geometry::Geometry;
use super::layout::workspace::Workspace;
use crate::Result;
use crate::compiler::back::abi::Frame;
use crate::compiler::front::{StepMode, Tensor};
use crate::compiler::ir::Array;
use crate::compiler::plan::Plan;

/// What the caller's thread knows of a tensor.
#[derive(Clone, Copy)]
struct Tracked {
    buffers: Buffers,
    elements: usize,
    /// The addresses of its weights and its gradient on the device. The second may be 0.
    on_device: [u64; 2],
    /// Whether its weights have been copied to the host at some time.
    has_weights: bool,
    /// Whether its gradient has been offered since the last step.
    is_offered: bool,
    /// Whether the worker may be using its buffers.
    is_queued: bool,
}

impl Tracked {
    fn weights(&self) -> Span {
        Span { address: self.on_device[0], ..self.buffers.weights }
    }

    fn grad(&self) -> Span {
        Span { address: self.on_device[1], len: if self.on_device[1] == 0 { 0 } else { self.buffers.grad.len } }
    }
}

/// The step of one optimizer with `step.offload`.
pub(super) struct Offload {
    /// It comes first, so that its thread has ended before any memory goes.
    worker: Worker,
    link: Arc<dyn Link>,
    _buffers: Memory,
    /// Pinned room for checksums: two for each tensor that a step checks, and then one for each of `uploaded`.
    sums: Memory,
    mode: StepMode,
    tensors: Vec<Tracked>,
    /// The bucket that is still open.
    open: Vec<Arrival>,
    /// Under release, each closed bucket that may still be reading the device, with its number of gradients.
    in_flight: VecDeque<(Arc<dyn Event>, usize)>,
    /// How many gradients have been read to their end since the caller was last told.
    landed: usize,
    /// The tensors whose weights the last step has uploaded.
    uploaded: Vec<usize>,
}

/// The link to a device, for a model with this many tensors.
pub(super) fn link_to(device: &Device, tensors: usize) -> Result<Arc<dyn Link>> {
    Ok(match device.context() {
        Some(context) => Arc::new(CudaLink::new(device, context, 2 * tensors)?),
        None => Arc::new(HostLink),
    })
}

/// What [`Offload::new`] needs of a compiled step.
pub(super) struct Compiled<'a> {
    pub staged: &'a Plan,
    pub tensors: &'a [Tensor],
    pub geometry: &'a Geometry,
    pub workspace: &'a mut Workspace,
    pub threads: usize,
    pub isa: Isa,
}

impl Offload {
    /// Allocates the buffers, and points the workspace at them.
    pub fn new(device: &Device, link: Arc<dyn Link>, mode: StepMode, compiled: Compiled<'_>) -> Result<Self> {
        let Compiled { staged, tensors, geometry, workspace, threads, isa } = compiled;
        let (memory, buffers) = buffers::allocate(device, mode, tensors)?;
        let mut tracked = Vec::new();
        for (n, (tensor, &buffers)) in tensors.iter().zip(&buffers).enumerate() {
            workspace.point_at(n, Array::PARAM, 0, buffers.weights.address);
            workspace.point_at(n, staged.layouts[tensor.variant].arrays.len() - 1, 0, buffers.spare);
            let (elements, on_device) = (tensor.spec.elements(), [0; 2]);
            tracked.push(Tracked {
                buffers,
                elements,
                on_device,
                has_weights: false,
                is_offered: false,
                is_queued: false,
            });
        }
        let host = Host {
            stages: Stages::new(staged, workspace, geometry, threads, isa),
            link: link.clone(),
            buffers,
            releases: mode.release,
            weights: vec![None; tensors.len()],
            previews: tensors.iter().map(|_| None).collect(),
        };
        Ok(Self {
            worker: Worker::new(host),
            link,
            _buffers: memory,
            sums: Memory::pinned(device, 3 * 8 * tensors.len())?,
            mode,
            tensors: tracked,
            open: vec![],
            in_flight: VecDeque::new(),
            landed: 0,
            uploaded: vec![],
        })
    }

    /// Notes where a tensor's weights and gradient lie on the device. Returns where the step will find them.
    pub fn lend(&mut self, n: usize, on_device: [u64; 2]) -> [u64; 2] {
        let tensor = &mut self.tensors[n];
        tensor.on_device = on_device;
        let has_gradient = on_device[1] != 0 || (self.mode.release && tensor.is_offered);
        [tensor.buffers.weights.address, if has_gradient { tensor.buffers.grad.address } else { 0 }]
    }

    /// Whether the host holds the only copy of a tensor's gradient.
    fn holds(&self, n: usize) -> bool {
        self.mode.release && self.tensors[n].is_offered
    }

    /// Waits until the state is that after the last step.
    pub fn wait_for_commit(&mut self) -> Result<()> {
        self.worker.wait_for_commit()
    }

    /// Waits for all work on the host, after which the workspace may be written.
    fn host(&mut self) -> Result<&mut Host> {
        self.close_bucket()?;
        self.tensors.iter_mut().for_each(|tensor| tensor.is_queued = false);
        self.worker.host()
    }

    /// Waits for all work on the host, and has later work use this many threads.
    pub fn pause(&mut self, threads: Option<usize>) -> Result<()> {
        self.host().map(|host| threads.into_iter().for_each(|threads| host.stages.set_threads(threads)))
    }

    /// The same, before a change to the state.
    pub fn drop_previews(&mut self) -> Result<()> {
        self.host().map(|host| host.previews.fill_with(|| None))
    }

    /// Forgets the gradients that have been offered for these tensors.
    pub fn drop_gradients(&mut self, tensors: &[usize]) -> Result<()> {
        for &n in tensors {
            if self.tensors.get(n).is_some_and(|tensor| tensor.is_offered) {
                self.host()?.previews[n] = None;
                self.tensors[n].is_offered = false;
            }
        }
        Ok(())
    }

    /// Takes the checksum of each previewed tensor's state, and drops the previews for which that has changed. The
    /// first is taken only if the caller `may_write` it from now on, which spares the usual step this pass.
    ///
    /// # Safety
    ///
    /// The workspace must point at live state.
    pub unsafe fn check_state(&mut self, workspace: &Workspace, may_write: bool) -> Result<()> {
        let Host { previews, stages, .. } = self.host()?;
        for (n, slot) in previews.iter_mut().enumerate() {
            slot.take_if(|preview| {
                // SAFETY: the caller's promise.
                let part = |(address, len)| unsafe { checksum_on(stages.pool(), Span { address, len }) };
                let sums = workspace.state_of(n).filter(|_| may_write || preview.state.is_some()).map(part);
                let now = sums.reduce(|all, sum| all.rotate_left(7) ^ sum);
                std::mem::replace(&mut preview.state, now).is_some_and(|before| Some(before) != now)
            });
        }
        Ok(())
    }

    /// The host's sum of a tensor's released gradients, if there is one. With `adopt`, the caller fills it in.
    pub fn held_gradient(&mut self, n: usize, adopt: bool) -> Result<Option<Span>> {
        self.host()?.previews[n].take_if(|_| adopt);
        self.tensors[n].is_offered |= adopt;
        Ok(self.holds(n).then_some(self.tensors[n].buffers.grad))
    }

    /// Starts copying the gradient of a tensor that has been [lent](Self::lend), and with `is_last` previews it.
    ///
    /// # Safety
    ///
    /// As for [`step`](Self::step). Under release, the gradient must stay as it is until it has [landed](Self::land).
    pub unsafe fn offer(&mut self, n: usize, stream: Stream, is_last: bool) -> Result<()> {
        // The worker may be reading the buffers that are about to be filled.
        if self.tensors[n].is_queued {
            self.host()?;
        }
        self.worker.wait_for_commit()?;
        let (adds, is_previewed) = (self.holds(n), self.mode.eager && is_last);
        let brings_weights = is_previewed && !self.tensors[n].has_weights;
        // SAFETY: the caller's promise.
        unsafe {
            self.link.wait_for_stream(stream)?;
            self.download(n, brings_weights, true)?;
        }
        (self.tensors[n].is_offered, self.tensors[n].is_queued) = (true, true);
        self.open.push(Arrival { tensor: n, brings_weights, adds, is_previewed });
        if self.is_full(self.open.iter().map(|arrival| arrival.tensor)) { self.close_bucket() } else { Ok(()) }
    }

    /// Under release, waits until at most one closed bucket is in flight, or at the end of a backward pass none.
    /// Returns how many more of the offered gradients the device may now free, oldest first.
    pub fn land(&mut self, is_end: bool) -> Result<usize> {
        if is_end {
            self.close_bucket()?;
        }
        while self.in_flight.len() > usize::from(!is_end)
            && let Some((landed, gradients)) = self.in_flight.pop_front()
        {
            landed.wait()?;
            self.landed += gradients;
        }
        Ok(std::mem::take(&mut self.landed))
    }

    fn is_full(&self, tensors: impl Iterator<Item = usize>) -> bool {
        tensors.map(|n| self.tensors[n].elements as u64).sum::<u64>() >= self.mode.bucket
    }

    /// Cuts a list of tensors into buckets.
    fn in_buckets<'a>(&self, mut tensors: &'a [usize]) -> Vec<&'a [usize]> {
        let mut buckets = Vec::new();
        while !tensors.is_empty() {
            let mut elements = 0;
            let fills = |&n: &usize| {
                elements += self.tensors[n].elements as u64;
                elements >= self.mode.bucket
            };
            let count = tensors.iter().position(fills).map_or(tensors.len(), |last| last + 1);
            buckets.extend(tensors.split_off(..count));
        }
        buckets
    }

    fn close_bucket(&mut self) -> Result<()> {
        if self.open.is_empty() {
            return Ok(());
        }
        let bucket = Bucket { landed: self.link.record()?, arrivals: std::mem::take(&mut self.open) };
        if self.mode.release {
            self.in_flight.push_back((bucket.landed.clone(), bucket.arrivals.len()));
        }
        // SAFETY: the promise made to `offer`. Whatever writes the workspace or these buffers waits for the worker.
        unsafe { self.worker.send(bucket) }
    }

    /// Queues the copy of a tensor's weights, of its gradient, or of both.
    unsafe fn download(&mut self, n: usize, weights: bool, grad: bool) -> Result<()> {
        let (adds, tensor) = (self.holds(n), &mut self.tensors[n]);
        if weights {
            // SAFETY: the caller's promise.
            unsafe { self.link.download(tensor.buffers.weights.address, tensor.weights())? };
            tensor.has_weights = true;
        }
        if grad {
            let to = if adds { tensor.buffers.spare } else { tensor.buffers.grad.address };
            // SAFETY: the caller's promise.
            unsafe { self.link.download(to, tensor.grad())? };
        }
        Ok(())
    }

    /// Takes the step. Returns what [`Executor::run`](super::exec::Executor::run) does, and how many previews stood.
    ///
    /// # Safety
    ///
    /// The promises of `Executor::run` must hold for the frame, until the commit has been waited for. Every tensor must
    /// have been [lent](Self::lend), and `grads` be what that gave. On the device they must be as `step_raw` asks.
    pub unsafe fn step(
        &mut self,
        frame: &Frame,
        grads: &[u64],
        stream: Stream,
        exchange: Exchange<'_>,
    ) -> Result<(u64, usize)> {
        // SAFETY: the caller's promise.
        unsafe {
            self.link.wait_for_stream(stream)?;
            let buckets = self.download_stale()?;
            let host = self.worker.host()?;
            host.stages.frame = *frame;
            host.stages.grads.copy_from_slice(grads);
            host.settle(buckets, exchange)?;
            let has_waves = !host.stages.waves.list.is_empty();
            let previewed =
                if has_waves { self.upload_waves(exchange).map(|()| vec![]) } else { self.upload_new_weights() }?;
            let spans: Vec<Span> = self.uploaded.iter().map(|&n| self.tensors[n].weights()).collect();
            self.link.checksums(self.sums.address() + 2 * 8 * self.tensors.len() as u64, &spans)?;
            self.link.hold_stream(stream)?;
            self.tensors.iter_mut().for_each(|tensor| tensor.is_offered = false);
            (self.in_flight, self.landed) = (VecDeque::new(), 0);

            let (host, count) = (self.worker.host()?, previewed.len());
            host.previews.fill_with(|| None);
            let news = host.stages.view().news();
            if count > 0 {
                self.worker.commit(previewed)?;
            }
            Ok((news, count))
        }
    }

    /// Compares the device's tensors with the host's copies, and queues copies of those that are missing or stale.
    unsafe fn download_stale(&mut self) -> Result<Vec<Bucket>> {
        let count = self.tensors.len();
        let offered =
            |tensor: &Tracked| Span { len: if tensor.is_offered { tensor.grad().len } else { 0 }, ..tensor.grad() };
        let spans: Vec<Span> = self.tensors.iter().flat_map(|tensor| [tensor.weights(), offered(tensor)]).collect();
        // SAFETY: the caller's promise.
        unsafe { self.link.checksums(self.sums.address(), &spans)? };
        let checked = self.link.record()?;
        self.host()?;
        checked.wait()?;

        let (sums, host) = (self.sums.read::<u64>(0, 3 * count)?, self.worker.host()?);
        self.uploaded.drain(..).zip(&sums[2 * count..]).for_each(|(n, &sum)| host.weights[n] = Some(sum));
        let mut stale = vec![[false; 2]; count];
        for (n, tensor) in self.tensors.iter().enumerate().filter(|(_, tensor)| tensor.elements > 0) {
            let weights = host.weights[n].replace(sums[2 * n]) != Some(sums[2 * n]);
            let landed = host.previews[n].as_ref().and_then(|preview| preview.grad);
            let has_gradient = tensor.on_device[1] != 0;
            stale[n] = [weights, has_gradient && landed != Some(sums[2 * n + 1])];
            if stale[n] != [false; 2] || (landed.is_some() && !has_gradient) {
                host.previews[n] = None;
            }
        }

        let tensors: Vec<usize> = (0..count).filter(|&n| stale[n] != [false; 2]).collect();
        let mut buckets = Vec::new();
        for tensors in self.in_buckets(&tensors) {
            // SAFETY: the caller's promise.
            tensors.iter().try_for_each(|&n| unsafe { self.download(n, stale[n][0], stale[n][1]) })?;
            let arrival = |&tensor: &usize| Arrival {
                tensor,
                adds: stale[tensor][1] && self.holds(tensor),
                ..Arrival::default()
            };
            buckets.push(Bucket { arrivals: tensors.iter().map(arrival).collect(), landed: self.link.record()? });
        }
        Ok(buckets)
    }

    /// Works out the new weights of a settled step, and uploads each bucket of them as soon as it is ready. Returns the
    /// tensors whose previews stand. Their last pass is still due.
    unsafe fn upload_new_weights(&mut self) -> Result<Vec<usize>> {
        let host = self.worker.host()?;
        // SAFETY: the caller's promise.
        let (previewed, others): (Vec<usize>, Vec<usize>) =
            (0..self.tensors.len()).partition(|&n| unsafe { host.has_standing_preview(n) });
        let (finished, unfinished): (Vec<usize>, Vec<usize>) = previewed.iter().partition(|&&n| host.is_finished(n));
        // SAFETY: the caller's promise. Each buffer is written before its copy is queued, and not again in this step.
        unsafe {
            finished.iter().try_for_each(|&n| self.upload(n, self.tensors[n].buffers.spare))?;
            for tensors in self.in_buckets(&unfinished) {
                self.worker.host()?.preview_settled(tensors)?;
                tensors.iter().try_for_each(|&n| self.upload(n, self.tensors[n].buffers.spare))?;
            }
            for tensors in self.in_buckets(&others) {
                self.worker.host()?.commit(tensors)?;
                self.upload_updated(tensors.iter().copied())?;
            }
        }
        Ok(previewed)
    }

    /// The same for a step with matrix products, which has no previews of its weights. It goes wave by wave.
    unsafe fn upload_waves(&mut self, exchange: Exchange<'_>) -> Result<()> {
        for wave in &self.worker.host()?.stages.waves.clone().list {
            // SAFETY: the caller's promise.
            unsafe {
                self.worker.host()?.stages.run_wave(wave.tensors.clone(), exchange)?;
                self.upload_updated(wave.tensors.clone())?;
            }
        }
        Ok(())
    }

    /// Uploads those of some committed tensors whose weights have changed.
    unsafe fn upload_updated(&mut self, tensors: impl Iterator<Item = usize>) -> Result<()> {
        let stages = &self.worker.host()?.stages;
        // SAFETY: the caller's promise.
        unsafe {
            let updated: Vec<usize> = tensors.filter(|&n| stages.updates(n)).collect();
            updated.into_iter().try_for_each(|n| self.upload(n, self.tensors[n].buffers.weights.address))
        }
    }

    unsafe fn upload(&mut self, n: usize, from: u64) -> Result<()> {
        if self.tensors[n].elements == 0 {
            return Ok(());
        }
        self.uploaded.push(n);
        // SAFETY: the caller's promise.
        unsafe { self.link.upload(self.tensors[n].weights(), from) }
    }
}
