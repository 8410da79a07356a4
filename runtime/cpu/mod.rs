//! Runs a plan on the CPU: passes through the tile interpreter, with SIMD and threads.

#[cfg(target_arch = "x86_64")]
mod avx2;
pub mod codec;
mod grouped;
mod kernels;
mod pool;
mod run;
mod simd;
mod sweep;
mod tile;

pub(super) use pool::Pool;
pub use simd::Isa;

use std::ops::Range;
use std::sync::Mutex;

use self::tile::Code;
use super::geometry::{Job, Tiling};
use super::view::View;
use super::workspace::Frame;
use super::{Exchange, Executor, Stream};
use crate::Result;
use crate::compiler::ir::Level;
use crate::compiler::plan::{Named, Offset, Phase, Plan, Scalar};

/// A piece is long enough to hide its set-up, and short enough to share a small model among threads.
pub const TILING: Tiling = Tiling { piece: 1 << 16, threads: 64, teams: false };

enum Work {
    Pass(Vec<Vec<Code>>),
    Sweep(Level, Vec<Vec<Named<Scalar>>>),
    Exchange(Range<Offset>),
}

/// What one thread works in. It is made once, so that a step allocates nothing.
struct Scratch {
    tiles: tile::Scratch,
    values: Vec<f64>,
}

/// A plan, compiled for the CPU.
pub(super) struct Cpu {
    phases: Vec<Work>,
    arrays: usize,
    variables: usize,
    pool: Pool,
    scratch: Vec<Mutex<Scratch>>,
}

impl Cpu {
    pub fn new(plan: &Plan, threads: usize, isa: Isa) -> Self {
        let work = |phase: &Phase| match phase {
            Phase::Exchange(stretch) => Work::Exchange(stretch.clone()),
            Phase::Sweep(level, bodies) => Work::Sweep(*level, bodies.clone()),
            Phase::Pass(variants) => {
                let variants = variants.iter().zip(&plan.layouts);
                Work::Pass(
                    variants
                        .map(|(loops, layout)| loops.iter().map(|l| Code::new(l, &layout.arrays, isa)).collect())
                        .collect(),
                )
            }
        };
        let (phases, variables) = (plan.phases.iter().map(work).collect(), plan.variables.len());
        let mut cpu = Self { phases, arrays: plan.arrays(), variables, pool: Pool::new(1), scratch: vec![] };
        cpu.set_threads(threads);
        cpu
    }

    fn new_scratch(&self) -> Scratch {
        let mut scratch = Scratch { tiles: tile::Scratch::default(), values: vec![] };
        for phase in &self.phases {
            match phase {
                Work::Pass(variants) => variants.iter().flatten().for_each(|code| scratch.tiles.fit(code)),
                Work::Sweep(_, bodies) => bodies.iter().for_each(|body| sweep::fit(&mut scratch.values, body)),
                Work::Exchange(_) => {}
            }
        }
        scratch
    }
}

impl Executor for Cpu {
    fn set_threads(&mut self, threads: usize) {
        if threads != self.scratch.len() {
            self.scratch = (0..threads).map(|_| Mutex::new(self.new_scratch())).collect();
            self.pool = Pool::new(threads);
        }
    }

    unsafe fn run(&mut self, frame: &Frame, grads: &[u64], _: Stream, exchange: Exchange<'_>) -> Result<u64> {
        // SAFETY: the caller's promise.
        let view = unsafe { View::new(frame, grads, self.arrays) };
        // SAFETY: no phase is running.
        unsafe { view.keep_history(self.variables) };
        // A pass starts where the one before it ended, which is what the cache holds.
        let mut backwards = true;
        for phase in &self.phases {
            let (level, jobs) = match phase {
                Work::Sweep(Level::Run, _) => (Level::Run, &[Job { tensor: 0, index: 0 }][..]),
                Work::Sweep(level, _) => (*level, view.jobs(*level)),
                Work::Pass(_) => (Level::Element, view.jobs(Level::Element)),
                Work::Exchange(stretch) => {
                    exchange(stretch)?;
                    continue;
                }
            };
            backwards ^= level == Level::Element;
            let work = |thread: usize, n: usize| {
                let job = jobs[if backwards { jobs.len() - 1 - n } else { n }];
                let (tensor, scratch) = (job.tensor as usize, &mut *pool::lock(&self.scratch[thread]));
                let record = &view.records()[tensor];
                let (variant, items) = if level == Level::Run {
                    (0, 0..1)
                } else {
                    let (per_job, index) = (record.per_job(level, TILING), job.index as usize);
                    (
                        record.variant as usize,
                        index * per_job..(record.items[level as usize] as usize).min((index + 1) * per_job),
                    )
                };
                // SAFETY: each job runs once, and no two have an item in common.
                unsafe {
                    match phase {
                        Work::Sweep(_, bodies) => {
                            sweep::run(view, &bodies[variant], level, tensor, items, &mut scratch.values)
                        }
                        Work::Pass(loops) => tile::run(view, &loops[variant], tensor, items, &mut scratch.tiles),
                        Work::Exchange(_) => {}
                    }
                }
            };
            // A tensor's own values take less time than it takes to hand them to another thread.
            if level <= Level::Tensor {
                (0..jobs.len()).for_each(|n| work(0, n))
            } else {
                self.pool.each(jobs.len(), &work)
            }
        }
        Ok(view.stalls())
    }
}
