//! Cuts tensors into pieces, and pieces and coarser items into jobs.
//!
//! The cut depends on the shapes alone, never on how many threads or blocks there are. That is why
//! reductions add in the same order on any of them.

use std::ops::Range;

use crate::Result;
use crate::compiler::back::abi::{Extent, Frame, Job, Record};
use crate::compiler::front::Tensor;
use crate::compiler::ir::{Dim, GROUP, Level, PerLevel, hash};
use crate::compiler::plan::Layout;
use crate::error::bail;

const WARP: usize = 32;
/// Elements that a GPU thread loads at once.
const PACK: usize = 4;
/// The rows of a job that reduces over columns. It has a partial result for each column, so more rows take less memory.
const STRIP_ROWS: usize = 256;
/// A GPU's jobs have fewer rows, down to the first number, in a model that would else have fewer jobs than the second.
const SHORT_STRIPS: [usize; 2] = [16, 2048];

/// The sizes that suit a device.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// The most elements in a piece, a multiple of [`GROUP`]. A job has about as many.
    pub piece: usize,
    /// The threads in a GPU's block, or the items that a CPU sweeps at once.
    pub threads: usize,
    /// Whether several threads can work on one item.
    pub teams: bool,
}

/// Where a piece lies in its tensor.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// Its first element.
    pub start: usize,
    /// How many elements it has.
    pub length: usize,
    /// Its first [`GROUP`].
    pub group: usize,
}

impl Record {
    /// Where the tensor's `index`-th piece lies.
    pub fn piece(&self, index: usize, most: usize) -> Piece {
        let (per_segment, length) = (self.pieces_per_segment as usize, self.segment as usize);
        // A short row has little work to hide a division behind.
        let (segment, offset) =
            if per_segment > 1 { (index / per_segment, index % per_segment * most) } else { (index, 0) };
        let group = segment * length.div_ceil(GROUP) + offset / GROUP;
        Piece { start: segment * length + offset, length: most.min(length - offset), group }
    }

    /// How many items of a level lie before this rank's, and how many there are in all.
    fn span(&self, level: Level) -> (u32, u32) {
        if level == Level::Element { (self.pieces_before, self.all_pieces) } else { (0, self.items[level as usize]) }
    }

    /// The item of a coarser level that holds the `index`-th of `level`.
    pub fn parent(&self, level: Level, index: usize, coarse: Level) -> usize {
        let (before, all) = self.span(level);
        let (index, parents) = (before + index as u32, self.items[coarse as usize]);
        (if all == parents { index } else { index / (all / parents) }) as usize
    }

    /// This rank's items of a finer level in the `index`-th of `level`.
    pub fn children(&self, level: Level, index: usize, fine: Level) -> Range<usize> {
        let (before, all) = self.span(fine);
        let each = all / self.items[level as usize];
        let own = |n: usize| (n as u32 * each).saturating_sub(before).min(self.items[fine as usize]) as usize;
        own(index)..own(index + 1)
    }

    /// How many partial results a reduction over columns has room for. Those of a strip, which is a job's rows within
    /// one block, are at the job's number plus the block's.
    pub fn partials(&self) -> usize {
        let [blocks, pieces] = [Level::Block, Level::Element].map(|level| self.items[level as usize] as usize);
        (pieces.div_ceil(self.pieces_per_job as usize) + blocks.max(1) - 1) * self.segment as usize
    }

    /// How many items of a level one job has.
    pub fn per_job(&self, level: Level, tiling: Tiling) -> usize {
        if level == Level::Element {
            self.pieces_per_job as usize
        } else {
            tiling.threads / self.width[level as usize] as usize
        }
    }
}

impl Extent {
    /// The block's first row, or this rank's first piece of it.
    pub fn first(&self, level: Level) -> usize {
        (if level == Level::Row { self.row } else { self.piece }) as usize
    }

