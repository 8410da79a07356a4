//! A kernel's launch: checked when it is made, and run at once or whenever its graph is.

use crate::capture::Stream;
use crate::control::{COUNTERS, Control};
use crate::driver::find_kernel;
use crate::fault::{Result, bail, ensure};
use crate::memory::{Bytes, Memory};
use crate::opcode::Space;
use crate::schedule::{self, Grid};

pub const BLOCKS_PER_SM: u32 = 2;

pub struct Launch {
    /// Looked up for each run, so that a graph fails once its module is unloaded.
    function: usize,
    grid: Grid,
    parameters: Vec<u8>,
}

impl Launch {
    /// # Safety
    /// Unless it is null, `arguments` holds one pointer for each parameter of the kernel, to a value of its size.
    pub unsafe fn new(
        control: &Control,
        function: usize,
        grid: [u32; 3],
        block: [u32; 3],
        arguments: *const *const u8,
        cooperative: bool,
    ) -> Result<Self> {
        let (kernel, settings) = (find_kernel(function)?, control.settings);
        let ([blocks, 1, 1], [threads, 1, 1]) = (grid, block) else {
            bail!(NOT_SUPPORTED, "grids and blocks must be 1-D")
        };
        let (name, resident) =
            (&kernel.name, u32::from(settings.sms) * BLOCKS_PER_SM * u32::from(settings.share) / 100);
        let fits = (1..1 << 31).contains(&blocks) && (1..=kernel.max_threads).contains(&threads);
        ensure!(fits, INVALID_VALUE, "kernel `{name}` cannot run as {blocks} blocks of {threads} threads");
        ensure!(!arguments.is_null() || kernel.parameters == 0, INVALID_VALUE, "no arguments for kernel `{name}`");
        ensure!(!cooperative || settings.cooperative, NOT_SUPPORTED, "the device has no cooperative launch");
        if cooperative && blocks > resident {
            bail!(
                COOPERATIVE_LAUNCH_TOO_LARGE,
                "{blocks} blocks of kernel `{name}`, but only {resident} can be resident"
            );
        }
        let mut parameters = vec![0; kernel.bytes[Space::Param as usize]];
        for (i, parameter) in kernel.variables[..kernel.parameters].iter().enumerate() {
            // SAFETY: by this function's condition, the ith pointer exists and leads to `parameter.size` bytes.
            let value = unsafe { std::slice::from_raw_parts(*arguments.add(i), parameter.size) };
            parameters[parameter.offset..][..parameter.size].copy_from_slice(value);
        }
        Ok(Self {
            function,
            grid: Grid { blocks: blocks as usize, threads: threads as usize, cooperative },
            parameters,
        })
    }

    pub fn queue(self, control: &mut Control, stream: Stream) -> Result {
        match control.captures.recording(stream)? {
            Some(launches) => launches.push(self),
            None => self.run(control)?,
        }
        Ok(())
    }

    pub fn run(&self, control: &mut Control) -> Result {
        let kernel = find_kernel(self.function)?;
        let mut parameters = Bytes::new(self.parameters.len(), true);
        parameters.data.copy_from_slice(&self.parameters);
        control.count("launches", 1);
        let mut memory = Memory::new(&kernel, parameters);
        let outcome = schedule::launch(&kernel, &mut memory, &self.grid, control.settings);
        let counters = COUNTERS.split(' ').filter(|name| name.contains("bytes"));
        counters.zip(memory.traffic).for_each(|(counter, bytes)| control.count(counter, bytes));
        outcome
    }
}
