//! Interprets a sweep, one instruction at a time for a batch of items.

use std::slice::from_raw_parts;

use super::TILING;
use super::kernels::apply;
use crate::compiler::ir::{Cover, Input, Level, Place, Prim, Reduction};
use crate::compiler::plan::{Named, Scalar, ScalarOperand};
use crate::runtime::exec::view::View;

/// A tensor, and the index of one of its items.
pub type Item = (usize, usize);

/// Makes room for a body's values.
pub fn fit(values: &mut Vec<f64>, body: &[Named<Scalar>]) {
    values.resize(values.len().max(body.len() * TILING.threads), 0.0);
}

/// Runs a body for some items. Below tensor level, they follow one another in one tensor.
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

fn has_one_piece_each(view: View<'_>, level: Level, tensor: usize) -> bool {
    let items = view.records()[tensor].items;
    level == Level::Row && view.is_active(tensor) && items[Level::Row as usize] == items[Level::Element as usize]
}

unsafe fn run_batch(view: View<'_>, body: &[Named<Scalar>], level: Level, items: &[Item], values: &mut [f64]) {
    let batch = items.len();
    let write = |place: Place, values: &[f64]| {
        for (&(tensor, index), &value) in items.iter().zip(values) {
            // SAFETY: the caller's promise.
            unsafe { view.write(place, tensor, index, value) };
        }
    };
    // Such items have their cells side by side.
    let (are_adjacent, cells) = (level > Level::Tensor, |cell| view.cell(level, cell, items[0].0, items[0].1));
    for (at, step) in body.iter().enumerate() {
        let (earlier, rest) = values.split_at_mut(at * batch);
        let (out, of) = (&mut rest[..batch], |value: usize| &earlier[value * batch..][..batch]);
        let each = out.iter_mut().zip(items);
        match step.op {
            // SAFETY: they are the items' own cells.
            Scalar::Get(ScalarOperand::Cell(of, cell)) if are_adjacent && of == level => unsafe {
                out.as_mut_ptr().copy_from_nonoverlapping(cells(cell), batch);
            },
            // SAFETY: as above.
            Scalar::Save(cell, value) if are_adjacent => unsafe {
                cells(cell).copy_from_nonoverlapping(of(value).as_ptr(), batch);
            },
            Scalar::Get(source) => {
                let varies = match source {
                    ScalarOperand::Const(_) | ScalarOperand::Cell(Level::Run, _) => false,
                    ScalarOperand::Input(Input::Setting(_)) => false,
                    ScalarOperand::Cell(Level::Block | Level::Row | Level::Column, _) => true,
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
            // Each item is one piece, as a row usually is.
            Scalar::Gather(kind, Level::Element, cell, _)
                if are_adjacent && has_one_piece_each(view, level, items[0].0) =>
            {
                // SAFETY: these are the cells of the items' pieces, which an earlier phase wrote.
                let pieces = unsafe { from_raw_parts(view.cell(Level::Element, cell, items[0].0, items[0].1), batch) };
                out.iter_mut().zip(pieces).for_each(|(out, &value)| *out = kind.step(0.0, value));
            }
            Scalar::Gather(kind, from, cell, cover) => {
                for (out, &(tensor, index)) in each {
                    let range = match from {
                        Level::Tensor => 0..view.records().len(),
                        Level::Element if cover == Cover::Active && !view.is_active(tensor) => 0..0,
                        _ => view.children(tensor, level, index, from),
                    };
                    // SAFETY: these are cells of the item's children, which an earlier phase wrote.
                    let children = unsafe { from_raw_parts(view.cell(from, cell, tensor, range.start), range.len()) };
                    *out = children.iter().fold(0.0, |result, &value| kind.step(result, value));
                }
            }
            Scalar::GatherStrips(kind, array, cover) => {
                for (out, &(tensor, index)) in each {
                    let (record, partials) = (&view.records()[tensor], view.parts(tensor, array)[0] as *const f64);
                    let (columns, per_job) = (record.segment as usize, record.pieces_per_job as usize);
                    // An empty shard has the columns, and no segment.
                    let pieces = match index.checked_div(columns) {
                        Some(block) => view.children(tensor, Level::Block, block, Level::Element),
                        None => 0..0,
                    };
                    let has_any = !pieces.is_empty() && (cover == Cover::All || view.is_active(tensor));
                    let jobs = if has_any { pieces.start / per_job..pieces.end.div_ceil(per_job) } else { 0..0 };
                    // SAFETY: these are the strips of the item's block, which an earlier pass wrote.
                    *out = jobs
                        .fold(0.0, |result, job| kind.step(result, unsafe { *partials.add(job * columns + index) }));
                }
            }
            Scalar::Size(dim) => each.for_each(|(out, &(tensor, index))| {
                let extents = view.extents(tensor).expect("a plan that asks for sizes has extents");
                let rows = extents[index + 1].row - extents[index].row;
                *out = dim.of([rows as usize, extents[index].columns as usize]) as f64;
            }),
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
            Scalar::Write(place, value) => write(place, of(value)),
            Scalar::Spread(array, value) => write(Place::Array(array), of(value)),
        }
    }
}
