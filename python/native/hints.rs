//! Prefetches the objects in a long list. After a backward pass none is in the cache, and looking at a tensor is a
//! chain of three or four loads, each of which waits for the last.
//!
//! The hints guess at how CPython and torch lay their objects out. They are never read, so a wrong or a stale one
//! costs only time.

use pyo3::prelude::*;
use pyo3::types::PyList;
use recipe::internal::embed::prefetch;

use crate::layout::implementation;

/// How many items ahead they are asked for.
const DISTANCE: usize = 8;

/// The cache lines that a look at an object will need.
#[derive(Clone, Copy)]
pub struct Hint([usize; 7]);

impl Hint {
    pub fn object(object: &Bound<'_, PyAny>) -> Self {
        Self([object.as_ptr() as usize; 7])
    }

    /// For a list or a dict, whose fourth or fifth word points at its entries, and for what they are compared with.
    pub fn contents<T>(container: &Bound<'_, PyAny>, seen: &[T]) -> Self {
        let word = if container.is_instance_of::<PyList>() { 3 } else { 4 };
        // SAFETY: both types have at least five words.
        let entries = unsafe { *container.as_ptr().cast::<usize>().add(word) };
        let (object, seen) = (container.as_ptr() as usize, seen.as_ptr() as usize);
        Self([object, object + 32, entries, entries + 64, entries + 128, seen, seen + 56])
    }

    /// For a tensor's layout and address.
    #[inline]
    pub fn layout(tensor: &Bound<'_, PyAny>) -> Self {
        Self::tensor(tensor, |own, [_, _, storage, ..]| [own + 64, own + 128, storage + 16, storage + 60])
    }

    /// For the way to a tensor's gradient, and for its version.
    pub fn autograd(tensor: &Bound<'_, PyAny>) -> Self {
        Self::tensor(tensor, |_, [.., meta, _, version]| [meta, meta + 40, meta + 64, version + 16])
    }

    /// `others` gets the address of torch's `TensorImpl`, and its first words.
    #[inline]
    fn tensor(tensor: &Bound<'_, PyAny>, others: impl FnOnce(usize, [usize; 6]) -> [usize; 4]) -> Self {
        let Some(own) = implementation(tensor) else { return Self::object(tensor) };
        // SAFETY: the tensor keeps it alive, and it has several times as many words.
        let [a, b, c, d] = others(own, unsafe { *(own as *const [usize; 6]) }.map(|word| word & (usize::MAX >> 1)));
        Self([tensor.as_ptr() as usize + 16, own, own + 168, a, b, c, d])
    }

    #[inline]
    pub fn fetch(&self) {
        self.0.into_iter().for_each(prefetch);
    }
}

/// Fetches what a later item than the n-th will need.
#[inline]
pub fn fetch_ahead(hints: &[Hint], n: usize) {
    hints.get(n + DISTANCE).into_iter().for_each(Hint::fetch);
}
