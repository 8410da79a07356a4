//! `[[group]]`: which settings each parameter gets.

use std::fmt;
use std::sync::Arc;

use serde_json::{Map, Value as Json, json};

use super::document::{KeyValue, Table, Value};
use super::formula::Setting;
use super::host::{Host, HostGroup, LR_SCALE, Precedence};
use super::hypers::{self, Bound, Given};
use super::tables::{Storage, View};
use crate::Result;
use crate::compiler::front::rule::ast::{Expr, Form, Hyper, Rule, Statement};
use crate::compiler::front::rule::expr::evaluate;
use crate::compiler::front::text::globs::Globs;
use crate::compiler::front::text::span::Span;
use crate::compiler::front::text::{limits, spelling};

/// The elements that share a `per block` value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Block {
    Tensor,
    Head,
    Rows(u64),
    /// The rows of each, in order.
    Listed(Vec<u64>),
    Element,
}

impl Block {
    const WORDS: [(&str, Self); 4] =
        [("tensor", Self::Tensor), ("head", Self::Head), ("row", Self::Rows(1)), ("element", Self::Element)];

    fn read(entry: &KeyValue) -> Result<Self> {
        let Value::Table(table) = &entry.item.value else { return entry.word(&Self::WORDS) };
        let is_unknown = |entry: &&KeyValue| spelling::key(entry.span.text().trim_matches(['"', '\''])) != "rows";
        Table(table.0.iter().filter(is_unknown).cloned().collect()).allow("key of `block`", &["rows"])?;
        let expected = || entry.expected("{ rows = N }, or { rows = [A, B, C] }");
        limits::BLOCKS.check(table.0.len(), &entry.item.span)?;
        // A list under a plural key has been taken apart.
        let entries = table.0.iter().flat_map(KeyValue::each);
        let rows =
            entries.map(|rows| KeyValue { key: "rows".to_owned(), ..rows }.integer(1)).collect::<Result<Vec<_>>>()?;
        match table.get("rows").map(|rows| &rows.item.value) {
            _ if rows.is_empty() => Err(expected()),
            Some(_) if table.0.len() > 1 => Err(expected()),
            Some(Value::List(_)) | None => Ok(Self::Listed(rows)),
            Some(_) => Ok(Self::Rows(rows[0])),
        }
    }

    /// Reads the value of a rule's `default block = ..`.
    pub fn from_rule(value: &Expr) -> Result<Self> {
        word_in_rule("block", value, &Self::WORDS)
    }
}

/// Reads the value of a rule's default for a key that takes words.
fn word_in_rule<T: Clone>(key: &str, value: &Expr, words: &[(&str, T)]) -> Result<T> {
    let (word, known): (_, Vec<&str>) = (value.span.text(), words.iter().map(|known| known.0).collect());
    let found = words.iter().find(|known| known.0 == word);
    found.map(|known| known.1.clone()).ok_or_else(|| value.span.unknown(key, word, &known))
}

/// A group's key, unless a rule has a hyperparameter of this name.
pub const VIEW: &str = "view";

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (Self::WORDS.iter().find(|word| word.1 == *self), self) {
            (Some(word), _) => f.pad(word.0),
            (None, Self::Rows(rows)) => f.pad(&format!("{rows} rows")),
            (None, Self::Listed(rows)) => f.pad(&format!("{rows:?} rows")),
            (None, _) => Ok(()),
        }
    }
}

pub fn read_lr_scale(entry: &KeyValue) -> Result<f64> {
    entry.number("0 or more", |x| (0.0..f64::INFINITY).contains(&x))
}

/// One `[[group]]`.
#[derive(Clone, Debug)]
pub struct Group {
    pub header: Span,
    pub globs: Option<Globs>,
    max_ndim: Option<u64>,
    rule: Option<Arc<Rule>>,
    given: Given,
    lr_scale: Option<f64>,
    storage: Option<Storage>,
    pub block: Option<(Block, Span)>,
    view: Option<View>,
    frozen: Option<bool>,
    clip: Option<bool>,
}

impl Group {
    /// Reads a group that chooses `rule`, in a recipe whose optimizers are `rules`.
    pub fn read(table: &Table, header: &Span, rule: Option<Arc<Rule>>, rules: &[&Arc<Rule>]) -> Result<Self> {
        let mut own = vec!["match", "max_ndim", "rule", "source", "lr_scale", "state", "block", "frozen", "clip"];
        let rules = rule.as_ref().map_or(rules.to_vec(), |rule| vec![rule]);
        let has_view = rules.iter().all(|rule| rule.hyper(VIEW).is_none());
        own.extend(has_view.then_some(VIEW));
        let group = Self {
            header: header.clone(),
            given: hypers::given(table, "key of [[group]]", &own, &rules)?,
            globs: table.read("match", KeyValue::globs)?,
            max_ndim: table.read("max_ndim", |entry| entry.integer(0))?,
            lr_scale: table.read(LR_SCALE, read_lr_scale)?,
            storage: table.read("state", Storage::read)?,
            block: table.read("block", |entry| Ok((Block::read(entry)?, entry.item.span.clone())))?,
            view: table.get(VIEW).filter(|_| has_view).map(View::read).transpose()?,
            frozen: table.read("frozen", KeyValue::truth)?,
            clip: table.read("clip", KeyValue::truth)?,
            rule: rule.clone(),
        };
        if group.globs.is_none() && group.max_ndim.is_none() {
            return Err(header.error("this group selects no parameters", "give it `match` or `max_ndim`"));
        }
        Ok(group)
    }

