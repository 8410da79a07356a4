//! The files in `tests/format1`, which every version must open whole.

use std::fs;

use half::f16;
use recipe::{Checkpoint, DType, ParamSpec, Recipe};
use serde_json::Value;

use crate::harness::*;
use crate::sandbox::CliSandbox;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/format1");
const SHAPES: [(&str, &[usize]); 4] = [("matrix", &[64, 64]), ("bias", &[5]), ("rows", &[4, 3]), ("frozen", &[2])];

fn path(name: &str) -> String {
    format!("{FOLDER}/{name}")
}

fn json(bytes: std::io::Result<Vec<u8>>) -> Value {
    serde_json::from_slice(&bytes.unwrap()).unwrap()
}

/// Checks that all of `old` is in `new`. An object may have gained keys.
#[track_caller]
fn assert_kept(place: &str, old: &Value, new: &Value) {
    match (old, new) {
        (Value::Object(old), _) => {
            old.iter().for_each(|(key, old)| assert_kept(&format!("{place}.{key}"), old, &new[key]))
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).enumerate().for_each(|(n, (old, new))| assert_kept(&format!("{place}.{n}"), old, new));
        }
        _ => assert_eq!(old, new, "{place}"),
    }
}

#[test]
fn the_recipe_means_the_same_and_its_manifest_keeps_every_entry() {
    let sandbox = CliSandbox::new().env("RECIPE_NVRTC", "/nonexistent");
    for name in ["recipe.toml", "blocks.rule"] {
        fs::copy(path(name), sandbox.path(name)).unwrap();
    }
    assert_manifest_is_kept(&sandbox, &path("manifest.json"));
}

#[test]
fn so_does_a_manifest_of_format_2() {
    let sandbox = CliSandbox::new().env("RECIPE_NVRTC", "/nonexistent");
    fs::copy(path("../format2/recipe.toml"), sandbox.path("recipe.toml")).unwrap();
    assert_manifest_is_kept(&sandbox, &path("../format2/manifest.json"));
}

fn assert_manifest_is_kept(sandbox: &CliSandbox, stored: &str) {
    sandbox.run("build recipe.toml").exits(0);
    let (mut old, mut new) = (json(fs::read(stored)), json(fs::read(sandbox.path("build/recipe.json"))));
    // These describe the kernel beside the manifest, which may improve. A launcher needs only their form.
    for pointer in ["/generator", "/launch/threads", "/launch/piece", "/cells", "/plan/phases"] {
        let (old, new) = (old.pointer_mut(pointer).unwrap(), new.pointer(pointer).unwrap());
        assert_eq!(std::mem::discriminant(old), std::mem::discriminant(new), "{pointer}");
        old.clone_from(new);
    }
    // A launcher finds a variable by its position, so new ones come last.
    let known = old["variables"].as_array().unwrap().len();
    new["variables"].as_array_mut().unwrap().truncate(known);
    assert_kept("manifest", &old, &new);
}

#[test]
fn the_checkpoint_is_taken_whole_and_continues() {
    let checkpoint = Checkpoint::load(path("checkpoint.safetensors")).unwrap();
    assert_eq!(checkpoint.metadata("epoch"), Some("3"));
    let specs = SHAPES.map(|(name, shape)| ParamSpec::new(name, shape, DType::F16));
    let mut model = Backend::Cpu.model(&Recipe::load(path("recipe.toml")).unwrap(), &specs);
    model.optimizer().restore(&checkpoint).unwrap();
    assert_eq!(model.optimizer().take_warnings(), [""; 0]);
    for (n, (name, shape)) in SHAPES.into_iter().enumerate() {
        let (stored, values) = checkpoint.get::<f16>(&format!("model/{name}")).unwrap();
        assert_eq!(stored, shape);
        model.set_weights(n, &values.into_iter().map(f16::to_f32).collect::<Vec<_>>());
    }
    let is_stored = |name: &str| name.starts_with("optimizer/") && checkpoint.names().any(|stored| stored == name);
    model.everything().only(is_stored).assert_same(&Bits::of(&checkpoint).only(is_stored));
    let stats = model.stats();
    assert_eq!((stats.step, stats.applied, stats.skipped_total, stats.scale), (6, 5, 1, 64.0));
    assert_eq!((stats.offender.as_deref(), stats.reports["peak"]), (Some("matrix"), 0.125));

    for call in 7..=10 {
        let scale = model.stats().scale as f32;
        let wave: Vec<f32> = (0..17).map(|n| (((n * 7 + call * 3) % 17) as f32 - 8.0) / 64.0 * scale).collect();
        let stats = model.step(&[&wave[..]; 4]);
        assert_eq!((stats.reset, stats.scale), (call == 8, if call < 8 { 64.0 } else { 256.0 }));
    }
    for (n, (name, _)) in SHAPES.into_iter().enumerate().take(3) {
        let (_, later) = checkpoint.get::<f32>(&format!("later/{name}")).unwrap();
        close(name, &model.masters(n)[..later.len()], &widened(&later), 1e-6);
    }
}

#[test]
#[cfg(feature = "trainer")]
fn the_built_in_run_resumes() {
    let sandbox = CliSandbox::new();
    for name in ["recipe.toml", "checkpoint.safetensors", "metrics.jsonl"] {
        fs::copy(path(&format!("builtin/{name}")), sandbox.path(name)).unwrap();
    }
    let outcome = sandbox.run("run recipe.toml --device cpu --out . --resume").exits(0).says("Resuming at step 2 of 4");
    assert!(!outcome.stderr.contains("warning"), "{outcome:#?}");
    let [old, new] = [path("builtin/metrics.jsonl").into(), sandbox.path("metrics.jsonl")].map(|path| {
        let text = fs::read_to_string(path).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<Value>>()
    });
    assert_eq!((old.len(), new.len()), (4, 4));
    for (mut old, new) in old.into_iter().zip(new) {
        // Another CPU's matrix products round otherwise, and a bf16 activation has eight bits.
        for key in ["loss", "grad_norm"] {
            close(key, &[new[key].as_f64().unwrap() as f32], &[old[key].as_f64().unwrap()], 1e-2);
            old[key] = new[key].clone();
        }
        assert_kept("a line", &old, &new);
    }
}
