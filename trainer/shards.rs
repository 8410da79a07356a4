//! Spreads a batch over threads, so that their number changes no bit of the result.

use std::panic::resume_unwind;
use std::thread;

use candle_core::Result;

/// Windows in a shard. Larger shards would also wake candle's own pool of threads.
const SHARD: usize = 2;

/// The results of `work` on each shard of the windows, in the shards' order.
pub fn map<R: Send>(windows: &[&[u8]], threads: usize, work: impl Fn(&[&[u8]]) -> Result<R> + Sync) -> Result<Vec<R>> {
    let run = |share: &[&[u8]]| share.chunks(SHARD).map(&work).collect::<Result<Vec<R>>>();
    let mut shares = windows.chunks(windows.len().div_ceil(SHARD * threads).max(1) * SHARD);
    let own = shares.next().unwrap_or_default();
    thread::scope(|scope| {
        let start = |share| (share, thread::Builder::new().spawn_scoped(scope, move || run(share)));
        let helpers: Vec<_> = shares.map(start).collect();
        let mut results = run(own)?;
        for (share, helper) in helpers {
            results.extend(match helper {
                Ok(helper) => helper.join().unwrap_or_else(|panic| resume_unwind(panic))?,
                // The system allows no more threads.
                Err(_) => run(share)?,
            });
        }
        Ok(results)
    })
}
