//! A recipe's TOML as a tree that remembers where each key and value was written.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::ast::Expr;
use super::globs::Globs;
use super::source::Span;
use super::{expr, parse, spelling};
use crate::Result;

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
pub struct Entry {
    pub key: String,
    pub span: Span,
    pub item: Item,
}

/// Entries in the order they were written.
#[derive(Clone, Debug, Default)]
pub struct Table(pub Vec<Entry>);

impl Table {
    /// Parses a whole file.
    pub fn parse(file: &Span) -> Result<Self> {
        let table = DeTable::parse(file.text()).map_err(|error| {
            let hint = "a recipe is TOML: `[table]` lines, then `key = value` lines, with words in quotes";
            let at = error.span().map_or(0, |span| span.start);
            let line = file.text()[..file.text().floor_char_boundary(at)].rsplit('\n').next().unwrap_or_default();
            if let Some((key, value)) = line.split_once('=')
                && value.trim().parse::<i64>().is_ok()
                && file.text().get(at..).is_some_and(|rest| rest.starts_with(','))
            {
                let message = format!("`{}` has a comma in its number", key.trim());
                return file
                    .slice(at..at + 1)
                    .error(message, "write a decimal point, as in 0.5, or group digits as in 1_000");
            }
            file.slice(error.span().unwrap_or(0..0)).error(error.message().trim_end(), hint)
        })?;
        Self::convert(table.get_ref(), file)
    }

    fn convert(table: &DeTable<'_>, file: &Span) -> Result<Self> {
        let mut converted = Self::default();
        for (key, value) in table {
            let (span, item) = (file.slice(key.span()), Item::convert(value, file)?);
            for entry in (Entry { key: spelling::key(key.get_ref()), span, item }).expand() {
                if converted.get(&entry.key).is_some() {
                    return Err(entry.span.error(format!("`{}` is given twice", entry.key), "remove one of the two"));
                }
                converted.0.push(entry);
            }
        }
        Ok(converted)
    }

    /// The entry with this key.
    pub fn get(&self, key: &str) -> Option<&Entry> {
        self.0.iter().find(|entry| entry.key == key)
    }

    /// Reads a key's value, if it is there.
    pub fn read<T>(&self, key: &str, read: impl FnOnce(&Entry) -> Result<T>) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    /// Refuses any key that is not one of these.
    pub fn allow<S: AsRef<str>>(&self, what: &str, keys: &[S]) -> Result<()> {
        match self.0.iter().find(|entry| keys.iter().all(|key| key.as_ref() != entry.key)) {
            Some(Entry { key, span, .. }) => {
                Err(span.unknown(what, if spelling::key(span.text()) == *key { span.text() } else { key }, keys))
            }
            None => Ok(()),
        }
    }

    /// Sets a dotted key. The value is TOML, or else a string that needs no quotes.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let line = Span::file("an override", &format!("{key}={value}"));
        let text = line.slice(key.len() + 1..usize::MAX / 2);
        let item = match DeValue::parse(value) {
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

    fn set_path(&mut self, path: &[Span], item: Item) -> Result<()> {
        let [span, rest @ ..] = path else { return Ok(()) };
        let key = spelling::key(span.text());
        let key = key.as_str();
        let entry = |item| Entry { key: key.to_owned(), span: span.clone(), item };
        if rest.is_empty() {
            // A rule is chosen by one of these two keys, so either replaces the other.
            let chooses = |key: &str| matches!(key, "rule" | "source");
            for new in entry(item).expand() {
                self.0.retain(|old| old.key != new.key && !(chooses(&old.key) && chooses(&new.key)));
                self.0.push(new);
            }
            return Ok(());
        }
        let position = self.0.iter().position(|entry| entry.key == key).unwrap_or_else(|| {
            self.0.push(entry(Item { value: Value::Truth(true), span: span.clone() }));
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

impl Entry {
    /// Spells `betas = [a, b]` as `beta1 = a` and `beta2 = b`, and likewise any other plural.
    fn expand(self) -> Vec<Self> {
        match (self.key.strip_suffix('s'), &self.item.value) {
            (Some(stem), Value::List(items)) if items.len() > 1 && !matches!(items[0].value, Value::Table(_)) => {
                let entry = |(item, n): (&Item, usize)| Self { key: format!("{stem}{n}"), ..self.with(item) };
                items.iter().zip(1..).map(entry).collect()
            }
            _ => vec![self],
        }
    }

    fn with(&self, item: &Item) -> Self {
        Self { key: self.key.clone(), span: self.span.clone(), item: item.clone() }
    }

    /// The error for a value that is not what the key takes.
    pub fn expected(&self, what: &str) -> crate::Error {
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
        let number = |value| Expr { span: self.item.span.clone(), form: super::ast::Form::Number(value), depth: 1 };
        match &self.item.value {
            Value::Number(value) => Ok(number(*value)),
            Value::Truth(truth) => Ok(number(f64::from(*truth))),
            Value::Text(text) => parse::formula(&self.item.span.content(text)),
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
    pub fn word<T: Copy>(&self, words: &[(&str, T)]) -> Result<T> {
        let known: Vec<&str> = words.iter().map(|word| word.0).collect();
        let text = self.text().map_err(|_| self.expected(&format!("one of {}", known.join(", "))))?;
        let found = words.iter().find(|word| word.0 == spelling::word(text));
        found.map(|word| word.1).ok_or_else(|| self.item.span.unknown(&self.key, text, &known))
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
