//! Finds and opens the CUDA libraries. The driver is called through cudarc, which would panic without it.

use std::env;
use std::path::{Path, PathBuf};

use libloading::Library;

use super::cublas;
use super::library::Functions;
use crate::Result;
use crate::error::bail;

/// Names a file or a folder with NVRTC, in place of the search.
const OVERRIDE: &str = "RECIPE_NVRTC";
const CUBLAS_OVERRIDE: &str = "RECIPE_CUBLAS";

#[cfg(feature = "cuda-loading")]
const DRIVER_SYMBOLS: &str = "cuInit cuDriverGetVersion cuDeviceGetCount cuDeviceGet cuDeviceGetName \
    cuDeviceGetAttribute cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 cuCtxPushCurrent_v2 \
    cuCtxPopCurrent_v2 cuCtxSynchronize cuModuleLoadData cuModuleGetFunction cuModuleUnload \
    cuOccupancyMaxActiveBlocksPerMultiprocessor cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc \
    cuMemHostGetDevicePointer_v2 cuMemFreeHost cuMemsetD8Async cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 \
    cuMemcpyDtoDAsync_v2 cuLaunchKernel cuLaunchCooperativeKernel cuStreamSynchronize cuStreamQuery \
    cuStreamIsCapturing cuStreamCreate cuStreamDestroy_v2 cuThreadExchangeStreamCaptureMode cuGetErrorString \
    cuStreamWaitEvent cuEventCreate cuEventRecord cuEventQuery cuEventSynchronize cuEventDestroy_v2";

/// NVRTC's files by major version, best first, on Linux and on Windows. Another system's file does not open.
const NAMES: [(u32, &str); 4] =
    [(13, "libnvrtc.so.13"), (13, "nvrtc64_130_0.dll"), (12, "libnvrtc.so.12"), (12, "nvrtc64_120_0.dll")];
const CUBLAS_NAMES: [(u32, &str); 4] =
    [(13, "libcublas.so.13"), (13, "cublas64_13.dll"), (12, "libcublas.so.12"), (12, "cublas64_12.dll")];
const BUILTINS: &str = if cfg!(windows) { "nvrtc-builtins64_*.dll" } else { "libnvrtc-builtins.so.*" };

/// Makes sure that every driver function this crate calls can be called.
pub fn driver() -> Result<()> {
    #[cfg(feature = "cuda-loading")]
    // SAFETY: this opens NVIDIA's library, and calls nothing that it looks up.
    unsafe {
        use cudarc::driver::sys::{culib, is_culib_present};
        if !is_culib_present() {
            bail!(Device, "no NVIDIA driver is installed: libcuda was not found");
        }
        if let Some(symbol) = DRIVER_SYMBOLS.split_whitespace().find(|name| culib().get::<*const ()>(*name).is_err()) {
            bail!(Device, "the NVIDIA driver is too old: it lacks {symbol}");
        }
    }
    Ok(())
}

