//! A device on which a missing wait shows. The stand-in driver cannot do that, since its work has ended when a call
//! returns.
//!
//! Its memory is the host's. It has two queues, the caller's stream and the link, whose work runs only when something
//! waits for it, or at seeded moments. A copy's destination is garbage from when the copy is queued.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use recipe::Result;
use recipe::internal::offload::link::{Event, HostLink, Link, Span};

use super::Dice;

const STREAM: usize = 0;
const LINK: usize = 1;

/// A place in the source that waits.
pub type Wait = &'static Location<'static>;

enum Work {
    Copy(Span, u64),
    Write(u64, Vec<u8>),
    Checksums(u64, Vec<Span>),
    /// Holds its queue until the other has ended this many pieces of work.
    After(usize),
}

impl Work {
    fn touches(&self, span: Span) -> bool {
        let overlaps =
            |address: u64, len: usize| address < span.address + span.len as u64 && span.address < address + len as u64;
        match self {
            Self::Copy(to, from) => overlaps(to.address, to.len) || overlaps(*from, to.len),
            Self::Write(to, bytes) => overlaps(*to, bytes.len()),
            Self::Checksums(_, spans) => spans.iter().any(|span| overlaps(span.address, span.len)),
            Self::After(_) => false,
        }
    }
}

#[derive(Default)]
struct Queues {
    work: [VecDeque<Work>; 2],
    ended: [usize; 2],
    /// Without it nothing runs before it must, and the worker thread is not delayed.
    dice: Option<Dice>,
    has_slow_worker: bool,
    ignored: Option<Wait>,
    seen: BTreeSet<Wait>,
}

impl Queues {
    fn end(&self, queue: usize) -> usize {
        self.ended[queue] + self.work[queue].len()
    }

    fn run_to(&mut self, queue: usize, end: usize) {
        while self.ended[queue] < end {
            // SAFETY: the callers keep all of this memory alive until `abandon`.
            unsafe {
                match self.work[queue].pop_front().unwrap() {
                    Work::Copy(to, from) => HostLink.upload(to, from).unwrap(),
                    Work::Write(to, bytes) => (to as *mut u8).copy_from(bytes.as_ptr(), bytes.len()),
                    Work::Checksums(to, spans) => HostLink.checksums(to, &spans).unwrap(),
                    Work::After(end) => self.run_to(1 - queue, end),
                }
            }
            self.ended[queue] += 1;
        }
    }

    fn pass_time(&mut self) {
        if let Some(dice) = &mut self.dice {
            let (queue, count) = (dice.below(2), dice.below(4).saturating_sub(1));
            self.run_to(queue, self.end(queue).min(self.ended[queue] + count));
        }
    }

    fn push(&mut self, queue: usize, work: Work) {
        self.work[queue].push_back(work);
        self.pass_time();
    }

    /// Queues the link's work, which may start as soon as no earlier work needs its destination.
    fn push_writing(&mut self, to: Span, work: Work) {
        if !self.work.iter().flatten().any(|earlier| earlier.touches(to)) {
            spoil(to);
        }
        self.push(LINK, work);
    }

    fn honours(&mut self, wait: Wait) -> bool {
        self.seen.insert(wait);
        self.ignored != Some(wait)
    }

    fn hold(&mut self, queue: usize, wait: Wait) -> Result<()> {
        if self.honours(wait) {
            self.push(queue, Work::After(self.end(1 - queue)));
        }
        Ok(())
    }
}

/// Fills memory with what is a large number in every type.
pub fn spoil(span: Span) {
    if span.len > 0 {
        // SAFETY: the callers' spans are live.
        unsafe { (span.address as *mut u8).write_bytes(0x4b, span.len) };
    }
}

#[derive(Clone)]
pub struct FakeDevice(Arc<Mutex<Queues>>);

impl FakeDevice {
    /// `timing` seeds the moments at which work runs unasked. The wait at `ignored` does nothing.
    pub fn new(timing: Option<usize>, ignored: Option<Wait>) -> Self {
        Self(Arc::new(Mutex::new(Queues { dice: timing.map(Dice::new), ignored, ..Queues::default() })))
    }

    /// Has the worker thread come late to each of its waits, so that they seldom do the caller's waiting for it.
    pub fn with_slow_worker(self) -> Self {
        self.queues().has_slow_worker = true;
        self
    }

    fn queues(&self) -> MutexGuard<'_, Queues> {
        self.0.lock().unwrap()
    }

    /// Queues a write on the caller's stream.
    pub fn write(&self, to: Span, bytes: Vec<u8>) {
        assert_eq!(to.len, bytes.len());
        self.queues().push(STREAM, Work::Write(to.address, bytes));
    }

    /// What a kernel would read that is queued on the caller's stream now.
    pub fn read(&self, from: Span) -> Vec<u8> {
        let mut queues = self.queues();
        let end = queues.end(STREAM);
        queues.run_to(STREAM, end);
        // SAFETY: the callers' spans are live, and the lock keeps all work from running.
        unsafe { from.bytes().to_vec() }
    }

    /// The stream's next kernel gets this memory for something else.
    pub fn free(&self, span: Span) {
        self.read(span);
        spoil(span);
    }

    /// Drops the work that is left, before its memory goes.
    pub fn abandon(&self) {
        let mut queues = self.queues();
        queues.work.iter_mut().flatten().for_each(|work| *work = Work::After(0));
    }

    /// Every place that has waited so far.
    pub fn waits(&self) -> BTreeSet<Wait> {
        self.queues().seen.clone()
    }
}

/// The end of the link's queue at some time.
struct Mark(FakeDevice, usize);

impl Event for Mark {
    fn has_happened(&self) -> Result<bool> {
        let mut queues = self.0.queues();
        queues.pass_time();
        Ok(queues.ended[LINK] >= self.1)
    }

    fn wait(&self) -> Result<()> {
        if self.0.queues().has_slow_worker && std::thread::current().name() == Some("recipe-offload") {
            std::thread::sleep(Duration::from_micros(300));
        }
        let mut queues = self.0.queues();
        if queues.honours(Location::caller()) {
            queues.run_to(LINK, self.1);
        }
        Ok(())
    }
}

impl Link for FakeDevice {
    unsafe fn wait_for_stream(&self, _: usize) -> Result<()> {
        self.queues().hold(LINK, Location::caller())
    }

    unsafe fn hold_stream(&self, _: usize) -> Result<()> {
        self.queues().hold(STREAM, Location::caller())
    }

    unsafe fn download(&self, to: u64, from: Span) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.upload(Span { address: to, ..from }, from.address) }
    }

    unsafe fn upload(&self, to: Span, from: u64) -> Result<()> {
        self.queues().push_writing(to, Work::Copy(to, from));
        Ok(())
    }

    unsafe fn checksums(&self, to: u64, spans: &[Span]) -> Result<()> {
        self.queues().push_writing(Span { address: to, len: 8 * spans.len() }, Work::Checksums(to, spans.to_vec()));
        Ok(())
    }

    fn record(&self) -> Result<Arc<dyn Event>> {
        Ok(Arc::new(Mark(self.clone(), self.queues().end(LINK))))
    }

    fn before_task(&self) {
        let delay = self.queues().dice.as_mut().map_or(0, |dice| [0, 0, 100, 2000][dice.below(4)]);
        std::thread::sleep(Duration::from_micros(delay));
    }
}

impl fmt::Debug for FakeDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a fake device")
    }
}
