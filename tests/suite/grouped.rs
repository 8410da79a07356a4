//! The formats with a scale for each group: what their bytes mean, and how they round.

use half::bf16;
use recipe::internal::device::isa::Isa;
use recipe::internal::exec::cpu::{decode_all, encode_all};
use recipe::internal::ir::{DType, EntryType, Format, GROUP, mix};
use recipe::internal::verify::synthetic::random;

/// An array in memory of just its own size, with a guard after each part.
#[derive(PartialEq)]
struct Stored {
    format: Format,
    shape: [usize; 2],
    codes: Vec<u8>,
    scales: Vec<u16>,
}

const GUARD: usize = 64;

impl Stored {
    fn new(isa: Isa, format: Format, values: &[f32], row: usize, key: u32) -> Self {
        let (rows, per_entry) = (values.len() / row, format.encoding().per_entry);
        let mut codes = vec![0xa5; rows * row.div_ceil(per_entry) + GUARD];
        let mut scales = vec![0xa5; rows * row.div_ceil(GROUP) + GUARD];
        // SAFETY: the parts have these sizes.
        unsafe { encode_all(isa, format, [codes.as_mut_ptr() as u64, scales.as_mut_ptr() as u64], values, rows, key) };
        assert!(codes.ends_with(&[0xa5; GUARD]) && scales.ends_with(&[0xa5; GUARD]), "{format} runs over");
        Self { format, shape: [rows, row], codes, scales }
    }

    fn decoded(&self, isa: Isa) -> Vec<f32> {
        let (parts, [rows, row]) = ([self.codes.as_ptr() as u64, self.scales.as_ptr() as u64], self.shape);
        // SAFETY: as above.
        unsafe { decode_all(isa, self.format, parts, rows * row, rows) }
    }

    /// An element, from the definitions in docs/library.md.
    fn value(&self, n: usize) -> f64 {
        let (row, column, length) = (n / self.shape[1], n % self.shape[1], self.shape[1]);
        let scale = bf16::from_bits(self.scales[row * length.div_ceil(GROUP) + column / GROUP]).to_f64();
        let nibble = || self.codes[row * length.div_ceil(2) + column / 2] >> (4 * (column % 2)) & 15;
        let root = |code: f64, most: f64| (code * scale / most).powi(2).copysign(code);
        let float = |code: u8, bits: i32| {
            let (exponent, mantissa) = (i32::from(code >> bits), f64::from(code) / 2_f64.powi(bits) % 1.0);
            scale * if exponent == 0 { mantissa / 64.0 } else { (1.0 + mantissa) * 2_f64.powi(exponent - 7) }
        };
        match self.format {
            Format::Int8 => root((self.codes[n] as i8).into(), 127.0),
            Format::Root8 => root(self.codes[n].into(), 255.0),
            Format::Int4 => root(((nibble() << 4) as i8 >> 4).into(), 7.0),
            Format::Root4 => root(nibble().into(), 15.0),
            Format::Fp8 => float(self.codes[n] & 127, 3).copysign((self.codes[n] as i8).into()),
            Format::UnsignedFp8 => float(self.codes[n], 4),
            other => panic!("{other} has no definition here"),
        }
    }
}

fn formats() -> impl Iterator<Item = Format> {
    Format::all(DType::F32).filter(|format| format.is_grouped())
}

fn is_signed(format: Format) -> bool {
    format.encoding().main == EntryType::I8
}

/// Values that a format takes, whose sizes differ by up to `e^(2 * spread)`.
fn sample(format: Format, count: usize, spread: f32) -> Vec<f32> {
    let sized = random(0, count, 1.0).into_iter().zip(random(1, count, spread)).map(|(x, size)| x * size.exp());
    sized.map(|value| if is_signed(format) { value } else { value.abs() }).collect()
}

#[test]
fn rows_of_any_length_have_the_documented_bytes_on_every_instruction_set() {
    for (format, row) in formats().flat_map(|format| [1, 2, 7, 17, 32, 33, 48, 65, 400, 513, 1100].map(|n| (format, n)))
    {
        let values = sample(format, (3000 / row + 1) * row, 8.0);
        let stored = Stored::new(Isa::PORTABLE, format, &values, row, 5);
        for isa in Isa::all() {
            assert!(Stored::new(isa, format, &values, row, 5) == stored, "{isa} encodes {format} in rows of {row}");
            for (n, found) in stored.decoded(isa).into_iter().enumerate() {
                let error = (f64::from(found) - stored.value(n)).abs();
                assert!(error <= 1e-6 * stored.value(n).abs(), "{isa} decodes {format} in rows of {row}, at {n}");
            }
        }
    }
}

#[test]
fn rounding_is_unbiased_for_each_element() {
    const KEYS: u32 = 4000;
    for format in formats() {
        // A second moment below the least code is rounded up.
        let floor = if is_signed(format) { 0.0 } else { 0.2 };
        let values: Vec<f32> = sample(format, 130, 2.0).iter().map(|value| value + floor).collect();
        let draws: Vec<_> = (0..KEYS).map(|key| Stored::new(Isa::best(), format, &values, 65, mix(1, key))).collect();
        for (n, &value) in values.iter().enumerate() {
            let found = || draws.iter().map(|stored| stored.value(n));
            let gap = found().fold(f64::MIN, f64::max) - found().fold(f64::MAX, f64::min);
            let error = found().sum::<f64>() / f64::from(KEYS) - f64::from(value);
            // Five standard deviations of a fair coin. A value that close to a code may never leave it.
            assert!(
                error.abs() <= (0.04 * gap).max(1e-3 * f64::from(value.abs()) + 1e-4),
                "{format}: {value} is off by {error}"
            );
        }
    }
}

#[test]
fn zero_is_exact_a_positive_second_moment_stays_positive_and_nothing_overflows() {
    for (format, peak) in formats().flat_map(|format| [1e-42, 1e-30, 1.0, 1e30, 3e38].map(|peak| (format, peak))) {
        let values = [0.0, peak, peak * 1e-3, 1e-45];
        for key in 0..50 {
            let found = Stored::new(Isa::best(), format, &values, 4, key).decoded(Isa::best());
            let stays_finite = peak < 1e38 || matches!(format, Format::Fp8 | Format::UnsignedFp8);
            assert!(found[0] == 0.0 && (found[1].is_finite() || !stays_finite), "{format}: {found:?}");
            assert!(is_signed(format) || found[1..].iter().all(|&value| value > 0.0), "{format}: {found:?}");
        }
    }
}

#[test]
fn fp8_has_the_least_scale_that_fits() {
    for (format, most) in [(Format::Fp8, 448_f32), (Format::UnsignedFp8, 496.0)] {
        let stored = Stored::new(Isa::best(), format, &[most, most.next_up(), most / 2.0, 256.0], 1, 0);
        assert_eq!(stored.scales[..4], [1.0, 2.0, 0.5, 1.0].map(|scale| bf16::from_f32(scale).to_bits()));
        assert_eq!([0, 2, 3].map(|n| stored.value(n) as f32), [most, most / 2.0, 256.0]);
    }
}
