//! The CUDA driver and NVRTC. They are loaded when first needed, so the crate builds and runs without either.

mod cache;
mod driver;
mod library;
mod locate;
mod nvrtc;
mod stream;

pub use driver::{Context, Function, Module};
pub use nvrtc::{CompiledModule, Nvrtc, Usage};
pub use stream::{CudaEvent, CudaStream};
