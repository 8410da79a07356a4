//! A rule as it was written.

use std::fmt;

use crate::compiler::front::text::globs::Globs;
use crate::compiler::front::text::span::Span;

/// The hyperparameter that is the length of the run, if it has no other value.
pub const STEPS: &str = "steps";

/// What a rule is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// It assigns `param`.
    Optimizer,
    /// It assigns `grad`.
    Clip,
    /// It assigns `factor`.
    Schedule,
}

impl Kind {
    /// The name that such a rule assigns its result to.
    pub fn result(self) -> &'static str {
        match self {
            Self::Optimizer => "param",
            Self::Clip => "grad",
            Self::Schedule => "factor",
        }
    }
}

/// The keyword, which is also the name of the recipe's table.
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Optimizer => "optimizer",
            Self::Clip => "clip",
            Self::Schedule => "schedule",
        })
    }
}

/// An optimizer, a clip policy or a schedule. A name is the text of its span.
#[derive(Debug)]
pub struct Rule {
    pub kind: Kind,
    pub name: Span,
    /// All of it.
    pub text: Span,
    pub hypers: Vec<Hyper>,
    pub defaults: Vec<NamedDefault>,
    pub body: Vec<Statement>,
    /// Those of its own file.
    pub definitions: Definitions,
}

impl Rule {
    /// The words that its hyperparameters can be. A word's value is its first position here.
    pub fn words(&self) -> impl Iterator<Item = &str> {
        self.hypers.iter().flat_map(|hyper| &hyper.words).map(Span::text)
    }

    /// The value of one of them.
    pub fn word(&self, word: &str) -> Option<f64> {
        self.words().position(|known| known == word).map(|position| position as f64)
    }

    /// Whether a hyperparameter's default follows other hyperparameters.
    pub fn is_derived(&self, hyper: &Hyper) -> bool {
        hyper.default.iter().flat_map(Expr::names).any(|(name, _)| self.hyper(name).is_some())
    }

    /// The position of a hyperparameter.
    pub fn hyper(&self, name: &str) -> Option<usize> {
        self.hypers.iter().position(|hyper| hyper.name.text() == name)
    }

    /// The state that it declares.
    pub fn states(&self) -> impl Iterator<Item = &State> {
        self.body.iter().filter_map(|line| if let Statement::State(state) = line { Some(state) } else { None })
    }

    /// The hyperparameters that have an entry in the settings table.
    pub fn stored_hypers(&self) -> impl Iterator<Item = &Hyper> {
        self.hypers.iter().filter(|hyper| !hyper.is_optional)
    }

    /// The names of its run-level state.
    pub fn run_states(&self) -> impl Iterator<Item = &str> {
        let is_run_level = |state: &&State| state.level.as_ref().is_some_and(|level| level.text() == "run");
        self.states().filter(is_run_level).map(|state| state.name.text())
    }
}

/// `const name = default in [low, high) of steps per run`
#[derive(Debug)]
pub struct Hyper {
    pub name: Span,
    pub is_const: bool,
    /// Whether it is a `const` that shows nowhere while it has its default, so that a rule can gain it without changing
    /// anything that has been stored. These come last.
    pub is_optional: bool,
    pub default: Option<Expr>,
    pub range: Option<Interval>,
    /// The words that it can be, if it is no number.
    pub words: Vec<Span>,
    /// Whether it is a stretch of the run, which a number below 1 gives as a share.
    pub of_steps: bool,
    /// Whether all of its rule's parameters share one value, which run-level state may therefore depend on.
    pub is_per_run: bool,
}

/// The valid values of a hyperparameter.
#[derive(Debug)]
pub struct Interval {
    pub span: Span,
    pub ends: [Expr; 2],
    pub closed: [bool; 2],
}

/// `default key = value for "glob", ...`, or without the globs
#[derive(Debug)]
pub struct NamedDefault {
    pub key: Span,
    pub value: Expr,
    /// None for every parameter.
    pub globs: Option<Globs>,
}

/// The functions and the tables of a file, in order.
#[derive(Debug, Default)]
pub struct Definitions {
    pub functions: Vec<Function>,
    pub tables: Vec<Table>,
}

/// `fn name(parameters) { body return result }`. The body has only `let` and `repeat`.
#[derive(Debug)]
pub struct Function {
    pub name: Span,
    pub parameters: Vec<Span>,
    pub body: Vec<Statement>,
    pub result: Expr,
}

/// `const name = [[a, b], [c, d]]`. Its rows have the same length.
#[derive(Debug)]
pub struct Table {
    pub name: Span,
    pub rows: Vec<Vec<Expr>>,
}

/// `repeat count { body }`, or `repeat names in table { body }`. The body has only `let` and `repeat`.
#[derive(Debug)]
pub struct Repeat {
    pub names: Vec<Span>,
    /// The count or the table.
    pub over: Expr,
    pub body: Vec<Statement>,
}

/// One line of a rule's body.
#[derive(Debug)]
pub enum Statement {
    State(State),
    Let(Span, Expr),
    Assign(Span, Expr),
    Report(Span, Expr),
    Skip(Expr),
    Repeat(Repeat),
}

impl Statement {
    /// Its expressions, with those of the statements within it.
    pub fn exprs(&self) -> Vec<&Expr> {
        match self {
            Self::State(state) => state.start.iter().collect(),
            Self::Let(_, expr) | Self::Assign(_, expr) | Self::Report(_, expr) | Self::Skip(expr) => vec![expr],
            Self::Repeat(repeat) => repeat.body.iter().flat_map(Self::exprs).chain([&repeat.over]).collect(),
        }
    }
}

impl Function {
    /// All of its expressions.
    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        self.body.iter().flat_map(Statement::exprs).chain([&self.result])
    }
}

/// `state name per level nonnegative exact = start`
#[derive(Clone, Debug)]
pub struct State {
    pub name: Span,
    pub level: Option<Span>,
    pub nonnegative: bool,
    pub exact: bool,
    pub start: Option<Expr>,
}

/// An expression, which its span's text spells.
#[derive(Clone, Debug)]
pub struct Expr {
    pub span: Span,
    pub form: Form,
    /// The height of the tree, which the parser bounds.
    pub depth: usize,
}

/// The kinds of expression.
#[derive(Clone, Debug)]
pub enum Form {
    Number(f64),
    Name(String),
    /// A function, an operator or `if`, named by the text of the span.
    Call(Span, Vec<Expr>),
}

impl Expr {
    /// Whether a name occurs in it.
    pub fn mentions(&self, name: &str) -> bool {
        match &self.form {
            Form::Number(_) => false,
            Form::Name(own) => own == name,
            Form::Call(_, operands) => operands.iter().any(|operand| operand.mentions(name)),
        }
    }

    /// Each function and operator that it calls.
    pub fn calls(&self) -> Vec<&str> {
        let Form::Call(function, operands) = &self.form else { return vec![] };
        operands.iter().flat_map(Self::calls).chain([function.text()]).collect()
    }

    /// Each name that occurs in it, with its place.
    pub fn names(&self) -> Vec<(&str, &Span)> {
        match &self.form {
            Form::Number(_) => vec![],
            Form::Name(name) => vec![(name, &self.span)],
            Form::Call(_, operands) => operands.iter().flat_map(Self::names).collect(),
        }
    }
}
