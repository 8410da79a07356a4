//! What NVRTC makes of the library's kernels. It needs NVRTC and nvdisasm, but no driver.

use std::collections::HashMap;
use std::process::Command;

use recipe::internal::back::cuda::{self, ENTRY, Form};
use recipe::internal::device::cuda::{CompiledModule, Nvrtc};
use recipe::internal::ir::{Format, Fusion, Level};
use recipe::internal::plan::Plan;

use crate::harness::*;

/// The instructions of a cubin, such as `LDG.E.128`, and the range of each backward branch.
struct Listing {
    opcodes: Vec<String>,
    loops: Vec<(usize, usize)>,
}

impl Listing {
    fn new(cubin: &[u8]) -> Self {
        let root = glob::Pattern::escape(env!("CARGO_MANIFEST_DIR"));
        let found = glob::glob(&format!("{root}/.venv/lib/python3*/site-packages/nvidia/cu*/bin/nvdisasm")).unwrap();
        let program = found.flatten().next().unwrap_or("nvdisasm".into());
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, cubin).unwrap();
        let output =
            Command::new(program).arg("--print-code").arg(file.path()).output().expect("nvdisasm is installed");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

        let (text, mut labels) = (String::from_utf8(output.stdout).unwrap(), HashMap::new());
        let mut listing = Self { opcodes: vec![], loops: vec![] };
        for line in text.lines() {
            let here = listing.opcodes.len();
            if let Some(label) = line.strip_suffix(':') {
                labels.insert(label, here);
            } else if line.trim_start().starts_with("/*") {
                let opcode = line.split_whitespace().skip(1).find(|word| !word.starts_with('@')).unwrap();
                let target =
                    line.split_once("`(").and_then(|(_, rest)| rest.split_once(')')).map_or("", |parts| parts.0);
                listing
                    .loops
                    .extend(labels.get(target).filter(|_| opcode.starts_with("BRA")).map(|&start| (start, here)));
                // A call is listed with the function's name.
                let callee = if opcode.starts_with("CALL") { target } else { "" };
                listing.opcodes.push(format!("{}.{callee}", opcode.trim_end_matches(';')));
            }
        }
        // The code after the kernel's end serves diverged warps, and its branches back are returns.
        let end = listing.opcodes.iter().rposition(|opcode| opcode.starts_with("EXIT")).unwrap();
        listing.loops.retain(|range| range.1 < end);
        listing
    }

    /// The innermost loops around stores of elements. Sweeps store only plain 32-bit and 64-bit words.
    fn update_loops(&self) -> Vec<&[String]> {
        let stores_elements =
            |opcode: &str| opcode.starts_with("STG.") && [".128.", ".U16.", ".U8."].iter().any(|w| opcode.contains(w));
        let around = |at: usize| {
            self.loops.iter().filter(|range| (range.0..range.1).contains(&at)).min_by_key(|range| range.1 - range.0)
        };
        let stores = (0..self.opcodes.len()).filter(|&at| stores_elements(&self.opcodes[at]));
        stores
            .map(|at| around(at).map(|&(start, end)| &self.opcodes[start..end]).expect("a store is in a loop"))
            .collect()
    }
}

fn count(code: &[String], operation: &str, modifier: &str) -> usize {
    code.iter().filter(|opcode| opcode.split('.').next() == Some(operation) && opcode.contains(modifier)).count()
}

fn compile(plan: &Plan, form: Form, arch: u32) -> CompiledModule {
    Nvrtc::load().unwrap().compile(&cuda::print(plan, form).text, arch).unwrap()
}

/// What is wrong with a kernel's machine code.
fn flaws(plan: &Plan, compiled: &CompiledModule) -> Vec<String> {
    let (listing, usage) = (Listing::new(&compiled.cubin), &compiled.usage()[0]);
    let (all, loops) = (&listing.opcodes[..], listing.update_loops());
    let is_f64 = |opcode: &String| {
        opcode.contains("F64") || ["DADD", "DMUL", "DFMA", "DSETP"].contains(&opcode.split('.').next().unwrap())
    };
    // An f32 pow is inlined as plain arithmetic, so it shows only in the source.
    let source = cuda::print(plan, Form::default()).text;
    let mut passes = source.split("// ---- Phase").filter(|phase| phase.contains("const Piece& item;"));
    let wide_streams = |(variant, layout): (usize, &recipe::internal::plan::Layout)| {
        let is_wide =
            |&array: &usize| (layout.arrays[array].format, layout.arrays[array].level) == (Format::F32, Level::Element);
        plan.usual_loops(variant).flat_map(|code| code.stores()).filter(is_wide).count()
    };
    let wide = plan.layouts.iter().enumerate().map(wide_streams).max().unwrap();
    let vectorised = |code: &&[String]| count(code, "LDG", ".128.") >= wide && count(code, "STG", ".128.") >= wide;
    let checks = [
        (usage.spill_bytes == 0 && usage.stack_bytes == 0, format!("spills or a stack: {usage:?}")),
        (count(all, "LDL", "") + count(all, "STL", "") == 0, "local memory".into()),
        (["LD", "ST", "ATOM"].iter().all(|generic| count(all, generic, "") == 0), "generic accesses".into()),
        (loops.iter().any(vectorised), format!("no loop has 128-bit accesses to {wide} fp32 streams")),
        (!loops.iter().copied().flatten().any(is_f64), "f64 in an element loop".into()),
        (!passes.any(|pass| pass.contains("pow(")), "pow in an element loop".into()),
        (count(all, "MEMBAR", "GPU") > 0 && count(all, "CCTL", "IVALL") > 0, "no release or no acquire".into()),
    ];
    checks.into_iter().filter(|check| !check.0).map(|check| check.1).collect()
}

