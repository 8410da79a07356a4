//! A checked recipe.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::ast::{Kind, Rule};
use super::document::{Entry, Table};
use super::encoding::read_text;
use super::groups::{Base, Block, Group};
use super::host::Host;
use super::hypers::{self, Bound};
use super::rules::{RESERVED, Rules, is_rule_file, library_names};
use super::source::{Span, suggest};
use super::tables::{Master, Precision, Reset, Scaler, Step};
use super::{Fusion, bind, library, limits, lint, lower, parse, spelling};
use crate::Result;
use crate::compiler::ir::DType;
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
    origin: Origin,
    pub(crate) base: Base,
    pub(crate) optimizer: Bound,
    pub(crate) precision: Precision,
    pub(crate) scaler: Option<Scaler>,
    pub(crate) clip: Option<Bound>,
    pub(crate) schedule: Option<Bound>,
    pub(crate) reset: Option<Reset>,
    pub(crate) step: Step,
    pub(crate) groups: Vec<Group>,
}

/// All that it takes to make a recipe again.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Source {
    name: String,
    /// What errors call the text.
    shown: String,
    text: String,
    folder: PathBuf,
    from_library: bool,
    changes: Vec<(String, String)>,
    steps: Option<u64>,
    /// The text of its rule files. Any that is not here is read from `folder`.
    #[serde(default)]
    files: BTreeMap<String, String>,
}

/// What a recipe is resolved from.
#[derive(Clone, Debug)]
struct Origin {
    source: Source,
    file: Span,
    document: Table,
    rules: Rules,
    host: Host,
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
        let chosen = (format!("{}.rule", rule.kind), json!(shown).to_string());
        Self::from_source(Source {
            name: rule.name.text().to_owned(),
            text: "[optimizer]\nrule = \"sgd\"".to_owned(),
            changes: [&[chosen], changes].concat(),
            files: [(shown.clone(), text)].into(),
            shown,
            ..Source::default()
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
        &self.origin.source.name
    }

    /// `precision.dtype`: the type of the model that the recipe is meant for.
    pub fn dtype(&self) -> DType {
        self.precision.dtype
    }

    /// What is legal in it, but likely to harm training.
    pub fn warnings(&self) -> Vec<String> {
        self.warnings_for(&[(self.dtype(), self.dtype())])
    }

    /// The warnings for a model with these types of parameter and gradient.
    pub(crate) fn warnings_for(&self, dtypes: &[(DType, DType)]) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.scaler.is_none() && !self.host().scales && dtypes.iter().any(|&(_, grad)| grad == DType::F16) {
            warnings.push("fp16 without a scaler: gradients below 3e-8 become zero; add a [scaler] table".into());
        }
        if self.precision.master == Master::None && dtypes.iter().any(|&(param, _)| param != DType::F32) {
            let why = "updates below half of a weight's last place are lost; use \"fp32\", \"24bit\" or \"stochastic\"";
            warnings.push(format!("16-bit parameters with master = \"none\": {why}"));
        }
        warnings.extend(self.rules().into_iter().flat_map(|rule| lint::warnings(rule)));
        let bounds = [&self.optimizer].into_iter().chain(&self.clip).chain(&self.schedule);
        warnings.extend(bounds.flat_map(|bound| bound.warnings.clone()));
        warnings
    }

