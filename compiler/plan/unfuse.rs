//! The per-op baseline: every operation of a staged plan becomes a pass of its own.

use super::{Arg, Fold, Instr, Layout, Location, Loop, Named, Need, Phase, Plan, Put, assign};
use crate::compiler::ir::{Array, Domain, Format, Prim, Role};

pub fn split_loops(plan: &mut Plan) {
    let firsts: Vec<usize> = plan.layouts.iter().map(|layout| layout.arrays.len()).collect();
    plan.phases = split_phases(std::mem::take(&mut plan.phases), &mut plan.layouts, &firsts);
}

fn split_phases(phases: Vec<Phase>, layouts: &mut [Layout], firsts: &[usize]) -> Vec<Phase> {
    let mut all = Vec::new();
    for phase in phases {
        match phase {
            Phase::Pass(variants) => {
                let mut lists: Vec<Vec<Loop>> = Vec::new();
                for ((loops, layout), &first) in variants.iter().zip(layouts.iter_mut()).zip(firsts) {
                    lists.push(loops.iter().flat_map(|code| split(code, &mut layout.arrays, first)).collect());
                }
                let pass =
                    |n| Phase::Pass(lists.iter().map(|list| list.get(n).cloned().into_iter().collect()).collect());
                all.extend((0..lists.iter().map(Vec::len).max().unwrap_or(0)).map(pass));
            }
            Phase::Waves(phases) => all.push(Phase::Waves(split_phases(phases, layouts, firsts))),
            phase => all.push(phase),
        }
    }
    all
}

/// One loop for each operation. Temporary arrays start at `first`, and are added as needed.
fn split(code: &Loop, arrays: &mut Vec<Array>, first: usize) -> Vec<Loop> {
    let computes = |instr: &&Named<Instr>| !matches!(instr.op, Instr::Load(_));
    // The inf check shares the pass of the unscale, as it does in every framework.
    if code.seldom || code.domain != Domain::Block || code.instrs.iter().filter(computes).count() <= 1 {
        return vec![code.clone()];
    }
    let is_f32 = |array: &usize| arrays[*array].format == Format::F32;
    let need = |(at, instr): (usize, &Named<Instr>)| Need {
        operands: instr.op.values(),
        loads: if let Instr::Load(array) = instr.op { Some(array).filter(is_f32) } else { None },
        stores: code.puts.iter().filter(|put| put.value == at).map(|put| put.array).find(is_f32),
        in_place: true,
        outlives: code.puts.iter().any(|put| put.value == at) || code.folds.iter().any(|fold| fold.value == at),
    };
    let needs: Vec<Need> = code.instrs.iter().enumerate().map(need).collect();
    let home = |location| match location {
        Location::Array(array) => array,
        Location::Temporary(n) => first + n,
    };
    let homes: Vec<usize> = assign(&needs, true).into_iter().map(home).collect();
    while homes.iter().any(|&home| home >= arrays.len()) {
        arrays.push(Array::of_elements(format!("temporary {}", arrays.len()), Format::F32, Role::Temporary));
    }

    // A loop that loads the operands from their homes, and ends with the instruction.
    let single = |mut op: Instr| {
        let mut instrs: Vec<Instr> = Vec::new();
        if let Instr::Apply(_, args) = &mut op {
            for arg in args {
                let Arg::Value(value) = arg else { continue };
                let load = Instr::Load(homes[*value]);
                *value = instrs.iter().position(|known| *known == load).unwrap_or_else(|| {
                    instrs.push(load);
                    instrs.len() - 1
                });
            }
        }
        let instrs: Vec<_> = instrs.into_iter().chain([op]).map(|op| Named { op, name: None }).collect();
        (instrs.len() - 1, Loop { instrs, folds: vec![], puts: vec![], ..code.clone() })
    };
    let copy = |value| single(Instr::Apply(Prim::Copy, vec![Arg::Value(value)]));
    let mut loops = Vec::new();
    for (at, instr) in code.instrs.iter().enumerate().filter(|(at, _)| needs[*at].loads.is_none()) {
        let (value, part) = single(instr.op.clone());
        loops.push(Loop { puts: vec![Put { array: homes[at], value, key: None, limit: None }], ..part });
    }
    for fold in &code.folds {
        let (value, part) = copy(fold.value);
        loops.push(Loop { folds: vec![Fold { value, ..*fold }], ..part });
    }
    for put in code.puts.iter().filter(|put| homes[put.value] != put.array) {
        let (value, part) = copy(put.value);
        loops.push(Loop { puts: vec![Put { value, ..*put }], ..part });
    }
    loops
}
