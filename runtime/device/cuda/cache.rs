//! Compiled kernels on disk.
//!
//! An entry is named by a hash of all that went into it, and starts with a hash of its own content.
//! It is only ever an optimisation: one that is damaged or cannot be written is compiled again.

use std::path::PathBuf;

use sha2::{Digest, Sha256};

use super::nvrtc::{CompiledModule, Nvrtc};
use crate::Result;
use crate::compiler::back::cuda::OPTIONS;
use crate::runtime::files::{hex, write_atomic};

fn folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("RECIPE_CACHE_DIR").filter(|folder| !folder.is_empty());
    chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("recipe")))
}

/// Compiles a source, unless that has been done before.
pub fn compile(nvrtc: &Nvrtc, source: &str, arch: u32) -> Result<CompiledModule> {
    // Under this variable the driver ignores machine code, which takes half of NVRTC's time.
    let wants_ptx = std::env::var_os("CUDA_FORCE_PTX_JIT").is_some_and(|value| value == "1");
    let target = if wants_ptx { nvrtc.target(arch)?.replace("sm_", "compute_") } else { nvrtc.target(arch)? };
    let key = hex(&Sha256::digest(format!("{nvrtc} {target} {OPTIONS:?}\n{source}")));
    let Some(folder) = folder() else { return nvrtc.compile_for(source, &target) };
    let path = folder.join(format!("{key}.kernel"));
    if let Some(compiled) = std::fs::read(&path).ok().and_then(|entry| unpack(&entry)) {
        return Ok(compiled);
    }
    let compiled = nvrtc.compile_for(source, &target)?;
    if std::fs::create_dir_all(&folder).is_ok() {
        let _ = write_atomic(&path, &pack(&compiled));
    }
    Ok(compiled)
}

fn pack(compiled: &CompiledModule) -> Vec<u8> {
    let content = [&(compiled.ptx.len() as u64).to_le_bytes()[..], &compiled.ptx, &compiled.cubin].concat();
    [&Sha256::digest(&content)[..], &content].concat()
}

fn unpack(entry: &[u8]) -> Option<CompiledModule> {
    let (_, content) = entry.split_at_checked(32).filter(|(hash, content)| Sha256::digest(content)[..] == **hash)?;
    let (length, code) = content.split_first_chunk()?;
    let (ptx, cubin) = code.split_at_checked(usize::try_from(u64::from_le_bytes(*length)).ok()?)?;
    Some(CompiledModule { ptx: ptx.to_vec(), cubin: cubin.to_vec(), log: String::new() })
}
