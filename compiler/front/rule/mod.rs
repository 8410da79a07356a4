//! The rule language: its syntax tree, its parser, and the meaning of its expressions.

pub mod ast;
pub mod expr;
pub mod inline;
pub mod lint;
pub mod matrix;
pub mod parse;
mod reduce;