    /// Sets several keys, and checks only the result.
    pub(crate) fn with_all<'a>(&self, changes: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let mut origin = self.origin.clone();
        for (key, value) in changes {
            origin.document.set(key, value)?;
            origin.source.changes.retain(|change| change.0 != key);
            origin.source.changes.push((key.to_owned(), value.to_owned()));
        }
        origin.resolve()
    }

    /// The recipe for a run of this length.
    pub(crate) fn for_steps(&self, steps: u64) -> Result<Self> {
        let mut origin = self.origin.clone();
        origin.source.steps = Some(steps);
        origin.resolve()
    }

    /// The recipe inside a framework.
    pub(crate) fn hosted(&self, host: Host) -> Self {
        let mut recipe = self.clone();
        recipe.origin.host = host;
        recipe
    }

    pub(crate) fn host(&self) -> &Host {
        &self.origin.host
    }

    /// Each of its rules, once.
    pub(crate) fn rules(&self) -> Vec<&Arc<Rule>> {
        let of_tables = [&self.optimizer].into_iter().chain(&self.clip).chain(&self.schedule).map(|bound| &bound.rule);
        let mut rules: Vec<_> = of_tables.chain(self.groups.iter().map(|group| self.base.rule(&[group]))).collect();
        let mut seen = BTreeSet::new();
        rules.retain(|rule| seen.insert(Arc::as_ptr(rule)));
        rules
    }

    /// The text of each of its rules, by name. Those of one name follow one another.
    pub(crate) fn rule_texts(&self) -> BTreeMap<String, String> {
        let mut texts = BTreeMap::<String, String>::new();
        for rule in self.rules() {
            let text = texts.entry(rule.name.text().to_owned()).or_default();
            text.extend([if text.is_empty() { "" } else { "\n" }, rule.text.text()]);
        }
        texts
    }

    /// Whether a table of its text, or a change, has this key.
    #[cfg(feature = "cli")]
    pub(super) fn is_given(&self, table: Kind, key: &str) -> bool {
        self.origin.table(&table.to_string()).is_ok_and(|table| table.is_some_and(|table| table.get(key).is_some()))
    }

    pub(crate) fn steps(&self) -> Option<u64> {
        self.origin.source.steps
    }

    /// For a model that is made up to try the recipe: names that meet each of its globs, and a number
    /// of rows that each of its blocks divides.
    pub(crate) fn examples(&self) -> (Vec<String>, usize) {
        let defaults = self.groups.iter().map(|group| self.base.rule(&[group]).clone()).chain([self.base.rule.clone()]);
        let mut names = std::collections::BTreeSet::new();
        defaults.for_each(|rule| names.extend(rule.defaults.iter().map(|default| default.globs.example())));
        let globs = self.groups.iter().map(|group| &group.globs).chain(self.reset.iter().map(|reset| &reset.globs));
        names.extend(globs.flatten().map(|globs| globs.example()));
        let blocks = self.groups.iter().filter_map(|group| {
            if let Some((Block::Rows(rows), _)) = group.block { Some(rows as usize) } else { None }
        });
        (
            names.into_iter().collect(),
            blocks.fold(2, |rows, block| if rows.is_multiple_of(block) { rows } else { rows.saturating_mul(block) }),
        )
    }

    pub(crate) fn is_from_library(&self) -> bool {
        self.origin.source.from_library
    }

    /// Every table with its defaults filled in.
    pub(crate) fn to_json(&self) -> Value {
        let tables = [
            ("optimizer", self.optimizer.to_json()),
            ("precision", self.precision.to_json()),
            ("scaler", self.scaler.as_ref().map_or(json!(false), |scaler| json!(scaler))),
            ("clip", self.clip.as_ref().map_or(json!(false), Bound::to_json)),
            ("schedule", self.schedule.as_ref().map_or(json!(false), Bound::to_json)),
            ("reset", self.reset.as_ref().map_or(json!(false), Reset::to_json)),
            ("step", json!(self.step)),
            ("group", self.groups.iter().map(Group::to_json).collect()),
        ];
        let without_nulls = |(key, mut table): (&str, Value)| {
            table.as_object_mut().into_iter().for_each(|table| table.retain(|_, value| !value.is_null()));
            (key.to_owned(), table)
        };
        tables.into_iter().map(without_nulls).collect::<Map<_, _>>().into()
    }

    fn read(name: &str, shown: &str, text: &str, folder: &Path, from_library: bool) -> Result<Self> {
        let [name, shown, text] = [name, shown, text].map(str::to_owned);
        Self::from_source(Source { name, shown, text, folder: folder.to_owned(), from_library, ..Source::default() })
    }

    pub(crate) fn from_source(source: Source) -> Result<Self> {
        if source.text.len() > limits::RECIPE_BYTES {
            bail!(Recipe, "{} is longer than 1 MiB, which is the limit", source.shown);
        }
        let file = Span::file(&source.shown, source.text.trim_start_matches('\u{feff}'));
        let (mut document, mut rules) = (Table::parse(&file)?, Rules::default());
        source.changes.iter().try_for_each(|(key, value)| document.set(key, value))?;
        (rules.folder, rules.files) = (source.folder.clone(), source.files.clone());
        Origin { source, file, document, rules, host: Host::default() }.resolve()
    }

    /// Its source, which holds from any working directory.
    pub(crate) fn source(&self) -> Source {
        let folder = std::env::current_dir().unwrap_or_default().join(&self.origin.source.folder);
        let (folder, files) = (folder.to_string_lossy().into_owned().into(), self.origin.rules.files.clone());
        Source { folder, files, ..self.origin.source.clone() }
    }
}

impl Origin {
    fn resolve(mut self) -> Result<Recipe> {
        let tables = ["optimizer", "precision", "scaler", "clip", "schedule", "reset", "step", "group"];
        if let Some(stray) = self.document.0.iter().find(|entry| !tables.contains(&entry.key.as_str())).cloned() {
            self.refuse_misplaced(&stray)?;
        }
        self.document.allow("table", &tables)?;
        let precision = Precision::read(&self.table("precision")?.unwrap_or_default())?;
        let step = Step::read(&self.table("step")?.unwrap_or_default())?;
        let scaler = self.table("scaler")?.map(|table| Scaler::read(&table)).transpose()?;
        let reset =
            self.table("reset")?.map(|table| Reset::read(&table, &self.header("reset"), step.clock)).transpose()?;
        let Some((optimizer, given)) = self.rule(Kind::Optimizer)? else {
            let hint = "the shortest recipe is `[optimizer]`, then `rule = \"adamw\"`";
            return Err(self.header("optimizer").error("this recipe has no optimizer", hint));
        };
        let clip = self.rule(Kind::Clip)?.map(|(bound, _)| bound);
        let schedule = self.rule(Kind::Schedule)?.map(|(bound, _)| bound);
        let base = Base { rule: optimizer.rule.clone(), given, storage: precision.state };
        let groups = self.groups(&base)?;
        let recipe = Recipe { origin: self, base, optimizer, precision, scaler, clip, schedule, reset, step, groups };
        // Names and levels are checked by lowering, here for every kind of tensor the recipe foresees.
        lower::step(&recipe, &bind::foreseen(&recipe)?, Fusion::Fused)?;
        Ok(recipe)
    }

