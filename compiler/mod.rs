//! From text to code, one way: [`front`] checks a recipe into the [`ir`], [`plan`] cuts that into
//! phases, and [`back`] prints the plan for a target. Nothing here knows of devices or memory.

#![forbid(unsafe_code)]

pub mod back;
pub mod front;
pub mod ir;
pub mod plan;
