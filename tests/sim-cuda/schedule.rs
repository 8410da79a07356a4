//! Runs a grid. Each block, and each warp within it, runs as far as it can before the next starts, which is the
//! schedule most likely to show a missing barrier.

use crate::control::{Order, Settings};
use crate::fault::{Fault, ILLEGAL_INSTRUCTION, LAUNCH_TIMEOUT, Result};
use crate::kernel::Kernel;
use crate::memory::{Bytes, LaneFault, Memory};
use crate::opcode::Space;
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

pub fn launch<'a>(kernel: &'a Kernel, memory: &mut Memory<'a>, grid: &Grid, settings: Settings) -> Result {
    let seed = if let Order::Shuffle(seed) = settings.order { seed } else { 0 };
    let mut scheduler = Scheduler { memory, settings, random: seed };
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
                blocks[0].blame(State::Yielded, LAUNCH_TIMEOUT, &message)?;
            }
        }
    }
    Ok(())
}

/// A random number, by SplitMix64.
fn below(state: &mut u64, bound: usize) -> usize {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    (x ^ x >> 31) as usize % bound
}

struct Scheduler<'a, 'm> {
    memory: &'m mut Memory<'a>,
    settings: Settings,
    random: u64,
}

impl Scheduler<'_, '_> {
    fn order(&mut self, count: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..count).collect();
        match self.settings.order {
            Order::Forward => {}
            Order::Reverse => order.reverse(),
            Order::Shuffle(_) => (1..count).for_each(|i| order.swap(i, below(&mut self.random, i + 1))),
        }
        order
    }

    /// Runs a block until it has finished or must wait for another.
    fn turn(&mut self, block: &mut Block) -> Result {
        let shuffled = matches!(self.settings.order, Order::Shuffle(_));
        block.warps.iter_mut().for_each(Warp::begin_turn);
        let mut idle_barriers = 0;
        loop {
            let changes = self.memory.changes;
            for warp in self.order(block.warps.len()) {
                // Without interruptions, the first block would draw every ticket of a work queue.
                let interrupt = &mut || shuffled && below(&mut self.random, 2) == 0;
                let outcome = block.warps[warp].run(self.memory, &mut block.shared, self.settings, interrupt);
                outcome.map_err(|(pc, fault)| block.locate(warp, pc, fault))?;
            }
            if block.paths().next().is_none() || block.paths().any(|(_, path)| path.state == State::Yielded) {
                return Ok(());
            }
            block.blame(State::AtShuffle, LAUNCH_TIMEOUT, "deadlock: a lane of the member mask never arrives")?;
            idle_barriers = if self.memory.changes == changes { idle_barriers + 1 } else { 0 };
            if idle_barriers > MAX_IDLE_BARRIERS {
                block.blame(State::AtBarrier, LAUNCH_TIMEOUT, "deadlock: endless loop")?;
            }
            block.pass_barrier()?;
        }
    }
}

struct Block<'a> {
    kernel: &'a Kernel,
    index: usize,
    warps: Vec<Warp<'a>>,
    shared: Bytes,
}

impl<'a> Block<'a> {
    fn new(kernel: &'a Kernel, index: usize, grid: &Grid) -> Self {
        let warp = |warp| Warp::new(kernel, warp, grid.threads, index, grid.blocks);
        let warps = (0..grid.threads.div_ceil(32)).map(warp).collect();
        Self { kernel, index, warps, shared: Bytes::new(kernel.bytes[Space::Shared as usize], false) }
    }

    fn paths(&self) -> impl Iterator<Item = (&Warp<'a>, &Path)> {
        self.warps.iter().flat_map(|warp| warp.paths.iter().map(move |path| (warp, path)))
    }

    fn locate(&self, warp: usize, pc: usize, (lane, fault): LaneFault) -> Fault {
        let (name, block, thread, line) = (&self.kernel.name, self.index, 32 * warp + lane, self.kernel.code[pc].line);
        let message = format!("{}; kernel `{name}`, block {block}, thread {thread}, PTX line {line}", fault.message);
        Fault { message, ..fault }
    }

    /// Fails at the first thread that is in `state`, if there is one.
    fn blame(&self, state: State, code: u32, message: &str) -> Result {
        let Some((warp, path)) = self.paths().find(|(_, path)| path.state == state) else { return Ok(()) };
        let fault = (path.mask.trailing_zeros() as usize, Fault::new(code, message));
        Err(self.locate(warp.index, path.pc - usize::from(state == State::Yielded), fault))
    }

    /// Lets the threads through the barrier at which all that have not exited are waiting.
    fn pass_barrier(&mut self) -> Result {
        let first = self.paths().next().map_or(0, |(_, path)| path.pc);
        if let Some((warp, path)) = self.paths().find(|(_, path)| path.pc != first) {
            let message = format!("divergent barrier: other threads wait at PTX line {}", self.kernel.code[first].line);
            let fault = (path.mask.trailing_zeros() as usize, Fault::new(ILLEGAL_INSTRUCTION, message));
            return Err(self.locate(warp.index, path.pc, fault));
        }
        for path in self.warps.iter_mut().flat_map(|warp| &mut warp.paths) {
            *path = Path { pc: path.pc + 1, state: State::Ready, ..*path };
        }
        Ok(())
    }
}
