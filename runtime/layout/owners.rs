//! Which rank multiplies which block.
//!
//! A block's *owner* is one of the shards that have rows of it. Every rank that holds that shard multiplies the block,
//! with the rows of the ranks that stand in the same place among the holders of the other shards. So replicas repeat
//! the work, and a block that no shard cuts stays where it is.

use std::ops::Range;

use crate::Result;
use crate::compiler::front::Tensor;
use crate::error::bail;

/// Some rows of a tensor, and the ranks that hold them.
pub struct Shard {
    pub rows: Range<usize>,
    pub ranks: Vec<usize>,
}

/// A tensor's shards that are not empty, in order.
pub struct Shards(pub Vec<Shard>);

impl Shards {
    /// Reads and checks them, for this rank among so many.
    pub fn new(Tensor { name, spec, .. }: &Tensor, [own, count]: [usize; 2]) -> Result<Self> {
        let Some(shard) = spec.shard.as_ref().filter(|_| spec.rows() > 0) else {
            return Ok(Self(vec![Shard { rows: 0..spec.rows(), ranks: (0..count).collect() }]));
        };
        let is_own = |listed: &Range<usize>| listed == shard || (listed.is_empty() && shard.is_empty());
        if spec.shards.len() != count || !is_own(&spec.shards[own]) {
            bail!(
                Usage,
                "`{name}` is multiplied as a matrix, so `all_shards` must list its shard on each of the {count} ranks"
            );
        }
        let (per_index, mut shards) = (spec.rows() / spec.shape[0], Vec::<Shard>::new());
        let mut order: Vec<usize> = (0..count).filter(|&rank| !spec.shards[rank].is_empty()).collect();
        order.sort_by_key(|&rank| spec.shards[rank].start);
        for ranks in order.chunk_by(|&a, &b| spec.shards[a] == spec.shards[b]) {
            let Range { start, end } = spec.shards[ranks[0]];
            shards.push(Shard {
                rows: start.saturating_mul(per_index)..end.saturating_mul(per_index),
                ranks: ranks.to_vec(),
            });
        }
        let follows = |end, shard: &Shard| {
            (shard.rows.start == end && shard.ranks.len() == spec.copies).then_some(shard.rows.end)
        };
        if shards.iter().try_fold(0, follows) != Some(spec.rows()) {
            bail!(
                Usage,
                "the shards of `{name}`, {:?}, do not cover each of its rows {} times",
                spec.shards,
                spec.copies
            );
        }
        Ok(Self(shards))
    }

    /// The shards that have some of these rows.
    pub fn within(&self, rows: &Range<usize>) -> Range<usize> {
        self.0.partition_point(|shard| shard.rows.end <= rows.start)
            ..self.0.partition_point(|shard| shard.rows.start < rows.end)
    }

    /// A rank's shard, and its place among the holders of that.
    pub fn find(&self, rank: usize) -> Option<(usize, usize)> {
        self.0.iter().enumerate().find_map(|(n, shard)| Some((n, shard.ranks.iter().position(|&own| own == rank)?)))
    }
}

/// What a rank has been given in one wave.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub work: f64,
    pub bytes: usize,
}

/// Gives each of a tensor's blocks, the largest first, to the shard whose ranks have the least work so far.
pub fn assign(tensor: &Tensor, shards: &Shards, loads: &mut [Load], cost: impl Fn([usize; 2]) -> Load) -> Vec<usize> {
    let mut blocks: Vec<(usize, Range<usize>)> = tensor.blocks().enumerate().collect();
    blocks.sort_by_key(|(_, rows)| std::cmp::Reverse(rows.len()));
    let mut owners = vec![0; blocks.len()];
    for (block, rows) in blocks {
        let work = |&shard: &usize| loads[shards.0[shard].ranks[0]].work;
        owners[block] =
            shards.within(&rows).min_by(|a, b| work(a).total_cmp(&work(b))).expect("the shards cover the rows");
        let Load { work, bytes } = cost([rows.len(), tensor.spec.row_length()]);
        for &rank in &shards.0[owners[block]].ranks {
            loads[rank] = Load { work: loads[rank].work + work, bytes: loads[rank].bytes.saturating_add(bytes) };
        }
    }
    owners
}
