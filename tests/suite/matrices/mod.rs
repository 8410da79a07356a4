//! Columns and matrix products.

mod faults;
mod kernels;
mod language;
mod shards;

use recipe::Recipe;

use crate::harness::*;

/// A recipe with an optimizer of this body, and dotted settings.
fn written(body: &str, settings: &str) -> Recipe {
    with(Recipe::parse(&source(body)).unwrap(), settings)
}

fn source(body: &str) -> String {
    format!("[optimizer]\nsource = \"\"\"\noptimizer own(lr = 1) {{\n{body}\n}}\"\"\"\n")
}

/// Declares each test for the reference evaluator, the CPU, cuBLAS and the tile kernel.
macro_rules! everywhere {
    ($($name:ident)+) => {
        everywhere!(@ reference, Reference, "auto", $($name)+);
        everywhere!(@ cpu, Cpu, "auto", $($name)+);
        everywhere!(@ #[ignore = "needs CUDA: run scripts/test"] cuda_cublas, CudaFused, "cublas", $($name)+);
        everywhere!(@ #[ignore = "needs CUDA: run scripts/test"] cuda_tiles, CudaFused, "tiles", $($name)+);
    };
    (@ #[$mark:meta] $module:ident, $on:ident, $products:literal, $($name:ident)+) => {
        mod $module {$(
            #[test]
            #[$mark]
            fn $name() {
                super::$name(super::On($crate::harness::Backend::$on, $products));
            }
        )+}
    };
    (@ $module:ident, $($rest:tt)+) => { everywhere!(@ #[allow(unused)] $module, $($rest)+); };
}
use everywhere;

/// A back end, and its `step.products`.
#[derive(Clone, Copy, Debug)]
struct On(Backend, &'static str);

impl On {
    /// A model whose weights are 0.
    fn model(self, recipe: &Recipe, specs: &[recipe::ParamSpec]) -> Model {
        let mut model = self.0.model(&recipe.with("step.products", self.1).unwrap(), specs);
        (0..specs.len()).for_each(|n| model.set_weights(n, &[0.0]));
        model
    }
}
