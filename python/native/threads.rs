//! Lends torch's OpenMP threads to the step.

use std::sync::atomic::{AtomicUsize, Ordering};

use pyo3::prelude::*;
use recipe::internal::embed::{OpenMp, Parallel};

static PARALLEL: AtomicUsize = AtomicUsize::new(0);

/// Gives the address of `GOMP_parallel` in torch's runtime, or 0 for the step to use threads of its own.
#[pyfunction]
pub fn use_openmp(address: usize) {
    PARALLEL.store(address, Ordering::Relaxed);
}

/// Does the step's work on torch's threads, of which there are so many.
pub fn on_torch_threads<T>(threads: usize, work: impl FnOnce() -> T) -> T {
    // SAFETY: the package has given that function's address or 0, and takes it back in a forked child.
    unsafe {
        let parallel = std::mem::transmute::<usize, Option<Parallel>>(PARALLEL.load(Ordering::Relaxed));
        OpenMp::lend(parallel.map(|parallel| OpenMp { parallel, threads: threads as u32 }), work)
    }
}
