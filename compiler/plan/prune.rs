//! Cuts a loop down to some of its results.

use super::{Arg, Fold, Instr, Loop, Named, Put};

impl Loop {
    /// The loop with these folds and stores, and just the instructions, uniforms and keys that they need.
    pub fn with_only(&self, mut folds: Vec<Fold>, mut puts: Vec<Put>) -> Self {
        let mut is_needed = vec![false; self.instrs.len()];
        folds
            .iter()
            .map(|fold| fold.value)
            .chain(puts.iter().map(|put| put.value))
            .for_each(|value| is_needed[value] = true);
        for at in (0..self.instrs.len()).rev() {
            if is_needed[at] {
                self.instrs[at].op.values().into_iter().for_each(|value| is_needed[value] = true);
            }
        }
        let position = |value: usize| is_needed[..value].iter().filter(|&&is_needed| is_needed).count();
        let (mut uniforms, mut keys, mut instrs) = (Vec::new(), Vec::new(), Vec::new());
        for (instr, _) in self.instrs.iter().zip(&is_needed).filter(|(_, is_needed)| **is_needed) {
            let mut arg = |arg: &Arg| match *arg {
                Arg::Value(value) => Arg::Value(position(value)),
                Arg::Uniform(uniform) => Arg::Uniform(listed(&mut uniforms, &self.uniforms[uniform])),
            };
            let op = match &instr.op {
                Instr::Apply(prim, args) => Instr::Apply(*prim, args.iter().map(&mut arg).collect()),
                Instr::Noise(key) => Instr::Noise(listed(&mut keys, &self.keys[*key])),
                Instr::Load(array) => Instr::Load(*array),
            };
            instrs.push(Named { op, name: instr.name.clone() });
        }

        folds.iter_mut().for_each(|fold| fold.value = position(fold.value));
        for put in &mut puts {
            (put.value, put.key) = (position(put.value), put.key.map(|key| listed(&mut keys, &self.keys[key])));
        }
        Self { uniforms, keys, instrs, folds, puts, ..*self }
    }
}

/// The position of an item in a list, which it joins if it is new.
fn listed<T: Clone + PartialEq>(list: &mut Vec<T>, item: &T) -> usize {
    list.iter().position(|known| known == item).unwrap_or_else(|| {
        list.push(item.clone());
        list.len() - 1
    })
}
