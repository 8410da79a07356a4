//! Reads where a tensor's elements lie, without linking to torch.
//!
//! LibTorch's stable C interface answers in a few nanoseconds, and touches no reference count. Where it cannot be
//! found, the tensor's Python methods give the same answers.

use std::mem::transmute;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;
use pyo3::{ffi, intern};
use smallvec::SmallVec;

/// It takes an `at::Tensor*`, and gives 0 on success.
type Getter<T> = unsafe extern "C" fn(*const usize, *mut T) -> i32;

/// `c10::Layout::Strided`
const STRIDED: i32 = 0;

/// The functions of `aoti_torch/c/shim.h` that describe a tensor.
struct Shim {
    class: Py<PyType>,
    /// Where the `at::Tensor` lies in an object of that class.
    offset: usize,
    layout: Getter<i32>,
    address: Getter<u64>,
    ndim: Getter<i64>,
    lists: [Getter<*const i64>; 2],
    /// The type, the kind of device and its index.
    keys: [Getter<i32>; 3],
    /// Only later versions have it.
    is_negated: Option<Getter<bool>>,
}

static SHIM: PyOnceLock<Option<Shim>> = PyOnceLock::new();

impl Shim {
    /// It is there from the first [`Layout::of`] on.
    fn get(py: Python<'_>) -> Option<&Self> {
        SHIM.get(py)?.as_ref()
    }

    fn find(py: Python<'_>) -> PyResult<Option<Self>> {
        let (symbols, torch) = (py.import("recipe_optim._torch.symbols")?, py.import("torch")?);
        let find = |name: &str| symbols.call_method1("address_of", (name,))?.extract::<usize>();
        let names = ["data_ptr", "dim", "sizes", "strides", "dtype", "device_type", "device_index", "layout"];
        let found = names.iter().map(|name| find(&format!("aoti_torch_get_{name}"))).collect::<PyResult<Vec<_>>>()?;
        let class = torch.getattr("_C")?.getattr("TensorBase")?.cast_into()?;
        let offset = payload_offset(&class, &torch.call_method0("Tensor")?)?;
        let (Some(offset), false) = (offset, found.contains(&0)) else { return Ok(None) };
        // SAFETY: these are the types in torch's headers, which its stable interface never changes.
        #[expect(clippy::missing_transmute_annotations, reason = "the fields have them")]
        Ok(Some(unsafe {
            Self {
                class: class.unbind(),
                offset,
                layout: transmute(found[7]),
                address: transmute(found[0]),
                ndim: transmute(found[1]),
                lists: transmute([found[2], found[3]]),
                keys: transmute([found[4], found[5], found[6]]),
                is_negated: transmute(find("torch_is_neg")?),
            }
        }))
    }

    #[inline(always)]
    fn handle<'a>(&self, object: &'a Bound<'_, PyAny>) -> Option<Handle<'a>> {
        // SAFETY: both are live, and an object of the class has that many bytes.
        unsafe {
            (ffi::PyObject_TypeCheck(object.as_ptr(), self.class.as_ptr().cast()) != 0)
                .then(|| Handle(&*object.as_ptr().byte_add(self.offset).cast()))
        }
    }
}

/// The `at::Tensor` within a Python tensor.
#[derive(Clone, Copy)]
struct Handle<'a>(&'a usize);

impl Handle<'_> {
    #[inline(always)]
    fn ask<T: Default>(self, getter: Getter<T>) -> Option<T> {
        let mut answer = T::default();
        // SAFETY: it lies in a live tensor, and the getters catch their exceptions.
        (unsafe { getter(self.0, &mut answer) } == 0).then_some(answer)
    }
}

/// An `at::Tensor` is one pointer, which Python knows as `_cdata`. This finds the word of an object that holds it.
fn payload_offset(class: &Bound<'_, PyType>, probe: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
    let (pointer, size): (usize, usize) =
        (probe.getattr("_cdata")?.extract()?, class.getattr("__basicsize__")?.extract()?);
    // SAFETY: an object has at least its base class's bytes.
    let words = unsafe { std::slice::from_raw_parts(probe.as_ptr().cast::<usize>(), size / size_of::<usize>()) };
    Ok(words.iter().position(|&word| word == pointer).map(|n| n * size_of::<usize>()))
}

