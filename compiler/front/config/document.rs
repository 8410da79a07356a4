//! A recipe's TOML as a tree that remembers where each key and value was written.

use std::collections::HashSet;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::syntax::{check_size, comma_in_number, syntax_error};
use crate::compiler::front::rule::ast::{Expr, Form};
use crate::compiler::front::rule::{expr, parse};
use crate::compiler::front::text::globs::Globs;
use crate::compiler::front::text::span::Span;
use crate::compiler::front::text::{habits, limits, spelling};
use crate::{Error, Result};

/// A TOML value.
#[derive(Clone, Debug)]
pub enum Value {
    Number(f64),
    Truth(bool),
    Text(String),
    List(Vec<Item>),
    Table(Table),
}

/// A value and its place.
#[derive(Clone, Debug)]
pub struct Item {
    pub value: Value,
    pub span: Span,
}

/// A key, its place and its value.
#[derive(Clone, Debug)]
pub struct KeyValue {
    pub key: String,
    pub span: Span,
    pub item: Item,
}

/// Entries in the order they were written.
#[derive(Clone, Debug, Default)]
pub struct Table(pub Vec<KeyValue>);

impl Table {
    /// Parses a whole file.
    pub fn parse(file: &Span) -> Result<Self> {
        check_size(file)?;
        let table = DeTable::parse(file.text()).map_err(|error| syntax_error(file, &error))?;
        Self::convert(table.get_ref(), file)
    }

    fn convert(table: &DeTable<'_>, file: &Span) -> Result<Self> {
        let (mut converted, mut seen) = (Self::default(), HashSet::new());
        for (key, value) in table {
            let (span, item) = (file.slice(key.span()), Item::convert(value, file)?);
            for entry in KeyValue::spelled(key.get_ref(), span, item)? {
                if !seen.insert(entry.key.clone()) {
                    return Err(entry.span.error(format!("`{}` is given twice", entry.key), "remove one of the two"));
                }
                converted.0.push(entry);
            }
        }
        Ok(converted)
    }

    /// The entry with this key.
    pub fn get(&self, key: &str) -> Option<&KeyValue> {
        self.0.iter().find(|entry| entry.key == key)
    }

    /// Reads a key's value, if it is there.
    pub fn read<T>(&self, key: &str, read: impl FnOnce(&KeyValue) -> Result<T>) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    /// Refuses any key that is not one of these.
    pub fn allow<S: AsRef<str>>(&self, what: &str, keys: &[S]) -> Result<()> {
        let is_known = |key: &str| keys.iter().any(|known| known.as_ref() == key);
        let Some(KeyValue { key, span, .. }) = self.0.iter().find(|entry| !is_known(&entry.key)) else { return Ok(()) };
        let written = spelling::key(span.text().trim_matches(['"', '\'']));
        if let Some(stem) = key.strip_suffix('s').filter(|stem| is_known(&format!("{stem}2"))) {
            let hint = format!("write `{key} = [0.9, 0.99]`, with square brackets, or set `{stem}1` alone");
            return Err(span.error(format!("`{key}` takes a list of two or more values"), hint));
        }
        if let Some(hint) = habits::in_key(key, is_known) {
            return Err(span.error(format!("unknown {what} `{}`", span.text()), hint));
        }
        let Some(stem) = written.strip_suffix('s').filter(|_| written != *key) else {
            return Err(span.unknown(what, if written == *key { span.text() } else { key }, keys));
        };
        let given = self.0.iter().filter(|entry| entry.span.text() == span.text()).count();
        let takes = match (1..).take_while(|n| is_known(&format!("{stem}{n}"))).count() {
            0 if !is_known(&written) => return Err(span.unknown(what, &written, keys)),
            count => count.max(1),
        };
        let hint = "a comma parts the entries of a list, so write a number with a decimal point, as in 0.9";
        Err(span.error(format!("`{written}` has {given} values, and takes {takes}"), hint))
    }

