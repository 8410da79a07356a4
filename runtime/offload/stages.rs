//! Runs single phases of a step, or of its preview, on some of the tensors.
//!
//! A preview has cells of its own, and writes nothing that lasts. Its result for one pass and one tensor *stands* if
//! the step would run that pass on the same operands, bit for bit. That test needs no knowledge of any rule.

use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::compiler::back::abi::{Frame, Job};
use crate::compiler::ir::{Array, Level, PerLevel, Place, Role};
use crate::compiler::plan::{Loop, Partial, Phase, Plan, ScalarOperand};
use crate::runtime::device::isa::Isa;
use crate::runtime::exec::cpu::{Cpu, Pool};
use crate::runtime::exec::view::View;
use crate::runtime::exec::{Exchange, Executor};
use crate::runtime::layout::geometry::Geometry;
use crate::runtime::layout::waves::Waves;
use crate::runtime::layout::workspace::Workspace;

/// Whose code runs, and on whose cells.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Step,
    Preview,
    /// The preview's code on the step's cells.
    SettledPreview,
}

/// A [staged](Plan::staged) plan on the CPU.
///
/// # Safety
///
/// For each method that runs a phase or reads a cell: the promises of [`Executor::run`] must hold for `frame` and
/// `grads`, and the earlier phases of that side must have run on those tensors.
pub struct Stages {
    pub frame: Frame,
    /// The address of each tensor's gradient, or 0.
    pub grads: Vec<u64>,
    pub waves: Arc<Waves>,
    /// The step's phases, and then as many of the preview.
    plan: Plan,
    cpu: Cpu,
    geometry: Geometry,
    preview_cells: PerLevel<Vec<f64>>,
    /// Those of the tensors that a phase is running on.
    jobs: PerLevel<Vec<Job>>,
}

impl Stages {
    pub fn new(staged: &Plan, workspace: &Workspace, geometry: &Geometry, threads: usize, isa: Isa) -> Self {
        let mut plan = staged.clone();
        plan.phases.extend(staged.preview());
        Self {
            frame: workspace.frame,
            waves: workspace.waves.clone(),
            grads: vec![0; geometry.records.len()],
            cpu: Cpu::new(&plan, &workspace.waves, threads, isa),
            preview_cells: std::array::from_fn(|level| vec![0.0; plan.cells[level] * geometry.items[level] as usize]),
            plan,
            geometry: geometry.clone(),
            jobs: PerLevel::default(),
        }
    }

    pub fn set_threads(&mut self, threads: usize) {
        self.cpu.set_threads(threads);
    }

    pub fn pool(&mut self) -> &mut Pool {
        self.cpu.pool()
    }

    /// The phase that stores the elements. Those before it settle everything else.
    pub fn last(&self) -> usize {
        self.plan.phases.len() / 2 - 1
    }

    pub fn is_pass(&self, phase: usize) -> bool {
        matches!(self.plan.phases[phase], Phase::Pass(_))
    }

    fn first_phase(&self, side: Side) -> usize {
        if side == Side::Step { 0 } else { self.last() + 1 }
    }

    fn frame_of(&mut self, side: Side) -> Frame {
        match side {
            Side::Step | Side::SettledPreview => self.frame,
            Side::Preview => {
                Frame { cells: self.preview_cells.each_mut().map(|cells| cells.as_mut_ptr() as u64), ..self.frame }
            }
        }
    }

    fn loops(&self, side: Side, phase: usize, tensor: usize) -> &[Loop] {
        let phase = &self.plan.phases[self.first_phase(side) + phase];
        match if let Phase::Waves(phases) = phase { phases.last().unwrap_or(phase) } else { phase } {
            Phase::Pass(variants) => &variants[self.geometry.records[tensor].variant as usize],
            _ => &[],
        }
    }
}

