//! The commands other than `run`, through the binary.

mod cache;
#[cfg(all(unix, feature = "trainer"))]
mod docs;
#[cfg(target_os = "linux")]
mod import;
mod limits;
#[cfg(target_os = "linux")]
mod memory;
mod nvrtc;
mod settings;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;
use crate::sandbox::{CliSandbox, Outcome};

fn column<'a>(rows: &'a Value, key: &str) -> Vec<&'a Value> {
    rows.as_array().unwrap().iter().map(|row| &row[key]).collect()
}

#[test]
fn check_prints_the_recipe_and_the_plan() {
    let sandbox = CliSandbox::new();
    sandbox.run("check adam_fp16.toml").exits(0).prints("[scaler]").prints("28 bytes moved and 14 held");
    let found = sandbox.json("check adam_fp16 --set scaler.cap=2^12 --set clip=false");
    assert_eq!(["passes", "launches", "bytes_moved", "bytes_held"].map(|key| &found["plan"][key]), [2, 1, 28, 14]);
    let recipe = &found["recipe"];
    assert_eq!(
        [&recipe["scaler"]["cap"], &recipe["scaler"]["floor"], &recipe["optimizer"]["beta2"]],
        [4096.0, 1.0, 0.95]
    );
    assert_eq!((&recipe["clip"], &found["warnings"]), (&json!(false), &json!([])));
}

#[test]
fn check_warns_of_a_harmful_recipe() {
    let sandbox = CliSandbox::new();
    sandbox.run("check adam_fp16 --set scaler=false").exits(0).says("warning: fp16 without a scaler");
    sandbox.run("check adam_bf16 --set precision.master=none").exits(0).says("warning: 16-bit parameters");
}

#[test]
fn a_file_wins_over_the_library_and_finds_its_rule_beside_it() {
    let sandbox = CliSandbox::new();
    sandbox.write("adam_fp16.toml", "[optimizer]\nrule = \"sgd\"");
    assert_eq!(sandbox.json("check adam_fp16.toml")["plan"]["bytes_held"], 8);
    sandbox.write("own/signs.toml", "[optimizer]\nrule = \"signs.rule\"");
    sandbox.write("own/signs.rule", "optimizer signs(lr = 0.1) {\n    param = param - lr * sign(grad)\n}");
    sandbox.run("verify own/signs.toml --device cpu").exits(0).prints("ok      signs");
    sandbox.write("own/signs.rule", "optimizer signs(lr = 0.1) {\n    param = param - lr * sgn(grad)\n}");
    sandbox.run("check own/signs.toml").exits(2).says("own/signs.rule:2:").says("did you mean `sign`?");
}

#[test]
fn wrong_usage_and_wrong_recipes_exit_with_2() {
    let cases = [
        ("", "Usage"),
        ("check", "<RECIPE>"),
        ("frobnicate", "unrecognized subcommand"),
        ("check adam_fp61", "did you mean `adam_fp16`?"),
        ("check .", "cannot read the recipe"),
        ("check adam_fp16 --set scaler.cap", "table.key=value"),
        ("check adam_fp16 --set scaler.cup=1", "did you mean `cap`?"),
        ("check adam_fp16 --set group.5.lr=1", "has no such entry"),
        ("check adam_fp16 --set a.b.c.d.e.f.g.h.i=1", "error"),
        ("check adam_fp16 --set =", "error"),
        ("build adam_fp16 --arch hopper", "sm_90"),
        ("bench adam_fp16 --rounds 0", "--rounds"),
        ("verify --device tpu", "cuda"),
        ("show adam_w", "did you mean `adamw`?"),
    ];
    let sandbox = CliSandbox::new();
    for (line, words) in cases {
        assert_eq!(sandbox.run(line).exits(2).says(words).stdout, "", "{line}");
    }
    assert_eq!(sandbox.files(""), [""; 0]);
}

