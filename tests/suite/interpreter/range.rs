//! Interval arithmetic in f64: all the values that a number may have, given the rounding that is allowed.

use std::fmt;

/// A set of numbers: one interval of each sign, which tells -0 from 0, and perhaps NaN.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Range {
    /// The least and the greatest magnitude of the positive numbers, and of the negative ones.
    sides: [Option<[f64; 2]>; 2],
    nan: bool,
}

/// A few steps of the smallest f32.
const SUBNORMAL_ERROR: f64 = 4.0 * f32::from_bits(1) as f64;

impl From<f64> for Range {
    fn from(value: f64) -> Self {
        Self::default().with_hull([value])
    }
}

impl Range {
    pub const ANYTHING: Self = Self { sides: [Some([0.0, f64::INFINITY]); 2], nan: true };

    /// With these values, and all that lies between them.
    pub fn with_hull<const N: usize>(mut self, values: [f64; N]) -> Self {
        self.nan |= values.iter().any(|value| value.is_nan());
        let numbers = || values.into_iter().filter(|value| !value.is_nan());
        let (Some(low), Some(high)) = (numbers().min_by(f64::total_cmp), numbers().max_by(f64::total_cmp)) else {
            return self;
        };
        for (side, [near, far]) in self.sides.iter_mut().zip([[low, high], [-high, -low]]) {
            if far.is_sign_positive() {
                let near = if near.is_sign_positive() { near } else { 0.0 };
                *side = Some(side.map_or([near, far], |[least, most]| [least.min(near), most.max(far)]));
            }
        }
        self
    }

    pub fn union(self, other: Self) -> Self {
        other.pieces().fold(self, Self::with_hull)
    }

    /// The two ends of each interval, from below. NaN is an interval of its own.
    pub fn pieces(self) -> impl Iterator<Item = [f64; 2]> {
        let negative = self.sides[1].map(|[least, most]| [-most, -least]);
        [negative, self.sides[0], self.nan.then_some([f64::NAN; 2])].into_iter().flatten()
    }

    /// Applies a function that is monotonic on either side of 0.
    pub fn map(self, function: impl Fn(f64) -> f64) -> Self {
        self.pieces().fold(Self::default(), |result, ends| result.with_hull(ends.map(&function)))
    }

    /// The same for a function of two values, whose extremes and NaNs are then at the corners.
    pub fn zip(self, other: Self, function: impl Fn(f64, f64) -> f64) -> Self {
        let pairs = self.pieces().flat_map(|a| other.pieces().map(move |b| (a, b)));
        pairs.fold(Self::default(), |result, ([a, b], [c, d])| {
            result.with_hull([function(a, c), function(a, d), function(b, c), function(b, d)])
        })
    }

    pub fn equals(self, other: Self) -> Self {
        let meet = self.pieces().any(|[a, b]| other.pieces().any(|[c, d]| a <= d && c <= b));
        let at_corners = self.zip(other, |a, b| f64::from(a == b));
        if meet { at_corners.with_hull([1.0]) } else { at_corners }
    }

    pub fn cos(self) -> Self {
        self.pieces().fold(Self::default(), |result, [low, high]| match high - low {
            width if width < 1.0 => result.with_hull([low.cos() - width, low.cos() + width]),
            _ => result.with_hull([-1.0, 1.0, low.cos(), high.cos()]),
        })
    }

    pub fn pow(self, exponent: Self) -> Self {
        // Between two ends, a negative base may give NaN and either sign, and `1 ^ NaN` is 1.
        let is_whole = exponent.point().is_some_and(|n| n.fract() == 0.0);
        if exponent.nan || self.may_be_negative() && !is_whole { Self::ANYTHING } else { self.zip(exponent, f64::powf) }
    }

    /// With a relative error in each value.
    pub fn blurred(self, error: f64) -> Self {
        let sides = self.sides.map(|side| side.map(|[least, most]| [least * (1.0 - error), most * (1.0 + error)]));
        Self { sides, ..self }
    }

    /// With an absolute error in each finite value.
    pub fn spread(self, error: f64) -> Self {
        self.pieces().fold(self, |result, [low, high]| {
            let moved = |end: f64, by: f64| if end.is_finite() { end + by } else { end };
            result.with_hull([moved(low, -error), moved(high, error)])
        })
    }

