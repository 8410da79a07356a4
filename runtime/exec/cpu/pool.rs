//! Shares a list of jobs between the calling thread and others.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::Ieee;
use super::helpers::{Helpers, lock};
use super::openmp::OpenMp;

/// A number of threads. They are a framework's where it has [lent](OpenMp::lend) them, and else the process's helpers.
pub struct Pool {
    threads: usize,
    helpers: Option<Arc<Helpers>>,
}

impl Pool {
    /// It starts no thread until one is needed.
    pub fn new(threads: usize) -> Self {
        Self { threads, helpers: None }
    }

    /// Calls `work(thread, job)` once for each job below `jobs`. Calls that run at once have different `thread`s.
    pub fn each(&mut self, jobs: usize, work: &(dyn Fn(usize, usize) + Sync)) {
        let threads = self.threads.min(jobs);
        if threads < 2 {
            return (0..jobs).for_each(|job| work(0, job));
        }
        let (joined, next, panic) = (AtomicUsize::new(0), AtomicUsize::new(0), Mutex::new(None));
        let task = || {
            let (thread, _ieee) = (joined.fetch_add(1, Ordering::Relaxed), Ieee::enter());
            let take_jobs = || {
                while thread < threads
                    && let job = next.fetch_add(1, Ordering::Relaxed)
                    && job < jobs
                {
                    work(thread, job);
                }
            };
            if let Err(cause) = catch_unwind(AssertUnwindSafe(take_jobs)) {
                *lock(&panic) = Some(cause);
            }
        };
        match OpenMp::lent() {
            Some(team) => team.run(&task),
            None => {
                self.helpers.take_if(|helpers| helpers.are_gone());
                self.helpers.get_or_insert_with(Helpers::shared).run(threads - 1, &task);
            }
        }
        if let Some(cause) = lock(&panic).take() {
            resume_unwind(cause);
        }
    }
}
