//! Runs one warp until each of its threads has exited or is waiting.
//!
//! Lanes at the same instruction form a [`Path`] and run together, so an instruction is dispatched once for up to 32
//! threads. Without `lockstep`, each thread runs alone for as far as it can.

use std::collections::HashSet;

use crate::control::{Order, Settings};
use crate::fault::{Fault, ILLEGAL_INSTRUCTION, LAUNCH_TIMEOUT, Result};
use crate::kernel::{Access, Kernel, Operation, Register, Row, SPECIAL, Shuffle, Use, lanes};
use crate::memory::{Bytes, LaneFault, Memory};
use crate::opcode::Space;

/// A warp that branches this often in one run without changing memory is taken to loop for ever.
const MAX_IDLE_BRANCHES: u32 = 1 << 24;
/// What a shuffle reads from a lane that does not take part: a NaN.
const UNDEFINED: u64 = 0x7fff_dead;

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Ready,
    /// Has given up the rest of its block's turn. `pc` is the instruction after the poll or the atomic.
    Yielded,
    AtBarrier,
    AtShuffle,
}

#[derive(Clone, Copy)]
pub struct Path {
    pub pc: usize,
    pub mask: u32,
    pub state: State,
}

pub struct Warp<'a> {
    kernel: &'a Kernel,
    pub index: usize,
    /// Between runs, every thread that has not exited is in one path.
    pub paths: Vec<Path>,
    registers: Vec<Row>,
    local: Bytes,
    /// The polls of this turn, by instruction, lanes and first address. To repeat one is to spin.
    polls: HashSet<(usize, u32, u64)>,
}

impl<'a> Warp<'a> {
    pub fn new(kernel: &'a Kernel, index: usize, threads: usize, block: usize, blocks: usize) -> Self {
        let mut registers = vec![[0; 32]; kernel.registers];
        kernel.constants.iter().for_each(|(&value, &register)| registers[register] = [value; 32]);
        for lane in 0..32 {
            let special: [_; SPECIAL.len()] = [32 * index + lane, threads, block, blocks, lane, index];
            registers.iter_mut().zip(special).for_each(|(row, value)| row[lane] = value as u64);
        }
        let mask = u32::MAX >> (32 * (index + 1)).saturating_sub(threads);
        let paths = vec![Path { pc: 0, mask, state: State::Ready }];
        // Local memory counts as written: the compiler copies structures with their padding.
        let local = Bytes::new(32 * kernel.bytes[Space::Local as usize], true);
        Self { kernel, index, paths, registers, local, polls: HashSet::new() }
    }

    pub fn begin_turn(&mut self) {
        self.polls.clear();
        self.wake(State::Yielded);
    }

    fn wake(&mut self, state: State) {
        self.paths.iter_mut().filter(|path| path.state == state).for_each(|path| path.state = State::Ready);
    }

    #[inline]
    fn set(&mut self, register: Register, mask: u32, values: &Row) {
        let row = &mut self.registers[register];
        if mask == u32::MAX { *row = *values } else { lanes(mask).for_each(|lane| row[lane] = values[lane]) }
    }

    /// Puts lanes aside, with any others that are at the same place.
    fn park(&mut self, pc: usize, mask: u32, state: State) {
        match self.paths.iter_mut().find(|path| (path.pc, path.state) == (pc, state)) {
            Some(path) => path.mask |= mask,
            None => self.paths.extend((mask != 0).then_some(Path { pc, mask, state })),
        }
    }

    /// Takes the lanes to run next, with the rank at which they should give way to others.
    fn pick(&mut self, settings: Settings) -> Option<(Path, u32)> {
        let rank = |path: &Path| self.kernel.code[path.pc].rank;
        let is_ready = |path: &&Path| path.state == State::Ready;
        let ready = self.paths.iter().filter(is_ready);
        let (pc, mask) = if settings.lockstep {
            let pc = ready.clone().min_by_key(|path| rank(path))?.pc;
            (pc, ready.filter(|path| path.pc == pc).fold(0, |mask, path| mask | path.mask))
        } else {
            let mut all = lanes(ready.clone().fold(0, |mask, path| mask | path.mask));
            let mask = 1 << if settings.order == Order::Reverse { all.last()? } else { all.next()? };
            (ready.clone().find(|path| path.mask & mask != 0)?.pc, mask)
        };
        self.paths.retain_mut(|path| {
            path.mask &= !mask;
            path.mask != 0
        });
        let limit = self.paths.iter().filter(is_ready).map(rank).min().filter(|_| settings.lockstep);
        Some((Path { pc, mask, state: State::Ready }, limit.unwrap_or(u32::MAX)))
    }

