//! Prefetches the objects in a long list. After a backward pass none is in the cache, and looking at a tensor is a
//! chain of three or four loads, each of which waits for the last.

use pyo3::intern;
use pyo3::prelude::*;
use recipe::internal::embed::prefetch;

/// How many items ahead they are asked for.
const DISTANCE: usize = 8;

/// For each item, the cache lines that a look at it will need. They are never read, so a stale one does no harm.
#[derive(Default)]
pub struct Hints(Vec<[usize; 6]>);

impl Hints {
    pub fn push(&mut self, object: &Bound<'_, PyAny>) {
        self.0.push([object.as_ptr() as usize; 6]);
    }

    /// A tensor also has torch's C++ objects for itself and for its storage.
    pub fn push_tensor(&mut self, tensor: &Bound<'_, PyAny>) {
        let (py, object) = (tensor.py(), tensor.as_ptr() as usize);
        let inner = |outer: &Bound<'_, PyAny>| outer.getattr(intern!(py, "_cdata"))?.extract::<usize>();
        let storage = tensor.call_method0(intern!(py, "untyped_storage")).and_then(|storage| inner(&storage));
        let [own, storage] = [inner(tensor), storage].map(|address| address.unwrap_or(object));
        self.0.push([object, own, own + 64, own + 128, own + 176, storage + 16]);
    }

    /// The items that they are for.
    pub fn along<'a, T>(&'a self, items: &'a [T]) -> impl Iterator<Item = &'a T> {
        items.iter().enumerate().map(|(n, item)| {
            self.0.get(n + DISTANCE).into_iter().flatten().for_each(|&address| prefetch(address));
            item
        })
    }
}
