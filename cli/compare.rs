//! `recipe compare`: puts runs side by side.

use std::path::PathBuf;

use serde_json::json;

use super::{Common, warn};
use crate::Result;
use crate::runtime::files::write_atomic;
use crate::trainer::Comparison;

#[derive(clap::Args)]
pub struct Args {
    /// The folders of runs. The first one's final validation loss is the target
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// The page to write
    #[arg(long, value_name = "FILE", default_value = "compare.html")]
    out: PathBuf,
}

pub fn run(args: &Args, common: &Common) -> Result<()> {
    let comparison = Comparison::read(&args.runs)?;
    comparison.warnings.iter().for_each(|warning| warn(warning));
    write_atomic(&args.out, comparison.page()?.as_bytes())?;
    let mut object = json!(comparison);
    object["page"] = json!(args.out.display().to_string());
    common.report(&object, &format!("{}\nThe plots are in {}.", comparison.text(), args.out.display()))
}
