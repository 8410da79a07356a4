//! A resumed run is the unbroken run, and a checkpoint that does not fit changes nothing.

use recipe::{Checkpoint, DType, ErrorKind, ParamSpec, Recipe};

use crate::checkpoint::with_number;
use crate::harness::*;

on_every_backend!(
    a_resumed_run_has_the_same_bits,
    the_growth_count_is_resumed,
    a_checkpoint_from_before_the_first_step_works,
    tiny_state_keeps_its_bits_and_type,
    the_user_can_replace_the_moments,
    counts_go_past_the_end_of_f32,
    the_checkpoint_decides_the_hyperparameters,
    parameters_are_found_by_name_on_any_device,
    a_checkpoint_that_does_not_fit_changes_nothing,
);

fn fp16(settings: &str) -> Recipe {
    with(shipped("adam_fp16", "schedule.warmup=0 scaler.init=1024"), settings)
}

fn pair() -> Vec<ParamSpec> {
    tensors(DType::F16, &[&[17, 9], &[5]])
}

/// A new model that goes on from a file.
fn resumed(on: Backend, recipe: &Recipe, from: &Model) -> Model {
    let mut model = on.model(recipe, &pair());
    (0..2).for_each(|n| model.set_weights(n, &from.weights(n)));
    model.optimizer().restore(&loaded(&saved(&from.checkpoint())).unwrap()).unwrap();
    model
}

fn a_resumed_run_has_the_same_bits(on: Backend) {
    let recipe = fp16("schedule.warmup=2 scaler.growth_interval=2 scaler.hysteresis=2 reset.every=3");
    let [mut unbroken, mut broken] = [(); 2].map(|()| on.model(&recipe, &pair()).with_random_weights());
    for call in 0..9 {
        broken = resumed(on, &recipe, &broken);
        assert_eq!(broken.optimizer().take_warnings(), [""; 0]);
        for model in [&mut unbroken, &mut broken] {
            let stats = if [3, 4].contains(&call) { model.step_all(INF) } else { model.step_random(call) };
            assert_eq!(stats.reset, [5, 8].contains(&call));
        }
        broken.everything().assert_same(&unbroken.everything());
    }
}

fn the_growth_count_is_resumed(on: Backend) {
    let recipe = fp16("scaler.growth_interval=2");
    let mut model = on.model(&recipe, &pair());
    assert_eq!(model.step_all(1.0).scale, 1024.0);
    assert_eq!(resumed(on, &recipe, &model).step_all(1.0).scale, 2048.0);
}

fn a_checkpoint_from_before_the_first_step_works(on: Backend) {
    let mut model = on.model(&rule("adam", "optimizer.lr=0.1"), &vectors(&[1]));
    let fresh = model.checkpoint();
    model.step_all(-5.0);
    model.optimizer().restore(&fresh).unwrap();
    model.set_weights(0, &[1.0]);
    assert_eq!((model.step_all(1.0).applied, model.count("a")), (1, 1));
    all_near(&model.weights(0), &[0.9]);
}

fn tiny_state_keeps_its_bits_and_type(on: Backend) {
    let mut model = on.model(&fp16(""), &pair());
    let mut checkpoint = model.checkpoint();
    checkpoint.insert("optimizer/state/b/exp_avg_sq", &[5], &[1e-10_f32; 5]).unwrap();
    model.optimizer().restore(&checkpoint).unwrap();
    let model = resumed(on, &fp16(""), &model);
    assert_eq!(model.state("b", "exp_avg_sq"), [1e-10; 5]);
    assert_eq!(model.checkpoint().get::<f32>("optimizer/state/b/exp_avg_sq").unwrap(), (vec![5], vec![1e-10; 5]));
}

fn the_user_can_replace_the_moments(on: Backend) {
    let mut model = on.model(&fp16("scaler.growth_interval=2 clip.max_norm=inf"), &pair());
    model.step_all(4.0);
    let mut checkpoint = model.checkpoint();
    for name in ["exp_avg", "exp_avg_sq"] {
        checkpoint.insert(&format!("optimizer/state/b/{name}"), &[5], &[0.0_f32; 5]).unwrap();
    }
    model.optimizer().restore(&checkpoint).unwrap();
    assert_eq!(model.step_all(1.0).scale, 2048.0);
    all_near(&model.state("b", "exp_avg"), &[0.1]);
    all_near(&model.state("b", "exp_avg_sq"), &[0.05]);
    all_near(&model.state("a", "exp_avg"), &[0.46]);
}

fn counts_go_past_the_end_of_f32(on: Backend) {
    let mut model = on.model(&rule("adam", ""), &vectors(&[1]));
    let names = ["optimizer/state/a/step", "optimizer/run/step", "optimizer/run/applied"];
    let old = names.iter().fold(model.checkpoint(), |checkpoint, name| with_number(&checkpoint, name, 16_777_216.0));
    model.optimizer().restore(&old).unwrap();
    let stats = model.step_all(1.0);
    assert_eq!([stats.step, stats.applied, model.count("a")], [16_777_217; 3]);
    // By now the bias corrections are 1.
    all_near(&model.weights(0), &[1.0 - 1e-3 * 0.1 / 0.001_f64.sqrt()]);
}

