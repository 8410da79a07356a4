//! The tile interpreter: runs a loop one operation at a time on tiles that stay in the first-level cache.

use std::ops::Range;

use super::TILING;
use super::kernels::{self, ENDLESS, HEAVY, KernelFn, Stream, TILE, Tile};
use super::reduce::Partial;
use crate::compiler::back::choices::without_choices;
use crate::compiler::back::tiles::{self, Register, TileOp, TileProgram};
use crate::compiler::back::wide::with_split_factors;
use crate::compiler::ir::{Array, DivergenceCheck, Domain, Level, Role, is_wide, split_factor};
use crate::compiler::plan::{self, Fold, Location, Loop, ScalarOperand};
use crate::runtime::device::isa::Isa;
use crate::runtime::exec::view::View;
use crate::runtime::layout::geometry::Piece;

/// [`TILE`] for a loop that only reduces a single array, and has less to do for each element.
const LONG_TILE: usize = 2048;
/// How many tiles ahead memory is asked for.
const AHEAD: usize = 2;

/// A loop, ready to run.
pub struct Code {
    guard: ScalarOperand,
    domain: Domain,
    keys: Vec<ScalarOperand>,
    folds: Vec<Fold>,
    arrays: Vec<usize>,
    /// The arrays with an entry for each column: values that it loads, and partial results.
    columns: Vec<usize>,
    partials: Vec<usize>,
    program: TileProgram,
    /// The kernel of each operation.
    kernels: Vec<KernelFn>,
    /// Each stream's place in [`Scratch::streams`], its array and part, and the size of its entries.
    streams: Vec<[usize; 4]>,
    /// The registers that lie in arrays, and so move from tile to tile.
    moving: Vec<usize>,
    tile: usize,
    /// Whether it has an array of a grouped format.
    is_grouped: bool,
    /// Shorter code, for tensors where these values are all 0.
    plain: Option<(Vec<ScalarOperand>, Box<Code>)>,
    /// Longer code, for pieces in which a factor is wide.
    wide: Option<Box<Code>>,
    /// What must be set before a tensor's later pieces, and before its first.
    refresh: [Refresh; 2],
    /// The uniforms that are, in turn, the first and the second part of a factor.
    split: Range<usize>,
    watch: Option<DivergenceCheck<ScalarOperand>>,
}

/// Some of a program's uniforms and registers.
struct Refresh {
    /// Each with its source, and whether it is a factor.
    uniforms: Vec<(usize, ScalarOperand, bool)>,
    registers: Vec<usize>,
}

impl Refresh {
    fn new(program: &TileProgram, factors: &[usize], is_first: bool) -> Self {
        let is_new = |&n: &usize| is_first || varies_in_tensor(program.uniforms[n]);
        let changes = |&x: &usize| match &program.registers[x] {
            Register::Value(Location::Array(_)) => true,
            Register::Splat(uniform) => is_new(uniform),
            _ => is_first,
        };
        let uniforms =
            (0..program.uniforms.len()).filter(is_new).map(|n| (n, program.uniforms[n], factors.contains(&n)));
        Self { uniforms: uniforms.collect(), registers: (0..program.registers.len()).filter(changes).collect() }
    }
}

/// The tensor, block and row that hold a piece. Finding them takes divisions, so that is done once.
#[derive(Clone, Copy)]
struct Around<'a> {
    view: View<'a>,
    tensor: usize,
    block: usize,
    row: usize,
}

impl<'a> Around<'a> {
    fn new(view: View<'a>, tensor: usize, piece: usize) -> Self {
        let parent = |level| view.parent(tensor, Level::Element, piece, level);
        Self { view, tensor, block: parent(Level::Block), row: parent(Level::Row) }
    }

    /// Where the piece lies in a domain.
    fn locate(self, domain: Domain, index: usize) -> Piece {
        match (domain, self.view.extents(self.tensor)) {
            (Domain::Square(side), Some(extents)) => extents[self.block].share(&extents[self.block + 1], side, index),
            _ => self.view.records()[self.tensor].piece(index, TILING.piece),
        }
    }

    #[inline(always)]
    fn get(self, source: ScalarOperand) -> f64 {
        match source {
            ScalarOperand::Const(value) => value,
            // SAFETY: a plan names only cells that exist, and that an earlier phase wrote.
            ScalarOperand::Cell(level @ (Level::Block | Level::Row), cell) => unsafe {
                *self.view.cell(level, cell, self.tensor, if level == Level::Row { self.row } else { self.block })
            },
            _ => self.view.get(source, Level::Tensor, self.tensor, 0),
        }
    }
}

