//! Back ends. They print a plan for a target, and make no numerical decisions.

pub mod abi;
pub mod choices;
pub mod cuda;
pub mod tiles;
pub mod wide;
