//! Instructions that compute one register from others, each built once as a function over a whole warp.

use crate::float::{BF16, F16, F32, F64, Format, Rounding::Nearest};
use crate::kernel::{Row, lanes};
use crate::opcode::{Opcode, Space, Type};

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

fn binary(lane: impl Fn(u64, u64) -> u64 + Send + Sync + 'static) -> Function {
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
    // What `set` gives for true depends on the first of its two types.
    let truth =
        if opcode.name == "set" { opcode.ty()?.float.map_or(u64::MAX, |to| to.narrow(1.0, Nearest)) } else { 1 };
    let ty = opcode.ty()?;
    let function = match (opcode.name, ty.float) {
        ("mov", _) => unary(|a| a),
        ("cvta", _) => {
            // An address is the same in its own state space as in the generic one.
            opcode.flag("to");
            opcode.take(Space::named).map(|_| unary(|a| a))?
        }
        ("selp", _) => ternary(|a, b, p| if p & 1 != 0 { a } else { b }),
        ("set" | "setp", _) => compare(opcode, ty, truth)?,
        (_, None) => integer(opcode, ty)?,
        (_, Some(format @ (F32 | F64))) if opcode.flag("approx full") => approximate(opcode, format)?,
        (_, Some(format @ (F32 | F64))) => float(opcode, format)?,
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

/// The new value that `atom` and `red` make from the old one and their operands.
pub fn atomic(opcode: &mut Opcode, ty: Type) -> Option<Function> {
    Some(match opcode.choice("add min max and or xor exch cas inc dec")? {
        "exch" => binary(|_, b| b),
        "cas" => ternary(move |old, b, c| if ty.extend(old) == ty.extend(b) { c } else { old }),
        "inc" => binary(move |old, b| if ty.value(old) >= ty.value(b) { 0 } else { old + 1 }),
        "dec" => binary(move |old, b| if old == 0 || ty.value(old) > ty.value(b) { b } else { old - 1 }),
        "add" if ty.float == Some(F32) => {
            let get = |bits| F32.widen(F32.flush(bits));
            binary(move |old, b| F32.flush(F32.narrow(get(old) + get(b), Nearest)))
        }
        "add" if ty.float == Some(F64) => float(&mut Opcode::new("add"), F64)?,
        name => integer(&mut Opcode::new(name), ty).filter(|_| ty.float.is_none())?,
    })
}

fn integer(opcode: &mut Opcode, ty: Type) -> Option<Function> {
    let less = move |a, b| (a ^ ty.sign) & ty.mask() < (b ^ ty.sign) & ty.mask();
    let high_product = move |a, b| (ty.value(a).wrapping_mul(ty.value(b)) >> ty.bits) as u64;
    let ones = |count: u64| 1u64.unbounded_shl(count as u32).wrapping_sub(1);
    let join = |low: u64, high: u64| high << 32 | low & 0xffff_ffff;
    Some(match opcode.name {
        "add" => binary(u64::wrapping_add),
        "sub" => binary(u64::wrapping_sub),
        "mul" | "mad" => {
            // A source that an instruction does not have reads as zero.
            let multiply_add = match opcode.choice("lo hi wide")? {
                "lo" => ternary(|a, b, c| a.wrapping_mul(b).wrapping_add(c)),
                "hi" => ternary(move |a, b, c| high_product(a, b).wrapping_add(c)),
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
        "and" => binary(|a, b| a & b),
        "or" => binary(|a, b| a | b),
        "xor" => binary(|a, b| a ^ b),
        "not" => unary(|a| !a),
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

fn compare(opcode: &mut Opcode, ty: Type, truth: u64) -> Option<Function> {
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
            truth * u64::from(less & (a < b) | equal & (a == b) | greater & (a > b))
        }));
    };
    Some(binary(move |a, b| {
        let (a, b) = (format.widen(a), format.widen(b));
        let is_unordered = a.is_nan() | b.is_nan();
        truth * u64::from(less & (a < b) | equal & (a == b) | greater & (a > b) | unordered & is_unordered)
    }))
}

/// The `.approx` instructions, by the host's maths.
fn approximate(opcode: &mut Opcode, format: Format) -> Option<Function> {
    let (arity, exact): (_, fn(f64, f64) -> f64) = match opcode.name {
        "div" => (2, |a, b| a / b),
        "rcp" => (1, |a, _| a.recip()),
        "sqrt" => (1, |a, _| a.sqrt()),
        "rsqrt" => (1, |a, _| a.sqrt().recip()),
        "ex2" => (1, |a, _| a.exp2()),
        "lg2" => (1, |a, _| a.log2()),
        _ => return None,
    };
    let ftz = opcode.flag("ftz");
    // The `.approx.ftz.f64` forms work on the upper word alone.
    let keep = if format == F64 { u64::MAX << 32 } else { u64::MAX };
    let cut = move |bits| if ftz { format.flush(bits & keep) } else { bits };
    let get = move |bits| format.widen(cut(bits));
    Some(function(arity, move |a, b, _, _| cut(format.narrow(exact(get(a), get(b)), Nearest))))
}

fn float(opcode: &mut Opcode, format: Format) -> Option<Function> {
    let (get, sign, name) = (move |bits| format.widen(bits), format.sign(), opcode.name);
    // The host rounds to nearest as PTX does.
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
    Some(match (name, format, opcode.rounding("").unwrap_or(Nearest)) {
        ("abs", ..) => unary(move |a| a & !sign),
        ("neg", ..) => unary(move |a| a ^ sign),
        ("copysign", ..) => binary(move |a, b| a & sign | b & !sign),
        ("min" | "max", ..) => {
            let (is_min, nan_wins) = (name == "min", opcode.flag("NaN"));
            binary(move |a, b| match (get(a).is_nan(), get(b).is_nan()) {
                (false, false) if get(a).total_cmp(&get(b)).is_lt() == is_min => a,
                (false, false) => b,
                (false, true) if !nan_wins => a,
                (true, false) if !nan_wins => b,
                _ => format.narrow(f64::NAN, Nearest),
            })
        }
        (_, F64, Nearest) => on_host!(f64::from_bits, f64::to_bits),
        (_, F32, Nearest) => on_host!(|bits: u64| f32::from_bits(bits as u32), |x: f32| {
            u64::from(if x.is_nan() { 0x7fff_ffff } else { x.to_bits() })
        }),
        // Only libdevice rounds in a direction. An f64 holds the product of two f32 exactly.
        ("add", F32, rounding) => binary(move |a, b| F32.narrow(rounding.sum(get(a), get(b)), rounding)),
        ("mul", F32, rounding) => binary(move |a, b| F32.narrow(get(a) * get(b), rounding)),
        ("fma", F32, rounding) => ternary(move |a, b, c| F32.narrow(rounding.sum(get(a) * get(b), get(c)), rounding)),
        _ => return None,
    })
}

fn convert(opcode: &mut Opcode) -> Option<(Function, Type)> {
    let (integral, rounding) = (opcode.rounding("i"), opcode.rounding("").unwrap_or(Nearest));
    if let Some(pair) = opcode.choice("f16x2 bf16x2") {
        let format = if pair == "f16x2" { F16 } else { BF16 };
        let half = move |x| format.narrow(F32.widen(x), rounding);
        return Some((binary(move |high, low| half(high) << 16 | half(low)), opcode.ty()?));
    }
    let (to, from) = (opcode.ty()?, opcode.ty()?);
    let saturate = move |value: i128| value.clamp(-i128::from(to.sign), (to.mask() - to.sign).into()) as u64;
    let function = match (to.float, from.float, integral) {
        (None, None, None) if opcode.flag("sat") => unary(move |a| saturate(from.value(a))),
        (None, None, None) => unary(move |a| to.extend(from.extend(a))),
        (Some(F64), None, None) if rounding == Nearest => unary(move |a| (from.value(a) as f64).to_bits()),
        (Some(format), None, None) if format != F64 => unary(move |a| {
            let (high, low) = ((from.value(a) >> 32) as i64 as f64, f64::from(from.extend(a) as u32));
            format.narrow(Nearest.sum(high * 2f64.powi(32), low), rounding)
        }),
        (None, Some(format), Some(integral)) => unary(move |a| match format.widen(a) {
            // PTX gives NaN the top bit when either side is 64 bits wide, and 0 otherwise.
            x if x.is_nan() && to.bits.max(from.bits) == 64 => to.extend(1 << (to.bits - 1)),
            x => saturate(integral.to_integer(x) as i128),
        }),
        (Some(to), Some(from), Some(integral)) => {
            unary(move |a| to.narrow(integral.to_integer(from.widen(a)), Nearest))
        }
        (Some(to), Some(from), None) if opcode.flag("sat") => {
            unary(move |a| to.narrow(if from.widen(a) > 0.0 { from.widen(a).min(1.0) } else { 0.0 }, rounding))
        }
        (Some(to), Some(from), None) => unary(move |a| to.narrow(from.widen(a), rounding)),
        _ => return None,
    };
    Some((function, from))
}
