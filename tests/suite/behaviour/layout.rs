//! Any tensor, cut among any number of workers.

use half::bf16;
use recipe::internal::device::isa::Isa;
use recipe::internal::exec::{ExecutorKind, Options};
use recipe::{DType, Device, ErrorKind, ParamSpec, RawParam, Recipe};

use crate::harness::*;

on_every_backend!(
    every_length_is_updated_once,
    empty_tensors_are_ordinary,
    a_view_leaves_its_neighbours_alone,
    alignment_changes_no_bit,
    a_tied_weight_is_listed_once,
    the_number_of_workers_changes_no_bit,
);

fn every_length_is_updated_once(on: Backend) {
    let lengths = [1, 2, 3, 4, 5, 31, 32, 33, 127, 129, 1023, 1025, 8191, 8192, 8196, 65_537];
    let mut model = on.model(&rule("adam", "optimizer.lr=0.1"), &vectors(&lengths));
    near(model.step_all(2.0).grad_norm, 2.0 * (lengths.iter().sum::<usize>() as f64).sqrt());
    for (n, name) in ('a'..).take(lengths.len()).enumerate() {
        all_near(&model.weights(n), &[0.9]);
        all_near(&model.state(&name.to_string(), "exp_avg"), &[0.2]);
        all_near(&model.state(&name.to_string(), "exp_avg_sq"), &[0.004]);
    }
}

fn empty_tensors_are_ordinary(on: Backend) {
    let recipe = rule("adam", "optimizer.lr=0.1");
    let mut model = on.model(&recipe, &tensors(DType::F32, &[&[0], &[], &[3, 0], &[0, 3]]));
    assert_eq!(model.step_all(2.0).grad_norm, 2.0);
    all_near(&model.weights(1), &[0.9]);
    assert_eq!(model.state("c", "exp_avg"), [0.0; 0]);

    let stats = on.model(&recipe, &vectors(&[0])).step_all(2.0);
    assert_eq!((stats.skipped, stats.grad_norm), (false, 0.0));
}

fn a_view_leaves_its_neighbours_alone(on: Backend) {
    let device = on.device();
    for (first, grad_first) in [(1, 0), (1, 1), (1, 3), (0, 0), (0, 2), (4, 4)] {
        let mut model = on.model(&rule("sgd", "optimizer.lr=0.5"), &tensors(DType::BF16, &[&[33]]));
        let around = |first: usize, inside: f32, outside: f32| -> Vec<bf16> {
            (0..40).map(|n| bf16::from_f32(if (first..first + 33).contains(&n) { inside } else { outside })).collect()
        };
        let weights = device.upload(&[bf16::ONE; 40]).unwrap();
        let grad = device.upload(&around(grad_first, 1.0, NAN)).unwrap();
        let view = RawParam::new(weights.address() + 2 * first as u64, Some(grad.address() + 2 * grad_first as u64));
        // SAFETY: both views lie within separate buffers, which outlive the wait for the statistics.
        unsafe { model.optimizer().step_raw(&[view], 0).unwrap() };
        near(model.stats().grad_norm, 33_f64.sqrt());
        assert_eq!(weights.read::<bf16>().unwrap(), around(first, 0.5, 1.0));
    }
}

fn trained(mut model: Model) -> Bits {
    (1..3).for_each(|seed| assert!(!model.step_random(seed).skipped));
    model.everything()
}

fn alignment_changes_no_bit(on: Backend) {
    let (recipe, specs) = (shipped("adam_fp16", "schedule.warmup=0"), tensors(DType::F16, &[&[9, 1024], &[37]]));
    let aligned = trained(on.model(&recipe, &specs).with_random_weights());
    for shifts in [[1, 0], [0, 3], [2, 2]] {
        let mut model = on.model(&recipe, &specs).with_random_weights();
        (0..2).for_each(|n| model.0.relocate(n, shifts).unwrap());
        trained(model).assert_same(&aligned);
    }
}

fn a_tied_weight_is_listed_once(on: Backend) {
    let recipe = Recipe::parse("optimizer.rule = \"sgd\"\ngroup = [{ match = \"head\", lr = 1 }]").unwrap();
    let embed = ParamSpec::new("embed", &[2], DType::F32);
    let mut model = on.model(&recipe, &[embed.clone().alias("head")]);
    assert_eq!(model.step(&[&[3.0, 4.0]]).grad_norm, 5.0);
    assert_eq!((model.weights(0), model.count("embed"), model.count("head")), (vec![-2.0, -3.0], 1, 1));

    refused(on.builder(&recipe).build(&[embed.clone(), embed.clone()]), ErrorKind::Parameter, &["`embed`", "alias"]);
    let twice = [embed.alias("head"), ParamSpec::new("head", &[2], DType::F32)];
    refused(on.builder(&recipe).build(&twice), ErrorKind::Parameter, &["`head`", "alias"]);
}

fn the_number_of_workers_changes_no_bit(on: Backend) {
    let long = if on.is_cuda() { 30_001 } else { 200_001 };
    let specs = tensors(DType::F16, &[&[long], &[70, 33], &[5]]);
    for name in ["adam_fp16", "lamb_fp16"] {
        let recipe = shipped(name, "schedule.warmup=0");
        let run = |device: &Device, options| {
            trained(Model::new(builder(&recipe, device), options, &specs).with_random_weights())
        };
        let usual = run(&on.device(), on.options());
        for workers in [1, 3] {
            let device = if on.is_cuda() { on.device() } else { Device::cpu_with_threads(workers) };
            run(&device, Options { max_blocks: Some(workers), ..on.options() }).assert_same(&usual);
        }
        if on == Backend::Cpu {
            for executor in Isa::all().map(ExecutorKind::Cpu) {
                run(&on.device(), Options { executor, ..on.options() }).assert_same(&usual);
            }
        }
    }
}
