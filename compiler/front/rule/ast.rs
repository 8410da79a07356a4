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
}

impl Rule {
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

    /// The names of its run-level state.
    pub fn run_states(&self) -> impl Iterator<Item = &str> {
        let is_run_level = |state: &&State| state.level.as_ref().is_some_and(|level| level.text() == "run");
        self.states().filter(is_run_level).map(|state| state.name.text())
    }
}

/// `const name = default in [low, high) of steps`
#[derive(Debug)]
pub struct Hyper {
    pub name: Span,
    pub is_const: bool,
    pub default: Option<Expr>,
    pub range: Option<Interval>,
    /// Whether it is a stretch of the run, which a number below 1 gives as a share.
    pub of_steps: bool,
}

/// The valid values of a hyperparameter.
#[derive(Debug)]
pub struct Interval {
    pub span: Span,
    pub ends: [Expr; 2],
    pub closed: [bool; 2],
}

/// `default key = value for "glob", ...`
#[derive(Debug)]
pub struct NamedDefault {
    pub key: Span,
    pub value: Expr,
    pub globs: Globs,
}

/// One line of a rule's body.
#[derive(Debug)]
pub enum Statement {
    State(State),
    Let(Span, Expr),
    Assign(Span, Expr),
    Report(Span, Expr),
    Skip(Expr),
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

    /// Each name that occurs in it, with its place.
    pub fn names(&self) -> Vec<(&str, &Span)> {
        match &self.form {
            Form::Number(_) => vec![],
            Form::Name(name) => vec![(name, &self.span)],
            Form::Call(_, operands) => operands.iter().flat_map(Self::names).collect(),
        }
    }
}
