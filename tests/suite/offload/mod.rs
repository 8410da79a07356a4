//! `step.offload`, alone and with `eager` and `release`. It must give the bits of the ordinary CPU step.

mod fake;
mod on_cuda;
mod twins;

use std::collections::BTreeSet;

use recipe::internal::front::{Kind, library_names};
use recipe::internal::ir::mix;
use recipe::{ErrorKind, ParamSpec, Recipe};

use self::fake::FakeDevice;
use self::twins::Twins;
use crate::harness::Backend::Cpu;
use crate::harness::*;

const MODES: [&str; 4] = [
    "step.offload=true step.eager=true",
    "step.offload=true step.eager=true step.release=true",
    "step.offload=true step.release=true",
    "step.offload=true",
];

/// Seeded choices.
struct Dice(u32, u32);

impl Dice {
    fn new(seed: usize) -> Self {
        Self(seed as u32, 0)
    }

    fn below(&mut self, count: usize) -> usize {
        self.1 += 1;
        mix(mix(0xd1ce, self.0), self.1) as usize % count
    }
}

/// Runs a recipe in each mode, on a device that is as late as it can be and on one that is erratic.
fn agrees(what: &str, recipe: &Recipe, specs: &[ParamSpec], seed: usize) {
    for round in 0..count_from("RECIPE_TEST_SEQUENCES", 1) {
        for (n, mode) in MODES.into_iter().enumerate() {
            let seed = 4 * (seed + 1000 * round) + n;
            let mode = format!("{mode} step.bucket={}", [1, 1000, 1 << 24][seed % 3]);
            let [late, erratic] = [None, Some(seed)].map(|timing| {
                let twins = Twins::new(recipe, &mode, specs, &FakeDevice::new(timing, None), seed);
                twins
                    .run(14)
                    .unwrap_or_else(|fault| panic!("{what} with {mode}, seed {seed}, timing {timing:?}: {fault}"))
            });
            assert_eq!(late, erratic, "{what} with {mode}, seed {seed}: the timing has changed `previewed`");
            assert!(mode.contains("eager") || late.iter().all(|&count| count == 0));
        }
    }
}

#[test]
fn every_optimizer_gives_the_plain_bits_whatever_the_timing() {
    let formats = [
        "precision.dtype=bf16 clip.rule=global_norm",
        "precision.dtype=fp16 precision.master=24bit precision.state=int8 scaler.init=64 scaler.growth_interval=2",
        "precision.dtype=bf16 precision.master=stochastic precision.state=bf16 reset={every=3,mode='random',ratio=0.5}",
        "clip.rule=tensor_norm step.clock=attempted reset={every=3,mode='magnitude',ratio=0.5}",
    ];
    for (n, name) in library_names(Kind::Optimizer).into_iter().enumerate() {
        let recipe = rule_for_any_shape(name, formats[n % formats.len()]);
        agrees(name, &recipe, &library_model(&recipe, 70), n);
    }
}

#[test]
fn every_clip_and_recipe_gives_the_plain_bits_whatever_the_timing() {
    let clips = library_names(Kind::Clip).into_iter().map(|clip| rule("adamw", &format!("clip.rule={clip}")));
    let shipped = every_recipe().into_iter().map(|recipe| with(recipe, "step.offload=false schedule.warmup=2"));
    for (n, recipe) in clips.chain(shipped).enumerate() {
        agrees(&recipe.config().to_toml(), &recipe, &library_model(&recipe, 70), 100 + n);
    }
}

#[test]
fn tensors_of_many_pieces_give_the_plain_bits() {
    let recipe = shipped("lamb_fp16", "schedule=false");
    agrees("lamb_fp16", &recipe, &library_model(&recipe, 70_001), 200);
}

#[test]
fn each_wait_is_needed() {
    let recipe = shipped("adam_fp16", "schedule=false");
    let run = |ignored| {
        let (mut waits, mut fails) = (BTreeSet::new(), false);
        for (seed, mode) in (0..8).zip(MODES.iter().cycle()) {
            let (device, mode) = (FakeDevice::new(None, ignored).with_slow_worker(), format!("{mode} step.bucket=1"));
            fails |= Twins::new(&recipe, &mode, &library_model(&recipe, 70), &device, seed).run(14).is_err();
            waits.extend(device.waits());
        }
        (waits, fails)
    };
    let (waits, fails) = run(None);
    assert!(!fails);
    // The runs reach every wait that the source has.
    let source =
        include_str!("../../../runtime/offload/mod.rs").to_owned() + include_str!("../../../runtime/offload/host.rs");
    let written: usize =
        [".wait()", ".wait_for_stream(", ".hold_stream("].map(|call| source.matches(call).count()).iter().sum();
    assert_eq!(waits.len(), written, "{waits:?}");
    for wait in waits {
        assert!(run(Some(wait)).1, "no test notices that the wait at {wait} is missing");
    }
}

