//! Decodes and encodes whole tensors, with the kernels that a step uses.

use super::ieee::Ieee;
use super::kernels::{self, HEAVY, Stream, TILE, Tile};
use crate::compiler::back::tiles::{Access, TileOp};
use crate::compiler::ir::Format;
use crate::runtime::device::isa::Isa;

/// Runs a load or a store on all of a tensor, whose f32 values are at `address`.
unsafe fn each_tile(isa: Isa, op: TileOp, parts: [u64; 2], address: usize, [elements, rows]: [usize; 2], key: u32) {
    let _ieee = Ieee::enter();
    let (kernel, row) = (kernels::choose(&op, isa), (elements / rows.max(1)).max(1));
    let (streams, parts, keys) = (&mut [Stream::default(); HEAVY], &[parts], &[key]);
    let mut tile = Tile { registers: &mut [0], parts, keys, row, streams, ..Tile::default() };
    while tile.advance(TILE, elements) {
        tile.registers[0] = address + 4 * tile.start;
        // SAFETY: the caller's promise.
        unsafe { kernel(&op, &mut tile) };
    }
}

/// Decodes a whole tensor.
///
/// # Safety
///
/// The parts must hold that many elements in this format, in that many rows.
pub unsafe fn decode_all(isa: Isa, format: Format, parts: [u64; 2], elements: usize, rows: usize) -> Vec<f32> {
    let (mut values, op) = (vec![0.0; elements], TileOp::Load(0, Access { array: 0, format, key: None }));
    // SAFETY: the caller's promise.
    unsafe { each_tile(isa, op, parts, values.as_mut_ptr() as usize, [elements, rows], 0) };
    values
}

/// Encodes a whole tensor.
///
/// # Safety
///
/// As for [`decode_all`], and nothing else may be using the parts.
pub unsafe fn encode_all(isa: Isa, format: Format, parts: [u64; 2], values: &[f32], rows: usize, key: u32) {
    let op = TileOp::Store(0, Access { array: 0, format, key: Some(0) });
    // SAFETY: the caller's promise, and a store only reads its register.
    unsafe { each_tile(isa, op, parts, values.as_ptr() as usize, [values.len(), rows], key) };
}
