//! Gives each node its phase.
//!
//! A *job* (a `Fold` or a `Keep`) takes a pass, and its result is there after it. *Gap* `n` is the
//! sweeps before pass `n`. The longest chain of jobs sets the number of passes. A job runs as late
//! as it may, unless an earlier pass loads its arrays anyway. An exchange between ranks also waits until
//! it is needed, and then takes every `Post` that is ready.
//!
//! If there are matrix products, *waves* take the last pass's place. All that needs no product comes before them.

use std::collections::BTreeSet;

use crate::compiler::ir::{Graph, Id, Level, Op, Program, Turn, Update};

/// The contents of one phase.
pub enum PhaseNodes {
    /// Nodes of one level, in order.
    Sweep(Level, Vec<Id>),
    /// Jobs, and the updates of these turns.
    Pass(Vec<Id>, Vec<Turn>),
    /// The posts that the ranks exchange.
    Exchange(Vec<Id>),
    /// Matrix operations, in order.
    Products(Vec<Id>),
    /// The phases after it are those of each wave.
    Waves,
}

/// Constants and host inputs need no scheduling, because every phase can read them.
pub fn is_always_available(graph: &Graph, id: Id) -> bool {
    matches!(graph[id].op, Op::Const(_) | Op::Input(_))
}

/// Whether the node takes a pass.
pub fn is_job(graph: &Graph, id: Id) -> bool {
    matches!(graph[id].op, Op::Fold(..) | Op::ColumnFold(..) | Op::Keep(_) | Op::Pack(..))
}

pub fn is_matrix(graph: &Graph, id: Id) -> bool {
    matches!(graph[id].op, Op::Matrix(..))
}

fn is_post(graph: &Graph, id: Id) -> bool {
    matches!(graph[id].op, Op::Post(..))
}

pub fn schedule(program: &Program) -> Vec<PhaseNodes> {
    let graph = &program.graph;
    let all = graph.ancestors(program.outputs(), |_| true);
    let (in_waves, live): (Vec<Id>, Vec<Id>) = all.iter().partition(|&&id| graph.follows_matrix(id));
    let writes: Vec<Id> = live.iter().copied().filter(|&id| matches!(graph[id].op, Op::Write(..))).collect();
    let updates = |turns: &[Turn]| -> Vec<Id> {
        let updates = program.variants.iter().flat_map(|variant| &variant.updates);
        updates.filter(|update| turns.contains(&update.turn)).flat_map(Update::operands).collect()
    };
    let stored = if in_waves.is_empty() { updates(&[Turn::Step, Turn::Seldom, Turn::After]) } else { live.clone() };

    // For each node, the earliest gap in which its value can be computed.
    let mut earliest = vec![0_usize; graph.ids().len()];
    for &id in &live {
        let operands = graph[id].op.operands().iter().map(|operand| earliest[operand.index()]);
        earliest[id.index()] = operands.max().unwrap_or(0) + usize::from(is_job(graph, id));
    }
    // The last pass may still reduce, for a write that no stored element depends on.
    let ends = writes.iter().map(|id| earliest[id.index()].saturating_sub(1));
    let last = stored.iter().map(|id| earliest[id.index()]).chain(ends).max().unwrap_or(0);

    // For each node, the last gap in which it can be computed without delaying a pass.
    let mut latest = vec![usize::MAX; graph.ids().len()];
    writes.iter().for_each(|id| latest[id.index()] = last.max(earliest[id.index()]));
    stored.iter().for_each(|id| latest[id.index()] = last);
    updates(&[Turn::Before]).iter().for_each(|id| latest[id.index()] = 0);
    for &id in live.iter().rev() {
        let needed = latest[id.index()] - usize::from(is_job(graph, id));
        graph[id]
            .op
            .operands()
            .iter()
            .for_each(|operand| latest[operand.index()] = needed.min(latest[operand.index()]));
    }

    let posts = all.iter().copied().filter(|&id| is_post(graph, id)).collect();
    let mut planner =
        Planner { graph, posts, done: graph.ids().map(|id| is_always_available(graph, id)).collect(), phases: vec![] };
    for pass in 0..=last {
        let waiting = live.iter().copied().filter(|&id| is_job(graph, id) && !planner.done[id.index()]);
        let (mut jobs, mut optional): (Vec<Id>, Vec<Id>) = waiting.partition(|id| latest[id.index()] <= pass + 1);
        let loaded = planner.loads(&jobs);
        optional.retain(|&job| {
            planner.is_clear_of(job, is_job) && (!program.fused || planner.loads(&[job]).is_subset(&loaded))
        });
        jobs.extend(optional);
        jobs.sort_unstable();

        let turns = [(Turn::Before, 0), (Turn::Step, last), (Turn::Seldom, last)];
        let turns: Vec<Turn> = turns.into_iter().filter(|turn| turn.1 == pass).map(|turn| turn.0).collect();
        let mut needed = [jobs.clone(), updates(&turns)].concat();
        needed.retain(|&id| !graph.follows_matrix(id));
        if pass == last {
            needed.extend(writes.iter().chain(&stored).filter(|id| latest[id.index()] <= last));
        }
        planner.sweep(&needed);
        if pass == last && !in_waves.is_empty() {
            planner.waves(&in_waves);
        }
        jobs.iter().for_each(|job| planner.done[job.index()] = true);
        planner.phases.push(PhaseNodes::Pass(jobs, turns));
    }
    planner.sweep(&writes);
    if !updates(&[Turn::After]).is_empty() {
        planner.phases.push(PhaseNodes::Pass(vec![], vec![Turn::After]));
    }
    planner.phases
}

