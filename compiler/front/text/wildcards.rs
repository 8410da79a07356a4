//! Matches a glob, whose syntax `globset` has checked, against a name.
//!
//! `globset` would compile each list into automata, which take hundreds of times the memory of their text. This
//! reads the text itself, once, and keeps only the places in the name that it can have reached. So nothing is ever
//! tried twice, and the time is at worst that of the two lengths' product.

/// Whether the glob matches the whole name, with ASCII letters in any case.
pub fn matches(glob: &str, name: &str) -> bool {
    Reader { glob, name, depth: 0 }.sequence(vec![0]).unwrap_or(vec![0]).contains(&name.len())
}

/// Byte offsets into the name, in order.
type Places = Vec<usize>;

struct Reader<'a> {
    /// What is left of it.
    glob: &'a str,
    name: &'a str,
    /// The braces that are open.
    depth: usize,
}

impl<'a> Reader<'a> {
    /// Reads to the end of the glob or of an alternative. One that is empty has no places, and is left out.
    fn sequence(&mut self, mut places: Places) -> Option<Places> {
        let (name, mut is_empty, mut starts_folder) = (self.name, true, true);
        let onwards = |places: &Places| {
            (places.first().copied().unwrap_or(usize::MAX)..=name.len()).filter(|&at| name.is_char_boundary(at))
        };
        while !self.is_at_end() && (self.depth > 0 || !places.is_empty()) {
            if starts_folder && self.eat("**/") {
                places.extend(onwards(&places).skip(1).filter(|&at| name[..at].ends_with('/')));
                places = tidy(places);
            } else if self.eat("{") {
                let Some(ends) = self.alternatives(&places) else { continue };
                (places, starts_folder) = (ends, false);
            } else {
                let has_star = self.glob.starts_with('*');
                self.glob = self.glob.trim_start_matches('*');
                let run = self.run();
                starts_folder = run.ends_with('/');
                // A star that follows reaches from the first place all that it would from the later ones.
                let is_star_next = self.glob.starts_with('*') && !starts_folder;
                let (wanted, end) = (if is_star_next { 1 } else { usize::MAX }, |at| end_of(run, name, at));
                places = match has_star {
                    true => onwards(&places).filter_map(end).take(wanted).collect(),
                    false => places.into_iter().filter_map(end).take(wanted).collect(),
                };
            }
            is_empty = false;
        }
        (!is_empty).then_some(places)
    }

    /// Reads past the closing brace.
    fn alternatives(&mut self, starts: &Places) -> Option<Places> {
        self.depth += 1;
        let mut ends = self.sequence(starts.clone());
        while self.eat(",") {
            if let Some(more) = self.sequence(starts.clone()) {
                ends = Some(tidy([ends.unwrap_or_default(), more].concat()));
            }
        }
        self.eat("}");
        self.depth -= 1;
        ends
    }

    /// Reads a stretch whose parts each match one character.
    fn run(&mut self) -> &'a str {
        let start = self.glob;
        while !self.is_at_end() && !self.glob.starts_with(['*', '{']) {
            self.glob = one(self.glob, ' ').1;
        }
        &start[..start.len() - self.glob.len()]
    }

    fn is_at_end(&self) -> bool {
        self.glob.is_empty() || (self.depth > 0 && self.glob.starts_with([',', '}']))
    }

    fn eat(&mut self, text: &str) -> bool {
        self.glob.strip_prefix(text).map(|rest| self.glob = rest).is_some()
    }
}

fn tidy(mut places: Places) -> Places {
    places.sort();
    places.dedup();
    places
}

/// Where a run ends in the name, if it matches from `start` on.
fn end_of(mut run: &str, name: &str, start: usize) -> Option<usize> {
    let mut rest = name[start..].chars();
    while !run.is_empty() {
        let (true, after) = one(run, rest.next()?) else { return None };
        run = after;
    }
    Some(name.len() - rest.as_str().len())
}

/// Whether a run's first part matches the character, and what follows that part.
fn one(run: &str, found: char) -> (bool, &str) {
    let mut rest = run.chars();
    let wanted = match rest.next() {
        Some('?') => return (true, rest.as_str()),
        Some('[') => return class(rest.as_str(), found),
        Some('\\') => rest.next(),
        plain => plain,
    };
    (wanted.is_some_and(|wanted| wanted.eq_ignore_ascii_case(&found)), rest.as_str())
}

type Test = fn(&char) -> bool;

const NAMED: [(&str, Test); 12] = [
    ("[:alnum:]", char::is_ascii_alphanumeric),
    ("[:alpha:]", char::is_ascii_alphabetic),
    ("[:blank:]", |c| matches!(c, ' ' | '\t')),
    ("[:cntrl:]", char::is_ascii_control),
    ("[:digit:]", char::is_ascii_digit),
    ("[:graph:]", char::is_ascii_graphic),
    ("[:lower:]", char::is_ascii_lowercase),
    ("[:print:]", |c| matches!(c, ' '..='~')),
    ("[:punct:]", char::is_ascii_punctuation),
    ("[:space:]", |c| matches!(c, ' ' | '\t'..='\r')),
    ("[:upper:]", char::is_ascii_uppercase),
    ("[:xdigit:]", char::is_ascii_hexdigit),
];

/// The same for a class, from just after its `[`. A `]` that comes first is a member, and so is a `-` at either end.
fn class(text: &str, found: char) -> (bool, &str) {
    let cases = [found.to_ascii_lowercase(), found.to_ascii_uppercase()];
    let members = text.strip_prefix(['!', '^']);
    let (mut rest, mut is_member) = (members.unwrap_or(text), false);
    loop {
        if let Some((name, test)) = NAMED.iter().find(|(name, _)| rest.starts_with(name)) {
            (rest, is_member) = (&rest[name.len()..], is_member || cases.iter().any(test));
        } else {
            let mut chars = rest.chars();
            let Some(first) = chars.next() else { return (false, rest) };
            let is_range = chars.as_str().starts_with('-') && !chars.as_str().starts_with("-]");
            let last = if is_range { chars.nth(1).unwrap_or(first) } else { first };
            (rest, is_member) = (chars.as_str(), is_member || cases.iter().any(|c| (first..=last).contains(c)));
        }
        if let Some(after) = rest.strip_prefix(']') {
            return (is_member != members.is_some(), after);
        }
    }
}