fn the_checkpoint_decides_the_hyperparameters(on: Backend) {
    let old = on.model(&fp16("optimizer.lr=0.25 schedule.steps=1000"), &pair());
    let mut model = resumed(on, &fp16("optimizer.lr=0.5 schedule.steps=2"), &old);
    let warnings = model.optimizer().take_warnings();
    assert!(warnings.len() == 1 && warnings[0].contains("`optimizer.lr` is 0.25 in the checkpoint"), "{warnings:?}");
    near(model.step_all(1.0).lr, 0.25);
    near(model.step_all(1.0).lr, 0.125);
}

fn parameters_are_found_by_name_on_any_device(on: Backend) {
    let mut old = Backend::Cpu.model(&fp16(""), &pair());
    old.step_random(1);
    old.step(&[&[1.0], &[NAN]]);
    let mut model = on.model(&fp16(""), &pair().into_iter().rev().collect::<Vec<_>>());
    model.optimizer().restore(&old.checkpoint()).unwrap();
    let state = |model: &Model| model.everything().only(|name| name.starts_with("optimizer/state/"));
    state(&model).assert_same(&state(&old));
    assert_eq!((model.stats().offender.as_deref(), model.stats().scale), (Some("b"), 512.0));
}

fn a_checkpoint_that_does_not_fit_changes_nothing(on: Backend) {
    let [mut model, mut twin] = [(); 2].map(|()| on.model(&fp16(""), &pair()));
    model.step_random(1);
    twin.step_random(1);
    let other = |settings, specs: &[ParamSpec]| {
        Backend::Cpu.model(&with(fp16("optimizer.lr=0.5"), settings), specs).checkpoint()
    };
    let mut wrong_shape = other("", &pair());
    wrong_shape.insert("optimizer/state/b/exp_avg_sq", &[4], &[0.0_f32; 4]).unwrap();
    let mut extra = other("", &pair());
    extra.insert("optimizer/state/b/momentum", &[1], &[0.0_f32]).unwrap();
    let cases = [
        (Checkpoint::default(), "holds no optimizer"),
        (other("", &pair()[..1]), "no state for the parameter `b`"),
        (other("", &tensors(DType::F16, &[&[17, 9], &[5], &[1]])), "state for `c`"),
        (other("", &tensors(DType::F16, &[&[9, 17], &[5]])), "`a` is fp16 [9, 17]"),
        (other("", &tensors(DType::BF16, &[&[17, 9], &[5]])), "`a` is bf16"),
        (other("optimizer.rule=adam_mini", &pair()), "has no `optimizer/state/a/exp_avg`"),
        (other("precision.master=none", &pair()), "remainder"),
        (wrong_shape, "exp_avg_sq` is F32 [4]"),
        (extra, "has no place here"),
    ];
    for (checkpoint, words) in cases {
        refused(model.optimizer().restore(&checkpoint), ErrorKind::Checkpoint, &[words]);
    }
    model.step_random(2);
    twin.step_random(2);
    model.everything().assert_same(&twin.everything());
}

#[test]
fn state_of_another_format_is_converted() {
    // Each with its largest rounding error, as a share of the largest value.
    let formats = [("fp32", 0.0), ("bf16", 0.004), ("fp8", 0.125), ("int8", 0.016), ("int4", 0.3)];
    let specs = tensors(DType::F32, &[&[70, 65], &[5]]);
    let make = |format| Backend::Cpu.model(&rule("adamw", &format!("precision.state={format}")), &specs);
    for (from, _) in formats {
        let mut source = make(from);
        (0..3).for_each(|seed| _ = source.step_random(seed));
        for (to, error) in formats.into_iter().filter(|format| format.0 != from) {
            let mut model = make(to);
            model.optimizer().restore(&source.checkpoint()).unwrap();
            assert!(
                model
                    .optimizer()
                    .take_warnings()
                    .concat()
                    .contains(&format!("{from} state has been converted to {to}"))
            );
            for (param, state) in [("a", "exp_avg"), ("a", "exp_avg_sq"), ("b", "exp_avg")] {
                let what = format!("{param}'s {state}, from {from} to {to}");
                close(&what, &model.state(param, state), &widened(&source.state(param, state)), error);
            }
            assert!(!model.step_random(3).skipped);
            assert_eq!(model.count("a"), 4);
        }
    }
}

#[test]
fn state_that_codes_cannot_hold_is_not_converted() {
    let specs = tensors(DType::F32, &[&[64, 64]]);
    let make = |format| Backend::Cpu.model(&rule("adamw", &format!("precision.state={format}")), &specs);
    for value in [-1.0, f32::INFINITY, f32::NAN] {
        let name = "optimizer/state/a/exp_avg_sq";
        let mut checkpoint = make("fp32").checkpoint();
        checkpoint.insert(name, &[64, 64], &[value; 4096]).unwrap();
        refused(make("fp8").optimizer().restore(&checkpoint), ErrorKind::Checkpoint, &[name]);
    }
}
