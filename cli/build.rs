//! `recipe build`

use std::fmt::Write;
use std::path::PathBuf;

use serde_json::json;

use super::Common;
use super::manifest::manifest;
use crate::compiler::back::cuda::{self, Form};
use crate::runtime::device::cuda::{Context, Nvrtc};
use crate::runtime::files::write_atomic;
use crate::{Error, Result};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file, or a library name
    recipe: String,
    /// An architecture to compile for; may be repeated [default: the GPU's, else sm_90]
    #[arg(long, value_name = "sm_NN", value_parser = architecture)]
    arch: Vec<u32>,
    /// The folder to write to
    #[arg(long, default_value = "build", value_name = "DIR")]
    out: PathBuf,
    /// Write one kernel for each phase, for devices without cooperative launch
    #[arg(long)]
    split: bool,
}

fn architecture(text: &str) -> Result<u32, &'static str> {
    text.trim_start_matches("sm_").parse().map_err(|_| "write it as sm_80, sm_90 and so on")
}

pub fn run(args: &Args, common: &Common) -> Result<()> {
    let recipe = common.load(&args.recipe)?;
    let plan = super::plan(&recipe)?;
    let form = Form { split: args.split, ..Form::default() };
    let source = cuda::print(&plan, form);
    let mut files = Vec::new();
    let mut write = |ending: &str, bytes: &[u8]| {
        std::fs::create_dir_all(&args.out).map_err(|cause| Error::io(&args.out, cause))?;
        let path = args.out.join(format!("{}.{ending}", recipe.name()));
        files.push(path.display().to_string());
        write_atomic(&path, bytes)
    };
    write("cu", source.text.as_bytes())?;
    write("json", format!("{:#}\n", manifest(&recipe, &plan, &source, form)?).as_bytes())?;

    let (mut text, mut kernels) = (plan.to_string(), Vec::new());
    match Nvrtc::load() {
        Err(missing) if args.arch.is_empty() => {
            super::warn(&format!("only the source and the manifest were written: {missing}"))
        }
        nvrtc => {
            let nvrtc = nvrtc?;
            let own = || vec![Context::new(0).map_or(90, |context| context.arch)];
            let archs = if args.arch.is_empty() { own() } else { args.arch.clone() };
            archs.iter().try_for_each(|&arch| nvrtc.require(arch))?;
            for arch in archs {
                let compiled = nvrtc.compile(&source.text, arch)?;
                write(&format!("sm_{arch}.ptx"), &compiled.ptx)?;
                write(&format!("sm_{arch}.cubin"), &compiled.cubin)?;
                for usage in compiled.usage() {
                    let (entry, registers, spills, stack) =
                        (&usage.entry, usage.registers, usage.spill_bytes, usage.stack_bytes);
                    let _ = write!(
                        text,
                        "\nsm_{arch}: {entry} uses {registers} registers, {spills} bytes of spills, {stack} of stack ({nvrtc})"
                    );
                    kernels.push(json!({ "arch": format!("sm_{arch}"), "entry": entry, "registers": registers, "spill_bytes": spills, "stack_bytes": stack }));
                }
            }
        }
    }
    files.iter().for_each(|file| _ = write!(text, "\nwrote {file}"));
    let mut plan = plan.to_json();
    plan["launches"] = source.entries.len().into();
    common.report(&json!({ "plan": plan, "kernels": kernels, "files": files }), &text)
}
