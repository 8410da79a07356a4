//! Bytes on a device.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use super::cuda::Context;
use super::{Device, Stream};
use crate::Result;
use crate::error::bail;

/// Every allocation starts at a multiple of this, as CUDA's do.
pub const ALIGN: usize = 256;

/// A size, which prints in the decimal unit that suits it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
        let scaled = units.into_iter().find(|&(unit, _)| self.0 as f64 >= unit);
        f.pad(&scaled.map_or(format!("{} B", self.0), |(unit, name)| format!("{:.1} {name}", self.0 as f64 / unit)))
    }
}

/// How much more host memory this process can take, within its container's limit, where the system tells.
pub fn available_on_host() -> Option<Bytes> {
    let mut system = sysinfo::System::new().ok()?;
    system.refresh_memory();
    // A container's usage counts its file cache, which gives way.
    let in_container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    (system.total_memory() > 0).then(|| Bytes(system.available_memory().min(in_container) + system.free_swap()))
}

/// An allocation, zeroed when it is made.
pub struct Memory {
    address: u64,
    len: usize,
    /// Its GPU, if it is on one.
    context: Option<Arc<Context>>,
    owner: Owner,
}

enum Owner {
    /// The allocation's real start, which is before the aligned address.
    Host(usize, Layout),
    Driver,
    /// It is page-locked host memory of this GPU's driver.
    Pinned(Arc<Context>),
    Framework,
}

/// A step streams through several arrays at once, which would miss the TLB every few tiles.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub fn ask_for_huge_pages(start: usize, len: usize) {
    #[cfg(target_os = "linux")]
    if let (first, end) = (start.next_multiple_of(1 << 21), (start + len) >> 21 << 21)
        && first < end
    {
        // SAFETY: the advice changes no content, wherever the range lies.
        unsafe { libc::madvise(first as *mut libc::c_void, end - first, libc::MADV_HUGEPAGE) };
    }
}

impl Memory {
    pub fn new(device: &Device, len: usize) -> Result<Self> {
        if let Some(context) = device.context() {
            let mut memory = Self {
                address: context.allocate(len.max(1))?,
                len,
                context: Some(context.clone()),
                owner: Owner::Driver,
            };
            memory.zero(0, len, context.setup)?;
            context.finish_setup()?;
            return Ok(memory);
        }
        // Aligned by hand, because only a plainly aligned request gets untouched zero pages.
        if let Some(layout) = len.checked_add(ALIGN).and_then(|size| Layout::from_size_align(size, 8).ok())
            // SAFETY: the size is not zero.
            && let start @ 1.. = unsafe { alloc_zeroed(layout) } as usize
        {
            ask_for_huge_pages(start, len);
            return Ok(Self {
                address: start.next_multiple_of(ALIGN) as u64,
                len,
                context: None,
                owner: Owner::Host(start, layout),
            });
        }
        bail!(Device, "out of memory: {len} bytes could not be allocated")
    }

    /// Host memory that a device can copy to and from while the host goes on. It is not zeroed.
    pub fn pinned(device: &Device, len: usize) -> Result<Self> {
        let Some(context) = device.context() else { return Self::new(device, len) };
        match context.allocate_pinned(len.max(1)) {
            Ok(address) => Ok(Self { address, len, context: None, owner: Owner::Pinned(context.clone()) }),
            Err(cause) => bail!(
                Device,
                "`step.offload` needs {} of pinned host memory, and could not get it; the host has {} available. \
                 Without `step.eager` and `step.release` it pins less ({cause})",
                Bytes(len as u64),
                available_on_host().map_or("an unknown amount".to_owned(), |bytes| bytes.to_string())
            ),
        }
    }

    /// Memory that stays a framework's.
    ///
    /// # Safety
    ///
    /// It must lie on the device, and outlive this.
    pub unsafe fn lent(device: &Device, address: u64, len: usize) -> Self {
        Self { address, len, context: device.context().cloned(), owner: Owner::Framework }
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    /// The address of `len` bytes, which must lie inside.
    fn range(&self, offset: usize, len: usize) -> u64 {
        assert!(offset.checked_add(len).is_some_and(|end| end <= self.len), "an access past an allocation's end");
        self.address + offset as u64
    }

    /// Copies data in, after the stream's earlier work. The host does not wait for that.
    pub fn write<T: Pod>(&mut self, offset: usize, data: &[T], stream: Stream) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(data);
        let to = self.range(offset, bytes.len());
        match &self.context {
            // SAFETY: the range lies inside, and `&mut self` keeps every other access away.
            None => unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), to as *mut u8, bytes.len()) },
            // SAFETY: the range lies inside.
            Some(context) => unsafe { context.upload(to, bytes, stream)? },
        }
        Ok(())
    }

    /// Zeroes a range, after the stream's earlier work.
    pub fn zero(&mut self, offset: usize, len: usize, stream: Stream) -> Result<()> {
        let to = self.range(offset, len);
        match &self.context {
            // SAFETY: the range lies inside, and `&mut self` keeps every other access away.
            None => unsafe { (to as *mut u8).write_bytes(0, len) },
            // SAFETY: the range lies inside.
            Some(context) => unsafe { context.zero(to, len, stream)? },
        }
        Ok(())
    }

    /// Copies data out, once the device has ended all its work.
    pub fn read<T: Pod>(&self, offset: usize, count: usize) -> Result<Vec<T>> {
        let mut data = vec![T::zeroed(); count];
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut data);
        let from = self.range(offset, bytes.len());
        match &self.context {
            // SAFETY: the range lies inside, and nothing writes it without `&mut self`.
            None => unsafe { std::ptr::copy_nonoverlapping(from as *const u8, bytes.as_mut_ptr(), bytes.len()) },
            // SAFETY: the range lies inside.
            Some(context) => unsafe { context.download(from, bytes)? },
        }
        Ok(data)
    }

    /// Copies all of another allocation of the same device and size.
    pub fn copy_from(&mut self, other: &Self) -> Result<()> {
        let (to, from) = (self.range(0, other.len), other.address);
        match (&self.context, &other.context) {
            // SAFETY: both ranges lie inside, and the borrows show that they are different ones.
            (None, None) => unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, other.len) },
            // SAFETY: as above.
            (Some(context), Some(_)) => unsafe { context.copy(to, from, other.len)? },
            _ => bail!(Parameter, "the two buffers are on different devices"),
        }
        Ok(())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        match (&self.owner, &self.context) {
            // SAFETY: this is the allocation and the layout of `new`.
            (Owner::Host(start, layout), _) => unsafe { dealloc(*start as *mut u8, *layout) },
            // SAFETY: this is the allocation of `new`, and the driver waits for work that uses it.
            (Owner::Driver, Some(context)) => unsafe { context.free(self.address) },
            // SAFETY: as above.
            (Owner::Pinned(context), _) => unsafe { context.free_host(self.address as usize) },
            _ => {}
        }
    }
}