    /// Runs until no lane is ready. `interrupt` says whether to yield after an atomic. A fault comes with its `pc`.
    pub fn run(
        &mut self,
        memory: &mut Memory,
        shared: &mut Bytes,
        settings: Settings,
        interrupt: &mut dyn FnMut() -> bool,
    ) -> Result<(), (usize, LaneFault)> {
        let kernel = self.kernel;
        let mut results = [[0; 32]; 4];
        let (mut changes, mut idle_branches) = (memory.changes, 0);
        while let Some((Path { mut pc, mask, .. }, limit)) = self.pick(settings) {
            loop {
                let instruction = &kernel.code[pc];
                if instruction.rank >= limit {
                    break self.park(pc, mask, State::Ready);
                }
                let active = instruction.guard.map_or(mask, |(predicate, wanted)| {
                    let holds = self.registers[predicate].iter().rev().fold(0, |bits, &x| bits << 1 | x as u32 & 1);
                    mask & if wanted { holds } else { !holds }
                });
                let first = active.trailing_zeros() as usize;
                let fault = move |lane, code, message: &str| Err((pc, (lane, Fault::new(code, message))));
                // Where the active lanes go, unless they simply go on with the others.
                let detour = match &instruction.operation {
                    _ if active == 0 => None,
                    Operation::Compute { function, to, from } => {
                        (function.run)(from.map(|register| &self.registers[register]), active, &mut results[0]);
                        self.set(*to, active, &results[0]);
                        None
                    }
                    Operation::Memory(access) => {
                        let before = memory.changes;
                        let transfer = match access.bytes {
                            1 => Self::transfer::<1>,
                            2 => Self::transfer::<2>,
                            4 => Self::transfer::<4>,
                            8 => Self::transfer::<8>,
                            16 => Self::transfer::<16>,
                            _ => Self::transfer::<32>,
                        };
                        let addresses = self.addresses(access);
                        transfer(self, memory, shared, access, &addresses, active, &mut results)
                            .map_err(|e| (pc, e))?;
                        let mut spins = || !self.polls.insert((pc, active, addresses[first]));
                        let yields = match access.usage {
                            Use::Read => access.polls && spins(),
                            Use::Write => false,
                            Use::Update => memory.changes == before && spins() || interrupt(),
                        };
                        yields.then_some((pc + 1, active, State::Yielded))
                    }
                    Operation::Branch { label } => {
                        idle_branches = if changes == memory.changes { idle_branches + 1 } else { 0 };
                        changes = memory.changes;
                        if idle_branches > MAX_IDLE_BRANCHES {
                            return fault(first, LAUNCH_TIMEOUT, "deadlock: endless loop");
                        } else if active == mask {
                            pc = kernel.labels[*label];
                            continue;
                        }
                        Some((kernel.labels[*label], active, State::Ready))
                    }
                    Operation::Barrier => Some((pc, active, State::AtBarrier)),
                    Operation::Shuffle(shuffle) => {
                        let members = self.registers[shuffle.from[3]];
                        if let Some(lane) = lanes(active).find(|&lane| members[lane] >> lane & 1 == 0) {
                            return fault(lane, ILLEGAL_INSTRUCTION, "lane outside its member mask");
                        }
                        let waits_here = |path: &mut Path| (path.pc, path.state) == (pc, State::AtShuffle);
                        let here = self.paths.extract_if(.., waits_here).fold(active, |all, path| all | path.mask);
                        let elsewhere = self.paths.iter().fold(mask & !active, |all, path| all | path.mask);
                        if lanes(here).any(|lane| members[lane] as u32 & elsewhere != 0) {
                            Some((pc, here, State::AtShuffle))
                        } else {
                            self.shuffle(shuffle, here);
                            (here != mask).then_some((pc + 1, here, State::Ready))
                        }
                    }
                    Operation::Exit => {
                        // Lanes that have exited are no longer waited for.
                        self.wake(State::AtShuffle);
                        memory.changes += 1;
                        Some((pc, 0, State::Ready))
                    }
                    Operation::Fail(code, message) => return fault(first, *code, message),
                };
                pc += 1;
                if let Some((target, moved, state)) = detour {
                    self.park(target, moved, state);
                    break self.park(pc, mask & !active, State::Ready);
                }
            }
        }
        Ok(())
    }

