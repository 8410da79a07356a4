//! Converts a framework's state between storage formats.

use super::dtype;
use crate::Result;
use crate::compiler::ir::Format;
use crate::error::bail;
use crate::runtime::device::isa::Isa;
use crate::runtime::exec::cpu;

/// The format whose main and extra part have these types.
fn format(types: [&str; 2]) -> Result<Format> {
    Ok(match types {
        ["int8", "bf16"] => Format::Int8,
        ["uint8", "bf16"] => Format::Root8,
        [main @ ("fp16" | "bf16"), "int16"] => Format::Split16(dtype(main)?),
        [main @ ("fp16" | "bf16"), "int8"] => Format::Split8(dtype(main)?),
        [main, extra] => bail!(Parameter, "no format is made of {main} and {extra}"),
    })
}

/// Converts between fp32 values and a format of two parts, on the host.
///
/// # Safety
///
/// `values` must have that many elements, and `parts` must be those of such an array with that many rows.
pub unsafe fn convert(
    encode: bool,
    types: [&str; 2],
    parts: [u64; 2],
    values: u64,
    [elements, rows]: [usize; 2],
) -> Result<()> {
    let format = format(types)?;
    if elements > 0 {
        // SAFETY: the caller's promise.
        unsafe {
            let values = std::slice::from_raw_parts_mut(values as *mut f32, elements);
            match encode {
                true => cpu::encode_all(Isa::best(), format, parts, values, rows, 0),
                false => values.copy_from_slice(&cpu::decode_all(Isa::best(), format, parts, elements, rows)),
            }
        }
    }
    Ok(())
}