/// Calls `look` with a dense tensor's address, keys for its type and device, its shape and its strides.
/// Any other object gives None.
#[inline(always)]
fn inspect<T>(tensor: &Bound<'_, PyAny>, look: impl FnOnce(u64, [i64; 2], &[i64], &[i64]) -> T) -> Option<T> {
    let py = tensor.py();
    if let Some(shim) = Shim::get(py) {
        // The other getters fail on a sparse tensor, and some versions of torch then print a stack trace.
        let tensor = shim.handle(tensor).filter(|tensor| tensor.ask(shim.layout) == Some(STRIDED))?;
        let (address, ndim) = (tensor.ask(shim.address)?, tensor.ask(shim.ndim)?);
        let list = |n: usize| match ndim {
            0 => Some(&[][..]),
            // SAFETY: it is the tensor's own list, which nothing changes while the interpreter is held.
            _ => Some(unsafe { std::slice::from_raw_parts(tensor.ask(shim.lists[n])?, ndim as usize) }),
        };
        let key = |n: usize| tensor.ask(shim.keys[n]).map(i64::from);
        return Some(look(address, [key(0)?, (key(1)? << 32) + key(2)?], list(0)?, list(1)?));
    }
    let call = |name| tensor.call_method0(name).ok();
    let shape: Vec<i64> = tensor.getattr(intern!(py, "shape")).ok()?.extract().ok()?;
    let strides: Vec<i64> = call(intern!(py, "stride"))?.extract().ok()?;
    let dtype = tensor.getattr(intern!(py, "dtype")).ok()?.as_ptr() as i64;
    let device = call(intern!(py, "get_device"))?.extract().ok()?;
    Some(look(call(intern!(py, "data_ptr"))?.extract().ok()?, [dtype, device], &shape, &strides))
}

/// The address of a tensor's `TensorImpl`, if that can be had quickly.
#[inline]
pub fn implementation(tensor: &Bound<'_, PyAny>) -> Option<usize> {
    Some(*Shim::get(tensor.py())?.handle(tensor)?.0)
}

/// A tensor's `is_neg()`.
pub fn is_negated(tensor: &Bound<'_, PyAny>) -> Option<bool> {
    match Shim::get(tensor.py()) {
        Some(shim @ &Shim { is_negated: Some(getter), .. }) => shim.handle(tensor)?.ask(getter),
        _ => tensor.call_method0(intern!(tensor.py(), "is_neg")).ok()?.is_truthy().ok(),
    }
}

/// All that decides which bytes are a tensor's elements, but for its address.
pub struct Layout {
    keys: [i64; 2],
    /// Each axis's length and stride. A matrix's lie within, which spares a check the wait for another cache line.
    axes: SmallVec<[[i64; 2]; 2]>,
}

impl Layout {
    /// A tensor's layout and address.
    pub fn of(tensor: &Bound<'_, PyAny>) -> PyResult<(Self, u64)> {
        SHIM.get_or_try_init(tensor.py(), || Shim::find(tensor.py()))?;
        let found = inspect(tensor, |address, keys, shape, strides| {
            (
                Self { keys, axes: shape.iter().zip(strides).map(|(&length, &stride)| [length, stride]).collect() },
                address,
            )
        });
        found.ok_or_else(|| crate::ParameterError::new_err("a tensor is not dense, or has no memory"))
    }

    /// The same with the type of another.
    pub fn with_type_of(self, other: &Self) -> Self {
        Self { keys: [other.keys[0], self.keys[1]], ..self }
    }

    /// The address of a tensor that has this layout.
    pub fn address(&self, tensor: &Bound<'_, PyAny>) -> Option<u64> {
        let found = inspect(tensor, |address, keys, shape, strides| {
            let same = |(own, (&length, &stride)): (&[i64; 2], (&i64, &i64))| {
                own[0] == length && (length < 2 || own[1] == stride)
            };
            let fits = keys == self.keys && shape.len() == self.axes.len();
            (fits && self.axes.iter().zip(shape.iter().zip(strides)).all(same)).then_some(address)
        });
        found.flatten()
    }
}
