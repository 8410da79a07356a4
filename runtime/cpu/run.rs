//! Decoding and encoding runs of an array's elements.

use std::ptr::NonNull;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::codec::{Codec, F16, Half, with_codec};
use super::grouped;
use super::simd::{LANES, Portable, Simd};
use crate::compiler::ir::{DType, Format, GROUP, noise};

/// Where a run of an array's elements lies. For a grouped format it starts a group.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    parts: [u64; 2],
    /// The index of its first element in the whole tensor, which random bits go by.
    start: u32,
}

impl Run {
    /// The run from element `start` and group `group` of an array with these parts.
    #[inline(always)]
    pub fn new(format: Format, [main, extra]: [u64; 2], start: usize, group: usize) -> Self {
        let (sizes, entry) = (format.sizes(), if format.is_grouped() { group } else { start });
        Self { parts: [main + (start * sizes[0]) as u64, extra + (entry * sizes[1]) as u64], start: start as u32 }
    }

    /// The same run, of a shard that starts after this many elements.
    #[inline(always)]
    pub fn after(self, elements: u32) -> Self {
        Self { start: self.start.wrapping_add(elements), ..self }
    }

    #[inline(always)]
    fn pointer<T>(self, part: usize) -> *mut T {
        if size_of::<T>() == 0 { NonNull::dangling().as_ptr() } else { self.parts[part] as *mut T }
    }

    /// # Safety
    ///
    /// The part must have that many entries of this type, which nothing is writing.
    #[inline(always)]
    unsafe fn part<'a, T>(self, part: usize, count: usize) -> &'a [T] {
        // SAFETY: the caller's promise.
        unsafe { from_raw_parts(self.pointer(part), count) }
    }

    /// # Safety
    ///
    /// The part must have that many entries of this type, which nothing else is using.
    #[inline(always)]
    pub unsafe fn part_mut<'a, T>(self, part: usize, count: usize) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { from_raw_parts_mut(self.pointer(part), count) }
    }

    /// The random bits for its n-th element.
    #[inline(always)]
    fn noise(self, key: u32, n: usize) -> u32 {
        noise(key, self.start.wrapping_add(n as u32))
    }
}

/// How many of `count` elements are in vectors that may take a shortcut.
#[inline(always)]
fn in_vectors<C: Codec, S: Simd>(count: usize) -> usize {
    if C::SHORTCUTS && S::SHORTCUTS { count / LANES * LANES } else { 0 }
}

#[inline(always)]
fn decode_plainly<C: Codec>(main: &[C::Main], extra: &[C::Extra], out: &mut [f32]) {
    for ((out, &main), &extra) in out.iter_mut().zip(main).zip(extra) {
        *out = C::decode(main, extra);
    }
}

#[inline(always)]
fn encode_plainly<C: Codec>(
    values: &[f32],
    main: &mut [C::Main],
    extra: &mut [C::Extra],
    noise: impl Fn(usize) -> u32,
) {
    for (n, ((&value, main), extra)) in values.iter().zip(main).zip(extra).enumerate() {
        (*main, *extra) = C::encode(value, noise(n));
    }
}

#[inline(always)]
unsafe fn decode_each<C: Codec, S: Simd>(main: &[C::Main], extra: &[C::Extra], out: &mut [f32]) {
    let done = in_vectors::<C, S>(out.len());
    let vectors = out[..done].as_chunks_mut().0.iter_mut().zip(main.as_chunks().0).zip(extra.as_chunks().0);
    for ((out, main), extra) in vectors {
        // SAFETY: the promise made to `decode`.
        match unsafe { C::shortcut_decode::<S>(*main, *extra) } {
            Some(values) => *out = values,
            None => decode_plainly::<C>(main, extra, out),
        }
    }
    decode_plainly::<C>(&main[done..], &extra[done..], &mut out[done..]);
}