struct Planner<'a> {
    graph: &'a Graph,
    posts: Vec<Id>,
    done: Vec<bool>,
    phases: Vec<PhaseNodes>,
}

impl Planner<'_> {
    /// What these nodes depend on and no phase has computed.
    fn pending(&self, roots: &[Id]) -> Vec<Id> {
        let mut ids = self.graph.ancestors(roots.iter().copied(), |id| !self.done[id.index()]);
        ids.retain(|id| !self.done[id.index()]);
        ids
    }

    /// Whether a node waits for no other of some kind.
    fn is_clear_of(&self, node: Id, kind: fn(&Graph, Id) -> bool) -> bool {
        self.pending(&[node]).into_iter().all(|id| id == node || !kind(self.graph, id))
    }

    /// The element-level reads that these jobs make.
    fn loads(&self, jobs: &[Id]) -> BTreeSet<Id> {
        let is_element = |id: Id| self.graph[id].level == Level::Element;
        let ids = self.graph.ancestors(jobs.iter().copied(), |id| is_element(id) && !self.done[id.index()]);
        ids.into_iter().filter(|&id| is_element(id) && matches!(self.graph[id].op, Op::Read(_))).collect()
    }

    /// Adds all of the waves' phases but their last pass. Each operation and job runs as early as it can.
    fn waves(&mut self, nodes: &[Id]) {
        let graph = self.graph;
        self.phases.push(PhaseNodes::Waves);
        loop {
            let (mut products, mut jobs, mut waits) = (Vec::new(), Vec::new(), vec![false; graph.ids().len()]);
            for &id in nodes {
                let is_ready = graph[id].op.operands().iter().all(|operand| !waits[operand.index()]);
                match (self.done[id.index()], is_ready) {
                    (true, _) => {}
                    (_, true) if is_matrix(graph, id) => products.push(id),
                    (_, true) if !is_job(graph, id) => {}
                    _ => {
                        waits[id.index()] = true;
                        jobs.extend(is_ready.then_some(id));
                    }
                }
            }
            products.iter().for_each(|id| self.done[id.index()] = true);
            self.phases.extend((!products.is_empty()).then_some(PhaseNodes::Products(products)));
            if jobs.is_empty() {
                return self.sweep(nodes);
            }
            self.sweep(&jobs);
            jobs.iter().for_each(|job| self.done[job.index()] = true);
            self.phases.push(PhaseNodes::Pass(jobs, vec![]));
        }
    }

    /// Adds the sweeps and the exchanges that these nodes need.
    fn sweep(&mut self, roots: &[Id]) {
        while self.pending(roots).into_iter().any(|id| is_post(self.graph, id)) {
            let mut posts = self.posts.clone();
            posts.retain(|&id| !self.done[id.index()] && self.is_clear_of(id, is_job) && self.is_clear_of(id, is_post));
            assert!(!posts.is_empty(), "an exchange waits for a pass that has not run");
            self.sweep_alone(&posts);
            self.phases.push(PhaseNodes::Exchange(posts));
        }
        self.sweep_alone(roots);
    }

    /// Adds sweeps that need no other rank. Each takes the level at the head of the chain with the
    /// most changes of level, and everything of that level that is ready.
    fn sweep_alone(&mut self, roots: &[Id]) {
        let graph = self.graph;
        let mut waiting = self.pending(roots);
        waiting.retain(|&id| graph[id].level < Level::Element);
        let mut changes = vec![0; graph.ids().len()];
        for &id in waiting.iter().rev() {
            for &operand in graph[id].op.operands() {
                let through = changes[id.index()] + usize::from(graph[operand].level != graph[id].level);
                changes[operand.index()] = through.max(changes[operand.index()]);
            }
        }
        let is_ready = |done: &[bool], id: Id| graph[id].op.operands().iter().all(|operand| done[operand.index()]);
        // On a tie the run level goes first: it needs no barrier of its own.
        let urgency = |id: &&Id| (changes[id.index()], graph[**id].level == Level::Run, graph[**id].level.depth());
        while let Some(&head) = waiting.iter().filter(|&&id| is_ready(&self.done, id)).max_by_key(urgency) {
            let (level, mut nodes) = (graph[head].level, Vec::new());
            waiting.retain(|&id| {
                let joins = graph[id].level == level && is_ready(&self.done, id);
                if joins {
                    self.done[id.index()] = true;
                    nodes.push(id);
                }
                !joins
            });
            self.phases.push(PhaseNodes::Sweep(level, nodes));
        }
        assert!(waiting.is_empty(), "a sweep waits for a pass that has not run");
    }
}
