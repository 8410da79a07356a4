//! The integration tests, in one binary so that they link once. `scripts/test` runs them all; plain
//! `cargo test` leaves out those that need CUDA.

mod allocations;
mod backends;
mod behaviour;
mod checkpoint;
mod cli;
mod codec;
mod compare;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod environment;
mod errors;
mod files;
mod format1;
mod fuzz;
mod globs;
mod grouped;
mod harness;
mod imports;
mod independent;
mod interpreter;
mod library;
mod machine_code;
mod matrices;
mod names;
mod offload;
mod plan;
mod random_rules;
mod ranks;
#[cfg(feature = "trainer")]
mod run;
mod sandbox;
mod soak;
mod spellings;
mod stand_in;
