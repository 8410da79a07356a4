//! Makes an optimizer: binds a recipe to a model, compiles it, and allocates its state.

use std::sync::Arc;

use super::ranks::{Courier, Partials, Ranks, Transfers};
use super::release::Release;
use super::runner::Runner;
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
use crate::runtime::layout::footprint::{Footprint, require_host_memory};
use crate::runtime::layout::geometry::{Geometry, Tiling};
use crate::runtime::layout::waves::Waves;
use crate::runtime::layout::workspace::Workspace;
use crate::runtime::offload::link::Link;
use crate::runtime::offload::{self, Compiled, Offload};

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
    all_to_all: Courier,
    pub(crate) allocator: Option<ExternalAllocator>,
    pub(crate) options: Options,
    link: Option<Arc<dyn Link>>,
}

impl OptimizerBuilder {
    pub(crate) fn new(recipe: &Recipe) -> Self {
        let (recipe, device, options) = (recipe.clone(), Device::cpu(), Options::default());
        Self {
            recipe,
            device,
            steps: None,
            head_dim: None,
            ranks: None,
            all_to_all: Courier(None),
            allocator: None,
            options,
            link: None,
        }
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
        self.ranks = Some(Ranks { own: rank, count: ranks, reduce: Arc::new(reduce), all_to_all: Courier(None) });
        self
    }

    /// For a [sharded](Self::sharded) step with matrix products: how the ranks pass rows to one another.
    ///
    /// One rank multiplies each block that the shards cut. The step calls `all_to_all` on every rank to bring the
    /// rows there, and again to take the results back. Each parameter must list [`all_shards`](ParamSpec::all_shards).
    pub fn all_to_all(
        mut self,
        all_to_all: impl Fn(&mut Transfers<'_>) -> Result<(), Box<dyn std::error::Error + Send + Sync>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.all_to_all = Courier(Some(Arc::new(all_to_all)));
        self
    }

    /// For tests: what `step.offload` copies through, in place of the device's own link.
    #[doc(hidden)]
    pub fn link(mut self, link: Arc<dyn Link>) -> Self {
        self.link = Some(link);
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
        let Self { recipe, device, steps, head_dim, ranks, all_to_all, allocator, mut options, link } = self;
        let ranks = ranks.map(|ranks| Ranks { all_to_all, ..ranks });
        let recipe = steps.map_or(Ok(recipe.clone()), |steps| recipe.for_steps(steps))?;
        let binding = Binding::new(recipe.config(), &params, head_dim)?;
        let program = lower::step(recipe.config(), &binding.classes, options.fusion)?;
        let count = ranks.as_ref().map(|ranks| ranks.count);
        let mut plan =
            if count.is_some() { Plan::for_ranks(&program, count) } else { Plan::new(&program, options.fusion) };

        // The baselines and the reference evaluator take the whole step at once, where the parameters are.
        let mode = recipe.config().step.mode;
        let isa = options.executor.isa().filter(|_| program.fused);
        // All plans work in one workspace, and so must have the same arrays.
        let mut search = lower::threshold_search(recipe.config(), &program).map(|search| {
            let other = Plan::in_layouts(&search, count, plan.layouts.clone());
            plan.layouts.clone_from(&other.layouts);
            (search, other)
        });
        let mut halves = isa.and_then(|_| Plan::halves(&program, count, plan.layouts.clone()));
        halves.iter().for_each(|[_, second]| plan.layouts.clone_from(&second.layouts));
        let staged = isa.filter(|_| mode.offload).map(|isa| (plan.staged(), isa));
        let widest = staged.as_ref().map_or(&plan, |(staged, _)| staged);
        search
            .iter_mut()
            .map(|(_, plan)| plan)
            .chain(halves.iter_mut().flatten())
            .for_each(|other| other.layouts.clone_from(&widest.layouts));
        let waves =
            Waves::new(&plan, &binding.tensors, mode, ranks.as_ref().map_or([0, 1], |ranks| [ranks.own, ranks.count]))?;
        if waves.list.iter().any(|wave| !wave.routes.is_empty())
            && ranks.as_ref().is_some_and(|ranks| ranks.all_to_all.0.is_none())
        {
            bail!(Usage, "the recipe multiplies matrices that the shards cut, so the optimizer needs `all_to_all`");
        }
        let host = if device.is_cuda() && staged.is_some() { Device::cpu() } else { device.clone() };
        if staged.is_some() && allocator.is_none() {
            require_host_memory(Footprint::new(mode, &binding, &params, &plan).total().host.0)?;
        }

        let elements = binding.tensors.iter().map(|tensor| tensor.spec.elements()).sum();
        let Tuning { threads, piece, .. } = *options.tuning.get_or_insert(Tuning::default().for_elements(elements));
        let tiling = if host.is_cuda() { Tiling { piece, threads, teams: true } } else { cpu::TILING };
        let settings = Settings::new(recipe.config(), &binding.choices);
        let mut geometry = Geometry::new(&binding.tensors, &plan.layouts, &settings.rows, tiling)?;
        geometry.records.iter_mut().for_each(|record| record.rank = ranks.as_ref().map_or(0, |ranks| ranks.own as u32));
        let others = search.iter().map(|(_, plan)| plan).chain(halves.iter().flatten());
        let (plans, tensors): (Vec<&Plan>, _) = ([widest].into_iter().chain(others).collect(), &binding.tensors);
        let mut workspace =
            Workspace::new(&host, allocator.as_ref(), &plans, tensors, &geometry, waves, settings.values.len())?;
        let (threads, waves) = (host.threads().min(workspace.most_jobs()), workspace.waves.clone());
        let make = |program: &Program, plan: &Plan| -> Result<Box<dyn Executor>> {
            Ok(match (options.executor, host.context()) {
                (ExecutorKind::Native, Some(context)) => {
                    Box::new(Kernel::new(&host, context, plan, (&geometry, &waves), mode.products, &options)?)
                }
                (ExecutorKind::Native, None) => Box::new(Cpu::new(plan, &waves, threads, Isa::best())),
                (ExecutorKind::Cpu(isa), None) => Box::new(Cpu::new(plan, &waves, threads, isa)),
                (executor, None) if program.fused && count.is_none() => Box::new(Reference::new(
                    program,
                    &binding.tensors,
                    widest.arrays(),
                    executor == ExecutorKind::Reference32,
                )),
                (executor, _) => bail!(Usage, "{executor:?} runs only a fused, unsharded step on the CPU"),
            })
        };
        let runner = match (&staged, &halves) {
            (&Some((ref staged, isa)), _) => {
                let link = link.map_or_else(|| offload::link_to(&device, tensors.len()), Ok)?;
                let compiled =
                    Compiled { staged, tensors, geometry: &geometry, workspace: &mut workspace, threads, isa };
                Runner::Offloaded(Box::new(Offload::new(&device, link, mode, compiled)?.into()))
            }
            (_, Some([first, second])) => {
                Runner::Released(Release::new([make(&program, first)?, make(&program, second)?], &geometry).into())
            }
            _ => Runner::Whole(make(&program, &plan)?),
        };
        let compiled = CompiledStep {
            runner,
            search: search.as_ref().map(|(program, plan)| make(program, plan)).transpose()?,
            workspace,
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
