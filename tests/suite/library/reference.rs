//! Every rule and recipe of the library against the reference evaluator.

use recipe::internal::exec::Options;
use recipe::internal::front::{Kind, library, library_names};
use recipe::internal::verify;
use recipe::{DType, Device, ParamSpec, Recipe};

use super::{assert_agrees, parse, specs};
use crate::harness::multiplies;

on_each_device!(
    optimizers_in_fp32,
    optimizers_with_24bit_masters_and_int8_state,
    fp8_and_int4_state_in_rows_of_every_kind,
    clips_and_schedules,
    recipes_on_a_small_model,
);

/// Settings that reach the branches which a rule's defaults leave out, within ten calls.
fn settings(rule: &str) -> &'static str {
    match rule {
        "sgd" => "momentum = 0.9\ndampening = 0.1",
        "rmsprop" => "momentum = 0.9\ncentered = true",
        "adagrad" => "lr_decay = 0.1\ninitial_accumulator_value = 1e-4",
        "adafactor_hf" => "beta1 = 0.9",
        "adam_mini" => "block = { rows = 2 }",
        "global_norm" => "max_norm = '0.5 ^ (step / 2)'\nskip_above = 3",
        "tensor_norm" => "max_norm = 0.3\ndrop_below = 0.2",
        "value" => "limit = 5e-3",
        "zclip" => "warmup = 1\nz = 0.5",
        "cosine_restarts" => "cycle = 3\nrestart_warmup = 2",
        "warmup_stable_decay" => "num_decay_steps = 6",
        "wsd" => "decay = 6",
        _ => "",
    }
}

/// Checks every optimizer, several to a recipe, each in a group with tensors of these shapes.
fn optimizers(tables: &str, shapes: &[&[usize]], device: &Device) {
    for rules in library_names(Kind::Optimizer).chunks(4) {
        let group = |rule: &&str| format!("[[group]]\nmatch = '{rule}.*'\nrule = '{rule}'\n{}\n", settings(rule));
        let groups: String = rules.iter().map(group).collect();
        let recipe = parse(&format!("optimizer = {{ rule = 'adam', weight_decay = 0.1 }}\n{tables}\n{groups}"));
        let mut model = Vec::new();
        for rule in rules {
            let spec = |(shape, n): (&&[usize], usize)| ParamSpec::new(format!("{rule}.{n}"), shape, recipe.dtype());
            model.extend(shapes.iter().filter(|shape| shape.len() > 1 || !multiplies(rule)).zip(0..).map(spec));
        }
        assert_agrees(&format!("{rules:?} with {tables}"), &recipe, &model, device);
    }
}

fn optimizers_in_fp32(device: &Device) {
    optimizers("clip.rule = 'global_norm'", &[&[6, 37], &[2, 520], &[5]], device);
}

fn optimizers_with_24bit_masters_and_int8_state(device: &Device) {
    optimizers("precision = { dtype = 'bf16', master = '24bit', state = 'int8' }", &[&[18, 229]], device);
}

/// The rows are odd, of whole packs but not whole groups, of whole groups, and longer than a GPU's piece.
fn fp8_and_int4_state_in_rows_of_every_kind(device: &Device) {
    let shapes: [(&str, &[usize]); 4] = [("a", &[67, 63]), ("b", &[103, 40]), ("c", &[64, 64]), ("d", &[2, 16_391])];
    for state in ["fp8", "int4"] {
        let recipe = parse(&format!("optimizer.rule = 'adamw'\nprecision.state = '{state}'"));
        assert_agrees(state, &recipe, &specs(&shapes, recipe.dtype()), device);
    }
}

#[test]
fn optimizers_in_every_format_with_every_reset() {
    let resets = ["mode = 'zero'", "mode = 'random', ratio = 0.5", "mode = 'magnitude', ratio = 0.8"];
    let models = [("bf16", "24bit"), ("bf16", "stochastic"), ("fp16", "24bit"), ("fp16", "stochastic")];
    for (n, (dtype, master)) in models.into_iter().enumerate() {
        for (state, reset) in
            ["fp32", "bf16", "int8", ["fp8", "int4"][n % 2]].into_iter().zip(resets.iter().cycle().skip(n))
        {
            let tables = format!(
                "precision = {{ dtype = '{dtype}', master = '{master}', state = '{state}', casts = false }}
                reset = {{ every = 3, {reset} }}
                step.clock = 'attempted'
                clip.rule = 'tensor_norm'"
            );
            optimizers(&tables, &[&[18, 229], &[64, 64], &[5]], &Device::cpu());
        }
    }
}

fn small_model(dtype: DType) -> Vec<ParamSpec> {
    specs(&[("a", &[18, 229]), ("b", &[0]), ("c", &[40, 16]), ("d", &[]), ("e", &[2, 130]), ("f", &[70])], dtype)
}

fn clips_and_schedules(device: &Device) {
    let (clips, schedules) = (library_names(Kind::Clip), library_names(Kind::Schedule));
    for n in 0..clips.len().max(schedules.len()) {
        let (clip, schedule) = (clips[n % clips.len()], schedules[n % schedules.len()]);
        let toml = format!(
            "[optimizer]\nrule = 'sgd'\nlr = 1\nmomentum = 0.5
            [clip]\nrule = '{clip}'\n{}
            [schedule]\nrule = '{schedule}'\nwarmup = 2\n{}",
            settings(clip),
            settings(schedule)
        );
        assert_agrees(&toml, &parse(&toml), &small_model(DType::F32), device);
    }
}

fn recipes_on_a_small_model(device: &Device) {
    for file in library::recipes() {
        let mut recipe = parse(file.text).with("schedule.warmup", 2).unwrap();
        if file.text.contains("[reset]") {
            recipe = recipe.with("reset.every", 3).unwrap();
        }
        assert_agrees(file.name, &recipe, &small_model(recipe.dtype()), device);
    }
}

#[test]
fn recipes_on_awkward_shapes_without_warnings() {
    for file in library::recipes() {
        let recipe = Recipe::load(file.name).unwrap();
        assert_eq!(recipe.warnings(), [""; 0], "{}", file.name);
        assert_eq!(verify::verify(&recipe, &Device::cpu(), Options::default()).unwrap().failure, None, "{}", file.name);
    }
}
