//! How many values a node has.

use std::cmp::Ordering;

/// A level. They are ordered from the coarsest to the finest, except that neither of a row and a column lies within
/// the other. Each but `Const` is also an index into the launch structs' tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Level {
    /// Known when compiling.
    Const = 6,
    /// One value for the step.
    Run = 1,
    /// One for each tensor. A group's hyperparameters are here too.
    Tensor = 2,
    /// One for each block of several rows. Other kinds of block take the level they equal.
    Block = 3,
    /// One for each row.
    Row = 4,
    /// One for each column of each block.
    Column = 0,
    /// One for each element.
    Element = 5,
}

/// One `T` for each level that has items, indexed by `level as usize`.
pub type PerLevel<T> = [T; Level::ALL.len()];

impl Level {
    /// The levels that have items, in the order of their indices.
    pub const ALL: [Self; 6] = [Self::Column, Self::Run, Self::Tensor, Self::Block, Self::Row, Self::Element];

    /// The word for one of its items.
    pub fn noun(self) -> &'static str {
        ["column", "run", "tensor", "block", "row", "element", "constant"][self as usize]
    }

    /// How many levels lie above it.
    pub fn depth(self) -> usize {
        match self {
            Self::Const => 0,
            Self::Column => Self::Row as usize,
            level => level as usize,
        }
    }

    /// The coarsest level that is as fine as both.
    pub fn join(self, other: Self) -> Self {
        match self.partial_cmp(&other) {
            Some(Ordering::Less) => other,
            Some(_) => self,
            None => Self::Element,
        }
    }

    /// Whether one is that of rows, and the other that of columns.
    pub fn crosses(self, other: Self) -> bool {
        self.partial_cmp(&other).is_none()
    }
}

impl PartialOrd for Level {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.depth().cmp(&other.depth())).filter(|order| order.is_ne() || self == other)
    }
}
