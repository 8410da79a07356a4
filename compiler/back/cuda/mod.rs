//! The CUDA back end: prints a plan as CUDA C++.
//!
//! The fused form is one persistent kernel with a grid barrier after each phase. A run-level sweep
//! is run inside the barrier before it, by the last block to arrive. The split form is the same code
//! cut at the barriers, one kernel for each. A plan with shards or products always takes that form.

mod phase;
mod text;

use std::collections::BTreeSet;
use std::ops::Range;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior};
use serde::Serialize;

use self::phase::PhaseView;
use super::abi;
use crate::compiler::ir::{Flag, GROUP, HISTORY, Level, Var};
use crate::compiler::plan::{Offset, Phase, Plan, Products};

/// The name of the fused kernel. Those of the split form add `_0`, `_1` and so on.
pub const ENTRY: &str = "recipe_step";
/// The kernel that copies gradient addresses, where they do not all fit in one launch.
pub const UPLOAD: &str = "recipe_upload";
/// How many gradient addresses fit in the 4 KB of arguments that every driver takes.
pub const FEW_GRADS: usize = 480;
/// The options that the source must be compiled with.
pub const OPTIONS: [&str; 2] = ["--std=c++17", "--fmad=false"];
/// Values for the source's `RESIDENT`, best first. They leave a thread 64, 80, 128 and 255 registers.
pub const RESIDENT: [usize; 4] = [1024, 768, 512, 256];
/// The source of the benchmark's plain loops.
pub const BANDWIDTH: &str = include_str!("../../../templates/bandwidth.cu");
/// The source of offload's checksum.
pub const CHECKSUM: &str = include_str!("../../../templates/checksum.cu");

macro_rules! templates {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("../../../templates/", $name)))),+] };
}

const TEMPLATES: [(&str, &str); 13] = templates![
    "products.cu.j2",
    "strip.cu.j2",
    "structs.cuh",
    "floats.cuh",
    "matrices.cuh",
    "step.cu.j2",
    "pass.cu.j2",
    "sweep.cu.j2",
    "frame.cuh",
    "sync.cuh",
    "math.cuh",
    "formats.cuh",
    "ranks.cuh"
];

/// How the work is spread over threads. It changes the order in which reductions add.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Tuning {
    /// Threads in a block: a power of two from 64 to 1,024.
    pub threads: usize,
    /// The most elements in a piece: a multiple of 32.
    pub piece: usize,
    /// The bytes that a thread asks for before it uses any, which sets its elements in flight.
    pub in_flight: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { threads: 256, piece: 16384, in_flight: 64 }
    }
}

impl Tuning {
    /// The same for a model of this size. Long pieces cost the least for each element, but a small model
    /// needs short ones to keep a large GPU busy.
    pub fn for_elements(self, elements: usize) -> Self {
        Self { piece: self.piece.min((elements / 2048).next_power_of_two().max(4096)), ..self }
    }
}

/// Which kernels to print.
#[derive(Clone, Copy, Debug)]
pub struct Form {
    /// Whether to cut the kernel at its barriers.
    pub split: bool,
    /// How many gradient addresses a launch's arguments have room for.
    pub grads: usize,
    /// Whether there are more tensors than that.
    pub uploaded: bool,
    /// The sizes.
    pub tuning: Tuning,
}

impl Default for Form {
    fn default() -> Self {
        Self { split: false, grads: FEW_GRADS, uploaded: false, tuning: Tuning::default() }
    }
}

/// A translation unit.
#[derive(Clone, Debug)]
pub struct CudaSource {
    /// Its text.
    pub text: String,
    /// The kernels that make up a step, in order.
    pub entries: Vec<String>,
    /// What the host does in the split form: once, and then for each wave.
    pub tasks: [Vec<Task>; 2],
}

/// Something that the host queues.
#[derive(Clone, Debug)]
pub enum Task {
    /// One of the entries.
    Launch(usize),
    /// See [`Phase::Exchange`].
    Exchange(Range<Offset>),
    /// See [`Phase::Products`].
    Products(Vec<Products>),
}

/// What lies between two barriers, and in the second.
#[derive(Default, Serialize)]
struct Stage {
    grid: Option<usize>,
    serial: Option<usize>,
}

