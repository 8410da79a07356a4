//! The tile interpreter: runs a loop one operation at a time on tiles that stay in the first-level cache.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::TILING;
use super::codec::{self, Run};
use super::simd::{LANES, Simd, from_fn};
use crate::compiler::back::tiles::{self, Compute, Register, Term, TileOp, TileProgram};
use crate::compiler::ir::{Array, Format, GROUP, Level, Prim, Reduction, noise};
use crate::compiler::plan::{Fold, Location, Loop, Source};
use crate::runtime::geometry::Piece;
use crate::runtime::view::View;

/// Elements in a tile: enough to pay for an operation's dispatch, few enough that the memory system
/// is asked for something new every few dozen cycles.
const TILE: usize = 128;
/// How many elements ahead memory is asked for.
const AHEAD: usize = 3 * TILE;
const CACHE_LINE: usize = 64;
/// Independent sums in a reduction, which hide the latency of an addition.
const SUMS: usize = 32;

/// A loop, ready to run.
pub struct Code {
    guard: Source,
    keys: Vec<Source>,
    folds: Vec<Fold>,
    program: TileProgram,
    /// The array, the part and the entry size of each stream that is worth prefetching.
    streams: Vec<(usize, usize, usize)>,
    arrays: Vec<usize>,
}

impl Code {
    pub fn new(code: &Loop, arrays: &[Array]) -> Self {
        let parts = |array: usize| {
            let format = arrays[array].format;
            let sizes = format.sizes().into_iter().enumerate();
            sizes
                .filter(move |&(part, size)| size > 0 && (part == 0 || !format.is_grouped()))
                .map(move |(part, size)| (array, part, size))
        };
        Self {
            guard: code.guard,
            keys: code.keys.clone(),
            folds: code.folds.clone(),
            program: tiles::compile(code, arrays),
            streams: code.arrays().into_iter().flat_map(parts).collect(),
            arrays: code.arrays(),
        }
    }
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Tile([f32; TILE]);

/// A reduction under way. Element `n` of a tile goes to entry `n % SUMS`.
#[derive(Clone, Copy, Default)]
struct Partial {
    sums: [f64; SUMS],
    peaks: [u32; SUMS],
}

/// One thread's registers.
#[derive(Default)]
pub struct Scratch {
    tiles: Vec<Tile>,
    /// Each register's address at the start of the piece, and its bytes for each element after that.
    registers: Vec<(usize, usize)>,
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
        grow(&mut self.tiles, code.program.registers.len(), Tile([0.0; TILE]));
        grow(&mut self.registers, code.program.registers.len(), (0, 0));
        grow(&mut self.parts, code.arrays.iter().max().map_or(0, |last| last + 1), [0; 2]);
        grow(&mut self.uniforms, code.program.uniforms.len(), 0.0);
        grow(&mut self.keys, code.keys.len(), 0);
        grow(&mut self.partials, code.folds.len(), Partial::default());
    }

    /// Points the registers at a piece.
    #[inline(always)]
    fn prepare(&mut self, view: View<'_>, code: &Code, tensor: usize, index: usize, piece: Piece) {
        let get = |source: Source| view.get(source, Level::Element, tensor, index);
        self.uniforms
            .iter_mut()
            .zip(&code.program.uniforms)
            .for_each(|(uniform, &source)| *uniform = get(source) as f32);
        self.keys.iter_mut().zip(&code.keys).for_each(|(key, &source)| *key = get(source) as u32);
        self.partials[..code.folds.len()].fill(Partial::default());
        code.arrays.iter().for_each(|&array| self.parts[array] = view.parts(tensor, array));
        for ((address, tile), register) in self.registers.iter_mut().zip(&mut self.tiles).zip(&code.program.registers) {
            if let Register::Splat(uniform) = *register {
                tile.0.fill(self.uniforms[uniform]);
            }
            *address = match *register {
                Register::Value(Location::Array(array)) => (self.parts[array][0] as usize + 4 * piece.start, 4),
                _ => (tile.0.as_mut_ptr() as usize, 0),
            };
        }
    }
}

