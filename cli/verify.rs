//! `recipe verify`

use serde_json::json;

use super::{Common, DeviceChoice};
use crate::Result;
use crate::compiler::front::library;
use crate::error::bail;
use crate::runtime::exec::Options;
use crate::runtime::verify::verify;

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file, or a library name [default: every recipe of the library]
    recipe: Option<String>,
    /// Where to run
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// On CUDA, run the split form instead of the fused kernel
    #[arg(long)]
    split: bool,
}

pub fn run(args: &Args, common: &Common) -> Result<()> {
    let names = args
        .recipe
        .as_deref()
        .map_or_else(|| library::recipes().iter().map(|file| file.name).collect(), |name| vec![name]);
    let recipes = names.into_iter().map(|name| common.load(name)).collect::<Result<Vec<_>>>()?;
    let device = args.device.open()?;
    let progress = |line: String| if common.json { Ok(()) } else { super::print(&line) };
    progress(format!("device: {device}"))?;
    let (mut results, mut failed) = (Vec::new(), 0);
    for recipe in &recipes {
        let found = verify(recipe, &device, Options { split: args.split, ..Options::default() })?;
        let share = 100.0 * found.identical as f64 / found.values as f64;
        progress(match &found.failure {
            None => format!(
                "ok      {:<17}{} values, {:.2}% of them to the bit",
                recipe.name(),
                found.values,
                (share * 100.0).floor() / 100.0
            ),
            Some(failure) => format!("FAILED  {:<17}{failure}", recipe.name()),
        })?;
        failed += usize::from(found.failure.is_some());
        results.push(json!({
            "recipe": recipe.name(), "passed": found.failure.is_none(), "failure": found.failure,
            "values": found.values, "identical": found.identical,
        }));
    }
    if common.json {
        super::print(&format!("{:#}", json!({ "device": device.to_string(), "results": results })))?;
    }
    if failed > 0 {
        bail!(Device, "{failed} of {} recipes disagree with the reference evaluator", recipes.len());
    }
    Ok(())
}
