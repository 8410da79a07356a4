//! The C++ for names, numbers and operations. A user's words reach generated code only through here.

use crate::compiler::ir::{DType, Dim, Format, Input, Level, Prim, Reduction};
use crate::compiler::plan::{ScalarOperand, Slots};

/// A variable's name. The numbered prefix keeps it apart from every keyword, macro and other name, so no name in
/// the templates may be a prefix and a number, as `u32` is.
pub fn identifier(prefix: char, number: usize, name: Option<&str>) -> String {
    let words = name.unwrap_or_default().split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.fold(format!("{prefix}{number}"), |name, word| format!("{name}_{word}"))
}

pub fn level(level: Level) -> String {
    level.noun().to_uppercase()
}

pub fn side(dim: Dim) -> String {
    dim.noun().to_uppercase()
}

pub fn reduction(kind: Reduction) -> &'static str {
    match kind {
        Reduction::Sum => "Sum",
        Reduction::SumSquares => "SumSquares",
        Reduction::AbsMax | Reduction::Bound => "AbsMax",
    }
}

pub fn format(format: Format) -> String {
    let name = |dtype| match dtype {
        DType::F32 => "F32",
        DType::BF16 => "BF16",
        DType::F16 => "F16",
    };
    match format {
        Format::Plain(dtype) => format!("Plain<{}>", name(dtype)),
        Format::Stochastic(dtype) | Format::Split8(dtype) | Format::Split16(dtype) => {
            format!("Split<{}, {}>", name(dtype), format.sizes()[1])
        }
        Format::Int8 => "Root<true, 8>".to_owned(),
        Format::Root8 => "Root<false, 8>".to_owned(),
        Format::Fp8 => "Float8<true>".to_owned(),
        Format::UnsignedFp8 => "Float8<false>".to_owned(),
        Format::Int4 => "Root<true, 4>".to_owned(),
        Format::Root4 => "Root<false, 4>".to_owned(),
    }
}

/// An expression of type `double`, in code that has an `item`.
pub fn source(source: ScalarOperand) -> String {
    match source {
        ScalarOperand::Const(value) if value.is_finite() => format!("{value:?}"),
        ScalarOperand::Const(value) => format!("__longlong_as_double({:#x}ull)", value.to_bits()),
        ScalarOperand::Cell(at, cell) => format!("item.cell<{}>({cell})", level(at)),
        ScalarOperand::Input(Input::Setting(n)) => format!("item.setting({n})"),
        ScalarOperand::Input(Input::Hyper(n)) => format!("item.hyper({n})"),
        ScalarOperand::Input(Input::Active) => "double(item.grad() != 0)".to_owned(),
        ScalarOperand::Input(Input::Present) => {
            "double(item.grad() != 0 && item.grad() != item.frame.zeros)".to_owned()
        }
        ScalarOperand::Input(Input::Preview) => "0.0".to_owned(),
        ScalarOperand::Input(Input::Weight) => "item.record.weight".to_owned(),
        ScalarOperand::Input(Input::Index) => "double(item.tensor)".to_owned(),
        ScalarOperand::Input(Input::Name) => "double(item.record.name)".to_owned(),
        ScalarOperand::Input(Input::Items(Level::Element)) => "double(item.record.elements)".to_owned(),
        ScalarOperand::Input(Input::Items(of)) => format!("double(item.record.items[{}])", level(of)),
    }
}

/// The arguments that name slots of the shared buffer, in code that has an `item`.
pub fn slots(Slots { start, count }: Slots) -> String {
    let term = |(at, slots)| format!("{slots}ull * item.frame.items[{}]", level(at));
    let terms: Vec<String> =
        Level::ALL.into_iter().zip(start.0).filter(|&(at, slots)| at == Level::Tensor || slots > 0).map(term).collect();
    format!("{}, {count}", terms.join(" + "))
}

/// An operation on variables that are all `float` or all `double`.
pub fn apply(prim: Prim, operands: &[&str]) -> String {
    let call = |function: &str| format!("{function}({})", operands.join(", "));
    let infix = |operator: &str| operands.join(&format!(" {operator} "));
    match prim {
        Prim::Copy => operands[0].to_owned(),
        Prim::Add => infix("+"),
        Prim::Mul => infix("*"),
        Prim::Div => infix("/"),
        Prim::Less => infix("<"),
        Prim::AtMost => infix("<="),
        Prim::Equal => infix("=="),
        Prim::Select => format!("{} != 0 ? {} : {}", operands[0], operands[1], operands[2]),
        Prim::Fma => call("fma"),
        Prim::Sqrt => call("sqrt"),
        Prim::Abs => call("fabs"),
        Prim::Floor => call("floor"),
        Prim::Min => call("smaller"),
        Prim::Max => call("larger"),
        Prim::Pow => call("pow"),
        Prim::Exp => call("exp"),
        Prim::Log => call("log"),
        Prim::Cos => call("cosine"),
        Prim::Tanh => call("tanh"),
        Prim::Atan2 => call("atan2"),
        Prim::RoundBF16 => call("nearest<BF16>"),
        Prim::RoundF16 => call("nearest<F16>"),
        Prim::Mix => call("mix"),
        Prim::FromBits => call("from_bits"),
        Prim::Scale => call("scaled"),
    }
}

/// A positive f32.
pub fn float(value: f32) -> String {
    if value.is_finite() { format!("{value:e}f") } else { format!("__uint_as_float({:#x})", value.to_bits()) }
}
