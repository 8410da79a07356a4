//! Text files as editors and shells save them.

use std::io::{Error, Read, Result};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};

use super::limits::RECIPE_BYTES;

/// Drops a byte-order mark, and turns the UTF-16 that one announces into UTF-8.
pub fn without_byte_order_mark(raw: Vec<u8>) -> Vec<u8> {
    match Encoding::for_bom(&raw) {
        Some((encoding, mark)) if encoding == UTF_8 => raw[mark..].to_vec(),
        Some((encoding, _)) => encoding.decode_with_bom_removal(&raw).0.into_owned().into_bytes(),
        None => raw,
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
