//! Reads torch's tensors without linking to it, and collects a step's gradients.

use std::ffi::{c_int, c_void};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCFunction, PyTuple};
use pyo3::{PyTraverseError, PyVisit, ffi, intern};
use recipe::RawParam;
use smallvec::SmallVec;

use crate::hints::Hints;

/// DLPack's `DLTensor`.
#[repr(C)]
struct DlTensor {
    data: u64,
    device: [i32; 2],
    ndim: i32,
    dtype: u32,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut DlTensor) -> c_int;

/// The start of DLPack's `DLPackExchangeAPI`.
#[repr(C)]
struct ExchangeApi {
    version: [u32; 2],
    others: [*const c_void; 4],
    describe: Option<Describe>,
}

/// DLPack's quick way to look at a tensor, if this torch has it.
fn describer(py: Python<'_>) -> Option<Describe> {
    static FOUND: PyOnceLock<Option<Describe>> = PyOnceLock::new();
    *FOUND.get_or_init(py, || {
        let tensor = py.import("torch").and_then(|torch| torch.getattr("Tensor")).ok()?;
        let capsule = tensor.getattr("__dlpack_c_exchange_api__").ok()?;
        // SAFETY: a capsule of this name holds a static table, which has this start in major version 1.
        unsafe {
            let api = ffi::PyCapsule_GetPointer(capsule.as_ptr(), c"dlpack_exchange_api".as_ptr());
            drop(PyErr::take(py));
            api.cast::<ExchangeApi>().as_ref().filter(|api| api.version[0] == 1)?.describe
        }
    })
}

