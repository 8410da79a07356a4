//! An optimizer inside a framework, which owns all lasting memory and the groups' hyperparameters.
//!
//! The framework can therefore drop it and build another at any time, and lose nothing.

mod convert;
mod layout;
mod queries;

use serde::Serialize;

pub use self::convert::{convert, grouped_formats, remainder_types};
pub use self::layout::layout;
pub use self::queries::*;
pub use super::checkpoint::variables::{
    SavedValue, SavedVariables, VariableNames, check_variable, check_variables, clamp_scale,
};
pub use super::device::allocator::{Allocation, ExternalAllocator};
use super::device::memory::ask_for_huge_pages;
use super::exec::cpu::Pool;
pub use super::exec::cpu::{OpenMp, Parallel, prefetch};
pub use super::layout::footprint::require_host_memory;
use super::layout::parts::Part;
use super::optimizer::builder::OptimizerBuilder;
use super::optimizer::param::RawParam;
use super::optimizer::stats::Stats;
pub use super::optimizer::stats::history;
use super::optimizer::{Optimizer, stats};
use crate::Result;
pub use crate::compiler::front::HostValue;
use crate::compiler::front::{Fixed, HostGroup, ParamSpec, Precedence, Recipe, Settings};
pub use crate::compiler::ir::HISTORY;
use crate::compiler::ir::{Flag, TensorField};
use crate::error::bail;

/// The statistics in one row of the variables.
pub fn stats(values: &[f64], names: &VariableNames) -> Stats {
    Stats::new(values, names)
}

/// Zeroes blocks of the framework's host memory that have not been touched yet, each an address and a length. Most of
/// that time goes on page faults, which threads can take side by side.
///
/// # Safety
///
/// Nothing else may be using the blocks.
pub unsafe fn zero_new(blocks: &[(usize, usize)], threads: usize) {
    const JOB: usize = 1 << 22;
    blocks.iter().for_each(|&(start, len)| ask_for_huge_pages(start, len));
    let cut = |&(start, len): &(usize, usize)| (0..len).step_by(JOB).map(move |at| (start + at, JOB.min(len - at)));
    let jobs: Vec<_> = blocks.iter().flat_map(cut).collect();
    let most = blocks.iter().map(|block| block.1).sum::<usize>().div_ceil(4 * GRAIN);
    Pool::new(threads.min(most)).each_run(jobs.len(), &|_, run| {
        // SAFETY: the caller's promise.
        jobs[run].iter().for_each(|&(start, len)| unsafe { (start as *mut u8).write_bytes(0, len) });
    });
}

/// Where things lie in [`Allocation::Tables`], in bytes.
#[derive(Serialize)]
pub struct Offsets {
    /// The group, place and length of each row of settings.
    rows: Vec<[usize; 3]>,
    counts: usize,
    norms: usize,
    thresholds: usize,
    /// The outside scaler's scale and verdict.
    outside_scaler: usize,
}

/// The elements that are worth waking a thread for, and how many of them a tensor's own set-up is worth.
const GRAIN: usize = 1 << 15;
const TENSOR_COST: usize = 1 << 9;

/// The optimizer, and its threads.
pub struct EmbeddedOptimizer(Optimizer, Threads);

struct Threads {
    /// How many it was last given, and how many it has work for.
    given: usize,
    most: usize,
}

impl EmbeddedOptimizer {
    /// Builds it, for a recipe from [`host`].
    ///
    /// # Safety
    ///
    /// The allocator's blocks must be aligned to 16 bytes, and outlive it.
    pub unsafe fn new(
        mut builder: OptimizerBuilder,
        allocator: ExternalAllocator,
        specs: &[ParamSpec],
    ) -> Result<Self> {
        builder.allocator = Some(allocator);
        let mut optimizer = builder.build(specs)?;
        // The framework has had these from `layout`.
        optimizer.warnings.clear();
        let work: usize = optimizer.binding.tensors.iter().map(|tensor| tensor.spec.elements() + TENSOR_COST).sum();
        let most = optimizer.compiled.workspace.most_jobs().min(work.div_ceil(GRAIN));
        Ok(Self(optimizer, Threads { given: 0, most }))
    }

    /// Where the framework finds what it reads and writes.
    pub fn offsets(&self) -> Offsets {
        let workspace = &self.0.compiled.workspace;
        let field = |field: TensorField| workspace.offset(workspace.field(field));
        let settings = workspace.offset(workspace.frame.settings);
        let choices = &self.0.binding.choices;
        let rows = choices.iter().zip(Settings::new(self.0.recipe.config(), choices).rows);
        Offsets {
            rows: rows
                .map(|(choice, row)| [choice.group, settings + 8 * row, 1 + choice.bound.settings.len()])
                .collect(),
            counts: field(TensorField::Count),
            norms: field(TensorField::Norm),
            thresholds: field(TensorField::Threshold),
            outside_scaler: settings + 8 * Fixed::OutsideScale as usize,
        }
    }

