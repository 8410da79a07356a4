//! A plan for a step that is taken in stages, as offload takes it.

use super::{Loop, Named, Phase, Plan, Put, Scalar, ScalarOperand};
use crate::compiler::ir::{Array, Input, Level, Role};

impl Plan {
    /// The same step, with a last phase that stores the elements and does nothing else. All that a caller can ask of
    /// a step is then settled before any weight is written. Waves stay as they are. Each variant gains an
    /// array for its preview.
    pub fn staged(&self) -> Self {
        let (mut plan, mut stores) = (self.clone(), vec![Vec::new(); self.layouts.len()]);
        plan.phases.retain_mut(|phase| {
            let Phase::Pass(variants) = phase else { return true };
            for (loops, stores) in variants.iter_mut().zip(&mut stores) {
                stores.extend(loops.extract_if(.., |code| !code.puts.is_empty()));
            }
            variants.iter().any(|loops| !loops.is_empty())
        });
        plan.phases.extend(self.wave().is_none().then_some(Phase::Pass(stores)));
        for layout in &mut plan.layouts {
            layout.arrays.push(Array::of_elements("preview", layout.arrays[Array::PARAM].format, Role::Preview));
        }
        plan
    }

    /// For each phase of a [staged](Self::staged) plan, one that can run on any tensors before the others have their
    /// gradients. They take the step to be applied, totals to be 0, and this rank to be the only one. Beyond the
    /// cells, they write only the new visible weights, into the preview's array. Waves have no preview.
    pub fn preview(&self) -> Vec<Phase> {
        let pass = |(loops, layout): (&Vec<Loop>, &super::Layout)| {
            let preview = |code: &Loop| match code.puts.iter().find(|put| put.array == Array::PARAM) {
                Some(put) => {
                    let put = Put { array: layout.arrays.len() - 1, limit: None, ..*put };
                    Some(Loop { watch: None, ..code.with_only(vec![], vec![put]) })
                }
                None => code.puts.is_empty().then(|| code.clone()),
            };
            loops.iter().filter_map(preview).collect()
        };
        let phase = |phase: &Phase| match phase {
            Phase::Pass(variants) => Phase::Pass(variants.iter().zip(&self.layouts).map(pass).collect()),
            Phase::Sweep(level, bodies) => {
                Phase::Sweep(*level, bodies.iter().map(|body| body.iter().map(assumed).collect()).collect())
            }
            Phase::Exchange(_) | Phase::Products(_) | Phase::Waves(_) => Phase::Sweep(Level::Run, vec![]),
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
