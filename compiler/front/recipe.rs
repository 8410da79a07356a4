//! A checked recipe.

use std::fmt::Display;
use std::path::Path;

use super::config::Config;
use super::config::host::Host;
use super::config::origin::RecipeSource;
use super::config::rules::is_rule_file;
use super::rule::parse;
use super::text::encoding::read_text;
use super::text::span::{Span, suggest};
use super::text::{library, spelling};
use super::{bind, lower};
use crate::Result;
use crate::compiler::ir::{DType, Fusion};
use crate::error::bail;

/// An optimizer, a precision, a scaler, a clip policy, a schedule and resets, checked together.
///
/// ```
/// let recipe = recipe::Recipe::load("adam_fp16")?.with("optimizer.lr", 3e-4)?.with("schedule", false)?;
/// assert_eq!(recipe.dtype(), recipe::DType::F16);
/// # Ok::<(), recipe::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Recipe {
    config: Config,
}

impl Recipe {
    /// Loads a TOML file, or, if there is no such file, the library's recipe of that name.
    pub fn load(path_or_name: impl AsRef<Path>) -> Result<Self> {
        let path = path_or_name.as_ref();
        let shown = path.display().to_string();
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let library = library::recipes();
        let listed = library.iter().find(|file| file.name == spelling::word(&shown).trim_end_matches(".toml"));
        match (read_text(path), listed) {
            (Ok(text), _) if is_rule_file(path) && parse::rule(&Span::file(&shown, &text)).is_ok() => {
                let hint = format!("name it in a recipe, as `rule = {shown:?}`, or try it alone with `recipe check`");
                bail!(Recipe, "{shown} is a rule, not a recipe\n  help: {hint}")
            }
            (Ok(text), _) => Self::read(&name, &shown, &text, path.parent().unwrap_or(path), false),
            (Err(_), Some(file)) if !path.is_file() => {
                Self::read(file.name, &format!("{}.toml", file.name), file.text, Path::new(""), true)
            }
            (Err(cause), _) if cause.kind() == std::io::ErrorKind::NotFound => {
                let hint = suggest(&name, &library.iter().map(|file| file.name).collect::<Vec<_>>());
                bail!(Recipe, "there is no file or library recipe called `{shown}`\n  help: {hint}")
            }
            (Err(cause), _) => bail!(Recipe, "cannot read the recipe {shown}: {cause}"),
        }
    }

    /// Parses a recipe's text. Paths of rule files start from the working directory.
    pub fn parse(toml: &str) -> Result<Self> {
        Self::read("recipe", "recipe", toml, Path::new(""), false)
    }

    /// The plainest recipe that uses a rule file, with these changes.
    #[cfg(feature = "cli")]
    pub(crate) fn around_rule(path: &Path, changes: &[(String, String)]) -> Result<Self> {
        let shown = path.display().to_string();
        let text = match read_text(path) {
            Ok(text) => text,
            Err(cause) => bail!(Recipe, "cannot read the rule {shown}: {cause}"),
        };
        let rule = parse::rule(&Span::file(&shown, &text))?;
        let chosen = (format!("{}.rule", rule.kind), serde_json::json!(shown).to_string());
        Self::from_source(RecipeSource {
            name: rule.name.text().to_owned(),
            text: "[optimizer]\nrule = \"sgd\"".to_owned(),
            changes: [&[chosen], changes].concat(),
            files: [(shown.clone(), text)].into(),
            shown,
            ..RecipeSource::default()
        })
    }

    /// The recipe with one key set, as by `--set key=value`.
    ///
    /// The key is dotted: `scaler.cap`, `group.0.weight_decay`, or `clip` for a whole table. The value
    /// is read as TOML, and failing that as a string.
    pub fn with(&self, key: &str, value: impl Display) -> Result<Self> {
        self.with_all([(key, value.to_string().as_str())])
    }

    /// The file's stem, or the library's name for it.
    pub fn name(&self) -> &str {
        self.config.name()
    }

    /// `precision.dtype`: the type of the model that the recipe is meant for.
    pub fn dtype(&self) -> DType {
        self.config.precision.dtype
    }

    /// What is legal in it, but likely to harm training.
    pub fn warnings(&self) -> Vec<String> {
        self.config.warnings_for(&[(self.dtype(), self.dtype())])
    }

    /// Its resolved tables. They are no part of the interface.
    #[doc(hidden)]
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Sets several keys, and checks only the result.
    pub(crate) fn with_all<'a>(&self, changes: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        Self::checked(self.config.with_all(changes)?)
    }

    /// The recipe for a run of this length.
    pub(crate) fn for_steps(&self, steps: u64) -> Result<Self> {
        Self::checked(self.config.for_steps(steps)?)
    }

    /// The recipe inside a framework.
    pub(crate) fn hosted(&self, host: Host) -> Self {
        Self { config: self.config.hosted(host) }
    }

    fn read(name: &str, shown: &str, text: &str, folder: &Path, from_library: bool) -> Result<Self> {
        let [name, shown, text] = [name, shown, text].map(str::to_owned);
        Self::from_source(RecipeSource {
            name,
            shown,
            text,
            folder: folder.to_owned(),
            from_library,
            ..RecipeSource::default()
        })
    }

    pub(crate) fn from_source(source: RecipeSource) -> Result<Self> {
        Self::checked(Config::new(source)?)
    }

    /// Names and levels are checked by lowering, here for every kind of tensor that the recipe foresees.
    fn checked(config: Config) -> Result<Self> {
        lower::step(&config, &bind::foreseen(&config)?, Fusion::Fused)?;
        Ok(Self { config })
    }
}
