//! What the compiler is told about a parameter.

use std::ops::Range;

use crate::Result;
use crate::compiler::ir::DType;
use crate::error::bail;

/// A parameter's name, shape and type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParamSpec {
    pub(crate) names: Vec<String>,
    pub(crate) shape: Vec<usize>,
    pub(crate) dtype: DType,
    pub(crate) grad: DType,
    pub(crate) shard: Option<Range<usize>>,
    pub(crate) copies: usize,
    /// The shape of what this rank holds, if that is not whole rows. The step must then not ask where an element lies.
    pub(crate) own_shape: Option<Vec<usize>>,
    /// Each rank's shard, or none.
    pub(crate) shards: Vec<Range<usize>>,
    /// Whether its rows are those of its last axis. Only a trained tensor's spec has this set.
    pub(crate) is_stack: bool,
    /// What it is called, where its names serve globs alone and need not be unique.
    pub(crate) label: Option<String>,
    /// Its entry of [`Host::groups`](crate::compiler::front::Host::groups).
    pub(crate) group: usize,
}

impl ParamSpec {
    /// A dense row-major parameter whose gradient has the same type. An empty name is no name.
    pub fn new(name: impl Into<String>, shape: &[usize], dtype: DType) -> Self {
        let names = Some(name.into()).filter(|name| !name.is_empty()).into_iter().collect();
        let (shape, shards) = (shape.to_vec(), vec![]);
        Self {
            names,
            shape,
            dtype,
            grad: dtype,
            shard: None,
            copies: 1,
            own_shape: None,
            shards,
            is_stack: false,
            label: None,
            group: 0,
        }
    }

    /// Sets the type of its gradient.
    #[must_use]
    pub fn grad_dtype(mut self, dtype: DType) -> Self {
        self.grad = dtype;
        self
    }

    /// Adds another name that globs can match. A tied weight is listed once, with all its names.
    #[must_use]
    pub fn alias(mut self, name: impl Into<String>) -> Self {
        self.names.push(name.into());
        self
    }

    /// For a [sharded](crate::OptimizerBuilder::sharded) step: this rank holds these indices of the first
    /// axis, which may be none. The shape stays that of the whole tensor.
    #[must_use]
    pub fn shard(mut self, indices: Range<usize>) -> Self {
        self.shard = Some(indices);
        self
    }

    /// For a sharded step: how many ranks hold these same elements. The default is 1 for a
    /// [`shard`](Self::shard), and every rank for a whole tensor.
    #[must_use]
    pub fn copies(mut self, ranks: usize) -> Self {
        self.shard.get_or_insert(0..self.shape.first().copied().unwrap_or(1));
        self.copies = ranks;
        self
    }

    /// For a sharded step with matrix products: every rank's [`shard`](Self::shard), in the order of the ranks.
    #[must_use]
    pub fn all_shards(mut self, shards: impl IntoIterator<Item = Range<usize>>) -> Self {
        self.shards = shards.into_iter().collect();
        self
    }

    /// How many elements it has on this rank.
    pub fn elements(&self) -> usize {
        match (&self.own_shape, &self.shard) {
            (Some(shape), _) => shape.iter().product(),
            (None, Some(shard)) => shard.len() * self.stride(),
            (None, None) => self.all_elements(),
        }
    }

    /// Its label or first name, or else its position among the parameters.
    pub(crate) fn label(&self, position: usize) -> String {
        self.label.as_ref().or(self.names.first()).cloned().unwrap_or_else(|| format!("#{position}"))
    }

    pub(crate) fn all_elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn elements_before(&self) -> usize {
        self.shard.as_ref().map_or(0, |shard| shard.start * self.stride())
    }

    /// The elements in one index of the first axis.
    fn stride(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    /// The shape of what this rank holds.
    pub(crate) fn own_shape(&self) -> Vec<usize> {
        let of = |shard: &Range<usize>| [shard.len()].into_iter().chain(self.shape.iter().copied().skip(1)).collect();
        self.own_shape.clone().or(self.shard.as_ref().map(of)).unwrap_or_else(|| self.shape.clone())
    }

    /// How many rows it has. A vector is one row, and an empty tensor has none.
    pub(crate) fn rows(&self) -> usize {
        match self.shape[..] {
            _ if self.shape.len() < 2 || self.all_elements() == 0 => self.all_elements().min(1),
            [.., columns] if self.is_stack => self.all_elements() / columns,
            _ => self.shape[0],
        }
    }

    /// How many rows this rank has elements of.
    pub(crate) fn own_rows(&self) -> usize {
        self.elements().div_ceil(self.row_length())
    }

    /// The elements in a row, and at least 1.
    pub(crate) fn row_length(&self) -> usize {
        (self.all_elements() / self.rows().max(1)).max(1)
    }

    pub(super) fn check(&self, name: &str) -> Result<()> {
        let elements = self.shape.iter().try_fold(1_usize, |product, &extent| product.checked_mul(extent.max(1)));
        if elements.is_none_or(|elements| elements as u64 > 1 << 40) {
            bail!(Parameter, "`{name}` has the shape {:?}, and a tensor may have 2^40 elements", self.shape);
        }
        let extent = self.shape.first().copied().unwrap_or(1);
        if let Some(shard) = self.shard.as_ref().filter(|shard| shard.start > shard.end || shard.end > extent) {
            bail!(Parameter, "the shard {shard:?} of `{name}` does not lie in its first axis, which has {extent}");
        }
        if self.copies == 0 {
            bail!(Parameter, "`{name}` has 0 copies; count this rank's own");
        }
        Ok(())
    }
}
