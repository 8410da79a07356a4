//! Makes an optimizer: binds a recipe to a model, compiles it, and allocates its state.

use super::Executor;
use super::cpu::{self, Cpu, Isa};
use super::cuda::Kernel;
use super::device::Device;
use super::geometry::{Geometry, Tiling};
use super::optimizer::{Compiled, Optimizer};
use super::reference::Reference;
use super::workspace::Workspace;
use crate::Result;
use crate::compiler::back::cuda::Tuning;
use crate::compiler::front::{Binding, Fusion, ParamSpec, Recipe, Settings, lower};
use crate::compiler::ir::Program;
use crate::compiler::plan::Plan;
use crate::error::bail;

/// What runs the step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Engine {
    /// The device's back end.
    #[default]
    Native,
    /// The CPU back end, without the instruction sets that it chooses at run time.
    Portable,
    /// The reference evaluator, with elements in f32.
    Reference32,
    /// The reference evaluator, with elements in f64.
    Reference64,
}

/// Ways of running a step that only tests and benchmarks need.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// What runs it.
    pub engine: Engine,
    /// How much of it is fused.
    pub fusion: Fusion,
    /// On CUDA, whether to launch one kernel for each phase.
    pub split: bool,
    /// On CUDA, the sizes.
    pub tuning: Tuning,
    /// On CUDA, the most blocks in a launch.
    pub max_blocks: Option<usize>,
}

/// The choices that are made once for an [`Optimizer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct OptimizerBuilder {
    recipe: Recipe,
    device: Device,
    steps: Option<u64>,
    head_dim: Option<usize>,
    pub(crate) options: Options,
}

impl OptimizerBuilder {
    pub(super) fn new(recipe: &Recipe) -> Self {
        Self { recipe: recipe.clone(), device: Device::cpu(), steps: None, head_dim: None, options: Options::default() }
    }

    /// Where the parameters are, and the step runs. The default is [`Device::cpu`].
    pub fn device(mut self, device: &Device) -> Self {
        self.device = device.clone();
        self
    }

    /// The length of the run, for rules whose `steps` the recipe leaves out.
    pub fn steps(mut self, steps: u64) -> Self {
        self.steps = Some(steps);
        self
    }

    /// The rows in one attention head, for `block = "head"`.
    pub fn head_dim(mut self, rows: usize) -> Self {
        self.head_dim = Some(rows);
        self
    }

    /// Compiles the step for these parameters, and makes all their state.
    pub fn build(self, params: &[ParamSpec]) -> Result<Optimizer> {
        let Self { recipe, device, steps, head_dim, mut options } = self;
        let recipe = steps.map_or(Ok(recipe.clone()), |steps| recipe.for_steps(steps))?;
        let binding = Binding::new(&recipe, params, head_dim)?;
        let program = lower::step(&recipe, &binding.classes, options.fusion)?;
        let plan = Plan::new(&program, options.fusion);
        let search = lower::threshold_search(&recipe, &program).map(|program| {
            let mut search = Plan::new(&program, Fusion::Fused);
            // Both plans work in one workspace.
            search.layouts.clone_from(&plan.layouts);
            (program, search)
        });

        options.tuning = options.tuning.for_elements(binding.tensors.iter().map(|tensor| tensor.spec.elements()).sum());
        let Tuning { threads, piece, .. } = options.tuning;
        let tiling = if device.is_cuda() { Tiling { piece, threads, teams: true } } else { cpu::TILING };
        let settings = Settings::new(&recipe, &binding.choices);
        let geometry = Geometry::new(&binding.tensors, &plan.layouts, &settings.rows, tiling)?;
        let executor = |program: &Program, plan: &Plan| -> Result<Box<dyn Executor>> {
            let threads = device.threads().min(geometry.jobs.iter().map(Vec::len).max().unwrap_or(1));
            Ok(match (options.engine, device.context()) {
                (Engine::Native, Some(context)) => Box::new(Kernel::new(&device, context, plan, &geometry, &options)?),
                (Engine::Native, None) => Box::new(Cpu::new(plan, threads, Isa::best())),
                (Engine::Portable, None) => Box::new(Cpu::new(plan, threads, Isa::PORTABLE)),
                (engine, None) if program.fused => {
                    Box::new(Reference::new(program, &binding.tensors, engine == Engine::Reference32))
                }
                (engine, _) => bail!(Usage, "{engine:?} runs only a fused step on the CPU"),
            })
        };
        let cells = std::array::from_fn(|level| {
            search.iter().fold(plan.cells[level], |most, (_, plan)| most.max(plan.cells[level]))
        });
        let compiled = Compiled {
            step: executor(&program, &plan)?,
            search: search.as_ref().map(|(program, plan)| executor(program, plan)).transpose()?,
            workspace: Workspace::new(&device, &plan, cells, &binding.tensors, &geometry, &settings.values)?,
            fusion: options.fusion,
            program,
            plan,
        };
        Optimizer::assemble(recipe, device, params.to_vec(), head_dim, binding, compiled)
    }
}