    /// Refuses a key that stands outside the table which takes it.
    fn refuse_misplaced(&mut self, Entry { key, span, item }: &Entry) -> Result<()> {
        let fixed =
            [("precision", Precision::KEYS), ("scaler", Scaler::KEYS), ("reset", Reset::KEYS), ("step", Step::KEYS)];
        let mut homes = Vec::new();
        for kind in [Kind::Optimizer, Kind::Clip, Kind::Schedule] {
            let table = self.table(&kind.to_string())?.unwrap_or_default();
            let declares = self.rules.chosen(&table, kind)?.is_some_and(|rule| rule.hyper(key).is_some());
            homes.extend((declares || (kind == Kind::Optimizer && span.text() == "rule")).then(|| kind.to_string()));
        }
        homes.extend(fixed.iter().filter(|table| table.1.contains(&key.as_str())).map(|table| table.0.to_owned()));
        if homes.is_empty() || matches!(item.value, super::document::Value::Table(_)) {
            return Ok(());
        }
        let written = span.text();
        let spellings: Vec<String> = homes.iter().map(|table| format!("`{table}.{written}`")).collect();
        Err(span.error(format!("`{written}` is a key of a table"), format!("write {}", spellings.join(" or "))))
    }

    /// Whether a change has replaced the rule that the text chose in this table.
    fn has_new_rule(&self, table: &Table) -> bool {
        table.get("rule").or(table.get("source")).is_some_and(|entry| entry.span.within(&self.file).is_none())
    }

    /// Leaves out the text's hyperparameters that none of these rules has. They were for a rule that has been replaced.
    fn drop_stale(&self, table: &mut Table, rules: &[&Arc<Rule>]) {
        let is_known = |key: &str| RESERVED.contains(&key) || rules.iter().any(|rule| rule.hyper(key).is_some());
        table.0.retain(|entry| is_known(&entry.key) || entry.span.within(&self.file).is_none());
    }

    fn table(&self, name: &str) -> Result<Option<Table>> {
        Ok(self.document.read(name, Entry::table)?.flatten())
    }

    fn header(&self, name: &str) -> Span {
        self.document.get(name).map_or(self.file.slice(0..0), |entry| entry.span.clone())
    }

    fn rule(&mut self, kind: Kind) -> Result<Option<(Bound, hypers::Given)>> {
        let Some(mut table) = self.table(&kind.to_string())? else { return Ok(None) };
        let Some(rule) = self.rules.chosen(&table, kind)? else {
            let hint = format!("add `rule`, which may be {}", library_names(kind).join(", "));
            return Err(self.header(&kind.to_string()).error(format!("[{kind}] names no rule"), hint));
        };
        if self.has_new_rule(&table) {
            self.drop_stale(&mut table, &[&rule]);
        }
        let what = format!("hyperparameter of {}", rule.name.text());
        let given = hypers::given(&table, &what, &["rule", "source"], &[&rule])?;
        Ok(Some((Bound::new(&rule, &given, self.source.steps)?, given)))
    }

    fn groups(&mut self, base: &Base) -> Result<Vec<Group>> {
        let mut tables = Vec::new();
        for entry in self.document.get("group").map(Entry::each).unwrap_or_default() {
            if let Some(table) = entry.table()? {
                limits::GROUPS.check(tables.len() + 1, &entry.item.span)?;
                tables.push((self.rules.chosen(&table, Kind::Optimizer)?, table, entry.item.span));
            }
        }
        let rules: Vec<_> = tables.iter().filter_map(|table| table.0.as_ref()).chain([&base.rule]).collect();
        let any_new =
            tables.iter().map(|table| &table.1).chain(&self.table("optimizer")?).any(|t| self.has_new_rule(t));
        let read = |(rule, table, header): &(Option<Arc<Rule>>, Table, Span)| {
            let mut table = table.clone();
            if any_new {
                self.drop_stale(&mut table, &rule.as_ref().map_or(rules.clone(), |rule| vec![rule]));
            }
            Group::read(&table, header, rule.clone(), &rules)
        };
        tables.iter().map(read).collect()
    }
}
