//! Converts a framework's state between storage formats.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::Result;
use crate::compiler::front::Master;
use crate::compiler::ir::{DType, Format, GROUP};
use crate::error::bail;
use crate::runtime::device::isa::Isa;
use crate::runtime::exec::cpu;

/// A format of codes, with a scale for each group of them in a row.
#[derive(Serialize)]
pub struct GroupedFormat {
    /// The types of its two parts.
    codes: &'static str,
    scales: &'static str,
    /// What follows the codes' name in that of the scales.
    suffix: &'static str,
    /// Elements in a group, and in one entry of the codes.
    group: usize,
    per_entry: usize,
}

/// All of them.
pub fn grouped_formats() -> Vec<GroupedFormat> {
    let describe = |format: Format| {
        let [codes, scales, suffix] = format.part_names()?;
        Some(GroupedFormat { codes, scales, suffix, group: GROUP, per_entry: format.encoding().per_entry })
    };
    Format::all(DType::F32).filter(|format| format.is_grouped()).filter_map(describe).collect()
}

/// The type of a 16-bit weight's remainder, for each value of `precision.master` that keeps one.
pub fn remainder_types() -> BTreeMap<&'static str, &'static str> {
    let remainder = |&(word, master): &(_, Master)| Some((word, master.format(DType::BF16).part_names()?[1]));
    Master::WORDS.iter().filter_map(remainder).collect()
}

/// The format with these [`Format::part_names`].
fn format(types: [&str; 3]) -> Result<Format> {
    match [DType::BF16, DType::F16].into_iter().flat_map(Format::all).find(|own| own.part_names() == Some(types)) {
        Some(format) => Ok(format),
        None => bail!(Parameter, "no format is made of {} and {}", types[0], types[1]),
    }
}

/// Converts between fp32 values and a format of two parts, on the host.
///
/// # Safety
///
/// `values` must have that many elements, and `parts` must be those of such an array with that many rows.
pub unsafe fn convert(
    encode: bool,
    types: [&str; 3],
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