    /// Where a group's hyperparameter lies there, for a framework that has its value on the device.
    pub fn setting_offsets(&self, group: usize, key: &str) -> Vec<usize> {
        let (workspace, choices) = (&self.0.compiled.workspace, &self.0.binding.choices);
        let settings = Settings::new(self.0.recipe.config(), choices);
        let (rows, (precedence, key)) = (choices.iter().zip(&settings.rows), Precedence::of(key));
        let entries = rows.filter(|(choice, _)| choice.group == group && choice.takes(key, precedence));
        let entries = entries.filter_map(|(choice, row)| {
            let n = choice.bound.rule.hyper(key)?;
            Some(settings.per_run(&choice.bound.rule, n).unwrap_or(row + 1 + n))
        });
        entries.map(|entry| workspace.offset(workspace.frame.settings) + 8 * entry).collect()
    }

    /// Gives the addresses of the n-th trained tensor's state, in the order of [`layout()`].
    pub fn point(&mut self, n: usize, addresses: &[u64]) -> Result<()> {
        self.0.compiled.runner.offload().map_or(Ok(()), |offload| offload.drop_previews())?;
        let workspace = &mut self.0.compiled.workspace;
        if workspace.parts.get(n).map(Vec::len) != Some(addresses.len()) {
            bail!(Usage, "these are not the parts of trained tensor {n}");
        }
        for (part, &address) in addresses.iter().enumerate() {
            let Part { array, index, .. } = workspace.parts[n][part];
            workspace.point_at(n, array, index, address);
        }
        Ok(())
    }

    /// Takes on new settings for one group, or says that they need other code or concern the other groups too.
    pub fn set_group(&mut self, group: usize, settings: &[(String, HostValue)]) -> Result<bool> {
        let (Optimizer { recipe, binding, settings_changed, .. }, new) = (&mut self.0, HostGroup::new(settings)?);
        for choice in binding.choices.iter_mut().filter(|choice| choice.group == group) {
            let changed = choice.with(&new, recipe.config().steps())?;
            if !changed.bound.same_code(&choice.bound) || changed.bound.differs_per_run(&choice.bound).is_some() {
                return Ok(false);
            }
            (*choice, *settings_changed) = (changed, true);
        }
        Ok(true)
    }

    /// Takes on another recipe from [`host`], or says that it needs other code.
    pub fn set_recipe(&mut self, recipe: Recipe) -> Result<bool> {
        let Some(binding) = self.0.rebind(&recipe)? else { return Ok(false) };
        self.0.adopt(recipe, binding);
        Ok(true)
    }

    /// What is doubtful about its recipe for this model.
    pub fn warnings(&self) -> &[String] {
        &self.0.binding.warnings
    }

    /// Tells it what the framework has put in the variables.
    pub fn resume(&mut self, clock: u64, stalls: u64) {
        (self.0.calls, self.0.stalls, self.0.warned) = (clock, stalls, 0);
    }

    /// Queues what has changed in the settings, after which the framework may write its scaler's entries.
    ///
    /// # Safety
    ///
    /// As for the stream of [`Optimizer::step_raw`].
    pub unsafe fn flush(&mut self, stream: usize) -> Result<()> {
        self.0.compiled.runner.offload().map_or(Ok(()), |offload| offload.pause(None))?;
        self.0.flush(stream)
    }

    /// Takes a step.
    ///
    /// # Safety
    ///
    /// As for [`Optimizer::step_raw`], also for the state, which must have been [pointed](Self::point) at.
    pub unsafe fn step(&mut self, params: &[RawParam], stream: usize, threads: usize) -> Result<()> {
        self.set_threads(threads)?;
        // SAFETY: the caller's promise.
        unsafe { self.0.step_raw(params, stream) }
    }

    /// Sets how many host threads its work runs on.
    pub fn set_threads(&mut self, threads: usize) -> Result<()> {
        let compiled = &mut self.0.compiled;
        let threads = threads.clamp(1, self.1.most);
        if std::mem::replace(&mut self.1.given, threads) == threads {
            return Ok(());
        }
        compiled.search.iter_mut().for_each(|search| search.set_threads(threads));
        compiled.runner.set_threads(threads)
    }

    /// The warning for each flag that is raised in these values of the variables.
    pub fn flag_warnings(&self, values: &[f64]) -> Result<Vec<String>> {
        if values.len() != self.0.compiled.plan.variables.len() {
            bail!(Usage, "these are not the variables of this step");
        }
        let names = self.0.variable_names();
        Ok(Flag::ALL.into_iter().filter_map(|flag| stats::warning(flag, values, &names)).collect())
    }

    /// For what needs no address of the state: warnings, statistics and the work of a backward pass.
    pub fn optimizer(&mut self) -> &mut Optimizer {
        &mut self.0
    }
}
