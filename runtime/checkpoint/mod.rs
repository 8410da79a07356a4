//! Checkpoints as files.
//!
//! A checkpoint is a safetensors file. Its one metadata key, `recipe`, holds JSON: `format`, the
//! `metadata` strings, and a `sha256` of those and of every tensor's name, type, shape and bytes.

pub mod reconcile;
pub(super) mod variables;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::device::Element;
use super::files::{hex, write_atomic};
use super::layout::parts::stored_type;
use crate::compiler::ir::EntryType;
use crate::error::bail;
use crate::{Error, ErrorKind, Result};

/// The version of the format that this code writes. It reads this and all earlier ones.
const FORMAT: u32 = 1;
const HEADER_KEY: &str = "recipe";
/// The most bytes in the table of tensors and the metadata together. safetensors writes no more.
const MAX_HEADER: u64 = 100_000_000;

/// Named tensors and strings: an optimizer's state, and whatever else a run must keep.
///
/// [`Optimizer::checkpoint`](crate::Optimizer::checkpoint) makes one. Names that start with
/// `optimizer` are its own.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Checkpoint {
    pub(super) tensors: BTreeMap<String, StoredTensor>,
    metadata: BTreeMap<String, String>,
}

/// A tensor's little-endian bytes.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct StoredTensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    #[serde(default)]
    sha256: String,
    #[serde(default)]
    metadata: BTreeMap<String, String>,
}

impl Checkpoint {
    /// Adds a tensor, or replaces the one of that name.
    pub fn insert<T: Element>(&mut self, name: &str, shape: &[usize], data: &[T]) -> Result<()> {
        if shape.iter().try_fold(1_usize, |product, &extent| product.checked_mul(extent)) != Some(data.len()) {
            bail!(Usage, "`{name}` has {} elements, which is not the shape {shape:?}", data.len());
        }
        if name == "__metadata__" {
            bail!(Usage, "safetensors keeps the name `{name}` for itself");
        }
        let entry = StoredTensor {
            dtype: stored_type(EntryType::Float(T::DTYPE)),
            shape: shape.to_vec(),
            bytes: bytemuck::cast_slice(data).to_vec(),
        };
        self.tensors.insert(name.to_owned(), entry);
        Ok(())
    }

    /// A tensor's shape and elements.
    pub fn get<T: Element>(&self, name: &str) -> Result<(Vec<usize>, Vec<T>)> {
        let entry = self.entry(name)?;
        if entry.dtype != stored_type(EntryType::Float(T::DTYPE)) {
            bail!(
                Checkpoint,
                "the checkpoint's `{name}` is {}, not {}",
                entry.dtype,
                stored_type(EntryType::Float(T::DTYPE))
            );
        }
        Ok((entry.shape.clone(), bytemuck::pod_collect_to_vec(&entry.bytes)))
    }

    /// The names of its tensors, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// Adds a string, or replaces the one of that key.
    pub fn set_metadata(&mut self, key: &str, value: impl Into<String>) {
        self.metadata.insert(key.to_owned(), value.into());
    }

    /// One of its strings.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    /// Writes it. The file is replaced whole or not at all, and equal checkpoints give equal files.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let failed = |cause: &dyn fmt::Display| {
            Error::new(ErrorKind::Checkpoint, format!("cannot save {}: {cause}", path.display()))
        };
        let header = Header { format: FORMAT, sha256: self.hash(), metadata: self.metadata.clone() };
        let header =
            HashMap::from([(HEADER_KEY.to_owned(), serde_json::to_string(&header).map_err(|cause| failed(&cause))?)]);
        let views =
            self.tensors.iter().map(|(name, e)| Ok((name, TensorView::new(e.dtype, e.shape.clone(), &e.bytes)?)));
        let bytes = views.collect::<Result<Vec<_>, _>>().and_then(|views| safetensors::serialize(views, Some(header)));
        write_atomic(path, &bytes.map_err(|cause| failed(&cause))?)
    }

    /// Reads one, and refuses it if a single bit has changed.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let (path, shown) = (path.as_ref(), path.as_ref().display());
        let damaged = |cause: &dyn fmt::Display| {
            Error::new(ErrorKind::Checkpoint, format!("{shown} is damaged, or is no checkpoint: {cause}"))
        };
        let file = File::open(path).map_err(|cause| Error::io(path, cause))?;
        let length = file.metadata().map_or(0, |metadata| metadata.len());
        // Each part is checked before the next is read, and no count that the file gives is trusted with memory.
        let read = |count: u64| {
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(count.min(length) as usize).map_err(|cause| Error::io(path, cause.into()))?;
            (&file).take(count).read_to_end(&mut bytes).map_err(|cause| Error::io(path, cause))?;
            Ok(bytes)
        };
        let part = |count| match read(count)? {
            bytes if bytes.len() as u64 == count => Ok(bytes),
            _ => Err(damaged(&"it ends too soon")),
        };
        let size = u64::from_le(bytemuck::pod_read_unaligned(&part(8)?));
        if size > MAX_HEADER {
            return Err(damaged(&format!("its header would have {size} bytes, and the limit is {MAX_HEADER}")));
        }
        let table: Metadata = serde_json::from_slice(&part(size)?).map_err(|cause| damaged(&cause))?;
        let header = table.metadata().as_ref().and_then(|strings| strings.get(HEADER_KEY));
        let header = header.ok_or_else(|| damaged(&"it is a safetensors file without a `recipe` header"))?;
        let header: Header = serde_json::from_str(header).map_err(|cause| damaged(&cause))?;
        if !(1..=FORMAT).contains(&header.format) {
            bail!(Checkpoint, "{shown} has format {}, and this release of recipe reads up to {FORMAT}", header.format);
        }
        let mut stored: Vec<_> = table.tensors().into_iter().collect();
        stored.sort_by_key(|(_, info)| info.data_offsets);
        let mut tensors = BTreeMap::new();
        for (name, info) in stored {
            // The table has checked that the tensors follow one another, each with the size of its shape.
            let bytes = part((info.data_offsets.1 - info.data_offsets.0) as u64)?;
            tensors.insert(name, StoredTensor { dtype: info.dtype, shape: info.shape.clone(), bytes });
        }
        if !read(1)?.is_empty() {
            return Err(damaged(&"it goes on after its last tensor"));
        }
        let checkpoint = Self { tensors, metadata: header.metadata };
        if checkpoint.hash() == header.sha256 { Ok(checkpoint) } else { Err(damaged(&"its checksum does not match")) }
    }

    pub(super) fn entry(&self, name: &str) -> Result<&StoredTensor> {
        self.tensors
            .get(name)
            .ok_or_else(|| Error::new(ErrorKind::Checkpoint, format!("the checkpoint has no `{name}`")))
    }

    fn hash(&self) -> String {
        let mut hash = Sha256::new();
        let mut field = |bytes: &[u8]| {
            hash.update((bytes.len() as u64).to_le_bytes());
            hash.update(bytes);
        };
        self.metadata.iter().flat_map(|(key, value)| [key, value]).for_each(|text| field(text.as_bytes()));
        for (name, entry) in &self.tensors {
            let shape: Vec<u8> = entry.shape.iter().flat_map(|&extent| (extent as u64).to_le_bytes()).collect();
            [name.as_bytes(), entry.dtype.to_string().as_bytes(), &shape, &entry.bytes]
                .into_iter()
                .for_each(&mut field);
        }
        hex(&hash.finalize())
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoint({} tensors, sha256 {})", self.tensors.len(), self.hash())
    }
}
