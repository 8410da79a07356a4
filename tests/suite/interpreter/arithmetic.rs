//! The language's operators, functions and reductions on single items.
//!
//! Each result is the exact one, widened by just those rewrites that `docs/language.md` allows.

use super::range::Range;

/// The rounding of a product whose factors may have been merged, or of a division that may have become one.
const PRODUCT_ERROR: f64 = 3.0 * f32::EPSILON as f64 / 2.0;
/// That of `exp`, `log`, `cos` and powers, in f64 and in f32.
const FUNCTION_ERROR: [f64; 2] = [1e-14, 1e-6];
/// That of a sum in any order, as a share of the sum of its magnitudes.
const SUM_ERROR: f64 = 2e-6;
/// Nothing is promised of factors that may multiply to more than this power of two, or to less than its inverse.
const WIDEST_FACTOR: f64 = 250.0;

/// One item of a value.
#[derive(Clone, Copy, Default)]
pub struct Number {
    pub range: Range,
    /// Whether it may be known when compiling.
    constant: bool,
    /// How many powers of two its coarser factors may come to.
    factors: f64,
}

impl From<Range> for Number {
    fn from(range: Range) -> Self {
        Self { range, ..Self::default() }
    }
}

impl From<f64> for Number {
    fn from(value: f64) -> Self {
        Range::from(value).into()
    }
}

/// An operand, and whether its level is coarser than the result's.
#[derive(Clone, Copy)]
pub struct Operand(pub Number, pub bool);

/// The precision of a result: f32 for elements, and else f64.
#[derive(Clone, Copy)]
pub struct Precision {
    pub is_f32: bool,
}

impl Number {
    pub fn constant(value: f64) -> Self {
        Self { constant: true, ..value.into() }
    }

    pub fn with(self, range: Range) -> Self {
        Self { range, ..self }
    }

    fn may_be_constant_zero(self) -> bool {
        self.constant && self.range.may_be_false()
    }
}

impl Precision {
    fn round(self, range: Range) -> Range {
        if self.is_f32 { range.rounded() } else { range }
    }

    fn approximate(self, range: Range) -> Range {
        if self.is_f32 { range.inexact(FUNCTION_ERROR[1]) } else { range.blurred(FUNCTION_ERROR[0]) }
    }

    pub fn call(self, name: &str, operands: &[Operand]) -> Number {
        let own = |number| Operand(number, false);
        let one = Operand(Number::constant(1.0), true);
        match (name, operands) {
            ("*", &[a, b]) => self.product(a, b, |a, b| a * b),
            ("/", &[a, b]) if b.1 && self.is_f32 => {
                self.call("*", &[a, Operand(b.0.with(b.0.range.map(f64::recip)), true)])
            }
            ("/", &[a, b]) => self.product(Operand(a.0.with(self.round(a.0.range)), false), b, |a, b| a / b),
            ("%", &[a, b]) => {
                let quotient = self.call("/", &[a, b].map(|x| own(x.0.with(self.round(x.0.range)))));
                let whole = own(self.call("floor", &[own(quotient)]));
                self.call("-", &[a, own(self.call("*", &[whole, b]))])
            }
            ("-", &[Operand(a, _)]) => a.with(a.range.map(|a| -a)),
            ("-", &[a, b]) => self.call("+", &[a, Operand(self.call("-", &[b]), b.1)]),
            ("lerp", &[a, b, weight]) => {
                let distance = Operand(self.call("-", &[b, a]), a.1 && b.1);
                self.call("+", &[a, own(self.call("*", &[distance, weight]))])
            }
            ("clamp", &[a, low, high]) => self.call("min", &[own(self.call("max", &[a, low])), high]),
            (">", &[a, b]) => self.call("<", &[b, a]),
            (">=", &[a, b]) => self.call("<=", &[b, a]),
            ("!=", _) => self.call("not", &[own(self.call("==", operands))]),
            ("^" | "**", &[a, Operand(exponent, _)]) if exponent.constant && a.0.constant => {
                let spelled = self.call(name, &[Operand(Number { constant: false, ..a.0 }, a.1), operands[1]]);
                Number { constant: true, ..spelled.with(spelled.range.union(self.plain(name, operands).range)) }
            }
            ("^" | "**", &[a, Operand(exponent, _)]) if exponent.constant => match exponent.range.point() {
                Some(0.5) => self.call("sqrt", &[a]),
                Some(1.0) => a.0,
                Some(2.0) => {
                    let square = self.product(a, a, |a, b| a * b);
                    square.with(square.range.map(f64::abs))
                }
                Some(3.0) => self.call("*", &[own(self.call("*", &[a, a])), a]),
                Some(n @ (-0.5 | -1.0 | -2.0)) => {
                    self.call("/", &[one, own(self.call("^", &[a, Operand(Number::constant(-n), true)]))])
                }
                _ => self.plain(name, operands),
            },
            _ => self.plain(name, operands),
        }
    }

