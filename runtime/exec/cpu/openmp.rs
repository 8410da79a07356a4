//! Runs jobs on a framework's OpenMP threads.
//!
//! After each parallel region those threads spin for some milliseconds, in case another follows. A step comes straight
//! after a backward pass, so threads of our own would have to share the cores with them.

use std::cell::Cell;
use std::ffi::{c_uint, c_void};

use super::helpers::Task;

/// `GOMP_parallel`, which the runtimes of GCC, LLVM and Intel all export.
pub type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

/// A team of threads.
#[derive(Clone, Copy)]
pub struct OpenMp {
    /// The runtime's entry point.
    pub parallel: Parallel,
    /// The framework's own count. Asking for another would make the runtime end or start threads.
    pub threads: c_uint,
}

thread_local! {
    static LENT: Cell<Option<OpenMp>> = const { Cell::new(None) };
}

impl OpenMp {
    /// Calls `work`, in which this thread's jobs go to the team, if there is one.
    ///
    /// # Safety
    ///
    /// `parallel` must be that function of a runtime that this process can use.
    pub unsafe fn lend<T>(team: Option<Self>, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<OpenMp>);
        impl Drop for Restore {
            fn drop(&mut self) {
                LENT.set(self.0);
            }
        }
        let _restore = Restore(LENT.replace(team));
        work()
    }

    pub(super) fn lent() -> Option<Self> {
        LENT.get()
    }

    /// Runs a task on each thread, and waits for all.
    pub(super) fn run(self, mut task: Task<'_>) {
        extern "C" fn call(task: *mut c_void) {
            // SAFETY: it is the address below, which outlasts the region.
            (unsafe { *task.cast::<Task<'_>>() })();
        }
        // SAFETY: the promise made to `lend`.
        unsafe { (self.parallel)(call, (&raw mut task).cast(), self.threads, 0) }
    }
}
