//! A rule's state: where it lives, what a step starts from, and when it is stored.

use super::rule::shared;
use super::{CLIP_STARTED, Lowering};
use crate::Result;
use crate::compiler::front::rule::ast::{Kind, Rule, State, Statement};
use crate::compiler::front::rule::expr::{RuleVariant, Scope, Typed, Value};
use crate::compiler::front::text::span::Span;
use crate::compiler::ir::{
    Array, Cover, Format, Id, Level, Op, Place, Prim, Program, Reduction, Role, Store, Turn, Update, Var,
};

/// One state of a rule.
pub struct Declared {
    pub name: Span,
    /// Its latest value.
    pub value: Value,
    held: Vec<Held>,
    /// What its array or variable is called.
    stored_as: String,
    /// For run-level state, the variable that restarts it.
    restart: Option<Place>,
}

impl Declared {
    /// Its start value in each variant, unless it is the run's.
    pub fn tensor_starts(&self) -> impl Iterator<Item = Id> + '_ {
        self.held.iter().filter(|_| self.restart.is_none()).map(|held| held.start)
    }
}

/// That state in one variant that holds it.
struct Held {
    /// Its variant's position in the scope.
    position: usize,
    variant: usize,
    place: Place,
    /// What memory holds.
    old: Id,
    /// What the rule starts from: the start value where the state is new or reset, else `old`.
    first: Id,
    /// Where that is the start value.
    again: Id,
    /// For which tensors it may be.
    restarts: Id,
    start: Id,
}

/// The variables that restart an optimizer's run-level states.
pub fn restarts(rule: &Rule) -> impl Iterator<Item = String> {
    rule.run_states().map(|state| format!("{}{}.{state}", Program::RESTART, rule.name.text()))
}

