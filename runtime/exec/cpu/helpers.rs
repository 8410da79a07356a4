//! The threads that help all of a process's optimizers. They end when the last of those has gone.
//!
//! The usual pools allocate as they queue work, and leave the calling thread idle. A step may not
//! allocate, and is often so short that it should not wait for a sleeping thread either.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::JoinHandle;

/// Takes a lock. No code here leaves its data half changed, so a panic elsewhere does not matter.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Work that any number of threads may join. It does not panic.
pub type Task<'a> = &'a (dyn Fn() + Sync);

/// A task, while its caller is waiting for it.
struct Post {
    task: Task<'static>,
    /// How many more helpers may join, and how many are at work.
    wanted: usize,
    working: usize,
}

#[derive(Default)]
struct Board {
    /// A post keeps its place.
    posts: Vec<Option<Post>>,
    threads: Vec<JoinHandle<()>>,
    closed: bool,
}

#[derive(Default)]
struct Shared {
    board: Mutex<Board>,
    posted: Condvar,
    ended: Condvar,
}

pub struct Helpers {
    shared: Arc<Shared>,
    process: u32,
}

impl Helpers {
    /// Those of this process.
    pub fn shared() -> Arc<Self> {
        static CURRENT: Mutex<Weak<Helpers>> = Mutex::new(Weak::new());
        let new = || Arc::new(Self { shared: Arc::default(), process: std::process::id() });
        // A fork may have come while another thread held the lock.
        let Ok(mut current) = CURRENT.try_lock() else { return new() };
        let helpers = current.upgrade().filter(|helpers| !helpers.are_gone()).unwrap_or_else(new);
        *current = Arc::downgrade(&helpers);
        helpers
    }

    /// Whether this is a forked child, which has none of the threads.
    pub fn are_gone(&self) -> bool {
        self.process != std::process::id()
    }

    /// Runs a task here, and on up to `wanted` helpers that are free before it ends here.
    pub fn run(&self, wanted: usize, task: Task<'_>) {
        let mut board = lock(&self.shared.board);
        while board.threads.len() < wanted {
            let (name, shared) = (format!("recipe-{}", board.threads.len() + 1), self.shared.clone());
            let Ok(thread) = std::thread::Builder::new().name(name).spawn(move || shared.help()) else { break };
            board.threads.push(thread);
        }
        let place = board.posts.iter().position(Option::is_none).unwrap_or_else(|| {
            board.posts.push(None);
            board.posts.len() - 1
        });
        // SAFETY: the task is taken down, and its helpers waited for, before this function returns.
        let posted = unsafe { std::mem::transmute::<Task<'_>, Task<'static>>(task) };
        board.posts[place] = Some(Post { task: posted, wanted, working: 0 });
        drop(board);
        self.shared.posted.notify_all();

        task();
        let is_busy = |board: &mut Board| {
            board.post(place).wanted = 0;
            board.post(place).working > 0
        };
        let board = self.shared.ended.wait_while(lock(&self.shared.board), is_busy);
        board.unwrap_or_else(PoisonError::into_inner).posts[place] = None;
    }
}

impl Board {
    fn post(&mut self, place: usize) -> &mut Post {
        self.posts[place].as_mut().expect("a post stays until its last helper has left")
    }
}

impl Shared {
    fn help(&self) {
        let mut board = lock(&self.board);
        while !board.closed {
            let Some(place) = board.posts.iter().position(|post| post.as_ref().is_some_and(|post| post.wanted > 0))
            else {
                board = self.posted.wait(board).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let post = board.post(place);
            (post.wanted, post.working) = (post.wanted - 1, post.working + 1);
            let task = post.task;
            drop(board);
            task();
            board = lock(&self.board);
            board.post(place).working -= 1;
            self.ended.notify_all();
        }
    }
}

impl Drop for Helpers {
    fn drop(&mut self) {
        if self.are_gone() {
            return std::mem::forget(self.shared.clone());
        }
        let mut board = lock(&self.shared.board);
        board.closed = true;
        let threads = std::mem::take(&mut board.threads);
        drop(board);
        self.shared.posted.notify_all();
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}
