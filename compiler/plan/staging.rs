//! A plan for a step that is taken in stages, as offload takes it.

use super::{Arg, Instr, Loop, Named, Phase, Plan, Put, Scalar, ScalarOperand};
use crate::compiler::ir::{Array, Input, Level, Role};

impl Plan {
    /// The same step, with a last phase that stores the elements and does nothing else. All that a caller can ask of
    /// a step is then settled before any weight is written. Each variant also gains an array for its preview.
    pub fn staged(&self) -> Self {
        let (mut plan, mut stores) = (self.clone(), vec![Vec::new(); self.layouts.len()]);
        plan.phases.retain_mut(|phase| {
            let Phase::Pass(variants) = phase else { return true };
            for (loops, stores) in variants.iter_mut().zip(&mut stores) {
                stores.extend(loops.extract_if(.., |code| !code.puts.is_empty()));
            }
            variants.iter().any(|loops| !loops.is_empty())
        });
        plan.phases.push(Phase::Pass(stores));
        for layout in &mut plan.layouts {
            layout.arrays.push(Array::of_elements("preview", layout.arrays[Array::PARAM].format, Role::Preview));
        }
        plan
    }

    /// For each phase of a [staged](Self::staged) plan, one that can run on any tensors before the others have their
    /// gradients. They take the step to be applied, totals to be 0, and this rank to be the only one. Beyond the
    /// cells, they write only the new visible weights, into the preview's array.
    pub fn preview(&self) -> Vec<Phase> {
        let pass = |(loops, layout): (&Vec<Loop>, &super::Layout)| {
            let preview = |code: &Loop| match code.puts.iter().find(|put| put.array == Array::PARAM) {
                Some(put) => Some(with_only(code, Put { array: layout.arrays.len() - 1, limit: None, ..*put })),
                None => code.puts.is_empty().then(|| code.clone()),
            };
            loops.iter().filter_map(preview).collect()
        };
        let phase = |phase: &Phase| match phase {
            Phase::Pass(variants) => Phase::Pass(variants.iter().zip(&self.layouts).map(pass).collect()),
            Phase::Sweep(level, bodies) => {
                Phase::Sweep(*level, bodies.iter().map(|body| body.iter().map(assumed).collect()).collect())
            }
            Phase::Exchange(_) => Phase::Sweep(Level::Run, vec![]),
        };
        self.phases.iter().map(phase).collect()
    }
}

/// What a preview has in an instruction's place.
fn assumed(step: &Named<Scalar>) -> Named<Scalar> {
    let op = match step.op {
        Scalar::Get(ScalarOperand::Input(Input::Preview)) => Scalar::Get(ScalarOperand::Const(1.0)),
        Scalar::Gather(_, Level::Tensor, ..) | Scalar::Write(..) => Scalar::Get(ScalarOperand::Const(0.0)),
        ref op => op.clone(),
    };
    Named { op, name: None }
}

/// A loop with one store, and just the instructions, uniforms and keys that it needs.
fn with_only(code: &Loop, put: Put) -> Loop {
    let mut is_needed = vec![false; code.instrs.len()];
    is_needed[put.value] = true;
    for at in (0..code.instrs.len()).rev() {
        if is_needed[at] {
            code.instrs[at].op.values().into_iter().for_each(|value| is_needed[value] = true);
        }
    }
    let position = |value: usize| is_needed[..value].iter().filter(|&&is_needed| is_needed).count();
    let (mut uniforms, mut keys, mut instrs) = (Vec::new(), Vec::new(), Vec::new());
    for (instr, _) in code.instrs.iter().zip(&is_needed).filter(|(_, is_needed)| **is_needed) {
        let mut arg = |arg: &Arg| match *arg {
            Arg::Value(value) => Arg::Value(position(value)),
            Arg::Uniform(uniform) => Arg::Uniform(listed(&mut uniforms, &code.uniforms[uniform])),
        };
        let op = match &instr.op {
            Instr::Apply(prim, args) => Instr::Apply(*prim, args.iter().map(&mut arg).collect()),
            Instr::Noise(key) => Instr::Noise(listed(&mut keys, &code.keys[*key])),
            Instr::Load(array) => Instr::Load(*array),
        };
        instrs.push(Named { op, name: None });
    }
    let put = Put { value: position(put.value), key: put.key.map(|key| listed(&mut keys, &code.keys[key])), ..put };
    Loop { guard: code.guard, seldom: false, uniforms, keys, instrs, folds: vec![], puts: vec![put], watch: None }
}

/// Adds an item to a list, and gives its position.
fn listed<T: Clone>(list: &mut Vec<T>, item: &T) -> usize {
    list.push(item.clone());
    list.len() - 1
}
