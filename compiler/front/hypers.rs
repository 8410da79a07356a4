//! A rule together with the values of its hyperparameters.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::ast::{Expr, Hyper, Kind, Rule};
use super::document::{Entry, Table};
use super::encoding::read_text;
use super::expr::evaluate;
use super::source::Span;
use super::{library, parse, spelling};
use crate::Result;

/// Keys that belong to the recipe, which no hyperparameter may be called.
pub const RESERVED: [&str; 16] = [
    "rule",
    "source",
    "match",
    "max_ndim",
    "lr_scale",
    "state",
    "block",
    "frozen",
    "optimizer",
    "precision",
    "scaler",
    "clip",
    "schedule",
    "reset",
    "step",
    "group",
];

/// The hyperparameter that is the length of the run, if it has no other value.
pub const STEPS: &str = "steps";

/// Finds and parses rules, each once, so that a recipe does not change when its files do.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// Where relative paths start.
    pub folder: PathBuf,
    parsed: HashMap<String, (Arc<Rule>, Span)>,
}

impl Rules {
    /// The name and the whole text of each rule that has been asked for.
    pub fn texts(&self) -> impl Iterator<Item = (&str, &str)> {
        self.parsed.values().map(|(rule, text)| (rule.name.text(), text.text()))
    }

    /// The rule that a table chooses with `rule` or `source`.
    pub fn chosen(&mut self, table: &Table, kind: Kind) -> Result<Option<Arc<Rule>>> {
        let entry = match (table.get("rule"), table.get("source")) {
            (Some(_), Some(source)) => {
                return Err(source.span.error("both `rule` and `source` are given", "remove one of the two"));
            }
            (Some(entry), None) | (None, Some(entry)) => entry,
            (None, None) => return Ok(None),
        };
        let key = format!("{}={}", entry.key, entry.text()?);
        if !self.parsed.contains_key(&key) {
            let text = self.text(entry, kind)?;
            let rule = parse::rule(&text)?;
            check_header(&rule)?;
            self.parsed.insert(key.clone(), (Arc::new(rule), text));
        }
        let rule = &self.parsed[&key].0;
        if rule.kind != kind {
            let message = format!("`{}` is a rule for [{}], not for [{kind}]", rule.name.text(), rule.kind);
            return Err(entry.item.span.error(message, format!("the choices are {}", library_names(kind).join(", "))));
        }
        Ok(Some(rule.clone()))
    }

    fn text(&self, entry: &Entry, kind: Kind) -> Result<Span> {
        let (text, span) = (entry.text()?, &entry.item.span);
        if entry.key == "source" {
            Ok(span.content(text))
        } else if Path::new(text).extension().is_some_and(|extension| extension == "rule") {
            let path = self.folder.join(text);
            let hint = "a rule file is UTF-8 text, and its path starts from the recipe's folder";
            let text = read_text(&path)
                .map_err(|cause| span.error(format!("cannot read {}: {cause}", path.display()), hint))?;
            Ok(Span::file(&path.display().to_string(), &text))
        } else {
            let file = library::rules().into_iter().find(|file| file.name == spelling::word(text));
            let file = file.ok_or_else(|| span.unknown(&format!("{kind} rule"), text, &library_names(kind)))?;
            Ok(Span::file(&format!("{}.rule", file.name), file.text))
        }
    }
}

/// The names of the library's rules of one kind.
pub fn library_names(kind: Kind) -> Vec<&'static str> {
    let fits =
        |file: &library::File| parse::rule(&Span::file(file.name, file.text)).is_ok_and(|rule| rule.kind == kind);
    library::rules().into_iter().filter(fits).map(|file| file.name).collect()
}

fn check_header(rule: &Rule) -> Result<()> {
    for (position, Hyper { name, .. }) in rule.hypers.iter().enumerate() {
        let text = name.text();
        let is_alias = spelling::KEYS.iter().any(|alias| alias.0 == text);
        if text.contains(|c: char| c.is_ascii_uppercase()) {
            return Err(name.error(format!("`{text}` has a capital"), "a recipe's keys ignore case: use small letters"));
        }
        if RESERVED.contains(&text) || is_alias || text == rule.kind.result() || text == "grad" {
            return Err(name.error(format!("a hyperparameter cannot be called `{text}`"), "that name has another use"));
        }
        if rule.hyper(text) != Some(position) {
            return Err(name.error(format!("`{text}` is declared twice"), "remove one of the two"));
        }
    }
    if rule.kind == Kind::Optimizer && rule.hyper("lr").is_none() {
        return Err(rule
            .name
            .error("this optimizer has no `lr`", "schedules and `lr_scale` act on it: declare `lr = 1e-3`"));
    }
    for default in &rule.defaults {
        if rule.kind != Kind::Optimizer {
            return Err(default
                .key
                .error("only an optimizer has defaults by name", "other rules see every tensor alike"));
        }
        let known: Vec<&str> = rule.hypers.iter().map(|hyper| hyper.name.text()).chain(["block"]).collect();
        if !known.contains(&default.key.text()) {
            return Err(default.key.unknown("hyperparameter", default.key.text(), &known));
        }
    }
    Ok(())
}

/// What a recipe gives for hyperparameters, by name. A later one replaces an earlier one.
pub type Given = Vec<(String, Expr)>;

/// Reads the entries of a table other than `own`, each of which one of the rules must declare.
pub fn given(table: &Table, what: &str, own: &[&str], rules: &[&Arc<Rule>]) -> Result<Given> {
    let declared = rules.iter().flat_map(|rule| &rule.hypers).map(|hyper| hyper.name.text());
    table.allow(what, &declared.chain(own.iter().copied()).collect::<Vec<_>>())?;
    let entries = table.0.iter().filter(|entry| !own.contains(&entry.key.as_str()));
    entries.map(|entry| Ok((entry.key.clone(), entry.formula()?))).collect()
}

