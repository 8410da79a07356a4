//! Converts a framework's state between storage formats.

use serde::Serialize;

use crate::Result;
use crate::compiler::ir::{EntryType, Format, GROUP};
use crate::error::bail;
use crate::runtime::device::isa::Isa;
use crate::runtime::exec::cpu;

/// A format of codes, with a scale for each group of them in a row.
#[derive(Serialize)]
pub struct GroupedFormat {
    /// The types of its two parts.
    codes: &'static str,
    scales: &'static str,
    /// Elements in a group.
    group: usize,
}

/// All of them.
pub fn grouped_formats() -> Vec<GroupedFormat> {
    let pairs = EntryType::ALL.into_iter().flat_map(|main| EntryType::ALL.map(|extra| (main, extra)));
    let grouped = pairs.filter(|(main, extra)| Format::of_parts(main.0, extra.0).is_some_and(Format::is_grouped));
    grouped.map(|(main, extra)| GroupedFormat { codes: main.1, scales: extra.1, group: GROUP }).collect()
}

/// The format whose main and extra part have these types.
fn format(types: [&str; 2]) -> Result<Format> {
    let [main, extra] = types.map(|name| EntryType::ALL.into_iter().find(|entry| entry.1 == name));
    match main.zip(extra).and_then(|(main, extra)| Format::of_parts(main.0, extra.0)) {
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
