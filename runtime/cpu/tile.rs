//! The tile interpreter: runs a loop one operation at a time on tiles that stay in the first-level cache.

use std::ops::Range;

use super::TILING;
use super::kernels::{self, Entry, Partial, STRIDE, Tile};
use super::simd::Isa;
use crate::compiler::back::tiles::{self, Addend, Register, Shape, TileOp, TileProgram};
use crate::compiler::ir::{Array, GROUP, Level};
use crate::compiler::plan::{Fold, Location, Loop, Source};
use crate::runtime::geometry::Piece;
use crate::runtime::view::View;

/// Elements in a tile: enough to pay for an operation's dispatch, and few enough that memory is asked
/// for something new all the time.
const TILE: usize = 256;
/// The same for a loop that only reduces a single array, and has less to do for each element.
const LONG_TILE: usize = 512;
const _: () = assert!(LONG_TILE <= 64 * super::simd::LANES, "a kernel keeps a bit for each vector of a tile");

/// A loop, ready to run.
pub struct Code {
    guard: Source,
    keys: Vec<Source>,
    folds: Vec<Fold>,
    arrays: Vec<usize>,
    program: TileProgram,
    /// The kernel of each operation, and the lines that it prefetches.
    entries: Vec<(Entry, Range<usize>)>,
    /// The array, the part, the offset and the entry size of each cache line of [`STRIDE`] elements.
    lines: Vec<[usize; 4]>,
    /// The registers that lie in arrays, and so move from tile to tile.
    moving: Vec<usize>,
    tile: usize,
}

