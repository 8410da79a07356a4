//! Device memory, and the checks on every access to it.
//!
//! Each allocation and each variable sits in the middle of its own slot of the address space, so an overrun in either
//! direction hits nothing else. The slots of variables are below 2^32. Those of allocations start at 2^56, where a host
//! cannot dereference them, and are never used again once freed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::fault::{Fault, ILLEGAL_ADDRESS, INVALID_ADDRESS_SPACE, LAUNCH_FAILED, MISALIGNED_ADDRESS, Result};
use crate::fault::{bail, ensure};
use crate::kernel::{Access, Kernel, Row, Use, lanes};
use crate::opcode::Space;

const VARIABLE_SLOT: u32 = 18;
const ALLOCATION_SLOT: u32 = 36;
pub const MAX_VARIABLES: usize = (1 << (32 - VARIABLE_SLOT)) - 1;
const MAX_ALLOCATION_BYTES: usize = 4 << 30;
/// Traffic to allocations of this size or more is also counted as `stream_bytes`.
const STREAM_BYTES: usize = 64 << 10;
/// What the host sees of bytes that nothing has written: NaN in every float format.
const POISON: u8 = 0xff;

pub fn variable_address(index: usize) -> u64 {
    (2 * index as u64 + 3) << (VARIABLE_SLOT - 1)
}

/// Locks a mutex even if a panic has poisoned it, so that one test's failure does not spread to others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Bytes, and which of them have been written.
pub struct Bytes {
    pub data: Vec<u8>,
    pub written: Vec<bool>,
}

impl Bytes {
    pub fn new(size: usize, written: bool) -> Self {
        Self { data: vec![POISON; size], written: vec![written; size] }
    }

    /// Marks a range as written and gives its bytes.
    pub fn write(&mut self, range: Range<usize>) -> &mut [u8] {
        self.written[range.clone()].fill(true);
        &mut self.data[range]
    }
}

pub struct Allocation {
    pub address: u64,
    pub size: usize,
    pub bytes: Mutex<Bytes>,
}

static ALLOCATIONS: Mutex<BTreeMap<u64, Arc<Allocation>>> = Mutex::new(BTreeMap::new());

pub fn allocate(size: usize, written: bool) -> Result<Arc<Allocation>> {
    static NEXT_SLOT: AtomicU64 = AtomicU64::new(1 << (56 - ALLOCATION_SLOT));
    ensure!(size > 0, INVALID_VALUE, "allocation of 0 bytes");
    ensure!(size <= MAX_ALLOCATION_BYTES, OUT_OF_MEMORY, "allocation of {size} bytes");
    let slot = NEXT_SLOT.fetch_add(1, Ordering::Relaxed);
    // Aligned to the 256 bytes that CUDA promises, and no more.
    let address = ((2 * slot + 1) << (ALLOCATION_SLOT - 1)) + 256;
    let allocation = Arc::new(Allocation { address, size, bytes: Mutex::new(Bytes::new(size, written)) });
    lock(&ALLOCATIONS).insert(slot, allocation.clone());
    Ok(allocation)
}

pub fn free(address: u64) -> Result {
    let is_start = find(address).is_some_and(|allocation| allocation.address == address);
    ensure!(is_start, INVALID_VALUE, "{address:#x} is not the start of a live allocation");
    lock(&ALLOCATIONS).remove(&(address >> ALLOCATION_SLOT));
    Ok(())
}

fn find(address: u64) -> Option<Arc<Allocation>> {
    lock(&ALLOCATIONS).get(&(address >> ALLOCATION_SLOT)).cloned()
}

/// Lends `action` the memory of a copy or a fill, with the range that it covers. An empty range may be anywhere.
pub fn with_range<T>(address: u64, size: usize, action: impl FnOnce(&mut Bytes, Range<usize>) -> T) -> Result<T> {
    if size == 0 {
        return Ok(action(&mut Bytes::new(0, true), 0..0));
    }
    let Some(allocation) = find(address) else { bail!(INVALID_VALUE, "{address:#x} is not in a live allocation") };
    let start = address.wrapping_sub(allocation.address) as usize;
    if start > allocation.size || size > allocation.size - start {
        let (offset, total) = (start as isize, allocation.size);
        bail!(INVALID_VALUE, "out of bounds: {size} bytes at offset {offset} of an allocation of {total} bytes");
    }
    Ok(action(&mut lock(&allocation.bytes), start..start + size))
}

/// A fault, and the lane that caused it.
pub type LaneFault = (usize, Fault);

/// The memory that all the blocks of a launch see.
pub struct Memory<'a> {
    kernel: &'a Kernel,
    parameters: Bytes,
    /// Allocations met lately, by the low bits of their slots.
    recent: [Option<Arc<Allocation>>; 256],
    /// Global bytes read and written, and then the same for large allocations alone.
    pub traffic: [u64; 4],
    /// How often a byte that another thread could be waiting on has changed.
    pub changes: u64,
}

impl<'a> Memory<'a> {
    pub fn new(kernel: &'a Kernel, parameters: Bytes) -> Self {
        Self { kernel, parameters, recent: [const { None }; 256], traffic: [0; 4], changes: 0 }
    }

