//! The value of a hyperparameter: a number, or a formula of the clock.

use serde_json::{Value, json};

use crate::Result;
use crate::compiler::front::rule::ast::{Expr, Form, Rule, STEPS};
use crate::compiler::front::rule::expr::evaluate;
use crate::compiler::front::rule::parse;
use crate::compiler::front::text::limits;
use crate::compiler::front::text::span::Span;

/// The clock's name.
pub const STEP: &str = "step";

/// The value of one hyperparameter.
#[derive(Clone, Debug)]
pub enum Setting {
    /// A number.
    Value(f64),
    /// An expression of `step` alone, which becomes part of the program.
    Formula(Expr),
    /// Something that needs the length of the run, which is not known yet, and how the recipe wrote it.
    RunLength(Option<Expr>),
}

impl Setting {
    /// The clock itself.
    pub fn clock() -> Self {
        Self::Formula(Expr { span: Span::file(STEP, STEP), form: Form::Name(STEP.to_owned()), depth: 1 })
    }

    /// The number, or what stands in for it in the settings table.
    pub fn number(&self) -> f64 {
        if let Self::Value(value) = self { *value } else { 0.0 }
    }

    /// Its value in the first step, if that is known.
    pub fn first(&self) -> Option<f64> {
        match self {
            Self::Value(value) => Some(*value),
            Self::Formula(formula) => evaluate(formula, &[(STEP, 0.0)]).ok(),
            Self::RunLength(_) => None,
        }
    }

    /// The formula `self < other`, or with `<=`.
    pub fn is_before(&self, other: &Self, or_equal: bool) -> Expr {
        let (sides, operator) = ([self.to_expr(), other.to_expr()], if or_equal { "<=" } else { "<" });
        let text = format!("({}) {operator} ({})", sides[0].span.text(), sides[1].span.text());
        let (depth, operator) = (1 + sides[0].depth.max(sides[1].depth), Span::file("a range", operator));
        Expr { span: Span::file("a range", &text), form: Form::Call(operator, sides.into()), depth }
    }

    pub fn to_expr(&self) -> Expr {
        let Self::Formula(formula) = self else {
            let value = self.number();
            return Expr { span: Span::file("a number", &format!("{value:?}")), form: Form::Number(value), depth: 1 };
        };
        formula.clone()
    }

    pub fn to_json(&self) -> Value {
        match self {
            Self::Value(value) if !value.is_finite() => json!(value.to_string()),
            Self::Value(value) if value.fract() == 0.0 && value.abs() < 1e15 => json!(*value as i64),
            Self::Value(value) => json!(value),
            Self::RunLength(Some(Expr { form: Form::Number(value), .. })) => json!(value),
            Self::Formula(expr) | Self::RunLength(Some(expr)) => json!(expr.span.text()),
            Self::RunLength(None) => Value::Null,
        }
    }
}

/// The names that an expression may use, and their values.
pub struct Known<'a>(pub Vec<(&'a str, Setting)>);

impl Known<'_> {
    fn get(&self, name: &str) -> Option<&Setting> {
        self.0.iter().find(|known| known.0 == name).map(|known| &known.1)
    }

    /// An expression's value. It is a formula if it uses one.
    pub fn setting(&self, expr: &Expr) -> Result<Setting> {
        if let Form::Number(value) = expr.form {
            return Ok(Setting::Value(value));
        }
        let numbers: Vec<(&str, f64)> = self.0.iter().map(|(name, setting)| (*name, setting.number())).collect();
        let value = evaluate(expr, &numbers)?;
        let used: Vec<&Setting> = expr.names().into_iter().filter_map(|(name, _)| self.get(name)).collect();
        Ok(if used.iter().any(|setting| matches!(setting, Setting::RunLength(_))) {
            Setting::RunLength(Some(expr.clone()))
        } else if used.iter().any(|setting| matches!(setting, Setting::Formula(_))) {
            Setting::Formula(self.spelled_out(expr)?)
        } else {
            Setting::Value(value)
        })
    }

    /// The same for a number of steps, where one below 1 is a share of `length`. It never comes out between 0
    /// and 1, so a resolved recipe reads back as itself.
    pub fn stretch(&self, expr: &Expr, length: &Setting) -> Result<Setting> {
        Ok(match (self.setting(expr)?, length) {
            (Setting::Value(value), _) if value <= 0.0 || value >= 1.0 || value.is_nan() => Setting::Value(value),
            (Setting::Value(_), _) if expr.mentions(STEPS) => Setting::Value(1.0),
            (Setting::Value(share), Setting::Value(steps)) => Setting::Value((share * steps).max(1.0)),
            (Setting::Value(_), _) => Setting::RunLength(Some(expr.clone())),
            (setting, _) => setting,
        })
    }

    /// The expression with each name but `step` replaced by its value, so that its text stands alone.
    fn spelled_out(&self, expr: &Expr) -> Result<Expr> {
        let mut names = expr.names();
        names.retain(|&(name, _)| name != STEP && self.get(name).is_some());
        if names.is_empty() {
            return Ok(expr.clone());
        }
        let mut text = expr.span.text().to_owned();
        for (name, span) in names.into_iter().rev() {
            if let (Some(place), Some(setting)) = (span.within(&expr.span), self.get(name)) {
                text.replace_range(place, &format!("({})", setting.to_expr().span.text()));
                limits::RULE_BYTES.check(text.len(), &expr.span)?;
            }
        }
        parse::formula(&Span::file(&format!("`{}`, written out", expr.span.text()), &text))
    }

    /// The default of a `const`, with each test of whether a formula is 0 decided: it is not, whatever its first
    /// values. So `const buffered = momentum != 0` keeps the momentum of a warm-up from 0.
    pub fn switched_on(&self, expr: &Expr, rule: &Rule) -> Expr {
        let Form::Call(function, operands) = &expr.form else { return expr.clone() };
        let is_never_negative = |name: &str| {
            let range = rule.hyper(name).and_then(|n| rule.hypers[n].range.as_ref());
            range.is_some_and(|range| matches!(range.ends[0].form, Form::Number(0.0..)))
        };
        let test = match operands.iter().map(|operand| &operand.form).collect::<Vec<_>>()[..] {
            [Form::Name(name), Form::Number(0.0)] => Some((name, ">")),
            [Form::Number(0.0), Form::Name(name)] => Some((name, "<")),
            _ => None,
        };
        let of_formula = test.filter(|(name, _)| matches!(self.get(name), Some(Setting::Formula(_))));
        let decided = of_formula.and_then(|(name, is_positive)| match function.text() {
            "==" => Some(0.0),
            "!=" => Some(1.0),
            operator => (operator == is_positive && is_never_negative(name)).then_some(1.0),
        });
        let rest =
            || Form::Call(function.clone(), operands.iter().map(|inner| self.switched_on(inner, rule)).collect());
        Expr { span: expr.span.clone(), form: decided.map_or_else(rest, Form::Number), depth: expr.depth }
    }
}
