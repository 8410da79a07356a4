//! Shares a list of jobs between the calling thread and others.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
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
        self.share(jobs, 1, &|thread, run| run.for_each(|job| work(thread, job)));
    }

    /// The same for runs of jobs, which get shorter towards the end. It is for jobs that are small or alike.
    pub fn each_run(&mut self, jobs: usize, work: &(dyn Fn(usize, Range<usize>) + Sync)) {
        self.share(jobs, jobs, work);
    }

    fn share(&mut self, jobs: usize, longest: usize, work: &(dyn Fn(usize, Range<usize>) + Sync)) {
        let threads = self.threads.min(jobs);
        if threads < 2 {
            return work(0, 0..jobs);
        }
        let end_of = |start: usize| start + ((jobs - start) / (4 * threads)).clamp(1, longest);
        let (joined, next, panic) = (AtomicUsize::new(0), AtomicUsize::new(0), Mutex::new(None));
        let task = || {
            let (thread, _ieee) = (joined.fetch_add(1, Relaxed), Ieee::enter());
            let take_jobs = || {
                while thread < threads
                    && let Ok(start) =
                        next.fetch_update(Relaxed, Relaxed, |start| (start < jobs).then(|| end_of(start)))
                {
                    work(thread, start..end_of(start));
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
