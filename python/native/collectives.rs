//! The step's collectives, over a torch process group. They run no Python code, in which a signal could end a step
//! halfway.

use std::ops::Range;

use pyo3::prelude::*;
use recipe::{Partials, Transfers};

/// This rank, their number, their process group, the device on which that adds, and a list to which `lend` adds its
/// f64 tensors, the tables first.
pub type Ranks = (usize, usize, Py<PyAny>, Py<PyAny>, Py<PyAny>);

/// Adds a stretch of the tables over a process group.
pub fn all_reduce(py: Python<'_>, (_, _, group, device, blocks): &Ranks, partials: &Partials<'_>) -> PyResult<()> {
    let tables = blocks.bind(py).get_item(0)?;
    let first = (partials.address() - tables.call_method0("data_ptr")?.extract::<u64>()?) / 8;
    let stretch = tables.call_method1("narrow", (0, first, partials.len()))?;
    let sums = stretch.call_method1("to", (device,))?;
    group.bind(py).call_method1("allreduce", (vec![&sums],))?.call_method0("wait")?;
    if sums.is(&stretch) { Ok(()) } else { stretch.call_method1("copy_", (sums,)).map(drop) }
}

/// Passes stretches of the tables between the ranks, in one buffer each way.
pub fn all_to_all(
    py: Python<'_>,
    (_, count, group, device, blocks): &Ranks,
    transfers: &Transfers<'_>,
) -> PyResult<()> {
    let torch = py.import("torch")?;
    let tables = blocks.bind(py).get_item(0)?.call_method1("view", (torch.getattr("uint8")?,))?;
    let start: u64 = tables.call_method0("data_ptr")?.extract()?;
    let narrow = |bytes: &Range<u64>| tables.call_method1("narrow", (0, bytes.start - start, bytes.end - bytes.start));
    // Each side's stretches in the order of the ranks, and the bytes for each rank.
    let [(sends, sent), (receives, received)] =
        [transfers.sends().collect(), transfers.receives().collect()].map(|mut all: Vec<_>| {
            let mut lengths = vec![0; *count];
            all.sort_by_key(|(rank, _)| *rank);
            all.iter().for_each(|(rank, bytes)| lengths[*rank] += bytes.end - bytes.start);
            (all.into_iter().map(|(_, bytes)| bytes).collect::<Vec<_>>(), lengths)
        });
    let parts = sends.iter().chain([&(start..start)]).map(narrow).collect::<PyResult<Vec<_>>>()?;
    let outgoing = torch.call_method1("cat", (parts,))?.call_method1("to", (device,))?;
    let incoming = outgoing.call_method1("new_empty", (received.iter().sum::<u64>(),))?;
    group.bind(py).call_method1("alltoall_base", (&incoming, outgoing, received, sent))?.call_method0("wait")?;
    let mut at = 0;
    for bytes in &receives {
        narrow(bytes)?.call_method1("copy_", (incoming.call_method1("narrow", (0, at, bytes.end - bytes.start))?,))?;
        at += bytes.end - bytes.start;
    }
    Ok(())
}