    /// Sets a dotted key. The value is TOML, or else a string that needs no quotes.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let line = Span::file("an override", &format!("{key}={value}"));
        let text = line.slice(key.len() + 1..usize::MAX / 2);
        if value.trim_start().starts_with(['[', '{']) {
            check_size(&text)?;
        }
        let is_truth = ["true", "false"].into_iter().find(|truth| value.eq_ignore_ascii_case(truth));
        let item = match DeValue::parse(is_truth.unwrap_or(value)) {
            Ok(parsed) if !parsed.get_ref().is_datetime() => Item::convert(&parsed, &text)?,
            _ => Item { value: Value::Text(value.to_owned()), span: text },
        };
        let mut start = 0;
        let path = key.split('.').map(|part| {
            start += part.len() + 1;
            line.slice(start - part.len() - 1..start - 1)
        });
        let path: Vec<Span> = path.collect();
        if path.len() > 4 {
            return Err(line.error("no key has this many parts", "write `table.key=value`"));
        }
        self.set_path(&path, item)
    }

    /// Sets a key of this table to a number. The text is only for errors to show.
    pub fn set_number(&mut self, key: &str, value: f64) {
        let line = Span::file("an override", &format!("{key}={value:?}"));
        let item = Item { value: Value::Number(value), span: line.slice(key.len() + 1..usize::MAX / 2) };
        let new = KeyValue { key: spelling::key(key), span: line.slice(0..key.len()), item };
        self.0.retain(|old| old.key != new.key);
        self.0.push(new);
    }

    fn set_path(&mut self, path: &[Span], item: Item) -> Result<()> {
        let [span, rest @ ..] = path else { return Ok(()) };
        let key = spelling::key(span.text());
        let key = key.as_str();
        if rest.is_empty() {
            // A rule is chosen by one of these two keys, so either replaces the other.
            let chooses = |key: &str| matches!(key, "rule" | "source");
            for new in KeyValue::spelled(key, span.clone(), item)? {
                self.0.retain(|old| old.key != new.key && !(chooses(&old.key) && chooses(&new.key)));
                self.0.push(new);
            }
            return Ok(());
        }
        let position = self.0.iter().position(|entry| entry.key == key).unwrap_or_else(|| {
            let item = Item { value: Value::Truth(true), span: span.clone() };
            self.0.push(KeyValue { key: key.to_owned(), span: span.clone(), item });
            self.0.len() - 1
        });
        let value = &mut self.0[position].item.value;
        if !matches!(value, Value::List(_) | Value::Table(_)) {
            *value = Value::Table(Self::default());
        }
        match value {
            Value::List(items) => {
                let count = items.len();
                match rest[0].text().parse().ok().and_then(|index: usize| items.get_mut(index)) {
                    Some(Item { value: Value::Table(table), .. }) if rest.len() > 1 => table.set_path(&rest[1..], item),
                    _ => {
                        let hint = format!("write `{key}.N.key=value`, counting from 0");
                        Err(rest[0].error(format!("`{key}` is a list of {count}, and has no such entry"), hint))
                    }
                }
            }
            Value::Table(table) => table.set_path(rest, item),
            _ => unreachable!("anything else was replaced by a table"),
        }
    }
}

impl Item {
    fn convert(value: &Spanned<DeValue<'_>>, file: &Span) -> Result<Self> {
        let span = file.slice(value.span());
        let bad = || span.error("this is no value that a recipe takes", "write a number, a string, true or false");
        let value = match value.get_ref() {
            DeValue::String(text) => Value::Text(text.to_string()),
            DeValue::Integer(n) => {
                Value::Number(i128::from_str_radix(n.as_str(), n.radix()).map_err(|_| bad())? as f64)
            }
            DeValue::Float(x) => Value::Number(x.as_str().parse().map_err(|_| bad())?),
            DeValue::Boolean(truth) => Value::Truth(*truth),
            DeValue::Array(items) => {
                Value::List(items.iter().map(|item| Self::convert(item, file)).collect::<Result<_>>()?)
            }
            DeValue::Table(table) => Value::Table(Table::convert(table, file)?),
            DeValue::Datetime(_) => return Err(bad()),
        };
        Ok(Self { value, span })
    }
}

impl KeyValue {
    /// A key in its usual spelling. `betas = [a, b]` is `beta1 = a` and `beta2 = b`, and likewise any other plural.
    fn spelled(key: &str, span: Span, item: Item) -> Result<Vec<Self>> {
        limits::KEY_BYTES.check(key.len(), &span)?;
        let whole = Self { key: spelling::key(key), span, item };
        Ok(match (whole.key.strip_suffix('s'), &whole.item.value) {
            (Some(stem), Value::List(items)) if items.len() > 1 && !matches!(items[0].value, Value::Table(_)) => {
                let entry = |(item, n): (&Item, usize)| Self { key: format!("{stem}{n}"), ..whole.with(item) };
                items.iter().zip(1..).map(entry).collect()
            }
            _ => vec![whole],
        })
    }

