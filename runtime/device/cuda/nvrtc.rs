//! NVRTC, CUDA's run-time compiler.

use std::ffi::{CString, c_char};
use std::fmt;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use serde::Serialize;

use super::library::Functions;
use super::{driver, locate};
use crate::Result;
use crate::compiler::back::cuda::{OPTIONS, RESIDENT};
use crate::error::bail;

/// The loaded compiler.
#[derive(Debug)]
pub struct Nvrtc {
    /// Its major and minor version.
    pub version: (u32, u32),
    /// The compute capabilities that it knows, such as 90.
    archs: Vec<u32>,
    functions: Functions,
}

/// A source, compiled for one architecture.
#[derive(Clone, Debug, Default)]
pub struct CompiledModule {
    /// Its PTX.
    pub ptx: Vec<u8>,
    /// Its machine code. It is empty if this NVRTC has none for the architecture.
    pub cubin: Vec<u8>,
    /// What the compiler printed.
    pub log: String,
}

/// What one kernel takes of a multiprocessor.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Usage {
    /// The kernel.
    pub entry: String,
    /// Registers for each thread.
    pub registers: u32,
    /// Bytes of stack for each thread.
    pub stack_bytes: u32,
    /// Bytes that are stored to that stack for lack of registers.
    pub spill_bytes: u32,
}

impl Nvrtc {
    /// Finds it, once for the process.
    pub fn load() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Nvrtc>> = OnceLock::new();
        LOADED.get_or_init(Self::open).as_ref().map_err(Clone::clone)
    }

    fn open() -> Result<Self> {
        let driver_major = driver::version().ok().map(|version| version.0);
        let functions = locate::nvrtc(driver_major)?;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: the functions exist, and each writes the integers that it is given room for.
        let archs = unsafe {
            check("nvrtcVersion", (functions.nvrtcVersion)(&mut major, &mut minor))?;
            check("nvrtcGetNumSupportedArchs", (functions.nvrtcGetNumSupportedArchs)(&mut count))?;
            let mut archs = vec![0; count as usize];
            check("nvrtcGetSupportedArchs", (functions.nvrtcGetSupportedArchs)(archs.as_mut_ptr()))?;
            archs
        };
        if major < 12 {
            bail!(Device, "NVRTC {major}.{minor} is too old: 12.0 is needed; {}", locate::remedy(driver_major));
        }
        // The barrier's release and acquire need Volta.
        let archs = archs.into_iter().map(|arch| arch as u32).filter(|&arch| arch >= 70).collect();
        Ok(Self { version: (major as u32, minor as u32), archs, functions })
    }

    /// Refuses an architecture that it has no machine code for.
    pub fn require(&self, arch: u32) -> Result<()> {
        if !self.archs.contains(&arch) {
            let known: Vec<String> = self.archs.iter().map(|arch| format!("sm_{arch}")).collect();
            bail!(Device, "{self} cannot compile this kernel for sm_{arch}; it can for {}", known.join(", "));
        }
        Ok(())
    }

    /// The target for a GPU: its own, or for a newer one the latest PTX, which its driver can translate.
    pub fn target(&self, arch: u32) -> Result<String> {
        match self.archs.iter().filter(|&&known| known < arch).max() {
            Some(older) if !self.archs.contains(&arch) => Ok(format!("compute_{older}")),
            _ => self.require(arch).map(|()| format!("sm_{arch}")),
        }
    }

    /// Compiles a source for a GPU's architecture, with the fewest registers that avoid spills.
    pub fn compile(&self, source: &str, arch: u32) -> Result<CompiledModule> {
        self.compile_for(source, &self.target(arch)?)
    }

    /// The same for a [target](Self::target).
    pub(super) fn compile_for(&self, source: &str, target: &str) -> Result<CompiledModule> {
        let mut compiled = CompiledModule::default();
        for resident in RESIDENT {
            compiled = self.compile_once(source, target, resident)?;
            if compiled.usage().iter().all(|usage| usage.spill_bytes == 0) {
                break;
            }
        }
        Ok(compiled)
    }

    fn compile_once(&self, source: &str, target: &str, resident: usize) -> Result<CompiledModule> {
        let mut options = vec![format!("--gpu-architecture={target}"), "--ptxas-options=-v".to_owned()];
        options.extend(OPTIONS.map(String::from).into_iter().chain([format!("-DRESIDENT={resident}")]));
        if self.version >= (12, 9) {
            // A hit in NVRTC's own cache would print no register counts.
            options.push("--no-cache".to_owned());
        }
        let text = |text: &str| CString::new(text).expect("generated text has no NUL");
        let (source, options) = (text(source), options.iter().map(|option| text(option)).collect::<Vec<_>>());
        let pointers: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
        let functions = &self.functions;
        let mut program = Program(null_mut(), functions);
        // SAFETY: the strings outlive the calls, and `program` frees what the first one makes.
        let status = unsafe {
            let created =
                (functions.nvrtcCreateProgram)(&mut program.0, source.as_ptr(), c"step.cu".as_ptr(), 0, null(), null());
            check("nvrtcCreateProgram", created)?;
            (functions.nvrtcCompileProgram)(program.0, pointers.len() as i32, pointers.as_ptr())
        };
        let log = program.get(functions.nvrtcGetProgramLogSize, functions.nvrtcGetProgramLog)?;
        let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
        if status != nvrtcResult::NVRTC_SUCCESS {
            bail!(Device, "{self} could not compile the kernel for {target} ({status:?}):\n{log}");
        }
        let mut ptx = program.get(functions.nvrtcGetPTXSize, functions.nvrtcGetPTX)?;
        ptx.pop_if(|last| *last == 0);
        Ok(CompiledModule { ptx, cubin: program.get(functions.nvrtcGetCUBINSize, functions.nvrtcGetCUBIN)?, log })
    }
}

