//! The CUDA driver, NVRTC and cuBLAS. They are loaded when first needed, so the crate builds and runs without them.

mod cache;
mod cublas;
mod driver;
mod library;
mod locate;
mod nvrtc;
mod stream;

pub use cublas::{Cublas, CublasMatrices};
pub use driver::{Context, Function, Module};
pub use nvrtc::{CompiledModule, Nvrtc, Usage};
pub use stream::{CudaEvent, CudaStream};
