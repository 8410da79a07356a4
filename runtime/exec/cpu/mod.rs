//! Runs a plan on the CPU: passes through the tile interpreter, with SIMD and threads.

mod blend;
pub mod codec;
mod codings;
mod grouped;
mod helpers;
mod ieee;
mod kernels;
mod lanes;
#[cfg(target_arch = "aarch64")]
mod neon;
mod noise;
mod openmp;
mod pool;
mod product;
mod reduce;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod registers;
mod sweep;
mod tile;
mod whole;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(crate) use ieee::Ieee;
pub(crate) use noise::fraction;
pub use openmp::{OpenMp, Parallel};
pub(crate) use pool::Pool;
pub use whole::{decode_all, encode_all};

use std::ops::Range;
use std::sync::{Arc, Mutex};

use self::helpers::lock;
use self::tile::Code;
use super::view::View;
use super::{Collective, Exchange, Executor, matrices};
use crate::Result;
use crate::compiler::back::abi::{Frame, Job};
use crate::compiler::ir::Level;
use crate::compiler::plan::{Layout, Named, Offset, Phase, Plan, Products, Scalar};
use crate::runtime::device::Stream;
use crate::runtime::device::isa::Isa;
use crate::runtime::layout::geometry::Tiling;
use crate::runtime::layout::waves::{Wave, Waves};

/// A piece is long enough to hide its set-up, and short enough to share a small model among threads.
pub const TILING: Tiling = Tiling { piece: 1 << 16, threads: 64, teams: false };

/// Asks for a cache line. Any address will do.
#[inline(always)]
pub fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    <x86::Avx2 as lanes::Lanes>::prefetch(address);
    #[cfg(target_arch = "aarch64")]
    <neon::Neon as lanes::Lanes>::prefetch(address);
    let _ = address;
}

enum Work {
    Pass(Vec<Vec<Code>>),
    Sweep(Level, Vec<Vec<Named<Scalar>>>),
    Exchange(Range<Offset>),
    Products(Vec<Products>),
    Waves(Vec<Work>),
}

impl Work {
    fn new(phase: &Phase, layouts: &[Layout], isa: Isa) -> Self {
        match phase {
            Phase::Exchange(stretch) => Self::Exchange(stretch.clone()),
            Phase::Sweep(level, bodies) => Self::Sweep(*level, bodies.clone()),
            Phase::Products(variants) => Self::Products(variants.clone()),
            Phase::Waves(phases) => Self::Waves(phases.iter().map(|phase| Self::new(phase, layouts, isa)).collect()),
            Phase::Pass(variants) => {
                let variants = variants.iter().zip(layouts);
                Self::Pass(
                    variants
                        .map(|(loops, layout)| loops.iter().map(|l| Code::new(l, &layout.arrays, isa)).collect())
                        .collect(),
                )
            }
        }
    }
}

/// What one thread works in. It is made once, so that a step allocates nothing.
#[derive(Default)]
#[repr(align(128))]
struct Scratch {
    tiles: tile::Scratch,
    values: Vec<f64>,
    products: product::Scratch,
}

impl Scratch {
    fn fit(&mut self, phases: &[Work]) {
        for phase in phases {
            match phase {
                Work::Pass(variants) => variants.iter().flatten().for_each(|code| self.tiles.fit(code)),
                Work::Sweep(_, bodies) => bodies.iter().for_each(|body| sweep::fit(&mut self.values, body)),
                Work::Waves(phases) => {
                    self.products = product::Scratch::new();
                    self.fit(phases);
                }
                Work::Exchange(_) | Work::Products(_) => {}
            }
        }
    }
}

/// A plan, compiled for the CPU.
pub(crate) struct Cpu {
    phases: Vec<Work>,
    arrays: usize,
    variables: usize,
    crew: Crew,
}

/// The threads, and all else that running a phase takes.
struct Crew {
    pool: Pool,
    scratch: Vec<Mutex<Scratch>>,
    layouts: Vec<Layout>,
    waves: Arc<Waves>,
    isa: Isa,
}