#[test]
fn all_that_is_listed_can_be_shown() {
    let sandbox = CliSandbox::new();
    sandbox.run("list").exits(0).prints("adam_fp16").prints("cosine");
    let list = sandbox.json("list");
    let sections = [("recipes", "toml"), ("optimizers", "rule"), ("clips", "rule"), ("schedules", "rule")];
    let functions = "recipes/shared/functions.rule";
    assert_eq!(sandbox.run("show functions").exits(0).stdout, fs::read_to_string(functions).unwrap());
    let mut listed = BTreeSet::from([PathBuf::from(functions)]);
    for (section, ending) in sections {
        assert!(column(&list[section], "summary").iter().all(|&summary| summary != ""), "{section}");
        for name in column(&list[section], "name").iter().map(|name| name.as_str().unwrap()) {
            let path = format!("recipes/{}{name}.{ending}", if ending == "rule" { "rules/" } else { "" });
            assert_eq!(sandbox.run(&format!("show {name}")).exits(0).stdout, fs::read_to_string(&path).unwrap());
            listed.insert(PathBuf::from(path));
        }
    }
    assert_eq!(listed, glob::glob("recipes/**/*.*").unwrap().flatten().collect());
}

#[test]
#[cfg(target_os = "linux")]
fn bash_completes_commands_flags_and_words() {
    let script = CliSandbox::new().run("completions bash").stdout;
    for (typed, expected) in [("ver", "verify"), ("bench --wor", "--workload"), ("bench --workload lo", "lora")] {
        let ask = format!(
            "COMP_WORDS=(recipe {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _recipe recipe ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[@]}}"
        );
        let output = Command::new("bash").args(["-c", &format!("{script}\n{ask}")]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), expected);
    }
}

#[test]
fn a_resolved_recipe_reads_back_as_itself() {
    let sandbox = CliSandbox::new();
    for recipe in every_recipe() {
        let line = format!("{} --set step.seed=7", recipe.name());
        sandbox.write("resolved.toml", sandbox.json(&format!("show {line}"))["text"].as_str().unwrap());
        assert_eq!(sandbox.json("check resolved.toml"), sandbox.json(&format!("check {line}")));
    }
}

#[test]
fn build_without_nvrtc_writes_the_source_and_says_how_to_get_it() {
    let sandbox = CliSandbox::new().env("RECIPE_NVRTC", "/nonexistent");
    sandbox.run("build adam_fp16").exits(0).says("pip install nvidia-cuda-nvrtc");
    assert_eq!(sandbox.files("build"), ["adam_fp16.cu", "adam_fp16.json"]);
    sandbox.run("build adam_fp16 --arch sm_90").exits(1).says("pip install nvidia-cuda-nvrtc");
    sandbox.run("build adam_fp16 --out build/adam_fp16.cu").exits(1).says("build/adam_fp16.cu");

    let launches = sandbox.json("build adam_fp16 --split")["plan"]["launches"].as_u64().unwrap() as usize;
    let manifest: Value = serde_json::from_slice(&fs::read(sandbox.path("build/adam_fp16.json")).unwrap()).unwrap();
    let source = fs::read_to_string(sandbox.path("build/adam_fp16.cu")).unwrap();
    assert!(launches > 1 && manifest["launch"]["cooperative"] == false);
    assert_eq!(
        [manifest["launch"]["entries"].as_array().unwrap().len(), source.matches("__global__").count()],
        [launches; 2]
    );
}

#[test]
#[ignore = "needs NVRTC: run scripts/test"]
fn build_writes_a_cubin_without_a_gpu() {
    let sandbox = CliSandbox::without_gpu();
    let found = sandbox.json("build adam_fp16.toml --out here");
    assert_eq!(sandbox.files("here"), ["cu", "json", "sm_90.cubin", "sm_90.ptx"].map(|end| format!("adam_fp16.{end}")));
    assert!(fs::read(sandbox.path("here/adam_fp16.sm_90.cubin")).unwrap().starts_with(b"\x7fELF"));
    assert_eq!([&found["plan"]["bytes_moved"], &found["plan"]["bytes_held"]], [28, 14]);
    assert_eq!(column(&found["kernels"], "spill_bytes"), [0]);
    sandbox.run("build adam_fp16 --arch sm_35").exits(1).says("sm_35").says("sm_90");
}

