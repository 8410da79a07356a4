//! `recipe check`

use std::path::Path;

use serde_json::json;

use super::Common;
use crate::compiler::front::is_rule_file;
use crate::{Recipe, Result};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file, a library name, or a .rule file
    recipe: String,
}

pub fn run(args: &Args, common: &Common) -> Result<()> {
    let recipe = match Path::new(&args.recipe) {
        path if is_rule_file(path) => Recipe::around_rule(path, &common.set)?,
        _ => common.load(&args.recipe)?,
    };
    recipe.warnings().iter().for_each(|warning| super::warn(warning));
    let plan = super::plan(&recipe)?;
    let json = json!({ "recipe": recipe.config().to_json(), "plan": plan.to_json(), "warnings": recipe.warnings() });
    // With the plan as a comment, all of the text is a recipe.
    common.report(&json, &format!("{}\n# {}", recipe.config().to_toml(), plan.to_string().replace('\n', "\n# ")))
}
