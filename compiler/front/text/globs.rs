//! Patterns on parameter names.

use std::collections::HashSet;

use globset::GlobBuilder;

use super::span::Span;
use super::{limits, wildcards};
use crate::Result;

/// Globs that match a whole name in any letter case.
#[derive(Clone, Debug)]
pub struct Globs {
    /// Where the first one was written.
    pub span: Span,
    /// Their text.
    pub patterns: Vec<String>,
    /// Those that are plain names, in lower case. Programs write lists of thousands.
    names: HashSet<String>,
    /// The positions of the others.
    wild: Vec<usize>,
}

impl Globs {
    /// Checks patterns. `span` is blamed if there are none.
    pub fn new(span: &Span, patterns: Vec<(Span, String)>) -> Result<Self> {
        let hint = "a glob is a name with `*`, `?`, `[a-z]` or `{a,b}` in it, such as \"*.bias\"";
        let Some(first) = patterns.first().map(|(span, _)| span.clone()) else {
            return Err(span.error("an empty list of globs matches nothing", hint));
        };
        let (mut names, mut wild) = (HashSet::new(), Vec::new());
        for (n, (span, pattern)) in patterns.iter().enumerate() {
            limits::GLOB_BYTES.check(pattern.len(), span)?;
            if pattern.contains(['*', '?', '[', '{', '}', '\\']) {
                let syntax = GlobBuilder::new(pattern).backslash_escape(true).build();
                syntax.map_err(|error| span.error(format!("bad glob: {}", error.kind()), hint))?;
                wild.push(n);
            } else {
                names.insert(pattern.to_ascii_lowercase());
            }
        }
        Ok(Self { span: first, patterns: patterns.into_iter().map(|(_, pattern)| pattern).collect(), names, wild })
    }

    /// A name that the first glob is likely to match.
    pub fn example(&self) -> String {
        let (mut name, mut rest) = (String::new(), self.patterns[0].chars());
        while let Some(c) = rest.next() {
            let mut until = |end: char| rest.by_ref().take_while(|&c| c != end).collect::<String>();
            match c {
                '*' | '?' => name.push('0'),
                '[' => name.extend(until(']').chars().next().map(|c| if c == '!' || c == '^' { '_' } else { c })),
                '{' => name.extend(until('}').split(',').next()),
                '\\' => name.extend(rest.next()),
                c => name.push(c),
            }
        }
        name
    }

    /// Whether any glob matches any of a parameter's names.
    pub fn matches(&self, names: &[String]) -> bool {
        let is_wild_match = |name: &str| self.wild.iter().any(|&n| wildcards::matches(&self.patterns[n], name));
        names.iter().any(|name| self.names.contains(&name.to_ascii_lowercase()) || is_wild_match(name))
    }
}
