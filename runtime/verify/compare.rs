//! Judges whether two synthetic models have taken the same step.

use super::synthetic::SyntheticModel;
use crate::Result;
use crate::compiler::ir::{Array, DType, Format, GROUP, Program, TensorField, Var};

/// The error allowed in a value, as a share of the largest of its kind in the tensor. For weights
/// that is the largest change, so that a wrong update cannot hide behind a large weight.
pub const TOLERANCE: f64 = 1e-5;

/// The same for a tensor whose rule multiplies matrices, in fp32 and in 16 bits. An iteration such as Newton-Schulz's
/// magnifies the last bits of its input a hundredfold, and in 16 bits those decide some of its roundings.
const PRODUCT_TOLERANCES: [f64; 2] = [2e-4, 5e-2];

/// The tolerance for a trained tensor.
pub(crate) fn tolerance(model: &SyntheticModel, variant: usize) -> f64 {
    let products = model.optimizer.compiled.plan.products(variant);
    products.map(|product| PRODUCT_TOLERANCES[usize::from(product.operands != DType::F32)]).fold(TOLERANCE, f64::max)
}

/// How far two synthetic models are apart.
#[derive(Clone, Debug, Default)]
pub struct Difference {
    /// How many values were compared.
    pub values: usize,
    /// How many of them had the same bits, or were both NaN.
    pub identical: usize,
    /// The first that is too far off, in words.
    pub failure: Option<String>,
}

/// The gap between the values that a format can hold near `value`. In a grouped format it is one code at the scale
/// of the value's own group, whose largest size is `peak`.
pub(crate) fn gap(format: Format, value: f64, peak: f64) -> f64 {
    let (dtype, more) = match format {
        Format::Int8 => return code(127.0, value, peak),
        Format::Root8 => return code(255.0, value, peak),
        Format::Int4 => return code(7.0, value, peak),
        Format::Root4 => return code(15.0, value, peak),
        Format::Fp8 => return small_float(3, value, peak),
        Format::UnsignedFp8 => return small_float(4, value, peak),
        Format::Plain(dtype) | Format::Stochastic(dtype) => (dtype, 0),
        Format::Split8(dtype) => (dtype, 8),
        Format::Split16(dtype) => (dtype, 16),
    };
    let (bits, smallest) = match dtype {
        DType::F32 => (23, -126),
        DType::BF16 => (7, -126),
        DType::F16 => (10, -14),
    };
    value.abs().max(2_f64.powi(smallest)) * 2_f64.powi(-(bits + more).min(23))
}

/// Codes up to `most` are evenly spaced roots, and the last stands for the group's scale: see `cpu/codings.rs`.
fn code(most: f64, value: f64, peak: f64) -> f64 {
    // A scale is the root of the peak, rounded up to bf16. That may cost the peak its last codes, and the other
    // synthetic model's rounding may have gone one place further.
    const PLACE: f64 = 1.0 + 1.0 / 128.0;
    let unit = (peak.sqrt() * PLACE * PLACE).max(2_f64.powi(-54)) / most;
    unit * (2.0 * value.abs().sqrt() + unit)
}

/// An 8-bit float has this many bits of mantissa. Its subnormals start 14 powers of two below the group's largest.
fn small_float(mantissa: i32, value: f64, peak: f64) -> f64 {
    let least_normal = (peak * 2_f64.powi(-13)).max(2_f64.powi(-132));
    value.abs().max(least_normal) * 2_f64.powi(-mantissa)
}

fn peak(values: impl Iterator<Item = f64>) -> f64 {
    values.filter(|value| value.is_finite()).fold(0.0, |peak, value| value.abs().max(peak))
}

