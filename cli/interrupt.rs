//! Ctrl-C and SIGTERM, put off until a run is saved.

use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::time::Instant;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::low_level::{emulate_default_handler, register};

/// Launchers pass on a signal that their child has had already, so a repeat this soon is not the user's.
const ECHO_MILLISECONDS: u64 = 1000;
/// Shells report the end by a signal as this plus its number.
const SIGNALLED: u8 = 128;

/// The first signal, or 0.
static SIGNAL: AtomicI32 = AtomicI32::new(0);
/// From when a Ctrl-C ends the process, in milliseconds since `defer`.
static PATIENT_UNTIL: AtomicU64 = AtomicU64::new(u64::MAX);

/// From now on a signal is only noted, except that a second Ctrl-C ends the process at once.
pub fn defer() {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        let start = Instant::now();
        for signal in [SIGINT, SIGTERM] {
            let note = move || {
                let now = start.elapsed().as_millis() as u64;
                let _ = SIGNAL.compare_exchange(0, signal, Relaxed, Relaxed);
                if PATIENT_UNTIL.fetch_min(now + ECHO_MILLISECONDS, Relaxed) <= now && signal == SIGINT {
                    let _ = emulate_default_handler(signal);
                }
            };
            // SAFETY: the action reads the clock, uses atomics and raises a signal, which a handler may all do.
            if let Err(cause) = unsafe { register(signal, note) } {
                super::warn(&format!("signal {signal} will end the run without saving it: {cause}"));
            }
        }
    });
}

/// The exit code for the signal that has been put off, if there is one.
pub fn exit_code() -> Option<u8> {
    Some(SIGNAL.load(Relaxed) as u8).filter(|&signal| signal != 0).map(|signal| SIGNALLED + signal)
}

/// Lets that signal end the process. A shell stops its script only for a command that ends this way.
pub fn deliver() {
    if let signal @ 1.. = SIGNAL.load(Relaxed) {
        let _ = emulate_default_handler(signal);
    }
}
