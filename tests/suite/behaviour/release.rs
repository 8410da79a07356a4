//! `step.release` without offload: the backward pass updates each tensor, and the step does the rest.

use recipe::internal::front::{Kind, library_names};
use recipe::{DType, ErrorKind, ParamSpec, Recipe};

use crate::harness::*;

on_every_backend!(@ cpu, Cpu, cfg(test), the_bits_are_the_ordinary_steps an_overflow_costs_only_its_tensor);
on_every_backend!(@ cuda_fused, CudaFused, ignore = "needs CUDA: run scripts/test",
    the_bits_are_the_ordinary_steps an_overflow_costs_only_its_tensor);

/// Each tensor gets its gradient from the backward pass, by hand, or not at all.
fn same_as_ordinary(on: Backend, recipe: &Recipe) {
    let [released, ordinary] = [with(recipe.clone(), "step.release=true"), recipe.clone()].map(|recipe| {
        let mut model = on.model(&recipe, &library_model(&recipe, 70)).with_random_weights();
        for seed in 0..7 {
            if seed % 3 == 0 {
                model.train_random(seed);
                continue;
            }
            let mut grads = model.random_grads(seed);
            grads[seed % 4].clear();
            let by_hand = std::mem::take(&mut grads[(seed + 1) % 4]);
            model.backward(&grads.iter().map(Vec::as_slice).collect::<Vec<_>>());
            model.0.set_grad((seed + 1) % 4, Some(&by_hand)).unwrap();
            model.finish();
        }
        (model.everything(), format!("{:?}", model.optimizer().history().unwrap()))
    });
    assert_eq!(released.0.differences(&ordinary.0), [""; 0], "{}", recipe.config().to_toml());
    assert_eq!(released.1, ordinary.1);
}

fn the_bits_are_the_ordinary_steps(on: Backend) {
    same_as_ordinary(on, &shipped("adam_fp16", "clip=false scaler.growth_interval=2 schedule.warmup=2 reset.every=2"));
    same_as_ordinary(
        on,
        &rule("lamb", "precision.dtype=bf16 precision.master=stochastic precision.state=int8 clip.rule=agc"),
    );
}

/// A tensor of zeros would make the total NaN if the factor were applied to each tensor's part.
#[test]
fn a_factor_leaves_a_total_as_in_the_ordinary_step() {
    let source = "optimizer o(lr = 1) {\n report size = norm(grad * (1 / step), all)\n param = param - grad\n}";
    for release in [false, true] {
        let recipe = Recipe::parse(&format!("step.release = {release}\noptimizer.source = '''{source}'''")).unwrap();
        let specs = ["a", "b"].map(|name| ParamSpec::new(name, &[2], DType::F32));
        let mut model = Backend::Cpu.model(&recipe, &specs);
        model.backward(&[&[0.0, 0.0], &[3.0, 4.0]]);
        assert_eq!(model.finish().reports["size"], f64::INFINITY, "{release}");
    }
}

#[test]
fn run_level_state_that_is_not_stored_has_not_diverged() {
    let source = "optimizer o(lr = 1) {\n state size per run\n size = rms(grad, all)\n param = param - grad\n}";
    let text = format!("step.release = true\noptimizer.rule = 'sgd'\n[[group]]\nmatch = 'b'\nsource = '''{source}'''");
    let mut model = Backend::Cpu.model(&Recipe::parse(&text).unwrap(), &vectors(&[2, 2]));
    // The mean over none of the second rule's tensors is NaN.
    model.backward(&[&[1.0], &[]]);
    assert_eq!(model.finish().diverged, None);
}