/// The value of one hyperparameter.
#[derive(Clone, Debug)]
pub enum Setting {
    /// A number.
    Value(f64),
    /// An expression of `step`, which becomes part of the program.
    Formula(Expr),
    /// The length of the run, which is not known yet.
    RunLength,
}

impl Setting {
    /// The number, or what stands in for it in the settings table.
    pub fn number(&self) -> f64 {
        if let Self::Value(value) = self { *value } else { 0.0 }
    }

    pub fn to_json(&self) -> Value {
        match self {
            Self::Value(value) if !value.is_finite() => json!(value.to_string()),
            Self::Value(value) if value.fract() == 0.0 && value.abs() < 1e15 => {
                json!(*value as i64)
            }
            Self::Value(value) => json!(value),
            Self::Formula(expr) => json!(expr.span.text()),
            Self::RunLength => Value::Null,
        }
    }
}

/// A rule, and a checked value for each of its hyperparameters.
#[derive(Clone, Debug)]
pub struct Bound {
    pub rule: Arc<Rule>,
    pub settings: Vec<Setting>,
    /// Each formula with the least and the largest value that it may take.
    pub limits: Vec<(Expr, [f64; 2])>,
}

impl Bound {
    /// Takes each hyperparameter from `given` or its default, and checks it against its range.
    pub fn new(rule: &Arc<Rule>, given: &[(String, Expr)], steps: Option<u64>) -> Result<Self> {
        let (mut settings, mut limits) = (Vec::new(), Vec::new());
        // A default or a range may use the numbers that are declared before it.
        let mut earlier: Vec<(&str, f64)> = Vec::new();
        let mut unknown: Vec<&str> = Vec::new();
        for hyper in &rule.hypers {
            let name = hyper.name.text();
            let user = given.iter().rfind(|(key, _)| key == name).map(|(_, expr)| expr);
            let waits = |expr: &Expr| unknown.iter().any(|name| expr.mentions(name));
            let (value, span) = match (user, &hyper.default) {
                (Some(expr), _) => (Some(evaluate(expr, &[("step", 0.0)])?), &expr.span),
                (None, Some(expr)) => (if waits(expr) { None } else { Some(evaluate(expr, &earlier)?) }, &expr.span),
                (None, None) if name == STEPS => (steps.map(|steps| steps as f64), &hyper.name),
                (None, None) => {
                    let message = format!("`{}` needs a value for `{name}`", rule.name.text());
                    return Err(hyper.name.error(message, format!("set `{name}` in [{}]", rule.kind)));
                }
            };
            let Some(value) = value else {
                unknown.push(name);
                settings.push(Setting::RunLength);
                continue;
            };
            if value.is_nan() {
                return Err(span.error(format!("`{name}` is not a number"), "NaN is never a valid setting"));
            }
            let mut valid = [f64::NEG_INFINITY, f64::INFINITY];
            if let Some(range) = hyper.range.as_ref().filter(|range| !range.ends.iter().any(waits)) {
                let (low, high) = (evaluate(&range.ends[0], &earlier)?, evaluate(&range.ends[1], &earlier)?);
                valid = [
                    if range.closed[0] { low } else { low.next_up() },
                    if range.closed[1] { high } else { high.next_down() },
                ];
                if !(valid[0]..=valid[1]).contains(&value) {
                    let hint = format!("`{}` takes it in {}", rule.name.text(), range.span.text());
                    return Err(span.error(format!("`{name}` cannot be {value}"), hint));
                }
            }
            earlier.push((name, value));
            settings.push(match user.filter(|expr| expr.mentions("step")) {
                Some(_) if hyper.is_const || rule.kind == Kind::Schedule => {
                    let hint = "only an optimizer's or a clip's hyperparameters can, unless they are `const`";
                    return Err(span.error(format!("`{name}` cannot depend on `step`"), hint));
                }
                Some(expr) => {
                    limits.push((expr.clone(), valid));
                    Setting::Formula(expr.clone())
                }
                None => Setting::Value(value),
            });
        }
        Ok(Self { rule: rule.clone(), settings, limits })
    }

    /// Whether the two lower to the same code, and so differ in run-time values at most.
    pub fn same_code(&self, other: &Self) -> bool {
        let same = |(hyper, pair): (&Hyper, (&Setting, &Setting))| match pair {
            (Setting::Formula(a), Setting::Formula(b)) => a.span.text() == b.span.text(),
            (Setting::Formula(_), _) | (_, Setting::Formula(_)) => false,
            (a, b) => !hyper.is_const || a.number() == b.number(),
        };
        Arc::ptr_eq(&self.rule, &other.rule)
            && self.rule.hypers.iter().zip(self.settings.iter().zip(&other.settings)).all(same)
    }

    /// Refuses a rule that still waits for the length of the run.
    pub fn require_complete(&self) -> Result<()> {
        let Some(position) = self.settings.iter().position(|setting| matches!(setting, Setting::RunLength)) else {
            return Ok(());
        };
        let message = format!("`{}` needs to know how long the run is", self.rule.name.text());
        let hint = format!("set `{STEPS}` in [{}], or pass `{STEPS}` when making the optimizer", self.rule.kind);
        Err(self.rule.hypers[position].name.error(message, hint))
    }

    pub fn to_json(&self) -> Value {
        let mut table = Map::from_iter([("rule".to_owned(), json!(self.rule.name.text()))]);
        table.extend(self.rule.hypers.iter().zip(&self.settings).map(|(h, s)| (h.name.text().to_owned(), s.to_json())));
        table.into()
    }
}