    /// Its key, or if that is not known, the same member of a list whose name is no plural: `eps1` for `eps = [a, b]`.
    /// Or else the usual name for one of transformers' keys.
    pub fn key_among(&self, is_known: impl Fn(&str) -> bool) -> String {
        let written = spelling::key(self.span.text().trim_matches(['"', '\'']));
        let number = written.strip_suffix('s').and_then(|stem| self.key.strip_prefix(stem));
        let whole =
            number.map(|number| format!("{written}{number}")).filter(|key| !is_known(&self.key) && is_known(key));
        let usual =
            spelling::FOREIGN_KEYS.iter().find(|alias| alias.0 == self.key && !is_known(alias.0) && is_known(alias.1));
        whole.or(usual.map(|alias| alias.1.to_owned())).unwrap_or_else(|| self.key.clone())
    }

    fn with(&self, item: &Item) -> Self {
        Self { key: self.key.clone(), span: self.span.clone(), item: item.clone() }
    }

    /// The error for a value that is not what the key takes.
    pub fn expected(&self, what: &str) -> Error {
        self.item.span.error(format!("wrong value for `{}`", self.key), format!("it must be {what}"))
    }

    /// The entries of a list. A single value counts as a list of one.
    pub fn each(&self) -> Vec<Self> {
        match &self.item.value {
            Value::List(items) => items.iter().map(|item| self.with(item)).collect(),
            _ => vec![self.clone()],
        }
    }

    /// A number, a truth value, or an expression in a string.
    pub fn formula(&self) -> Result<Expr> {
        let number = |value| Expr { span: self.item.span.clone(), form: Form::Number(value), depth: 1 };
        match &self.item.value {
            Value::Number(value) => Ok(number(*value)),
            Value::Truth(truth) => Ok(number(f64::from(*truth))),
            Value::Text(text) => match text.trim().replace(',', "").parse() {
                Ok(_) if text.contains(',') => Err(comma_in_number(&self.key, &self.item.span)),
                Ok(value) => Ok(number(value)),
                Err(_) => parse::formula(&self.item.span.content(text)),
            },
            _ => Err(self.expected("a number")),
        }
    }

    /// A number for which `valid` holds, which `what` puts in words.
    pub fn number(&self, what: &str, valid: impl Fn(f64) -> bool) -> Result<f64> {
        let value = expr::evaluate(&self.formula()?, &[])?;
        let is_number = !matches!(self.item.value, Value::Truth(_));
        if is_number && valid(value) { Ok(value) } else { Err(self.expected(what)) }
    }

    /// A whole number that an f64 holds exactly.
    pub fn integer(&self, least: u64) -> Result<u64> {
        let valid = |x: f64| x.fract() == 0.0 && (least as f64..=2_f64.powi(53)).contains(&x);
        Ok(self.number(&format!("a whole number from {least} to 2^53"), valid)? as u64)
    }

    /// `true` or `false`.
    pub fn truth(&self) -> Result<bool> {
        if let Value::Truth(truth) = self.item.value { Ok(truth) } else { Err(self.expected("true or false")) }
    }

    /// A string.
    pub fn text(&self) -> Result<&str> {
        if let Value::Text(text) = &self.item.value { Ok(text) } else { Err(self.expected("a string")) }
    }

    /// One of a few words.
    pub fn word<T: Clone>(&self, words: &[(&str, T)]) -> Result<T> {
        let known: Vec<&str> = words.iter().map(|word| word.0).collect();
        let text = self.text().map_err(|_| self.expected(&format!("one of {}", known.join(", "))))?;
        let found = words.iter().find(|word| word.0 == spelling::word(text));
        found.map(|word| word.1.clone()).ok_or_else(|| self.item.span.unknown(&self.key, text, &known))
    }

    /// One glob, or a list of them.
    pub fn globs(&self) -> Result<Globs> {
        let patterns = self.each().into_iter().map(|entry| Ok((entry.item.span.clone(), entry.text()?.to_owned())));
        Globs::new(&self.item.span, patterns.collect::<Result<_>>()?)
    }

    /// A table. `false` switches it off, and `true` leaves all its keys at their defaults.
    pub fn table(&self) -> Result<Option<Table>> {
        match &self.item.value {
            Value::Table(table) => Ok(Some(table.clone())),
            Value::Truth(on) => Ok(on.then(Table::default)),
            _ => Err(self.expected(&format!("a table, written `[{}]`, or false", self.key))),
        }
    }
}