impl Difference {
    /// Compares the weights, the state and the statistics, given the master weights before the step.
    pub fn add(&mut self, found: &SyntheticModel, expected: &SyntheticModel, before: &[Vec<f32>]) -> Result<()> {
        let [own, other] = [&found.optimizer, &expected.optimizer];
        for (n, (name, pair)) in
            own.compiled.plan.variables.iter().zip(own.variables()?.into_iter().zip(other.variables()?)).enumerate()
        {
            let is_exact = n < Var::NAMES.len() && n != Var::Norm as usize && n != Var::Lr as usize;
            // A rule's own values may be differences of numbers the size of the norm.
            let size =
                if n < Var::NAMES.len() { 0.0 } else { peak([other.variables()?[Var::Norm as usize]].into_iter()) };
            let slack = if is_exact { 0.0 } else { TOLERANCE * (pair.1.abs() + 1e-2 * size) };
            self.values(name.strip_prefix(Program::REPORT).unwrap_or(name), [pair], |_, _| [slack; 2], 0);
        }
        let pairs = |field| Ok::<_, crate::Error>(own.field(field)?.into_iter().zip(other.field(field)?));
        self.values("the update counts", pairs(TensorField::Count)?, |_, _| [0.0; 2], 0);
        self.values("the tensors' norms", pairs(TensorField::Norm)?, |_, norm| [TOLERANCE * norm; 2], 0);
        for (n, tensor) in own.binding.tensors.iter().enumerate() {
            let (at, tolerance) = (tensor.position, tolerance(found, tensor.variant));
            self.weights(found, expected, at, &before[at], tolerance)?;
            for array in &own.arrays(n)[Array::GRAD + 1..] {
                let [found, expected] =
                    [own.state(&tensor.name, &array.name)?, other.state(&tensor.name, &array.name)?];
                let size = peak(expected.iter().map(|&value| value.into()));
                self.array(
                    &format!("{} of `{}`", array.name, tensor.name),
                    [&found, &expected],
                    tensor.spec.row_length(),
                    array.format,
                    tolerance * size,
                );
            }
        }
        Ok(())
    }

    /// Compares one parameter's master weights, within a share of their largest change.
    pub fn weights(
        &mut self,
        found: &SyntheticModel,
        expected: &SyntheticModel,
        at: usize,
        before: &[f32],
        tolerance: f64,
    ) -> Result<()> {
        let tensors = &found.optimizer.binding.tensors;
        let Some(n) = tensors.iter().position(|tensor| tensor.position == at) else {
            return Ok(());
        };
        let exact = expected.optimizer.arrays(n)[Array::PARAM].format;
        let (format, expected) = (found.optimizer.arrays(n)[Array::PARAM].format, expected.masters(at)?);
        let change = peak(expected.iter().zip(before).map(|(&new, &old)| f64::from(new) - f64::from(old)));
        // A baseline keeps f32 masters whatever the recipe says, so it lacks that format's own rounding.
        let rounds_alone = format.is_stochastic() && exact != format;
        let size = peak(expected.iter().map(|&value| value.into()));
        let rounding = if rounds_alone { found.optimizer.calls as f64 * gap(format, size, size) } else { 0.0 };
        self.array(
            &format!("`{}`", tensors[n].name),
            [&found.masters(at)?, &expected],
            tensors[n].spec.row_length(),
            format,
            tolerance * change + rounding,
        );
        Ok(())
    }

    /// Beyond the slack and two f32 roundings, a few values may have fallen on the other side of a
    /// coarser format's own rounding. In a grouped format, that of a scale moves a whole group.
    fn array(&mut self, what: &str, [found, expected]: [&[f32]; 2], row: usize, format: Format, slack: f64) {
        // Each row starts a new group.
        let groups = expected.chunks(row).flat_map(|row| row.chunks(GROUP));
        let peaks: Vec<f64> = groups.map(|group| peak(group.iter().map(|&value| value.into()))).collect();
        let limits = |n: usize, value: f64| {
            let peak = peaks[n / row * row.div_ceil(GROUP) + n % row / GROUP];
            [0.0, gap(format, value, peak)].map(|coarse| slack + 2.0 * gap(Format::F32, value, peak) + coarse)
        };
        let flips = 2 + found.len() / 20 + if format.is_grouped() { GROUP } else { 0 };
        self.values(what, found.iter().zip(expected).map(|(&a, &b)| (a.into(), b.into())), limits, flips);
    }

    /// Each error must be within the first limit, except that `flips` of them may reach the second.
    fn values(
        &mut self,
        what: &str,
        pairs: impl IntoIterator<Item = (f64, f64)>,
        limits: impl Fn(usize, f64) -> [f64; 2],
        mut flips: usize,
    ) {
        for (n, (found, expected)) in pairs.into_iter().enumerate() {
            let identical = found.to_bits() == expected.to_bits() || (found.is_nan() && expected.is_nan());
            self.values += 1;
            self.identical += usize::from(identical);
            let ([near, far], error) = (limits(n, expected), (found - expected).abs());
            if identical || (error.is_finite() && error <= near) {
            } else if error.is_finite() && error <= far && flips > 0 {
                flips -= 1;
            } else {
                self.failure.get_or_insert_with(|| format!("{what}, entry {n}: {found:e} where {expected:e} is right"));
            }
        }
    }
}
