//! Patterns on parameter names.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use super::limits;
use super::source::Span;
use crate::Result;

/// Globs that match a whole name in any letter case.
#[derive(Clone, Debug)]
pub struct Globs {
    /// Where the first one was written.
    pub span: Span,
    /// Their text.
    pub patterns: Vec<String>,
    set: GlobSet,
}

impl Globs {
    /// Compiles patterns. `span` is blamed if there are none.
    pub fn new(span: &Span, patterns: Vec<(Span, String)>) -> Result<Self> {
        let hint = "a glob is a name with `*`, `?`, `[a-z]` or `{a,b}` in it, such as \"*.bias\"";
        let Some(first) = patterns.first().map(|(span, _)| span.clone()) else {
            return Err(span.error("an empty list of globs matches nothing", hint));
        };
        let mut set = GlobSetBuilder::new();
        for (span, pattern) in &patterns {
            limits::GLOB_BYTES.check(pattern.len(), span)?;
            let glob = GlobBuilder::new(pattern).case_insensitive(true).build();
            set.add(glob.map_err(|error| span.error(format!("bad glob: {}", error.kind()), hint))?);
        }
        let set = set.build().map_err(|error| first.error(format!("bad glob: {}", error.kind()), hint))?;
        Ok(Self { span: first, patterns: patterns.into_iter().map(|(_, pattern)| pattern).collect(), set })
    }

    /// A name that the first glob is likely to match.
    pub fn example(&self) -> String {
        let (mut name, mut rest) = (String::new(), self.patterns[0].chars());
        while let Some(c) = rest.next() {
            let mut until = |end: char| rest.by_ref().take_while(|&c| c != end).collect::<String>();
            match c {
                '*' | '?' => name.push('0'),
                '[' => name.extend(until(']').chars().next().map(|c| if c == '!' { '_' } else { c })),
                '{' => name.extend(until('}').split(',').next()),
                '\\' => name.extend(rest.next()),
                c => name.push(c),
            }
        }
        name
    }

    /// Whether any glob matches any of a parameter's names.
    pub fn matches(&self, names: &[String]) -> bool {
        names.iter().any(|name| self.set.is_match(name))
    }
}
