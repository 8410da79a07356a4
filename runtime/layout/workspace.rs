//! All the memory that an optimizer works in, and the [`Frame`] that describes it.

use std::ops::Range;
use std::sync::Arc;

use super::geometry::Geometry;
use super::parts::{Part, parts};
use super::waves::Waves;
use crate::Result;
use crate::compiler::back::abi::Frame;
use crate::compiler::front::Tensor;
use crate::compiler::ir::{HISTORY, Level, Role, TensorField};
use crate::compiler::plan::{Offset, Plan};
use crate::error::bail;
use crate::runtime::device::allocator::{Allocation, ExternalAllocator};
use crate::runtime::device::memory::{ALIGN, Memory};
use crate::runtime::device::{Device, Stream};

pub struct Workspace {
    /// Where it lies. Under offload that is not where the parameters do.
    pub device: Device,
    pub memory: Memory,
    pub variables: Memory,
    pub frame: Frame,
    /// Each tensor's parts.
    pub parts: Vec<Vec<Part>>,
    pub waves: Arc<Waves>,
    /// A copy of the table of pointers.
    pointers: Vec<u64>,
    /// Whether that copy has changes that the device's table lacks.
    moved: bool,
    zeros: Option<Memory>,
    allocator: Option<ExternalAllocator>,
}

/// A buffer from the framework's allocator, or without one from the device.
fn allocate(device: &Device, allocator: Option<&ExternalAllocator>, block: Allocation, len: usize) -> Result<Memory> {
    match allocator.map(|allocator| allocator.0(block, len)) {
        None => Memory::new(device, len),
        // SAFETY: the promise made to `EmbeddedOptimizer::new`.
        Some(Some(address)) => Ok(unsafe { Memory::lent(device, address, len) }),
        Some(None) => bail!(Device, "{len} bytes could not be borrowed"),
    }
}

impl Workspace {
    /// Zeroed state for these tensors, with room for any of the plans. They share the first one's layouts.
    pub fn new(
        device: &Device,
        allocator: Option<&ExternalAllocator>,
        plans: &[&Plan],
        tensors: &[Tensor],
        geometry: &Geometry,
        mut waves: Waves,
        settings: usize,
    ) -> Result<Self> {
        let (plan, mut size) = (plans[0], 0_usize);
        let mut reserve = |bytes: usize| {
            let offset = size;
            size = size.saturating_add(bytes.next_multiple_of(ALIGN));
            offset..offset.saturating_add(bytes)
        };
        let cells = |level: usize| plans.iter().map(|plan| plan.cells[level]).max().unwrap_or(0);
        let shared = plans.iter().flat_map(|plan| plan.exchanges()).map(|stretch| stretch.end.index(&geometry.items));
        let pointers = vec![0_u64; tensors.len() * plan.arrays() * 2];
        let multiplies = |tensor: usize, block: usize| waves.is_own[tensor].get(block) == Some(&true);
        let extents = if plan.has_extents() { geometry.extents(tensors, multiplies) } else { vec![] };
        let mut offset = |bytes: usize| reserve(bytes).start as u64;
        let mut frame = Frame {
            records: offset(size_of_val(&geometry.records[..])),
            pointers: offset(size_of_val(&pointers[..])),
            settings: offset(8 * settings),
            variables: 0,
            columns: offset(8 * plans.iter().map(|plan| plan.fields).max().unwrap_or(0) * tensors.len()),
            shared: offset(8 * shared.max().unwrap_or(0)),
            zeros: 0,
            cells: std::array::from_fn(|level| offset(8 * cells(level) * geometry.items[level] as usize)),
            jobs: std::array::from_fn(|level| offset(size_of_val(&geometry.jobs[level][..]))),
            items: geometry.items,
            job_count: std::array::from_fn(|level| geometry.jobs[level].len() as u32),
            extents: offset(size_of_val(&extents[..])),
        };
        let arena = offset(waves.bytes);
        let mut scratch: Vec<_> =
            waves.pointers.iter().map(|&[tensor, array, at]| (tensor, array, arena + at as u64)).collect();
        for (n, (tensor, record)) in tensors.iter().zip(&geometry.records).enumerate() {
            for (index, array) in plan.layouts[tensor.variant].arrays.iter().enumerate() {
                match array.role {
                    Role::Spread => scratch.push((n, index, offset(4 * record.items[Level::Column as usize] as usize))),
                    Role::Partials => scratch.push((n, index, offset(8 * record.partials()))),
                    _ => {}
                }
            }
        }
        let mut room = |bytes: usize| reserve(if allocator.is_some() { 0 } else { bytes });
        let parts: Vec<_> = tensors.iter().map(|t| parts(t, &plan.layouts[t.variant].arrays, &mut room)).collect();

        let mut memory = allocate(device, allocator, Allocation::Tables, size)?;
        let variables = allocate(device, allocator, Allocation::Variables, 8 * plan.variables.len() * (1 + HISTORY))?;
        let (base, setup) = (memory.address(), device.setup_stream());
        memory.write(frame.records as usize, &geometry.records, setup)?;
        if !extents.is_empty() {
            memory.write(frame.extents as usize, &extents, setup)?;
        }
        frame.extents = if extents.is_empty() { 0 } else { base + frame.extents };
        frame
            .jobs
            .iter()
            .zip(&geometry.jobs)
            .try_for_each(|(&offset, jobs)| memory.write(offset as usize, jobs, setup))?;
        let tables =
            [&mut frame.records, &mut frame.pointers, &mut frame.settings, &mut frame.columns, &mut frame.shared];
        tables.into_iter().chain(&mut frame.cells).chain(&mut frame.jobs).for_each(|offset| *offset += base);
        frame.variables = variables.address();
        waves.place(base + arena, &frame, geometry);
        let mut workspace = Self {
            device: device.clone(),
            memory,
            variables,
            frame,
            parts: parts.clone(),
            waves: Arc::new(waves),
            pointers,
            moved: true,
            zeros: None,
            allocator: allocator.cloned(),
        };
        for (tensor, parts) in parts.iter().enumerate() {
            parts
                .iter()
                .for_each(|part| workspace.point_at(tensor, part.array, part.index, base + part.bytes.start as u64));
        }
        scratch.into_iter().for_each(|(tensor, array, offset)| workspace.point_at(tensor, array, 0, base + offset));
        Ok(workspace)
    }

