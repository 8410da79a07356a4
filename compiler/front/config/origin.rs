//! From a recipe's text and its changes to its resolved tables.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Config;
use super::document::{KeyValue, Table, Value};
use super::groups::{Base, Group, VIEW};
use super::host::Host;
use super::hypers::{self, Bound};
use super::rules::{RESERVED, Rules, library_names};
use super::tables::{Precision, Reset, Scaler, Step};
use crate::Result;
use crate::compiler::front::rule::ast::{Expr, Kind, Rule};
use crate::compiler::front::text::limits;
use crate::compiler::front::text::span::Span;
use crate::error::bail;

/// All that it takes to make a recipe again.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RecipeSource {
    pub name: String,
    /// What errors call the text.
    pub shown: String,
    pub text: String,
    pub folder: PathBuf,
    pub from_library: bool,
    pub changes: Vec<(String, String)>,
    pub steps: Option<u64>,
    /// The text of its rule files. Any that is not here is read from `folder`.
    #[serde(default)]
    pub files: BTreeMap<String, String>,
}

/// What a recipe is resolved from.
#[derive(Clone, Debug)]
pub struct Origin {
    pub source: RecipeSource,
    pub file: Span,
    pub document: Table,
    pub rules: Rules,
    pub host: Host,
}

impl Origin {
    pub fn new(source: RecipeSource) -> Result<Self> {
        if source.text.len() > limits::RECIPE_BYTES {
            bail!(Recipe, "{} is longer than 1 MiB, which is the limit", source.shown);
        }
        let file = Span::file(&source.shown, source.text.trim_start_matches('\u{feff}'));
        let (mut document, mut rules) = (Table::parse(&file)?, Rules::default());
        source.changes.iter().try_for_each(|(key, value)| document.set(key, value))?;
        (rules.folder, rules.files) = (source.folder.clone(), source.files.clone());
        Ok(Self { source, file, document, rules, host: Host::default() })
    }

    pub fn resolve(mut self) -> Result<Config> {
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
        let Some((optimizer, given)) = self.rule(Kind::Optimizer, None)? else {
            let hint = "the shortest recipe is `[optimizer]`, then `rule = \"adamw\"`";
            return Err(self.header("optimizer").error("this recipe has no optimizer", hint));
        };
        let clip = self.rule(Kind::Clip, None)?.map(|(bound, _)| bound);
        let rate = optimizer.rule.hyper("lr").map(|n| optimizer.settings[n].to_expr());
        let schedule = self.rule(Kind::Schedule, rate)?.map(|(bound, _)| bound);
        let base = Base { rule: optimizer.rule.clone(), given, storage: precision.state };
        let groups = self.groups(&base)?;
        Ok(Config { origin: self, base, optimizer, precision, scaler, clip, schedule, reset, step, groups })
    }

    /// Refuses a key that stands outside the table which takes it.
    fn refuse_misplaced(&mut self, KeyValue { key, span, item }: &KeyValue) -> Result<()> {
        let fixed =
            [("precision", Precision::KEYS), ("scaler", Scaler::KEYS), ("reset", Reset::KEYS), ("step", Step::KEYS)];
        let mut homes = Vec::new();
        for kind in [Kind::Optimizer, Kind::Clip, Kind::Schedule] {
            let table = self.table(&kind.to_string())?.unwrap_or_default();
            let declares = self.rules.chosen(&table, kind)?.is_some_and(|rule| rule.hyper(key).is_some());
            homes.extend((declares || (kind == Kind::Optimizer && span.text() == "rule")).then(|| kind.to_string()));
        }
        homes.extend(fixed.iter().filter(|table| table.1.contains(&key.as_str())).map(|table| table.0.to_owned()));
        if homes.is_empty() || matches!(item.value, Value::Table(_)) {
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
        let is_known =
            |key: &str| RESERVED.contains(&key) || key == VIEW || rules.iter().any(|rule| rule.hyper(key).is_some());
        table.0.retain(|entry| is_known(&entry.key_among(is_known)) || entry.span.within(&self.file).is_none());
    }

    pub fn table(&self, name: &str) -> Result<Option<Table>> {
        Ok(self.document.read(name, KeyValue::table)?.flatten())
    }

    pub fn header(&self, name: &str) -> Span {
        self.document.get(name).map_or(self.file.slice(0..0), |entry| entry.span.clone())
    }

    /// `rate` is for an `lr` that has neither a value nor a default.
    fn rule(&mut self, kind: Kind, rate: Option<Expr>) -> Result<Option<(Bound, hypers::Given)>> {
        let Some(mut table) = self.table(&kind.to_string())? else { return Ok(None) };
        let Some(rule) = self.rules.chosen(&table, kind)? else {
            let hint = format!("add `rule`, which may be {}", library_names(kind).join(", "));
            return Err(self.header(&kind.to_string()).error(format!("[{kind}] names no rule"), hint));
        };
        if self.has_new_rule(&table) {
            self.drop_stale(&mut table, &[&rule]);
        }
        let what = format!("hyperparameter of {}", rule.name.text());
        let mut given = hypers::given(&table, &what, &["rule", "source"], &[&rule])?;
        if let Some(rate) = rate.filter(|_| rule.hyper("lr").is_some_and(|n| rule.hypers[n].default.is_none())) {
            given.insert(0, ("lr".to_owned(), rate));
        }
        Ok(Some((Bound::new(&rule, &given, self.source.steps)?, given)))
    }

    fn groups(&mut self, base: &Base) -> Result<Vec<Group>> {
        let mut tables = Vec::new();
        for entry in self.document.get("group").map(KeyValue::each).unwrap_or_default() {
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