impl Lowering<'_> {
    pub(super) fn declare(&mut self, rule: &Rule, state: &State, scope: &Scope) -> Result<Declared> {
        let (name, zero) = (state.name.text(), self.graph.number(0.0));
        if ["param", "grad", "step", "remainder"].contains(&name) {
            return Err(state.name.error(format!("state cannot be called `{name}`"), "that name has another use"));
        }
        let start =
            state.start.as_ref().map_or(Ok(scope.broadcast(zero)), |start| scope.lower(&mut self.graph, start))?;
        let levels = scope.variants.iter().map(|variant| level(rule, state, variant)).collect::<Result<Vec<_>>>()?;
        let stored_as = match (rule.kind, levels[0]) {
            (Kind::Optimizer, Level::Run) => format!("{}.{name}", rule.name.text()),
            (Kind::Optimizer, _) => name.to_owned(),
            (kind, _) => format!("{kind}.{name}"),
        };
        let variable = (levels[0] == Level::Run).then(|| self.variable(stored_as.clone(), &state.name)).transpose()?;

        let restart = variable.map(|_| self.new_restart(&stored_as));

        let mut declared = Declared { name: state.name.clone(), value: vec![], held: vec![], stored_as, restart };
        for (position, ((&RuleVariant { index: variant, .. }, &level), start)) in
            scope.variants.iter().zip(&levels).zip(start).enumerate()
        {
            if !start.matrix.is_block() {
                return Err(state.name.error(
                    format!("`{name}` is rows by columns, and its start is {}", start.matrix),
                    start.matrix.hint(),
                ));
            }
            if start.level.join(level) != level {
                let message = format!(
                    "`{name}` has one value per {}, and its start has one per {}",
                    level.noun(),
                    start.level.noun()
                );
                return Err(state.name.error(message, "start it from a number, or give it a finer level"));
            }
            if self.absent.contains(&(variant, declared.stored_as.clone())) {
                declared.value.push(Typed::new(zero, level));
                continue;
            }
            let place = variable
                .map_or_else(|| self.new_array(rule, state, variant, level, &declared.stored_as), Place::Variable);
            let old = self.graph.insert(Op::Read(place), level, Some(variant));
            let fresh = match restart {
                Some(restart) => {
                    let applied = self.var(Var::Applied);
                    let is_first = if start.id == zero { zero } else { self.graph.not(applied) };
                    let asked = self.graph.insert(Op::Read(restart), Level::Run, None);
                    self.graph.or(is_first, asked)
                }
                None if start.id == zero => zero,
                None if rule.kind == Kind::Clip => self.clip_is_fresh(variant).1,
                None => self.fresh(variant),
            };
            let (due, cleared) = match (rule.kind, level) {
                (Kind::Optimizer, Level::Run) => {
                    match scope.variants.iter().find(|variant| self.classes[variant.index].resets) {
                        Some(matched) => (zero, self.cleared(matched.index, level)),
                        None => (zero, zero),
                    }
                }
                (Kind::Optimizer, _) => (self.resets(variant), self.cleared(variant, level)),
                _ => (zero, zero),
            };
            let (again, restarts) = (self.graph.or(fresh, cleared), self.graph.or(fresh, due));
            let first = self.graph.select(again, start.id, old);
            self.graph.name(old, name);
            declared.value.push(Typed::new(first, level));
            declared.held.push(Held { position, variant, place, old, first, again, restarts, start: start.id });
        }
        Ok(declared)
    }

    /// Restarts come after every rule's state and reports, which therefore have to be counted first.
    fn new_restart(&mut self, state: &str) -> Place {
        let count = |rule: &Rule| {
            rule.run_states().count() + rule.body.iter().filter(|line| matches!(line, Statement::Report(..))).count()
        };
        let optimizers = self.by_rule().into_iter().map(|variants| &self.classes[variants[0]].bound);
        let bounds = optimizers.chain(&self.recipe.clip).chain(&self.recipe.schedule);
        let before = Var::NAMES.len() + bounds.map(|bound| count(&bound.rule)).sum::<usize>();
        self.restarts.push(format!("{}{state}", Program::RESTART));
        Place::Variable(before + self.restarts.len() - 1)
    }

    /// The [`CLIP_STARTED`] array, and whether the clip rule's state has yet to start. The update count
    /// cannot tell alone, because a reset restarts it and leaves this state as it is.
    fn clip_is_fresh(&mut self, variant: usize) -> (usize, Id) {
        let arrays = &mut self.variants[variant].arrays;
        let array = arrays.iter().position(|array| array.role == Role::ClipStarted).unwrap_or_else(|| {
            arrays.push(Array {
                name: CLIP_STARTED.to_owned(),
                level: Level::Tensor,
                format: Format::F32,
                role: Role::ClipStarted,
            });
            arrays.len() - 1
        });
        let (started, uncounted) = (self.read(variant, array), self.fresh(variant));
        let is_due = self.graph.with(Prim::Less, started, 0.0);
        (array, self.graph.select(started, is_due, uncounted))
    }

    /// Notes, where that is kept, that the clip rule's state has started.
    pub(super) fn record_clip_start(&mut self, applied: Id) {
        for variant in 0..self.variants.len() {
            if self.variants[variant].arrays.iter().any(|array| array.role == Role::ClipStarted) {
                let (array, fresh) = self.clip_is_fresh(variant);
                let (old, g) = (self.read(variant, array), &mut self.graph);
                let (active, one) = (self.active[variant], g.number(1.0));
                let when_idle = g.select(fresh, old, one);
                let new = g.select(active, one, when_idle);
                let new = g.select(applied, new, old);
                g.write(Place::Array(array), Level::Tensor, Some(variant), new);
            }
        }
    }

    fn new_array(&mut self, rule: &Rule, state: &State, variant: usize, level: Level, name: &str) -> Place {
        let format = match self.classes[variant].storage {
            // Column state is exact even where each column is one element.
            _ if state.level.as_ref().is_some_and(|word| matches!(word.text(), "row" | "column")) => Format::F32,
            _ if state.exact || level < Level::Element || rule.kind != Kind::Optimizer => Format::F32,
            storage => storage.format(state.nonnegative),
        };
        let arrays = &mut self.variants[variant].arrays;
        let role = if rule.kind == Kind::Optimizer { Role::OptimizerState } else { Role::ClipState };
        arrays.push(Array { name: name.to_owned(), level, format, role });
        Place::Array(arrays.len() - 1)
    }

    /// Stores a state in applied steps. A tensor without a gradient only has its state restarted.
    pub(super) fn commit_state(&mut self, state: &Declared, applied: Id) -> Result<()> {
        let [zero, one] = [0.0, 1.0].map(|n| self.graph.number(n));
        for held in &state.held {
            let &Held { variant, place, old, first, .. } = held;
            let Typed { id: new, level, .. } = state.value[held.position];
            let mut active = self.active[variant];
            if let Some(restart) = state.restart {
                shared(&state.value, &state.name)?;
                let mut present = vec![zero; self.classes.len()];
                state.held.iter().for_each(|held| present[held.variant] = one);
                active = self.graph.total(Reduction::Sum, &present, &self.active);
                // It starts with the first update of one of its rule's tensors.
                let asked = self.graph.insert(Op::Read(restart), Level::Run, None);
                let pending = self.graph.select(active, zero, held.again);
                let pending = self.graph.select(applied, pending, asked);
                self.graph.write(restart, Level::Run, None, pending);
            } else if held.start == zero && (new == zero || new == first) {
                self.absent.insert((variant, state.stored_as.clone()));
            }
            if let (Level::Element, Place::Array(array)) = (level, place) {
                let may_be_infinite = self.graph.constant(held.start).is_some_and(f64::is_infinite);
                let store = Store { may_be_infinite, ..self.store(variant, array, new) };
                self.variants[variant].updates[0].stores.push(store);
                if first != old {
                    self.restart_when_idle(held, array, applied);
                }
            } else {
                let value = self.graph.select(active, new, first);
                let value = self.graph.select(applied, value, old);
                self.graph.write(place, level, Some(variant), value);
                if new != old {
                    let is_sound = self.is_sound(variant, new, held.start, level);
                    // Under release, a tensor is updated before the run's new state is known.
                    let is_late = level == Level::Run && self.is_per_tensor();
                    let (sound, is_sound) = match is_late {
                        // It is not stored unless one of its own rule's tensors is updated.
                        true => (&mut self.run_is_sound, self.graph.select(active, is_sound, one)),
                        false => (&mut self.sound[variant], is_sound),
                    };
                    *sound = self.graph.only(*sound, is_sound);
                }
            }
        }
        Ok(())
    }

    /// Whether a value above element level is finite once it is stored, or is the infinity that it started from, as
    /// a running minimum's is.
    fn is_sound(&mut self, variant: usize, new: Id, start: Id, level: Level) -> Id {
        let g = &mut self.graph;
        let [size, start_size] = [new, start].map(|value| g.apply(Prim::Abs, &[value]));
        let is_finite = g.with(Prim::AtMost, size, if level == Level::Run { f64::MAX } else { f32::MAX.into() });
        let starts_infinite = g.with(Prim::Equal, start_size, f64::INFINITY);
        let is_start = g.apply(Prim::Equal, &[new, start]);
        let is_meant = g.only(starts_infinite, is_start);
        let is_sound = g.or(is_meant, is_finite);
        if g[is_sound].level != Level::Column {
            return is_sound;
        }
        // A pass can ask this of a piece's row, but not of its columns.
        let is_unsound = g.not(is_sound);
        let any = g.reduce(variant, Reduction::AbsMax, is_unsound, [level, Level::Tensor], Cover::Active);
        g.not(any)
    }

    fn restart_when_idle(&mut self, held: &Held, array: usize, applied: Id) {
        let store = self.store(held.variant, array, held.first);
        let g = &mut self.graph;
        let active = self.active[held.variant];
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
            None => updates.push(Update { turn: Turn::Seldom, guard, stores: vec![store], watch: None }),
        }
    }
}

fn level(rule: &Rule, state: &State, variant: &RuleVariant) -> Result<Level> {
    let level = match state.level.as_ref().map(|word| (word, word.text())) {
        None | Some((_, "element")) => Level::Element,
        Some((_, "run")) => Level::Run,
        Some((word, text)) => {
            let known = ["element", "row", "column", "block", "tensor", "run"];
            variant.level(text).ok_or_else(|| word.unknown("level", text, &known))?
        }
    };
    if rule.kind == Kind::Schedule && level > Level::Run {
        return Err(state.name.error("a schedule sees no tensors", "declare its state `per run`"));
    }
    Ok(level)
}
