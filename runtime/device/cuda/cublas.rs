//! Batched matrix products through cuBLAS, from one particular copy of it.

use std::ffi::{c_int, c_longlong, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use libloading::Library;

use super::driver::Context;
use super::locate;
use crate::Result;
use crate::compiler::ir::DType;
use crate::error::bail;
use crate::runtime::device::Stream;

type Handle = *mut c_void;
type Status = c_int;

/// `CUBLAS_DEFAULT_MATH`, which has no TF32, with `CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION`.
const MATH_MODE: c_int = 16;
/// `CUBLAS_COMPUTE_32F`, and its pedantic form, which no environment variable turns into TF32.
const COMPUTE: [c_int; 2] = [68, 69];
/// `CUBLAS_GEMM_DEFAULT`
const ALGORITHM: c_int = -1;

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)+) => {
        #[allow(non_snake_case, reason = "they have NVIDIA's names")]
        pub(super) struct Functions {
            $($name: unsafe extern "C" fn($($argument: $type),*) -> Status,)+
        }

        impl Functions {
            /// Looks them up, for the life of the process, or names the first that the library lacks.
            pub(super) fn of(library: Library) -> Result<Self, &'static str> {
                let library = std::mem::ManuallyDrop::new(library);
                // SAFETY: these are their types in `cublas_api.h`, and the library is never closed.
                Ok(unsafe { Self { $($name: *library.get(stringify!($name)).map_err(|_| stringify!($name))?,)+ } })
            }
        }
    };
}

functions! {
    fn cublasCreate_v2(handle: *mut Handle);
    fn cublasDestroy_v2(handle: Handle);
    fn cublasSetMathMode(handle: Handle, mode: c_int);
    fn cublasSetStream_v2(handle: Handle, stream: Stream);
    fn cublasSetWorkspace_v2(handle: Handle, workspace: u64, bytes: usize);
    fn cublasGemmStridedBatchedEx(
        handle: Handle, transa: c_int, transb: c_int, m: c_int, n: c_int, k: c_int, alpha: *const f32,
        a: u64, a_type: c_int, lda: c_int, a_stride: c_longlong, b: u64, b_type: c_int, ldb: c_int, b_stride: c_longlong,
        beta: *const f32, c: u64, c_type: c_int, ldc: c_int, c_stride: c_longlong, count: c_int, compute: c_int, algorithm: c_int
    );
}

/// Evenly spaced matrices that lie column by column, or whose transposes do.
#[derive(Clone, Copy, Debug)]
pub struct CublasMatrices {
    /// The first element.
    pub address: u64,
    /// The elements' type.
    pub dtype: DType,
    /// Whether it is the transposes that lie there.
    pub is_transposed: bool,
    /// Elements from one stored column to the next.
    pub leading: usize,
    /// Elements from one matrix to the next.
    pub stride: usize,
}

/// A handle for one GPU.
pub struct Cublas {
    context: Arc<Context>,
    functions: &'static Functions,
    handle: usize,
}

fn check(call: &str, status: Status) -> Result<()> {
    if status != 0 {
        bail!(Device, "cuBLAS's {call} failed with status {status}; `step.products = \"tiles\"` does without cuBLAS");
    }
    Ok(())
}

impl Cublas {
    /// The bytes of workspace that NVIDIA advises for Hopper. With a fixed one, results repeat and nothing is allocated.
    pub const WORKSPACE: usize = 32 << 20;

    /// The error says what is missing.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        static LOADED: OnceLock<Result<Functions>> = OnceLock::new();
        let functions = LOADED.get_or_init(|| locate::cublas(context.driver.0)).as_ref().map_err(Clone::clone)?;
        let mut handle = null_mut();
        // SAFETY: the call writes one handle.
        context.enter(|| check("cublasCreate", unsafe { (functions.cublasCreate_v2)(&mut handle) }))?;
        let cublas = Self { context: context.clone(), functions, handle: handle as usize };
        // SAFETY: the handle is live.
        check("cublasSetMathMode", unsafe { (functions.cublasSetMathMode)(handle, MATH_MODE) })?;
        Ok(cublas)
    }

    /// Whether it multiplies this type on this GPU.
    pub fn takes(&self, dtype: DType) -> bool {
        dtype != DType::BF16 || self.context.arch >= 80
    }

    /// Queues `c = alpha * (a @ b) + beta * c`, where `c` is `m` by `n` and the inner size is `k`.
    ///
    /// # Safety
    ///
    /// The matrices and the workspace must lie on this GPU, and the stream must be a live one of it.
    pub unsafe fn multiply(
        &self,
        [a, b, c]: [CublasMatrices; 3],
        sizes: [usize; 4],
        [alpha, beta]: [f32; 2],
        workspace: u64,
        stream: Stream,
    ) -> Result<()> {
        let (handle, functions, [m, n, k, count]) =
            (self.handle as Handle, self.functions, sizes.map(|size| size as c_int));
        let [(a_type, lda, a_stride), (b_type, ldb, b_stride), (c_type, ldc, c_stride)] = [a, b, c].map(|x| {
            // As in `cudaDataType`.
            let dtype = match x.dtype {
                DType::F32 => 0,
                DType::F16 => 2,
                DType::BF16 => 14,
            };
            (dtype, x.leading as c_int, x.stride as c_longlong)
        });
        let (transa, transb, compute) =
            (a.is_transposed.into(), b.is_transposed.into(), COMPUTE[usize::from(a.dtype == DType::F32)]);
        // SAFETY: the caller's promise. Setting the stream resets the workspace, so that comes second.
        self.context.enter(|| unsafe {
            check("cublasSetStream", (functions.cublasSetStream_v2)(handle, stream))?;
            check("cublasSetWorkspace", (functions.cublasSetWorkspace_v2)(handle, workspace, Self::WORKSPACE))?;
            #[rustfmt::skip]
            let status = (functions.cublasGemmStridedBatchedEx)(
                handle, transa, transb, m, n, k, &alpha, a.address, a_type, lda, a_stride, b.address, b_type, ldb, b_stride,
                &beta, c.address, c_type, ldc, c_stride, count, compute, ALGORITHM,
            );
            check("cublasGemmStridedBatchedEx", status)
        })
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        // SAFETY: this is the handle of `new`.
        let _ = self
            .context
            .enter(|| check("cublasDestroy", unsafe { (self.functions.cublasDestroy_v2)(self.handle as Handle) }));
    }
}
