//! Finds the rule that a table names, in the library, a file or the recipe itself, and checks its header.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::document::{KeyValue, Table};
use super::groups::VIEW;
use crate::Result;
use crate::compiler::front::rule::ast::{Expr, Form, Hyper, Kind, Rule};
use crate::compiler::front::rule::{inline, parse};
use crate::compiler::front::text::encoding::read_text;
use crate::compiler::front::text::span::{Span, suggest};
use crate::compiler::front::text::{habits, library, spelling};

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

/// Finds and parses rules, each once, so that a recipe does not change when its files do.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// Where relative paths start.
    pub folder: PathBuf,
    /// The text of each file that has been read, by its path as the recipe has it.
    pub files: BTreeMap<String, String>,
    parsed: HashMap<String, Arc<Rule>>,
}

impl Rules {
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
            let rule = parse::rule(&self.text(entry, kind)?)?;
            check_header(&rule)?;
            self.parsed.insert(key.clone(), Arc::new(rule));
        }
        let rule = &self.parsed[&key];
        if rule.kind != kind {
            let message = format!("`{}` is a rule for [{}], not for [{kind}]", rule.name.text(), rule.kind);
            return Err(entry.item.span.error(message, format!("the choices are {}", library_names(kind).join(", "))));
        }
        Ok(Some(rule.clone()))
    }

    fn text(&mut self, entry: &KeyValue, kind: Kind) -> Result<Span> {
        let (text, span) = (entry.text()?, &entry.item.span);
        if entry.key == "source" {
            Ok(span.content(text))
        } else if is_rule_file(Path::new(text)) {
            let path = self.folder.join(text);
            let hint = "a rule file is UTF-8 text, and its path starts from the recipe's folder";
            if !self.files.contains_key(text) {
                let unreadable = |cause| span.error(format!("cannot read {}: {cause}", path.display()), hint);
                self.files.insert(text.to_owned(), read_text(&path).map_err(unreadable)?);
            }
            Ok(Span::file(&path.display().to_string(), &self.files[text]))
        } else {
            let file = library::rules().into_iter().find(|file| file.name == spelling::word(text));
            let Some(file) = file else {
                let known = library_names(kind);
                let word = spelling::word(text);
                let hint = match library::recipes().iter().any(|recipe| recipe.name == word) {
                    true => format!("that is a whole recipe: use it in place of this one, or see `recipe show {word}`"),
                    false => habits::in_rule_name(&word, &known).unwrap_or_else(|| suggest(text, &known)),
                };
                return Err(span.error(format!("unknown {kind} rule `{text}`"), hint));
            };
            Ok(Span::file(&format!("{}.rule", file.name), file.text))
        }
    }
}

/// Whether a path has the extension of a rule.
pub fn is_rule_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "rule")
}

/// Whether a rule is one of the library's, as it stands there.
#[cfg(feature = "cli")]
pub fn is_in_library(rule: &Rule) -> bool {
    library::rules().iter().any(|file| (file.name, file.text) == (rule.name.text(), rule.text.text()))
}

/// The names of the library's rules of one kind.
pub fn library_names(kind: Kind) -> Vec<&'static str> {
    let fits =
        |file: &library::File| parse::rule(&Span::file(file.name, file.text)).is_ok_and(|rule| rule.kind == kind);
    library::rules().into_iter().filter(fits).map(|file| file.name).collect()
}

fn check_header(rule: &Rule) -> Result<()> {
    for (position, Hyper { name, is_per_run, .. }) in rule.hypers.iter().enumerate() {
        let text = name.text();
        let is_alias = spelling::KEYS.iter().any(|alias| alias.0 == text);
        if text.contains(|c: char| c.is_ascii_uppercase()) {
            return Err(name.error(format!("`{text}` has a capital"), "a recipe's keys ignore case: use small letters"));
        }
        if RESERVED.contains(&text) || is_alias || text == rule.kind.result() || text == "grad" {
            return Err(name.error(format!("a hyperparameter cannot be called `{text}`"), "that name has another use"));
        }
        if text == "lr" && *is_per_run && rule.kind == Kind::Optimizer {
            return Err(name.error("`lr` cannot be `per run`", "each group has its own, through `lr_scale`"));
        }
        if rule.hyper(text) != Some(position) {
            return Err(name.error(format!("`{text}` is declared twice"), "remove one of the two"));
        }
    }
    let is_number = |hyper: &Hyper| matches!(hyper.default, Some(Expr { form: Form::Number(_), .. }));
    let mut last = rule.hypers.iter().skip_while(|hyper| !hyper.is_optional);
    if let Some(hyper) = last.find(|hyper| !hyper.is_optional || !is_number(hyper)) {
        let hint = "`optional` hyperparameters come last, and each has a number, `true` or `false` as its default";
        return Err(hyper.name.error(format!("`{}` cannot stand here", hyper.name.text()), hint));
    }
    for hyper in &rule.hypers {
        inline::check_distinct(&hyper.words)?;
        let is_taken = |word: &&Span| {
            rule.hyper(word.text()).is_some() || ["grad", "param", "t", "step", "factor"].contains(&word.text())
        };
        if let Some(word) = hyper.words.iter().find(is_taken) {
            return Err(word.error(format!("a word cannot be `{}`", word.text()), "that name has another use"));
        }
    }
    inline::check_definitions(&rule.definitions)?;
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
        let known: Vec<&str> = rule.hypers.iter().map(|hyper| hyper.name.text()).chain(["block", VIEW]).collect();
        if !known.contains(&default.key.text()) {
            return Err(default.key.unknown("hyperparameter", default.key.text(), &known));
        }
    }
    Ok(())
}
