//! One phase, as the templates see it. Every decision is made here; they only lay it out.

use serde::Serialize;

use super::{Tuning, text};
use crate::compiler::ir::{Array, Cover, DivergenceCheck, Domain, Level, Place, Prim, Reduction, TensorField, Var};
use crate::compiler::plan::{Arg, Fold, Instr, Loop, Named, Partial, Phase, Plan, Scalar};

#[derive(Serialize)]
pub struct PhaseView {
    number: usize,
    title: String,
    level: String,
    /// The template arguments of a pass's `each_piece`.
    queue: String,
    cases: Vec<Case>,
}

/// One variant's part of a phase: loops in a pass, and the rest in a sweep.
#[derive(Default, Serialize)]
struct Case {
    variant: usize,
    loops: Vec<LoopView>,
    /// The loops that reduce over columns. They go down a job's rows before the others go along them.
    strips: Vec<LoopView>,
    gathers: Vec<Children>,
    lines: Vec<String>,
    /// The new count of stalls, if this sweep computes it.
    stalls: Option<String>,
}

/// The reductions over an item's children of one level.
#[derive(Serialize)]
struct Children {
    /// Their level, or `STRIP` for the partial results of a column.
    level: String,
    /// Whether a tensor without a gradient has them too.
    always: bool,
    gathers: Vec<Gather>,
}

#[derive(Serialize)]
struct Gather {
    number: usize,
    kind: &'static str,
    cell: usize,
}

#[derive(Serialize)]
struct LoopView {
    name: String,
    summary: String,
    guard: String,
    /// The piece that it runs on.
    piece: String,
    packs: usize,
    /// Whether the lanes of a group of elements must go round the loop together, to agree on its scale.
    grouped: bool,
    streams: Vec<Stream>,
    /// The coarser values that elements are multiplied by.
    factors: Vec<String>,
    uniforms: Vec<String>,
    lines: Vec<String>,
    folds: Vec<FoldView>,
    puts: Vec<PutView>,
    watch: Option<WatchView>,
}

#[derive(Serialize)]
struct WatchView {
    earlier: String,
    sound: String,
}

#[derive(Serialize)]
struct Stream {
    array: usize,
    name: String,
    format: String,
    /// The piece that says where it starts.
    piece: &'static str,
    loaded: bool,
    streamed: bool,
}

#[derive(Serialize)]
struct FoldView {
    kind: &'static str,
    value: String,
    cell: usize,
}

#[derive(Serialize)]
struct PutView {
    array: usize,
    value: String,
    key: String,
    /// The largest magnitude that passes the watch, if that looks at it.
    largest: Option<String>,
}

impl PhaseView {
    /// One of [`Plan::all_phases`], or None if that is the host's to run.
    pub fn new(plan: &Plan, number: usize, tuning: Tuning) -> Option<Self> {
        let phases: Vec<&Phase> = plan.all_phases().collect();
        let phase = phases[number];
        let (level, queue, cases) = match phase {
            Phase::Exchange(_) | Phase::Products(_) | Phase::Waves(_) => return None,
            Phase::Sweep(level, bodies) => {
                let bodies = bodies.iter().enumerate().filter(|(_, body)| !body.is_empty());
                (*level, String::new(), bodies.map(|(variant, body)| sweep(variant, body)).collect())
            }
            Phase::Pass(variants) => {
                let earlier = phases[..number].iter().filter(|phase| matches!(phase, Phase::Pass(_))).count();
                // A pass starts where the one before it ended, which is what the L2 cache holds.
                let backwards = earlier % 2 == 1;
                let is_short = variants.iter().flatten().all(|code| code.puts.is_empty());
                let queue = format!("{}, {backwards}, {is_short}", usize::from(number + 1 == phases.len()));
                let case = |(variant, loops): (usize, &Vec<Loop>)| {
                    let view = |(n, code)| LoopView::new(plan, [number, variant, n], code, tuning);
                    let (strips, loops): (Vec<_>, Vec<_>) = loops.iter().map(by_direction).unzip();
                    let mut all = loops
                        .iter()
                        .chain(&strips)
                        .enumerate()
                        .filter_map(|(n, code)| Some((n, code.as_ref()?)))
                        .map(view);
                    let loops = all.by_ref().take(loops.iter().flatten().count()).collect();
                    Case { variant, loops, strips: all.collect(), ..Case::default() }
                };
                (Level::Element, queue, variants.iter().enumerate().map(case).collect())
            }
        };
        Some(Self { number, title: phase.title(), level: text::level(level), queue, cases })
    }

