//! Tells a model that can go on training from one that is dead. Each finding is a clause for a message.

use super::learner::Peak;
use super::metrics::Line;
use crate::Recipe;

/// In nats for each token. A blind guess among a million tokens has 14.
const HUGE_LOSS: f64 = 100.0;
/// Half of the range of fp16, in which a weight can grow no further.
const HUGE_WEIGHT: f64 = 32_768.0;
/// A model that starts near those bounds may reach this many times its start.
const GROWTH: f64 = 10.0;
/// Fewer overflows in a row are put down to their batches.
const STREAK: u64 = 3;

pub struct Health {
    most_weight: f64,
    /// Known from the first finite loss on.
    most_loss: Option<f64>,
    /// The lowest loss scale.
    floor: f64,
    /// Skips in a row that a lower scale will not cure.
    streak: u64,
    /// Those of them in which a gradient overflowed. The others are the recipe's own choice.
    overflows: u64,
}

impl Health {
    pub fn new(recipe: &Recipe, start: &Peak) -> Self {
        let floor = recipe.config().scaler.as_ref().map_or(1.0, |scaler| scaler.floor);
        Self { most_weight: HUGE_WEIGHT.max(GROWTH * start.size), most_loss: None, floor, streak: 0, overflows: 0 }
    }

    pub fn observe(&mut self, Line { loss, stats, .. }: &Line) {
        self.most_loss = self.most_loss.or(loss.is_finite().then_some(HUGE_LOSS.max(GROWTH * loss)));
        let may_be_cured = !stats.grad_norm.is_finite() && stats.scale > self.floor;
        self.streak = if stats.skipped && !may_be_cured { self.streak + 1 } else { 0 };
        self.overflows = if self.streak > 0 && stats.offender.is_some() { self.overflows + 1 } else { 0 };
    }

    /// Whether the last attempt was such a skip.
    pub fn is_skipping(&self) -> bool {
        self.streak > 0
    }

    pub fn of_skips(&self, has_stalled: bool) -> Option<String> {
        let is_stuck = self.overflows >= STREAK || (has_stalled && self.is_skipping());
        is_stuck.then(|| "its steps are all skipped, which no lower loss scale can cure".to_owned())
    }

    pub fn of_loss(&self, loss: f64) -> Option<String> {
        (!loss.is_finite() || self.most_loss.is_some_and(|most| loss > most)).then(|| format!("its loss is {loss:.3e}"))
    }

    pub fn of_weights(&self, Peak { name, size }: &Peak) -> Option<String> {
        if !size.is_finite() {
            return Some(format!("`{name}` is not finite"));
        }
        (*size > self.most_weight).then(|| format!("`{name}` has reached {size:.3e}"))
    }
}
