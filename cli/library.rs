//! `recipe list` and `recipe show`

use std::fmt::Write;

use serde_json::{Map, Value, json};

use super::Common;
use crate::Result;
use crate::compiler::front::library;
use crate::compiler::front::{Kind, library_names, suggest};
use crate::error::bail;

#[derive(clap::Args)]
pub struct ShowArgs {
    /// A name from `recipe list`, or `functions` for those that every rule can call
    name: String,
}

pub fn list(common: &Common) -> Result<()> {
    let rules = |kind| {
        let names = library_names(kind);
        library::rules().into_iter().filter(|file| names.contains(&file.name)).collect()
    };
    let sections: [(&str, Vec<library::File>); 4] = [
        ("recipes", library::recipes()),
        ("optimizers", rules(Kind::Optimizer)),
        ("clips", rules(Kind::Clip)),
        ("schedules", rules(Kind::Schedule)),
    ];
    let (mut json, mut text) = (Map::new(), String::new());
    for (title, files) in sections {
        let _ = writeln!(text, "{title}:");
        files.iter().for_each(|file| _ = writeln!(text, "  {:<18} {}", file.name, file.summary()));
        json.insert(
            title.to_owned(),
            files.iter().map(|file| json!({ "name": file.name, "summary": file.summary() })).collect(),
        );
    }
    common.report(&Value::Object(json), text.trim_end())
}

pub fn show(args: &ShowArgs, common: &Common) -> Result<()> {
    let name = args.name.trim_end_matches(".toml").trim_end_matches(".rule");
    let files = [library::recipes(), library::rules(), vec![library::functions()]].concat();
    let Some(file) = files.iter().find(|file| file.name == name) else {
        let names: Vec<&str> = files.iter().map(|file| file.name).collect();
        bail!(Usage, "the library has nothing called `{name}`\n  help: {}", suggest(name, &names));
    };
    // Changes leave no place for the file's comments, so they are shown on the resolved recipe.
    let text = if common.set.is_empty() { file.text.to_owned() } else { common.load(name)?.config().to_toml() };
    common.report(&json!({ "name": name, "text": text }), text.trim_end())
}
