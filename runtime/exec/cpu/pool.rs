//! Threads that share a list of jobs with their caller.
//!
//! The usual pools allocate as they queue work, and leave the calling thread idle. A step may not
//! allocate, and is often so short that it should not wait for a sleeping thread either.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use super::Ieee;

/// Takes a lock. No code here leaves its data half changed, so a panic elsewhere does not matter.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
struct Board {
    /// Takes jobs until there are none. It is there only while `Pool::each` is waiting for it.
    task: Option<&'static (dyn Fn(usize) + Sync)>,
    /// Counts tasks, so that a helper joins each only once.
    round: u64,
    working: usize,
    panic: Option<Box<dyn std::any::Any + Send>>,
    closed: bool,
}

#[derive(Default)]
struct Shared {
    board: Mutex<Board>,
    posted: Condvar,
    ended: Condvar,
}

/// The helpers of one calling thread.
pub struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
    /// The process that has the helpers. A forked child has none of them.
    process: u32,
}

impl Pool {
    /// Starts `threads - 1` helpers, or as many as the system allows.
    pub fn new(threads: usize) -> Self {
        let shared = Arc::new(Shared::default());
        let start = |thread: usize| {
            let shared = shared.clone();
            std::thread::Builder::new().name(format!("recipe-{thread}")).spawn(move || shared.help(thread)).ok()
        };
        Self { helpers: (1..threads).map_while(start).collect(), shared, process: std::process::id() }
    }

    /// Calls `work(thread, job)` once for each job below `jobs`. The caller is thread 0.
    pub fn each(&mut self, jobs: usize, work: &(dyn Fn(usize, usize) + Sync)) {
        let next = AtomicUsize::new(0);
        let task = |thread: usize| {
            while let job = next.fetch_add(1, Ordering::Relaxed)
                && job < jobs
            {
                work(thread, job);
            }
        };
        if jobs < 2 || self.helpers.is_empty() {
            return task(0);
        }
        let shared = &*self.shared;
        let mut board = lock(&shared.board);
        // SAFETY: the task is taken down, and its helpers waited for, before this function returns.
        board.task =
            Some(unsafe { std::mem::transmute::<&(dyn Fn(usize) + Sync), &'static (dyn Fn(usize) + Sync)>(&task) });
        board.round += 1;
        drop(board);
        shared.posted.notify_all();

        let own = catch_unwind(AssertUnwindSafe(|| task(0)));
        let mut board = lock(&shared.board);
        board.task = None;
        let mut board =
            shared.ended.wait_while(board, |board| board.working > 0).unwrap_or_else(PoisonError::into_inner);
        if let Some(panic) = board.panic.take().or(own.err()) {
            resume_unwind(panic);
        }
    }
}

impl Shared {
    fn help(&self, thread: usize) {
        let _ieee = Ieee::enter();
        let (mut board, mut joined) = (lock(&self.board), 0);
        while !board.closed {
            let Some(task) = board.task.filter(|_| board.round != joined) else {
                board = self.posted.wait(board).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            joined = board.round;
            board.working += 1;
            drop(board);
            let result = catch_unwind(AssertUnwindSafe(|| task(thread)));
            board = lock(&self.board);
            board.panic = board.panic.take().or(result.err());
            board.working -= 1;
            self.ended.notify_one();
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            return self.helpers.drain(..).for_each(std::mem::forget);
        }
        lock(&self.shared.board).closed = true;
        self.shared.posted.notify_all();
        self.helpers.drain(..).for_each(|helper| _ = helper.join());
    }
}