    /// Whether it applies to a parameter.
    pub fn selects(&self, names: &[String], ndim: usize) -> bool {
        self.globs.as_ref().is_none_or(|globs| globs.matches(names))
            && self.max_ndim.is_none_or(|max| ndim as u64 <= max)
    }

    pub fn to_json(&self) -> Json {
        let block = |(block, _): &(Block, Span)| match block {
            Block::Rows(rows @ 2..) => json!({ "rows": rows }),
            Block::Listed(rows) => json!({ "rows": rows }),
            block => json!(block.to_string()),
        };
        let fixed = [
            ("match", json!(self.globs.as_ref().map(|globs| &globs.patterns))),
            ("max_ndim", json!(self.max_ndim)),
            ("rule", json!(self.rule.as_ref().map(|rule| rule.name.text()))),
            ("lr_scale", json!(self.lr_scale)),
            ("state", json!(self.storage)),
            ("block", json!(self.block.as_ref().map(block))),
            (VIEW, json!(self.view)),
            ("frozen", json!(self.frozen)),
            ("clip", json!(self.clip)),
        ];
        let mut table: Map<_, _> =
            fixed.into_iter().filter(|e| !e.1.is_null()).map(|(k, v)| (k.to_owned(), v)).collect();
        for (key, expr) in &self.given {
            let value = if let Form::Number(value) = expr.form { Ok(value) } else { evaluate(expr, &[]) };
            table.insert(key.clone(), value.map_or(Setting::Formula(expr.clone()), Setting::Value).to_json());
        }
        table.into()
    }
}

/// `[optimizer]`, which is where every parameter's settings start.
#[derive(Clone, Debug)]
pub struct Base {
    pub rule: Arc<Rule>,
    pub given: Given,
    pub storage: Storage,
}

/// What a parameter gets once its groups have been applied.
#[derive(Clone, Debug)]
pub struct Choice {
    pub bound: Bound,
    pub lr_scale: f64,
    pub storage: Storage,
    /// The block, and where it was asked for.
    pub block: (Block, Span),
    pub view: View,
    pub frozen: bool,
    pub is_clipped: bool,
    /// The host's group that it is for.
    pub group: usize,
    /// What it was given, but for a host's group that wins.
    given: Given,
    /// The keys that the recipe sets for these parameters in particular.
    overrides: Vec<(String, Precedence)>,
    /// `lr_scale` before a host's group that wins.
    own_lr_scale: f64,
    /// Its rate over `[optimizer]`'s. They differ where a `[[group]]` has chosen a rule with another default.
    pub lr_ratio: f64,
}

/// What a state starts from, as far as that can be told without taking a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    Number(f64),
    Param,
    Computed,
}

impl Choice {
    /// Whether a host's value of this precedence reaches these parameters.
    pub fn takes(&self, key: &str, precedence: Precedence) -> bool {
        self.overrides.iter().all(|(own, stronger)| own != key || *stronger < precedence)
    }

    /// The start of a state of its rule, if the rule gives one.
    pub fn start(&self, name: &str) -> Option<Start> {
        let Bound { rule, settings, .. } = &self.bound;
        let start = rule.body.iter().find_map(|statement| match statement {
            Statement::State(state) if state.name.text() == name => state.start.as_ref(),
            _ => None,
        })?;
        // The schedule's factor is part of `lr`.
        let numbers = rule.hypers.iter().zip(settings).filter_map(|(hyper, setting)| match setting {
            Setting::Value(value) if hyper.name.text() != "lr" => Some((hyper.name.text(), *value)),
            _ => None,
        });
        let numbers: Vec<_> = numbers.collect();
        Some(match start.span.text() {
            "param" => Start::Param,
            _ if ["param", "grad"].iter().any(|name| start.mentions(name)) => Start::Computed,
            _ => evaluate(start, &numbers).map_or(Start::Computed, Start::Number),
        })
    }

