//! Interprets a sweep, one instruction at a time for a batch of items.

use std::ops::Range;

use super::TILING;
use crate::compiler::ir::{Level, Reduction};
use crate::compiler::plan::{Named, Scalar, Source};
use crate::runtime::view::View;

/// Makes room for a body's values.
pub fn fit(values: &mut Vec<f64>, body: &[Named<Scalar>]) {
    values.resize(values.len().max(body.len() * TILING.threads), 0.0);
}

/// Runs a body for some of a tensor's items.
///
/// # Safety
///
/// The body must be the tensor's own in the phase that is due, and the items this thread's alone.
pub unsafe fn run(
    view: View<'_>,
    body: &[Named<Scalar>],
    level: Level,
    tensor: usize,
    items: Range<usize>,
    values: &mut [f64],
) {
    let (batch, record) = (items.len(), &view.records()[tensor]);
    for (at, step) in body.iter().enumerate() {
        let (earlier, rest) = values.split_at_mut(at * batch);
        let (out, of) = (&mut rest[..batch], |value: usize| &earlier[value * batch..][..batch]);
        let each = out.iter_mut().zip(items.clone());
        match step.op {
            Scalar::Get(source @ Source::Cell(Level::Block | Level::Row, _)) => {
                each.for_each(|(out, index)| *out = view.get(source, level, tensor, index));
            }
            Scalar::Get(source) => out.fill(view.get(source, level, tensor, 0)),
            // SAFETY: the caller's promise.
            Scalar::Read(place) => each.for_each(|(out, index)| *out = unsafe { view.read(place, tensor, index) }),
            Scalar::Gather(kind, from, cell) => {
                for (out, index) in each {
                    let range = match from {
                        Level::Tensor => 0..view.records().len(),
                        Level::Element if !view.is_active(tensor) => 0..0,
                        _ => record.children(level, index, from),
                    };
                    // SAFETY: these are cells of the item's children, which an earlier phase wrote.
                    let children =
                        unsafe { std::slice::from_raw_parts(view.cell(from, cell, tensor, range.start), range.len()) };
                    *out = children.iter().fold(0.0, |result, &value| kind.step(result, value));
                }
            }
            Scalar::Apply(prim, ref operands) => {
                let [a, b, c] = [0, 1, 2].map(|n| of(*operands.get(n).unwrap_or(&operands[0])));
                (0..batch).for_each(|n| out[n] = prim.f64(a[n], b[n], c[n]));
            }
            // SAFETY: these are the items' own cells.
            Scalar::Save(cell, value) => unsafe {
                view.cell(level, cell, tensor, items.start).copy_from(of(value).as_ptr(), batch)
            },
            Scalar::Post(lanes, value) => {
                for lane in 0..lanes.count {
                    let to = view.shared(lanes.start, level, lane, tensor, items.start);
                    let is_own = lanes.count == 1 || lane == record.rank as usize;
                    // SAFETY: these are the items' own entries.
                    unsafe { if is_own { to.copy_from(of(value).as_ptr(), batch) } else { to.write_bytes(0, batch) } }
                }
            }
            Scalar::Collect(lanes) => each.for_each(|(out, index)| {
                // SAFETY: as above.
                let lane = |lane| unsafe { *view.shared(lanes.start, level, lane, tensor, index) };
                *out = (0..lanes.count).map(lane).reduce(|a, b| Reduction::AbsMax.step(a.abs(), b)).unwrap_or(0.0);
            }),
            Scalar::Write(place, value) => {
                // SAFETY: the caller's promise.
                items
                    .clone()
                    .zip(of(value))
                    .for_each(|(index, &value)| unsafe { view.write(place, tensor, index, value) });
            }
        }
    }
}
