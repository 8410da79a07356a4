//! NVRTC's functions, from one particular copy of it.
//!
//! cudarc would ask the system's loader for a list of bare names, and so take whichever copy that finds first.

use std::ffi::{c_char, c_int};

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use libloading::Library;

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)+) => {
        /// They stay loaded for the life of the process.
        #[derive(Debug)]
        #[allow(non_snake_case, reason = "they have NVIDIA's names")]
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($type),*) -> nvrtcResult,)+
        }

        impl Functions {
            /// Looks them up, or names the first that the library lacks.
            pub fn of(library: Library) -> Result<Self, &'static str> {
                let library = std::mem::ManuallyDrop::new(library);
                // SAFETY: these are their types in `nvrtc.h`, and the library is never closed.
                Ok(unsafe { Self { $($name: *library.get(stringify!($name)).map_err(|_| stringify!($name))?,)+ } })
            }

            /// Those that the program was linked with, where another crate has chosen that for cudarc.
            #[allow(non_snake_case, reason = "they have NVIDIA's names")]
            pub fn linked() -> Option<Self> {
                $(unsafe extern "C" fn $name($($argument: $type),*) -> nvrtcResult {
                    // SAFETY: the caller's promise.
                    unsafe { cudarc::nvrtc::sys::$name($($argument),*) }
                })+
                cfg!(not(feature = "cuda-loading")).then_some(Self { $($name),+ })
            }
        }
    };
}

functions! {
    fn nvrtcVersion(major: *mut c_int, minor: *mut c_int);
    fn nvrtcGetNumSupportedArchs(count: *mut c_int);
    fn nvrtcGetSupportedArchs(archs: *mut c_int);
    fn nvrtcCreateProgram(
        program: *mut nvrtcProgram, source: *const c_char, name: *const c_char,
        count: c_int, headers: *const *const c_char, includes: *const *const c_char
    );
    fn nvrtcCompileProgram(program: nvrtcProgram, count: c_int, options: *const *const c_char);
    fn nvrtcDestroyProgram(program: *mut nvrtcProgram);
    fn nvrtcGetProgramLogSize(program: nvrtcProgram, size: *mut usize);
    fn nvrtcGetProgramLog(program: nvrtcProgram, log: *mut c_char);
    fn nvrtcGetPTXSize(program: nvrtcProgram, size: *mut usize);
    fn nvrtcGetPTX(program: nvrtcProgram, ptx: *mut c_char);
    fn nvrtcGetCUBINSize(program: nvrtcProgram, size: *mut usize);
    fn nvrtcGetCUBIN(program: nvrtcProgram, cubin: *mut c_char);
}