impl Code {
    pub fn new(code: &Loop, arrays: &[Array], isa: Isa) -> Self {
        let parts = |array: usize| {
            let format = arrays[array].format;
            let sizes = format.sizes().into_iter().enumerate().take(if format.is_grouped() { 1 } else { 2 });
            sizes.flat_map(move |(part, size)| (0..size).map(move |line| [array, part, line * STRIDE, size]))
        };
        let program = tiles::compile(code, arrays);
        let lines: Vec<_> = code.arrays().into_iter().flat_map(parts).collect();
        // Memory is best asked while the divider is busy. Failing that, the operations share the lines out.
        let divides =
            program.ops.iter().position(|op| matches!(op, TileOp::Blend(.., Addend { shape: Shape::OverRoot, .. })));
        let share = |op: usize| match divides {
            Some(divides) => usize::from(op > divides) * lines.len(),
            None => (op * lines.len()).div_ceil(program.ops.len()),
        };
        let lies_in_array = |&x: &usize| matches!(program.registers[x], Register::Value(Location::Array(_)));
        Self {
            guard: code.guard,
            keys: code.keys.clone(),
            folds: code.folds.clone(),
            arrays: code.arrays(),
            entries: program
                .ops
                .iter()
                .enumerate()
                .map(|(n, op)| (kernels::choose(op, isa), share(n)..share(n + 1)))
                .collect(),
            moving: (0..program.registers.len()).filter(lies_in_array).collect(),
            tile: if code.puts.is_empty() && code.arrays().len() == 1 { LONG_TILE } else { TILE },
            lines,
            program,
        }
    }
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Room(#[expect(dead_code, reason = "it is reached through its address")] [f32; TILE]);

/// One thread's registers.
#[derive(Default)]
pub struct Scratch {
    room: Vec<Room>,
    registers: Vec<usize>,
    parts: Vec<[u64; 2]>,
    lines: Vec<(usize, usize)>,
    uniforms: Vec<f32>,
    keys: Vec<u32>,
    partials: Vec<Partial>,
}

impl Scratch {
    /// Makes room for a loop.
    pub fn fit(&mut self, code: &Code) {
        fn grow<T: Clone>(list: &mut Vec<T>, length: usize, value: T) {
            list.resize(list.len().max(length), value);
        }
        grow(&mut self.room, code.program.registers.len() * code.tile / TILE, Room([0.0; TILE]));
        grow(&mut self.registers, code.program.registers.len(), 0);
        grow(&mut self.parts, code.arrays.iter().max().map_or(0, |last| last + 1), [0; 2]);
        grow(&mut self.uniforms, code.program.uniforms.len(), 0.0);
        grow(&mut self.lines, code.lines.len(), (0, 0));
        grow(&mut self.keys, code.keys.len(), 0);
        grow(&mut self.partials, code.folds.len(), Partial::default());
    }

    /// Gets ready for a piece, and gives its first tile. Values of the whole tensor are only fetched
    /// for the `first` piece.
    fn prepare(
        &mut self,
        view: View<'_>,
        code: &Code,
        [tensor, index]: [usize; 2],
        first: bool,
        piece: Piece,
    ) -> Tile<'_> {
        let get = |source: Source| view.get(source, Level::Element, tensor, index);
        let is_new = |source: Source| first || matches!(source, Source::Cell(Level::Block | Level::Row, _));
        if first {
            self.keys.iter_mut().zip(&code.keys).for_each(|(key, &source)| *key = get(source) as u32);
            code.arrays.iter().for_each(|&array| self.parts[array] = view.parts(tensor, array));
            for (line, &[array, part, offset, size]) in self.lines.iter_mut().zip(&code.lines) {
                *line = (self.parts[array][part] as usize + offset, size);
            }
        }
        let uniforms = self.uniforms.iter_mut().zip(&code.program.uniforms);
        uniforms.filter(|(_, source)| is_new(**source)).for_each(|(uniform, &source)| *uniform = get(source) as f32);
        self.partials[..code.folds.len()].fill(Partial::default());
        let room = self.room.as_mut_ptr().cast::<f32>();
        for (x, (address, &register)) in self.registers.iter_mut().zip(&code.program.registers).enumerate() {
            let own = room.wrapping_add(x * code.tile);
            *address = own as usize;
            match register {
                Register::Value(Location::Array(array)) => *address = self.parts[array][0] as usize + 4 * piece.start,
                Register::Splat(uniform) if is_new(code.program.uniforms[uniform]) => {
                    // SAFETY: `fit` made a tile of room for each register.
                    unsafe { std::slice::from_raw_parts_mut(own, code.tile) }.fill(self.uniforms[uniform]);
                }
                _ => {}
            }
        }
        let Self { registers, parts, lines, uniforms, keys, partials, .. } = self;
        let (Piece { start, group, .. }, before) = (piece, view.records()[tensor].elements_before);
        Tile { registers, parts, uniforms, keys, partials, start, before, group, length: 0, lines }
    }
}

/// Runs loops on some of a tensor's pieces.
///
/// # Safety
///
/// The loops must be the tensor's own in the pass that is due, the pieces this thread's alone, and
/// the scratch fitted to the loops.
pub unsafe fn run(view: View<'_>, loops: &[Code], tensor: usize, pieces: Range<usize>, scratch: &mut Scratch) {
    for code in loops.iter().filter(|code| view.get(code.guard, Level::Tensor, tensor, 0) != 0.0) {
        for index in pieces.clone() {
            let piece = view.records()[tensor].piece(index, TILING.piece);
            let mut tile = scratch.prepare(view, code, [tensor, index], index == pieces.start, piece);
            let (end, lines) = (piece.start + piece.length, tile.lines);
            while tile.start < end {
                tile.length = code.tile.min(end - tile.start);
                for (op, (entry, share)) in code.program.ops.iter().zip(&code.entries) {
                    tile.lines = &lines[share.clone()];
                    // SAFETY: the tile lies within the piece, and the back end lets no operation set an operand.
                    unsafe { entry(op, &mut tile) };
                }
                code.moving.iter().for_each(|&x| tile.registers[x] += 4 * code.tile);
                (tile.start, tile.group) = (tile.start + code.tile, tile.group + code.tile / GROUP);
            }
            for (fold, &partial) in code.folds.iter().zip(&code.program.partials) {
                // SAFETY: it is this piece's own cell.
                unsafe {
                    *view.cell(Level::Element, fold.cell, tensor, index) = tile.partials[partial].result(fold.kind)
                };
            }
        }
    }
}
