//! Finds room for the values of straight-line code that works on many elements at a time.
//!
//! The CPU's tiles and the per-op baseline both use it. An f32 array is read where it lies, and is
//! written directly if its old value is no longer needed.

/// What one instruction asks for.
#[derive(Clone, Debug, Default)]
pub struct Need {
    /// The earlier instructions that it reads.
    pub operands: Vec<usize>,
    /// The f32 array that it merely loads.
    pub loads: Option<usize>,
    /// An f32 array that its value must end in.
    pub stores: Option<usize>,
    /// Whether it can write that array while it is reading it.
    pub in_place: bool,
    /// Whether its value is read after the last instruction.
    pub outlives: bool,
}

/// Where a value lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// In an f32 array.
    Array(usize),
    /// In numbered temporary memory.
    Temporary(usize),
}

/// Each instruction's location. With `overwrite`, a temporary may be an operand and the result at once.
pub fn assign(needs: &[Need], overwrite: bool) -> Vec<Location> {
    let mut last_use: Vec<usize> = (0..needs.len()).collect();
    needs.iter().enumerate().for_each(|(at, need)| need.operands.iter().for_each(|&operand| last_use[operand] = at));
    needs.iter().enumerate().filter(|(_, need)| need.outlives).for_each(|(at, _)| last_use[at] = usize::MAX);

    let mut busy_until: Vec<usize> = Vec::new();
    let place = |(at, need): (usize, &Need)| {
        let is_dead = |array: &usize| {
            (0..needs.len())
                .all(|load| needs[load].loads != Some(*array) || last_use[load] < at + usize::from(need.in_place))
        };
        if let Some(array) = need.loads.or(need.stores.filter(is_dead)) {
            return Location::Array(array);
        }
        let free = busy_until.iter().position(|&until| until < at + usize::from(overwrite)).unwrap_or(busy_until.len());
        busy_until.resize(busy_until.len().max(free + 1), 0);
        busy_until[free] = last_use[at];
        Location::Temporary(free)
    };
    needs.iter().enumerate().map(place).collect()
}
