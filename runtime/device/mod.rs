//! Where a step runs, and typed memory there.

pub(super) mod allocator;
pub mod cuda;
pub mod isa;
pub(super) mod memory;

use std::fmt;
use std::num::NonZero;
use std::sync::Arc;

use half::{bf16, f16};

use self::cuda::Context;
use self::isa::Isa;
use self::memory::Memory;
use crate::Result;
use crate::compiler::ir::DType;
use crate::error::bail;

/// A CUDA stream's handle. 0 is the default stream, and the only value on the CPU.
pub type Stream = usize;

/// The CPU, or one CUDA GPU. It prints as a description, with the GPU's driver and compiler.
#[derive(Clone)]
pub struct Device(Kind);

#[derive(Clone)]
enum Kind {
    Cpu { threads: usize },
    Cuda(Arc<Context>),
}

impl Device {
    /// The CPU, with a thread for each core that the process may use.
    pub fn cpu() -> Self {
        Self::cpu_with_threads(std::thread::available_parallelism().map_or(1, NonZero::get))
    }

    /// The CPU with this many threads, the caller's included. The number never changes a result.
    pub fn cpu_with_threads(threads: usize) -> Self {
        Self(Kind::Cpu { threads: threads.max(1) })
    }

    /// A GPU, counted from 0, in its primary context.
    ///
    /// The error says what is missing: the driver, the GPU, or an NVRTC that suits both.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Ok(Self(Kind::Cuda(Arc::new(Context::new(ordinal)?))))
    }

    /// Whether it is a GPU.
    pub fn is_cuda(&self) -> bool {
        self.context().is_some()
    }

    /// A new buffer with a copy of the data.
    pub fn upload<T: Element>(&self, data: &[T]) -> Result<Buffer> {
        let mut buffer = self.zeros(T::DTYPE, data.len())?;
        buffer.memory.write(0, data, self.setup_stream())?;
        self.finish_setup()?;
        Ok(buffer)
    }

    /// A new buffer of zeros.
    pub fn zeros(&self, dtype: DType, len: usize) -> Result<Buffer> {
        Ok(Buffer { memory: Memory::new(self, len.saturating_mul(dtype.size()))?, device: self.id(), dtype, len })
    }

    /// Waits until the device has ended all its work.
    pub fn synchronize(&self) -> Result<()> {
        self.context().map_or(Ok(()), |context| context.synchronize())
    }

    /// The stream for filling new memory. Unlike the default stream, it disturbs no graph capture.
    pub(crate) fn setup_stream(&self) -> Stream {
        self.context().map_or(0, |context| context.setup)
    }

    /// Waits for that stream, after which the memory may be used on any other.
    pub(crate) fn finish_setup(&self) -> Result<()> {
        self.context().map_or(Ok(()), |context| context.finish_setup())
    }

    pub(crate) fn context(&self) -> Option<&Arc<Context>> {
        if let Kind::Cuda(context) = &self.0 { Some(context) } else { None }
    }

    pub(crate) fn threads(&self) -> usize {
        if let Kind::Cpu { threads } = self.0 { threads } else { 1 }
    }

    pub(crate) fn id(&self) -> DeviceId {
        DeviceId(self.context().map(|context| context.ordinal))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Cpu { threads: 1 } => write!(f, "cpu ({}, 1 thread)", Isa::best()),
            Kind::Cpu { threads } => write!(f, "cpu ({}, {threads} threads)", Isa::best()),
            Kind::Cuda(context) => write!(f, "{} ({context})", self.id()),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An address space: the host's, or a GPU's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceId(Option<usize>);

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(ordinal) => write!(f, "cuda:{ordinal}"),
            None => f.write_str("cpu"),
        }
    }
}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

/// `f32`, [`half::bf16`] or [`half::f16`].
pub trait Element: Copy + sealed::Sealed {
    /// The same type, as a value.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty = $dtype:ident),+) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(f32 = F32, bf16 = BF16, f16 = F16);

/// Elements in a device's memory.
pub struct Buffer {
    pub(crate) memory: Memory,
    pub(crate) device: DeviceId,
    dtype: DType,
    len: usize,
}

impl Buffer {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of its first element on its device, for other kernels and for [`RawParam`](crate::RawParam).
    pub fn address(&self) -> u64 {
        self.memory.address()
    }

    /// Replaces all its elements.
    pub fn write<T: Element>(&mut self, data: &[T]) -> Result<()> {
        self.require(T::DTYPE, data.len())?;
        self.memory.write(0, data, 0)
    }

    /// Copies its elements to the host, after any queued work.
    pub fn read<T: Element>(&self) -> Result<Vec<T>> {
        self.require(T::DTYPE, self.len)?;
        self.memory.read(0, self.len)
    }

    fn require(&self, dtype: DType, len: usize) -> Result<()> {
        if (dtype, len) != (self.dtype, self.len) {
            bail!(Parameter, "the buffer holds {} {} elements, not {len} {dtype} elements", self.len, self.dtype);
        }
        Ok(())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} {} on {})", self.len, self.dtype, self.device)
    }
}
