//! Turns scheduled nodes into the straight-line code of each phase.

use std::collections::HashMap;

use super::exchange::Shared;
use super::schedule::PhaseNodes;
use super::scratch::{Scratch, cone, cone_of};
use super::{
    Arg, Fold, Instr, Layout, Loop, MatrixStep, Named, Partial, Phase, Plan, Products, Put, Scalar, ScalarOperand,
};
use crate::compiler::ir::{
    Array, Cover, DType, Dim, Domain, Format, Graph, Id, Input, Level, Op, PerLevel, Place, Prim, Program, Role, Store,
    TensorField, Turn,
};

/// The plan's layouts are these, with whatever more it needs.
pub fn emit(program: &Program, phases: &[PhaseNodes], ranks: Option<usize>, mut layouts: Vec<Layout>) -> Plan {
    let (graph, mut steps) = (&program.graph, Vec::new());
    let mut scratch = Scratch::new(program, phases, &mut layouts);
    for phase in phases {
        if let PhaseNodes::Products(ids) = phase {
            let of = |variant| scratch.steps(graph, &of_variant(graph, ids, variant), ranks.is_some());
            steps.push((0..layouts.len()).map(of).collect());
        }
    }
    let mut emitter = Emitter {
        program,
        graph,
        layouts,
        cells: HashMap::new(),
        next_cell: HashMap::new(),
        totals: vec![],
        arrays: scratch.arrays,
        steps,
        shared: Shared::default(),
    };
    for id in graph.ancestors(program.outputs(), |_| true) {
        let level = if let Op::Input(Input::Items(level)) = graph[id].op { level } else { graph[id].level };
        if let Some(variant) = graph[id].variant {
            let layout = &mut emitter.layouts[variant];
            layout.uses[level as usize] = true;
            layout.has_extents |= matches!(graph[id].op, Op::Size(_)) || graph.follows_matrix(id);
        }
        if let Op::Share(total, _) = graph[id].op
            && !emitter.totals.contains(&total)
        {
            emitter.totals.push(total);
        }
    }
    for (layout, variant) in emitter.layouts.iter_mut().zip(&program.variants) {
        let uses = &mut layout.uses;
        uses[Level::Block as usize] |=
            variant.block == Level::Block && (layout.has_extents || uses[Level::Column as usize]);
        layout.has_extents |= variant.is_uneven && uses[Level::Block as usize];
    }
    emitter.place_kept(phases);
    for phase in phases {
        if let PhaseNodes::Exchange(posts) = phase {
            emitter.shared.add(graph, posts, ranks.unwrap_or(1));
        }
    }

    // Backwards, so that a phase knows which of its values later ones ask for.
    let waves = phases.iter().position(|phase| matches!(phase, PhaseNodes::Waves));
    let mut phases: Vec<Phase> = phases
        .iter()
        .enumerate()
        .rev()
        .map(|(n, phase)| emitter.phase(phase, waves.is_some_and(|first| n > first)))
        .collect();
    phases.reverse();
    if let Some(first) = waves {
        phases[first] = Phase::Waves(phases.split_off(first + 1));
    }
    let mut cells = PerLevel::<usize>::default();
    cells[Level::Tensor as usize] = emitter.totals.len();
    emitter.next_cell.iter().for_each(|(&(level, _), &next)| cells[level as usize] = next.max(cells[level as usize]));
    let field = |id: Id| if let Op::Read(Place::TensorField(field)) = graph[id].op { field.index() + 1 } else { 0 };
    let fields = graph.ids().map(field).fold(TensorField::COUNT, usize::max);
    Plan { phases, layouts: emitter.layouts, cells, fields, variables: program.variables.clone() }
}

fn of_variant(graph: &Graph, ids: &[Id], variant: usize) -> Vec<Id> {
    ids.iter().copied().filter(|&id| graph[id].variant == Some(variant)).collect()
}

struct Emitter<'a> {
    program: &'a Program,
    graph: &'a Graph,
    layouts: Vec<Layout>,
    cells: HashMap<Id, usize>,
    next_cell: HashMap<(Level, Option<usize>), usize>,
    /// A total's position here is the tensor-level cell of its shares, in every variant.
    totals: Vec<usize>,
    /// The array of each node that goes through memory.
    arrays: HashMap<Id, usize>,
    /// For each phase of products, each variant's steps.
    steps: Vec<Vec<Vec<MatrixStep>>>,
    shared: Shared,
}