    /// The most reductions that a team makes at once.
    pub fn reductions(&self) -> usize {
        let gathers = self.cases.iter().map(|case| case.gathers.iter().map(|range| range.gathers.len()).sum());
        let folds = self.cases.iter().flat_map(|case| &case.loops).map(|code| code.folds.len());
        gathers.chain(folds).max().unwrap_or(0)
    }
}

/// The part of a loop that reduces over columns, and the rest.
fn by_direction(code: &Loop) -> (Option<Loop>, Option<Loop>) {
    let (down, along): (Vec<Fold>, Vec<Fold>) =
        code.folds.iter().partition(|fold| matches!(fold.into, Partial::Strips(_)));
    if down.is_empty() {
        return (None, Some(code.clone()));
    }
    let has_rest = !along.is_empty() || !code.puts.is_empty();
    (Some(code.with_only(down, vec![])), has_rest.then(|| code.with_only(along, code.puts.clone())))
}

impl Case {
    /// Adds a reduction over an item's children, and gives the expression for its result.
    fn gather(&mut self, kind: Reduction, level: String, cell: usize, cover: Cover) -> String {
        let number = self.gathers.iter().map(|range| range.gathers.len()).sum();
        let (kind, always) = (text::reduction(kind), cover == Cover::All);
        let gather = Gather { number, kind, cell };
        match self.gathers.iter_mut().find(|range| range.level == level && range.always == always) {
            Some(range) => range.gathers.push(gather),
            None => self.gathers.push(Children { level, always, gathers: vec![gather] }),
        }
        format!("result<{kind}>(item.width, {number}, part{number})")
    }
}

fn sweep(variant: usize, body: &[Named<Scalar>]) -> Case {
    let names: Vec<String> =
        body.iter().enumerate().map(|(n, step)| text::identifier('v', n, step.name.as_deref())).collect();
    let place = |place: Place| match place {
        Place::Variable(n) => format!("item.variable({n})"),
        Place::TensorField(TensorField::Count) => "item.count()".to_owned(),
        Place::TensorField(field) => format!("item.column({})", field.index()),
        Place::Array(array) => format!("item.state({array})"),
    };
    let mut case = Case { variant, ..Case::default() };
    let mut lines = Vec::new();
    for (step, name) in body.iter().zip(&names) {
        let define = |value: String| format!("const double {name} = {value};");
        match step.op {
            Scalar::Get(source) => lines.push(define(text::source(source))),
            Scalar::Read(from) => lines.push(define(place(from))),
            Scalar::Gather(kind, from, cell, cover) => {
                lines.push(define(case.gather(kind, text::level(from), cell, cover)))
            }
            Scalar::GatherStrips(kind, array, cover) => {
                lines.push(define(case.gather(kind, "STRIP".to_owned(), array, cover)))
            }
            Scalar::Size(dim) => lines.push(define(format!("size(item, {})", text::side(dim)))),
            Scalar::Spread(array, value) => lines.push(format!("item.state({array}) = {};", names[value])),
            Scalar::Apply(prim, ref operands) => {
                let operands: Vec<&str> = operands.iter().map(|&operand| names[operand].as_str()).collect();
                lines.push(define(text::apply(prim, &operands)));
            }
            Scalar::Save(cell, value) => lines.push(format!("item.own_cell({cell}) = {};", names[value])),
            Scalar::Post(slots, value) => lines.push(format!("post(item, {}, {});", text::slots(slots), names[value])),
            Scalar::Collect(slots) => lines.push(define(format!("collect(item, {})", text::slots(slots)))),
            Scalar::Write(to, value) => {
                lines.push(format!("{} = {};", place(to), names[value]));
                if to == Place::Variable(Var::Stalls as usize) {
                    case.stalls = Some(names[value].clone());
                }
            }
        }
    }
    Case { lines, ..case }
}

/// The bytes that a loop loads for a pack of four elements.
fn pack_bytes(code: &Loop, arrays: &[Array]) -> usize {
    (4.0 * code.loads().map(|array| arrays[array].format.bytes()).sum::<f64>()).ceil() as usize
}

/// How many packs a thread loads before it uses one.
fn packs(code: &Loop, arrays: &[Array], tuning: Tuning) -> usize {
    let most = if code.seldom { 1 } else { (tuning.piece / tuning.threads / 4).max(1) };
    1 << (tuning.in_flight / pack_bytes(code, arrays).max(1)).clamp(1, most).ilog2()
}

/// Each operation that uses a uniform other than as a factor, and as which of its operands.
fn plain_uses(code: &Loop, uniform: usize) -> Vec<(Prim, usize)> {
    let mut uses = Vec::new();
    for instr in &code.instrs {
        let Instr::Apply(prim, args) = &instr.op else { continue };
        let is_plain = |&n: &usize| args[n] == Arg::Uniform(uniform) && !(n == 1 && code.factor(&instr.op).is_some());
        uses.extend((0..args.len()).filter(is_plain).map(|n| (*prim, n)));
    }
    uses
}

