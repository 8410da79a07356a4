//! Failures, and the `CUresult` codes that report them.

use std::ffi::CStr;

/// A failed call: its `CUresult`, and the line to print.
pub struct Fault {
    pub code: u32,
    pub message: String,
}

pub type Result<T = (), E = Fault> = std::result::Result<T, E>;

impl Fault {
    pub fn new(code: u32, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}

/// Returns a [`Fault`] with the given code and formatted message.
macro_rules! bail {
    ($code:ident, $($message:tt)+) => {
        return Err($crate::fault::Fault::new($crate::fault::$code, format!($($message)+)))
    };
}

/// Bails unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($fault:tt)+) => { if $condition {} else { $crate::fault::bail!($($fault)+) } };
}
pub(crate) use {bail, ensure};

macro_rules! codes {
    ($($name:ident = $code:literal, $text:literal;)+) => {
        $(pub const $name: u32 = $code;)+
        pub const DESCRIPTIONS: &[(u32, &CStr)] = &[(0, c"no error"), $(($name, $text)),+];
    };
}

codes! {
    INVALID_VALUE = 1, c"invalid argument";
    OUT_OF_MEMORY = 2, c"out of memory";
    NOT_INITIALIZED = 3, c"initialization error";
    NO_DEVICE = 100, c"no CUDA-capable device is detected";
    INVALID_DEVICE = 101, c"invalid device ordinal";
    INVALID_CONTEXT = 201, c"invalid device context";
    NO_BINARY_FOR_GPU = 209, c"no kernel image is available for execution on the device";
    INVALID_PTX = 218, c"a PTX JIT compilation failed";
    UNSUPPORTED_PTX_VERSION = 222, c"the provided PTX was compiled with an unsupported toolchain.";
    INVALID_HANDLE = 400, c"invalid resource handle";
    ILLEGAL_STATE = 401, c"the operation cannot be performed in the present state";
    NOT_FOUND = 500, c"named symbol not found";
    ILLEGAL_ADDRESS = 700, c"an illegal memory access was encountered";
    LAUNCH_TIMEOUT = 702, c"the launch timed out and was terminated";
    ILLEGAL_INSTRUCTION = 715, c"an illegal instruction was encountered";
    MISALIGNED_ADDRESS = 716, c"misaligned address";
    INVALID_ADDRESS_SPACE = 717, c"operation not supported on global/shared address space";
    LAUNCH_FAILED = 719, c"unspecified launch failure";
    COOPERATIVE_LAUNCH_TOO_LARGE = 720, c"too many blocks in cooperative launch";
    NOT_SUPPORTED = 801, c"operation not supported";
    CAPTURE_UNSUPPORTED = 900, c"operation not permitted when stream is capturing";
    CAPTURE_INVALIDATED = 901, c"operation failed due to a previous error during capture";
    CAPTURE_IMPLICIT = 906, c"operation would make the legacy stream depend on a capturing blocking stream";
    UNKNOWN = 999, c"unknown error";
}
