//! What is wrong with a recipe's text before it has a meaning: its size, and its TOML.

use toml_parser::lexer::TokenKind;

use crate::compiler::front::text::span::Span;
use crate::compiler::front::text::{habits, limits};
use crate::{Error, Result};

/// Bounds the tree before it is built, because building and dropping it both recurse.
pub fn check_size(text: &Span) -> Result<()> {
    // The depth at each open bracket, and at the present token. A number's point counts as a level too.
    let (mut open, mut depth, mut values) = (Vec::new(), 0, 0);
    for token in toml_parser::Source::new(text.text()).lex() {
        match token.kind() {
            TokenKind::Dot => depth += 1,
            TokenKind::LeftSquareBracket | TokenKind::LeftCurlyBracket => {
                depth += 1;
                open.push(depth);
            }
            TokenKind::RightSquareBracket | TokenKind::RightCurlyBracket => depth = open.pop().map_or(0, |at| at - 1),
            TokenKind::Comma | TokenKind::Newline => depth = open.last().copied().unwrap_or(0),
            _ => {}
        }
        values +=
            usize::from(matches!(token.kind(), TokenKind::Equals | TokenKind::Comma | TokenKind::LeftSquareBracket));
        let place = text.slice(token.span().start()..token.span().end());
        limits::NESTING.check(depth, &place)?;
        limits::VALUES.check(values, &place)?;
    }
    Ok(())
}

pub fn syntax_error(file: &Span, error: &toml::de::Error) -> Error {
    let span = error.span().unwrap_or(0..0);
    let (before, after) = file.text().split_at(file.text().floor_char_boundary(span.start));
    if let Some((key, value)) = before.rsplit('\n').next().and_then(|line| line.split_once('='))
        && value.trim().parse::<i64>().is_ok()
        && after.starts_with(',')
    {
        return comma_in_number(key.trim(), &file.slice(span.start..span.start + 1));
    }
    let hint = match after.chars().next().filter(|c| !c.is_ascii()) {
        // A no-break space or a curly quote, pasted from a page, looks like the plain one.
        Some(c) => format!("this is the character U+{:04X}; type a plain space, quote or letter", u32::from(c)),
        None => habits::in_toml(before, after)
            .unwrap_or("a recipe is TOML: `[table]` lines, then `key = value` lines, with words in quotes")
            .to_owned(),
    };
    file.slice(span).error(error.message().trim_end(), hint)
}

pub fn comma_in_number(key: &str, place: &Span) -> Error {
    let hint = "write a decimal point, as in 0.5, or group digits as in 1_000";
    place.error(format!("`{key}` has a comma in its number"), hint)
}