    /// Each value, whether or not it is rounded to f32.
    pub fn rounded(self) -> Self {
        self.union(self.as_f32())
    }

    pub fn as_f32(self) -> Self {
        self.map(|value| f64::from(value as f32))
    }

    /// With the error of an f32 operation that is not exactly rounded, which a subnormal has in its last places.
    pub fn inexact(self, error: f64) -> Self {
        let widen = |[least, most]: [f64; 2]| {
            if most == 0.0 { [0.0; 2] } else { [(least - SUBNORMAL_ERROR).max(0.0), most + SUBNORMAL_ERROR] }
        };
        Self { sides: self.blurred(error).sides.map(|side| side.map(widen)), ..self }.rounded()
    }

    /// With both zeros, if it has one.
    pub fn either_zero(self) -> Self {
        if self.may_be_false() { self.with_hull([-0.0, 0.0]) } else { self }
    }

    pub fn contains(self, value: f64) -> bool {
        if value.is_nan() { self.nan } else { self.pieces().any(|[low, high]| low <= value && value <= high) }
    }

    pub fn may_be_false(self) -> bool {
        self.contains(0.0)
    }

    pub fn may_be_true(self) -> bool {
        self.pieces().flatten().any(|end| end != 0.0)
    }

    pub fn may_be_negative(self) -> bool {
        self.sides[1].is_some()
    }

    /// Its one value, if it has no other.
    pub fn point(self) -> Option<f64> {
        let first = self.pieces().next()?[0];
        self.pieces().flatten().all(|end| end == first).then_some(first)
    }

    /// The magnitudes of its ends that are neither 0 nor infinite.
    pub fn sizes(self) -> impl Iterator<Item = f64> {
        self.sides.into_iter().flatten().flatten().filter(|size| *size > 0.0 && size.is_finite())
    }

    /// Whether it is finite, and narrow enough to tell a right value from a wrong one.
    pub fn is_tight(self) -> bool {
        let ends = || self.pieces().flatten();
        let (low, high) = (ends().fold(f64::INFINITY, f64::min), ends().fold(f64::NEG_INFINITY, f64::max));
        ends().all(f64::is_finite) && high - low <= 1e-4 * high.abs()
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let piece = |[low, high]: [f64; 2]| if low < high { format!("{low:e}..{high:e}") } else { format!("{low:e}") };
        f.write_str(&self.pieces().map(piece).collect::<Vec<_>>().join(" or "))
    }
}

#[test]
fn a_range_holds_every_result_of_its_members() {
    let (inf, nan) = (f64::INFINITY, f64::NAN);
    let values = [-inf, -3.0, -0.5, -0.0, 0.0, 1e-300, 1.0, 2.0, 1e300, inf, nan];
    let ranges = (0..values.len()).flat_map(|low| (low..values.len().min(low + 4)).map(move |high| (low, high)));
    let ranges: Vec<&[f64]> = ranges.map(|(low, high)| &values[low..=high]).collect();
    let hull = |members: &[f64]| members.iter().fold(Range::default(), |range, &x| range.with_hull([members[0], x]));
    let functions: [fn(f64, f64) -> f64; 4] = [|a, b| a + b, |a, b| a * b, |a, b| a / b, |a, b| f64::from(a < b)];
    for (left, right) in ranges.iter().flat_map(|left| ranges.iter().map(move |right| (left, right))) {
        let (x, y) = (hull(left), hull(right));
        for (&a, &b) in left.iter().flat_map(|a| right.iter().map(move |b| (a, b))) {
            assert!(functions.iter().all(|function| x.zip(y, function).contains(function(a, b))), "{a} and {b}");
            assert!(x.equals(y).contains(f64::from(a == b)) && x.pow(y).contains(a.powf(b)), "{a} and {b}");
            assert!(x.cos().contains(a.cos()), "{a}");
        }
    }
    let third = Range::from(1.0).zip(3.0.into(), |a, b| a / b).rounded();
    assert!(third.is_tight() && third.contains((1.0_f32 / 3.0).into()) && !third.contains(0.333_333_4));
    assert_eq!(Range::from(1.0).zip(Range::from(0.0).either_zero(), |a, b| a / b).to_string(), "-inf or inf");
}
