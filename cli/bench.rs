//! `recipe bench`

use std::fmt::Write;

use clap::ValueEnum;
use serde_json::json;

use super::{Common, DeviceChoice};
use crate::Result;
use crate::runtime::bench::{Workload, bench};
use crate::runtime::exec::Options;

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file, or a library name
    recipe: String,
    /// The model's shapes
    #[arg(long, default_value = "gpt2")]
    workload: Workload,
    /// Where to run
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// How often to time each contender
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

pub fn run(args: &Args, common: &Common) -> Result<()> {
    let (recipe, device) = (common.load(&args.recipe)?, args.device.open()?);
    let specs = args.workload.specs(recipe.dtype(), device.is_cuda());
    let rows = bench(&recipe, &specs, &device, Options::default(), args.rounds.into(), true)?;

    let workload = args.workload.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
    let (elements, tensors): (usize, _) = (specs.iter().map(|spec| spec.elements()).sum(), specs.len());
    let mut text = format!("{} on {workload}: {elements} elements in {tensors} tensors\n{device}\n", recipe.name());
    let _ = write!(text, "{:<8}{:>12}{:>12}{:>12}{:>10}", "", "median ms", "x fused", "bytes each", "GB/s");
    for row in &rows {
        let (ratio, each, rate) =
            (row.median_ms / rows[0].median_ms, row.bytes / elements as f64, row.bytes / row.median_ms / 1e6);
        let _ = write!(text, "\n{:<8}{:>12.3}{ratio:>12.2}{each:>12.1}{rate:>10.1}", row.name, row.median_ms);
    }
    let json = json!({
        "recipe": recipe.name(), "workload": workload, "device": device.to_string(),
        "elements": elements, "tensors": tensors, "rounds": args.rounds, "rows": rows,
    });
    common.report(&json, &text)
}
