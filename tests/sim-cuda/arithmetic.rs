//! Instructions that compute one register from others, each built once as a function over a whole warp.

use crate::float::{Exact, Format, Rounding};
use crate::kernel::{Row, lanes};
use crate::opcode::{Opcode, Type};

/// Computes from four source rows at least the lanes that the mask names.
type Run = dyn Fn([&Row; 4], u32, &mut Row) + Send + Sync;

pub struct Function {
    pub arity: usize,
    pub run: Box<Run>,
}

fn function(arity: usize, lane: impl Fn(u64, u64, u64, u64) -> u64 + Send + Sync + 'static) -> Function {
    let run = move |[a, b, c, d]: [&Row; 4], mask: u32, out: &mut Row| {
        if mask == u32::MAX {
            (0..32).for_each(|i| out[i] = lane(a[i], b[i], c[i], d[i]));
        } else {
            lanes(mask).for_each(|i| out[i] = lane(a[i], b[i], c[i], d[i]));
        }
    };
    Function { arity, run: Box::new(run) }
}

pub fn unary(lane: impl Fn(u64) -> u64 + Send + Sync + 'static) -> Function {
    function(1, move |a, _, _, _| lane(a))
}

pub fn binary(lane: impl Fn(u64, u64) -> u64 + Send + Sync + 'static) -> Function {
    function(2, move |a, b, _, _| lane(a, b))
}

fn ternary(lane: impl Fn(u64, u64, u64) -> u64 + Send + Sync + 'static) -> Function {
    function(3, move |a, b, c, _| lane(a, b, c))
}

/// The function of an opcode and the type of its sources, or nothing if the opcode is unknown.
pub fn build(opcode: &mut Opcode) -> Option<(Function, Type)> {
    if opcode.name == "cvt" {
        return convert(opcode);
    }
    let ty = opcode.ty()?;
    let function = match (opcode.name, ty.float) {
        ("mov", _) => unary(|a| a),
        ("selp", _) => ternary(|a, b, p| if p & 1 != 0 { a } else { b }),
        ("setp", _) => compare(opcode, ty)?,
        (_, None) => integer(opcode, ty).or_else(|| bitwise(opcode, ty))?,
        (_, Some(format @ (Format::F32 | Format::F64))) => {
            let (ftz, sat) = (opcode.flag("ftz"), opcode.flag("sat"));
            let function = float(opcode, format, ftz)?;
            let result = (opcode.name != "testp").then_some(format);
            adjusted(function, ftz.then_some(format), result.filter(|_| ftz), result.filter(|_| sat))
        }
        _ => return None,
    };
    Some((function, ty))
}

/// `mov` from a list of `count` equal parts.
pub fn pack(ty: Type, count: usize) -> Function {
    let bits = ty.bits / count as u32;
    let mask = u64::MAX >> (64 - bits);
    function(count, move |a, b, c, d| [d, c, b, a][4 - count..].iter().fold(0, |all, part| all << bits | part & mask))
}

/// The result (or the carry out, if `carry`) of `add.cc`, `subc`, `madc` and their like. The carry in is last.
pub fn extended(name: &str, high: bool, ty: Type, carry: bool) -> Function {
    let unsigned = move |x: u64| i128::from(x & ty.mask());
    let part = move |sum: i128| if carry { (sum >> ty.bits) as u64 & 1 } else { sum as u64 };
    match &name[..3] {
        "add" => ternary(move |a, b, carry| part(unsigned(a) + unsigned(b) + unsigned(carry))),
        "sub" => ternary(move |a, b, borrow| part(unsigned(a) - unsigned(b) - unsigned(borrow))),
        _ => function(4, move |a, b, c, carry| {
            let product = if high { high_product(ty, a, b) } else { a.wrapping_mul(b) };
            part(unsigned(product) + unsigned(c) + unsigned(carry))
        }),
    }
}

/// The new value that `atom` and `red` make from the old one and their operands.
pub fn atomic(opcode: &mut Opcode, ty: Type) -> Option<Function> {
    Some(match opcode.choice("add min max and or xor exch cas inc dec")? {
        "exch" => binary(|_, b| b),
        "cas" => ternary(move |old, b, c| if ty.extend(old) == ty.extend(b) { c } else { old }),
        "inc" => binary(move |old, b| if ty.value(old) >= ty.value(b) { 0 } else { old + 1 }),
        "dec" => binary(move |old, b| if old == 0 || ty.value(old) > ty.value(b) { b } else { old - 1 }),
        name => {
            let mut plain = Opcode { name, modifiers: Vec::new() };
            match ty.float {
                None => integer(&mut plain, ty).or_else(|| bitwise(&mut plain, ty))?,
                Some(Format::F32) => adjusted(float(&mut plain, Format::F32, true)?, ty.float, ty.float, None),
                Some(format) => float(&mut plain, format, false)?,
            }
        }
    })
}

