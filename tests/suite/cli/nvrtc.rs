//! Which copy of NVRTC is used. Its library of built-ins serves as a copy that opens, and has none of the functions.

use std::os::unix::fs::symlink;

use super::*;

/// Links a name on the desk to the installed NVRTC, or to the useless copy.
fn place(sandbox: &CliSandbox, name: &str, works: bool) {
    let root = glob::Pattern::escape(env!("CARGO_MANIFEST_DIR"));
    let pattern = format!("{root}/.venv/lib/python3*/site-packages/nvidia/cu13/lib/libnvrtc-builtins.so.*");
    let builtins = glob::glob(&pattern).unwrap().flatten().next().expect("scripts/test installs NVRTC");
    fs::create_dir_all(sandbox.path(name).parent().unwrap()).unwrap();
    symlink(if works { builtins.with_file_name("libnvrtc.so.13") } else { builtins }, sandbox.path(name)).unwrap();
}

fn compiles(sandbox: &CliSandbox) {
    sandbox.run("build sgd_fp16 --arch sm_90").exits(0);
    assert!(sandbox.path("build/sgd_fp16.sm_90.cubin").exists());
}

#[test]
#[ignore = "needs NVRTC: run scripts/test"]
fn the_named_copy_wins_over_the_loaders() {
    for named in ["own", "libnvrtc.so.13"] {
        let sandbox = CliSandbox::new().env("RECIPE_NVRTC", named).env("LD_LIBRARY_PATH", "system");
        ["own/libnvrtc.so.12", "libnvrtc.so.13"].iter().for_each(|name| place(&sandbox, name, true));
        ["system/libnvrtc.so", "system/libnvrtc.so.13"].iter().for_each(|name| place(&sandbox, name, false));
        compiles(&sandbox);
    }
}

#[test]
#[ignore = "needs NVRTC: run scripts/test"]
fn the_names_and_folders_of_windows_are_found() {
    for path in [
        "nvidia/cuda_nvrtc/bin/nvrtc64_120_0.dll",
        "nvidia/cu13/bin/x86_64/nvrtc64_130_0.dll",
        "torch/lib/nvrtc64_120_0.dll",
    ] {
        let sandbox = CliSandbox::new().env("VIRTUAL_ENV", "env");
        place(&sandbox, &format!("env/Lib/site-packages/{path}"), false);
        sandbox.run("build sgd_fp16 --arch sm_90").exits(1).says(path).says("lacks nvrtcVersion");
    }
}

#[test]
#[ignore = "needs the stand-in driver: run scripts/test"]
fn a_driver_for_cuda_12_gets_nvrtc_12_on_the_stand_in() {
    for [twelve, thirteen] in [["libnvrtc.so.12", "libnvrtc.so.13"], ["nvrtc64_120_0.dll", "nvrtc64_130_0.dll"]] {
        for (driver, wanted) in [("12080", twelve), ("13000", thirteen)] {
            let sandbox = CliSandbox::new().env("RECIPE_NVRTC", "both").env("SIM_CUDA_DRIVER_VERSION", driver);
            [twelve, thirteen].iter().for_each(|name| place(&sandbox, &format!("both/{name}"), false));
            sandbox.run("verify sgd_fp16 --device cuda").exits(1).says(wanted);
        }
    }
}
