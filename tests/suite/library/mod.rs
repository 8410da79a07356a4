//! The library of rules and recipes, the resets and storage formats that apply to any rule, and the
//! pages that teach the language. `tests/python` compares rules with their outside references.

/// Makes two tests of each function of a device: one for the CPU, and one for CUDA.
macro_rules! on_each_device {
    ($($name:ident),+ $(,)?) => {
        mod cpu {
            $(#[test]
            fn $name() {
                super::$name(&recipe::Device::cpu());
            })+
        }

        mod cuda {
            $(#[test]
            #[ignore = "needs CUDA: run scripts/test"]
            fn $name() {
                super::$name(&recipe::Device::cuda(0).unwrap());
            })+
        }
    };
}

pub mod docs;
mod errors;
mod formulas;
mod plans;
mod reference;
mod resets;
mod storage;

use recipe::internal::exec::{ExecutorKind, Options};
use recipe::internal::front::{Binding, lower};
use recipe::internal::ir::Fusion;
use recipe::internal::plan::Plan;
use recipe::internal::verify;
use recipe::internal::verify::compare::Difference;
use recipe::internal::verify::synthetic::SyntheticModel;
use recipe::{DType, Device, Optimizer, ParamSpec, Recipe, Stats};

fn parse(toml: &str) -> Recipe {
    Recipe::parse(toml).unwrap_or_else(|error| panic!("{error}\nin\n{toml}"))
}

fn specs(shapes: &[(&str, &[usize])], dtype: DType) -> Vec<ParamSpec> {
    shapes.iter().map(|&(name, shape)| ParamSpec::new(name, shape, dtype)).collect()
}

/// An optimizer for parameters of the recipe's own type, which start as zeros.
fn model(toml: &str, device: &Device, shapes: &[(&str, &[usize])]) -> SyntheticModel {
    let recipe = parse(toml);
    SyntheticModel::new(Optimizer::builder(&recipe).device(device), Options::default(), &specs(shapes, recipe.dtype()))
        .unwrap()
}

/// Takes a step. A short gradient is repeated, and an empty one is missing.
fn step(model: &mut SyntheticModel, grads: &[impl AsRef<[f32]>]) -> Stats {
    for (n, grad) in grads.iter().enumerate() {
        model.set_grad(n, Some(grad.as_ref()).filter(|grad| !grad.is_empty())).unwrap();
    }
    model.step().unwrap();
    model.optimizer.stats().unwrap()
}

fn state(model: &SyntheticModel, param: &str, name: &str) -> Vec<f32> {
    model.optimizer.state(param, name).unwrap()
}

fn plan(recipe: &Recipe, specs: &[ParamSpec]) -> (Binding, Plan) {
    let binding = Binding::new(recipe.config(), specs, Some(2)).unwrap();
    let plan = Plan::new(&lower::step(recipe.config(), &binding.classes, Fusion::Fused).unwrap(), Fusion::Fused);
    (binding, plan)
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

fn mean(values: &[f32]) -> f64 {
    widen(values).iter().sum::<f64>() / values.len() as f64
}

#[track_caller]
fn assert_near(what: &str, found: f64, expected: f64, error: f64) {
    assert!((found - expected).abs() <= error, "{what}: {found:e} where {expected:e} is right");
}

/// Every value must be within 1e-5 of the largest expected one.
#[track_caller]
fn assert_close(what: &str, found: &[f32], expected: &[f64]) {
    assert_eq!(found.len(), expected.len(), "{what}");
    let peak = expected.iter().fold(0.0, |peak, value| value.abs().max(peak));
    for (&found, &expected) in found.iter().zip(expected) {
        assert_near(what, found.into(), expected, 1e-5 * peak);
    }
}

/// Takes the steps of `recipe verify` on a model that is small enough for the stand-in driver.
#[track_caller]
fn assert_agrees(what: &str, recipe: &Recipe, specs: &[ParamSpec], device: &Device) {
    let mut difference = Difference::default();
    verify::run(recipe, specs, device, Options::default(), ExecutorKind::Reference32, &mut difference).unwrap();
    assert!(difference.values > 0);
    assert_eq!(difference.failure, None, "{what}");
}
