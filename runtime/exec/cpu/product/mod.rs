//! Matrix products on the CPU. Threads share out the tiles of the results.

mod microkernel;

pub use self::microkernel::Scratch;
use self::microkernel::{Line, SIDE, Tile, WIDTH, decode, encode};
use super::lanes::One;
use crate::compiler::ir::DType;
use crate::runtime::device::isa::{Isa, Kind};
use crate::runtime::exec::matrices::{Gemm, Operation, Source, Strided};

/// Tiles are made smaller, down to this side, until each thread has a few.
const SMALLEST: usize = 3 * WIDTH;
const JOBS_PER_THREAD: usize = 3;

type TileFn = unsafe fn(&Tile, &mut Scratch);

/// The fastest kernel for operands of a type. Each keeps as many sums as its registers hold.
fn kernel(isa: Isa, operands: DType) -> TileFn {
    macro_rules! with {
        ($lanes:ty, $rows:literal, $vectors:literal, $paired:literal $(, $features:literal)?) => {{
            $(#[target_feature(enable = $features)])?
            unsafe fn kernel(tile: &Tile, scratch: &mut Scratch) {
                // SAFETY: the caller's promise, and the CPU has been seen to have the features.
                unsafe { microkernel::tile::<$lanes, $rows, $vectors, $paired>(tile, scratch) }
            }
            kernel
        }};
    }
    match (isa.kind(), operands) {
        (Kind::Portable, DType::BF16) => with!(One, 4, 16, true),
        (Kind::Portable, _) => with!(One, 4, 16, false),
        #[cfg(target_arch = "x86_64")]
        (Kind::Avx2, _) => with!(super::x86::Avx2, 6, 2, false, "avx2,fma,f16c"),
        #[cfg(target_arch = "x86_64")]
        (Kind::Avx512, DType::BF16) if is_x86_feature_detected!("avx512bf16") => {
            with!(super::x86::Avx512, 12, 2, true, "avx512f,avx512bf16")
        }
        #[cfg(target_arch = "x86_64")]
        (Kind::Avx512, _) => with!(super::x86::Avx512, 12, 2, false, "avx512f"),
        #[cfg(target_arch = "aarch64")]
        (Kind::Neon, _) => with!(super::neon::Neon, 6, 4, false),
    }
}

/// An operation on a batch, cut into jobs. The cut changes no result.
pub struct Jobs {
    operation: Operation,
    isa: Isa,
    /// The rows and columns of a tile, and how many tiles lie down and across a matrix.
    tile: [usize; 2],
    grid: [usize; 2],
    pub count: usize,
}

impl Jobs {
    pub fn new(operation: Operation, matrices: usize, threads: usize, isa: Isa) -> Self {
        let mut side = SIDE;
        loop {
            let tile = operation.size.map(|size| size.div_ceil(size.div_ceil(side)).next_multiple_of(WIDTH));
            let grid = [0, 1].map(|n| operation.size[n].div_ceil(tile[n]));
            let count = matrices * grid[0] * grid[1];
            let with_work = if operation.is_mirrored { (count + matrices * grid[0]) / 2 } else { count };
            if threads == 1 || with_work >= JOBS_PER_THREAD * threads || side <= SMALLEST {
                return Self { operation, isa, tile, grid, count };
            }
            side = SMALLEST.max(side * 2 / 3);
        }
    }

    /// Which matrix of the batch a job belongs to.
    pub fn matrix(&self, job: usize) -> usize {
        job / (self.grid[0] * self.grid[1])
    }

    /// # Safety
    ///
    /// The matrices must be live, nothing may be writing the operands, and each job must run only once.
    pub unsafe fn run(&self, job: usize, scratch: &mut Scratch) {
        let (Operation { source, out, size, is_mirrored }, n) = (self.operation, self.matrix(job));
        let at @ [row, column] = [job / self.grid[1] % self.grid[0] * self.tile[0], job % self.grid[1] * self.tile[1]];
        if is_mirrored && column > row {
            return;
        }
        let (size, is_triangle) = ([0, 1].map(|n| self.tile[n].min(size[n] - at[n])), is_mirrored && row == column);
        // SAFETY: the caller's promise. A tile below the diagonal has its mirror image to itself too.
        unsafe {
            if let Source::Product(gemm) = source {
                let (a, b) = (gemm.a.from(n, [row, 0]), gemm.b.from(n, [0, column]));
                let gemm = Gemm { a, b, addend: gemm.addend.map(|addend| addend.from(n, at)), ..gemm };
                kernel(self.isa, a.dtype)(&Tile { gemm, out: out.from(n, at), size, is_triangle }, scratch);
            } else {
                let mut line: Line = [0; _];
                for row in row..row + size[0] {
                    for (column, value) in (column..).zip(line[..size[1]].chunks_mut(1)) {
                        match source {
                            Source::Copy(from) => decode::<One>(from.from(n, [row, column]), value, 1),
                            _ => value[0] = f32::from(row == column).to_bits(),
                        }
                    }
                    encode::<One>(&line[..size[1]], out.from(n, [row, column]));
                }
            }
            if is_mirrored {
                let mirror = if out.dtype == DType::F32 { mirror::<u32> } else { mirror::<u16> };
                mirror(out.from(n, at), out.from(n, [column, row]), size, is_triangle);
            }
        }
    }
}

/// Copies a tile to its mirror image, a few rows at a time so that both stay in the cache.
unsafe fn mirror<T: Copy>(from: Strided, to: Strided, [rows, columns]: [usize; 2], is_triangle: bool) {
    let (side, from, to) = (from.steps[0], from.address as *const T, to.address as *mut T);
    for top in (0..rows).step_by(WIDTH) {
        let end = rows.min(top + WIDTH);
        for column in 0..if is_triangle { end } else { columns } {
            for row in if is_triangle { top.max(column + 1) } else { top }..end {
                // SAFETY: the caller's promise.
                unsafe { *to.add(column * side + row) = *from.add(row * side + column) };
            }
        }
    }
}
