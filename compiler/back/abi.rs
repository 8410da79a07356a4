//! The structs that the host hands to a step. Each is declared here alone: the CPU back end uses it as it is, and the
//! CUDA source and the launch manifest are printed from its [`Description`].
//!
//! Manifest format 1 fixes their fields and offsets, and format 2 adds the extents. Every `u64` that names a table is its address on the device.

use bytemuck::{Pod, Zeroable};
use serde::Serialize;

use crate::compiler::ir::{Dim, Level, PerLevel};

/// A struct's fields, for the CUDA source and the manifest.
#[derive(Debug, Serialize)]
pub struct Description {
    /// Its name in Rust and in CUDA.
    pub name: &'static str,
    /// What it is for.
    pub doc: &'static str,
    /// Its fields, in order and without gaps.
    pub fields: Vec<Field>,
}

/// One field of a [`Description`].
#[derive(Debug, Serialize)]
pub struct Field {
    /// Its name.
    pub name: &'static str,
    /// What it holds.
    pub doc: &'static str,
    /// The type of its entries: `u32`, `u64` or `f64`.
    pub scalar: &'static str,
    /// For an array, the CUDA constant that is its length.
    pub length: Option<&'static str>,
    /// How many entries it has.
    pub count: usize,
    /// Where it starts, in bytes.
    pub offset: usize,
    /// Its size in bytes.
    pub bytes: usize,
}

macro_rules! launch_structs {
    ($(#[doc = $doc:literal] struct $name:ident { $(#[doc = $about:literal] $field:ident: $type:ty,)+ })+) => {$(
        #[doc = $doc]
        #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name {
            $(#[doc = $about] pub $field: $type,)+
        }

        impl $name {
            fn describe() -> Description {
                let fields = vec![$(Field {
                    name: stringify!($field),
                    doc: $about.trim(),
                    scalar: <$type>::SCALAR,
                    length: <$type>::LENGTH.map(|(name, _)| name),
                    count: <$type>::LENGTH.map_or(1, |(_, count)| count),
                    offset: std::mem::offset_of!(Self, $field),
                    bytes: size_of::<$type>(),
                }),+];
                Description { name: stringify!($name), doc: $doc.trim(), fields }
            }
        }
    )+};
}

