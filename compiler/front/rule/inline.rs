//! Functions and loops. Neither leaves a trace in the graph: a call is inlined, and a loop is unrolled.

use std::collections::HashMap;

use super::ast::{Definitions, Expr, Form, Function, Repeat, Rule, Statement, Table};
use super::expr::{Scope, Value, evaluate, is_built_in};
use super::parse::LIBRARY;
use crate::compiler::front::text::limits;
use crate::compiler::front::text::span::Span;
use crate::compiler::ir::{Graph, Op};
use crate::{Error, ErrorKind, Result};

/// The functions and tables that some code can use, beside the library's.
#[derive(Clone, Default)]
pub struct Visible<'a> {
    /// A function sees only those before it, so none can call itself.
    functions: &'a [Function],
    tables: &'a [Table],
    /// The tables that were passed to the function.
    arguments: HashMap<&'a str, &'a Table>,
    is_in_library: bool,
    /// The deepest expressions of the calls that are open, added up.
    depth: usize,
}

impl<'a> Visible<'a> {
    /// Those of a rule's body.
    pub fn new(Definitions { functions, tables }: &'a Definitions) -> Self {
        Self { functions, tables, ..Self::default() }
    }

    /// A function, and what its own body sees.
    pub(super) fn function(&self, name: &str) -> Option<(&'a Function, Self)> {
        let library = Self { is_in_library: true, ..Self::new(&LIBRARY) };
        [self, &library].into_iter().find_map(|&Self { functions, tables, is_in_library, .. }| {
            let at = functions.iter().position(|function| function.name.text() == name)?;
            Some((&functions[at], Self { functions: &functions[..at], tables, is_in_library, ..Self::default() }))
        })
    }

    pub(super) fn function_names(&self) -> impl Iterator<Item = &'a str> {
        self.functions.iter().chain(&LIBRARY.functions).map(|function| function.name.text())
    }

    fn all_tables(&self) -> impl Iterator<Item = (&'a str, &'a Table)> {
        let defined = self.tables.iter().chain(&LIBRARY.tables).map(|table| (table.name.text(), table));
        self.arguments.clone().into_iter().chain(defined)
    }

    pub(super) fn table(&self, name: &str) -> Option<&'a Table> {
        self.all_tables().find(|(known, _)| *known == name).map(|(_, table)| table)
    }
}

/// Refuses definitions whose names clash.
pub fn check_definitions(Definitions { functions, tables }: &Definitions) -> Result<()> {
    if let Some(Function { name, .. }) = functions.iter().find(|function| is_built_in(function.name.text())) {
        return Err(name.error(format!("`{}` is a function of the language", name.text()), "choose another name"));
    }
    check_distinct(functions.iter().map(|function| &function.name))?;
    check_distinct(tables.iter().map(|table| &table.name))?;
    functions.iter().try_for_each(|function| check_distinct(&function.parameters))
}

/// Refuses a name that occurs twice.
pub fn check_distinct<'a>(names: impl IntoIterator<Item = &'a Span>) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    match names.into_iter().find(|name| !seen.insert(name.text())) {
        Some(name) => Err(name.error(format!("`{}` is declared twice", name.text()), "remove one of the two")),
        None => Ok(()),
    }
}

/// Whether a rule may have one of these names, levels, functions or operators, in itself or in a function that it calls.
pub fn may_use(rule: &Rule, words: &[&str]) -> bool {
    let own =
        rule.body.iter().flat_map(Statement::exprs).chain(rule.definitions.functions.iter().flat_map(Function::exprs));
    let mut exprs: Vec<&Expr> = own.collect();
    let mut calls: Vec<&str> = exprs.iter().flat_map(|expr| expr.calls()).collect();
    for function in LIBRARY.functions.iter().rev() {
        if calls.contains(&function.name.text()) {
            exprs.extend(function.exprs());
            calls.extend(function.exprs().flat_map(Expr::calls));
        }
    }
    let names = exprs.into_iter().flat_map(Expr::names).map(|(name, _)| name);
    let levels = rule.states().flat_map(|state| &state.level).map(Span::text);
    names.chain(levels).chain(calls).any(|word| words.contains(&word))
}

