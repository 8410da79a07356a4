//! The layout of the shared buffer.
//!
//! It is made of *slots*, each an f64 for every item of one level. Ranks can only add, so a sum takes
//! one slot, and a largest magnitude one for each rank.

use std::collections::HashMap;
use std::ops::Range;

use crate::compiler::ir::{Graph, Id, Level, Op, PerLevel, Reduction};

/// A place in the shared buffer: how many slots of each level lie before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offset(pub PerLevel<usize>);

impl Offset {
    /// Its index, in a model with this many items of each level.
    pub fn index(self, items: &PerLevel<u32>) -> usize {
        self.0.iter().zip(items).map(|(&slots, &items)| slots * items as usize).sum()
    }
}

/// The slots of one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slots {
    /// Where the first starts.
    pub start: Offset,
    /// How many there are.
    pub count: usize,
}

/// The slots that have been given out.
#[derive(Default)]
pub struct Shared {
    pub slots: HashMap<Id, Slots>,
    pub stretches: Vec<Range<Offset>>,
}

impl Shared {
    /// Lays out one more exchange. Variants have no item in common, so they use the same slots.
    pub fn add(&mut self, graph: &Graph, posts: &[Id], ranks: usize) {
        let start = self.stretches.last().map_or(Offset::default(), |last| last.end);
        let mut end = start;
        for level in Level::ALL {
            let (first, at, mut next) = (end, level as usize, HashMap::new());
            for &post in posts.iter().filter(|&&post| graph[post].level == level) {
                let count = if matches!(graph[post].op, Op::Post(Reduction::AbsMax, _)) { ranks } else { 1 };
                let next = next.entry(graph[post].variant).or_insert(first);
                self.slots.insert(post, Slots { start: *next, count });
                next.0[at] += count;
                end.0[at] = end.0[at].max(next.0[at]);
            }
        }
        self.stretches.push(start..end);
    }
}