    /// A coarser factor keeps its precision at any size, and a constant 0 removes the other side.
    fn product(self, a: Operand, b: Operand, function: impl Fn(f64, f64) -> f64) -> Number {
        let powers = |Operand(number, is_coarser): Operand| {
            let own = number.range.sizes().filter(|_| is_coarser).map(|size| size.log2().abs()).fold(0.0, f64::max);
            own + if is_coarser { 0.0 } else { number.factors }
        };
        let factors = powers(a) + powers(b);
        let mut range = a.0.range.zip(b.0.range, function);
        if self.is_f32 {
            range = if factors > WIDEST_FACTOR { Range::ANYTHING } else { range.inexact(PRODUCT_ERROR) };
        }
        let vanishes = a.0.may_be_constant_zero() || b.0.may_be_constant_zero();
        if vanishes {
            range = range.with_hull([-0.0, 0.0]);
        }
        Number { range, constant: vanishes || a.0.constant && b.0.constant, factors }
    }

    fn plain(self, name: &str, operands: &[Operand]) -> Number {
        // A condition is true or false before it is rounded.
        let is_condition = |n: usize| matches!(name, "and" | "or") || name == "if" && n == 0;
        let range = |n: usize| {
            let Some(Operand(Number { range, .. }, _)) = operands.get(n) else { return Range::default() };
            if is_condition(n) { *range } else { self.round(*range) }
        };
        let (a, b, c) = (range(0), range(1), range(2));
        let range = match name {
            "+" if a.may_be_negative() || b.may_be_negative() => self.round(a.zip(b, |a, b| a + b)).either_zero(),
            "+" => self.round(a.zip(b, |a, b| a + b)),
            "^" | "**" => self.approximate(a.pow(b)),
            "<" => a.zip(b, |a, b| f64::from(a < b)),
            "<=" => a.zip(b, |a, b| f64::from(a <= b)),
            "==" => a.equals(b),
            "not" => a.map(|a| f64::from(a == 0.0)),
            "and" => a.zip(b, |a, b| f64::from(a != 0.0 && b != 0.0)),
            "or" => a.zip(b, |a, b| f64::from(a != 0.0 || b != 0.0)),
            "if" => {
                let taken = [(a.may_be_true(), b), (a.may_be_false(), c)].into_iter().filter(|side| side.0);
                taken.map(|side| side.1).fold(Range::default(), Range::union)
            }
            "min" => a.zip(b, |a, b| if b < a { b } else { a }),
            "max" => a.zip(b, |a, b| if b > a { b } else { a }),
            "abs" => a.map(f64::abs),
            "bf16" => a.map(|a| half::bf16::from_f32(a as f32).into()),
            "fp16" => a.map(|a| half::f16::from_f32(a as f32).into()),
            "floor" => a.map(f64::floor),
            "sign" => a.map(|a| f64::from(i8::from(a > 0.0) - i8::from(a < 0.0))),
            "sqrt" => self.round(a.map(f64::sqrt)),
            "exp" => self.approximate(a.map(f64::exp)),
            "log" => self.approximate(a.map(f64::ln)),
            "tanh" => self.approximate(a.map(f64::tanh)),
            // The sign of a zero, which the compiler may change, chooses between pi and -pi.
            "atan2" if a.may_be_false() && (b.may_be_false() || b.may_be_negative()) => Range::ANYTHING,
            "atan2" => self.approximate(a.zip(b, f64::atan2)),
            "cos" => a.cos().spread(FUNCTION_ERROR[usize::from(self.is_f32)]),
            _ => panic!("the interpreter has no `{name}`"),
        };
        let constants = operands.iter().filter(|operand| operand.0.constant).count();
        let needed = match name {
            "if" => 2,
            "and" | "or" => 1,
            _ => operands.len(),
        };
        // Factors merge, and leave reductions, through these alone.
        let carried = operands.iter().filter(|operand| !operand.1 && matches!(name, "+" | "abs" | "if"));
        Number { range, constant: constants >= needed, factors: carried.map(|o| o.0.factors).fold(0.0, f64::max) }
    }
}

