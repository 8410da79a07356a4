//! The form of a loop for the rare pieces in which a factor [is wide](crate::compiler::ir::is_wide).

use crate::compiler::ir::Prim;
use crate::compiler::plan::{Arg, Instr, Loop, Named};

/// The loop with each factor applied in its [two parts](crate::compiler::ir::split_factor). Those are new
/// uniforms, in pairs after the loop's own, and each has the whole factor as its source.
pub fn with_split_factors(code: &Loop) -> Loop {
    let (factors, mut wide) = (code.factors(), Loop { instrs: vec![], ..code.clone() });
    wide.uniforms.extend(factors.iter().flat_map(|&n| [code.uniforms[n].clone(), code.uniforms[n].clone()]));
    let mut moved = Vec::new();
    for mut instr in code.instrs.iter().cloned() {
        let factor = code.factor(&instr.op).and_then(|factor| factors.iter().position(|&n| n == factor));
        if let Instr::Apply(_, args) = &mut instr.op {
            for arg in args.iter_mut() {
                if let Arg::Value(value) = arg {
                    *value = moved[*value];
                }
            }
            if let Some(shift) = factor.map(|n| code.uniforms.len() + 2 * n) {
                wide.instrs.push(Named { op: Instr::Apply(Prim::Mul, vec![args[0], Arg::Uniform(shift)]), name: None });
                (args[0], args[1]) = (Arg::Value(wide.instrs.len() - 1), Arg::Uniform(shift + 1));
            }
        }
        moved.push(wide.instrs.len());
        wide.instrs.push(instr);
    }
    wide.folds.iter_mut().for_each(|fold| fold.value = moved[fold.value]);
    wide.puts.iter_mut().for_each(|put| put.value = moved[put.value]);
    wide
}