#[allow(clippy::undocumented_unsafe_blocks, reason = "each has the promise that the type asks for")]
impl Stages {
    /// The step's tables.
    pub unsafe fn view(&self) -> View<'_> {
        unsafe { self.cpu.view(&self.frame, &self.grads) }
    }

    /// Runs a phase of the step on all tensors.
    pub unsafe fn run_all(&mut self, phase: usize, exchange: Exchange<'_>) -> Result<()> {
        unsafe { self.cpu.run_phases(self.cpu.view(&self.frame, &self.grads), phase..phase + 1, exchange) }
    }

    /// Runs the step's last phase on the tensors of one wave.
    pub unsafe fn run_wave(&mut self, tensors: Range<usize>, exchange: Exchange<'_>) -> Result<()> {
        let (frame, last) = (self.geometry.narrowed(&self.frame, tensors), self.last());
        unsafe { self.cpu.run_phases(self.cpu.view(&frame, &self.grads), last..last + 1, exchange) }
    }

    /// Runs phases that exchange nothing on some tensors.
    pub unsafe fn run(&mut self, side: Side, phases: Range<usize>, tensors: &[usize]) -> Result<()> {
        let (mut frame, first) = (self.frame_of(side), self.first_phase(side));
        for (level, jobs) in self.jobs.iter_mut().enumerate() {
            jobs.clear();
            for &n in tensors {
                jobs.extend(&self.geometry.jobs[level][self.geometry.jobs_of(n..n + 1)[level].clone()]);
            }
            (frame.jobs[level], frame.job_count[level]) = (jobs.as_ptr() as u64, jobs.len() as u32);
        }
        let phases = first + phases.start..first + phases.end;
        unsafe { self.cpu.run_phases(self.cpu.view(&frame, &self.grads), phases, &mut |_| Ok(())) }
    }

    /// The bits of all that a preview's pass takes for a tensor beside its elements, as one side has computed it.
    pub unsafe fn operands(&mut self, side: Side, phase: usize, tensor: usize) -> Vec<u64> {
        let frame = self.frame_of(side);
        let (view, mut bits) = (unsafe { self.cpu.view(&frame, &self.grads) }, Vec::new());
        for code in self.loops(Side::Preview, phase, tensor) {
            let uniforms = code.uniforms.iter().map(|uniform| uniform.op);
            for operand in uniforms.chain(code.keys.iter().copied()).chain([code.guard]) {
                let level =
                    if let ScalarOperand::Cell(level, _) = operand { level.join(Level::Tensor) } else { Level::Tensor };
                let items = 0..view.records()[tensor].items[level as usize] as usize;
                bits.extend(items.map(|item| view.get(operand, level, tensor, item).to_bits()));
            }
            let arrays = &self.plan.layouts[view.records()[tensor].variant as usize].arrays;
            for array in code.loads().filter(|&array| arrays[array].role == Role::Spread) {
                let columns = 0..view.records()[tensor].items[Level::Column as usize] as usize;
                bits.extend(columns.map(|column| unsafe { view.read(Place::Array(array), tensor, column) }.to_bits()));
            }
        }
        bits
    }

    /// Takes over a tensor's partial results from a preview's pass.
    pub unsafe fn take_folds(&mut self, phase: usize, tensor: usize) {
        let preview = self.frame_of(Side::Preview);
        let (to, from) = unsafe { (self.view(), self.cpu.view(&preview, &self.grads)) };
        let pieces = to.records()[tensor].items[Level::Element as usize] as usize;
        for fold in self.loops(Side::Step, phase, tensor).iter().flat_map(|code| &code.folds) {
            // Both sides share the arrays of columns, which each writes before it reads them.
            let Partial::Cell(cell) = fold.into else { continue };
            let [to, from] = [to, from].map(|view| view.cell(Level::Element, cell, tensor, 0));
            unsafe { to.copy_from_nonoverlapping(from, pieces) };
        }
    }

    /// Whether the step's last pass writes a tensor's weights.
    pub unsafe fn updates(&self, tensor: usize) -> bool {
        let runs = |code: &Loop| unsafe { self.view() }.get(code.guard, Level::Tensor, tensor, 0) != 0.0;
        let loops = self.loops(Side::Step, self.last(), tensor);
        loops.iter().any(|code| code.stores().any(|array| array == Array::PARAM) && runs(code))
    }
}