/// One element of a matrix product. It is summed in f32, and some machines take subnormals as 0.
pub fn dot(terms: &[[Number; 2]]) -> Number {
    let least = f64::from(f32::MIN_POSITIVE);
    let flushed =
        |item: Number| item.range.rounded().union(item.range.map(|a| if a.abs() < least { 0.0 * a } else { a }));
    let products: Vec<Range> = terms.iter().map(|&[a, b]| flushed(a).zip(flushed(b), |a, b| a * b)).collect();
    let size: f64 = products.iter().map(|product| product.pieces().flatten().map(f64::abs).sum::<f64>() / 2.0).sum();
    let sum = products.iter().fold(0.0.into(), |sum: Range, &product| sum.zip(product, |a, b| a + b));
    let range = if size < 1e37 {
        sum.spread(SUM_ERROR * size + terms.len() as f64 * least).either_zero()
    } else {
        Range::ANYTHING
    };
    Number { range, constant: false, factors: terms.iter().flatten().map(|item| item.factors).fold(0.0, f64::max) }
}

pub fn reduce(name: &str, items: &[Number]) -> Number {
    let (ranges, count) = (items.iter().map(|item| item.range), items.len() as f64);
    let factors = items.iter().map(|item| item.factors).fold(0.0, f64::max);
    let add = |sum: Range, item| sum.zip(item, |a, b| a + b);
    let squares = || ranges.clone().map(|item| item.map(|a| a * a)).fold(0.0.into(), add).blurred(SUM_ERROR);
    let sum = || {
        let is_count = factors == 0.0 && ranges.clone().all(|item| matches!(item.point(), Some(0.0 | 1.0)));
        let size: f64 = ranges.clone().map(|item| item.sizes().fold(0.0, f64::max)).sum();
        let sum = ranges.clone().fold(0.0.into(), add);
        if is_count { sum } else { sum.spread(SUM_ERROR * size) }.either_zero()
    };
    let mut range = match name {
        "sum" => sum(),
        "mean" => sum().map(|sum| sum / count),
        "norm" => squares().map(f64::sqrt),
        "rms" => squares().map(|sum| (sum / count).sqrt()),
        _ => {
            let larger = |a: f64, b: f64| if a.is_nan() || a > b.abs() { a } else { b.abs() };
            ranges.clone().fold(0.0.into(), |peak: Range, item| peak.zip(item, larger)).blurred(FUNCTION_ERROR[0])
        }
    };
    // An infinite factor gives NaN with an item of 0, and an infinity with the result.
    if range.contains(f64::NAN) && !items.is_empty() {
        range = range.with_hull([f64::INFINITY]).with_hull([f64::NEG_INFINITY]);
    }
    let is_beyond_f64 = |size: f64| size.log2().abs() > WIDEST_FACTOR;
    if factors > WIDEST_FACTOR || ranges.clone().flat_map(Range::sizes).any(is_beyond_f64) {
        range = Range::ANYTHING;
    }
    Number { range, constant: items.iter().all(|item| item.constant), factors }
}
