//! A stand-in for libcuda that interprets PTX, so that tests can run the real CUDA path without a GPU.
//!
//! Loading a module runs `parse`, then `decode`, which makes a `kernel` out of the operations of `arithmetic` and
//! `float`. A launch hands it to `schedule`, which gives turns to each `warp`, whose accesses `memory` checks.
//! `driver` is the C interface, and `control` holds the settings and counters.

mod arithmetic;
mod control;
mod decode;
mod driver;
mod fault;
mod float;
mod kernel;
mod memory;
mod opcode;
mod parse;
mod schedule;
#[cfg(test)]
mod tests;
mod warp;
