//! All the memory that an optimizer owns, in one allocation, and the [`Frame`] that describes it.

use bytemuck::{Pod, Zeroable};

use super::Stream;
use super::device::Device;
use super::geometry::Geometry;
use super::memory::{ALIGN, Memory};
use crate::Result;
use crate::compiler::front::Tensor;
use crate::compiler::ir::{Array, Column, GROUP, Level, PerLevel};
use crate::compiler::plan::Plan;

/// The addresses of a workspace's tables. `Frame` in `templates/frame.cuh` has the same layout.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Frame {
    /// A `Record` for each tensor.
    pub records: u64,
    /// For each tensor and each of `Plan::arrays`, the addresses of the main and the extra part.
    pub pointers: u64,
    /// The settings table, of f64.
    pub settings: u64,
    /// The run's variables, of f64.
    pub variables: u64,
    /// For each `Column`, an f64 for each tensor.
    pub columns: u64,
    /// For each cell of a level, an f64 for each item.
    pub cells: PerLevel<u64>,
    /// The `Job`s of each level.
    pub jobs: PerLevel<u64>,
    pub items: PerLevel<u32>,
    pub job_count: PerLevel<u32>,
}

/// A part of an array, in the workspace.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    pub offset: usize,
    pub bytes: usize,
}

pub struct Workspace {
    pub memory: Memory,
    pub frame: Frame,
    /// For each tensor and array, its two parts. The caller's own memory has no bytes here.
    pub extents: Vec<Vec<[Extent; 2]>>,
    /// A copy of the table of pointers.
    pointers: Vec<u64>,
    /// Whether the device's table is behind it.
    moved: bool,
}

/// The shapes of an array's main part and extra part.
pub fn shapes(tensor: &Tensor, array: &Array) -> [Vec<usize>; 2] {
    let main = if array.level == Level::Element { tensor.spec.shape.clone() } else { vec![tensor.items(array.level)] };
    let rows = tensor.items(Level::Row);
    let groups = vec![rows, (tensor.items(Level::Element) / rows.max(1)).div_ceil(GROUP)];
    [main.clone(), if array.format.is_grouped() { groups } else { main }]
}

impl Workspace {
    /// Zeroed state for these tensors. `cells` is the most that any of the optimizer's plans needs.
    pub fn new(
        device: &Device,
        plan: &Plan,
        cells: PerLevel<usize>,
        tensors: &[Tensor],
        geometry: &Geometry,
        settings: &[f64],
    ) -> Result<Self> {
        let mut size = 0_usize;
        let mut reserve = |bytes: usize| {
            let offset = size;
            size = size.saturating_add(bytes.next_multiple_of(ALIGN));
            Extent { offset, bytes }
        };
        let mut pointers = vec![0_u64; tensors.len() * plan.arrays() * 2];
        let mut offset = |bytes: usize| reserve(bytes).offset as u64;
        let mut frame = Frame {
            records: offset(size_of_val(&geometry.records[..])),
            pointers: offset(size_of_val(&pointers[..])),
            settings: offset(size_of_val(settings)),
            variables: offset(8 * plan.variables.len()),
            columns: offset(8 * Column::COUNT * tensors.len()),
            cells: std::array::from_fn(|level| offset(8 * cells[level] * geometry.items[level] as usize)),
            jobs: std::array::from_fn(|level| offset(size_of_val(&geometry.jobs[level][..]))),
            items: geometry.items,
            job_count: std::array::from_fn(|level| geometry.jobs[level].len() as u32),
        };
        let mut extents = Vec::new();
        for tensor in tensors {
            let parts = |(index, array): (usize, &Array)| {
                let (shapes, mut sizes) = (shapes(tensor, array), array.format.sizes());
                if index == Array::PARAM || index == Array::GRAD {
                    sizes[0] = 0;
                }
                [0, 1].map(|part| reserve(sizes[part] * shapes[part].iter().product::<usize>()))
            };
            extents.push(plan.layouts[tensor.variant].arrays.iter().enumerate().map(parts).collect::<Vec<_>>());
        }

        let mut memory = Memory::new(device, size)?;
        let base = memory.address();
        memory.write(frame.records as usize, &geometry.records, 0)?;
        memory.write(frame.settings as usize, settings, 0)?;
        frame.jobs.iter().zip(&geometry.jobs).try_for_each(|(&offset, jobs)| memory.write(offset as usize, jobs, 0))?;
        let tables =
            [&mut frame.records, &mut frame.pointers, &mut frame.settings, &mut frame.variables, &mut frame.columns];
        tables.into_iter().chain(&mut frame.cells).chain(&mut frame.jobs).for_each(|offset| *offset += base);
        for (row, arrays) in pointers.chunks_mut(plan.arrays() * 2).zip(&extents) {
            row.iter_mut()
                .zip(arrays.as_flattened())
                .for_each(|(pointer, extent)| *pointer = base + extent.offset as u64);
        }
        Ok(Self { memory, frame, extents, pointers, moved: true })
    }

    /// Notes where a tensor's parameter is.
    pub fn point_at(&mut self, tensor: usize, address: u64) {
        let row = tensor * (self.pointers.len() / self.extents.len());
        self.moved |= std::mem::replace(&mut self.pointers[row + 2 * Array::PARAM], address) != address;
    }

    /// Tells the device of parameters that have moved.
    pub fn flush(&mut self, stream: Stream) -> Result<()> {
        if self.moved {
            self.memory.write((self.frame.pointers - self.memory.address()) as usize, &self.pointers, stream)?;
            self.moved = false;
        }
        Ok(())
    }

    /// The address of a column's first entry.
    pub fn column(&self, column: Column) -> u64 {
        self.frame.columns + (8 * column as usize * self.extents.len()) as u64
    }

    /// Reads one of the frame's tables of f64.
    pub fn numbers(&self, address: u64, count: usize) -> Result<Vec<f64>> {
        self.memory.read((address - self.memory.address()) as usize, count)
    }

    /// Writes one of the frame's tables of f64.
    pub fn set_numbers(&mut self, address: u64, values: &[f64], stream: Stream) -> Result<()> {
        self.memory.write((address - self.memory.address()) as usize, values, stream)
    }
}
