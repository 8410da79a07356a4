//! Runs a grid. Each block, and each warp within it, runs as far as it can before the next starts, which is the
//! schedule most likely to show a missing barrier.

use crate::control::{Counters, Order, Settings};
use crate::fault::{Fault, ILLEGAL_INSTRUCTION, LAUNCH_TIMEOUT, Result};
use crate::kernel::{Kernel, Operation};
use crate::memory::{Bytes, LaneFault, Memory};
use crate::warp::{Path, State, Warp};

/// A grid whose blocks all take this many turns without changing memory is deadlocked.
const MAX_IDLE_ROUNDS: u32 = 20_000;
/// A block that passes this many barriers in one turn without changing memory is taken to loop for ever.
const MAX_IDLE_BARRIERS: u32 = 1 << 20;

pub struct Grid {
    pub blocks: usize,
    pub threads: usize,
    /// Whether all blocks are resident at once. Otherwise each runs to its end before the next starts.
    pub cooperative: bool,
}

/// Runs `kernel`, whose parameters have been written into `image`.
pub fn launch(kernel: &Kernel, image: Vec<u8>, grid: &Grid, settings: Settings, counters: &mut Counters) -> Result {
    let seed = if let Order::Shuffle(seed) = settings.order { seed } else { 0 };
    let mut scheduler =
        Scheduler { kernel, memory: Memory::new(kernel, image, counters), settings, random: Random(seed) };
    let order = scheduler.order(grid.blocks);
    for resident in order.chunks(if grid.cooperative { grid.blocks } else { 1 }) {
        let mut blocks: Vec<_> = resident.iter().map(|&index| Block::new(kernel, index, grid)).collect();
        let mut idle_rounds = 0;
        while !blocks.is_empty() {
            let changes = scheduler.memory.changes;
            blocks.iter_mut().try_for_each(|block| scheduler.turn(block))?;
            blocks.retain(|block| block.paths().next().is_some());
            idle_rounds = if scheduler.memory.changes == changes { idle_rounds + 1 } else { 0 };
            if idle_rounds > MAX_IDLE_ROUNDS {
                let hint = if grid.cooperative { "" } else { " (the launch is not cooperative)" };
                let message = format!("deadlock: waiting on memory that no running thread will change{hint}");
                blocks[0].blame(kernel, State::Yielded, LAUNCH_TIMEOUT, &message)?;
            }
        }
    }
    Ok(())
}

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (x ^ x >> 31) as usize % bound
    }
}

struct Scheduler<'a> {
    kernel: &'a Kernel,
    memory: Memory<'a>,
    settings: Settings,
    random: Random,
}

impl Scheduler<'_> {
    fn order(&mut self, count: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..count).collect();
        match self.settings.order {
            Order::Forward => {}
            Order::Reverse => order.reverse(),
            Order::Shuffle(_) => (1..count).for_each(|i| order.swap(i, self.random.below(i + 1))),
        }
        order
    }

    /// Runs a block until it has finished or must wait for another.
    fn turn(&mut self, block: &mut Block) -> Result {
        let (kernel, shuffled) = (self.kernel, matches!(self.settings.order, Order::Shuffle(_)));
        block.warps.iter_mut().for_each(Warp::begin_turn);
        let mut idle_barriers = 0;
        loop {
            let changes = self.memory.changes;
            for warp in self.order(block.warps.len()) {
                // Without interruptions, the first block would draw every ticket of a work queue.
                let interrupt = &mut || shuffled && self.random.below(2) == 0;
                let outcome = block.warps[warp].run(&mut self.memory, &mut block.shared, self.settings, interrupt);
                outcome.map_err(|(pc, fault)| block.locate(kernel, warp, pc, fault))?;
            }
            if block.paths().next().is_none() || block.paths().any(|(_, path)| path.state == State::Yielded) {
                return Ok(());
            }
            block.blame(
                kernel,
                State::AtCollective,
                LAUNCH_TIMEOUT,
                "deadlock: a lane of the member mask never arrives",
            )?;
            idle_barriers = if self.memory.changes == changes { idle_barriers + 1 } else { 0 };
            if idle_barriers > MAX_IDLE_BARRIERS {
                block.blame(kernel, State::AtBarrier, LAUNCH_TIMEOUT, "deadlock: endless loop")?;
            }
            block.pass_barrier(kernel)?;
        }
    }
}

struct Block<'a> {
    index: usize,
    warps: Vec<Warp<'a>>,
    shared: Bytes,
}

impl<'a> Block<'a> {
    fn new(kernel: &'a Kernel, index: usize, grid: &Grid) -> Self {
        let warps =
            (0..grid.threads.div_ceil(32)).map(|warp| Warp::new(kernel, warp, grid.threads, index, grid.blocks));
        Self { index, warps: warps.collect(), shared: Bytes::new(kernel.block_bytes, false) }
    }

    fn paths(&self) -> impl Iterator<Item = (&Warp<'a>, &Path)> {
        self.warps.iter().flat_map(|warp| warp.paths.iter().map(move |path| (warp, path)))
    }

    fn locate(&self, kernel: &Kernel, warp: usize, pc: usize, (lane, fault): LaneFault) -> Fault {
        let (name, block, thread, line) = (&kernel.name, self.index, 32 * warp + lane, kernel.code[pc].line);
        let message = format!("{}; kernel `{name}`, block {block}, thread {thread}, PTX line {line}", fault.message);
        Fault { message, ..fault }
    }

    /// Fails at the first thread that is in `state`, if there is one.
    fn blame(&self, kernel: &Kernel, state: State, code: u32, message: &str) -> Result {
        let Some((warp, path)) = self.paths().find(|(_, path)| path.state == state) else {
            return Ok(());
        };
        let fault = (path.mask.trailing_zeros() as usize, Fault::new(code, message));
        Err(self.locate(kernel, warp.index, path.pc - usize::from(state == State::Yielded), fault))
    }

    /// Lets the threads through the barrier at which all that have not exited are waiting.
    fn pass_barrier(&mut self, kernel: &Kernel) -> Result {
        let first = self.paths().next().map_or(0, |(_, path)| path.pc);
        let is_aligned = |pc: usize| matches!(kernel.code[pc].operation, Operation::Barrier { aligned: true, .. });
        let diverges = |pc| pc != first && (is_aligned(pc) || is_aligned(first));
        if let Some((warp, path)) = self.paths().find(|(_, path)| diverges(path.pc)) {
            let message = format!("divergent barrier: other threads wait at PTX line {}", kernel.code[first].line);
            let fault = (path.mask.trailing_zeros() as usize, Fault::new(ILLEGAL_INSTRUCTION, message));
            return Err(self.locate(kernel, warp.index, path.pc, fault));
        }
        if let Operation::Barrier { reduce: Some((vote, to, predicate)), .. } = kernel.code[first].operation {
            let outcome = vote.outcome(self.paths().map(|(warp, path)| warp.ballot(predicate, path.mask)));
            self.warps.iter_mut().for_each(|warp| warp.set(to, u32::MAX, &[outcome; 32]));
        }
        for path in self.warps.iter_mut().flat_map(|warp| &mut warp.paths) {
            *path = Path { pc: path.pc + 1, state: State::Ready, ..*path };
        }
        Ok(())
    }
}