#[test]
fn every_rule_gives_the_ordinary_bits_or_is_refused() {
    let resets = [
        "",
        "reset.every=2",
        "step.clock=attempted reset={every=2,mode='magnitude',ratio=0.5}",
        "reset={every=3,mode='random',ratio=0.5}",
    ];
    let optimizers = library_names(Kind::Optimizer).into_iter().map(|name| (name, rule_for_any_shape(name, "")));
    let clips = library_names(Kind::Clip).into_iter().map(|name| (name, rule("adam", &format!("clip.rule={name}"))));
    let mut refusals = Vec::new();
    for (n, (name, recipe)) in optimizers.chain(clips).enumerate() {
        match recipe.with("step.release", true) {
            Ok(_) => (0..2).for_each(|k| same_as_ordinary(Backend::Cpu, &with(recipe.clone(), resets[(n + k) % 4]))),
            error => {
                refused(error, ErrorKind::Recipe, &["`step.release`", name, "add `step.offload`"]);
                refusals.push(name);
            }
        }
    }
    assert_eq!(refusals, ["prodigy", "global_norm", "zclip"]);
}

#[test]
fn refusals_come_from_what_a_rule_does() {
    let released = |body: &str| {
        Recipe::parse(&format!("step.release = true\noptimizer.source = '''optimizer mine(lr = 1) {{\n{body}\n}}'''"))
    };
    refused(
        released("param = param - grad / norm(grad, all)"),
        ErrorKind::Recipe,
        &["`mine` needs a reduction over `all`"],
    );
    let skips = Recipe::parse("optimizer.rule = 'sgd'\nclip.source = 'clip mine() { skip if norm(grad, all) > 9 }'");
    refused(skips.unwrap().with("step.release", true), ErrorKind::Recipe, &["`skip if`"]);

    // The last step's total is known in time.
    let late = "state last per run = 1\nparam = param - grad / last\nlast = norm(grad, all)\nreport seen = last";
    same_as_ordinary(Backend::Cpu, &with(released(late).unwrap(), "step.release=false"));
}

fn an_overflow_costs_only_its_tensor(on: Backend) {
    let recipe = shipped("adam_fp16", "clip=false scaler.growth_interval=2 schedule.warmup=2 reset.every=2");
    let specs = library_model(&recipe, 70);
    let [mut released, mut ordinary] =
        [with(recipe.clone(), "step.release=true"), recipe].map(|recipe| on.model(&recipe, &specs));
    for model in [&mut released, &mut ordinary] {
        model.train_random(1);
    }
    let scale = released.stats().scale;
    released.backward(&[&[8.0], &[4.0, NAN], &[2.0], &[INF], NONE]);
    let (stats, without) = (released.finish(), ordinary.step(&[&[8.0], NONE, &[2.0], NONE, NONE]));
    assert_eq!((stats.skipped, stats.offender.as_deref(), stats.scale), (true, Some("bias"), scale / 2.0));
    assert_eq!((stats.applied, stats.skipped_total, stats.step), (2, 1, without.step));
    released.learned().assert_same(&ordinary.learned());

    let before = released.learned();
    released.backward(&[&[INF], &[INF], &[NAN], &[INF], NONE]);
    assert_eq!(released.finish().applied, 2);
    released.learned().assert_same(&before);
}

#[test]
fn half_a_step_is_neither_saved_nor_stepped_twice() {
    let mut model = Backend::Cpu.model(&rule("adam", "optimizer.lr=0.1 step.release=true"), &vectors(&[2]));
    let start = model.checkpoint();
    model.backward(&[&[1.0]]);
    all_near(&model.weights(0), &[0.9]);
    assert_eq!(model.stats().step, 0);

    model.set_grads(&[&[1.0]]);
    refused(model.offer(0), ErrorKind::Usage, &["`a` has a second gradient", "use_reentrant=False"]);
    refused(model.optimizer().checkpoint(), ErrorKind::Usage, &["call step() first"]);
    refused(model.optimizer().restore(&start), ErrorKind::Usage, &["call step() first"]);
    refused(model.optimizer().reset_state(None), ErrorKind::Usage, &["call step() first"]);
    assert_eq!((model.step(&[NONE]).applied, model.count("a")), (1, 1));
    all_near(&model.weights(0), &[0.9]);
}
