//! A frame in host memory, as the CPU back end and the reference evaluator see it.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::compiler::back::abi::{Extent, Frame, Job, Record};
use crate::compiler::ir::{Array, Flag, HISTORY, Input, Level, Place, TensorField, Var};
use crate::compiler::plan::{Offset, ScalarOperand};

/// The tables of one call. Whoever makes it vouches for the frame; whoever writes through one of its
/// pointers must be the only one to touch that item in that phase.
#[derive(Clone, Copy)]
pub struct View<'a> {
    frame: &'a Frame,
    grads: &'a [u64],
    arrays: usize,
    variables: usize,
}

impl<'a> View<'a> {
    /// # Safety
    ///
    /// As for `Executor::run`, on the host, with the counts of the workspace's plan.
    pub unsafe fn new(frame: &'a Frame, grads: &'a [u64], arrays: usize, variables: usize) -> Self {
        Self { frame, grads, arrays, variables }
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

    pub fn frame(&self) -> &'a Frame {
        self.frame
    }

    /// The same with another frame's jobs.
    ///
    /// # Safety
    ///
    /// The frame must differ in nothing else.
    pub unsafe fn with_jobs<'b>(self, frame: &'b Frame) -> View<'b>
    where
        'a: 'b,
    {
        View { frame, ..self }
    }

    /// Where each of a tensor's blocks starts and the last ends, if the plan has that table.
    #[inline(always)]
    pub fn extents(&self, tensor: usize) -> Option<&'a [Extent]> {
        let (record, at) = (&self.records()[tensor], Level::Block as usize);
        let first = record.first[at] as usize + 2 * tensor;
        (self.frame.extents != 0)
            .then(|| &Self::table(self.frame.extents, first + record.items[at].max(1) as usize + 1)[first..])
    }

    /// The item of a coarser level that holds a tensor's `index`-th of `level`.
    #[inline(always)]
    pub fn parent(&self, tensor: usize, level: Level, index: usize, coarse: Level) -> usize {
        let record = &self.records()[tensor];
        if record.items[coarse as usize] <= 1 {
            return 0;
        }
        match self.extents(tensor).filter(|_| coarse == Level::Block && matches!(level, Level::Row | Level::Element)) {
            Some(extents) => extents.partition_point(|extent| extent.first(level) <= index) - 1,
            None => record.parent(level, index, coarse),
        }
    }

    /// This rank's items of a finer level in a tensor's `index`-th of `level`.
    pub fn children(&self, tensor: usize, level: Level, index: usize, fine: Level) -> Range<usize> {
        let record = &self.records()[tensor];
        match self.extents(tensor).filter(|_| level == Level::Block && fine != Level::Column) {
            _ if record.items[level as usize] <= 1 => 0..record.items[fine as usize] as usize,
            Some(extents) => extents[index].first(fine)..extents[index + 1].first(fine),
            None => record.children(level, index, fine),
        }
    }

    /// The addresses of an array's two parts.
    #[inline(always)]
    pub fn parts(&self, tensor: usize, array: usize) -> [u64; 2] {
        match array {
            Array::GRAD => [self.grads[tensor], 0],
            _ => Self::table(self.frame.pointers, self.grads.len() * self.arrays)[tensor * self.arrays + array],
        }
    }

    pub fn is_active(&self, tensor: usize) -> bool {
        self.grads[tensor] != 0
    }

    #[inline(always)]
    pub fn input(&self, tensor: usize, input: Input) -> f64 {
        let record = &self.records()[tensor];
        let setting = |index: usize| Self::table(self.frame.settings, index + 1)[index];
        match input {
            Input::Setting(index) => setting(index),
            Input::Hyper(index) => setting(record.settings as usize + index),
            Input::Active => self.is_active(tensor).into(),
            Input::Present => (self.is_active(tensor) && self.grads[tensor] != self.frame.zeros).into(),
            Input::Preview => 0.0,
            Input::Weight => record.weight,
            Input::Index => tensor as f64,
            Input::Name => record.name.into(),
            Input::Items(Level::Element) => record.elements as f64,
            Input::Items(level) => record.items[level as usize].into(),
        }
    }

    /// A cell of a tensor's `index`-th item. Those of the following items come after it.
    #[inline(always)]
    pub fn cell(&self, level: Level, cell: usize, tensor: usize, index: usize) -> *mut f64 {
        let at = level as usize;
        let item = self.records()[tensor].first[at] as usize + index;
        (self.frame.cells[at] as *mut f64).wrapping_add(cell * self.frame.items[at] as usize + item)
    }

    /// An item's entry in a slot of the shared buffer. Those of the following items come after it.
    pub fn shared(&self, start: Offset, level: Level, slot: usize, tensor: usize, index: usize) -> *mut f64 {
        let (at, items) = (level as usize, &self.frame.items);
        let item = self.records()[tensor].first[at] as usize + index;
        (self.frame.shared as *mut f64).wrapping_add(start.index(items) + slot * items[at] as usize + item)
    }

    /// A source's value for a tensor's `index`-th item of a level.
    #[inline(always)]
    pub fn get(&self, source: ScalarOperand, level: Level, tensor: usize, index: usize) -> f64 {
        match source {
            ScalarOperand::Const(value) => value,
            ScalarOperand::Input(input) => self.input(tensor, input),
            ScalarOperand::Cell(coarse, cell) => {
                let index = if matches!(coarse, Level::Run | Level::Tensor) {
                    0
                } else {
                    self.parent(tensor, level, index, coarse)
                };
                // SAFETY: a plan names only cells that exist, and that an earlier phase wrote.
                unsafe { *self.cell(coarse, cell, tensor, index) }
            }
        }
    }

    fn locate(&self, place: Place, tensor: usize, index: usize) -> u64 {
        match place {
            Place::Variable(variable) => self.frame.variables + 8 * variable as u64,
            Place::TensorField(field) => self.frame.columns + 8 * (field.index() * self.grads.len() + tensor) as u64,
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
            match place {
                Place::Array(_) => (*(address as *const f32)).into(),
                Place::TensorField(TensorField::Count) => *(address as *const i64) as f64,
                _ => *(address as *const f64),
            }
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
            match place {
                Place::Array(_) => *(address as *mut f32) = value as f32,
                Place::TensorField(TensorField::Count) => *(address as *mut i64) = value as i64,
                _ => *(address as *mut f64) = value,
            }
        }
    }

    /// Copies the variables as the last call left them.
    ///
    /// # Safety
    ///
    /// No phase may be running.
    pub unsafe fn keep_history(&self) {
        let (variables, count) = (self.frame.variables as *mut f64, self.variables);
        // SAFETY: the copies follow the variables.
        unsafe {
            let row = 1 + *variables.add(Var::Calls as usize) as usize % HISTORY;
            variables.add(row * count).copy_from_nonoverlapping(variables, count);
        }
    }

    /// Names a tensor in [`Flag::Diverged`], unless one before it is named there.
    pub fn diverge(&self, tensor: usize) {
        let address = self.locate(Place::Variable(Flag::Diverged.index(self.variables)), 0, 0);
        // Positive numbers are ordered as their bits are.
        let own = (tensor as f64 + 1.0).to_bits();
        // SAFETY: every program has this variable, and in a pass it is used through here alone.
        let flag = unsafe { AtomicU64::from_ptr(address as *mut u64) };
        let _ = flag.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |old| (old == 0 || old > own).then_some(own));
    }

    /// What `Executor::run` returns.
    pub fn news(&self) -> u64 {
        // SAFETY: every program has these variables, and they are read between phases.
        let get = |variable: usize| unsafe { self.read(Place::Variable(variable), 0, 0) };
        let raised = Flag::ALL.into_iter().filter(|flag| get(flag.index(self.variables)) != 0.0);
        raised.fold(get(Var::Stalls as usize) as u64 & Flag::STALLS, |news, flag| news | flag.bit())
    }
}