    /// Notes where a part of a tensor's array is.
    pub fn point_at(&mut self, tensor: usize, array: usize, part: usize, address: u64) {
        let row = tensor * (self.pointers.len() / self.parts.len());
        self.moved |= std::mem::replace(&mut self.pointers[row + 2 * array + part], address) != address;
    }

    /// The address and the size of each part of a tensor's state.
    pub fn state_of(&self, tensor: usize) -> impl Iterator<Item = (u64, usize)> {
        let row = tensor * (self.pointers.len() / self.parts.len());
        self.parts[tensor].iter().map(move |part| (self.pointers[row + 2 * part.array + part.index], part.len()))
    }

    /// Whether [`flush`](Self::flush) has anything to write.
    pub fn has_moved(&self) -> bool {
        self.moved
    }

    /// Uploads the table of pointers, if an array has moved.
    pub fn flush(&mut self, stream: Stream) -> Result<()> {
        if self.moved {
            self.memory.write(self.offset(self.frame.pointers), &self.pointers, stream)?;
            self.moved = false;
        }
        Ok(())
    }

    /// The address of zeros that can stand in for any of these tensors' gradients.
    pub fn zeros(&mut self, tensors: &[Tensor]) -> Result<u64> {
        if self.zeros.is_none() {
            let bytes = tensors.iter().map(|tensor| tensor.spec.elements() * tensor.spec.grad.size()).max();
            // Even an empty block needs an address of its own.
            let zeros = allocate(&self.device, self.allocator.as_ref(), Allocation::Zeros, bytes.unwrap_or(0).max(1))?;
            self.frame.zeros = self.zeros.insert(zeros).address();
            // The step may be on any stream.
            self.device.synchronize()?;
        }
        Ok(self.frame.zeros)
    }

    /// The most jobs that a phase has, and at least 1.
    pub fn most_jobs(&self) -> usize {
        // A product's tile is worth a thread from about this many of the arena's bytes.
        (self.frame.job_count.into_iter().fold(1, u32::max) as usize).max(self.waves.bytes >> 17)
    }

    /// The address of a field's first entry.
    pub fn field(&self, field: TensorField) -> u64 {
        self.frame.columns + (8 * field.index() * self.parts.len()) as u64
    }

    /// Where one of the frame's addresses lies in [`Self::memory`].
    pub fn offset(&self, address: u64) -> usize {
        (address - self.memory.address()) as usize
    }

    /// Where a stretch of the shared buffer lies there.
    pub fn shared(&self, stretch: &Range<Offset>) -> Range<usize> {
        let byte = |at: Offset| self.offset(self.frame.shared) + 8 * at.index(&self.frame.items);
        byte(stretch.start)..byte(stretch.end)
    }
}
