//! Cuts a model into waves, and lays each wave's matrices out in the one arena that all of them use.
//!
//! An array's matrices lie together, ordered by shape, so that equal ones are evenly spaced and make a batch. Passes
//! work on a rank's own rows. Where shards cut a tensor's blocks, their owners also have room for them whole.

use std::collections::BTreeMap;
use std::ops::Range;

use super::geometry::Geometry;
use super::owners::{Load, Shards, assign};
use crate::Result;
use crate::compiler::back::abi::Frame;
use crate::compiler::front::{StepMode, Tensor};
use crate::compiler::ir::{Domain, Level};
use crate::compiler::plan::Plan;
use crate::error::bail;
use crate::runtime::device::memory::ALIGN;

/// The most elements in a square matrix, so that a kernel can count a piece's bytes in 32 bits.
const MAX_SQUARE: usize = 1 << 29;

/// Equal blocks of one variant, whose matrices are evenly spaced.
#[derive(Clone, Debug)]
pub struct Batch {
    pub variant: usize,
    /// Their rows and columns.
    pub size: [usize; 2],
    /// The tensor of each.
    pub tensors: Vec<usize>,
    /// For each of the variant's arrays, where its first matrix starts in the arena, and the bytes to the next.
    pub arrays: Vec<[usize; 2]>,
}

/// Some bytes of the arena that go to a rank, or come from it.
#[derive(Clone, Debug)]
pub struct Message {
    pub rank: usize,
    pub bytes: Range<usize>,
}

/// How an array's rows get from the shards to the owners of their blocks. A scatter takes the same way back.
#[derive(Clone, Debug, Default)]
pub struct Route {
    pub shards: Vec<Message>,
    pub blocks: Vec<Message>,
}

/// Tensors whose matrices are in the arena together.
#[derive(Clone, Debug, Default)]
pub struct Wave {
    pub tensors: Range<usize>,
    pub batches: Vec<Batch>,
    /// By variant and array. There is one wherever any rank has rows to send.
    pub routes: BTreeMap<(usize, usize), Route>,
    /// A frame with its tensors' jobs.
    frame: Frame,
}

/// A model's waves. There are none without products.
#[derive(Clone, Debug, Default)]
pub struct Waves {
    pub list: Vec<Wave>,
    /// The arena's size, and its address once it has been [placed](Self::place).
    pub bytes: usize,
    pub address: u64,
    /// Each tensor, array and offset at which passes find a matrix.
    pub pointers: Vec<[usize; 3]>,
    /// For each tensor and block, whether this rank multiplies it.
    pub is_own: Vec<Vec<bool>>,
}

/// A tensor that is multiplied, with its blocks' owners.
struct Member<'a> {
    n: usize,
    tensor: &'a Tensor,
    shards: Shards,
    owners: Vec<usize>,
}

fn bytes(domain: Domain, block: [usize; 2], entry: usize) -> usize {
    domain.size(block).into_iter().fold(entry, usize::saturating_mul)
}

impl Waves {
    /// For this rank among so many. Every rank gets the same waves.
    pub fn new(plan: &Plan, tensors: &[Tensor], mode: StepMode, ranks: [usize; 2]) -> Result<Self> {
        let mut waves = Self { is_own: vec![vec![]; tensors.len()], ..Self::default() };
        let (mut members, mut loads) = (Vec::new(), vec![Load::default(); ranks[1]]);
        for (n, tensor) in tensors.iter().enumerate().filter(|_| plan.wave().is_some()) {
            let (layout, mut member) = (&plan.layouts[tensor.variant], None);
            let (products, before): (Vec<_>, _) = (plan.products(tensor.variant).collect(), loads.clone());
            let cost = |size| Load {
                work: products
                    .iter()
                    .map(|product| product.dims.iter().map(|dim| dim.of(size) as f64).product::<f64>())
                    .sum(),
                bytes: layout
                    .matrices()
                    .map(|(_, array, domain)| bytes(domain, size, array.format.sizes()[0]))
                    .fold(0, usize::saturating_add),
            };
            if layout.matrices().next().is_some() {
                let shards = Shards::new(tensor, ranks)?;
                member = Some(Member { n, tensor, owners: assign(tensor, &shards, &mut loads, cost), shards });
            }
            // A rank's first tensor always fits.
            let overflows =
                |(old, new): (&Load, &Load)| old.bytes > 0 && new.bytes > old.bytes.max(mode.scratch as usize);
            if n > 0 && (mode.is_per_tensor() || before.iter().zip(&loads).any(overflows)) {
                waves.add(plan, n, std::mem::take(&mut members), ranks[0])?;
                loads.fill(Load::default());
                member.iter_mut().for_each(|member| member.owners = assign(tensor, &member.shards, &mut loads, cost));
            }
            members.extend(member);
        }
        if plan.wave().is_some() {
            waves.add(plan, tensors.len(), members, ranks[0])?;
        }
        Ok(waves)
    }