    /// One piece's share of the block's square matrix, given the next block. It is empty if another rank has that.
    pub fn share(&self, next: &Self, side: Dim, piece: usize) -> Piece {
        let [start, end] = [self, next].map(|extent| extent.squares[side as usize] as usize);
        let share = ((end - start) / GROUP / (next.piece - self.piece) as usize + 1) * GROUP;
        let start = end.min(start + (piece - self.piece as usize) * share);
        Piece { start, length: share.min(end - start), group: 0 }
    }
}

/// How all tensors are cut into pieces and jobs.
#[derive(Clone, Debug, Default)]
pub struct Geometry {
    /// One for each tensor.
    pub records: Vec<Record>,
    /// The jobs of each level.
    pub jobs: PerLevel<Vec<Job>>,
    /// The items of each level, over all tensors.
    pub items: PerLevel<u32>,
    /// How many jobs of each level come before each tensor's, and lastly how many there are.
    first_jobs: Vec<PerLevel<usize>>,
}

impl Geometry {
    /// Cuts tensors, whose groups' settings start at `rows`.
    pub fn new(tensors: &[Tensor], layouts: &[Layout], rows: &[usize], tiling: Tiling) -> Result<Self> {
        let mut geometry = Self { first_jobs: vec![PerLevel::default()], ..Self::default() };
        geometry.items[Level::Run as usize] = 1;
        let model: usize = tensors.iter().map(|tensor| tensor.spec.elements()).sum();
        for (index, tensor) in tensors.iter().enumerate() {
            let (mut record, items) = cut(tensor, &layouts[tensor.variant], tiling, model);
            record.settings = rows[tensor.choice] as u32;
            for level in [Level::Tensor, Level::Block, Level::Row, Level::Column, Level::Element] {
                let (at, first) = (level as usize, geometry.items[level as usize]);
                // Half of the range, so that a kernel can step past the last item without wrapping.
                let Ok(end) = i32::try_from(first as usize + items[at]) else {
                    bail!(
                        Parameter,
                        "with `{}` the model has over 2^31 rows, columns or blocks; use larger blocks",
                        tensor.name
                    );
                };
                (record.first[at], record.items[at], geometry.items[at]) = (first, items[at] as u32, end as u32);
                let jobs = items[at].div_ceil(record.per_job(level, tiling)) as u32;
                geometry.jobs[at].extend((0..jobs).map(|job| Job { tensor: index as u32, index: job }));
            }
            geometry.records.push(record);
            geometry.first_jobs.push(geometry.jobs.each_ref().map(Vec::len));
        }
        Ok(geometry)
    }

    /// Where some tensors' jobs lie in each level's list.
    pub fn jobs_of(&self, tensors: Range<usize>) -> PerLevel<Range<usize>> {
        std::array::from_fn(|level| self.first_jobs[tensors.start][level]..self.first_jobs[tensors.end][level])
    }

    /// The table of [`Frame::extents`]. `multiplies` says whether this rank has a tensor's block as a matrix.
    pub fn extents(&self, tensors: &[Tensor], multiplies: impl Fn(usize, usize) -> bool) -> Vec<Extent> {
        let mut table = Vec::new();
        for (n, (tensor, record)) in tensors.iter().zip(&self.records).enumerate() {
            let (blocks, columns) = (record.items[Level::Block as usize] as usize, tensor.spec.row_length());
            let mut next = Extent { columns: columns as u64, ..Extent::default() };
            table.resize(record.first[Level::Block as usize] as usize + 2 * n, next);
            let whole = (blocks == 0).then(|| 0..tensor.spec.rows());
            for (block, rows) in tensor.blocks().take(blocks).chain(whole).enumerate() {
                table.push(next);
                for (start, side) in next.squares.iter_mut().zip(Dim::ALL).filter(|_| multiplies(n, block)) {
                    *start = start.wrapping_add((side.of([rows.len(), columns]) as u64).saturating_pow(2));
                }
                let pieces = rows.end as u64 * u64::from(record.all_pieces) / tensor.spec.rows().max(1) as u64;
                next.row = rows.end as u32;
                next.piece =
                    (pieces as u32).saturating_sub(record.pieces_before).min(record.items[Level::Element as usize]);
            }
            table.push(next);
        }
        table
    }