impl Emitter<'_> {
    /// Gives each `Keep` an array. As in the pipelines that a baseline stands for, it overwrites the
    /// stage before it, an fp32 gradient included, unless a later pass still reads that.
    fn place_kept(&mut self, phases: &[PhaseNodes]) {
        let (graph, mut last_read) = (self.graph, HashMap::new());
        let passes = || phases.iter().filter(|phase| matches!(phase, PhaseNodes::Pass(..)));
        for (pass, phase) in passes().enumerate() {
            last_read.extend(cone_of(self.program, phase).into_iter().map(|id| (id, pass)));
        }
        let mut busy: HashMap<(usize, usize), usize> = HashMap::new();
        for (variant, layout) in self.layouts.iter().enumerate() {
            let grad = graph.find(Op::Read(Place::Array(Array::GRAD)), Level::Element, Some(variant));
            if layout.arrays[Array::GRAD].format == Format::F32 {
                busy.insert((variant, Array::GRAD), grad.and_then(|grad| last_read.get(&grad)).copied().unwrap_or(0));
            }
        }
        for (pass, phase) in passes().enumerate() {
            let PhaseNodes::Pass(jobs, _) = phase else { continue };
            for &job in jobs {
                let (Op::Keep(_), Some(variant)) = (&graph[job].op, graph[job].variant) else {
                    continue;
                };
                let arrays = &mut self.layouts[variant].arrays;
                let free =
                    (0..arrays.len()).find(|&array| busy.get(&(variant, array)).is_some_and(|&until| until <= pass));
                let array = free.unwrap_or_else(|| {
                    arrays.push(Array::of_elements(format!("stage {}", arrays.len()), Format::F32, Role::Temporary));
                    arrays.len() - 1
                });
                busy.insert((variant, array), last_read.get(&job).copied().unwrap_or(pass + 1));
                self.arrays.insert(job, array);
            }
        }
    }

    fn cell(&mut self, id: Id) -> usize {
        let node = &self.graph[id];
        *self.cells.entry(id).or_insert_with(|| {
            if let Op::Share(total, _) = node.op {
                return self.totals.iter().position(|&known| known == total).expect("every live share was listed");
            }
            let first = if node.level == Level::Tensor { self.totals.len() } else { 0 };
            let next = self.next_cell.entry((node.level, node.variant)).or_insert(first);
            *next += 1;
            *next - 1
        })
    }

    fn source(&mut self, id: Id) -> ScalarOperand {
        match self.graph[id].op {
            Op::Const(bits) => ScalarOperand::Const(f64::from_bits(bits)),
            Op::Input(input) => ScalarOperand::Input(input),
            _ => ScalarOperand::Cell(self.graph[id].level, self.cell(id)),
        }
    }

    fn named<T>(&self, id: Id, op: T) -> Named<T> {
        Named { op, name: self.graph.name_of(id).map(str::to_owned) }
    }

    /// Whether a variant's tensor is updated. A wave leaves the others out.
    fn is_updated(&mut self, variant: usize) -> ScalarOperand {
        let update = self.program.variants[variant].updates.iter().find(|update| update.turn == Turn::Step);
        update.map_or(ScalarOperand::Const(0.0), |update| self.source(update.guard))
    }

    fn phase(&mut self, phase: &PhaseNodes, is_in_wave: bool) -> Phase {
        let (graph, variants) = (self.graph, 0..self.layouts.len());
        match phase {
            PhaseNodes::Sweep(Level::Run, nodes) => Phase::Sweep(Level::Run, vec![self.body(nodes)]),
            PhaseNodes::Sweep(level, nodes) => {
                Phase::Sweep(*level, variants.map(|v| self.body(&of_variant(graph, nodes, v))).collect())
            }
            PhaseNodes::Pass(jobs, turns) => {
                Phase::Pass(variants.map(|v| self.loops(v, &of_variant(graph, jobs, v), turns, is_in_wave)).collect())
            }
            PhaseNodes::Exchange(_) => Phase::Exchange(self.shared.stretches.pop().expect("phases are made backwards")),
            PhaseNodes::Products(_) => {
                let steps = self.steps.pop().expect("phases are made backwards");
                Phase::Products(
                    variants.zip(steps).map(|(v, steps)| Products { guard: self.is_updated(v), steps }).collect(),
                )
            }
            PhaseNodes::Waves => Phase::Waves(vec![]),
        }
    }

    fn body(&mut self, nodes: &[Id]) -> Vec<Named<Scalar>> {
        let mut body = Vec::new();
        let mut known: HashMap<Id, usize> = HashMap::new();
        for &id in nodes {
            let mut value = |this: &mut Self, id: Id| {
                *known.entry(id).or_insert_with(|| {
                    let source = this.source(id);
                    body.push(this.named(id, Scalar::Get(source)));
                    body.len() - 1
                })
            };
            let op = match &self.graph[id].op {
                Op::Read(place) => Scalar::Read(*place),
                Op::Apply(prim, operands) => Scalar::Apply(*prim, operands.iter().map(|&id| value(self, id)).collect()),
                Op::Size(dim) => Scalar::Size(*dim),
                Op::Reduce(kind, operand, cover) if self.graph[id].level == Level::Column => {
                    Scalar::GatherStrips(*kind, self.arrays[operand], *cover)
                }
                Op::Reduce(kind, operand, cover) => {
                    Scalar::Gather(*kind, self.graph[*operand].level, self.cell(*operand), *cover)
                }
                Op::Total(kind, shares) => {
                    let cells: Vec<usize> = shares.iter().map(|&share| self.cell(share)).collect();
                    Scalar::Gather(*kind, Level::Tensor, cells[0], Cover::Active)
                }
                Op::Write(place, operands) => Scalar::Write(*place, value(self, operands[0])),
                Op::Share(_, operand) => Scalar::Save(self.cell(id), value(self, *operand)),
                Op::Post(_, operand) => Scalar::Post(self.shared.slots[&id], value(self, *operand)),
                Op::Collect(post) => Scalar::Collect(self.shared.slots[post]),
                op => unreachable!("{op:?} is never in a sweep"),
            };
            let has_value = !matches!(op, Scalar::Save(..) | Scalar::Write(..) | Scalar::Post(..));
            body.push(self.named(id, op));
            let at = body.len() - 1;
            known.insert(id, at);
            body.extend(self.arrays.get(&id).map(|&array| Named { op: Scalar::Spread(array, at), name: None }));
            if let Some(&cell) = self.cells.get(&id).filter(|_| has_value) {
                body.push(Named { op: Scalar::Save(cell, at), name: None });
            }
        }
        body
    }

    /// A variant's loops in one pass. Jobs read the old values, so they come before the step's stores.
    fn loops(&mut self, variant: usize, jobs: &[Id], turns: &[Turn], is_in_wave: bool) -> Vec<Loop> {
        let (mut before, mut after) = (Vec::new(), Vec::new());
        for update in self.program.variants[variant].updates.iter().filter(|update| turns.contains(&update.turn)) {
            let stores: Vec<_> = update.stores.iter().map(|store| (store.array, store.value, store.key)).collect();
            let guard = self.source(update.guard);
            let mut code = Loop {
                seldom: matches!(update.turn, Turn::Seldom | Turn::Before),
                watch: update.watch.map(|watch| watch.map(|id| self.source(id))),
                ..self.code(variant, guard, &[], &stores)
            };
            if code.watch.is_some() {
                choose_checks(&mut code, &update.stores, &self.layouts[variant].arrays);
            }
            if update.turn == Turn::Before { before.push(code) } else { after.push(code) }
        }
        let covers_all =
            |job: &&Id| matches!(self.graph[**job].op, Op::Fold(.., Cover::All) | Op::ColumnFold(.., Cover::All));
        let (starts, jobs): (Vec<Id>, Vec<Id>) = jobs.iter().partition(covers_all);
        if !starts.is_empty() {
            before.push(self.code(variant, ScalarOperand::Const(1.0), &starts, &[]));
        }
        for domain in [Domain::Block].into_iter().chain(Dim::ALL.map(Domain::Square)) {
            let own = jobs.iter().filter(|&&job| self.graph.domain(job) == domain);
            let (stored, folds): (Vec<Id>, Vec<Id>) =
                own.partition(|&&job| matches!(self.graph[job].op, Op::Keep(_) | Op::Pack(..)));
            let stores: Vec<_> =
                stored.iter().map(|job| (self.arrays[job], self.graph[*job].op.operands()[0], None)).collect();
            if !folds.is_empty() || !stores.is_empty() {
                let guard = if is_in_wave { self.is_updated(variant) } else { ScalarOperand::Input(Input::Active) };
                before.push(Loop { domain, ..self.code(variant, guard, &folds, &stores) });
            }
        }
        [before, after].concat()
    }

    fn code(&mut self, variant: usize, guard: ScalarOperand, folds: &[Id], stores: &[(usize, Id, Option<Id>)]) -> Loop {
        let graph = self.graph;
        let (uniforms, keys, instrs, puts) = (vec![], vec![], vec![], vec![]);
        let mut code = Loop {
            guard,
            domain: Domain::Block,
            seldom: false,
            uniforms,
            keys,
            instrs,
            folds: vec![],
            puts,
            watch: None,
        };
        let mut args: HashMap<Id, Arg> = HashMap::new();
        let values = folds.iter().map(|&fold| graph[fold].op.operands()[0]).chain(stores.iter().map(|store| store.1));
        for id in cone(graph, values) {
            let instr = match &graph[id].op {
                Op::Read(Place::Array(array)) => Instr::Load(*array),
                Op::Keep(_) | Op::Pack(..) | Op::Matrix(..) => Instr::Load(self.arrays[&id]),
                Op::Spread(_, value) if graph[*value].level == Level::Column => Instr::Load(self.arrays[value]),
                Op::Spread(_, value) => Instr::Apply(Prim::Copy, vec![self.arg(&mut code, &mut args, *value)]),
                Op::Noise(key) => Instr::Noise(self.key(&mut code, *key)),
                Op::Apply(prim, operands) => {
                    Instr::Apply(*prim, operands.iter().map(|&id| self.arg(&mut code, &mut args, id)).collect())
                }
                op => unreachable!("{op:?} is never in a loop"),
            };
            args.insert(id, Arg::Value(code.instrs.len()));
            code.instrs.push(self.named(id, instr));
        }
        for &fold in folds {
            let (kind, operand, into) = match graph[fold].op {
                Op::Fold(kind, operand, _) => (kind, operand, Partial::Cell(self.cell(fold))),
                Op::ColumnFold(kind, operand, _) => (kind, operand, Partial::Strips(self.arrays[&fold])),
                _ => unreachable!("the other jobs are stores"),
            };
            let Arg::Value(value) = args[&operand] else { unreachable!("a fold's operand is per element") };
            let arrays = &self.layouts[variant].arrays;
            let narrow =
                matches!(code.instrs[value].op, Instr::Load(a) if arrays[a].format == Format::Plain(DType::F16));
            code.folds.push(Fold { kind, value, into, narrow });
        }
        for &(array, value, key) in stores {
            let value = match self.arg(&mut code, &mut args, value) {
                Arg::Value(value) if !matches!(code.instrs[value].op, Instr::Load(_)) => value,
                arg => {
                    code.instrs.push(Named { op: Instr::Apply(Prim::Copy, vec![arg]), name: None });
                    code.instrs.len() - 1
                }
            };
            let key = key.map(|key| self.key(&mut code, key));
            code.puts.push(Put { array, value, key, limit: None });
        }
        code
    }

    fn arg(&mut self, code: &mut Loop, args: &mut HashMap<Id, Arg>, id: Id) -> Arg {
        *args.entry(id).or_insert_with(|| {
            let source = self.source(id);
            code.uniforms.push(self.named(id, source));
            Arg::Uniform(code.uniforms.len() - 1)
        })
    }

    fn key(&mut self, code: &mut Loop, id: Id) -> usize {
        code.keys.push(self.source(id));
        code.keys.len() - 1
    }
}

/// Marks the puts that a watch must look at. In Adam it can pass over the first moment: if that is not finite,
/// neither are the weights.
fn choose_checks(code: &mut Loop, stores: &[Store], arrays: &[Array]) {
    let mut shows = vec![false; code.instrs.len()];
    for at in (0..code.instrs.len()).rev() {
        for (put, store) in code.puts.iter_mut().zip(stores).filter(|(put, _)| put.value == at) {
            let limit = store.limit(arrays[put.array].format);
            put.limit = (!shows[at] || limit < f32::MAX).then_some(limit);
            shows[at] |= limit.is_finite();
        }
        let passed_on = match &code.instrs[at].op {
            Instr::Apply(Prim::Copy | Prim::Add | Prim::Mul | Prim::Fma | Prim::Sqrt | Prim::Abs, args) => &args[..],
            Instr::Apply(Prim::Div, args) => &args[..1],
            _ => &[],
        };
        for arg in passed_on {
            if let Arg::Value(value) = *arg {
                shows[value] |= shows[at];
            }
        }
    }
}
