//! A 64-bit checksum that depends on each word's position. `templates/checksum.cu` computes the same on a GPU.
//!
//! It is a sum of one term for each eight bytes, so any threads can add their parts in any order. A term is a
//! bijection of its word, so a change within one word always shows.

use std::sync::atomic::{AtomicU64, Ordering};

use super::link::Span;
use crate::runtime::device::isa::Isa;
use crate::runtime::exec::cpu::Pool;

/// The bytes in one thread's job.
const JOB: usize = 1 << 18;

#[inline(always)]
fn term(word: [u8; 8], index: usize) -> u64 {
    let start = u64::from_le_bytes(word) ^ (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = (0..2).fold(start, |x, _| (x ^ x >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93));
    x ^ x >> 32
}

/// The part of some bytes that start at the word `first`. The last word is filled up with zeros.
pub fn checksum(bytes: &[u8], first: usize) -> u64 {
    let ((words, rest), mut last) = (bytes.as_chunks(), [0; 8]);
    last[..rest.len()].copy_from_slice(rest);
    let start = if rest.is_empty() { 0 } else { term(last, first + words.len()) };
    Isa::best().call(
        #[inline(always)]
        || words.iter().enumerate().fold(start, |sum, (n, &word)| sum.wrapping_add(term(word, first + n))),
    )
}

/// The checksum of host memory, on all of a pool's threads.
///
/// # Safety
///
/// Nothing may be writing it.
pub(super) unsafe fn checksum_on(pool: &mut Pool, span: Span) -> u64 {
    // SAFETY: the caller's promise.
    let (bytes, sum) = (unsafe { span.bytes() }, AtomicU64::new(0));
    pool.each(bytes.len().div_ceil(JOB), &|_, job| {
        let start = job * JOB;
        sum.fetch_add(checksum(&bytes[start..bytes.len().min(start + JOB)], start / 8), Ordering::Relaxed);
    });
    sum.into_inner()
}
