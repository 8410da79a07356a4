//! Where bytes lie: how tensors are cut into jobs, what state each has, and the memory that holds it all.

pub mod footprint;
pub mod geometry;
pub(super) mod owners;
pub(super) mod parts;
pub(super) mod waves;
pub(super) mod workspace;
