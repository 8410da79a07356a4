//! Places in a user's text, and errors that show them.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use miette::{GraphicalReportHandler, GraphicalTheme, LabeledSpan, NamedSource, SourceCode};

use crate::{Error, ErrorKind};

/// The most bytes in a line that an error shows, and in its message or its hint.
const MAX_SHOWN: usize = 1000;

/// A stretch of a named text.
#[derive(Clone)]
pub struct Span {
    file: Arc<NamedSource<String>>,
    range: Range<usize>,
}

impl Span {
    /// All of a text.
    pub fn file(name: &str, text: &str) -> Self {
        Self { file: Arc::new(NamedSource::new(name, text.to_owned())), range: 0..text.len() }
    }

    /// The text it covers.
    pub fn text(&self) -> &str {
        self.file.inner().get(self.range.clone()).unwrap_or_default()
    }

    /// A part of it, counted from its start.
    pub fn slice(&self, part: Range<usize>) -> Self {
        let offset = |at: usize| (self.range.start + at).min(self.range.end);
        Self { file: self.file.clone(), range: offset(part.start)..offset(part.end) }
    }

    /// From its start to the end of a later span.
    pub fn to(&self, end: &Self) -> Self {
        Self { file: self.file.clone(), range: self.range.start..end.range.end }
    }

    /// Whether both are parts of one text.
    pub fn is_in_file_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.file, &other.file)
    }

    /// Where it lies in a span that holds it, or None if that is of another text.
    pub fn within(&self, outer: &Self) -> Option<Range<usize>> {
        let holds = self.is_in_file_of(outer) && outer.range.start <= self.range.start;
        (holds && self.range.end <= outer.range.end)
            .then(|| self.range.start - outer.range.start..self.range.end - outer.range.start)
    }

    /// Where a TOML string's content stands within it; a text of its own if escapes hide that.
    pub fn content(&self, content: &str) -> Self {
        match self.text().find(content) {
            Some(start) => self.slice(start..start + content.len()),
            None => Self::file(&format!("a string in {}", self.file.name()), content),
        }
    }

    /// An error that shows this place.
    pub fn error(&self, message: impl Into<String>, hint: impl Into<String>) -> Error {
        let (mut text, hint) = (shortened(message.into()), shortened(hint.into()));
        let (before, after) = self.file.inner().split_at(self.file.inner().floor_char_boundary(self.range.start));
        // The report has a line on either side. It cannot pad one to more than 65,535 columns.
        if before.rsplit('\n').take(2).chain(after.split('\n').take(3)).any(|line| line.len() > MAX_SHOWN) {
            let (line, column) = (before.split('\n').count(), before.chars().rev().take_while(|&c| c != '\n').count());
            let place = format!("{}:{line}:{}", self.file.name(), column + 1);
            return Error::new(ErrorKind::Recipe, format!("{text}\n  at {place}\n  help: {hint}"));
        }
        let handler = GraphicalReportHandler::new_themed(GraphicalTheme::none()).with_wrap_lines(false);
        let mut shown = String::new();
        if handler.render_report(&mut shown, &Shown { span: self.clone(), hint }).is_ok() {
            // The report's first line is a bullet for the message, which stands before it instead.
            let lines = shown.lines().skip_while(|line| !line.trim_start().starts_with(",-"));
            lines.for_each(|line| text.extend(["\n", line.trim_end()]));
        }
        Error::new(ErrorKind::Recipe, text.trim_end())
    }

    /// The error for a word that is not one of `known`, with the nearest as its hint.
    pub fn unknown<S: AsRef<str>>(&self, what: &str, word: &str, known: &[S]) -> Error {
        self.error(format!("unknown {what} `{word}`"), suggest(word, known))
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{:?}", self.file.name(), self.range)
    }
}

/// Leaves out the middle of a long text.
fn shortened(mut text: String) -> String {
    if text.len() > MAX_SHOWN {
        let [start, end] = [MAX_SHOWN / 2, text.len() - MAX_SHOWN / 2].map(|at| text.floor_char_boundary(at));
        text.replace_range(start..end, " ... ");
    }
    text
}

/// A hint that names the nearest of the known words, or else all of them.
pub fn suggest<S: AsRef<str>>(word: &str, known: &[S]) -> String {
    let known: Vec<&str> = known.iter().map(AsRef::as_ref).collect();
    let lower = word.to_lowercase();
    // A distance takes time and memory for each pair of letters.
    let distance = |name: &&str| match lower.len().max(name.len()) {
        ..=MAX_SHOWN => strsim::damerau_levenshtein(&lower, name),
        longer => longer,
    };
    match known.iter().map(distance).min() {
        // Of two that are as near, one alone could mislead: `f16` is not meant as `bf16`.
        Some(least) if least <= word.len().div_ceil(3) => {
            let nearest: Vec<&str> = known.iter().copied().filter(|name| distance(name) == least).collect();
            format!("did you mean `{}`?", nearest.join("` or `"))
        }
        _ => format!("the choices are {}", known.join(", ")),
    }
}

#[derive(Debug)]
struct Shown {
    span: Span,
    hint: String,
}

impl fmt::Display for Shown {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ok(())
    }
}

impl std::error::Error for Shown {}

impl miette::Diagnostic for Shown {
    fn help(&self) -> Option<Box<dyn fmt::Display + '_>> {
        Some(Box::new(&self.hint))
    }

    fn source_code(&self) -> Option<&dyn SourceCode> {
        Some(&*self.span.file)
    }

    fn labels(&self) -> Option<Box<dyn Iterator<Item = LabeledSpan> + '_>> {
        // A value of many lines is marked by its first.
        let start = self.span.range.start;
        let length = self.span.text().lines().next().map_or(0, str::len);
        Some(Box::new(std::iter::once(LabeledSpan::underline(start..start + length))))
    }
}
