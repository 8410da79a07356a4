//! What the unfused baselines of `recipe bench` do differently from the fused step.
//!
//! They stand for an ordinary mixed-precision pipeline, which writes each stage's result to memory and keeps its
//! master weights in an fp32 copy. All else is the fused step's lowering, which keeps the comparison fair.

use super::Lowering;
use crate::compiler::ir::{Array, Format, Fusion, Id, Level, Op, Role, Turn, Update};

/// In a baseline, replaces the parameter's remainder with an fp32 copy.
pub fn add_master_copy(arrays: &mut Vec<Array>, fusion: Fusion) {
    if let Format::Split16(dtype) | Format::Split8(dtype) = arrays[Array::PARAM].format
        && fusion != Fusion::Fused
    {
        arrays[Array::PARAM].format = Format::Plain(dtype);
        arrays.push(Array::of_elements("master copy", Format::F32, Role::MasterCopy));
    }
}

impl Lowering<'_> {
    /// Ends a stage of a baseline, which takes the value through memory.
    pub(super) fn stage(&mut self, value: Id) -> Id {
        let node = self.graph[value].clone();
        let is_stage = self.fusion != Fusion::Fused && node.level == Level::Element && !matches!(node.op, Op::Keep(_));
        if is_stage { self.graph.insert(Op::Keep(value), Level::Element, node.variant) } else { value }
    }

    /// The array that holds the weights at master precision.
    pub(super) fn weights(&self, variant: usize) -> usize {
        self.variants[variant].arrays.iter().position(|array| array.role == Role::MasterCopy).unwrap_or(Array::PARAM)
    }

    /// Fills the master copy, if there is one, before a tensor's first update, and casts it back after each.
    pub(super) fn copy_masters(&mut self, variant: usize, is_updated: Id) {
        let copy = self.weights(variant);
        if copy == Array::PARAM {
            return;
        }
        let fresh = self.fresh(variant);
        for (turn, guard, from, to) in
            [(Turn::Before, fresh, Array::PARAM, copy), (Turn::After, is_updated, copy, Array::PARAM)]
        {
            let value = self.read(variant, from);
            let stores = vec![self.store(variant, to, value)];
            self.variants[variant].updates.push(Update { turn, guard, stores, watch: None });
        }
    }
}