launch_structs! {
    /// A tensor. At element level its tables count pieces, and only those of this rank's shard.
    struct Record {
        /// How many elements it has, on all ranks together.
        elements: u64,
        /// The length of the runs of elements that no piece crosses.
        segment: u64,
        /// One over the number of ranks that hold the same shard.
        weight: f64,
        /// Its variant.
        variant: u32,
        /// Where its group's row of the settings table starts.
        settings: u32,
        /// A hash of its name, which seeds its random bits.
        name: u32,
        /// Pieces in each segment.
        pieces_per_segment: u32,
        /// Pieces in each job.
        pieces_per_job: u32,
        /// This rank.
        rank: u32,
        /// The elements before this rank's shard, modulo 2^32.
        elements_before: u32,
        /// The pieces before it, if the tensor has several items of a level.
        pieces_before: u32,
        /// The pieces of all shards in that case, and else this one's.
        all_pieces: u32,
        /// Padding.
        unused: u32,
        /// How many items it has; 0 at a level that its variant does not use.
        items: PerLevel<u32>,
        /// Its first item, among those of all tensors.
        first: PerLevel<u32>,
        /// Threads in the team that works on one item: a power of two up to a warp, or the whole block.
        width: PerLevel<u32>,
    }

    /// A batch of one tensor's items, which a CUDA block or a CPU thread takes at once.
    struct Job {
        /// The tensor.
        tensor: u32,
        /// Which of its batches this is.
        index: u32,
    }

    /// The first argument of a launch: the tables, which stay the same from step to step.
    struct Frame {
        /// A `Record` for each tensor.
        records: u64,
        /// For each tensor and each array of the plan, the addresses of the main and the extra part.
        pointers: u64,
        /// The settings table, of f64.
        settings: u64,
        /// The run's variables, of f64, and then the history's copies of them.
        variables: u64,
        /// For each `TensorField`, such as the update count, eight bytes for each tensor.
        columns: u64,
        /// The f64 that ranks exchange.
        shared: u64,
        /// What stands in for a gradient that this rank lacks, or 0.
        zeros: u64,
        /// Scratch: for each cell of a level, an f64 for each item.
        cells: PerLevel<u64>,
        /// The `Job`s of each level.
        jobs: PerLevel<u64>,
        /// How many items there are, over all tensors.
        items: PerLevel<u32>,
        /// How many jobs there are.
        job_count: PerLevel<u32>,
        /// The `Extent`s. A tensor's start at its first block plus twice its own index.
        extents: u64,
    }

    /// Where a block starts. One more follows a tensor's last block, and a tensor without blocks counts as one.
    struct Extent {
        /// Its first element in a square matrix of each side: rows, columns, short and long.
        squares: [u64; Dim::ALL.len()],
        /// The length of its rows.
        columns: u64,
        /// Its first row.
        row: u32,
        /// Its first piece on this rank.
        piece: u32,
    }

    /// An operand or the result of a batch of matrix operations.
    struct Matrices {
        /// The first element, or 0 if there is no such operand.
        address: u64,
        /// Bytes from one matrix to the next.
        stride: u64,
        /// Elements from one row to the next.
        down: u64,
        /// Elements from one column to the next.
        across: u64,
        /// The elements' type: 0 for fp32, 1 for bf16 and 2 for fp16.
        dtype: u64,
    }

    /// The rest of such a batch: `alpha * (a @ b) + beta * addend`.
    struct Sizes {
        /// The result's rows.
        rows: u32,
        /// Its columns.
        columns: u32,
        /// The inner size.
        depth: u32,
        /// Whether its lower triangle is mirrored.
        is_mirrored: u32,
        /// The product's factor.
        alpha: f64,
        /// The addend's.
        beta: f64,
    }

    /// The second argument of a launch, which changes with each call. The gradients' addresses follow these fields.
    struct Call {
        /// Four zeroed u32, which only this kernel touches.
        sync: u64,
        /// Host memory for the count of stalls and the flags, or 0.
        mail: u64,
        /// The gradients' addresses, if there are more than fit in the argument.
        table: u64,
        /// The call's number, which goes into the mail.
        number: u64,
    }
}

impl Call {
    /// How many u64 come before the gradients' addresses.
    pub const WORDS: usize = size_of::<Self>() / 8;
}

/// The structs of the kernels that multiply matrices.
pub fn describe_products() -> [Description; 2] {
    [Matrices::describe(), Sizes::describe()]
}

/// The structs of a step whose argument has room for this many gradients. One without extents leaves them out.
pub fn describe(grads: usize, has_extents: bool) -> Vec<Description> {
    let mut call = Call::describe();
    call.fields.push(Field {
        name: "grads",
        doc: "Each tensor's gradient, or 0 if it has none.",
        scalar: u64::SCALAR,
        length: Some("GRADS"),
        count: grads,
        offset: size_of::<Call>(),
        bytes: 8 * grads,
    });
    let mut frame = Frame::describe();
    frame.fields.pop_if(|_| !has_extents);
    [frame, call, Record::describe(), Job::describe()].into_iter().chain(has_extents.then(Extent::describe)).collect()
}

/// A type that a field may have.
trait FieldType {
    const SCALAR: &'static str;
    const LENGTH: Option<(&'static str, usize)> = None;
}

impl FieldType for u32 {
    const SCALAR: &'static str = "u32";
}

impl FieldType for u64 {
    const SCALAR: &'static str = "u64";
}

impl FieldType for f64 {
    const SCALAR: &'static str = "f64";
}

impl<T: FieldType> FieldType for PerLevel<T> {
    const SCALAR: &'static str = T::SCALAR;
    const LENGTH: Option<(&'static str, usize)> = Some(("LEVELS", Level::ALL.len()));
}

impl<T: FieldType> FieldType for [T; Dim::ALL.len()] {
    const SCALAR: &'static str = T::SCALAR;
    const LENGTH: Option<(&'static str, usize)> = Some(("SIDES", Dim::ALL.len()));
}
