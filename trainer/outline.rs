//! What a recipe would make of a Hugging Face model, worked out from the model's config alone.

use serde::Deserialize;
use serde_json::json;

use super::python::Runner;
use crate::compiler::front::{Binding, lower};
use crate::compiler::ir::Fusion;
use crate::compiler::plan::Plan;
use crate::runtime::embed::{self, HostParam};
use crate::runtime::layout::footprint::{Footprint, explain};
use crate::{Recipe, Result};

/// A schedule needs the length of the run, which changes no byte.
const ANY_STEPS: u64 = 1_000_000;

#[derive(Deserialize)]
struct Parameters {
    trained: Vec<HostParam>,
    frozen: Vec<HostParam>,
    head_dim: Option<usize>,
}

/// For `recipe check --model`.
pub struct Outline {
    pub explanation: String,
    pub footprint: Footprint,
    pub warnings: Vec<String>,
}

impl Outline {
    pub fn new(runner: &mut Runner<'_>, recipe: &Recipe, name: &str, lora: Option<u32>) -> Result<Self> {
        let request = json!({ "name": name, "dtype": recipe.dtype().to_string(), "lora": lora });
        let Parameters { trained, frozen, head_dim } = runner.call("outline", request, &[])?;
        let (recipe, mut specs) = (recipe.for_steps(ANY_STEPS)?, embed::specs(trained)?);
        let (config, mode) = (recipe.config(), recipe.config().step.mode);
        let binding = Binding::new(config, &specs, head_dim)?;
        let plan = Plan::new(&lower::step(config, &binding.classes, Fusion::Fused)?, Fusion::Fused);
        specs.extend(embed::specs(frozen)?);
        Ok(Self {
            explanation: explain(mode, &binding, &specs, &plan),
            footprint: Footprint::new(mode, &binding, &specs, &plan),
            warnings: binding.warnings,
        })
    }
}