impl<'a> Scope<'a> {
    /// The table that an expression names, unless a value hides it.
    fn table(&self, expr: &Expr) -> Option<&'a Table> {
        let Form::Name(name) = &expr.form else { return None };
        self.visible.table(name).filter(|_| !self.names.contains_key(name))
    }

    /// Lowers a call of a function that is written in the language.
    pub(super) fn inline(
        &self,
        graph: &mut Graph,
        name: &Span,
        operands: &[Expr],
        (function, mut visible): (&'a Function, Visible<'a>),
    ) -> Result<Value> {
        let parameters: Vec<&str> = function.parameters.iter().map(Span::text).collect();
        if operands.len() != parameters.len() {
            let message =
                format!("`{}` is given {} values, and takes {}", name.text(), operands.len(), parameters.len());
            return Err(name.error(message, format!("write `{}({})`", name.text(), parameters.join(", "))));
        }
        visible.depth =
            self.visible.depth + limits::BRACES.most + function.exprs().map(|expr| expr.depth).max().unwrap_or(0);
        limits::DEPTH.check(visible.depth, name)?;
        let mut names = HashMap::new();
        for (parameter, operand) in parameters.into_iter().zip(operands) {
            match self.table(operand) {
                Some(table) => _ = visible.arguments.insert(parameter, table),
                None => _ = names.insert(parameter.to_owned(), self.lower(graph, operand)?),
            }
        }
        let leaves_the_file = visible.is_in_library && !self.visible.is_in_library;
        let mut body = Scope { names, visible, ..self.clone() };
        let result = body.run(graph, &function.body).and_then(|()| body.lower(graph, &function.result));
        result.map_err(|cause| match leaves_the_file {
            true => {
                let call = name.error("in this call of the library's function", "`recipe show functions` prints it");
                Error::new(ErrorKind::Recipe, format!("{cause}\n{call}"))
            }
            false => cause,
        })
    }

    fn run(&mut self, graph: &mut Graph, body: &[Statement]) -> Result<()> {
        body.iter().try_for_each(|statement| match statement {
            Statement::Let(name, expr) => self.lower(graph, expr).map(|value| self.bind(graph, name, value)),
            Statement::Repeat(repeat) => self.repeat(graph, repeat),
            _ => unreachable!("the grammar allows no other statement here"),
        })
    }

    /// Unrolls a loop. A name that it has bound again keeps its last value, and one that is new ends with its round.
    pub fn repeat(&mut self, graph: &mut Graph, Repeat { names, over, body }: &Repeat) -> Result<()> {
        let rows = self.rows(names, over)?;
        let counts = if names.is_empty() { self.counts(graph, over)? } else { vec![rows.len(); self.variants.len()] };
        let most = counts.iter().copied().max().unwrap_or(0);
        limits::REPEATS.check(most, &over.span)?;
        for round in 0..most {
            let (mut inner, first) = (self.clone(), graph.ids().len());
            self.spend(1 + self.names.len(), &over.span)?;
            for (name, value) in names.iter().zip(rows.get(round).into_iter().flatten()) {
                let value = self.broadcast(graph.number(evaluate(value, &[])?));
                inner.names.insert(name.text().to_owned(), value);
            }
            inner.run(graph, body)?;
            let has_total = graph.ids().skip(first).any(|id| matches!(graph[id].op, Op::Total(..)));
            if has_total && counts.iter().any(|&count| count != most) {
                let message = "this count differs between groups, and the loop reduces over `all`";
                return Err(over.span.error(message, "give them the same `const` hyperparameters"));
            }
            for (name, value) in self.names.iter_mut().filter(|(name, _)| names.iter().all(|own| own.text() != *name)) {
                (0..counts.len()).filter(|&n| round < counts[n]).for_each(|n| value[n] = inner.names[name][n]);
            }
        }
        Ok(())
    }

    /// The rows that a loop's names take in turn, if it has names.
    fn rows(&self, names: &[Span], over: &Expr) -> Result<&'a [Vec<Expr>]> {
        let Some(last) = names.last() else { return Ok(&[]) };
        check_distinct(names)?;
        let Some(Table { rows, name }) = self.table(over) else {
            let known: Vec<&str> = self.visible.all_tables().map(|(name, _)| name).collect();
            return Err(over.span.unknown("table", over.span.text(), &known));
        };
        if rows[0].len() != names.len() {
            let message =
                format!("a row of `{}` has {} values, and these are {} names", name.text(), rows[0].len(), names.len());
            return Err(names[0].to(last).error(message, "give a name to each value"));
        }
        Ok(rows)
    }

    /// A loop's count in each variant.
    fn counts(&self, graph: &mut Graph, over: &Expr) -> Result<Vec<usize>> {
        let values = self.lower(graph, over)?;
        let count = |id| match graph.constant(id) {
            Some(count) if count >= 0.0 && count.fract() == 0.0 => Ok(count as usize),
            Some(count) => Err(over.span.error(format!("cannot repeat {count} times"), "a count is a whole number")),
            None => Err(over
                .span
                .error("this count is not known when compiling", "use a number or a `const` hyperparameter")),
        };
        values.iter().map(|value| count(value.id)).collect()
    }
}