    fn addresses(&self, access: &Access) -> Row {
        // Outside global memory, an address may come in a 32-bit register.
        let width = if access.space.is_none_or(|space| space == Space::Global) { u64::MAX } else { u32::MAX.into() };
        let [base, offset] = access.address.map(|register| &self.registers[register]);
        std::array::from_fn(|lane| base[lane].wrapping_add(offset[lane]) & width)
    }

    /// Does a load, a store or an atomic of `N` bytes a lane.
    fn transfer<const N: usize>(
        &mut self,
        memory: &mut Memory,
        shared: &mut Bytes,
        access: &Access,
        addresses: &Row,
        mask: u32,
        rows: &mut [Row; 4],
    ) -> Result<(), LaneFault> {
        let get = |bytes: &[u8]| bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
        let put = |bytes: &mut [u8], x: u64| bytes.iter_mut().zip(x.to_le_bytes()).for_each(|(to, byte)| *to = byte);
        access.from.iter().zip(rows.iter_mut()).for_each(|(&from, row)| *row = self.registers[from]);
        let private = (shared, &mut self.local);
        match (&access.update, access.usage) {
            (None, Use::Read) => memory.access::<N>(private, access, addresses, mask, |lane, bytes| {
                elements(bytes, access.to.len(), |i, element| rows[i][lane] = access.ty.extend(get(element)));
            }),
            (None, _) => memory.access::<N>(private, access, addresses, mask, |lane, bytes| {
                elements(bytes, access.from.len(), |i, element| put(element, rows[i][lane]));
            }),
            (Some(update), _) => memory.access::<N>(private, access, addresses, mask, |lane, bytes| {
                let [b, c, old, new] = rows;
                old[lane] = get(bytes);
                (update.run)([old, b, c, c], 1 << lane, new);
                put(bytes, new[lane]);
                rows[0][lane] = old[lane];
            }),
        }?;
        access.to.iter().zip(rows).for_each(|(&to, row)| self.set(to, mask, row));
        Ok(())
    }

    fn shuffle(&mut self, shuffle: &Shuffle, here: u32) {
        let (mut values, mut in_range) = ([0; 32], [0; 32]);
        let [value, operand, clamp, members] = shuffle.from.map(|register| &self.registers[register]);
        for lane in lanes(here) {
            let (own, clamp) = (lane as i32, clamp[lane] as i32);
            let segment = clamp >> 8 & 31;
            let source =
                (shuffle.source)(own, operand[lane] as i32 & 31, segment, own & segment | clamp & 31 & !segment);
            let other = source.unwrap_or(own) as usize;
            values[lane] = if (here & members[lane] as u32) >> other & 1 != 0 { value[other] } else { UNDEFINED };
            in_range[lane] = source.is_some().into();
        }
        self.set(shuffle.to[0], here, &values);
        self.set(shuffle.to[1], here, &in_range);
    }
}

/// Visits the 1, 2 or 4 elements of a vector. Each case has sizes that the compiler knows, which makes it fast.
#[inline(always)]
fn elements<const N: usize>(bytes: &mut [u8; N], count: usize, mut visit: impl FnMut(usize, &mut [u8])) {
    match count {
        1 => visit(0, bytes),
        2 => (0..2).for_each(|i| visit(i, &mut bytes[i * (N / 2)..][..N / 2])),
        _ => (0..4).for_each(|i| visit(i, &mut bytes[i * (N / 4)..][..N / 4])),
    }
}
