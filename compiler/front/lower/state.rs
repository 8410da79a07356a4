//! A rule's state: where it lives, what a step starts from, and when it is stored.

use super::super::ast::{Kind, Rule, State};
use super::super::expr::{Lane, Scope, Typed, Value};
use super::super::source::Span;
use super::super::tables::Storage;
use super::Lowering;
use super::rule::shared;
use crate::Result;
use crate::compiler::ir::{Array, DType, Format, Id, Input, Level, Op, Place, Prim, Reduction, Turn, Update, Var};

/// One state of a rule.
pub struct Declared {
    pub name: Span,
    /// Its latest value.
    pub value: Value,
    held: Vec<Held>,
    /// What its array or variable is called.
    stored_as: String,
}

/// That state in one variant that holds it.
struct Held {
    lane: usize,
    variant: usize,
    place: Place,
    /// What memory holds.
    old: Id,
    /// What the rule starts from: the start value where the state is new or reset, else `old`.
    first: Id,
    /// For which tensors those two may differ.
    restarts: Id,
    starts_at_zero: bool,
}

impl Lowering<'_> {
    pub(super) fn declare(&mut self, rule: &Rule, state: &State, scope: &Scope) -> Result<Declared> {
        let (name, zero) = (state.name.text(), self.graph.number(0.0));
        if ["param", "grad", "step", "remainder"].contains(&name) {
            return Err(state.name.error(format!("state cannot be called `{name}`"), "that name has another use"));
        }
        let start =
            state.start.as_ref().map_or(Ok(scope.broadcast(zero)), |start| scope.lower(&mut self.graph, start))?;
        let levels = scope.lanes.iter().map(|lane| level(rule, state, lane)).collect::<Result<Vec<_>>>()?;
        let stored_as = match (rule.kind, levels[0]) {
            (Kind::Optimizer, Level::Run) => format!("{}.{name}", rule.name.text()),
            (Kind::Optimizer, _) => name.to_owned(),
            (kind, _) => format!("{kind}.{name}"),
        };
        let variable = (levels[0] == Level::Run).then(|| self.variable(stored_as.clone(), &state.name)).transpose()?;

        let mut declared = Declared { name: state.name.clone(), value: vec![], held: vec![], stored_as };
        for (lane, ((&Lane { variant, .. }, &level), start)) in scope.lanes.iter().zip(&levels).zip(start).enumerate() {
            if start.level > level {
                let message = format!(
                    "`{name}` has one value per {}, and its start has one per {}",
                    level.noun(),
                    start.level.noun()
                );
                return Err(state.name.error(message, "start it from a number, or give it a finer level"));
            }
            if self.absent.contains(&(variant, declared.stored_as.clone())) {
                declared.value.push(Typed { id: zero, level });
                continue;
            }
            let place = variable
                .map_or_else(|| self.new_array(rule, state, variant, level, &declared.stored_as), Place::Variable);
            let old = self.graph.insert(Op::Read(place), level, Some(variant));
            let fresh = match level {
                _ if start.id == zero => zero,
                Level::Run => {
                    let applied = self.var(Var::Applied);
                    self.graph.not(applied)
                }
                _ => self.fresh(variant),
            };
            let (due, cleared) = match (rule.kind, level) {
                (Kind::Optimizer, Level::Run) => {
                    match scope.lanes.iter().find(|lane| self.classes[lane.variant].resets) {
                        Some(matched) => (zero, self.cleared(matched.variant, level)),
                        None => (zero, zero),
                    }
                }
                (Kind::Optimizer, _) => (self.resets(variant), self.cleared(variant, level)),
                _ => (zero, zero),
            };
            let (again, restarts) = (self.graph.or(fresh, cleared), self.graph.or(fresh, due));
            let first = self.graph.select(again, start.id, old);
            self.graph.name(old, name);
            declared.value.push(Typed { id: first, level });
            declared.held.push(Held { lane, variant, place, old, first, restarts, starts_at_zero: start.id == zero });
        }
        Ok(declared)
    }

    fn new_array(&mut self, rule: &Rule, state: &State, variant: usize, level: Level, name: &str) -> Place {
        let format = match self.classes[variant].storage {
            _ if state.exact || level < Level::Element || rule.kind != Kind::Optimizer => Format::F32,
            Storage::F32 => Format::F32,
            Storage::BF16 => Format::Stochastic(DType::BF16),
            Storage::Int8 if state.nonnegative => Format::Root8,
            Storage::Int8 => Format::Int8,
        };
        let arrays = &mut self.variants[variant].arrays;
        arrays.push(Array { name: name.to_owned(), level, format });
        Place::Array(arrays.len() - 1)
    }

    /// Stores a state in applied steps. A tensor without a gradient only has its state restarted.
    pub(super) fn commit_state(&mut self, state: &Declared, applied: Id) -> Result<()> {
        let [zero, one] = [0.0, 1.0].map(|n| self.graph.number(n));
        for held in &state.held {
            let &Held { variant, place, old, first, .. } = held;
            let Typed { id: new, level } = state.value[held.lane];
            let mut active = self.graph.input(variant, Input::Active);
            if level == Level::Run {
                shared(&state.value, &state.name)?;
                let mut present = vec![zero; self.classes.len()];
                state.held.iter().for_each(|held| present[held.variant] = one);
                active = self.graph.total(Reduction::Sum, &present);
            } else if held.starts_at_zero && (new == zero || new == first) {
                self.absent.insert((variant, state.stored_as.clone()));
            }
            if let (Level::Element, Place::Array(array)) = (level, place) {
                let store = self.store(variant, array, new);
                self.variants[variant].updates[0].stores.push(store);
                if first != old {
                    self.restart_when_idle(held, array, applied);
                }
            } else {
                let value = self.graph.select(active, new, first);
                let value = self.graph.select(applied, value, old);
                self.graph.write(place, level, Some(variant), value);
            }
        }
        Ok(())
    }

    fn restart_when_idle(&mut self, held: &Held, array: usize, applied: Id) {
        let store = self.store(held.variant, array, held.first);
        let g = &mut self.graph;
        let active = g.input(held.variant, Input::Active);
        let (idle, due) = (g.not(active), g.only(applied, held.restarts));
        let guard = g.only(idle, due);
        // All of them go in one update, because a magnitude mask reads the first state.
        let updates = &mut self.variants[held.variant].updates;
        match updates.iter_mut().find(|update| update.turn == Turn::Seldom) {
            Some(update) => {
                if update.guard != guard {
                    update.guard = g.apply(Prim::Max, &[update.guard, guard]);
                }
                update.stores.push(store);
            }
            None => updates.push(Update { turn: Turn::Seldom, guard, stores: vec![store] }),
        }
    }
}

fn level(rule: &Rule, state: &State, lane: &Lane) -> Result<Level> {
    let levels = [
        ("element", Level::Element),
        ("row", Level::Row),
        ("block", lane.block),
        ("tensor", Level::Tensor),
        ("run", Level::Run),
    ];
    let level = match &state.level {
        None => Level::Element,
        Some(word) => {
            let found = levels.iter().find(|level| level.0 == word.text());
            found.ok_or_else(|| word.unknown("level", word.text(), &levels.map(|level| level.0)))?.1
        }
    };
    if rule.kind == Kind::Schedule && level > Level::Run {
        return Err(state.name.error("a schedule sees no tensors", "declare its state `per run`"));
    }
    Ok(level)
}