    /// A frame with just the jobs of some tensors.
    pub fn narrowed(&self, frame: &Frame, tensors: Range<usize>) -> Frame {
        let mut frame = *frame;
        for (level, jobs) in self.jobs_of(tensors).into_iter().enumerate() {
            frame.jobs[level] += (jobs.start * size_of::<Job>()) as u64;
            frame.job_count[level] = jobs.len() as u32;
        }
        frame
    }
}

/// A tensor's record without its place among the others, and its items of each level. `model` is all tensors' elements.
fn cut(tensor: &Tensor, layout: &Layout, tiling: Tiling, model: usize) -> (Record, PerLevel<usize>) {
    let (spec, elements) = (&tensor.spec, tensor.items(Level::Element));
    let (rows, length) = (spec.own_rows().max(1), spec.row_length());
    let mut items = Level::ALL.map(|level| if layout.uses[level as usize] { tensor.items(level) } else { 0 });
    let grouped = layout.arrays.iter().any(|array| array.format.is_grouped());
    let has_columns = layout.uses[Level::Column as usize];
    let is_uneven = layout.uses[Level::Block as usize] && tensor.block_rows.len() > 1;
    let finest = if has_columns || is_uneven {
        spec.rows()
    } else {
        items[Level::Block as usize].max(items[Level::Row as usize])
    };
    let finest = finest.max(1);
    // A shard may end inside a block, but not inside a matrix's row.
    let is_cut = spec.shard.is_some() && finest > 1;
    // Groups start anew in each row, which only shows if rows are not made of whole groups.
    let segments = if is_cut || (grouped && !length.is_multiple_of(GROUP)) { rows } else { finest };
    let segment = elements / segments;
    let pieces_per_segment = segment.div_ceil(tiling.piece);
    let pieces = segments * pieces_per_segment;
    let (pieces_before, all_pieces) = match is_cut {
        true => (spec.elements_before() / length * pieces_per_segment, spec.rows() * pieces_per_segment),
        false => (0, pieces),
    };
    (items[Level::Tensor as usize], items[Level::Element as usize]) = (1, pieces);

    // How many threads share an item that takes `work` loads. Above `many` it is the whole block, whose barriers are
    // then worth their cost.
    let team = |work: usize, many: usize, least: usize| match tiling.teams {
        true if work > many => tiling.threads,
        true => work.next_power_of_two().clamp(least, WARP),
        false => 1,
    };
    let mut width = Level::ALL.map(|level| team(pieces / items[level as usize].max(1) / 2, 2 * WARP, 1));
    let length = segment.clamp(1, tiling.piece);
    let many = if pieces == 1 { WARP } else { 2 * tiling.piece / PACK * WARP / tiling.threads };
    width[Level::Element as usize] = team(length.div_ceil(PACK), many, if grouped { GROUP / PACK } else { 1 });
    let teams = if tiling.teams { tiling.threads / width[Level::Element as usize] } else { 1 };
    let mut pieces_per_job = (tiling.piece / length / teams).max(1) * teams;
    if has_columns {
        let [least, jobs] = SHORT_STRIPS;
        let strip = match tiling.teams {
            true => (model / jobs / segment.max(1)).clamp(least, STRIP_ROWS).next_multiple_of(teams),
            false => pieces_per_job.max(STRIP_ROWS),
        };
        pieces_per_job = strip * pieces_per_segment.max(1);
        width[Level::Column as usize] = team(rows / tensor.items(Level::Block).max(1) / strip / 8, usize::MAX, 1);
    }

    let record = Record {
        elements: spec.all_elements() as u64,
        weight: 1.0 / spec.copies as f64,
        elements_before: spec.elements_before() as u32,
        pieces_before: pieces_before as u32,
        all_pieces: all_pieces as u32,
        segment: segment as u64,
        variant: tensor.variant as u32,
        name: hash(&tensor.name),
        pieces_per_segment: pieces_per_segment as u32,
        pieces_per_job: pieces_per_job as u32,
        width: width.map(|width| width as u32),
        ..Record::default()
    };
    (record, items)
}
