//! Launches a plan's kernel.

mod products;

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use self::products::Multiplier;
use super::{Collective, Exchange, Executor, Options, matrices};
use crate::Result;
use crate::compiler::back::abi::{Call, Frame};
use crate::compiler::back::cuda::{self, FEW_GRADS, Form, Task, UPLOAD};
use crate::compiler::front::Products;
use crate::compiler::ir::{Place, Var};
use crate::compiler::plan::Plan;
use crate::runtime::device::cuda::{Context, Function, Module};
use crate::runtime::device::memory::{ALIGN, Memory};
use crate::runtime::device::{Device, Stream};
use crate::runtime::layout::geometry::Geometry;
use crate::runtime::layout::waves::{Wave, Waves};

/// How many calls late the host learns of a stall. It waits only if the GPU is further behind.
const LAG: u64 = 32;

/// Sizes for the arguments' list of gradients. A launch copies all of it, so it is kept short.
/// All but the first need CUDA 12.1.
const CAPACITIES: [usize; 4] = [FEW_GRADS, 1024, 2048, 4064];

/// A plan, loaded on a GPU.
pub struct Kernel {
    /// The barrier's counters, and then room for gradient addresses that do not fit in a launch.
    ///
    /// It comes first, because freeing it waits for the queued steps that use the other fields. No other wait
    /// covers the replays of graphs, and also spares a capture.
    memory: Memory,
    context: Arc<Context>,
    plan: Plan,
    form: Form,
    most_blocks: usize,
    /// The plan in that form.
    code: Code,
    /// The fused form, once the driver has refused it. A graph that was captured earlier still launches it.
    refused: Option<Code>,
    waves: Arc<Waves>,
    /// Only a plan with products has one.
    multiplier: Option<Multiplier>,
    /// Only a plan that counts stalls has one.
    mailbox: Option<Mailbox>,
    /// A [`Call`], and then the gradients' addresses.
    call: Vec<u64>,
}

/// The kernels of one form.
struct Code {
    /// The launches of a step, and the blocks in each.
    launches: Vec<(Function, usize)>,
    /// What the split form queues: once, and then for each wave.
    tasks: [Vec<Task>; 2],
    upload: Option<Function>,
}

impl Code {
    fn load(context: &Arc<Context>, plan: &Plan, form: Form, most_blocks: usize) -> Result<Self> {
        let source = cuda::print(plan, form);
        let module = Module::new(context, &source.text)?;
        let launch = |entry: &String| {
            let function = module.function(entry)?;
            let blocks = function.resident_blocks(form.tuning.threads)?.min(most_blocks);
            Ok((function, blocks.max(1)))
        };
        Ok(Self {
            launches: source.entries.iter().map(launch).collect::<Result<_>>()?,
            tasks: source.tasks,
            upload: form.uploaded.then(|| module.function(UPLOAD)).transpose()?,
        })
    }
}

impl Kernel {
    pub fn new(
        device: &Device,
        context: &Arc<Context>,
        plan: &Plan,
        (geometry, waves): (&Geometry, &Arc<Waves>),
        products: Products,
        options: &Options,
    ) -> Result<Self> {
        let tensors = geometry.records.len();
        let capacities =
            if context.driver.min(context.nvrtc.version) >= (12, 1) { &CAPACITIES[..] } else { &CAPACITIES[..1] };
        let grads =
            capacities.iter().copied().find(|&room| room >= tensors).unwrap_or(capacities[capacities.len() - 1]);
        let form = Form {
            split: options.split || !context.cooperative || plan.exchanges().next().is_some() || plan.wave().is_some(),
            grads,
            uploaded: tensors > grads,
            tuning: options.tuning.unwrap_or_default(),
        };
        let jobs = geometry.jobs.iter().map(Vec::len).max().unwrap_or(0);
        let most_blocks = jobs.min(options.max_blocks.unwrap_or(usize::MAX));
        let mut code = Code::load(context, plan, form, most_blocks)?;
        if let Some(blocks) = options.fused_blocks.filter(|_| !form.split) {
            code.launches[0].1 = blocks;
        }
        Ok(Self {
            memory: Memory::new(device, ALIGN + 8 * tensors)?,
            context: context.clone(),
            plan: plan.clone(),
            form,
            most_blocks,
            code,
            refused: None,
            waves: waves.clone(),
            multiplier: plan.wave().map(|_| Multiplier::new(device, context, products)).transpose()?,
            mailbox: plan.writes(Place::Variable(Var::Stalls as usize)).then(|| Mailbox::new(context)).transpose()?,
            call: vec![0; Call::WORDS + grads],
        })
    }

