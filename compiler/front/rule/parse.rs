//! From a rule's text to its [`ast`](super::ast).

use std::sync::LazyLock;

use pest::Parser;
use pest::error::{ErrorVariant, InputLocation};
use pest::iterators::{Pair, Pairs};
use pest::pratt_parser::{Assoc, Op, PrattParser};

use self::grammar::{Grammar, Rule as Token};
use super::ast::{
    Definitions, Expr, Form, Function, Hyper, Interval, Kind, NamedDefault, Repeat, Rule, State, Statement, Table,
};
use crate::Result;
use crate::compiler::front::text::globs::Globs;
use crate::compiler::front::text::span::Span;
use crate::compiler::front::text::{habits, library, limits};

mod grammar {
    #[derive(pest_derive::Parser)]
    #[grammar = "grammar/rule.pest"]
    pub struct Grammar;
}

const OPERANDS: [Token; 6] = [Token::number, Token::truth, Token::choice, Token::call, Token::name, Token::nested];

static PRECEDENCE: LazyLock<PrattParser<Token>> = LazyLock::new(|| {
    let left = |token| Op::infix(token, Assoc::Left);
    PrattParser::new()
        .op(left(Token::or))
        .op(left(Token::and))
        .op(Op::prefix(Token::not))
        .op(left(Token::compare))
        .op(left(Token::add) | left(Token::subtract))
        .op(left(Token::multiply) | left(Token::divide) | left(Token::modulo) | left(Token::product))
        .op(Op::prefix(Token::negate))
        .op(Op::infix(Token::power, Assoc::Right))
        .op(Op::postfix(Token::transpose))
});

/// The library's functions and tables, which every rule can use.
pub static LIBRARY: LazyLock<Definitions> = LazyLock::new(|| {
    let text = Span::file("functions.rule", library::functions().text);
    let reader = Reader(&text);
    reader.tokens(Token::library).and_then(|tokens| reader.definitions(tokens)).expect("the library is tested")
});

/// Parses a whole rule.
pub fn rule(text: &Span) -> Result<Rule> {
    let reader = Reader(text);
    let tokens = reader.tokens(Token::file)?;
    reader.check_counts(&tokens)?;
    let (name, hypers, defaults, definitions) = (text.clone(), vec![], vec![], reader.definitions(tokens.clone())?);
    let mut rule =
        Rule { kind: Kind::Optimizer, name, text: text.clone(), hypers, defaults, body: vec![], definitions };
    for pair in tokens {
        match pair.as_rule() {
            Token::kind if pair.as_str() == "clip" => rule.kind = Kind::Clip,
            Token::kind if pair.as_str() == "schedule" => rule.kind = Kind::Schedule,
            Token::name => rule.name = reader.span(&pair),
            Token::hyper => rule.hypers.push(reader.hyper(&pair)?),
            Token::default => rule.defaults.push(reader.default(&pair)?),
            Token::state => rule.body.extend(reader.states(&pair)?),
            Token::binding | Token::repeat => rule.body.push(reader.local(&pair)?),
            Token::assign => rule.body.push(Statement::Assign(reader.name(&pair), reader.value(&pair)?)),
            Token::report => rule.body.push(Statement::Report(reader.name(&pair), reader.value(&pair)?)),
            Token::skip => rule.body.push(Statement::Skip(reader.value(&pair)?)),
            _ => {}
        }
    }
    Ok(rule)
}

/// Parses an expression that stands alone, such as `2^15` in a recipe.
pub fn formula(text: &Span) -> Result<Expr> {
    let reader = Reader(text);
    let mut tokens = reader.tokens(Token::formula)?;
    reader.check_counts(&tokens)?;
    reader.expr(tokens.next().expect("the grammar requires an expression"))
}

/// Whether two rules' texts differ in comments and layout at most.
pub fn same_code(a: &str, b: &str) -> bool {
    let code = |text: &str| -> String {
        let mut code = String::new();
        for line in text.split(['\n', '\r']) {
            let mut in_glob = false;
            for c in line.chars() {
                match c {
                    '#' if !in_glob => break,
                    ' ' | '\t' | '\u{feff}' if !in_glob => {}
                    c => code.push(c),
                }
                in_glob ^= c == '"';
            }
        }
        code
    };
    code(a) == code(b)
}

