//! Resets: when one is due, which state it clears, and the search that a magnitude reset needs.

use super::Lowering;
use crate::compiler::front::bind::settings::Fixed;
use crate::compiler::front::config::Config;
use crate::compiler::front::config::tables::Mode;
use crate::compiler::ir::{
    Array, Cover, Graph, Id, Input, Level, Op, Place, Prim, Program, Reduction, Role, TensorField, Var, Variant,
};

impl Lowering<'_> {
    /// Whether a reset lies after the last applied step, and not after this one.
    pub(super) fn reset_due(&mut self) -> Id {
        let mut due = self.graph.number(0.0);
        let Some(reset) = &self.recipe.reset else { return due };
        let (settled, step, every) = (self.var(Var::Settled), self.var(Var::Step), self.fixed(Fixed::ResetEvery));
        let g = &mut self.graph;
        if reset.every.is_some() {
            let cycles = [settled, step].map(|clock| {
                let cycles = g.div(clock, every);
                g.apply(Prim::Floor, &[cycles])
            });
            due = g.apply(Prim::Less, &cycles);
        }
        for index in 0..reset.at.len() {
            let at = g.setting(self.settings.reset_at + index);
            let (pending, reached) = (g.apply(Prim::Less, &[settled, at]), g.apply(Prim::AtMost, &[at, step]));
            let now = g.only(pending, reached);
            due = g.or(now, due);
        }
        g.name(due, "reset_due")
    }

    /// Whether a reset is due for a variant's tensors.
    pub(super) fn resets(&mut self, variant: usize) -> Id {
        if self.classes[variant].resets { self.reset_due() } else { self.graph.number(0.0) }
    }

    /// A tensor's update count, after any reset.
    pub(super) fn count(&mut self, variant: usize) -> Id {
        let count = self.field(variant, TensorField::Count);
        if !self.recipe.reset.as_ref().is_some_and(|reset| reset.restart_count) {
            return count;
        }
        let (due, zero) = (self.resets(variant), self.graph.number(0.0));
        self.graph.select(due, zero, count)
    }

    /// Where a reset clears an optimizer's state of this level. Pruning has one mask for all of an
    /// element's state, because a first moment kept over a cleared second one makes a huge update.
    pub(super) fn cleared(&mut self, variant: usize, level: Level) -> Id {
        let (due, ratio) = (self.resets(variant), self.fixed(Fixed::ResetRatio));
        let pruned = match self.recipe.reset.as_ref().map(|reset| reset.mode) {
            None | Some(Mode::Zero) => return due,
            Some(_) if level < Level::Element => self.graph.number(0.0),
            Some(Mode::Random) => {
                // Nothing is stored in the gradient, so its key is free.
                let key = self.key(variant, Array::GRAD);
                let noise = self.graph.insert(Op::Noise(key), Level::Element, Some(variant));
                self.graph.apply(Prim::Less, &[noise, ratio])
            }
            Some(Mode::Magnitude) => {
                let first = first_state(&self.variants[variant]).expect("this state is per element");
                let (first, bits) = (self.read(variant, first), self.field(variant, TensorField::Threshold));
                let sides = [self.graph.apply(Prim::Abs, &[first]), self.graph.apply(Prim::FromBits, &[bits])];
                self.graph.apply(Prim::AtMost, &sides)
            }
        };
        self.graph.only(due, pruned)
    }
}

/// The optimizer's first element-level state.
fn first_state(variant: &Variant) -> Option<usize> {
    variant.arrays.iter().position(|array| array.level == Level::Element && array.role == Role::OptimizerState)
}

/// How often [`threshold_search`] must run: once for each octal digit of an f32.
pub const SEARCH_ROUNDS: usize = 11;

/// For a magnitude reset, a program that finds one more digit of each tensor's threshold.
///
/// The threshold is the magnitude at the `ratio` quantile, rounded down to one that occurs: the
/// largest f32 with at most `ratio * (elements - 1)` magnitudes below it. Non-negative floats are
/// ordered as their bits are, so counting the magnitudes below seven candidates settles three bits.
pub fn threshold_search(recipe: &Config, step: &Program) -> Option<Program> {
    recipe.reset.as_ref().filter(|reset| reset.mode == Mode::Magnitude)?;
    let mut g = Graph::new(&step.variants);
    for (variant, array) in step.variants.iter().enumerate().filter_map(|(n, v)| Some((n, first_state(v)?))) {
        let fields = [TensorField::Digit, TensorField::Threshold].map(Place::TensorField);
        let [digit, found] = fields.map(|place| g.insert(Op::Read(place), Level::Tensor, Some(variant)));
        let top = g.number(8_f64.powi(SEARCH_ROUNDS as i32 - 1));
        let (found, digit) = (g.only(digit, found), g.select(digit, digit, top));

        let state = g.insert(Op::Read(Place::Array(array)), Level::Element, Some(variant));
        let magnitude = g.apply(Prim::Abs, &[state]);
        let (elements, ratio) = (g.input(variant, Input::Items(Level::Element)), g.setting(Fixed::ResetRatio as usize));
        let last = g.with(Prim::Add, elements, -1.0);
        let rank = g.mul(last, ratio);
        let mut best = found;
        for multiple in 1..8 {
            let offset = g.with(Prim::Mul, digit, multiple.into());
            let bits = g.add(found, offset);
            let bits = g.with(Prim::Min, bits, f32::INFINITY.to_bits().into());
            let candidate = g.apply(Prim::FromBits, &[bits]);
            let is_below = g.apply(Prim::Less, &[magnitude, candidate]);
            let below = g.reduce(variant, Reduction::Sum, is_below, [Level::Element, Level::Tensor], Cover::Active);
            let fits = g.apply(Prim::AtMost, &[below, rank]);
            best = g.select(fits, bits, best);
        }
        let next = g.with(Prim::Div, digit, 8.0);
        let next = g.apply(Prim::Floor, &[next]);
        fields
            .into_iter()
            .zip([next, best])
            .for_each(|(place, value)| g.write(place, Level::Tensor, Some(variant), value));
    }
    let variants = step.variants.iter().map(|variant| Variant { updates: vec![], ..variant.clone() }).collect();
    Some(Program { graph: g, variants, variables: step.variables.clone(), fused: true, verdicts: None })
}
