//! The tile interpreter: runs a loop one operation at a time on tiles that stay in the first-level cache.

use std::ops::Range;

use super::TILING;
use super::kernels::{self, Entry, Partial, Tile};
use super::simd::{Isa, prefetch};
use crate::compiler::back::tiles::{self, Register, TileProgram};
use crate::compiler::ir::{Array, GROUP, Level};
use crate::compiler::plan::{Fold, Location, Loop, Source};
use crate::runtime::geometry::Piece;
use crate::runtime::view::View;

/// Elements in a tile: enough to pay for an operation's dispatch, and few enough that memory is asked
/// for something new all the time.
const TILE: usize = 128;
/// The same for a loop that only reduces a single array, and has less to do for each element.
const LONG_TILE: usize = 512;
/// How many tiles ahead memory is asked for.
const AHEAD: usize = 3;
const CACHE_LINE: usize = 64;

/// A loop, ready to run.
pub struct Code {
    guard: Source,
    keys: Vec<Source>,
    folds: Vec<Fold>,
    arrays: Vec<usize>,
    program: TileProgram,
    /// The kernel of each operation, and the stream that is prefetched before it.
    entries: Vec<(Entry, Range<usize>)>,
    /// The array, the part and the entry size of each stream that is worth prefetching.
    streams: Vec<(usize, usize, usize)>,
    /// The registers that lie in arrays, and so move from tile to tile.
    moving: Vec<usize>,
    tile: usize,
}

impl Code {
    pub fn new(code: &Loop, arrays: &[Array], isa: Isa) -> Self {
        let parts = |array: usize| {
            let format = arrays[array].format;
            let sizes = format.sizes().into_iter().enumerate().take(if format.is_grouped() { 1 } else { 2 });
            sizes.filter(|&(_, size)| size > 0).map(move |(part, size)| (array, part, size))
        };
        let program = tiles::compile(code, arrays);
        let streams: Vec<_> = code.arrays().into_iter().flat_map(parts).collect();
        // The operations share the streams out, which keeps the requests evenly spread.
        let share = |op: usize| (op * streams.len()).div_ceil(program.ops.len());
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
            tile: if code.puts.is_empty() && streams.len() == 1 { LONG_TILE } else { TILE },
            streams,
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
        let Self { registers, parts, uniforms, keys, partials, .. } = self;
        Tile { registers, parts, uniforms, keys, partials, start: piece.start, group: piece.group, length: 0 }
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
            let end = piece.start + piece.length;
            while tile.start < end {
                tile.length = code.tile.min(end - tile.start);
                for (op, (entry, streams)) in code.program.ops.iter().zip(&code.entries) {
                    for &(array, part, size) in &code.streams[streams.clone()] {
                        let ahead = tile.parts[array][part] as usize + (tile.start + AHEAD * code.tile) * size;
                        (0..(size * tile.length).div_ceil(CACHE_LINE))
                            .for_each(|line| prefetch(ahead + line * CACHE_LINE));
                    }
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