/// Calls `look` with a dense tensor's address, keys for its type and device, its shape and its strides.
/// Any other tensor gives None.
fn inspect<T>(tensor: &Bound<'_, PyAny>, look: impl FnOnce(u64, [i64; 2], &[i64], &[i64]) -> T) -> Option<T> {
    let py = tensor.py();
    if let Some(describe) = describer(py) {
        // SAFETY: zeros are a valid `DlTensor`. The function takes any object, and on success points at
        // the tensor's own shape and strides, which nothing changes while the interpreter is held.
        unsafe {
            let mut found: DlTensor = std::mem::zeroed();
            if describe(tensor.as_ptr(), &mut found) != 0 {
                drop(PyErr::take(py));
                return None;
            }
            let list = |start: *const i64| match found.ndim {
                0 => Some(&[][..]),
                ndim => (!start.is_null()).then(|| std::slice::from_raw_parts(start, ndim as usize)),
            };
            let keys = [found.dtype.into(), (i64::from(found.device[0]) << 32) + i64::from(found.device[1])];
            return Some(look(found.data + found.byte_offset, keys, list(found.shape)?, list(found.strides)?));
        }
    }
    let call = |name| tensor.call_method0(name).ok();
    let shape: Vec<i64> = tensor.getattr(intern!(py, "shape")).ok()?.extract().ok()?;
    let strides: Vec<i64> = call(intern!(py, "stride"))?.extract().ok()?;
    let dtype = tensor.getattr(intern!(py, "dtype")).ok()?.as_ptr() as i64;
    let device = call(intern!(py, "get_device"))?.extract().ok()?;
    Some(look(call(intern!(py, "data_ptr"))?.extract().ok()?, [dtype, device], &shape, &strides))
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
        let found = inspect(tensor, |address, keys, shape, strides| {
            (
                Self { keys, axes: shape.iter().zip(strides).map(|(&length, &stride)| [length, stride]).collect() },
                address,
            )
        });
        found.ok_or_else(|| crate::ParameterError::new_err("a tensor is not dense, or has no memory"))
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

/// A parameter whose gradient is looked up at each step.
struct GradSource {
    position: usize,
    param: Py<PyAny>,
    value: u64,
    /// What a gradient must be like to be read where it lies.
    layout: Layout,
    /// A DTensor's placements.
    placements: Option<Py<PyAny>>,
}

/// The addresses that a step gets.
#[pyclass(module = "recipe_optim._native")]
pub struct Tensors {
    pub addresses: Vec<RawParam>,
    /// This step's gradients.
    pub held: Vec<Py<PyAny>>,
    sources: Vec<GradSource>,
    hints: Hints,
    /// The types of tensor that hold their own elements.
    plain: Py<PyTuple>,
}

impl GradSource {
    /// The address of a gradient that needs no staging.
    fn in_place(&self, grad: &Bound<'_, PyAny>, plain: &Bound<'_, PyTuple>) -> Option<u64> {
        let py = grad.py();
        let local = match &self.placements {
            None => grad.clone(),
            Some(placements) => {
                grad.getattr(intern!(py, "placements")).ok()?.eq(placements).ok()?.then_some(())?;
                grad.getattr(intern!(py, "_local_tensor")).ok()?
            }
        };
        plain.iter_borrowed().any(|kind| kind.as_ptr() == local.get_type_ptr().cast()).then_some(())?;
        // A negated view has the address and the layout of what it negates.
        (!is_negated(&local)?).then_some(())?;
        self.layout.address(&local).filter(|&address| address != self.value && !may_be_freed(&local, address))
    }
}

/// `is_neg()` of a plain tensor. Looking the method up and binding it would take longer than the call.
fn is_negated(tensor: &Bound<'_, PyAny>) -> Option<bool> {
    static FUNCTION: PyOnceLock<Option<ffi::PyCFunction>> = PyOnceLock::new();
    let (py, name) = (tensor.py(), intern!(tensor.py(), "is_neg"));
    let function = FUNCTION.get_or_init(py, || {
        let method = tensor.getattr(name).ok()?.cast_into::<PyCFunction>().ok()?;
        // SAFETY: it is a built-in function.
        unsafe {
            let is_plain_method = ffi::PyCFunction_GetFlags(method.as_ptr()) == ffi::METH_NOARGS
                && ffi::PyCFunction_GetSelf(method.as_ptr()) == tensor.as_ptr();
            ffi::PyCFunction_GetFunction(method.as_ptr()).filter(|_| is_plain_method)
        }
    });
    let answer = match function {
        // SAFETY: it is a method of every tensor, takes no arguments, and gives a new reference or an error.
        Some(call) => unsafe { Bound::from_owned_ptr_or_err(py, call(tensor.as_ptr(), std::ptr::null_mut())) },
        None => tensor.call_method0(name),
    };
    answer.ok()?.is_truthy().ok()
}

/// Once a storage is freed, a tensor's address is just its offset there. No storage holds a terabyte.
fn may_be_freed(tensor: &Bound<'_, PyAny>, address: u64) -> bool {
    let offset = || tensor.call_method0(intern!(tensor.py(), "storage_offset"))?.extract::<u64>();
    address < 1 << 40 && offset().is_ok_and(|offset| address <= 4 * offset)
}

#[pymethods]
impl Tensors {
    #[new]
    fn new(count: usize, plain: Py<PyTuple>) -> Self {
        Self {
            addresses: vec![RawParam::new(0, None); count],
            held: vec![],
            sources: vec![],
            hints: Hints::default(),
            plain,
        }
    }

    /// Gives a parameter's addresses. A gradient's is 0 if there is none.
    fn lend(&mut self, position: usize, value: u64, grad: u64) -> PyResult<()> {
        let slot = self.addresses.get_mut(position);
        *slot.ok_or_else(|| crate::ParameterError::new_err("no such position"))? = RawParam::new(value, Some(grad));
        Ok(())
    }

    /// From now on, `collect` lends `value` and this parameter's gradient. That must be laid out as
    /// `value` is, and have the type of `kind`.
    fn follow(
        &mut self,
        position: usize,
        param: Py<PyAny>,
        value: &Bound<'_, PyAny>,
        kind: &Bound<'_, PyAny>,
        placements: Option<Py<PyAny>>,
    ) -> PyResult<()> {
        let (mut layout, value) = Layout::of(value)?;
        layout.keys[0] = Layout::of(kind)?.0.keys[0];
        self.lend(position, value, 0)?;
        self.hints.push_tensor(param.bind(kind.py()));
        self.sources.push(GradSource { position, param, value, layout, placements });
        Ok(())
    }

    /// Lends the gradients that can be read where they lie, and gives the positions of the others. With `only`, it
    /// looks at the parameter in that position alone.
    #[pyo3(signature = (only = None))]
    fn collect(&mut self, py: Python<'_>, only: Option<usize>) -> PyResult<Vec<usize>> {
        let mut others = Vec::new();
        self.held.clear();
        let sources = match only {
            None => &self.sources[..],
            Some(position) => {
                let found = self.sources.binary_search_by_key(&position, |source| source.position);
                found.map_or(&[][..], |n| &self.sources[n..=n])
            }
        };
        for source in self.hints.along(sources) {
            let grad = source.param.bind(py).getattr(intern!(py, "grad"))?;
            let address = if grad.is_none() { Some(0) } else { source.in_place(&grad, self.plain.bind(py)) };
            if address.is_none() {
                others.push(source.position);
            }
            self.addresses[source.position] = RawParam::new(source.value, address);
            self.held.push(grad.unbind());
        }
        Ok(others)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.sources.iter().map(|source| &source.param).chain(&self.held).try_for_each(|object| visit.call(object))
    }

    fn __clear__(&mut self) {
        (self.sources, self.held) = (vec![], vec![]);
    }
}
