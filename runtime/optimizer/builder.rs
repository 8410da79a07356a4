//! Makes an optimizer: binds a recipe to a model, compiles it, and allocates its state.

use std::sync::Arc;

use super::ranks::{Partials, Ranks};
use super::{CompiledStep, Optimizer};
use crate::Result;
use crate::compiler::back::cuda::Tuning;
use crate::compiler::front::{Binding, ParamSpec, Recipe, Settings, lower};
use crate::compiler::ir::{Program, Var};
use crate::compiler::plan::Plan;
use crate::error::bail;
use crate::runtime::device::Device;
use crate::runtime::device::allocator::ExternalAllocator;
use crate::runtime::device::isa::Isa;
use crate::runtime::exec::cpu::{self, Cpu, Ieee};
use crate::runtime::exec::cuda::Kernel;
use crate::runtime::exec::reference::Reference;
use crate::runtime::exec::{Executor, ExecutorKind, Options};
use crate::runtime::layout::geometry::{Geometry, Tiling};
use crate::runtime::layout::workspace::Workspace;

const MAX_RANKS: usize = 1 << 20;

/// The choices that are made once for an [`Optimizer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct OptimizerBuilder {
    recipe: Recipe,
    device: Device,
    steps: Option<u64>,
    head_dim: Option<usize>,
    ranks: Option<Ranks>,
    pub(crate) allocator: Option<ExternalAllocator>,
    pub(crate) options: Options,
}

impl OptimizerBuilder {
    pub(crate) fn new(recipe: &Recipe) -> Self {
        let (recipe, device, options) = (recipe.clone(), Device::cpu(), Options::default());
        Self { recipe, device, steps: None, head_dim: None, ranks: None, allocator: None, options }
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

    /// Makes this `rank` one of several that each hold [shards](ParamSpec::shard) of the parameters.
    ///
    /// After each pass that reduces, the step calls `reduce`, which must replace the [`Partials`] with
    /// their sums over all ranks, the same bits on each. All ranks then agree on the norm, the verdict and
    /// the scale. They must have the same recipe and list of parameters, and make the same calls to `step`.
    pub fn sharded(
        mut self,
        rank: usize,
        ranks: usize,
        reduce: impl Fn(&mut Partials<'_>) -> Result<(), Box<dyn std::error::Error + Send + Sync>> + Send + Sync + 'static,
    ) -> Self {
        self.ranks = Some(Ranks { own: rank, count: ranks, reduce: Arc::new(reduce) });
        self
    }

    /// The parameters with their numbers of copies.
    fn placed(&self, params: &[ParamSpec]) -> Result<Vec<ParamSpec>> {
        match (&self.ranks, params.iter().position(|spec| spec.shard.is_some())) {
            (None, None) => Ok(params.to_vec()),
            (None, Some(n)) => bail!(Usage, "`{}` is a shard, and the optimizer is not `sharded`", params[n].label(n)),
            (Some(ranks), _) if ranks.own >= ranks.count || ranks.count > MAX_RANKS => {
                bail!(Usage, "there is no {ranks:?}: ranks count from 0, and there may be {MAX_RANKS}")
            }
            (Some(ranks), _) => {
                let copies = |spec: &ParamSpec| if spec.shard.is_some() { spec.copies } else { ranks.count };
                Ok(params.iter().map(|spec| ParamSpec { copies: copies(spec), ..spec.clone() }).collect())
            }
        }
    }

    /// Compiles the step for these parameters, and makes all their state.
    pub fn build(self, params: &[ParamSpec]) -> Result<Optimizer> {
        let _ieee = Ieee::enter();
        let params = self.placed(params)?;
        let Self { recipe, device, steps, head_dim, ranks, allocator, mut options } = self;
        let recipe = steps.map_or(Ok(recipe.clone()), |steps| recipe.for_steps(steps))?;
        let binding = Binding::new(recipe.config(), &params, head_dim)?;
        let program = lower::step(recipe.config(), &binding.classes, options.fusion)?;
        let count = ranks.as_ref().map(|ranks| ranks.count);
        let plan = if count.is_some() { Plan::for_ranks(&program, count) } else { Plan::new(&program, options.fusion) };
        let search = lower::threshold_search(recipe.config(), &program).map(|program| {
            let mut search = Plan::for_ranks(&program, count);
            // Both plans work in one workspace.
            search.layouts.clone_from(&plan.layouts);
            (program, search)
        });

        let elements = binding.tensors.iter().map(|tensor| tensor.spec.elements()).sum();
        let Tuning { threads, piece, .. } = *options.tuning.get_or_insert(Tuning::default().for_elements(elements));
        let tiling = if device.is_cuda() { Tiling { piece, threads, teams: true } } else { cpu::TILING };
        let settings = Settings::new(recipe.config(), &binding.choices);
        let mut geometry = Geometry::new(&binding.tensors, &plan.layouts, &settings.rows, tiling)?;
        geometry.records.iter_mut().for_each(|record| record.rank = ranks.as_ref().map_or(0, |ranks| ranks.own as u32));
        let make = |program: &Program, plan: &Plan| -> Result<Box<dyn Executor>> {
            let threads = device.threads().min(geometry.jobs.iter().map(Vec::len).max().unwrap_or(1));
            Ok(match (options.executor, device.context()) {
                (ExecutorKind::Native, Some(context)) => {
                    Box::new(Kernel::new(&device, context, plan, &geometry, &options)?)
                }
                (ExecutorKind::Native, None) => Box::new(Cpu::new(plan, threads, Isa::best())),
                (ExecutorKind::Cpu(isa), None) => Box::new(Cpu::new(plan, threads, isa)),
                (executor, None) if program.fused && count.is_none() => {
                    Box::new(Reference::new(program, &binding.tensors, executor == ExecutorKind::Reference32))
                }
                (executor, _) => bail!(Usage, "{executor:?} runs only a fused, unsharded step on the CPU"),
            })
        };
        let plans: Vec<&Plan> = [&plan].into_iter().chain(search.iter().map(|search| &search.1)).collect();
        let compiled = CompiledStep {
            step: make(&program, &plan)?,
            search: search.as_ref().map(|(program, plan)| make(program, plan)).transpose()?,
            workspace: Workspace::new(
                &device,
                allocator.as_ref(),
                &plans,
                &binding.tensors,
                &geometry,
                settings.values.len(),
            )?,
            ranks,
            fusion: options.fusion,
            program,
            plan,
        };
        let mut optimizer = Optimizer::assemble(recipe, device, params, head_dim, binding, compiled);
        let setup = optimizer.device.setup_stream();
        if allocator.is_none() {
            let scale = optimizer.recipe.config().scaler.as_ref().map_or(1.0, |scaler| scaler.init);
            optimizer.compiled.workspace.variables.write(8 * Var::Scale as usize, &[scale], setup)?;
        }
        optimizer.flush(setup)?;
        // The first step may be on any stream.
        optimizer.device.finish_setup()?;
        optimizer.stream = 0;
        Ok(optimizer)
    }
}