    /// Checks a warp's access of `N` bytes a lane, and hands each lane's bytes to `visit`. `shared` is its block's
    /// memory, and `local` that of each lane in turn.
    pub fn access<const N: usize>(
        &mut self,
        (shared, local): (&mut Bytes, &mut Bytes),
        &Access { usage, space: named, .. }: &Access,
        addresses: &Row,
        mut mask: u32,
        mut visit: impl FnMut(usize, &mut [u8; N]),
    ) -> Result<(), LaneFault> {
        // Each pass serves the lanes whose addresses are in one slot.
        while let Some(first) = lanes(mask).next() {
            let address = addresses[first];
            let wild = || {
                let what = format!("{usage:?} of {N} bytes at {address:#x}, which is freed or was never allocated");
                (first, Fault::new(ILLEGAL_ADDRESS, format!("illegal address: {what}")))
            };
            let mut guard;
            let (variable, bytes, base, size, slot_bits) = if address >> 32 != 0 {
                let slot = address >> ALLOCATION_SLOT;
                let recent = &mut self.recent[slot as usize % 256];
                if recent.as_ref().is_none_or(|allocation| allocation.address >> ALLOCATION_SLOT != slot) {
                    *recent = find(address);
                }
                let allocation = recent.as_ref().ok_or_else(wild)?;
                guard = lock(&allocation.bytes);
                (None, &mut *guard, allocation.address, allocation.size, ALLOCATION_SLOT)
            } else {
                let index = ((address >> VARIABLE_SLOT) as usize).wrapping_sub(1);
                let variable = self.kernel.variables.get(index).ok_or_else(wild)?;
                let bytes = match variable.space {
                    Space::Shared => &mut *shared,
                    Space::Local => &mut *local,
                    _ => &mut self.parameters,
                };
                (Some(variable), bytes, variable_address(index), variable.size, VARIABLE_SLOT)
            };
            let fault = |lane: usize, code, kind: &str| {
                let offset = addresses[lane].wrapping_sub(base) as i64;
                let name = variable.map_or(format!("allocation {base:#x}"), |variable| format!("`{}`", variable.name));
                let message = format!("{kind}: {usage:?} of {N} bytes at offset {offset} of {name} ({size} bytes)");
                (lane, Fault::new(code, message))
            };
            let (space, start) = variable.map_or((Space::Global, 0), |variable| (variable.space, variable.offset));
            if named.is_some_and(|named| named != space && (named, space) != (Space::Param, Space::Local)) {
                return Err(fault(first, INVALID_ADDRESS_SPACE, "wrong state space"));
            } else if space == Space::Param && usage != Use::Read {
                return Err(fault(first, INVALID_ADDRESS_SPACE, "read-only memory"));
            }
            let stride = if space == Space::Local { self.kernel.bytes[Space::Local as usize] } else { 0 };
            let (mut served, mut changed) = (0, false);
            for lane in lanes(mask).filter(|&lane| (addresses[lane] ^ address) >> slot_bits == 0) {
                let offset = addresses[lane].wrapping_sub(base) as usize;
                if offset > size || N > size - offset {
                    return Err(fault(lane, ILLEGAL_ADDRESS, "out of bounds"));
                } else if !(start + offset).is_multiple_of(N) {
                    return Err(fault(lane, MISALIGNED_ADDRESS, "misaligned address"));
                }
                let at = start + offset + lane * stride;
                let (data, written) = (chunk::<_, N>(&mut bytes.data, at), chunk::<_, N>(&mut bytes.written, at));
                if usage != Use::Write && *written != [true; N] {
                    return Err(fault(lane, LAUNCH_FAILED, "uninitialised memory"));
                }
                let before = *data;
                visit(lane, data);
                if usage != Use::Read {
                    changed |= before != *data;
                    *written = [true; N];
                }
                served |= 1 << lane;
            }
            mask &= !served;
            self.changes += u64::from(changed && space != Space::Local);
            if space == Space::Global {
                let bytes = N as u64 * distinct(addresses, served);
                let (reads, writes, large) = (usage != Use::Write, usage != Use::Read, size >= STREAM_BYTES);
                for (total, counts) in self.traffic.iter_mut().zip([reads, writes, reads && large, writes && large]) {
                    *total += bytes * u64::from(counts);
                }
            }
        }
        Ok(())
    }
}

#[inline]
fn chunk<T, const N: usize>(items: &mut [T], at: usize) -> &mut [T; N] {
    items[at..].first_chunk_mut().expect("the access was checked against its bounds")
}

/// How many different addresses the lanes of `mask` name.
fn distinct(addresses: &Row, mask: u32) -> u64 {
    let (mut count, mut highest) = (0, 0);
    for lane in lanes(mask) {
        let address = addresses[lane];
        let is_repeat = || lanes(mask & ((1 << lane) - 1)).any(|earlier| addresses[earlier] == address);
        count += u64::from(address > highest || address < highest && !is_repeat());
        highest = highest.max(address);
    }
    count
}