fn children<'a>(pair: &Pair<'a, Token>, token: Token) -> impl Iterator<Item = Pair<'a, Token>> + use<'a> {
    pair.clone().into_inner().filter(move |child| child.as_rule() == token)
}

fn required<'a>(pair: &Pair<'a, Token>, token: Token) -> Pair<'a, Token> {
    children(pair, token).next().expect("the grammar requires it")
}

/// Turns the tokens of one text into syntax.
struct Reader<'a>(&'a Span);

impl<'a> Reader<'a> {
    fn tokens(&self, start: Token) -> Result<Pairs<'a, Token>> {
        self.check_size()?;
        Grammar::parse(start, self.0.text()).map_err(|error| {
            let (InputLocation::Pos(at) | InputLocation::Span((at, _))) = error.location;
            let rest = &self.0.text()[at..];
            let word = rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(rest.len());
            let found = &rest[..word.max(rest.chars().next().map_or(0, char::len_utf8))];
            let mut expected: Vec<&str> = Vec::new();
            if let ErrorVariant::ParsingError { positives, .. } = error.variant {
                for word in positives.into_iter().map(describe) {
                    if !expected.contains(&word) {
                        expected.push(word);
                    }
                }
            }
            let message =
                if found.is_empty() { "the text ends too soon".into() } else { format!("unexpected `{found}`") };
            let habit = habits::in_syntax(&self.0.text()[..at], rest, &expected);
            self.0
                .slice(at..at + found.len())
                .error(message, habit.unwrap_or(format!("expected {}", expected.join(" or "))))
        })
    }

    fn check_size(&self) -> Result<()> {
        let text = self.0.text();
        limits::RULE_BYTES.check(text.len(), self.0)?;
        let (mut open, mut choices, mut braces) = (0_usize, 0, 0_usize);
        // A `#` inside a glob starts no comment, so only whole lines of comment are passed over.
        for line in text.split(['\n', '\r']).filter(|line| !line.trim_start().starts_with('#')) {
            choices += line.split(|c: char| !c.is_ascii_alphanumeric()).filter(|&word| word == "if").count();
            let mut in_comment = false;
            for c in line.chars() {
                in_comment |= c == '#';
                open =
                    (open + usize::from(c == '(')).saturating_sub(usize::from(!in_comment && matches!(c, ')' | ']')));
                limits::PARENTHESES.check(open, self.0)?;
            }
            // Every other part of a line is a glob, up to the comment.
            let parts: Vec<&str> = line.split('"').step_by(2).collect();
            for c in parts.into_iter().flat_map(str::chars).take_while(|&c| c != '#') {
                braces = (braces + usize::from(c == '{')).saturating_sub(usize::from(c == '}'));
                limits::BRACES.check(braces, self.0)?;
            }
        }
        limits::CHOICES.check(choices, self.0)
    }

    /// Counts a state's start once for each of its names, as the syntax will hold it.
    fn check_counts(&self, tokens: &Pairs<'_, Token>) -> Result<()> {
        let mut declared = [
            (Token::hyper, limits::HYPERS, 0),
            (Token::state, limits::STATES, 0),
            (Token::report, limits::REPORTS, 0),
            (Token::default, limits::DEFAULTS, 0),
        ];
        let mut terms = 0;
        for pair in tokens.clone() {
            let copies = if pair.as_rule() == Token::state { children(&pair, Token::comma).count() + 1 } else { 1 };
            if let Some((_, limit, count)) = declared.iter_mut().find(|entry| entry.0 == pair.as_rule()) {
                *count += copies;
                limit.check(*count, &self.span(&pair))?;
            }
            let expressions = Pairs::single(pair.clone()).flatten().filter(|inner| inner.as_rule() == Token::expr);
            let parts = expressions.flat_map(Pair::into_inner).filter(|part| part.as_rule() != Token::nested);
            terms += copies * parts.count();
            limits::TERMS.check(terms, &self.span(&pair))?;
        }
        Ok(())
    }

    fn span(&self, pair: &Pair<'_, Token>) -> Span {
        let start = pair.as_span().start();
        self.0.slice(start..start + pair.as_str().trim_end().len())
    }

    fn name(&self, pair: &Pair<'_, Token>) -> Span {
        self.span(&required(pair, Token::name))
    }

    fn value(&self, pair: &Pair<'_, Token>) -> Result<Expr> {
        self.expr(required(pair, Token::expr))
    }

    fn names(&self, pair: &Pair<'_, Token>) -> Vec<Span> {
        children(pair, Token::name).map(|name| self.span(&name)).collect()
    }

    fn definitions(&self, tokens: Pairs<'_, Token>) -> Result<Definitions> {
        let mut definitions = Definitions::default();
        for pair in tokens {
            match pair.as_rule() {
                Token::function => {
                    let (name, parameters) = (self.name(&pair), self.names(&pair).split_off(1));
                    let (body, result) = (self.locals(&pair)?, self.value(&pair)?);
                    definitions.functions.push(Function { name, parameters, body, result });
                }
                Token::table => definitions.tables.push(self.table(&pair)?),
                _ => {}
            }
        }
        Ok(definitions)
    }

    fn table(&self, pair: &Pair<'_, Token>) -> Result<Table> {
        let mut rows: Vec<Vec<Expr>> = Vec::new();
        for entry in children(pair, Token::entry) {
            rows.push(self.values(&entry)?);
            let [first, own] = [0, rows.len() - 1].map(|row| rows[row].len());
            if own != first {
                let message = format!("this row has {own} values, and the table's first has {first}");
                return Err(self.span(&entry).error(message, "give every row as many"));
            }
        }
        Ok(Table { name: self.name(pair), rows })
    }

    /// A `let` or a `repeat`.
    fn local(&self, pair: &Pair<'_, Token>) -> Result<Statement> {
        Ok(match pair.as_rule() {
            Token::repeat => {
                Statement::Repeat(Repeat { names: self.names(pair), over: self.value(pair)?, body: self.locals(pair)? })
            }
            _ => Statement::Let(self.name(pair), self.value(pair)?),
        })
    }

    fn locals(&self, pair: &Pair<'_, Token>) -> Result<Vec<Statement>> {
        let locals =
            pair.clone().into_inner().filter(|child| matches!(child.as_rule(), Token::binding | Token::repeat));
        locals.map(|child| self.local(&child)).collect()
    }

    fn values(&self, pair: &Pair<'_, Token>) -> Result<Vec<Expr>> {
        children(pair, Token::expr).map(|child| self.expr(child)).collect()
    }

    fn hyper(&self, pair: &Pair<'_, Token>) -> Result<Hyper> {
        let range = children(pair, Token::range).next().map(|range| {
            let ends = self.values(&range)?.try_into().expect("the grammar requires two ends");
            let closed = [range.as_str().starts_with('['), range.as_str().ends_with(']')];
            Ok(Interval { span: self.span(&range), ends, closed })
        });
        let is_optional = children(pair, Token::optional).next().is_some();
        Ok(Hyper {
            name: self.name(pair),
            is_const: is_optional || children(pair, Token::const_).next().is_some(),
            is_optional,
            default: self.values(pair)?.pop(),
            range: range.transpose()?,
            words: children(pair, Token::words).flat_map(|words| self.names(&words)).collect(),
            of_steps: children(pair, Token::of_steps).next().is_some(),
            is_per_run: children(pair, Token::per_run).next().is_some(),
        })
    }

    fn default(&self, pair: &Pair<'_, Token>) -> Result<NamedDefault> {
        let globs = children(pair, Token::glob).map(|glob| (self.span(&glob), glob.as_str().trim_matches('"').into()));
        let key = self.name(pair);
        let globs = children(pair, Token::for_).next().map(|_| Globs::new(&key, globs.collect()));
        Ok(NamedDefault { globs: globs.transpose()?, value: self.value(pair)?, key })
    }

    fn states(&self, pair: &Pair<'_, Token>) -> Result<Vec<Statement>> {
        let mut names = self.names(pair);
        let level = children(pair, Token::per_).next().and_then(|_| names.pop());
        let marked = |mark| children(pair, Token::mark).any(|found| found.as_str() == mark);
        let (nonnegative, exact, start) = (marked("nonnegative"), marked("exact"), self.values(pair)?.pop());
        let state = |name| State { name, level: level.clone(), nonnegative, exact, start: start.clone() };
        Ok(names.into_iter().map(state).map(Statement::State).collect())
    }

    fn expr(&self, pair: Pair<'_, Token>) -> Result<Expr> {
        let parts: Vec<_> = pair.clone().into_inner().collect();
        limits::DEPTH.check(parts.len().div_ceil(2), &self.span(&pair))?;
        // The operands come first, so that the recursion into them does not add to that over the operators.
        let operands = parts.iter().filter(|part| OPERANDS.contains(&part.as_rule()));
        let mut operands = operands.map(|part| self.operand(part.clone())).collect::<Result<Vec<_>>>()?.into_iter();
        PRECEDENCE
            .map_primary(|_| Ok(operands.next().expect("the parser takes each operand once, in order")))
            .map_prefix(|op, operand| {
                let (op, operand) = (self.span(&op), operand?);
                call(op.to(&operand.span), op, vec![operand])
            })
            .map_postfix(|operand, op| {
                let (op, operand) = (self.span(&op), operand?);
                call(operand.span.to(&op), op, vec![operand])
            })
            .map_infix(|left, op, right| {
                let (left, right, span) = (left?, right?, self.span(&op));
                // Parentheses around a comparison make its span start before its first operand's.
                let chained = matches!(&left.form, Form::Call(inner, sides)
                    if ["<", "<=", ">", ">=", "==", "!="].contains(&inner.text())
                        && sides[0].span.within(&left.span).is_some_and(|side| side.start == 0));
                if op.as_rule() == Token::compare && chained {
                    return Err(span.error("comparisons do not chain", "write `a < b and b < c`"));
                }
                call(left.span.to(&right.span), span, vec![left, right])
            })
            .parse(parts.into_iter())
    }

    fn operand(&self, pair: Pair<'_, Token>) -> Result<Expr> {
        let span = self.span(&pair);
        let form = match pair.as_rule() {
            Token::number => Form::Number(pair.as_str().replace('_', "").parse().expect("the grammar's numbers parse")),
            Token::truth => Form::Number(f64::from(pair.as_str() == "true")),
            Token::name => Form::Name(pair.as_str().into()),
            Token::call => return call(span, self.name(&pair), self.values(&pair)?),
            Token::choice => {
                return call(span, self.span(&required(&pair, Token::if_)), self.values(&pair)?);
            }
            _ => return Ok(Expr { span, ..self.value(&pair)? }),
        };
        Ok(Expr { span, form, depth: 1 })
    }
}