/// Runs loops on some of a tensor's pieces.
///
/// # Safety
///
/// The loops must be the tensor's own in the pass that is due, the pieces this thread's alone, and
/// the scratch fitted to the loops. The CPU must have `S`.
#[inline(always)]
pub unsafe fn run<S: Simd>(view: View<'_>, loops: &[Code], tensor: usize, pieces: Range<usize>, scratch: &mut Scratch) {
    for code in loops.iter().filter(|code| view.get(code.guard, Level::Tensor, tensor, 0) != 0.0) {
        for index in pieces.clone() {
            let piece = view.records()[tensor].piece(index, TILING.piece);
            scratch.prepare(view, code, tensor, index, piece);
            let whole = piece.length / TILE * TILE;
            // SAFETY: the caller's promise, and the tiles lie within the piece.
            unsafe {
                // Two copies, so that the usual one has loops of a known length.
                for offset in (0..whole).step_by(TILE) {
                    run_tile::<S>(code, scratch, piece, offset, TILE);
                }
                if whole < piece.length {
                    run_tile::<S>(code, scratch, piece, whole, piece.length % TILE);
                }
                for (fold, partial) in code.folds.iter().zip(&scratch.partials) {
                    *view.cell(Level::Element, fold.cell, tensor, index) = partial.result(fold.kind);
                }
            }
        }
    }
}

/// Sets `n` elements from those of the operands, any of which may be the same memory as `to`.
#[inline(always)]
unsafe fn map<const N: usize>(n: usize, to: *mut f32, from: [*mut f32; N], one: impl Fn([f32; N]) -> f32) {
    // SAFETY: the caller gives `n` elements at each pointer. A vector is read before it is written.
    unsafe {
        for at in (0..n / LANES).map(|vector| vector * LANES) {
            let operands: [[f32; LANES]; N] = from_fn(|operand| from[operand].add(at).cast::<[f32; LANES]>().read());
            to.add(at).cast::<[f32; LANES]>().write(from_fn(
                #[inline(always)]
                |lane| one(from_fn(|operand| operands[operand][lane])),
            ));
        }
        for at in n / LANES * LANES..n {
            to.add(at).write(one(from_fn(|operand| from[operand].add(at).read())));
        }
    }
}

#[inline(always)]
unsafe fn run_tile<S: Simd>(code: &Code, scratch: &mut Scratch, piece: Piece, offset: usize, n: usize) {
    let Scratch { registers, parts, uniforms, keys, partials, .. } = scratch;
    let register = |x: usize| (registers[x].0 + registers[x].1 * offset) as *mut f32;
    let start = piece.start + offset;
    let run = |array: usize, format: Format| Run::new(format, parts[array], start, piece.group + offset / GROUP);
    let prefetch = |&(array, part, size): &(usize, usize, usize)| {
        let ahead = parts[array][part] + ((start + AHEAD) * size) as u64;
        // SAFETY: the caller's promise of `S`.
        (0..size * TILE / CACHE_LINE).for_each(|line| unsafe { S::prefetch(ahead + (line * CACHE_LINE) as u64) });
    };
    // Each operation prefetches one stream, which keeps the requests evenly spread.
    let mut streams = code.streams.iter();
    for op in &code.program.ops {
        streams.next().into_iter().for_each(prefetch);
        // SAFETY: registers and runs have `n` elements here. Only `map` is given overlapping ones,
        // because an array that a register lies in is never decoded or encoded as well.
        unsafe {
            match *op {
                TileOp::Set(to, Compute::Load { array, format }) => {
                    codec::decode::<S>(format, run(array, format), from_raw_parts_mut(register(to), n));
                }
                TileOp::Set(to, Compute::Noise { key }) => {
                    let (key, values) = (keys[key], from_raw_parts_mut(register(to), n).iter_mut().enumerate());
                    values.for_each(|(at, value)| {
                        *value = codec::fraction(noise(key, (start as u32).wrapping_add(at as u32)))
                    });
                }
                TileOp::Set(to, Compute::Apply(prim, operands)) => {
                    apply(n, register(to), prim, from_fn(|k| register(operands[k])))
                }
                TileOp::Set(to, Compute::Scale(Term { x, by })) => {
                    let by = uniforms[by];
                    map(n, register(to), [register(x)], |[x]| x * by);
                }
                TileOp::Set(to, Compute::Sum { a, b }) => {
                    let (ka, kb) = (uniforms[a.by], uniforms[b.by]);
                    map(n, register(to), [register(a.x), register(b.x)], |[a, b]| a.mul_add(ka, b * kb));
                }
                TileOp::Set(to, Compute::SumProduct { a, b, c, by }) => {
                    let (ka, kb, kc, k) = (uniforms[a.by], uniforms[b.by], uniforms[c.by], uniforms[by]);
                    let operands = [register(a.x), register(b.x), register(c.x)];
                    map(n, register(to), operands, |[a, b, c]| a.mul_add(ka, (b * kb) * (c * kc) * k));
                }
                TileOp::Set(to, Compute::OverRoot { a, b, plus }) => {
                    let (ka, kb, plus) = (uniforms[a.by], uniforms[b.by], uniforms[plus]);
                    map(n, register(to), [register(a.x), register(b.x)], |[a, b]| a * ka / ((b * kb).sqrt() + plus));
                }
                TileOp::Fold { kind, x, n: fold } => {
                    partials[fold].take(kind, code.folds[fold].narrow, from_raw_parts(register(x), n))
                }
                TileOp::Store { array, format, x, key } => {
                    codec::encode::<S>(
                        format,
                        run(array, format),
                        from_raw_parts(register(x), n),
                        key.map_or(0, |key| keys[key]),
                    );
                }
            }
        }
    }
    streams.for_each(prefetch);
}

