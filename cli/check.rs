//! `recipe check`

use serde_json::json;

use super::Common;
use crate::Result;

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file, or a library name
    recipe: String,
}

pub fn run(args: &Args, common: &Common) -> Result<()> {
    let recipe = common.load(&args.recipe)?;
    let plan = super::plan(&recipe)?;
    let json = json!({ "recipe": recipe.to_json(), "plan": plan.to_json(), "warnings": recipe.warnings() });
    common.report(&json, &format!("{}\n{plan}", recipe.to_toml()))
}
