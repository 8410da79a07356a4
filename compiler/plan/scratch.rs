//! Gives scratch arrays to the values that have to go through memory, and orders the work on matrices.

use std::collections::{HashMap, HashSet};

use super::schedule::{PhaseNodes, is_job, is_matrix};
use super::{Layout, MatrixStep};
use crate::compiler::ir::{Array, Domain, Format, Graph, Id, Level, Op, Program, Role};

/// The element-level nodes that a loop computes or loads to get these values.
pub fn cone(graph: &Graph, values: impl IntoIterator<Item = Id>) -> Vec<Id> {
    let is_element = |id: Id| graph[id].level == Level::Element;
    let mut ids = graph.ancestors(values, |id| is_element(id) && !is_job(graph, id) && !is_matrix(graph, id));
    ids.retain(|&id| is_element(id));
    ids
}

/// The same for all loops of a phase, if it is a pass.
pub fn cone_of(program: &Program, phase: &PhaseNodes) -> Vec<Id> {
    let PhaseNodes::Pass(jobs, turns) = phase else { return vec![] };
    let updates = program.variants.iter().flat_map(|v| &v.updates).filter(|update| turns.contains(&update.turn));
    let values = jobs.iter().map(|&job| program.graph[job].op.operands()[0]);
    cone(&program.graph, values.chain(updates.flat_map(|update| update.operands())))
}

/// The array of each node that has one.
#[derive(Default)]
pub struct Scratch {
    pub arrays: HashMap<Id, usize>,
    /// For each variant's array that is in use, the time of its last reader.
    busy: HashMap<(usize, usize), usize>,
    /// The matrices that a pass loads, and those that have been gathered.
    loaded: HashSet<Id>,
    gathered: HashSet<Id>,
}

impl Scratch {
    /// Adds the arrays that the layouts lack. Another plan may have left some that will do.
    pub fn new(program: &Program, phases: &[PhaseNodes], layouts: &mut [Layout]) -> Self {
        let (graph, mut scratch) = (&program.graph, Self::default());
        // What is written and what is read at each time: in a pass, or in one matrix operation.
        let mut times: Vec<(Vec<Id>, Vec<Id>)> = Vec::new();
        for phase in phases {
            match phase {
                PhaseNodes::Pass(jobs, _) => {
                    let read = cone_of(program, phase);
                    scratch.loaded.extend(&read);
                    let is_column = |id: &Id| graph[*id].level == Level::Column;
                    let columns = read.iter().flat_map(|&id| graph[id].op.operands()).copied().filter(is_column);
                    times.push((columns.chain(jobs.iter().copied()).collect(), read));
                }
                PhaseNodes::Products(ids) => {
                    times.extend(ids.iter().map(|&id| (vec![id], graph[id].op.operands().to_vec())))
                }
                _ => {}
            }
        }
        let last_read: HashMap<Id, usize> =
            times.iter().enumerate().flat_map(|(time, (_, read))| read.iter().map(move |&id| (id, time))).collect();
        for (time, id) in
            times.iter().enumerate().flat_map(|(time, (written, _))| written.iter().map(move |&id| (time, id)))
        {
            let (name, level, format, role, until) = match graph[id].op {
                _ if scratch.arrays.contains_key(&id) => continue,
                _ if graph[id].level == Level::Column => {
                    ("columns", Level::Column, Format::F32, Role::Spread, usize::MAX)
                }
                Op::ColumnFold(..) => ("partials", Level::Column, Format::F32, Role::Partials, usize::MAX),
                Op::Pack(dtype, _) | Op::Matrix(_, dtype, _) => {
                    ("matrix", Level::Element, Format::Plain(dtype), Role::Matrix(graph.domain(id)), last_read[&id])
                }
                _ => continue,
            };
            let variant = graph[id].variant.expect("it is below the run level");
            let arrays = &mut layouts[variant].arrays;
            let is_free = |&n: &usize| {
                (arrays[n].format, arrays[n].role) == (format, role)
                    && scratch.busy.get(&(variant, n)).is_none_or(|&until| until < time)
            };
            let array = (0..arrays.len()).find(is_free).unwrap_or_else(|| {
                let number = 1 + arrays.iter().filter(|array| array.name.starts_with(&format!("{name} "))).count();
                arrays.push(Array { name: format!("{name} {number}"), level, format, role });
                arrays.len() - 1
            });
            scratch.busy.insert((variant, array), until);
            scratch.arrays.insert(id, array);
        }
        scratch
    }

    /// The steps for some matrix operations. They must be asked for in the order that they run in.
    pub fn steps(&mut self, graph: &Graph, ids: &[Id], is_sharded: bool) -> Vec<MatrixStep> {
        let (mut steps, travels) = (Vec::new(), |id: Id| is_sharded && graph.domain(id) == Domain::Block);
        for &id in ids {
            let Op::Matrix(op, _, operands) = &graph[id].op else {
                unreachable!("only these are scheduled as products")
            };
            for &operand in operands {
                if travels(operand) && !is_matrix(graph, operand) && self.gathered.insert(operand) {
                    steps.push(MatrixStep::Gather(self.arrays[&operand]));
                }
            }
            let (to, operands) = (self.arrays[&id], operands.iter().map(|operand| self.arrays[operand]).collect());
            steps.push(MatrixStep::Compute(*op, to, operands));
            steps.extend((travels(id) && self.loaded.contains(&id)).then_some(MatrixStep::Scatter(to)));
        }
        steps
    }
}