#[inline(always)]
unsafe fn encode_each<C: Codec, S: Simd>(
    values: &[f32],
    main: &mut [C::Main],
    extra: &mut [C::Extra],
    noise: impl Fn(usize) -> u32,
) {
    let done = in_vectors::<C, S>(values.len());
    let vectors = values[..done].as_chunks().0.iter().zip(main.as_chunks_mut().0).zip(extra.as_chunks_mut().0);
    for ((values, main), extra) in vectors {
        // SAFETY: the promise made to `encode`.
        match unsafe { C::shortcut_encode::<S>(*values) } {
            Some(encoded) => (*main, *extra) = encoded,
            None => encode_plainly::<C>(values, main, extra, |_| 0),
        }
    }
    encode_plainly::<C>(&values[done..], &mut main[done..], &mut extra[done..], |n| noise(done + n));
}

/// Converts whole vectors with one function, and what is left with another.
#[inline(always)]
fn convert<A: Copy, B, const N: usize>(
    from: &[A],
    to: &mut [B],
    many: impl Fn([A; N]) -> [B; N],
    one: impl Fn(A) -> B,
) {
    let ((from, from_rest), (to, to_rest)) = (from.as_chunks(), to.as_chunks_mut());
    for (to, &from) in to.iter_mut().zip(from) {
        *to = many(from);
    }
    for (to, &from) in to_rest.iter_mut().zip(from_rest) {
        *to = one(from);
    }
}

/// Decodes a run.
///
/// # Safety
///
/// The run must have `out.len()` elements in this format, apart from `out`, and the CPU must have `S`.
#[inline(always)]
pub unsafe fn decode<S: Simd>(format: Format, run: Run, out: &mut [f32]) {
    let (n, groups) = (out.len(), out.len().div_ceil(GROUP));
    // SAFETY: the caller's promise.
    unsafe {
        match format {
            Format::Plain(DType::F16) => convert(
                run.part(0, n),
                out,
                #[inline(always)]
                |x| S::widen(x),
                F16::widen,
            ),
            Format::Int8 => grouped::decode::<true>(run.part(0, n), run.part(1, groups), out),
            _ => with_codec!(format, C => decode_each::<C, S>(run.part(0, n), run.part(1, n), out),
                else grouped::decode::<false>(run.part(0, n), run.part(1, groups), out)),
        }
    }
}

/// Encodes a run.
///
/// # Safety
///
/// As for [`decode`], and nothing else may be using the run.
#[inline(always)]
pub unsafe fn encode<S: Simd>(format: Format, run: Run, values: &[f32], key: u32) {
    let (n, groups, noise) = (values.len(), values.len().div_ceil(GROUP), |n| run.noise(key, n));
    // SAFETY: the caller's promise.
    unsafe {
        match format {
            Format::Plain(DType::F16) => convert(
                values,
                run.part_mut(0, n),
                #[inline(always)]
                |x| S::narrow(x),
                F16::narrow,
            ),
            Format::Int8 => grouped::encode::<true>(values, run.part_mut(0, n), run.part_mut(1, groups), noise),
            _ => with_codec!(format, C => encode_each::<C, S>(values, run.part_mut(0, n), run.part_mut(1, n), noise),
                else grouped::encode::<false>(values, run.part_mut(0, n), run.part_mut(1, groups), noise)),
        }
    }
}

/// The runs that are a tensor's rows.
fn each_row(format: Format, parts: [u64; 2], length: usize) -> impl Iterator<Item = Run> {
    (0..).map(move |row| Run::new(format, parts, row * length, row * length.div_ceil(GROUP)))
}

/// Decodes a whole tensor.
///
/// # Safety
///
/// The parts must hold that many elements in this format, in that many rows, and be aligned for it.
pub unsafe fn decode_all(format: Format, parts: [u64; 2], elements: usize, rows: usize) -> Vec<f32> {
    let (mut values, length) = (vec![0.0; elements], (elements / rows.max(1)).max(1));
    for (out, run) in values.chunks_mut(length).zip(each_row(format, parts, length)) {
        // SAFETY: the caller's promise.
        unsafe { decode::<Portable>(format, run, out) };
    }
    values
}

/// Encodes a whole tensor.
///
/// # Safety
///
/// As for [`decode_all`], and nothing else may be using the parts.
pub unsafe fn encode_all(format: Format, parts: [u64; 2], values: &[f32], rows: usize, key: u32) {
    let length = (values.len() / rows.max(1)).max(1);
    for (values, run) in values.chunks(length).zip(each_row(format, parts, length)) {
        // SAFETY: the caller's promise.
        unsafe { encode::<Portable>(format, run, values, key) };
    }
}
