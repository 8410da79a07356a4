//! Specialises a loop for the usual case, in which every `if` whose condition holds for a whole tensor is false.
//!
//! A reset is such an `if`, and is seldom due. On a GPU it costs nothing. The CPU interpreter would pay a trip through
//! the cache for each of its operations, and could not update the state in place.

use crate::compiler::ir::{Level, Prim};
use crate::compiler::plan::{Arg, Instr, Loop, ScalarOperand};

/// Those conditions, if there are any, and the shorter loop for tensors in which they are all 0.
pub fn without_choices(code: &Loop) -> Option<(Vec<ScalarOperand>, Loop)> {
    let (mut conditions, mut plain) = (Vec::new(), code.clone());
    // What stands in for each instruction. A choice that is made stays as a copy, which a store may need.
    let mut stand_ins: Vec<Arg> = (0..code.instrs.len()).map(Arg::Value).collect();
    for (at, instr) in plain.instrs.iter_mut().enumerate() {
        let Instr::Apply(prim, args) = &mut instr.op else { continue };
        for arg in args.iter_mut() {
            if let Arg::Value(value) = *arg {
                *arg = stand_ins[value];
            }
        }
        let (Prim::Select, &[Arg::Uniform(condition), yes, no]) = (*prim, &args[..]) else { continue };
        stand_ins[at] = match code.uniforms[condition].op {
            ScalarOperand::Cell(Level::Block | Level::Row, _) => continue,
            ScalarOperand::Const(value) if value as f32 != 0.0 => yes,
            ScalarOperand::Const(_) => no,
            source => {
                conditions.push(source);
                no
            }
        };
        instr.op = Instr::Apply(Prim::Copy, vec![stand_ins[at]]);
    }
    conditions.dedup();
    (!conditions.is_empty()).then_some((conditions, plain))
}
