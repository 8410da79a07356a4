//! Runs a plan on a CUDA GPU. The driver and NVRTC are loaded when first needed, so the crate builds
//! and runs without either.

mod cache;
mod driver;
mod kernel;
mod library;
mod locate;
mod nvrtc;

pub use driver::{Context, Function, Module};
pub(super) use kernel::Kernel;
pub use nvrtc::{Compiled, Nvrtc, Usage};
