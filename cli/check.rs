//! `recipe check`

use std::path::Path;

use serde_json::{Value, json};

use super::{Common, Process};
use crate::compiler::front::is_rule_file;
use crate::runtime::layout::footprint::{Footprint, per_parameter};
use crate::{Recipe, Result};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file, a library name, or a .rule file
    recipe: String,
    /// Say how much memory a model of this size needs, such as 7e9 or 7B
    #[arg(long, value_name = "COUNT", value_parser = count)]
    parameters: Option<usize>,
    /// Say the same for this Hugging Face model, from its config alone
    #[cfg(feature = "trainer")]
    #[arg(long, value_name = "NAME_OR_DIR", conflicts_with = "parameters")]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    model: Option<String>,
    /// With --model, train adapters of this rank, as `recipe run` does
    #[cfg(feature = "trainer")]
    #[arg(long, value_name = "RANK", requires = "model", conflicts_with = "parameters")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    lora: Option<u32>,
}

fn count(text: &str) -> Result<usize, &'static str> {
    let text = text.trim().replace('_', "").to_uppercase();
    let units = [("K", 1e3), ("M", 1e6), ("B", 1e9), ("T", 1e12), ("", 1.0)];
    let count =
        units.iter().find_map(|(suffix, unit)| Some(text.strip_suffix(suffix)?.trim().parse::<f64>().ok()? * unit));
    let is_count = |count: &f64| (1.0..=1e15).contains(count) && (count - count.round()).abs() <= 1e-12 * count;
    count
        .filter(is_count)
        .map(|count| count.round() as usize)
        .ok_or("write a whole number from 1 to 1e15, such as 7e9 or 7B")
}

pub fn run(args: &Args, common: &Common, process: Process<'_>) -> Result<()> {
    let recipe = match Path::new(&args.recipe) {
        path if is_rule_file(path) => Recipe::around_rule(path, &common.set)?,
        _ => common.read(&args.recipe)?,
    };
    let (plan, mode) = (super::plan(&recipe)?, recipe.config().step.mode);
    let [device, host] = per_parameter(mode, &plan, recipe.dtype());
    let mut json =
        json!({ "recipe": recipe.config().to_json(), "plan": plan.to_json(), "warnings": recipe.warnings() });
    json["plan"]["device_bytes"] = json!(device);
    json["plan"]["host_bytes"] = json!(host);
    let text = if let Some(text) = for_model(args, &recipe, process, &mut json)? {
        text
    } else if let Some(parameters) = args.parameters {
        let footprint = Footprint::of_size(mode, &plan, recipe.dtype(), parameters);
        json["memory"] = footprint.to_json();
        let in_flight = if mode.release { "\n  The gradients in flight come on top; --model counts them." } else { "" };
        format!("{plan}\n{footprint}{in_flight}")
    } else {
        format!("{plan}\nmemory: {device} bytes for each parameter on the device, and {host} on the host")
    };
    json["warnings"].as_array().into_iter().flatten().filter_map(Value::as_str).for_each(super::warn);
    // With the plan as a comment, all of the text is a recipe.
    common.report(&json, &format!("{}\n# {}", recipe.config().to_toml(), text.replace('\n', "\n# ")))
}

/// The text for a `--model`, whose memory and warnings it also puts in the JSON.
#[cfg(feature = "trainer")]
fn for_model(args: &Args, recipe: &Recipe, process: Process<'_>, json: &mut Value) -> Result<Option<String>> {
    use crate::trainer::{self, Outline, Runner};

    let Some(name) = &args.model else { return Ok(None) };
    let outline = match process {
        Process::Own(arguments) => return trainer::hand_over(arguments).map(|()| None),
        Process::Python(host) => Outline::new(&mut Runner::new(host), recipe, name, args.lora)?,
    };
    json["memory"] = outline.footprint.to_json();
    json["warnings"] = json!(outline.warnings);
    Ok(Some(outline.explanation))
}

#[cfg(not(feature = "trainer"))]
fn for_model(_: &Args, _: &Recipe, _: Process<'_>, _: &mut Value) -> Result<Option<String>> {
    Ok(None)
}
