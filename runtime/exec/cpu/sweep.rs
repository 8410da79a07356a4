//! Interprets a sweep, one instruction at a time for a batch of items.

use super::TILING;
use super::kernels::apply;
use crate::compiler::ir::{Cover, Input, Level, Prim, Reduction};
use crate::compiler::plan::{Named, Scalar, ScalarOperand};
use crate::runtime::exec::view::View;

/// A tensor, and the index of one of its items.
pub type Item = (usize, usize);

/// Makes room for a body's values.
pub fn fit(values: &mut Vec<f64>, body: &[Named<Scalar>]) {
    values.resize(values.len().max(body.len() * TILING.threads), 0.0);
}

/// Runs a body for some items. Below tensor level, they are all one tensor's.
///
/// # Safety
///
/// The body must be the tensors' own in the phase that is due, and the items this thread's alone.
pub unsafe fn run(
    view: View<'_>,
    body: &[Named<Scalar>],
    level: Level,
    mut items: impl Iterator<Item = Item>,
    values: &mut [f64],
) {
    let mut batch = [(0, 0); TILING.threads];
    while let count @ 1.. = batch.iter_mut().zip(&mut items).map(|(place, item)| *place = item).count() {
        // SAFETY: the caller's promise.
        unsafe { run_batch(view, body, level, &batch[..count], values) };
    }
}

fn is_uniform(values: &[f64]) -> bool {
    values.iter().all(|value| value.to_bits() == values[0].to_bits())
}

unsafe fn run_batch(view: View<'_>, body: &[Named<Scalar>], level: Level, items: &[Item], values: &mut [f64]) {
    let batch = items.len();
    for (at, step) in body.iter().enumerate() {
        let (earlier, rest) = values.split_at_mut(at * batch);
        let (out, of) = (&mut rest[..batch], |value: usize| &earlier[value * batch..][..batch]);
        let each = out.iter_mut().zip(items);
        match step.op {
            Scalar::Get(source) => {
                let varies = match source {
                    ScalarOperand::Const(_) | ScalarOperand::Cell(Level::Run, _) => false,
                    ScalarOperand::Input(Input::Setting(_)) => false,
                    ScalarOperand::Cell(Level::Block | Level::Row, _) => true,
                    _ => level == Level::Tensor,
                };
                if varies {
                    each.for_each(|(out, &(tensor, index))| *out = view.get(source, level, tensor, index));
                } else {
                    out.fill(view.get(source, level, items[0].0, 0));
                }
            }
            Scalar::Read(place) => {
                // SAFETY: the caller's promise.
                each.for_each(|(out, &(tensor, index))| *out = unsafe { view.read(place, tensor, index) });
            }
            Scalar::Gather(kind, from, cell, cover) => {
                for (out, &(tensor, index)) in each {
                    let range = match from {
                        Level::Tensor => 0..view.records().len(),
                        Level::Element if cover == Cover::Active && !view.is_active(tensor) => 0..0,
                        _ if level == Level::Tensor => 0..view.records()[tensor].items[from as usize] as usize,
                        _ => view.records()[tensor].children(level, index, from),
                    };
                    // SAFETY: these are cells of the item's children, which an earlier phase wrote.
                    let children =
                        unsafe { std::slice::from_raw_parts(view.cell(from, cell, tensor, range.start), range.len()) };
                    *out = children.iter().fold(0.0, |result, &value| kind.step(result, value));
                }
            }
            // Tensors mostly have the same betas and counts, and so the same bias corrections.
            Scalar::Apply(Prim::Pow, ref operands) if operands.iter().all(|&n| is_uniform(of(n))) => {
                out.fill(Prim::Pow.f64(of(operands[0])[0], of(operands[1])[0], 0.0));
            }
            Scalar::Apply(prim, ref operands) => {
                let operands = [0, 1, 2].map(|n| of(*operands.get(n).unwrap_or(&operands[0])));
                apply(
                    prim,
                    out,
                    operands,
                    #[inline(always)]
                    |prim, a, b, c| prim.f64(a, b, c),
                );
            }
            Scalar::Save(cell, value) => {
                for (&(tensor, index), &value) in items.iter().zip(of(value)) {
                    // SAFETY: it is the item's own cell.
                    unsafe { *view.cell(level, cell, tensor, index) = value };
                }
            }
            Scalar::Post(slots, value) => {
                for (&(tensor, index), &value) in items.iter().zip(of(value)) {
                    for slot in 0..slots.count {
                        let is_own = slots.count == 1 || slot == view.records()[tensor].rank as usize;
                        // SAFETY: it is the item's own entry.
                        unsafe {
                            *view.shared(slots.start, level, slot, tensor, index) = if is_own { value } else { 0.0 }
                        };
                    }
                }
            }
            Scalar::Collect(slots) => each.for_each(|(out, &(tensor, index))| {
                // SAFETY: as above.
                let slot = |slot| unsafe { *view.shared(slots.start, level, slot, tensor, index) };
                *out = (0..slots.count).map(slot).reduce(|a, b| Reduction::AbsMax.step(a.abs(), b)).unwrap_or(0.0);
            }),
            Scalar::Write(place, value) => {
                for (&(tensor, index), &value) in items.iter().zip(of(value)) {
                    // SAFETY: the caller's promise.
                    unsafe { view.write(place, tensor, index, value) };
                }
            }
        }
    }
}