/// Compiles the library, and inspects the machine code where the kernel is tuned.
fn check_library(arch: u32, tuned: bool) {
    // It is the only kernel of an offloaded step.
    let checksum = Nvrtc::load().unwrap().compile(cuda::CHECKSUM, arch).unwrap();
    assert_eq!(checksum.usage().iter().map(|usage| usage.spill_bytes).collect::<Vec<_>>(), [0]);
    let is_lean =
        |compiled: &CompiledModule| compiled.usage().iter().all(|usage| usage.spill_bytes + usage.stack_bytes == 0);
    assert!(is_lean(&Nvrtc::load().unwrap().compile(&cuda::products(), arch).unwrap()));
    let mut found = Vec::new();
    for recipe in recipes_without_offload() {
        let (name, plan) = (recipe.name(), plan(&recipe, Fusion::Fused));
        let compiled = compile(&plan, Form::default(), arch);
        if plan.products(0).next().is_some() {
            // Products come between its kernels, so it has several.
            assert!(compiled.usage().len() > 1 && is_lean(&compiled), "{name}: {:?}", compiled.usage());
            continue;
        }
        let (usage, ptx) = (compiled.usage(), String::from_utf8_lossy(&compiled.ptx));
        assert!(usage.len() == 1 && usage[0].entry == ENTRY && usage[0].registers > 0, "{name}: {usage:?}");
        assert!(compiled.cubin.starts_with(b"\x7fELF") && ptx.matches(".entry ").count() == 1, "{name}");
        for ordering in ["atom.add.acq_rel.gpu", "st.release.gpu", "ld.acquire.gpu"] {
            assert!(ptx.contains(ordering), "{name} has no {ordering}");
        }
        if tuned {
            found.extend(flaws(&plan, &compiled).iter().map(|flaw| format!("{name}: {flaw}")));
            if ["adam_fp16", "adam_bf16", "adam_fp32"].contains(&name) && usage[0].registers > 64 {
                found.push(format!("{name}: {} registers", usage[0].registers));
            }
        }
    }
    assert!(found.is_empty(), "on sm_{arch}: {found:#?}");
}

macro_rules! architectures {
    ($($name:ident = $arch:literal, tuned: $tuned:literal;)+) => {$(
        #[test]
        #[ignore = "needs NVRTC and nvdisasm: run scripts/test"]
        fn $name() {
            check_library($arch, $tuned);
        }
    )+};
}

architectures! {
    sm_75 = 75, tuned: false;
    sm_80 = 80, tuned: true;
    sm_90 = 90, tuned: true;
    sm_100 = 100, tuned: false;
    sm_120 = 120, tuned: true;
}

#[test]
#[ignore = "needs NVRTC and nvdisasm: run scripts/test"]
fn pow_and_f64_in_the_element_loop_are_noticed() {
    let recipe =
        recipe::Recipe::parse(r#"optimizer.source = "optimizer p(lr = 1) { param = abs(grad) ^ param }""#).unwrap();
    let plan = plan(&recipe, Fusion::Fused);
    let source = cuda::print(&plan, Form::default()).text.replace("out0[e] = ", "out0[e] = 1.1 * ");
    let flaws = flaws(&plan, &Nvrtc::load().unwrap().compile(&source, 90).unwrap());
    assert_eq!(flaws, ["f64 in an element loop", "pow in an element loop"]);
}

/// Before CUDA 12.1 that is all that a kernel's arguments may take.
#[test]
#[ignore = "needs NVRTC: run scripts/test"]
fn the_form_for_old_drivers_has_4_kb_of_arguments() {
    let compiled = compile(&plan(&rule("sgd", ""), Fusion::Fused), Form { uploaded: true, ..Form::default() }, 80);
    let ptx = String::from_utf8(compiled.ptx).unwrap();
    let sizes = |entry: &str| -> usize {
        let arguments = entry.split_once(')').unwrap().0.split('[').skip(1);
        arguments.map(|rest| rest.split_once(']').unwrap().0.parse::<usize>().unwrap()).sum()
    };
    let sizes: Vec<usize> = ptx.split(".entry ").skip(1).map(sizes).collect();
    assert!(sizes.len() == 2 && sizes.iter().all(|size| (8 * cuda::FEW_GRADS..=4096).contains(size)), "{sizes:?}");
}