#[inline(always)]
unsafe fn apply(n: usize, to: *mut f32, prim: Prim, from: [*mut f32; 3]) {
    macro_rules! each {
        ($($name:ident)+) => {
            // SAFETY: the caller gives `n` elements at each pointer.
            unsafe {
                match prim {
                    $(Prim::$name => map(n, to, from, |[a, b, c]| Prim::$name.f32(a, b, c)),)+
                    // These are calls into the maths library, which gain nothing from a loop of their own.
                    _ => (0..n).for_each(|at| to.add(at).write(prim.f32(from[0].add(at).read(), from[1].add(at).read(), 0.0))),
                }
            }
        };
    }
    each!(Copy Add Mul Div Fma Sqrt Abs Floor Min Max Less AtMost Equal Select);
}

/// Takes values into lanes, element `n` into lane `n % SUMS`.
#[inline(always)]
fn spread<T: Copy>(mut lanes: [T; SUMS], values: &[f32], take: impl Fn(T, f32) -> T) -> [T; SUMS] {
    let (chunks, rest) = values.as_chunks::<SUMS>();
    for chunk in chunks {
        for lane in 0..SUMS {
            lanes[lane] = take(lanes[lane], chunk[lane]);
        }
    }
    for (lane, &value) in lanes.iter_mut().zip(rest) {
        *lane = take(*lane, value);
    }
    lanes
}

impl Partial {
    #[inline(always)]
    fn take(&mut self, kind: Reduction, narrow: bool, values: &[f32]) {
        match kind {
            Reduction::Sum => self.sums = spread(self.sums, values, |sum, x| sum + f64::from(x)),
            Reduction::SumSquares if narrow => {
                let squares = spread([0.0; SUMS], values, |sum: f32, x| x.mul_add(x, sum));
                self.sums = from_fn(|lane| self.sums[lane] + f64::from(squares[lane]));
            }
            Reduction::SumSquares => {
                self.sums = spread(self.sums, values, |sum, x| f64::from(x).mul_add(x.into(), sum))
            }
            Reduction::AbsMax => self.peaks = spread(self.peaks, values, |peak, x| peak.max(x.abs().to_bits())),
        }
    }

    #[inline(always)]
    fn result(&self, kind: Reduction) -> f64 {
        if kind == Reduction::AbsMax {
            return f32::from_bits(self.peaks.iter().fold(0, |peak, &lane| lane.max(peak))).into();
        }
        let quarters: [f64; 4] = from_fn(|lane| self.sums.iter().skip(lane).step_by(4).sum());
        quarters.iter().sum()
    }
}
