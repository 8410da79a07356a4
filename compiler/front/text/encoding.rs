//! Text files as editors and shells save them.

use std::io::{Error, Read, Result};
use std::path::Path;

use super::limits::RECIPE_BYTES;

/// Drops a byte-order mark, and turns the UTF-16 that one announces into UTF-8.
pub fn without_byte_order_mark(raw: Vec<u8>) -> Vec<u8> {
    let from_utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units).into_bytes()
    };
    match raw.as_slice() {
        [0xef, 0xbb, 0xbf, rest @ ..] => rest.to_vec(),
        [0xff, 0xfe, rest @ ..] => from_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => from_utf16(rest, u16::from_be_bytes),
        _ => raw,
    }
}

/// Reads a recipe or a rule, and stops at the limit however long the file is.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(RECIPE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > RECIPE_BYTES {
        return Err(Error::other("it is longer than 1 MiB, which is the limit"));
    }
    String::from_utf8(without_byte_order_mark(bytes)).map_err(|_| Error::other("it is not UTF-8 text"))
}