fn high_product(ty: Type, a: u64, b: u64) -> u64 {
    (ty.value(a).wrapping_mul(ty.value(b)) >> ty.bits) as u64
}

fn integer(opcode: &mut Opcode, ty: Type) -> Option<Function> {
    let less = move |a, b| (a ^ ty.sign) & ty.mask() < (b ^ ty.sign) & ty.mask();
    Some(match opcode.name {
        "add" => binary(u64::wrapping_add),
        "sub" => binary(u64::wrapping_sub),
        "mul" | "mad" => {
            // A source that an instruction does not have reads as zero.
            let multiply_add = match opcode.choice("lo hi wide")? {
                "lo" => ternary(|a, b, c| a.wrapping_mul(b).wrapping_add(c)),
                "hi" => ternary(move |a, b, c| high_product(ty, a, b).wrapping_add(c)),
                _ => ternary(move |a, b, c| ty.extend(a).wrapping_mul(ty.extend(b)).wrapping_add(c)),
            };
            Function { arity: if opcode.name == "mul" { 2 } else { 3 }, ..multiply_add }
        }
        // Division by zero gives an unspecified value, not a trap.
        "div" => binary(move |a, b| ty.value(a).checked_div(ty.value(b)).unwrap_or(-1) as u64),
        "rem" => binary(move |a, b| ty.value(a).checked_rem(ty.value(b)).unwrap_or(-1) as u64),
        "neg" => unary(u64::wrapping_neg),
        "abs" => unary(move |a| ty.value(a).unsigned_abs() as u64),
        "min" => binary(move |a, b| if less(a, b) { a } else { b }),
        "max" => binary(move |a, b| if less(a, b) { b } else { a }),
        _ => return None,
    })
}

fn bitwise(opcode: &mut Opcode, ty: Type) -> Option<Function> {
    let ones = |count: u64| 1u64.unbounded_shl(count as u32).wrapping_sub(1);
    let join = |low: u64, high: u64| high << 32 | low & 0xffff_ffff;
    Some(match opcode.name {
        "and" => binary(|a, b| a & b),
        "or" => binary(|a, b| a | b),
        "xor" => binary(|a, b| a ^ b),
        "not" => unary(|a| !a),
        "cnot" => unary(move |a| (a & ty.mask() == 0).into()),
        "shl" => binary(|a, n| a.unbounded_shl(n as u32)),
        "shr" if ty.sign == 0 => binary(move |a, n| (a & ty.mask()).unbounded_shr(n as u32)),
        "shr" => binary(move |a, n| (ty.extend(a) as i64).unbounded_shr(n as u32) as u64),
        "shf" => {
            let (left, wrap) = (opcode.choice("l r")? == "l", opcode.choice("wrap clamp")? == "wrap");
            ternary(move |a, b, n| {
                let n = if wrap { n as u32 & 31 } else { (n as u32).min(32) };
                join(a, b) >> if left { 32 - n } else { n }
            })
        }
        "popc" => unary(move |a| (a & ty.mask()).count_ones().into()),
        "clz" => unary(move |a| ((a & ty.mask()).leading_zeros() + ty.bits - 64).into()),
        "brev" => unary(move |a| a.reverse_bits() >> (64 - ty.bits)),
        "bfind" => {
            let from_top = opcode.flag("shiftamt");
            unary(move |a| match ty.value(a).max(!ty.value(a)).checked_ilog2() {
                Some(bit) => (if from_top { ty.bits - 1 - bit } else { bit }).into(),
                None => u64::MAX,
            })
        }
        "bfe" => ternary(move |a, start, length| {
            let length = (length & 0xff).min(64);
            let field = ty.value(a).unbounded_shr(start as u32 & 0xff) as u64 & ones(length);
            let negative = ty.sign != 0 && length > 0 && field >> (length - 1) != 0;
            if negative { field | !ones(length) } else { field }
        }),
        "bfi" => function(4, move |field, base, start, length| {
            let place = |x: u64| x.unbounded_shl(start as u32 & 0xff);
            base & !place(ones(length & 0xff)) | place(field & ones(length & 0xff))
        }),
        "prmt" => ternary(move |a, b, selector| {
            (0..4).fold(0, |out, i| {
                let choice = selector >> (4 * i);
                let byte = join(a, b) >> (8 * (choice & 7)) & 0xff;
                out | (if choice & 8 == 0 { byte } else { (byte >> 7) * 0xff }) << (8 * i)
            })
        }),
        "lop3" => function(4, |a, b, c, table| {
            let is = |x: u64, wanted: u64| if wanted != 0 { x } else { !x };
            let rows = (0..8).filter(|row| table >> row & 1 != 0);
            rows.fold(0, |out, row| out | is(a, row & 4) & is(b, row & 2) & is(c, row & 1))
        }),
        _ => return None,
    })
}