#[test]
#[ignore = "needs NVRTC: run scripts/test"]
fn the_manifest_describes_the_structs_of_the_source() {
    let sandbox = CliSandbox::new().env("RECIPE_NVRTC", "/nonexistent");
    sandbox.run("build sgd_fp16").exits(0);
    let manifest: Value = serde_json::from_slice(&fs::read(sandbox.path("build/sgd_fp16.json")).unwrap()).unwrap();
    let mut source = fs::read_to_string(sandbox.path("build/sgd_fp16.cu")).unwrap();
    source.truncate(source.find("// ---- Phase 0").unwrap());
    source += "using f64 = double;\n";
    for (name, layout) in manifest["structs"].as_object().unwrap() {
        let fields = layout["fields"].as_array().unwrap();
        let bindings: Vec<_> = fields.iter().map(|field| field["name"].as_str().unwrap()).collect();
        let sizes = fields.iter().zip(&bindings).map(|(field, binding)| {
            format!(
                "static_assert(sizeof({name}::{binding}) == {} * sizeof({}));\n",
                field["count"],
                field["type"].as_str().unwrap()
            )
        });
        source.extend(sizes);
        source += &format!("static_assert(sizeof({name}) == {});\n", layout["bytes"]);
    }
    recipe::internal::device::cuda::Nvrtc::load().unwrap().compile(&source, 90).unwrap();
}

fn benches(device: &str) {
    let found = CliSandbox::new().json(&format!("bench adam_fp16 --workload tiny --rounds 1 --device {device}"));
    assert_eq!(column(&found["rows"], "name"), ["fused", "staged", "per-op", "floor"]);
    assert!(column(&found["rows"], "median_ms").iter().all(|time| time.is_f64()));
    assert_eq!(found["rows"][0]["bytes"], 28.0 * found["elements"].as_f64().unwrap());
    assert!(found["device"].as_str().unwrap().starts_with(device));
}

#[test]
fn bench_on_the_cpu() {
    benches("cpu");
    let line = "bench adam_fp16 --workload tiny --rounds 1 --device cpu";
    CliSandbox::new().run(line).exits(0).prints("median ms");
    CliSandbox::new().run(&format!("{line} --set clip.skip_above=1e-9")).exits(2).says("skipped steps");
}

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn bench_on_cuda() {
    benches("cuda");
}

#[test]
fn without_a_gpu_cuda_fails_and_auto_says_that_it_falls_back() {
    let sandbox = CliSandbox::without_gpu();
    sandbox
        .run("verify sgd_fp16")
        .exits(0)
        .says("note: using the CPU, because no ")
        .prints("device: cpu")
        .prints("ok ");
    sandbox.run("verify sgd_fp16 --device cuda").exits(1).says("error: no ");
    sandbox.run("bench sgd_fp16 --workload tiny --device cuda").exits(1).says("error: no ");
}

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn without_nvrtc_cuda_fails_and_auto_says_that_it_falls_back() {
    let sandbox = CliSandbox::new().env("RECIPE_NVRTC", "/nonexistent");
    sandbox.run("verify sgd_fp16").exits(0).says("note: using the CPU, because NVRTC was not found");
    sandbox.run("verify sgd_fp16 --device cuda").exits(1).says("pip install");
}

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn verify_names_the_device_the_driver_and_nvrtc() {
    let sandbox = CliSandbox::new();
    sandbox.write("small.toml", "optimizer.rule = \"adam\"\nreset.every = 9");
    let found = sandbox.json("verify small.toml --split");
    let device = found["device"].as_str().unwrap();
    assert!(["cuda:0", "sm_", "driver for CUDA", "NVRTC"].iter().all(|word| device.contains(word)), "{device}");
    assert_eq!(column(&found["results"], "passed"), [true]);
}

#[cfg(feature = "trainer")]
#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn run_on_cuda_follows_the_cpu() {
    let sandbox = CliSandbox::new();
    let [cuda, cpu] = ["cuda", "cpu"].map(|device| {
        sandbox
            .run(&format!("run adam_fp16 --steps 4 --set schedule.warmup=0 --device {device} --out {device}"))
            .exits(0);
        let metrics = fs::read_to_string(sandbox.path(device).join("metrics.jsonl")).unwrap();
        metrics
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()["loss"].as_f64().unwrap())
            .collect::<Vec<_>>()
    });
    assert!(cuda.len() == 4 && cuda[3] < cuda[0] - 0.05, "{cuda:?}");
    assert!(cuda.iter().zip(&cpu).all(|(cuda, cpu)| (cuda - cpu).abs() < 0.01), "{cuda:?} and {cpu:?}");
}