    /// Adds the wave that ends before a tensor.
    fn add(&mut self, plan: &Plan, end: usize, mut members: Vec<Member<'_>>, rank: usize) -> Result<()> {
        let start = self.list.last().map_or(0, |wave| wave.tensors.end);
        let (mut wave, mut used) = (Wave { tensors: start..end, ..Wave::default() }, 0_usize);
        members.sort_by_key(|member| (member.tensor.variant, &member.tensor.spec.shape));
        for Member { n, shards, owners, .. } in &members {
            let own = shards.find(rank).map(|(shard, _)| shard);
            self.is_own[*n] = owners.iter().map(|&owner| Some(owner) == own).collect();
        }
        for members in members.chunk_by(|a, b| a.tensor.variant == b.tensor.variant) {
            let variant = members[0].tensor.variant;
            let layout = &plan.layouts[variant];
            let sizes: Vec<Vec<[usize; 2]>> =
                members.iter().map(|member| member.sizes(&self.is_own[member.n])).collect();
            // For each of this rank's blocks in turn, where its matrix in each array starts.
            let mut starts = vec![vec![0; layout.arrays.len()]; sizes.iter().map(Vec::len).sum()];
            for (array, held, domain) in layout.matrices() {
                let (entry, mut blocks) = (held.format.sizes()[0], starts.iter_mut());
                let mut reserve = |bytes: usize| {
                    let start = used.next_multiple_of(ALIGN);
                    used = start.saturating_add(bytes).min(usize::MAX / 2);
                    start
                };
                let mut wholes = Vec::new();
                for (member, sizes) in members.iter().zip(&sizes) {
                    member.check(domain)?;
                    wholes.push(reserve(0));
                    let mut next =
                        reserve(sizes.iter().map(|&size| bytes(domain, size, entry)).fold(0, usize::saturating_add));
                    for (&size, starts) in sizes.iter().zip(blocks.by_ref()) {
                        (starts[array], next) = (next, next.saturating_add(bytes(domain, size, entry)));
                    }
                }
                for (member, whole) in members.iter().zip(wholes) {
                    let mut own_rows = whole;
                    if domain == Domain::Block && member.is_cut() {
                        own_rows = reserve(member.tensor.spec.elements() * entry);
                        member.route(wave.routes.entry((variant, array)).or_default(), rank, [own_rows, whole], entry);
                    }
                    self.pointers.push([member.n, array, own_rows]);
                }
            }
            let blocks =
                members.iter().zip(&sizes).flat_map(|(member, sizes)| sizes.iter().map(|&size| (member.n, size)));
            blocks.zip(starts).for_each(|((tensor, size), starts)| wave.batch(variant, tensor, size, &starts));
        }
        self.bytes = self.bytes.max(used);
        self.list.push(wave);
        Ok(())
    }

    /// Notes where the arena and the jobs lie.
    pub fn place(&mut self, address: u64, frame: &Frame, geometry: &Geometry) {
        self.address = address;
        self.list.iter_mut().for_each(|wave| wave.frame = geometry.narrowed(frame, wave.tensors.clone()));
    }

