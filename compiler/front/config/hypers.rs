//! A rule together with the values of its hyperparameters.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::document::Table;
use super::formula::{Known, STEP, Setting};
use crate::Result;
use crate::compiler::front::rule::ast::{Expr, Form, Hyper, Kind, Rule, STEPS};
use crate::compiler::front::text::span::Span;

/// What a recipe gives for hyperparameters, by name. A later one replaces an earlier one.
pub type Given = Vec<(String, Expr)>;

/// Reads the entries of a table other than `own`, each of which one of the rules must declare.
pub fn given(table: &Table, what: &str, own: &[&str], rules: &[&Arc<Rule>]) -> Result<Given> {
    let declared = rules.iter().flat_map(|rule| &rule.hypers).map(|hyper| hyper.name.text());
    let known: Vec<&str> = declared.chain(own.iter().copied()).collect();
    let mut table = table.clone();
    table.0.iter_mut().for_each(|entry| entry.key = entry.key_among(|key| known.contains(&key)));
    table.allow(what, &known)?;
    for (n, entry) in table.0.iter().enumerate() {
        if table.0[..n].iter().any(|earlier| earlier.key == entry.key && earlier.span.is_in_file_of(&entry.span)) {
            return Err(entry.span.error(format!("`{}` is given twice", entry.key), "remove one of the two"));
        }
    }
    let entries = table.0.iter().filter(|entry| !own.contains(&entry.key.as_str()));
    entries.map(|entry| Ok((entry.key.clone(), entry.formula()?))).collect()
}

/// A rule, and a checked value for each of its hyperparameters.
#[derive(Clone, Debug)]
pub struct Bound {
    pub rule: Arc<Rule>,
    pub settings: Vec<Setting>,
    /// Formulas of `step` that hold while each hyperparameter is within its range.
    pub conditions: Vec<Expr>,
    pub warnings: Vec<String>,
}

impl Bound {
    /// Takes each hyperparameter from `given` or its default, and checks it against its range.
    pub fn new(rule: &Arc<Rule>, given: &[(String, Expr)], steps: Option<u64>) -> Result<Self> {
        let user = |name: &str| given.iter().rfind(|(key, _)| key == name).map(|(_, expr)| expr);
        let run = steps.map_or(Setting::RunLength(None), |steps| Setting::Value(steps as f64));
        // In a recipe's other values, `steps` is the rule's own, which may itself be a part of the run.
        let known = |length: &Setting| Known(vec![(STEP, Setting::clock()), (STEPS, length.clone())]);
        let own = rule.hyper(STEPS).and_then(|n| user(STEPS).or(rule.hypers[n].default.as_ref()));
        let length = match own.and_then(|expr| known(&run).setting(expr).ok()) {
            Some(Setting::Formula(_)) | None => run.clone(),
            Some(length) => length,
        };
        let outside = known(&length);

        let mut bound = Self { rule: rule.clone(), settings: vec![], conditions: vec![], warnings: vec![] };
        // A default or a range may use the hyperparameters that are declared before it.
        let mut earlier =
            Known(rule.words().filter_map(|word| Some((word, Setting::Value(rule.word(word)?)))).collect());
        for hyper in &rule.hypers {
            let name = hyper.name.text();
            let (setting, span) = match (user(name), &hyper.default) {
                (Some(expr), _) | (None, Some(expr)) if !hyper.words.is_empty() => {
                    (word(rule, hyper, expr)?, &expr.span)
                }
                (Some(expr), _) if name == STEPS => (known(&run).setting(expr)?, &expr.span),
                (Some(expr), _) if hyper.of_steps => (outside.stretch(expr, &length)?, &expr.span),
                (None, Some(expr)) if hyper.of_steps => (earlier.stretch(expr, &length)?, &expr.span),
                (Some(expr), _) => (outside.setting(expr)?, &expr.span),
                (None, Some(expr)) if hyper.is_const => {
                    (earlier.setting(&earlier.switched_on(expr, rule))?, &expr.span)
                }
                (None, Some(expr)) => (earlier.setting(expr)?, &expr.span),
                (None, None) if name == STEPS => (run.clone(), &hyper.name),
                (None, None) => {
                    let message = format!("`{}` needs a value for `{name}`", rule.name.text());
                    return Err(hyper.name.error(message, format!("set `{name}` in [{}]", rule.kind)));
                }
            };
            if matches!(setting, Setting::Formula(_)) && (hyper.is_const || rule.kind == Kind::Schedule) {
                let hint = match user(name) {
                    Some(_) => {
                        "only an optimizer's or a clip's hyperparameters can, unless they are `const`".to_owned()
                    }
                    None => {
                        format!("it is `const`, and its default uses a formula: give `{name}` a number in the recipe")
                    }
                };
                return Err(span.error(format!("`{name}` cannot depend on `step`"), hint));
            }
            bound.check_range(hyper, &setting, span, &earlier)?;
            if let (true, Setting::Value(stretch)) = (hyper.of_steps, &setting) {
                let lengths = [&length, &run].into_iter().filter_map(Setting::first).filter(|length| length < stretch);
                let too_long = |length| format!("`{name}` is {stretch} steps, and the run ends after {length}");
                bound.warnings.extend(lengths.reduce(f64::min).map(too_long));
            }
            // A default is not the recipe's to show.
            let waits = matches!(setting, Setting::RunLength(_)) && user(name).is_none();
            bound.settings.push(if waits { Setting::RunLength(None) } else { setting.clone() });
            earlier.0.push((name, setting));
        }
        Ok(bound)
    }