#[derive(Serialize)]
struct StepView<'a> {
    version: &'static str,
    upload: &'static str,
    #[serde(flatten)]
    tuning: Tuning,
    split: bool,
    sharded: bool,
    columns: bool,
    extents: bool,
    waves: bool,
    variables: usize,
    calls: usize,
    /// The variable of each flag, and its bit in the mail.
    flags: [(usize, u64); 2],
    history: usize,
    grads: usize,
    uploaded: bool,
    arrays: usize,
    group: usize,
    /// For each format in use: its codec, the sizes of its two parts, and whether it is grouped.
    formats: BTreeSet<(String, usize, usize, usize, bool)>,
    reductions: usize,
    resident: usize,
    structs: Vec<abi::Description>,
    variants: Vec<&'a str>,
    phases: Vec<PhaseView>,
    stages: Vec<Stage>,
    entries: &'a [String],
}

/// Prints a plan.
pub fn print(plan: &Plan, form: Form) -> CudaSource {
    let form = Form { split: form.split || plan.wave().is_some(), ..form };
    let (mut stages, mut tasks) = (Vec::<Stage>::new(), [Vec::new(), Vec::new()]);
    for (number, phase) in plan.all_phases().enumerate() {
        let tasks = &mut tasks[usize::from(number >= plan.phases.len())];
        let open = stages.last_mut().filter(|_| matches!(tasks.last(), Some(Task::Launch(_))));
        match (phase, open) {
            (Phase::Waves(_), _) => {}
            (Phase::Exchange(stretch), _) => tasks.push(Task::Exchange(stretch.clone())),
            (Phase::Products(variants), _) => tasks.push(Task::Products(variants.clone())),
            (Phase::Sweep(Level::Run, _), Some(stage)) => stage.serial = Some(number),
            (phase, _) => {
                let is_serial = matches!(phase, Phase::Sweep(Level::Run, _));
                tasks.push(Task::Launch(stages.len()));
                stages.push(Stage { grid: (!is_serial).then_some(number), serial: is_serial.then_some(number) });
            }
        }
    }
    let entries: Vec<String> =
        if form.split { (0..stages.len()).map(|n| format!("{ENTRY}_{n}")).collect() } else { vec![ENTRY.to_owned()] };
    let phases: Vec<PhaseView> =
        (0..plan.all_phases().count()).filter_map(|number| PhaseView::new(plan, number, form.tuning)).collect();
    let formats = plan.layouts.iter().flat_map(|layout| &layout.arrays).map(|array| array.format);
    let view = StepView {
        version: env!("CARGO_PKG_VERSION"),
        upload: UPLOAD,
        tuning: form.tuning,
        split: form.split,
        sharded: plan.exchanges().next().is_some(),
        columns: plan.has_columns(),
        extents: plan.has_extents(),
        waves: plan.wave().is_some(),
        variables: plan.variables.len(),
        calls: Var::Calls as usize,
        flags: Flag::ALL.map(|flag| (flag.index(plan.variables.len()), flag.bit())),
        history: HISTORY,
        grads: form.grads,
        uploaded: form.uploaded,
        arrays: plan.arrays(),
        group: GROUP,
        formats: formats
            .map(|own| (text::format(own), own.sizes()[0], own.encoding().per_entry, own.sizes()[1], own.is_grouped()))
            .collect(),
        reductions: phases.iter().map(PhaseView::reductions).max().unwrap_or(0).max(1),
        resident: RESIDENT[0],
        structs: abi::describe(form.grads, plan.has_extents()),
        variants: plan.layouts.iter().map(|layout| layout.label.as_str()).collect(),
        phases,
        stages,
        entries: &entries,
    };
    CudaSource { text: render("step.cu.j2", &view), entries, tasks }
}

/// The source of the kernels that multiply, copy and mirror matrices. It is the same for every plan.
pub fn products() -> String {
    render("products.cu.j2", &serde_json::json!({ "structs": abi::describe_products() }))
}

fn render(template: &str, view: &impl Serialize) -> String {
    let render = || {
        let mut environment = Environment::new();
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).keep_trailing_newline(true).build()?);
        TEMPLATES.into_iter().try_for_each(|(name, text)| environment.add_template(name, text))?;
        environment.get_template(template)?.render(Serde(view))
    };
    format!("{}\n", render().expect("the templates are fixed, and fit the view").trim_end())
}
