//! A frame in host memory, as the CPU back end and the reference evaluator see it.

use super::geometry::{Job, Record};
use super::workspace::Frame;
use crate::compiler::ir::{Array, Input, Level, Place};
use crate::compiler::plan::Source;

/// The tables of one call. Whoever makes it vouches for the frame; whoever writes through one of its
/// pointers must be the only one to touch that item in that phase.
#[derive(Clone, Copy)]
pub struct View<'a> {
    frame: &'a Frame,
    grads: &'a [u64],
    arrays: usize,
}

impl<'a> View<'a> {
    /// # Safety
    ///
    /// As for `Executor::run`, on the host, with `arrays` from the workspace's plan.
    pub unsafe fn new(frame: &'a Frame, grads: &'a [u64], arrays: usize) -> Self {
        Self { frame, grads, arrays }
    }

    fn table<T>(address: u64, count: usize) -> &'a [T] {
        // SAFETY: the callers name a table of the frame with its length, which no step writes.
        unsafe { std::slice::from_raw_parts(address as *const T, count) }
    }

    pub fn records(&self) -> &'a [Record] {
        Self::table(self.frame.records, self.grads.len())
    }

    pub fn jobs(&self, level: Level) -> &'a [Job] {
        Self::table(self.frame.jobs[level as usize], self.frame.job_count[level as usize] as usize)
    }

    /// The addresses of an array's two parts.
    pub fn parts(&self, tensor: usize, array: usize) -> [u64; 2] {
        match array {
            Array::GRAD => [self.grads[tensor], 0],
            _ => Self::table(self.frame.pointers, self.grads.len() * self.arrays)[tensor * self.arrays + array],
        }
    }

    pub fn is_active(&self, tensor: usize) -> bool {
        self.grads[tensor] != 0
    }

    pub fn input(&self, tensor: usize, input: Input) -> f64 {
        let record = &self.records()[tensor];
        let setting = |index: usize| Self::table(self.frame.settings, index + 1)[index];
        match input {
            Input::Setting(index) => setting(index),
            Input::Hyper(index) => setting(record.settings as usize + index),
            Input::Active => self.is_active(tensor).into(),
            Input::Index => tensor as f64,
            Input::Name => record.name.into(),
            Input::Items(Level::Element) => record.elements as f64,
            Input::Items(level) => record.items[level as usize].into(),
        }
    }

    /// A cell of a tensor's `index`-th item. Those of the following items come after it.
    pub fn cell(&self, level: Level, cell: usize, tensor: usize, index: usize) -> *mut f64 {
        let at = level as usize;
        let item = self.records()[tensor].first[at] as usize + index;
        (self.frame.cells[at] as *mut f64).wrapping_add(cell * self.frame.items[at] as usize + item)
    }

    /// A source's value for a tensor's `index`-th item of a level.
    pub fn get(&self, source: Source, level: Level, tensor: usize, index: usize) -> f64 {
        match source {
            Source::Const(value) => value,
            Source::Input(input) => self.input(tensor, input),
            Source::Cell(coarse, cell) => {
                let items = &self.records()[tensor].items;
                let index = if coarse <= Level::Tensor {
                    0
                } else {
                    index as u32 / (items[level as usize] / items[coarse as usize])
                };
                // SAFETY: a plan names only cells that exist, and that an earlier phase wrote.
                unsafe { *self.cell(coarse, cell, tensor, index as usize) }
            }
        }
    }

    fn locate(&self, place: Place, tensor: usize, index: usize) -> u64 {
        match place {
            Place::Variable(variable) => self.frame.variables + 8 * variable as u64,
            Place::Column(column) => self.frame.columns + 8 * (column as usize * self.grads.len() + tensor) as u64,
            Place::Array(array) => self.parts(tensor, array)[0] + 4 * index as u64,
        }
    }

    /// Reads lasting memory above element level.
    ///
    /// # Safety
    ///
    /// The place and the item must exist, and no other thread may be writing them.
    pub unsafe fn read(&self, place: Place, tensor: usize, index: usize) -> f64 {
        let address = self.locate(place, tensor, index);
        // SAFETY: the caller's promise.
        unsafe {
            if let Place::Array(_) = place { (*(address as *const f32)).into() } else { *(address as *const f64) }
        }
    }

    /// Writes lasting memory above element level.
    ///
    /// # Safety
    ///
    /// The place and the item must exist, and no other thread may be using them.
    pub unsafe fn write(&self, place: Place, tensor: usize, index: usize, value: f64) {
        let address = self.locate(place, tensor, index);
        // SAFETY: the caller's promise.
        unsafe {
            if let Place::Array(_) = place {
                *(address as *mut f32) = value as f32
            } else {
                *(address as *mut f64) = value
            }
        }
    }

    /// How many stalls there have been.
    pub fn stalls(&self) -> u64 {
        // SAFETY: every program has this variable, and it is read between phases.
        unsafe { self.read(Place::Variable(crate::compiler::ir::Var::Stalls as usize), 0, 0) as u64 }
    }
}