    /// Checks the first value now. If the value or its range follows the clock, each step checks it again.
    fn check_range(&mut self, hyper: &Hyper, setting: &Setting, span: &Span, earlier: &Known<'_>) -> Result<()> {
        let (name, Some(value)) = (hyper.name.text(), setting.first()) else { return Ok(()) };
        if value.is_nan() {
            return Err(span.error(format!("`{name}` is not a number"), "NaN is never a valid setting"));
        }
        let (mut ends, mut closed) = ([f64::NEG_INFINITY, f64::INFINITY].map(Setting::Value), [true; 2]);
        if let Some(range) = &hyper.range {
            let own = [earlier.setting(&range.ends[0])?, earlier.setting(&range.ends[1])?];
            if let [Some(low), Some(high)] = own.each_ref().map(Setting::first) {
                (ends, closed) = (own, range.closed);
                let is_before = |a: f64, b: f64, end: usize| if closed[end] { a <= b } else { a < b };
                if !is_before(low, value, 0) || !is_before(value, high, 1) {
                    let hint = format!("`{}` takes it in {}", self.rule.name.text(), range.span.text());
                    return Err(span.error(format!("`{name}` cannot be {value}"), hint));
                }
            }
        }
        if ends.iter().chain([setting]).any(|term| matches!(term, Setting::Formula(_))) {
            let [above, below] = [(&ends[0], setting, closed[0]), (setting, &ends[1], closed[1])];
            self.conditions.extend([above, below].map(|(a, b, is_closed)| a.is_before(b, is_closed)));
        }
        Ok(())
    }

    /// Whether the two lower to the same code, and so differ in run-time values at most.
    pub fn same_code(&self, other: &Self) -> bool {
        let same = |(hyper, pair): (&Hyper, (&Setting, &Setting))| match pair {
            (Setting::Formula(a), Setting::Formula(b)) => a.span.text() == b.span.text(),
            (Setting::Formula(_), _) | (_, Setting::Formula(_)) => false,
            (a, b) => !hyper.is_const || a.number() == b.number(),
        };
        let conditions = |bound: &Self| bound.conditions.iter().map(|c| c.span.text().to_owned()).collect::<Vec<_>>();
        Arc::ptr_eq(&self.rule, &other.rule)
            && conditions(self) == conditions(other)
            && self.rule.hypers.iter().zip(self.settings.iter().zip(&other.settings)).all(same)
    }

    /// The first `per run` hyperparameter in which it differs from another use of the same rule, with both values.
    pub fn differs_per_run(&self, other: &Self) -> Option<(&Hyper, [Value; 2])> {
        let hypers = self.rule.hypers.iter().zip(self.settings.iter().zip(&other.settings));
        let shared = hypers.filter(|(hyper, _)| hyper.is_per_run && Arc::ptr_eq(&self.rule, &other.rule));
        shared.map(|(hyper, (a, b))| (hyper, [a.to_json(), b.to_json()])).find(|(_, [a, b])| a != b)
    }

    /// Refuses a rule that still waits for the length of the run.
    pub fn require_complete(&self) -> Result<()> {
        let Some(position) = self.settings.iter().position(|setting| matches!(setting, Setting::RunLength(_))) else {
            return Ok(());
        };
        let message = format!("`{}` needs to know how long the run is", self.rule.name.text());
        let in_table = self.rule.hyper(STEPS).map(|_| format!("set `{STEPS}` in [{}], or ", self.rule.kind));
        let hint = format!("{}pass `{STEPS}` when making the optimizer", in_table.unwrap_or_default());
        Err(self.rule.hypers[position].name.error(message, hint))
    }

    pub fn to_json(&self) -> Value {
        let mut table = Map::from_iter([("rule".to_owned(), json!(self.rule.name.text()))]);
        table.extend(self.entries().map(|(hyper, value)| (hyper.name.text().to_owned(), value)));
        table.into()
    }

    /// Each hyperparameter with its value, but for the optional ones that have their defaults.
    pub fn entries(&self) -> impl Iterator<Item = (&Hyper, Value)> {
        let shows = |(hyper, setting): &(&Hyper, &Setting)| match hyper.default {
            Some(Expr { form: Form::Number(default), .. }) if hyper.is_optional => setting.number() != default,
            _ => true,
        };
        self.rule.hypers.iter().zip(&self.settings).filter(shows).map(|(hyper, setting)| {
            let word = self.rule.words().nth(setting.number() as usize).filter(|_| !hyper.words.is_empty());
            (hyper, word.map_or_else(|| setting.to_json(), |word| json!(word)))
        })
    }
}

/// The value of a hyperparameter that is one of some words.
fn word(rule: &Rule, hyper: &Hyper, expr: &Expr) -> Result<Setting> {
    let (text, words): (_, Vec<&str>) = (expr.span.text(), hyper.words.iter().map(Span::text).collect());
    // transformers has a word `1-sqrt`.
    let spelled = text.replace("1-", "one_minus_");
    let value = words.iter().find(|word| word.eq_ignore_ascii_case(&spelled)).and_then(|word| rule.word(word));
    value.map(Setting::Value).ok_or_else(|| expr.span.unknown(hyper.name.text(), text, &words))
}