    /// The same with a host's group applied last. A rate in place of `[optimizer]`'s keeps the proportion between the
    /// rules' own rates, so that a scheduler moves each from where it was.
    pub fn with(&self, group: &HostGroup, steps: Option<u64>) -> Result<Self> {
        let taken = group.given.iter().zip(&group.precedence).filter(|((key, _), rank)| self.takes(key, **rank));
        let is_proportional = taken.clone().any(|((key, _), rank)| key == "lr" && *rank == Precedence::Default);
        let lr_scale = group.lr_scale.unwrap_or(self.own_lr_scale) * if is_proportional { self.lr_ratio } else { 1.0 };
        let given: Given = self.given.iter().chain(taken.map(|(entry, _)| entry)).cloned().collect();
        let bound = Bound::new(&self.bound.rule, &given, steps)?;
        Ok(Self { bound, lr_scale, ..self.clone() })
    }

    /// What a host's group must hold to stand for it. A `const` that follows from others is left to follow.
    pub fn settings(&self) -> Json {
        let hypers = &self.bound.rule.hypers;
        let follows = |hyper: &Hyper| {
            let is_derived = |default: &Expr| hypers.iter().any(|other| default.mentions(other.name.text()));
            hyper.is_const
                && hyper.default.as_ref().is_some_and(is_derived)
                && self.given.iter().all(|(key, _)| key != hyper.name.text())
        };
        let listed = self.bound.entries().filter(|(hyper, _)| !follows(hyper));
        let entries = listed.map(|(hyper, value)| (hyper.name.text().to_owned(), value));
        entries.chain([(LR_SCALE.to_owned(), json!(self.lr_scale))]).collect::<Map<_, _>>().into()
    }
}

impl Base {
    /// The rule that these groups leave in force.
    pub fn rule<'a>(&'a self, groups: &[&'a Group]) -> &'a Arc<Rule> {
        groups.iter().rev().find_map(|group| group.rule.as_ref()).unwrap_or(&self.rule)
    }

    /// Another rule's rate over `[optimizer]`'s, if both are numbers.
    fn lr_ratio(&self, other: &Bound, steps: Option<u64>) -> Option<f64> {
        let rate = |bound: &Bound| match bound.settings[bound.rule.hyper("lr")?] {
            Setting::Value(rate) if rate > 0.0 => Some(rate),
            _ => None,
        };
        if Arc::ptr_eq(&self.rule, &other.rule) {
            return None;
        }
        Some(rate(other)? / rate(&Bound::new(&self.rule, &self.given, steps).ok()?)?)
    }

    /// Applies some of the rule's defaults by name, of which the first wins, and then groups, of
    /// which the last wins. The host's `group` comes before or after those.
    pub fn choose(
        &self,
        groups: &[&Group],
        defaults: &[usize],
        steps: Option<u64>,
        host: &Host,
        group: usize,
    ) -> Result<Choice> {
        let rule = self.rule(groups);
        let mut given = self.given.clone();
        let (mut block, mut view) = ((Block::Tensor, rule.name.clone()), View::Flat);
        for default in defaults.iter().rev().map(|&index| &rule.defaults[index]) {
            match default.key.text() {
                "block" => block = (Block::from_rule(&default.value)?, default.value.span.clone()),
                VIEW if rule.hyper(VIEW).is_none() => view = word_in_rule(VIEW, &default.value, View::WORDS)?,
                key => given.push((key.to_owned(), default.value.clone())),
            }
        }
        let by_name = given[self.given.len()..].iter().map(|(key, _)| (key.as_str(), Precedence::ByName));
        let in_groups = groups
            .iter()
            .flat_map(|group| group.given.iter().map(|(key, _)| key.as_str()).chain(group.lr_scale.map(|_| LR_SCALE)));
        let overrides = by_name.chain(in_groups.map(|key| (key, Precedence::Group)));
        let overrides = overrides.map(|(key, precedence)| (key.to_owned(), precedence)).collect();
        let [early, late] = [false, true].map(|wins| host.groups.get(group).filter(|_| host.groups_win == wins));
        let layers = early.map(|group| &group.given).into_iter().chain(groups.iter().map(|group| &group.given));
        given.extend(layers.flatten().cloned());
        let last = || groups.iter().rev();
        let bound = Bound::new(rule, &given, steps)?;
        let lr_scale =
            last().find_map(|group| group.lr_scale).or(early.and_then(|group| group.lr_scale)).unwrap_or(1.0);
        let choice = Choice {
            lr_ratio: self.lr_ratio(&bound, steps).unwrap_or(1.0),
            bound,
            lr_scale,
            own_lr_scale: lr_scale,
            storage: last().find_map(|group| group.storage).unwrap_or(self.storage),
            block: last().find_map(|group| group.block.clone()).unwrap_or(block),
            view: last().find_map(|group| group.view).unwrap_or(view),
            frozen: last().find_map(|group| group.frozen).unwrap_or(false),
            is_clipped: last().find_map(|group| group.clip).unwrap_or(true),
            group,
            given,
            overrides,
        };
        late.map_or(Ok(choice.clone()), |group| choice.with(group, steps))
    }
}