fn compare(opcode: &mut Opcode, ty: Type) -> Option<Function> {
    let relation = opcode.choice(match ty.float {
        Some(_) => "eq ne lt le gt ge equ neu ltu leu gtu geu num nan",
        None => "eq ne lt le gt ge lo ls hi hs",
    })?;
    let among = |relations: &[&str]| relations.contains(&&relation[..2]);
    let less = among(&["ne", "lt", "le", "lo", "ls", "nu"]);
    let equal = among(&["eq", "le", "ge", "ls", "hs", "nu"]);
    let greater = among(&["ne", "gt", "ge", "hi", "hs", "nu"]);
    let unordered = relation.ends_with('u') || relation == "nan";
    let Some(format) = ty.float else {
        return Some(binary(move |a, b| {
            let (a, b) = ((a ^ ty.sign) & ty.mask(), (b ^ ty.sign) & ty.mask());
            (less & (a < b) | equal & (a == b) | greater & (a > b)).into()
        }));
    };
    let test = binary(move |a, b| {
        let (a, b) = (format.widen(a), format.widen(b));
        (less & (a < b) | equal & (a == b) | greater & (a > b) | unordered & (a.is_nan() | b.is_nan())).into()
    });
    Some(adjusted(test, opcode.flag("ftz").then_some(format), None, None))
}

/// Adds `.ftz` on the sources, `.ftz` on the result and `.sat`, each where its format is given.
fn adjusted(inner: Function, sources: Option<Format>, result: Option<Format>, clamp: Option<Format>) -> Function {
    if sources.or(result).or(clamp).is_none() {
        return inner;
    }
    let run = move |rows: [&Row; 4], mask: u32, out: &mut Row| {
        let rows = rows.map(|row| row.map(|x| sources.map_or(x, |format| format.flush(x))));
        (inner.run)(rows.each_ref(), mask, out);
        for i in lanes(mask) {
            out[i] = result.map_or(out[i], |format| format.flush(out[i]));
            if let Some(format) = clamp {
                let x = format.widen(out[i]);
                out[i] = format.narrow(if x > 0.0 { x.min(1.0) } else { 0.0 }, Rounding::Nearest);
            }
        }
    };
    Function { arity: inner.arity, run: Box::new(run) }
}

fn float(opcode: &mut Opcode, format: Format, ftz: bool) -> Option<Function> {
    let (get, sign) = (move |bits| format.widen(bits), format.sign());
    let put = move |x| format.narrow(x, Rounding::Nearest);
    let name = opcode.name;
    Some(match name {
        "add" | "sub" | "mul" | "fma" | "mad" | "div" | "rcp" | "sqrt" if !opcode.flag("approx") => {
            let rounding =
                opcode.rounding("").or((opcode.name == "div" && opcode.flag("full")).then_some(Rounding::Nearest));
            rounded(opcode.name, format, rounding.unwrap_or(Rounding::Nearest))?
        }
        "div" => rounded("div", format, Rounding::Nearest)?,
        "rcp" | "sqrt" | "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "tanh" => {
            opcode.flag("approx");
            let exact: fn(f64) -> f64 = match opcode.name {
                "rcp" => f64::recip,
                "sqrt" => f64::sqrt,
                "rsqrt" => |x| x.sqrt().recip(),
                "ex2" => f64::exp2,
                "lg2" => f64::log2,
                "sin" => f64::sin,
                "cos" => f64::cos,
                _ => f64::tanh,
            };
            // The `.approx.ftz.f64` forms work on the upper word alone.
            let keep = if format == Format::F64 && ftz { u64::MAX << 32 } else { u64::MAX };
            unary(move |a| put(exact(get(a & keep))) & keep)
        }
        "abs" => unary(move |a| a & !sign),
        "neg" => unary(move |a| a ^ sign),
        "copysign" => binary(move |a, b| a & sign | b & !sign),
        "min" | "max" => {
            let (is_min, nan_wins) = (opcode.name == "min", opcode.flag("NaN"));
            binary(move |a, b| match (get(a).is_nan(), get(b).is_nan()) {
                (false, false) if get(a).total_cmp(&get(b)).is_lt() == is_min => a,
                (false, false) => b,
                (false, true) if !nan_wins => a,
                (true, false) if !nan_wins => b,
                _ => put(f64::NAN),
            })
        }
        "testp" => {
            let test: fn(f64, bool) -> bool =
                match opcode.choice("finite infinite number notanumber normal subnormal")? {
                    "finite" => |x, _| x.is_finite(),
                    "infinite" => |x, _| x.is_infinite(),
                    "number" => |x, _| !x.is_nan(),
                    "notanumber" => |x, _| x.is_nan(),
                    "normal" => |x, subnormal| x.is_finite() && !subnormal,
                    _ => |_, subnormal| subnormal,
                };
            unary(move |a| test(get(a), get(format.flush(a)) == 0.0 && get(a) != 0.0).into())
        }
        _ => return None,
    })
}