impl fmt::Display for Nvrtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NVRTC {}.{}", self.version.0, self.version.1)
    }
}

impl CompiledModule {
    /// Each kernel's use of registers and stack, from the log.
    pub fn usage(&self) -> Vec<Usage> {
        let kernel = |section: &str| {
            // The number that stands just before some words, wherever they occur.
            let before = |words: &str| {
                let number = |(at, _): (usize, &str)| section[..at].split_whitespace().next_back()?.parse().ok();
                section.match_indices(words).filter_map(number).max().unwrap_or(0)
            };
            Usage {
                entry: section.split('\'').next().unwrap_or_default().to_owned(),
                registers: before("registers"),
                stack_bytes: before("bytes stack frame"),
                spill_bytes: before("bytes spill stores"),
            }
        };
        let mut kernels: Vec<Usage> = self.log.split("Compiling entry function '").skip(1).map(kernel).collect();
        kernels.sort_by_key(|usage| (usage.entry.len(), usage.entry.clone()));
        kernels
    }
}

struct Program<'a>(nvrtcProgram, &'a Functions);

impl Program<'_> {
    /// One of the compiler's outputs.
    fn get(
        &self,
        size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        get: unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let mut length = 0;
        // SAFETY: the program is live, and the buffer has the size that NVRTC asked for.
        unsafe {
            check("sizing NVRTC's output", size(self.0, &mut length))?;
            let mut bytes = vec![0_u8; length];
            if length > 0 {
                check("reading NVRTC's output", get(self.0, bytes.as_mut_ptr().cast()))?;
            }
            Ok(bytes)
        }
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the program is live or null, and NVRTC refuses null.
        unsafe { (self.1.nvrtcDestroyProgram)(&mut self.0) };
    }
}

fn check(call: &str, status: nvrtcResult) -> Result<()> {
    if status != nvrtcResult::NVRTC_SUCCESS {
        bail!(Device, "{call} failed: {status:?}");
    }
    Ok(())
}
