//! The text to train on.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use sha2::{Digest, Sha256};

use super::random::{Purpose, Random};
use crate::compiler::front::encoding::without_byte_order_mark;
use crate::runtime::files::hex;
use crate::{Error, ErrorKind, Result};

const MAX_BYTES: u64 = 1 << 30;
const COOKBOOK_BYTES: usize = 200_000;

/// A text without a byte-order mark, whose lines end in LF.
pub struct Text {
    pub bytes: Vec<u8>,
}

impl Text {
    /// The file at `path`, or without one the built-in cookbook.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self { bytes: cookbook().into_bytes() }) };
        let refuse = |why: &str| Error::new(ErrorKind::Io, format!("{} {why}", path.display()));

        let mut raw = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut raw))
            .map_err(|error| Error::io(path, error))?;
        if raw.len() as u64 > MAX_BYTES {
            return Err(refuse("is larger than 1 GiB, the most that `recipe run` reads"));
        }
        let bytes = with_plain_line_ends(without_byte_order_mark(raw));
        if bytes.is_empty() { Err(refuse("is empty, so there is nothing to train on")) } else { Ok(Self { bytes }) }
    }

    /// Identifies the text whatever its path, encoding and line ends.
    pub fn sha256(&self) -> String {
        hex(&Sha256::digest(&self.bytes))
    }
}

/// Turns CR LF and a lone CR into LF.
fn with_plain_line_ends(mut bytes: Vec<u8>) -> Vec<u8> {
    let mut after_return = false;
    bytes.retain_mut(|byte| {
        let keep = !(after_return && *byte == b'\n');
        after_return = *byte == b'\r';
        if after_return {
            *byte = b'\n';
        }
        keep
    });
    bytes
}

/// Cooking instructions drawn from a grammar: too many to learn by heart, yet regular enough that
/// a few hundred steps give a readable sample.
fn cookbook() -> String {
    type Grammar = HashMap<String, Vec<String>>;

    fn expand(grammar: &Grammar, name: &str, random: &mut Random, text: &mut String) {
        let alternatives = &grammar[name];
        let pieces = alternatives[random.below(alternatives.len())].split(['{', '}']);
        for (index, piece) in pieces.enumerate() {
            if index % 2 == 0 {
                text.push_str(piece);
            } else {
                expand(grammar, piece, random, text);
            }
        }
    }

    let grammar: Grammar = toml::from_str(include_str!("cookbook.toml")).expect("the embedded grammar is valid");
    let mut random = Random::new(0, Purpose::Cookbook, 0);
    let mut text = String::new();
    while text.len() < COOKBOOK_BYTES {
        expand(&grammar, "page", &mut random, &mut text);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cookbook_stays_the_same_so_that_its_runs_resume() {
        let digest = "9b2c2c3e68b954e9a260778f3859b7adbac8a56931f0b04bec4b81db0fc0df11";
        assert_eq!(Text::load(None).unwrap().sha256(), digest);
    }
}