/// The correctly rounded operations. The host does those that round to nearest.
fn rounded(name: &str, format: Format, rounding: Rounding) -> Option<Function> {
    macro_rules! on_host {
        ($get:expr, $put:expr) => {{
            let (get, put) = ($get, $put);
            match name {
                "add" => binary(move |a, b| put(get(a) + get(b))),
                "sub" => binary(move |a, b| put(get(a) - get(b))),
                "mul" => binary(move |a, b| put(get(a) * get(b))),
                "fma" | "mad" => ternary(move |a, b, c| put(get(a).mul_add(get(b), get(c)))),
                "div" => binary(move |a, b| put(get(a) / get(b))),
                "rcp" => unary(move |a| put(1.0 / get(a))),
                "sqrt" => unary(move |a| put(get(a).sqrt())),
                _ => return None,
            }
        }};
    }
    let get = move |bits| format.widen(bits);
    Some(match (format, rounding, name) {
        (Format::F32, Rounding::Nearest, _) => {
            on_host!(|bits: u64| f32::from_bits(bits as u32), |x: f32| {
                u64::from(if x.is_nan() { 0x7fff_ffff } else { x.to_bits() })
            })
        }
        (Format::F64, Rounding::Nearest, _) => on_host!(f64::from_bits, f64::to_bits),
        (.., "add") => binary(move |a, b| format.fma(get(a), 1.0, get(b), rounding)),
        (.., "sub") => binary(move |a, b| format.fma(get(a), 1.0, -get(b), rounding)),
        (.., "mul") => binary(move |a, b| format.multiply(get(a), get(b), rounding)),
        (.., "fma" | "mad") => ternary(move |a, b, c| format.fma(get(a), get(b), get(c), rounding)),
        (.., "div") => binary(move |a, b| format.divide(get(a), get(b), rounding)),
        (.., "rcp") => unary(move |a| format.divide(1.0, get(a), rounding)),
        (.., "sqrt") => unary(move |a| format.sqrt(get(a), rounding)),
        _ => return None,
    })
}

fn convert(opcode: &mut Opcode) -> Option<(Function, Type)> {
    let (integral, rounding) = (opcode.rounding("i"), opcode.rounding("").unwrap_or(Rounding::Nearest));
    if let Some(pair) = opcode.choice("f16x2 bf16x2") {
        let format = if pair == "f16x2" { Format::F16 } else { Format::BF16 };
        let half = move |x| format.narrow(Format::F32.widen(x), rounding);
        return Some((binary(move |high, low| half(high) << 16 | half(low)), opcode.ty()?));
    }
    let (to, from, sat) = (opcode.ty()?, opcode.ty()?, opcode.flag("sat"));
    let function = match (to.float, from.float, integral) {
        (None, None, None) if sat => unary(move |a| to.saturate(from.value(a))),
        (None, None, None) => unary(move |a| to.extend(from.extend(a))),
        (Some(format), None, None) => unary(move |a| Exact::integer(from.value(a)).round(format, rounding)),
        (None, Some(format), Some(integral)) => unary(move |a| match format.widen(a) {
            // PTX gives NaN the top bit when either side is 64 bits wide, and 0 otherwise.
            x if x.is_nan() && to.bits.max(from.bits) == 64 => to.extend(1 << (to.bits - 1)),
            x => to.saturate(integral.to_integer(x) as i128),
        }),
        (Some(to), Some(from), Some(integral)) => {
            unary(move |a| to.narrow(integral.to_integer(from.widen(a)), rounding))
        }
        (Some(to), Some(from), None) => unary(move |a| to.narrow(from.widen(a), rounding)),
        _ => return None,
    };
    let ftz = opcode.flag("ftz");
    let flushed = |ty: Type| ty.float.filter(|&format| ftz && format == Format::F32);
    Some((adjusted(function, flushed(from), flushed(to), to.float.filter(|_| sat)), from))
}