/// The file or folder that a variable names in place of the search.
fn chosen(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The files to try for a library. Those whose major version the driver can run come first.
fn files(stem: &str, names: [(u32, &str); 4], chosen: Option<&Path>, driver_major: Option<u32>) -> Vec<(u32, PathBuf)> {
    // A relative path could be taken for a bare name, which the system's loader looks for.
    let within = |folder: &Path| std::path::absolute(folder).unwrap_or(folder.to_owned());
    let named = |folder: PathBuf| names.map(|(major, name)| (major, folder.join(name)));
    let mut files: Vec<(u32, PathBuf)> = match chosen {
        Some(file) if file.is_file() => vec![(0, within(file))],
        Some(folder) => named(within(folder)).into(),
        None => {
            let folders = folders().into_iter().map(|folder| within(&folder)).chain([PathBuf::new()]);
            folders.flat_map(named).chain([(u32::MAX, libloading::library_filename(stem).into())]).collect()
        }
    };
    files.sort_by_key(|(major, _)| driver_major.is_some_and(|driver| *major > driver));
    files
}

/// Opens cuBLAS.
pub(super) fn cublas(driver_major: u32) -> Result<cublas::Functions> {
    let files = files("cublas", CUBLAS_NAMES, chosen(CUBLAS_OVERRIDE).as_deref(), Some(driver_major));
    // SAFETY: opening NVIDIA's libraries runs only their own initialisers.
    match files.iter().find_map(|(_, file)| cublas::Functions::of(unsafe { Library::new(file) }.ok()?).ok()) {
        Some(functions) => Ok(functions),
        None => bail!(
            Device,
            "cuBLAS was not found; run `pip install nvidia-cublas{}` in the active Python environment or in ./.venv, or \
             set {CUBLAS_OVERRIDE} to its folder",
            if driver_major == 12 { "-cu12" } else { "" }
        ),
    }
}

/// Opens NVRTC.
pub fn nvrtc(driver_major: Option<u32>) -> Result<Functions> {
    let chosen = chosen(OVERRIDE);
    if let Some(linked) = Functions::linked().filter(|_| chosen.is_none()) {
        return Ok(linked);
    }
    let files = files("nvrtc", NAMES, chosen.as_deref(), driver_major);
    let remedy = remedy(driver_major);
    match (files.iter().find_map(|(_, file)| Some((file, Functions::of(open(file)?)))), chosen) {
        (Some((_, Ok(functions))), _) => Ok(functions),
        (Some((file, Err(name))), _) => {
            bail!(Device, "{} is no NVRTC 12 or 13: it lacks {name}; {remedy}", file.display())
        }
        (None, Some(path)) => {
            bail!(Device, "NVRTC was not found at {}, which {OVERRIDE} names; {remedy}", path.display())
        }
        (None, None) => bail!(Device, "NVRTC, CUDA's run-time compiler, was not found; {remedy}"),
    }
}

/// How to get an NVRTC for a driver.
pub fn remedy(driver_major: Option<u32>) -> String {
    let package = if driver_major == Some(12) { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
    format!(
        "run `pip install {package}` in the active Python environment or in ./.venv, or set {OVERRIDE} to its folder"
    )
}

fn matches(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = format!("{}/{pattern}", glob::Pattern::escape(&folder.to_string_lossy()));
    let mut paths: Vec<PathBuf> = glob::glob(&pattern).into_iter().flatten().flatten().collect();
    // The newest first.
    paths.reverse();
    paths
}

/// Where wheels put the libraries in a Python environment. PyTorch for Windows has a copy of its own.
const IN_PYTHON: [&str; 4] = [
    "lib/python3*/*-packages/nvidia/cu*/lib",
    "Lib/site-packages/nvidia/cu*/bin",
    "Lib/site-packages/nvidia/cu*/bin/x86_64",
    "Lib/site-packages/torch/lib",
];
const IN_TOOLKIT: [&str; 6] = ["lib64", "lib", "lib/*-linux-gnu", "bin", "bin/x64", "Library/bin"];

/// Where to look, in order: Python environments, CUDA toolkits, then the system.
fn folders() -> Vec<PathBuf> {
    let variable = |name: &str| env::var_os(name).map(PathBuf::from);
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&path)
        .filter(|bin| ["python3", "python.exe"].iter().any(|name| bin.join(name).exists()))
        // On Windows, outside a virtual environment, the program lies in the root itself.
        .flat_map(|bin| bin.ancestors().take(2).map(Path::to_owned).collect::<Vec<_>>());
    // The running Python's environment need not be activated. Its program is a link, so the name as given is used.
    let own = env::args_os().next().and_then(|program| Some(Path::new(&program).ancestors().nth(2)?.to_owned()));
    let pythons = [own, variable("VIRTUAL_ENV"), Some(".venv".into()), variable("CONDA_PREFIX")].into_iter().flatten();
    let pythons = pythons.chain(on_path).chain(dirs::home_dir().map(|home| home.join(".local")));
    let wheels = pythons.flat_map(|root| IN_PYTHON.map(|pattern| matches(&root, pattern)));
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let toolkits = toolkits.chain(["/usr/local/cuda", "/opt/cuda", "/usr"].map(PathBuf::from));
    wheels.chain(toolkits.flat_map(|root| IN_TOOLKIT.map(|pattern| matches(&root, pattern)))).flatten().collect()
}

/// Opens a copy of NVRTC. It asks for its built-ins by their bare name, so those beside it are opened first, for good.
fn open(file: &Path) -> Option<Library> {
    // SAFETY: opening NVIDIA's libraries runs only their own initialisers.
    let open = |path: &Path| unsafe { Library::new(path) }.ok();
    let real = if file.is_symlink() { file.canonicalize().ok()? } else { file.to_owned() };
    if let Some(folder) = real.parent().filter(|_| file.is_absolute() && file.is_file()) {
        matches(folder, BUILTINS).iter().for_each(|builtins| std::mem::forget(open(builtins)));
    }
    open(file)
}
