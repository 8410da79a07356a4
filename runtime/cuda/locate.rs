//! Finds and opens the CUDA libraries, so that cudarc, which panics without them, never has to.

use std::env;
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::Result;
use crate::error::bail;

/// Names a file or a folder with NVRTC, in place of the search.
const OVERRIDE: &str = "RECIPE_NVRTC";

const DRIVER_SYMBOLS: &str = "cuInit cuDriverGetVersion cuDeviceGetCount cuDeviceGet cuDeviceGetName \
    cuDeviceGetAttribute cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 cuCtxPushCurrent_v2 \
    cuCtxPopCurrent_v2 cuCtxSynchronize cuModuleLoadData cuModuleGetFunction cuModuleUnload \
    cuOccupancyMaxActiveBlocksPerMultiprocessor cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc \
    cuMemHostGetDevicePointer_v2 cuMemFreeHost cuMemsetD8Async cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 \
    cuMemcpyDtoDAsync_v2 cuLaunchKernel cuLaunchCooperativeKernel cuStreamSynchronize cuStreamQuery \
    cuStreamIsCapturing cuGetErrorString";

const NVRTC_SYMBOLS: &str = "nvrtcVersion nvrtcCreateProgram nvrtcCompileProgram nvrtcDestroyProgram \
    nvrtcGetProgramLogSize nvrtcGetProgramLog nvrtcGetPTXSize nvrtcGetPTX nvrtcGetCUBINSize nvrtcGetCUBIN \
    nvrtcGetNumSupportedArchs nvrtcGetSupportedArchs";

/// The first of these functions that cudarc would not find, or `Err` if it would find no library.
macro_rules! missing {
    ($sys:path, $symbols:expr) => {{
        #[cfg(feature = "cuda-loading")]
        // SAFETY: this opens NVIDIA's library, and calls nothing that it looks up.
        let missing = unsafe {
            use $sys::{culib, is_culib_present};
            let lacks = |name: &&str| culib().get::<*const ()>(name.as_bytes()).is_err();
            is_culib_present().then(|| $symbols.split_whitespace().find(lacks)).ok_or(())
        };
        #[cfg(not(feature = "cuda-loading"))]
        let missing: std::result::Result<Option<&str>, ()> = Ok($symbols.get(..0).filter(|_| false));
        missing
    }};
}

/// Makes sure that every driver function this crate calls can be called.
pub fn driver() -> Result<()> {
    match missing!(cudarc::driver::sys, DRIVER_SYMBOLS) {
        Ok(None) => Ok(()),
        Ok(Some(symbol)) => bail!(Device, "the NVIDIA driver is too old: it lacks {symbol}"),
        Err(()) => bail!(Device, "no NVIDIA driver is installed: libcuda was not found"),
    }
}

/// The same for NVRTC. A copy whose major version the driver can run is preferred.
pub fn nvrtc(driver_major: Option<u32>) -> Result<()> {
    let chosen = env::var_os(OVERRIDE).filter(|path| !path.is_empty()).map(PathBuf::from);
    let mut files: Vec<PathBuf> = match &chosen {
        Some(path) if path.is_file() => vec![path.clone()],
        Some(folder) => matches(folder, LIBRARY),
        None => folders().iter().flat_map(|folder| matches(folder, LIBRARY)).collect(),
    };
    files.sort_by_key(|file| driver_major == Some(12) && !file.to_string_lossy().ends_with(".12"));
    let opened = files.iter().any(|file| preload(file));
    if let Some(path) = chosen.filter(|_| !opened) {
        bail!(Device, "NVRTC was not found at {}, which {OVERRIDE} names; {}", path.display(), remedy(driver_major));
    }
    match missing!(cudarc::nvrtc::sys, NVRTC_SYMBOLS) {
        Ok(None) => Ok(()),
        Ok(Some(symbol)) => {
            bail!(Device, "NVRTC is too old: it lacks {symbol}; {}", remedy(driver_major))
        }
        Err(()) => bail!(Device, "NVRTC, CUDA's run-time compiler, was not found; {}", remedy(driver_major)),
    }
}

/// How to get an NVRTC for a driver.
pub fn remedy(driver_major: Option<u32>) -> String {
    let package = if driver_major == Some(12) { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
    format!(
        "run `pip install {package}` in the active Python environment or in ./.venv, or set {OVERRIDE} to its folder"
    )
}

const LIBRARY: &str = if cfg!(windows) { "nvrtc64_1[23]0_0.dll" } else { "libnvrtc.so.1[23]" };
const BUILTINS: &str = if cfg!(windows) { "nvrtc-builtins64_*.dll" } else { "libnvrtc-builtins.so.*" };

fn matches(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = format!("{}/{pattern}", glob::Pattern::escape(&folder.to_string_lossy()));
    let mut paths: Vec<PathBuf> = glob::glob(&pattern).into_iter().flatten().flatten().collect();
    // The newest first.
    paths.reverse();
    paths
}

/// Where to look, in order: Python environments, CUDA toolkits, then the system.
fn folders() -> Vec<PathBuf> {
    let variable = |name: &str| env::var_os(name).map(PathBuf::from);
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&path)
        .filter(|bin| bin.join("python3").exists())
        .filter_map(|bin| Some(bin.parent()?.to_owned()));
    // The running Python's environment need not be activated. Its program is a link, so the name as given is used.
    let own = env::args_os().next().and_then(|program| Some(Path::new(&program).ancestors().nth(2)?.to_owned()));
    let pythons = [own, variable("VIRTUAL_ENV"), Some(".venv".into()), variable("CONDA_PREFIX")].into_iter().flatten();
    let pythons = pythons.chain(on_path).chain(dirs::home_dir().map(|home| home.join(".local")));
    let wheels = pythons.flat_map(|root| {
        ["lib/python3*/*-packages/nvidia/cu*/lib", "Lib/site-packages/nvidia/cu*/bin"].map(|p| matches(&root, p))
    });
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let toolkits = toolkits.chain(["/usr/local/cuda", "/opt/cuda", "/usr"].map(PathBuf::from));
    wheels
        .flatten()
        .chain(
            toolkits.flat_map(|root| ["lib64", "lib", "lib/*-linux-gnu", "bin"].map(|p| matches(&root, p))).flatten(),
        )
        .collect()
}

/// Opens NVRTC for good, by its full path. Later requests for its bare name then get this copy.
fn preload(file: &Path) -> bool {
    // SAFETY: opening NVIDIA's libraries runs only their own initialisers.
    let open = |path: &Path| unsafe { Library::new(path) }.map(std::mem::forget).is_ok();
    matches(file.parent().unwrap_or(file), BUILTINS).iter().for_each(|builtins| _ = open(builtins));
    open(file)
}