fn call(span: Span, function: Span, operands: Vec<Expr>) -> Result<Expr> {
    let depth = 1 + operands.iter().map(|operand| operand.depth).max().unwrap_or(0);
    limits::DEPTH.check(depth, &span)?;
    Ok(Expr { span, form: Form::Call(function, operands), depth })
}

/// What an error calls a token that could have come next.
fn describe(token: Token) -> &'static str {
    match token {
        Token::kind | Token::function | Token::table | Token::fn_ => "`optimizer`, `clip` or `schedule`",
        Token::name | Token::hyper | Token::const_ | Token::optional => "a name",
        Token::state | Token::binding | Token::report | Token::skip | Token::default | Token::assign => "a statement",
        Token::state_ | Token::let_ | Token::report_ | Token::skip_ | Token::default_ => "a statement",
        Token::power | Token::add | Token::subtract | Token::multiply | Token::divide => "an operator",
        Token::compare | Token::and | Token::or | Token::modulo | Token::product | Token::transpose => "an operator",
        Token::repeat | Token::repeat_ => "a statement",
        Token::return_ => "`return`",
        Token::words => "words such as `{a, b}`",
        Token::range | Token::lower => "a range such as `[0, 1)`",
        Token::upper => "`]` or `)`",
        Token::mark => "`nonnegative` or `exact`",
        Token::glob => "a glob in double quotes",
        Token::begin => "`{`",
        Token::end => "`}`",
        Token::close => "`)`",
        Token::comma => "`,`",
        Token::equals => "`=`",
        Token::then_ => "`then`",
        Token::else_ => "`else`",
        Token::for_ => "`for`",
        Token::in_ => "`in`",
        Token::of_steps => "`of steps`",
        Token::per_run => "`per run`",
        Token::per_ => "`per`",
        Token::EOI => "nothing more",
        _ => "a value",
    }
}
