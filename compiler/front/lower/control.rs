//! The verdict on a step, and what follows from it for the scaler, the clock and the statistics.

use super::Lowering;
use crate::compiler::front::bind::settings::Fixed;
use crate::compiler::front::config::tables::Clock;
use crate::compiler::front::rule::ast::STEPS;
use crate::compiler::ir::{
    Cover, DivergenceCheck, Flag, Fusion, Id, Input, Level, Op, Outcome, Place, Prim, Reduction, TensorField, Var,
};

/// A clipped gradient above this is an overflow, because its square is near the end of f32.
const MAX_CLIPPED: f64 = 1e19;

/// More than any tensor's index.
const RANK: f64 = (1_u64 << 32) as f64;

/// Run-level values about this call.
pub struct Verdict {
    /// There are gradients, and none has overflowed.
    pub clean: Id,
    /// It is clean, and no rule skips it.
    pub complete: Id,
    /// It updates something. Only under release can that be so in a call that is not complete.
    pub applied: Id,
    overflow: Id,
    idle: Id,
    offender: Id,
}

impl Lowering<'_> {
    /// Judges the gradients, given for each variant before and after clipping, and records their norms.
    /// `checked` and `unscaled` differ in baselines only, which check in one pass and measure in the next.
    pub(super) fn verdict(
        &mut self,
        checked: &[Id],
        unscaled: &[Id],
        clipped: &[Id],
        vetoes: &[Id],
        factor: Id,
    ) -> Verdict {
        let found_outside = self.recipe.host().scales.then(|| self.fixed(Fixed::OutsideInf));
        let (is_per_tensor, g) = (self.is_per_tensor(), &mut self.graph);
        let one = g.number(1.0);
        let given: Vec<Id> = (0..checked.len()).map(|variant| g.input(variant, Input::Active)).collect();
        let [squares, peaks, clipped_peaks] =
            [(Reduction::SumSquares, unscaled), (Reduction::Bound, checked), (Reduction::Bound, clipped)].map(
                |(kind, grads)| {
                    let reduce = |(variant, &grad): (usize, &Id)| {
                        g.reduce(variant, kind, grad, [Level::Element, Level::Tensor], Cover::Active)
                    };
                    grads.iter().enumerate().map(reduce).collect::<Vec<_>>()
                },
            );
        let total = g.total(Reduction::Sum, &squares, &given);
        let norm = g.apply(Prim::Sqrt, &[total]);
        g.write(Place::Variable(Var::Norm as usize), Level::Run, None, norm);

        let present = g.total(Reduction::Sum, &vec![one; checked.len()], &given);
        let idle = g.not(present);
        // NaN fails both tests.
        let [finite, small] = [(&peaks, f32::MAX.into()), (&clipped_peaks, MAX_CLIPPED)].map(|(peaks, limit)| {
            let peak = g.total(Reduction::AbsMax, peaks, &given);
            g.with(Prim::AtMost, peak, limit)
        });
        let mut clean = g.only(finite, small);
        if let Some(found) = found_outside {
            let none = g.not(found);
            clean = g.only(none, clean);
        }
        let clean = g.only(present, clean);
        let ended = g.or(idle, clean);
        let overflow = g.not(ended);

        // A schedule that gives no finite factor would destroy the weights, so it skips the step.
        let size = g.apply(Prim::Abs, &[factor]);
        let mut allowed = g.with(Prim::Less, size, f64::INFINITY);
        for &veto in vetoes {
            let passes = g.not(veto);
            allowed = g.only(passes, allowed);
        }
        let complete = g.only(clean, allowed);

        // Through a global clip, one non-finite gradient spoils all the others. So a tensor whose own gradient
        // overflowed is named before one that only overflowed once clipped.
        let mut ranks = Vec::new();
        for (variant, &squares) in squares.iter().enumerate() {
            let norm = g.apply(Prim::Sqrt, &[squares]);
            g.write(Place::TensorField(TensorField::Norm), Level::Tensor, Some(variant), norm);
            let index = g.input(variant, Input::Index);
            let mut rank = g.number(0.0);
            for (peaks, limit, top) in [(&clipped_peaks, MAX_CLIPPED, RANK), (&peaks, f32::MAX.into(), 2.0 * RANK)] {
                let (fine, top) = (g.with(Prim::AtMost, peaks[variant], limit), g.number(top));
                let ranked = g.sub(top, index);
                rank = g.select(fine, rank, ranked);
            }
            ranks.push(rank);
        }
        let rank = g.total(Reduction::AbsMax, &ranks, &given);
        let (second, tops) =
            (g.with(Prim::AtMost, rank, RANK), [RANK + 1.0, 2.0 * RANK + 1.0].map(|top| g.number(top)));
        let top = g.select(second, tops[0], tops[1]);
        let offender = g.sub(top, rank);
        let offender = g.only(rank, offender);

        let mut applied = complete;
        if is_per_tensor {
            for ((active, &has_gradient), &rank) in self.active.iter_mut().zip(&given).zip(&ranks) {
                let is_fine = g.not(rank);
                let passes = g.only(is_fine, allowed);
                *active = g.only(has_gradient, passes);
            }
            let updated = g.total(Reduction::Sum, &vec![one; ranks.len()], &self.active);
            applied = g.truth(updated);
        } else if self.recipe.step.mode.eager {
            let is_preview = g.insert(Op::Input(Input::Preview), Level::Run, None);
            applied = g.or(is_preview, complete);
        }

        let named =
            [(clean, "clean"), (applied, "applied"), (overflow, "overflow"), (idle, "idle"), (norm, "grad_norm")];
        named.into_iter().for_each(|(id, name)| _ = g.name(id, name));
        Verdict { clean, complete, applied, overflow, idle, offender }
    }

    /// Moves the run's variables on by one call.
    pub(super) fn advance(&mut self, verdict: &Verdict, lr: Id) {
        let &Verdict { complete, applied, overflow, idle, offender, .. } = verdict;
        let [zero, one] = [0.0, 1.0].map(|n| self.graph.number(n));
        let incomplete = self.graph.not(complete);
        let skipped = self.graph.select(idle, zero, incomplete);
        let mut outcome = self.graph.number(Outcome::Vetoed.code());
        for (case, name) in [(overflow, Outcome::Overflow), (idle, Outcome::Idle), (complete, Outcome::Applied)] {
            let code = self.graph.number(name.code());
            outcome = self.graph.select(case, code, outcome);
        }
        self.set(Var::Outcome, one, outcome);
        self.set(Var::WasSkipped, one, skipped);
        let used = self.used_scale().unwrap_or(one);
        self.set(Var::UsedScale, one, used);
        self.set(Var::Offender, skipped, offender);
        self.set(Var::Lr, applied, lr);

        let (step, due) = (self.var(Var::Step), self.reset_due());
        self.set(Var::Settled, applied, step);
        let reset = self.graph.only(applied, due);
        self.set(Var::Reset, one, reset);
        let ticks = if self.recipe.step.clock == Clock::Applied { applied } else { one };
        for (var, when) in [(Var::Step, ticks), (Var::Applied, applied), (Var::Skipped, skipped), (Var::Calls, one)] {
            let next = self.next(var);
            self.set(var, when, next);
        }

        let outside = self.recipe.host().scales;
        let scale = if self.recipe.scaler.is_some() && !outside { self.scaler(verdict) } else { used };
        // One outside scaler may serve several optimizers, of which some have nothing to do.
        let counts = if outside { self.graph.not(idle) } else { one };
        let (streak, limit) = (self.next(Var::Streak), self.fixed(Fixed::MaxSkips));
        let full = self.graph.apply(Prim::AtMost, &[limit, streak]);
        let stalled = self.graph.only(incomplete, full);
        let stalled = self.graph.only(counts, stalled);
        let restarts = self.graph.or(complete, full);
        let streak = self.graph.select(restarts, zero, streak);
        self.set(Var::Streak, counts, streak);
        let stall = [(Var::StallOutcome, outcome), (Var::StallScale, scale), (Var::StallOffender, offender)];
        for (var, value) in stall.into_iter().chain([(Var::Stalls, self.next(Var::Stalls))]) {
            self.set(var, stalled, value);
        }
    }

    /// Adds the flags, which are the last variables, and has the step set them.
    pub(super) fn flags(&mut self, verdict: &Verdict, factor: Id) {
        self.variables.append(&mut self.restarts);
        self.variables.extend(Flag::NAMES.map(str::to_owned));
        let [diverged, ended] = Flag::ALL.map(|flag| Place::Variable(flag.index(self.variables.len())));
        // The pipelines that the baselines stand for make no such check.
        if self.fusion == Fusion::Fused {
            let earlier = self.graph.insert(Op::Read(diverged), Level::Run, None);
            for (variant, &sound) in self.variants.iter_mut().zip(&self.sound) {
                variant.updates[0].watch = Some(DivergenceCheck { earlier, sound });
            }
            if self.graph.constant(self.run_is_sound).is_none() {
                let (first, g) = (self.first_updated(), &mut self.graph);
                let is_unsound = g.not(self.run_is_sound);
                let named = g.only(is_unsound, first);
                let named = g.select(earlier, earlier, named);
                g.write(diverged, Level::Run, None, named);
            }
        }
        if let Some(steps) = self.recipe.schedule.as_ref().and_then(|schedule| schedule.rule.hyper(STEPS)) {
            let (step, g) = (self.var(Var::Step), &mut self.graph);
            let steps = g.setting(self.settings.schedule + steps);
            let (is_over, is_zero) = (g.apply(Prim::AtMost, &[steps, step]), g.not(factor));
            let has_ended = g.only(is_over, is_zero);
            let has_ended = g.only(verdict.applied, has_ended);
            g.write(ended, Level::Run, None, has_ended);
        }
    }

    /// One more than the index of the first tensor that this call updates, or 0.
    fn first_updated(&mut self) -> Id {
        let g = &mut self.graph;
        let [top, above] = [RANK, RANK + 1.0].map(|top| g.number(top));
        let rank = |variant| {
            let index = g.input(variant, Input::Index);
            g.sub(top, index)
        };
        let ranks: Vec<Id> = (0..self.active.len()).map(rank).collect();
        let rank = g.total(Reduction::AbsMax, &ranks, &self.active);
        let first = g.sub(above, rank);
        g.only(rank, first)
    }

    /// Updates the scaler, and gives the new scale.
    fn scaler(&mut self, &Verdict { complete, overflow, .. }: &Verdict) -> Id {
        let mut scale = self.var(Var::Scale);
        let judged = self.graph.or(complete, overflow);
        let sides = [
            (complete, Var::Growth, Fixed::GrowthInterval, Fixed::Growth),
            (overflow, Var::Overflows, Fixed::Hysteresis, Fixed::Backoff),
        ];
        for (happened, streak, limit, factor) in sides {
            let (mut count, limit, factor) = (self.next(streak), self.fixed(limit), self.fixed(factor));
            let g = &mut self.graph;
            let reached = g.apply(Prim::AtMost, &[limit, count]);
            let (moves, moved) = (g.only(happened, reached), g.mul(scale, factor));
            scale = g.select(moves, moved, scale);
            if streak == Var::Growth {
                let short = g.not(reached);
                count = g.only(short, count);
            }
            let count = g.only(happened, count);
            self.set(streak, judged, count);
        }
        let (floor, cap) = (self.fixed(Fixed::Floor), self.fixed(Fixed::Cap));
        let scale = self.graph.clamp(scale, floor, cap);
        self.graph.write(Place::Variable(Var::Scale as usize), Level::Run, None, scale);
        scale
    }

    /// One more than a variable.
    fn next(&mut self, var: Var) -> Id {
        let old = self.var(var);
        self.graph.with(Prim::Add, old, 1.0)
    }

    /// Sets a variable in the calls where a condition holds.
    fn set(&mut self, var: Var, when: Id, value: Id) {
        let old = self.var(var);
        let value = self.graph.select(when, value, old);
        self.graph.write(Place::Variable(var as usize), Level::Run, None, value);
    }
}