fn varies_in_tensor(source: ScalarOperand) -> bool {
    matches!(source, ScalarOperand::Cell(Level::Block | Level::Row, _))
}

impl Code {
    pub fn new(code: &Loop, arrays: &[Array], isa: Isa) -> Self {
        let wide = (!code.factors().is_empty()).then(|| {
            let wide = with_split_factors(code);
            Box::new(Self { split: code.uniforms.len()..wide.uniforms.len(), ..Self::alone(&wide, arrays, isa) })
        });
        let plain = without_choices(code).map(|(zeros, code)| (zeros, Box::new(Self::alone(&code, arrays, isa))));
        Self { plain, wide, ..Self::alone(code, arrays, isa) }
    }

    /// The loop without its other forms.
    fn alone(code: &Loop, arrays: &[Array], isa: Isa) -> Self {
        let program = tiles::compile(code, arrays);
        let lies_in_array = |&x: &usize| matches!(program.registers[x], Register::Value(Location::Array(_)));
        let is_grouped = code.arrays().iter().any(|&array| arrays[array].format.is_grouped());
        Self {
            is_grouped,
            guard: code.guard,
            domain: code.domain,
            columns: code.loads().filter(|&array| arrays[array].level == Level::Column).collect(),
            partials: code
                .folds
                .iter()
                .filter_map(|fold| if let plan::Partial::Strips(array) = fold.into { Some(array) } else { None })
                .collect(),
            keys: code.keys.clone(),
            folds: code.folds.clone(),
            arrays: code.arrays(),
            kernels: program.ops.iter().map(|op| kernels::choose(op, isa)).collect(),
            streams: share_streams(code, arrays, &program.ops),
            moving: (0..program.registers.len()).filter(lies_in_array).collect(),
            tile: if code.puts.is_empty() && code.arrays().len() == 1 && !is_grouped { LONG_TILE } else { TILE },
            plain: None,
            wide: None,
            refresh: [false, true].map(|is_first| Refresh::new(&program, &code.factors(), is_first)),
            split: 0..0,
            watch: code.watch,
            program,
        }
    }

    /// The code that a tensor needs, if any.
    fn for_tensor(&self, view: View<'_>, tensor: usize) -> Option<&Self> {
        let is_zero = |&source: &ScalarOperand| view.get(source, Level::Tensor, tensor, 0) == 0.0;
        match &self.plain {
            _ if is_zero(&self.guard) => None,
            Some((zeros, plain)) if zeros.iter().all(is_zero) => Some(plain),
            _ => Some(self),
        }
    }
}

