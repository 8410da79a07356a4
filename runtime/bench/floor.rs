//! The bandwidth floor: two plain loops that move as many bytes as a plan does.
//!
//! One reads as much as the plan only reads. The other reads and rewrites the rest.

use std::hint::black_box;

use crate::Result;
use crate::compiler::back::cuda::BANDWIDTH;
use crate::runtime::device::Device;
use crate::runtime::device::cuda::{Function, Module};
use crate::runtime::device::isa::Isa;
use crate::runtime::device::memory::Memory;
use crate::runtime::exec::cpu::Pool;

/// The bytes that a GPU thread takes at a time, and that both sizes are rounded up to.
const VECTOR: usize = 16;
const THREADS: usize = 256;
/// The bytes in a CPU job.
const JOB: usize = 1 << 20;

pub struct Floor {
    /// The memory that is read and that is rewritten, each with its number of vectors.
    buffers: Vec<(Memory, usize)>,
    runner: Runner,
}

enum Runner {
    Cpu(Pool),
    Cuda([Function; 2]),
}

impl Floor {
    /// For a plan's `traffic`, summed over all elements.
    pub fn new(device: &Device, [read, rest]: [f64; 2]) -> Result<Self> {
        let mut buffers = Vec::new();
        for bytes in [read, rest / 2.0] {
            let vectors = (bytes as usize).div_ceil(VECTOR).max(1);
            let mut memory = Memory::new(device, vectors * VECTOR)?;
            // Untouched pages would all be the same page of zeros.
            let pattern = crate::runtime::verify::synthetic::random(0, JOB, 1.0);
            for at in (0..vectors * VECTOR).step_by(4 * JOB) {
                memory.write(at, &pattern[..JOB.min((vectors * VECTOR - at) / 4)], 0)?;
            }
            buffers.push((memory, vectors));
        }
        let runner = match device.context().map(|context| Module::new(context, BANDWIDTH)).transpose()? {
            Some(module) => Runner::Cuda([module.function("read_only")?, module.function("read_write")?]),
            None => Runner::Cpu(Pool::new(device.threads())),
        };
        Ok(Self { buffers, runner })
    }

    /// Runs both loops, or queues them.
    pub fn run(&mut self) -> Result<()> {
        for (writes, (memory, vectors)) in self.buffers.iter().enumerate() {
            let (address, bytes) = (memory.address(), vectors * VECTOR);
            match &mut self.runner {
                Runner::Cpu(pool) => pool.each(bytes.div_ceil(JOB), &|_, job| {
                    let (start, count) = ((address as usize + job * JOB) as *mut u32, JOB.min(bytes - job * JOB) / 4);
                    // SAFETY: the jobs are separate parts of the buffer.
                    let words = unsafe { std::slice::from_raw_parts_mut(start, count) };
                    Isa::best().call(
                        #[inline(always)]
                        || if writes == 1 { rewrite(words) } else { read(words) },
                    );
                }),
                Runner::Cuda(kernels) => {
                    let count = *vectors as u64;
                    let mut arguments = [(&raw const address).cast(), (&raw const count).cast()];
                    // SAFETY: the kernels take an address and the number of vectors there.
                    unsafe { kernels[writes].launch([vectors.div_ceil(4 * THREADS), THREADS], &mut arguments, 0)? };
                }
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn read(words: &[u32]) {
    black_box(words.iter().fold(0_u32, |sum, &word| sum.wrapping_add(word)));
}

#[inline(always)]
fn rewrite(words: &mut [u32]) {
    words.iter_mut().for_each(|word| *word = word.wrapping_add(1));
}