    /// Queues the split form's tasks, or with a wave those of a wave.
    ///
    /// # Safety
    ///
    /// As for [`Executor::run`], and the call must have been filled in.
    unsafe fn queue(&self, frame: &Frame, wave: Option<&Wave>, stream: Stream, exchange: Exchange<'_>) -> Result<()> {
        let mut arguments: [*const c_void; 2] = [std::ptr::from_ref(frame).cast(), self.call.as_ptr().cast()];
        for task in &self.code.tasks[usize::from(wave.is_some())] {
            match (task, wave.zip(self.multiplier.as_ref())) {
                (Task::Launch(n), _) => {
                    let (function, blocks) = &self.code.launches[*n];
                    // SAFETY: the caller's promise.
                    unsafe { function.launch([*blocks, self.form.tuning.threads], &mut arguments, stream)? };
                }
                (Task::Exchange(stretch), _) => exchange(Collective::Sum(stretch))?,
                // The host never learns the verdict, so a skipped step multiplies whatever the arena holds.
                (Task::Products(variants), Some((wave, multiplier))) => {
                    matrices::run(
                        variants,
                        &self.plan.layouts,
                        (&self.waves, wave),
                        exchange,
                        |operation, batch, _| {
                            // SAFETY: the matrices lie in the arena.
                            unsafe { multiplier.queue(operation, batch.tensors.len(), stream) }
                        },
                    )?;
                }
                (Task::Products(_), None) => unreachable!("products are within waves"),
            }
        }
        Ok(())
    }
}

fn header(call: &mut [u64]) -> &mut Call {
    &mut bytemuck::cast_slice_mut(&mut call[..Call::WORDS])[0]
}

impl Executor for Kernel {
    unsafe fn run(&mut self, frame: &Frame, grads: &[u64], stream: Stream, exchange: Exchange<'_>) -> Result<u64> {
        let (threads, table) = (self.form.tuning.threads, self.memory.address() + ALIGN as u64);
        // SAFETY: the caller vouches for the stream, the frame and the gradients. The arguments have
        // the layouts of the kernel that was printed for this form, and the driver copies them.
        unsafe {
            // A recorded launch is replayed without the host, so nobody would read its mail.
            let recorded = self.context.is_capturing(stream)?;
            let mailbox = self.mailbox.as_ref().filter(|_| !recorded);
            let stalls = mailbox.as_ref().map_or(Ok(0), |mailbox| mailbox.collect(stream))?;
            // Addresses travel by value, so they cannot race with a launch that is still queued.
            for (n, part) in grads.chunks(self.form.grads).enumerate() {
                self.call[Call::WORDS..][..part.len()].copy_from_slice(part);
                if let Some(upload) = &self.code.upload {
                    header(&mut self.call).table = table + (8 * n * self.form.grads) as u64;
                    let count = part.len() as u32;
                    upload.launch([1, threads], &mut [self.call.as_ptr().cast(), (&raw const count).cast()], stream)?;
                }
            }
            let (mail, number) = mailbox.as_ref().map_or((0, 0), |mailbox| mailbox.next());
            *header(&mut self.call) = Call { sync: self.memory.address(), mail, table, number };
            let mut arguments: [*const c_void; 2] = [std::ptr::from_ref(frame).cast(), self.call.as_ptr().cast()];
            let (first, blocks) = &self.code.launches[0];
            if !self.form.split && !first.launch_cooperative([*blocks, threads], &mut arguments, stream)? {
                // Nothing has run, and both forms work in the same memory and give the same bits.
                let form = Form { split: true, ..self.form };
                let split = Code::load(&self.context, &self.plan, form, self.most_blocks)?;
                (self.form, self.refused) = (form, Some(std::mem::replace(&mut self.code, split)));
            }
            if self.form.split {
                self.queue(frame, None, stream, exchange)?;
                self.waves
                    .within(frame)
                    .try_for_each(|(wave, frame)| self.queue(&frame, Some(wave), stream, exchange))?;
            }
            self.mailbox.iter_mut().filter(|_| !recorded).for_each(|mailbox| mailbox.sent += 1);
            Ok(stalls)
        }
    }
}

/// A ring of words in host memory. Each step writes its number and the count of stalls into one, in
/// a single store, so the host reads them without asking the driver.
struct Mailbox {
    context: Arc<Context>,
    host: usize,
    device: u64,
    sent: u64,
}

impl Mailbox {
    fn new(context: &Arc<Context>) -> Result<Self> {
        let (host, device) = context.allocate_mapped(8 * LAG as usize)?;
        Ok(Self { context: context.clone(), host, device, sent: 0 })
    }

    /// The address and the number for the next step, counted from 1.
    fn next(&self) -> (u64, u64) {
        (self.device + 8 * (self.sent % LAG), self.sent + 1)
    }

    /// The count of stalls after the step whose word the next one will reuse.
    unsafe fn collect(&self, stream: Stream) -> Result<u64> {
        let Some(number) = (self.sent + 1).checked_sub(LAG).filter(|&number| number > 0) else {
            return Ok(0);
        };
        // SAFETY: the word is aligned and lies in the ring, and the device stores it whole.
        let word = unsafe { AtomicU64::from_ptr((self.host as *mut u64).add((self.sent % LAG) as usize)) };
        // Asking the stream ends the wait if a kernel has failed.
        // SAFETY: the caller vouches for the stream.
        while (word.load(Ordering::Acquire) >> 32) as u32 != number as u32 && unsafe { self.context.is_busy(stream)? } {
            std::thread::yield_now();
        }
        Ok(word.load(Ordering::Acquire) & u64::from(u32::MAX))
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // SAFETY: this is the allocation of `new`.
        unsafe { self.context.free_host(self.host) };
    }
}
