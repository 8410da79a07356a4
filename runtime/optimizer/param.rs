//! The memory that a caller lends to one step.

use std::marker::PhantomData;

use crate::Result;
use crate::compiler::front::Tensor;
use crate::compiler::ir::DType;
use crate::error::bail;
use crate::runtime::device::{Buffer, DeviceId, Element};

/// A parameter and, if it has one in this step, its gradient.
#[derive(Debug)]
pub struct Param<'a> {
    value: Lent,
    grad: Option<Lent>,
    borrow: PhantomData<&'a mut [u8]>,
}

/// The addresses of a parameter and its gradient, for [`Optimizer::step_raw`](crate::Optimizer::step_raw).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawParam {
    pub(crate) value: u64,
    pub(crate) grad: u64,
}

impl RawParam {
    /// The addresses of the two first elements, on the optimizer's device.
    pub fn new(value: u64, grad: Option<u64>) -> Self {
        Self { value, grad: grad.unwrap_or(0) }
    }

    /// Itself, if its addresses could be this tensor's.
    pub(crate) fn checked(self, Tensor { name, spec, .. }: &Tensor) -> Result<Self> {
        let is_aligned =
            self.value.is_multiple_of(spec.dtype.size() as u64) && self.grad.is_multiple_of(spec.grad.size() as u64);
        if (self.value == 0 || !is_aligned) && spec.elements() > 0 {
            bail!(Parameter, "an address of `{name}` is null, or no multiple of its element's size");
        }
        Ok(self)
    }
}

#[derive(Clone, Copy, Debug)]
struct Lent {
    address: u64,
    len: usize,
    dtype: DType,
    device: DeviceId,
}

impl Lent {
    fn host<T: Element>(data: *const T, len: usize) -> Self {
        Self { address: data as u64, len, dtype: T::DTYPE, device: DeviceId::default() }
    }

    fn buffer(buffer: &Buffer) -> Self {
        Self { address: buffer.address(), len: buffer.len(), dtype: buffer.dtype(), device: buffer.device }
    }

    fn check(&self, what: &str, tensor: &Tensor, dtype: DType, device: DeviceId) -> Result<u64> {
        let (name, len) = (&tensor.name, tensor.spec.elements());
        if self.device != device {
            bail!(Parameter, "{what} `{name}` is on {}, and the optimizer on {device}", self.device);
        }
        if (self.len, self.dtype) != (len, dtype) {
            bail!(
                Parameter,
                "{what} `{name}` has {} {} elements, and was declared with {len} {dtype}",
                self.len,
                self.dtype
            );
        }
        Ok(self.address)
    }
}

impl<'a> Param<'a> {
    /// Slices, for an optimizer on the CPU.
    pub fn slices<T: Element, G: Element>(value: &'a mut [T], grad: Option<&'a [G]>) -> Self {
        let grad = grad.map(|grad| Lent::host(grad.as_ptr(), grad.len()));
        Self { value: Lent::host(value.as_mut_ptr(), value.len()), grad, borrow: PhantomData }
    }

    /// Buffers on the optimizer's device.
    pub fn buffers(value: &'a mut Buffer, grad: Option<&'a Buffer>) -> Self {
        Self { value: Lent::buffer(value), grad: grad.map(Lent::buffer), borrow: PhantomData }
    }

    /// Its addresses, if it is what the tensor was declared to be.
    pub(crate) fn checked(&self, tensor: &Tensor, device: DeviceId) -> Result<RawParam> {
        let value = self.value.check("the parameter", tensor, tensor.spec.dtype, device)?;
        let grad = self.grad.map(|grad| grad.check("the gradient of", tensor, tensor.spec.grad, device));
        Ok(RawParam::new(value, grad.transpose()?))
    }
}
