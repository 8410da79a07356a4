//! The part of cuBLAS that multiplies batches, as plain loops. It holds its caller to what NVIDIA's manual allows.
//!
//! Its sums are exact before they are rounded, so that, as on a GPU, nothing can count on the tile kernel's bits.
#![allow(non_snake_case)]

use std::ffi::c_int;

use crate::capture::Stream;
use crate::control;
use crate::driver::report;
use crate::fault::{Result, bail, ensure};
use crate::float::{BF16, F16, F32, Format, Rounding};
use crate::memory;

#[derive(Default)]
pub struct Handle {
    stream: Stream,
    mode: c_int,
    has_workspace: bool,
}

#[unsafe(no_mangle)]
pub extern "C" fn cublasCreate_v2(handle: &mut *mut Handle) -> u32 {
    *handle = Box::into_raw(Box::default());
    report("cublasCreate", |control| {
        ensure!(control.contexts > 0, INVALID_CONTEXT, "no context is current");
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cublasDestroy_v2(_: Box<Handle>) -> u32 {
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cublasSetMathMode(handle: &mut Handle, mode: c_int) -> u32 {
    handle.mode = mode;
    0
}

/// As in cuBLAS, this goes back to the default workspace.
#[unsafe(no_mangle)]
pub extern "C" fn cublasSetStream_v2(handle: &mut Handle, stream: Stream) -> u32 {
    (handle.stream, handle.has_workspace) = (stream, false);
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cublasSetWorkspace_v2(handle: &mut Handle, address: u64, bytes: usize) -> u32 {
    handle.has_workspace = true;
    report("cublasSetWorkspace", |_| {
        ensure!(address.is_multiple_of(256), INVALID_VALUE, "the workspace is not aligned");
        memory::with_range(address, bytes, |_, _| ())
    })
}

/// Matrices that lie column by column.
#[derive(Clone, Copy)]
struct Operand {
    address: u64,
    dtype: c_int,
    leading: c_int,
    stride: i64,
    /// Their rows and columns as they lie there.
    size: [c_int; 2],
}

impl Operand {
    fn format(self) -> Result<(Format, usize)> {
        Ok(match self.dtype {
            0 => (F32, 4),
            2 => (F16, 2),
            14 => (BF16, 2),
            other => bail!(NOT_SUPPORTED, "the type {other} is not supported"),
        })
    }

    /// Lends `action` each entry of one of them, column by column.
    fn each(self, n: c_int, mut action: impl FnMut(Format, &mut [u8])) -> Result {
        let ((format, bytes), [rows, columns]) = (self.format()?, self.size.map(|size| size as usize));
        ensure!(
            self.leading >= self.size[0].max(1),
            INVALID_VALUE,
            "a leading size of {} for {rows} rows",
            self.leading
        );
        (0..columns).try_for_each(|column| {
            let start =
                self.address + bytes as u64 * (n as i64 * self.stride + column as i64 * self.leading as i64) as u64;
            memory::with_range(start, rows * bytes, |memory, range| {
                memory.write(range).chunks_mut(bytes).for_each(|entry| action(format, entry))
            })
        })
    }

    /// One of them, as a list of its stored columns or, if not `by_column`, of its rows.
    fn read(self, n: c_int, by_column: bool) -> Result<Vec<f64>> {
        let (mut values, [rows, columns]) = (Vec::new(), self.size.map(|size| size as usize));
        self.each(n, |format, entry| values.push(widen(format, entry)))?;
        Ok(if by_column {
            values
        } else {
            (0..values.len()).map(|at| values[at % columns * rows + at / columns]).collect()
        })
    }
}

fn widen(format: Format, entry: &[u8]) -> f64 {
    format.widen(entry.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte)))
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
pub extern "C" fn cublasGemmStridedBatchedEx(
    handle: &Handle, transa: c_int, transb: c_int, m: c_int, n: c_int, k: c_int, &alpha: &f32,
    a: u64, a_type: c_int, lda: c_int, a_stride: i64, b: u64, b_type: c_int, ldb: c_int, b_stride: i64,
    &beta: &f32, c: u64, c_type: c_int, ldc: c_int, c_stride: i64, count: c_int, compute: c_int, _algorithm: c_int,
) -> u32 {
    let a = Operand { address: a, dtype: a_type, leading: lda, stride: a_stride, size: if transa == 0 { [m, k] } else { [k, m] } };
    let b = Operand { address: b, dtype: b_type, leading: ldb, stride: b_stride, size: if transb == 0 { [k, n] } else { [n, k] } };
    let c = Operand { address: c, dtype: c_type, leading: ldc, stride: c_stride, size: [m, n] };
    report("cublasGemmStridedBatchedEx", |control: &mut control::Control| {
        ensure!(control.contexts > 0, INVALID_CONTEXT, "no context is current");
        ensure!(a_type == b_type && [a_type, 0].contains(&c_type), NOT_SUPPORTED, "these types do not go together");
        ensure!([68, 69].contains(&compute) && handle.mode == 16, NOT_SUPPORTED, "the sums may lose precision");
        ensure!(handle.has_workspace, INVALID_VALUE, "without a workspace of the caller's, cuBLAS may allocate");
        control.captures.run_now(handle.stream)?;
        control.count("launches", 1);
        (0..count).try_for_each(|matrix| {
            let (rows, columns, depth) = (a.read(matrix, transa != 0)?, b.read(matrix, transb == 0)?, k as usize);
            let dot = |column: &[f64], row: &[f64]| row.iter().zip(column).map(|(x, y)| x * y).sum::<f64>();
            let mut sums = columns.chunks(depth).flat_map(|column| rows.chunks(depth).map(move |row| dot(column, row)));
            c.each(matrix, |format, entry| {
                let added = if beta == 0.0 { 0.0 } else { f64::from(beta) * widen(format, entry) };
                let value = (f64::from(alpha) * sums.next().unwrap_or(f64::NAN) + added) as f32;
                entry.copy_from_slice(&format.narrow(value.into(), Rounding::Nearest).to_le_bytes()[..entry.len()]);
            })
        })
    })
}