#[test]
fn a_preview_stands_unless_the_step_needs_other_operands() {
    // The previews that stand, for gradients whose norm is above 1.
    let cases = [
        ("adamw", "", 3),
        ("adamw", "clip.rule=global_norm clip.max_norm=1000", 3),
        ("adamw", "clip.rule=global_norm", 0),
        ("adamw", "clip.rule=tensor_norm", 3),
        ("adamw", "clip.rule=agc", 3),
        ("adamw", "reset.every=1", 3),
        ("adamw", "step.clock=attempted reset={every=1,mode='magnitude',ratio=0.5}", 3),
        ("lamb", "precision.state=int8", 3),
        ("adam_mini", "", 3),
    ];
    for (name, settings, previewed) in cases {
        let recipe = rule(name, &format!("{settings} {}", MODES[0]));
        let mut model = Cpu.model(&recipe, &tensors(recipe.dtype(), &[&[64, 64], &[4, 4], &[3]]));
        for _ in 0..3 {
            let before = model.weights(0);
            model.backward(&[&[0.5], &[-0.25], &[1.0]]);
            assert_eq!(model.weights(0), before);
            assert_eq!(model.finish().previewed, previewed, "{name} with {settings}");
        }
        model.backward(&[&[INF], &[-0.25], &[1.0]]);
        assert_eq!(model.finish().previewed, 0);
        let history = model.optimizer().history().unwrap();
        assert_eq!(
            history.iter().map(|stats| stats.previewed).collect::<Vec<_>>(),
            [previewed, previewed, previewed, 0]
        );
    }
}

#[test]
fn previews_that_never_stand_give_one_warning() {
    let mut model = Cpu.model(&rule("sgd", &format!("clip.rule=global_norm {}", MODES[0])), &vectors(&[3]));
    for step in 1..=210 {
        model.backward(&[&[if step == 5 { 0.1 } else { 9.0 }]]);
        model.finish();
        let warnings = model.optimizer().take_warnings();
        assert_eq!(warnings.iter().filter(|text| text.contains("`step.eager`")).count(), usize::from(step == 105));
    }
}

#[test]
fn the_keys_are_fixed_at_construction() {
    refused(rule("adam", "").with("step.eager", true), ErrorKind::Recipe, &["step.eager", "step.offload"]);
    refused(rule("adam", "").with("step.bucket", 0), ErrorKind::Recipe, &["bucket"]);
    let mut model = Cpu.model(&rule("adam", MODES[3]), &vectors(&[3]));
    for (key, value) in
        [("step.offload", "false"), ("step.eager", "true"), ("step.release", "true"), ("step.bucket", "1")]
    {
        refused(model.optimizer().set(key, value), ErrorKind::Recipe, &[key, "new optimizer"]);
    }
}

#[test]
fn a_checkpoint_of_any_mode_loads_in_any_other() {
    let modes = MODES.into_iter().chain(["step.release=true", ""]);
    let recipes: Vec<Recipe> = modes.map(|mode| shipped("adam_8bit_bf16", &format!("clip=false {mode}"))).collect();
    let new = |recipe| Cpu.model(recipe, &library_model(recipe, 70)).with_random_weights();
    let train =
        |model: &mut Model, seeds: std::ops::Range<usize>| seeds.for_each(|seed| drop(model.train_random(seed)));
    let mut whole = new(&recipes[5]);
    train(&mut whole, 0..4);
    for from in &recipes {
        let mut first = new(from);
        train(&mut first, 0..2);
        for to in &recipes {
            let mut second = new(to);
            second.0.follow(&first.0).unwrap();
            let keys = |recipe: &Recipe| ["offload", "eager", "release"].map(|key| has(recipe, key));
            assert_eq!(keys(second.optimizer().recipe()), keys(to));
            assert_eq!(second.optimizer().take_warnings().iter().filter(|text| text.contains("step.")).count(), 0);
            train(&mut second, 2..4);
            second.everything().assert_same(&whole.everything());
        }
    }
}

#[test]
fn a_model_that_the_host_cannot_hold_is_refused_with_the_figures() {
    let specs: Vec<_> =
        (0..4000).map(|n| ParamSpec::new(format!("w{n}"), &[25_000, 40_000], recipe::DType::BF16)).collect();
    let result = Cpu.builder(&shipped("adam_offload_bf16", "")).build(&specs);
    refused(result, ErrorKind::Device, &["`step.offload` needs 56.0 TB of host memory", "is available"]);
}