/// Shares the arrays' parts out among the operations: in turn among those that have much to compute, since
/// memory is best asked meanwhile, and then among the others. What is left over is left to the hardware.
fn share_streams(code: &Loop, arrays: &[Array], ops: &[TileOp]) -> Vec<[usize; 4]> {
    let parts = code.arrays().into_iter().filter(|&array| arrays[array].level == Level::Element).flat_map(|array| {
        let Array { format, role, .. } = arrays[array];
        let streamed = match format.encoding().per_entry {
            1 if format.is_grouped() || role == Role::Preview => 1,
            1 => 2,
            _ => 0,
        };
        let sizes = format.sizes().into_iter().enumerate().take(streamed);
        sizes.filter(|&(_, size)| size > 0).map(move |(part, size)| [array, part, size])
    });
    let mut parts: Vec<_> = parts.collect();
    parts.sort_by_key(|&[.., size]| std::cmp::Reverse(size));
    let places = ops.iter().enumerate().flat_map(|(n, op)| (0..kernels::streams(op)).map(move |turn| (n, turn)));
    let mut places: Vec<_> = places.collect();
    places.sort_by_key(|&(n, turn)| (kernels::streams(&ops[n]) == 1, turn));
    places
        .into_iter()
        .zip(parts)
        .map(|((n, turn), [array, part, size])| [n * HEAVY + turn, array, part, size])
        .collect()
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Room(#[expect(dead_code, reason = "it is reached through its address")] [f32; TILE]);

/// One thread's registers.
#[derive(Default)]
pub struct Scratch {
    /// A tile for each register, and a last one for [`Tile::sink`].
    room: Vec<Room>,
    registers: Vec<usize>,
    parts: Vec<[u64; 2]>,
    /// [`HEAVY`] for each operation.
    streams: Vec<Stream>,
    uniforms: Vec<f32>,
    keys: Vec<u32>,
    partials: Vec<Partial>,
}

impl Scratch {
    /// Makes room for a loop.
    pub fn fit(&mut self, code: &Code) {
        fn grow<T: Clone>(list: &mut Vec<T>, length: usize, value: T) {
            list.resize(list.len().max(length), value);
            // The spare room keeps another thread's list out of this one's last cache line.
            list.reserve(128 / size_of::<T>());
        }
        grow(&mut self.room, code.program.registers.len() * code.tile / TILE + 1, Room([0.0; TILE]));
        grow(&mut self.registers, code.program.registers.len(), 0);
        grow(&mut self.parts, code.arrays.iter().chain(&code.partials).max().map_or(0, |last| last + 1), [0; 2]);
        grow(&mut self.uniforms, code.program.uniforms.len(), 0.0);
        grow(&mut self.streams, code.kernels.len() * HEAVY, Stream::default());
        grow(&mut self.keys, code.keys.len(), 0);
        grow(&mut self.partials, code.folds.len(), Partial::default());
        code.plain.iter().for_each(|(_, plain)| self.fit(plain));
        code.wide.iter().for_each(|wide| self.fit(wide));
    }

    /// Fetches a piece's uniforms, and says whether a factor among them is wide.
    #[inline(always)]
    fn fetch_uniforms(&mut self, around: Around<'_>, code: &Code, first: bool) -> bool {
        let mut any_is_wide = false;
        for &(n, source, is_factor) in &code.refresh[usize::from(first)].uniforms {
            let value = around.get(source);
            self.uniforms[n] = value as f32;
            any_is_wide |= is_factor & is_wide(value);
        }
        any_is_wide
    }

    /// Moves the addresses of arrays of columns, so that a row's elements find their columns at their own indices.
    /// `starts_strip` says whether the piece is the first of its job in its block.
    ///
    /// # Safety
    ///
    /// The job must be this thread's alone.
    unsafe fn point_at_columns(
        &mut self,
        around: Around<'_>,
        code: &Code,
        piece: Piece,
        job: usize,
        starts_strip: bool,
    ) {
        let Around { view, tensor, block, .. } = around;
        let columns = view.records()[tensor].segment;
        let start = piece.start as u64;
        let row_start = if piece.length as u64 == columns { start } else { start / columns * columns };
        for &array in &code.columns {
            self.parts[array][0] =
                (view.parts(tensor, array)[0] + 4 * block as u64 * columns).wrapping_sub(4 * row_start);
        }
        for &array in &code.partials {
            let strip = view.parts(tensor, array)[0] + 8 * (job + block) as u64 * columns;
            if starts_strip {
                // SAFETY: it is the job's own strip.
                unsafe { (strip as *mut f64).write_bytes(0, columns as usize) };
            }
            self.parts[array][0] = strip.wrapping_sub(8 * row_start);
        }
    }

    /// Gets the rest ready for a piece, and gives its first tile. Values of the whole tensor are only fetched
    /// for the `first` piece.
    fn prepare(&mut self, around: Around<'_>, code: &Code, first: bool, piece: Piece) -> Tile<'_> {
        let (Around { view, tensor, .. }, get) = (around, |source| around.get(source));
        if first {
            self.keys.iter_mut().zip(&code.keys).for_each(|(key, &source)| *key = get(source) as u32);
            let of_elements = code.arrays.iter().filter(|array| !code.columns.contains(array));
            of_elements.for_each(|&array| self.parts[array] = view.parts(tensor, array));
            // An idle stream asks for a line that is at hand, which costs less than a branch.
            let idle = Stream { address: self.room.as_ptr() as usize, size: 0 };
            self.streams[..code.kernels.len() * HEAVY].fill(idle);
            for &[place, array, part, size] in &code.streams {
                self.streams[place] =
                    Stream { address: self.parts[array][part] as usize + AHEAD * code.tile * size, size };
            }
        }
        let refresh = &code.refresh[usize::from(first)];
        for n in code.split.clone().step_by(2) {
            self.uniforms[n..n + 2].copy_from_slice(&split_factor(get(code.program.uniforms[n])));
        }
        self.partials[..code.folds.len()].fill(Partial::default());
        let longest = if code.domain == Domain::Block {
            code.tile.min(piece.length.max(view.records()[tensor].segment as usize))
        } else {
            code.tile
        };
        let room = self.room.as_mut_ptr().cast::<f32>();
        for &x in &refresh.registers {
            let (own, address) = (room.wrapping_add(x * code.tile), &mut self.registers[x]);
            *address = own as usize;
            match code.program.registers[x] {
                Register::Value(Location::Array(array)) => {
                    *address = (self.parts[array][0] as usize).wrapping_add(4 * piece.start)
                }
                Register::Splat(uniform) => {
                    // SAFETY: `fit` made a tile of room for each register.
                    unsafe { std::slice::from_raw_parts_mut(own, longest) }.fill(self.uniforms[uniform]);
                }
                _ => {}
            }
        }
        let sink = room.wrapping_add((self.room.len() - 1) * TILE) as u64;
        let Self { registers, parts, streams, uniforms, keys, partials, .. } = self;
        let (Piece { start, group, .. }, before) = (piece, view.records()[tensor].elements_before);
        let row = if code.is_grouped { view.records()[tensor].segment as usize } else { ENDLESS };
        Tile {
            row,
            column: if code.is_grouped { start % row } else { 0 },
            registers,
            parts,
            sink,
            uniforms,
            keys,
            partials,
            start,
            before,
            group,
            length: 0,
            operation: 0,
            streams,
            diverged: false.into(),
        }
    }
}

/// Has a tile that nears the `end` of its job ask for the start of the next job: a tensor, and one of its pieces.
fn look_past(tile: &mut Tile<'_>, end: usize, code: &Code, view: View<'_>, (tensor, piece): (usize, usize)) {
    let start = view.records()[tensor].piece(piece, TILING.piece).start;
    for &[place, array, part, size] in &code.streams {
        let first = (view.parts(tensor, array)[part] as usize).wrapping_add((start + AHEAD * code.tile) * size);
        tile.streams[place].address = first.wrapping_sub(end * size);
    }
}

/// Runs loops on some of a tensor's pieces. `next` is the tensor and the piece that this thread takes after them.
///
/// # Safety
///
/// The loops must be the tensor's own in the pass that is due, the pieces one job and this thread's alone, and
/// the scratch fitted to the loops.
pub unsafe fn run(
    view: View<'_>,
    loops: &[Code],
    tensor: usize,
    pieces: Range<usize>,
    next: Option<(usize, usize)>,
    scratch: &mut Scratch,
) {
    // Only their groups make such rows pieces of their own, so a job's can run as one.
    let items = view.records()[tensor].items;
    let are_alike = items[Level::Row as usize] + items[Level::Block as usize] + items[Level::Column as usize] == 0;
    for (forms, usual) in loops.iter().filter_map(|code| Some((code, code.for_tensor(view, tensor)?))) {
        let (mut is_prepared, mut last_block) = (false, None);
        let joined = if are_alike && usual.domain == Domain::Block { pieces.len().max(1) } else { 1 };
        let has_columns = !usual.columns.is_empty() || !usual.partials.is_empty();
        let job = if has_columns { pieces.start / view.records()[tensor].pieces_per_job as usize } else { 0 };
        for index in pieces.clone().step_by(joined) {
            let around = Around::new(view, tensor, index);
            let (mut code, mut first) = (usual, !std::mem::replace(&mut is_prepared, true));
            if scratch.fetch_uniforms(around, usual, first)
                && let Some(wide) = &forms.wide
            {
                (code, first, is_prepared) = (wide, true, false);
                scratch.fetch_uniforms(around, wide, true);
            }
            let mut piece = around.locate(code.domain, index);
            piece.length *= joined;
            if has_columns {
                let starts_strip = last_block.replace(around.block) != Some(around.block);
                // SAFETY: the caller's promise.
                unsafe { scratch.point_at_columns(around, code, piece, job, starts_strip) };
            }
            let mut tile = scratch.prepare(around, code, first, piece);
            let end = piece.start + piece.length;
            let mut next = next.filter(|_| index + joined == pieces.end && code.domain == Domain::Block);
            while tile.advance(code.tile, end) {
                if let Some(next) = next.take_if(|_| tile.start + AHEAD * code.tile >= end) {
                    look_past(&mut tile, end, code, view, next);
                }
                for (n, (op, kernel)) in code.program.ops.iter().zip(&code.kernels).enumerate() {
                    tile.operation = n;
                    // SAFETY: the tile lies within the piece, and the back end lets no operation set an operand.
                    unsafe { kernel(op, &mut tile) };
                }
                code.moving.iter().for_each(|&x| tile.registers[x] += 4 * tile.length);
            }
            if let Some(DivergenceCheck { earlier, sound }) = code.watch
                && (tile.diverged.get() || around.get(sound) == 0.0)
                && around.get(earlier) == 0.0
            {
                view.diverge(tensor);
            }
            for (fold, &partial) in code.folds.iter().zip(&code.program.partials) {
                let plan::Partial::Cell(cell) = fold.into else { continue };
                let cells = view.cell(Level::Element, cell, tensor, index);
                // SAFETY: they are these pieces' own cells. A 0 adds nothing to any reduction.
                unsafe {
                    *cells = tile.partials[partial].result(fold.kind);
                    (1..joined).for_each(|n| *cells.add(n) = 0.0);
                }
            }
        }
    }
}
