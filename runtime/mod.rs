//! Runs plans.
//!
//! Each module builds on those before it: `files` writes safely, `device` has the hardware and its memory, `layout`
//! says where bytes lie, `exec` runs a plan, `offload` does so on the host for a device, `checkpoint` is the file format,
//! `optimizer` is the public interface, `embed` serves frameworks, `verify` checks a step and `bench` times it.

pub mod bench;
pub mod checkpoint;
pub mod device;
pub mod embed;
pub mod exec;
pub mod files;
pub mod layout;
pub mod offload;
mod optimizer;
pub mod verify;

pub use checkpoint::Checkpoint;
pub use device::{Buffer, Device, Element};
pub use optimizer::Optimizer;
pub use optimizer::builder::OptimizerBuilder;
pub use optimizer::param::{Param, RawParam};
pub use optimizer::ranks::{Partials, Transfers};
pub use optimizer::stats::Stats;
