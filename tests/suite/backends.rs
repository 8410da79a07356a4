//! The back ends and the baselines against each other, on the whole library. Nothing here reads a file
//! of the checkout.

use recipe::internal::device::isa::Isa;
use recipe::internal::exec::{ExecutorKind, Options};
use recipe::internal::ir::Fusion;
use recipe::internal::verify::compare::Difference;
use recipe::internal::verify::{self, awkward_model, verify};
use recipe::{DType, Recipe};

use crate::harness::*;

fn proves(recipe: &Recipe, on: Backend, options: Options) {
    let difference = verify(recipe, &on.device(), options).unwrap();
    assert_eq!(difference.failure, None, "{}", recipe.name());
    assert!(difference.values > 1_000_000, "{}: {difference:?}", recipe.name());
}

#[test]
fn the_cpu_agrees_with_the_reference() {
    every_recipe().iter().for_each(|recipe| proves(recipe, Backend::Cpu, Options::default()));
}

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn the_fused_kernel_agrees_with_the_reference() {
    every_recipe().iter().for_each(|recipe| proves(recipe, Backend::CudaFused, Options::default()));
}

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn the_split_form_has_the_bits_of_the_fused_kernel() {
    let forms = [Backend::CudaFused, Backend::CudaSplit];
    for name in ["adam_fp16", "adam_mini_bf16", "lamb_fp16"] {
        let [fused, split] =
            forms.map(|on| trained(on, &shipped(name, "schedule.warmup=0"), on.options()).everything());
        split.assert_same(&fused);
    }
}

#[test]
fn every_instruction_set_gives_the_same_bits() {
    for recipe in every_recipe() {
        let run = |executor| trained(Backend::Cpu, &recipe, Options { executor, ..Options::default() }).everything();
        let portable = run(ExecutorKind::Cpu(Isa::PORTABLE));
        Isa::all().skip(1).for_each(|isa| run(ExecutorKind::Cpu(isa)).assert_same(&portable));
    }
}

#[test]
fn the_cpu_agrees_with_the_reference_in_f64() {
    let (recipe, mut difference) = (shipped("adam_fp32", "schedule.warmup=0"), Difference::default());
    let (specs, device) = (awkward_model(&recipe).unwrap(), Backend::Cpu.device());
    verify::run(&recipe, &specs, &device, Options::default(), ExecutorKind::Reference64, &mut difference).unwrap();
    assert_eq!(difference.failure, None);
    assert!(difference.identical < difference.values, "the judge computes in f32");
}

/// A model after three applied steps and a skipped one.
fn trained(on: Backend, recipe: &Recipe, options: Options) -> Model {
    let mut model = Model::new(on.builder(recipe), options, &library_model(recipe, 4099)).with_random_weights();
    for call in 0..4 {
        let stats = if call == 1 { model.step_all(INF) } else { model.step_random(call) };
        assert_eq!(stats.skipped, call == 1);
    }
    model
}

fn baselines_agree(on: Backend, recipes: &[(&str, &[&str])]) {
    for &(name, states) in recipes {
        let recipe = shipped(name, "schedule.warmup=0 optimizer.lr=0.1");
        let mut fused = trained(on, &recipe, on.options());
        for fusion in [Fusion::Staged, Fusion::PerOp] {
            let mut baseline = trained(on, &recipe, Options { fusion, split: true, ..on.options() });
            let (found, expected, what) = (baseline.stats(), fused.stats(), format!("{name} {fusion:?}"));
            assert_eq!((found.scale, found.step, &found.offender), (expected.scale, expected.step, &expected.offender));
            near(found.grad_norm, expected.grad_norm);
            for (n, tensor) in ["q_proj", "bias", "mlp", "lora_A"].into_iter().enumerate() {
                close(&what, &baseline.masters(n), &widened(&fused.masters(n)), 1e-5);
                close(&what, &baseline.weights(n), &widened(&fused.weights(n)), 1.0 / 128.0);
                for state in states {
                    close(&what, &baseline.state(tensor, state), &widened(&fused.state(tensor, state)), 1e-5);
                }
            }
        }
    }
}

const MOMENTS: &[&str] = &["exp_avg", "exp_avg_sq"];
const BASELINES: [(&str, &[&str]); 6] = [
    ("adam_fp16", MOMENTS),
    ("adam_mini_bf16", &["m", "vmean"]),
    ("lamb_fp16", MOMENTS),
    ("adam_bf16", MOMENTS),
    ("adam_fp32", MOMENTS),
    ("sgd_fp16", &["momentum_buffer"]),
];

#[test]
fn the_baselines_agree_with_the_fused_step_on_the_cpu() {
    baselines_agree(Backend::Cpu, &BASELINES);
}

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn the_baselines_agree_with_the_fused_step_on_cuda() {
    baselines_agree(Backend::CudaFused, &BASELINES[..1]);
}

/// Without a clip no reduction feeds the update, and without a schedule no cosine does.
#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn unclipped_adamw_has_the_same_bits_on_the_cpu_and_cuda() {
    for name in ["adam_fp16", "adam_fp32"] {
        let recipe = shipped(name, "clip=false schedule=false");
        let [cpu, cuda] = [Backend::Cpu, Backend::CudaFused].map(|on| trained(on, &recipe, on.options()).learned());
        cuda.assert_same(&cpu);
    }
}

#[test]
fn the_judge_notices_a_small_error_and_a_nan() {
    let judge = |settings: &str, spoil: f32| {
        let specs = tensors(DType::F32, &[&[100]]);
        let [mut found, mut expected] =
            [settings, ""].map(|settings| Backend::Cpu.model(&rule("adam", settings), &specs));
        found.step_random(1);
        expected.step_random(1);
        let mut weights = found.weights(0);
        weights[99] += spoil;
        found.set_weights(0, &weights);
        let mut difference = Difference::default();
        difference.add(&found.0, &expected.0, &[vec![1.0; 100]]).unwrap();
        difference.failure
    };
    assert_eq!(judge("", 0.0), None);
    assert!(judge("", 1e-5).unwrap().contains("`a`, entry 99"));
    assert!(judge("", NAN).unwrap().contains("`a`, entry 99"));
    assert!(judge("optimizer.beta2=0.9991", 0.0).unwrap().contains("exp_avg_sq"));
}
