//! Compiles a training recipe into one fused optimizer step, for CUDA and the CPU.
//!
//! A [`Recipe`] names an optimizer, a precision, a loss scaler, a clip policy, a schedule and resets.
//! An [`Optimizer`] is that recipe compiled for one model on one [`Device`]. Its
//! [`step`](Optimizer::step) unscales, checks, clips and updates every parameter, or else changes nothing.
//!
//! ```
//! use half::f16;
//! use recipe::{DType, Optimizer, Param, ParamSpec, Recipe};
//!
//! let recipe = Recipe::load("adam_fp16")?.with("optimizer.lr", 0.05)?;
//! let specs = [ParamSpec::new("weight", &[4], DType::F16)];
//! let mut optimizer = Optimizer::builder(&recipe).steps(200).build(&specs)?;
//!
//! // Minimise (weight - 1)^2 / 2. The gradient is that of the scaled loss.
//! let mut weight = [f16::ZERO; 4];
//! for _ in 0..200 {
//!     let scale = optimizer.stats()?.scale as f32;
//!     let grad = weight.map(|w| f16::from_f32((w.to_f32() - 1.0) * scale));
//!     optimizer.step(&mut [Param::slices(&mut weight, Some(&grad))])?;
//! }
//! assert!((weight[0].to_f32() - 1.0).abs() < 0.01);
//! # Ok::<(), recipe::Error>(())
//! ```
//!
//! On a GPU, make a [`Device::cuda`] and lend [`Buffer`]s, or use [`Optimizer::step_raw`] for memory
//! that belongs to another library. [`Optimizer::checkpoint`] and [`Optimizer::restore`] stop and
//! resume a run.

#[cfg(feature = "cli")]
mod cli;
mod compiler;
mod error;
mod runtime;
#[cfg(feature = "trainer")]
mod trainer;

pub use compiler::front::{ParamSpec, Recipe};
pub use compiler::ir::DType;
pub use error::{Error, ErrorKind, Result};
pub use runtime::{
    Buffer, Checkpoint, Device, Element, Optimizer, OptimizerBuilder, Param, Partials, RawParam, Stats, Transfers,
};

/// For this project's own binary, Python package, tests and benchmarks. It is no part of the interface, and changes
/// without notice.
#[doc(hidden)]
pub mod internal {
    #[cfg(feature = "cli")]
    pub use crate::cli::main;
    pub use crate::compiler::{back, front, ir, plan};
    pub use crate::runtime::{bench, device, embed, exec, files, layout, offload, verify};
    #[cfg(feature = "trainer")]
    pub use crate::{cli::main_in_python, trainer::PythonHost};
}

/// Runs the manual's example.
#[cfg(doctest)]
#[doc = include_str!("docs/rust.md")]
struct Manual;