    /// The waves whose tensors a frame has jobs for, each with that frame cut down to its own jobs.
    pub fn within<'a>(&'a self, frame: &'a Frame) -> impl Iterator<Item = (&'a Wave, Frame)> {
        let first_job = |frame: &Frame| frame.jobs[Level::Tensor as usize];
        let first = self.list.partition_point(|wave| first_job(&wave.frame) < first_job(frame));
        let end = self
            .list
            .get(first)
            .map_or(0, |wave| wave.tensors.start + frame.job_count[Level::Tensor as usize] as usize);
        let waves = self.list[first..].iter().take_while(move |wave| wave.tensors.end <= end);
        waves.map(|wave| (wave, Frame { jobs: wave.frame.jobs, job_count: wave.frame.job_count, ..*frame }))
    }
}

impl Wave {
    /// Adds a block to the last batch if it continues that, and else starts one.
    fn batch(&mut self, variant: usize, tensor: usize, size: [usize; 2], starts: &[usize]) {
        let continues = |batch: &&mut Batch| {
            let count = batch.tensors.len();
            let is_spaced =
                |(&[first, stride], &start): (&[usize; 2], &usize)| count == 1 || first + count * stride == start;
            (batch.variant, batch.size) == (variant, size) && batch.arrays.iter().zip(starts).all(is_spaced)
        };
        let Some(batch) = self.batches.last_mut().filter(continues) else {
            let arrays = starts.iter().map(|&start| [start, 0]).collect();
            return self.batches.push(Batch { variant, size, tensors: vec![tensor], arrays });
        };
        batch
            .arrays
            .iter_mut()
            .zip(starts)
            .for_each(|([first, stride], start)| *stride = (start - *first) / batch.tensors.len());
        batch.tensors.push(tensor);
    }
}

impl Member<'_> {
    /// The rows and columns of the blocks that this rank multiplies.
    fn sizes(&self, is_own: &[bool]) -> Vec<[usize; 2]> {
        let own = self.tensor.blocks().zip(is_own).filter(|(_, is_own)| **is_own);
        own.map(|(rows, _)| [rows.len(), self.tensor.spec.row_length()]).collect()
    }

    fn is_cut(&self) -> bool {
        self.tensor.blocks().any(|rows| self.shards.within(&rows).len() > 1)
    }

    /// Refuses matrices that are too large, on every rank alike.
    fn check(&self, domain: Domain) -> Result<()> {
        let Tensor { name, spec, block_rows, .. } = self.tensor;
        for [rows, columns] in block_rows.iter().map(|&rows| domain.size([rows, spec.row_length()])) {
            if rows.max(columns) > i32::MAX as usize || (domain != Domain::Block && rows * columns > MAX_SQUARE) {
                bail!(
                    Parameter,
                    "for `{name}` the rule makes a matrix of {rows} by {columns}, which is too large. Multiply through the \
                     short side, as `wide` does, or give it smaller blocks or another rule"
                );
            }
        }
        Ok(())
    }

    /// Adds this rank's messages for an array, given where its own rows and its whole blocks start.
    fn route(&self, route: &mut Route, rank: usize, [own_rows, mut whole]: [usize; 2], entry: usize) {
        let (Some((own, place)), Shards(shards)) = (self.shards.find(rank), &self.shards) else { return };
        let row_bytes = self.tensor.spec.row_length() * entry;
        for (block, &owner) in self.tensor.blocks().zip(&self.owners) {
            for from in self.shards.within(&block) {
                let rows = block.start.max(shards[from].rows.start)..block.end.min(shards[from].rows.end);
                let message = |shard: usize, address: usize, first: usize| Message {
                    rank: shards[shard].ranks[place],
                    bytes: address + (rows.start - first) * row_bytes..address + (rows.end - first) * row_bytes,
                };
                route.shards.extend((from == own).then(|| message(owner, own_rows, shards[own].rows.start)));
                route.blocks.extend((owner == own).then(|| message(from, whole, block.start)));
            }
            whole += usize::from(owner == own) * block.len() * row_bytes;
        }
    }
}