impl Cpu {
    pub fn new(plan: &Plan, waves: &Arc<Waves>, threads: usize, isa: Isa) -> Self {
        let phases = plan.phases.iter().map(|phase| Work::new(phase, &plan.layouts, isa)).collect();
        let crew =
            Crew { pool: Pool::new(1), scratch: vec![], layouts: plan.layouts.clone(), waves: waves.clone(), isa };
        let mut cpu = Self { phases, arrays: plan.arrays(), variables: plan.variables.len(), crew };
        cpu.set_threads(threads);
        cpu
    }
}

impl Executor for Cpu {
    fn set_threads(&mut self, threads: usize) {
        if threads != self.crew.scratch.len() {
            self.crew.scratch = (0..threads).map(|_| Mutex::default()).collect();
            self.crew.scratch.iter().for_each(|scratch| lock(scratch).fit(&self.phases));
            self.crew.pool = Pool::new(threads);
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
        &mut self.crew.pool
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
        // SAFETY: the caller's promise.
        unsafe { self.crew.run(view, &self.phases[phases], None, exchange) }
    }
}

impl Crew {
    unsafe fn run(
        &mut self,
        view: View<'_>,
        phases: &[Work],
        wave: Option<&Wave>,
        exchange: Exchange<'_>,
    ) -> Result<()> {
        // Passes alternate in direction, so that each starts on the data that the last one left in the cache.
        let mut backwards = true;
        let records = view.records();
        // A job's tensor, its variant and its items.
        let open = |level: Level, job: Job| {
            let (record, index) = (&records[job.tensor as usize], job.index as usize);
            let (each, all) = (record.per_job(level, TILING), record.items[level as usize] as usize);
            (job.tensor as usize, record.variant as usize, index * each..all.min((index + 1) * each))
        };
        for phase in phases {
            let scratch = &self.scratch;
            match *phase {
                Work::Exchange(ref stretch) => exchange(Collective::Sum(stretch))?,
                Work::Waves(ref phases) => {
                    for (wave, frame) in self.waves.clone().within(view.frame()) {
                        // SAFETY: the caller's promise covers any of the view's jobs.
                        unsafe { self.run(view.with_jobs(&frame), phases, Some(wave), exchange)? };
                    }
                }
                Work::Products(ref variants) => {
                    let wave = (&*self.waves, wave.expect("products are within waves"));
                    matrices::run(variants, &self.layouts, wave, exchange, |operation, batch, products| {
                        let jobs = product::Jobs::new(operation, batch.tensors.len(), scratch.len(), self.isa);
                        self.pool.each(jobs.count, &|thread, job| {
                            if view.get(products.guard, Level::Tensor, batch.tensors[jobs.matrix(job)], 0) != 0.0 {
                                // SAFETY: the matrices lie in the arena, and a step's result is none of its operands.
                                unsafe { jobs.run(job, &mut lock(&scratch[thread]).products) };
                            }
                        });
                        Ok(())
                    })?;
                }
                // These values take less time than it takes to hand them to another thread.
                Work::Sweep(level @ (Level::Run | Level::Tensor), ref bodies) => {
                    let values = &mut lock(&scratch[0]).values;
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
                    let (items, values) = (items.map(|n| (tensor, n)), &mut lock(&scratch[thread]).values);
                    // SAFETY: each job runs once, and no two have an item in common.
                    unsafe { sweep::run(view, &bodies[variant], level, items, values) };
                }),
                Work::Pass(ref loops) => {
                    let jobs = view.jobs(Level::Element);
                    backwards = !backwards;
                    let job = |n: usize| open(Level::Element, jobs[if backwards { jobs.len() - 1 - n } else { n }]);
                    self.pool.each_run(jobs.len(), &|thread, run| {
                        let (mut jobs, tiles) = (run.map(job).peekable(), &mut lock(&scratch[thread]).tiles);
                        while let Some((tensor, variant, pieces)) = jobs.next() {
                            let next = jobs.peek().filter(|next| next.1 == variant).map(|next| (next.0, next.2.start));
                            // SAFETY: as above.
                            unsafe { tile::run(view, &loops[variant], tensor, pieces, next, tiles) };
                        }
                    });
                }
            }
        }
        Ok(())
    }
}