impl LoopView {
    fn new(plan: &Plan, [phase, variant, n]: [usize; 3], code: &Loop, tuning: Tuning) -> Self {
        let arrays = &plan.layouts[variant].arrays;
        let uniform = |n: usize| text::identifier('c', n, code.uniforms[n].name.as_deref());
        let factor = |n: usize| text::identifier('f', n, code.uniforms[n].name.as_deref());
        let value = |n: usize| text::identifier('v', n, code.instrs[n].name.as_deref());
        let line = |(n, instr): (usize, &Named<Instr>)| {
            let expression = match &instr.op {
                Instr::Load(array) => format!("in{array}[k][e]"),
                Instr::Noise(key) => format!("fraction(noise(key{key}, item.global_start() + i + e))"),
                Instr::Apply(prim, args) => {
                    let name = |arg: &Arg| match *arg {
                        Arg::Value(n) => value(n),
                        Arg::Uniform(n) => uniform(n),
                    };
                    let mut names: Vec<String> = args.iter().map(name).collect();
                    code.factor(&instr.op).into_iter().for_each(|n| names[1] = factor(n));
                    text::apply(*prim, &names.iter().map(String::as_str).collect::<Vec<_>>())
                }
            };
            format!("const float {} = {expression};", value(n))
        };
        let later = plan
            .all_phases()
            .skip(phase + 1)
            .filter_map(|phase| if let Phase::Pass(loops) = phase { Some(loops) } else { None });
        let needed: Vec<usize> = later.flat_map(|loops| &loops[variant]).flat_map(Loop::loads).collect();
        let is_strip = code.folds.iter().any(|fold| matches!(fold.into, Partial::Strips(_)));
        let stream = |array: usize| Stream {
            array,
            name: arrays[array].name.clone(),
            format: text::format(arrays[array].format),
            piece: if arrays[array].level == Level::Column { "at_columns(item)" } else { "item" },
            loaded: code.loads().any(|load| load == array),
            streamed: !needed.contains(&array) && !arrays[array].role.is_scratch() && !is_strip,
        };
        let source = |n: usize| text::source(code.uniforms[n].op);
        let uniforms = (0..code.uniforms.len()).filter_map(|n| match &plain_uses(code, n)[..] {
            [] => None,
            uses if uses.iter().all(|&used| used == (Prim::Select, 0)) => {
                Some(format!("const bool {} = is_true({});", uniform(n), source(n)))
            }
            _ => Some(format!("const float {} = {};", uniform(n), source(n))),
        });
        let declare = |(place, n)| format!("const Factor<WHOLE> {}({}, shifts, {place});", factor(n), source(n));
        let factors = code.factors().into_iter().enumerate().map(declare);
        let keys = code.keys.iter().enumerate().map(|(n, &key)| format!("const u32 key{n} = {};", text::source(key)));
        let fold = |fold: &Fold| {
            let kind = text::reduction(fold.kind);
            let kind = if fold.narrow && !is_strip && kind == "SumSquares" { "NarrowSquares" } else { kind };
            let (Partial::Cell(cell) | Partial::Strips(cell)) = fold.into;
            FoldView { kind, value: value(fold.value), cell }
        };
        let put = |put: &crate::compiler::plan::Put| PutView {
            array: put.array,
            value: value(put.value),
            key: put.key.map_or("0".to_owned(), |key| format!("key{key}")),
            largest: put.limit.map(text::float),
        };
        Self {
            name: format!("Loop{phase}_{variant}_{n}"),
            summary: plan.describe(variant, code),
            guard: text::source(code.guard),
            piece: match code.domain {
                Domain::Block => "item".to_owned(),
                Domain::Square(side) => format!("in_square(item, {})", text::side(side)),
            },
            packs: packs(code, arrays, tuning),
            grouped: code.stores().any(|array| arrays[array].format.is_grouped()),
            streams: code.arrays().into_iter().map(stream).collect(),
            factors: code.factors().into_iter().map(source).collect(),
            uniforms: factors.chain(uniforms).chain(keys).collect(),
            lines: code.instrs.iter().enumerate().map(line).collect(),
            folds: code.folds.iter().map(fold).collect(),
            puts: code.puts.iter().map(put).collect(),
            watch: code
                .watch
                .map(|watch| watch.map(text::source))
                .map(|DivergenceCheck { earlier, sound }| WatchView { earlier, sound }),
        }
    }
}
