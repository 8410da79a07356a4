//! A stand-in for libcuda that interprets PTX, so that tests can run the real CUDA path without a GPU.
//!
//! Loading a module runs `parse`, then `decode`, which makes a `kernel` out of the operations of `arithmetic` and
//! `float`. A `launch` hands it to `schedule`, which gives turns to each `warp`, whose accesses `memory` checks.
//! `driver` is the C interface, `control` holds the settings and counters, and `capture` the streams and graphs.
//! `cublas` stands in for the one product that the step asks of cuBLAS.

mod arithmetic;
mod capture;
mod control;
mod cublas;
mod decode;
mod driver;
mod fault;
mod float;
mod kernel;
mod launch;
mod memory;
mod opcode;
mod parse;
mod schedule;
#[cfg(test)]
mod tests;
mod warp;
