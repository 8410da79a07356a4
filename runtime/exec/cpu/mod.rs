//! Runs a plan on the CPU: passes through the tile interpreter, with SIMD and threads.

mod blend;
pub mod codec;
mod grouped;
mod ieee;
mod kernels;
mod lanes;
mod noise;
mod pool;
mod reduce;
mod sweep;
mod tile;
mod whole;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(crate) use ieee::Ieee;
pub(crate) use noise::fraction;
pub(crate) use pool::Pool;
pub use whole::{decode_all, encode_all};

use std::ops::Range;
use std::sync::Mutex;

use self::tile::Code;
use super::view::View;
use super::{Exchange, Executor};
use crate::Result;
use crate::compiler::back::abi::{Frame, Job};
use crate::compiler::ir::Level;
use crate::compiler::plan::{Named, Offset, Phase, Plan, Scalar};
use crate::runtime::device::Stream;
use crate::runtime::device::isa::Isa;
use crate::runtime::layout::geometry::Tiling;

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
pub(crate) struct Cpu {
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
        // SAFETY: the caller's promise, and no phase is running.
        unsafe {
            let view = self.view(frame, grads);
            view.keep_history();
            self.run_phases(view, 0..self.phases.len(), exchange).map(|()| view.news())
        }
    }
}

impl Cpu {
    pub fn pool(&mut self) -> &mut Pool {
        &mut self.pool
    }

    /// # Safety
    ///
    /// As for [`Executor::run`].
    pub unsafe fn view<'a>(&self, frame: &'a Frame, grads: &'a [u64]) -> View<'a> {
        // SAFETY: the caller's promise.
        unsafe { View::new(frame, grads, self.arrays, self.variables) }
    }

    /// Runs some phases on the tensors that the view has jobs for.
    ///
    /// # Safety
    ///
    /// The phases before them must have run on those tensors.
    pub unsafe fn run_phases(&mut self, view: View<'_>, phases: Range<usize>, exchange: Exchange<'_>) -> Result<()> {
        // Passes alternate in direction, so that each starts on the data that the last one left in the cache.
        let mut backwards = true;
        let (records, scratch) = (view.records(), &self.scratch);
        // A job's tensor, its variant and its items.
        let open = |level: Level, job: Job| {
            let (record, index) = (&records[job.tensor as usize], job.index as usize);
            let (each, all) = (record.per_job(level, TILING), record.items[level as usize] as usize);
            (job.tensor as usize, record.variant as usize, index * each..all.min((index + 1) * each))
        };
        for phase in &self.phases[phases] {
            match *phase {
                Work::Exchange(ref stretch) => exchange(stretch)?,
                // These values take less time than it takes to hand them to another thread.
                Work::Sweep(level @ (Level::Run | Level::Tensor), ref bodies) => {
                    let values = &mut pool::lock(&scratch[0]).values;
                    let jobs = if level == Level::Run { &[Job { tensor: 0, index: 0 }] } else { view.jobs(level) };
                    for (variant, body) in bodies.iter().enumerate() {
                        let has_it = |&n: &usize| level == Level::Run || records[n].variant as usize == variant;
                        let tensors = jobs.iter().map(|job| job.tensor as usize).filter(has_it);
                        // SAFETY: no other thread is working.
                        unsafe { sweep::run(view, body, level, tensors.map(|tensor| (tensor, 0)), values) };
                    }
                }
                Work::Sweep(level, ref bodies) => self.pool.each(view.jobs(level).len(), &|thread, n| {
                    let (tensor, variant, items) = open(level, view.jobs(level)[n]);
                    let (items, values) = (items.map(|n| (tensor, n)), &mut pool::lock(&scratch[thread]).values);
                    // SAFETY: each job runs once, and no two have an item in common.
                    unsafe { sweep::run(view, &bodies[variant], level, items, values) };
                }),
                Work::Pass(ref loops) => {
                    let jobs = view.jobs(Level::Element);
                    backwards = !backwards;
                    self.pool.each(jobs.len(), &|thread, n| {
                        let job = jobs[if backwards { jobs.len() - 1 - n } else { n }];
                        let (tensor, variant, pieces) = open(Level::Element, job);
                        // SAFETY: as above.
                        unsafe {
                            tile::run(view, &loops[variant], tensor, pieces, &mut pool::lock(&scratch[thread]).tiles)
                        };
                    });
                }
            }
        }
        Ok(())
    }
}
