//! The text to train on: reading it, holding part of it out, and cutting it into windows.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use sha2::{Digest, Sha256};

use super::model::CONTEXT;
use super::random::{Purpose, Random};
use crate::runtime::files::hex;
use crate::{Error, ErrorKind, Result};

/// A context of input bytes, and one more so that each has a next byte to predict.
const WINDOW: usize = CONTEXT + 1;
/// One window to train on and one to validate on.
const MIN_BYTES: usize = 2 * WINDOW;
const MAX_BYTES: u64 = 1 << 30;
const VALIDATION_WINDOWS: usize = 256;
const COOKBOOK_BYTES: usize = 200_000;

/// A text whose last tenth is held out for validation.
pub struct Text {
    bytes: Vec<u8>,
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
            return Err(refuse("is larger than 1 GiB, the most that the built-in trainer reads"));
        }
        let bytes = with_plain_line_ends(without_byte_order_mark(raw));
        match bytes.len() {
            0 => Err(refuse("is empty, so there is nothing to train on")),
            len @ ..MIN_BYTES => Err(refuse(&format!(
                "is too short to train on: it has {len} bytes of text, and {MIN_BYTES} are needed"
            ))),
            _ => Ok(Self { bytes }),
        }
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Identifies the text whatever its path, encoding and line ends.
    pub fn sha256(&self) -> String {
        hex(&Sha256::digest(&self.bytes))
    }

    /// `count` training windows, which depend only on the seed and the attempt's number.
    pub fn batch(&self, seed: u64, attempt: u64, count: usize) -> Vec<&[u8]> {
        let (training, _) = self.split();
        let mut random = Random::new(seed, Purpose::Batch, attempt);
        let starts = training.len() - WINDOW + 1;
        (0..count).map(|_| &training[random.below(starts)..][..WINDOW]).collect()
    }

    /// At least one window, spread evenly over the held-out text.
    pub fn validation(&self) -> Vec<&[u8]> {
        let (_, held_out) = self.split();
        let count = (held_out.len() / WINDOW).min(VALIDATION_WINDOWS);
        held_out.chunks_exact(held_out.len() / count).take(count).map(|c| &c[..WINDOW]).collect()
    }

    /// The context that a sample continues: held-out text, up to a line's end if there is one.
    pub fn prompt(&self) -> &[u8] {
        let (_, held_out) = self.split();
        let end = held_out.iter().rposition(|&byte| byte == b'\n').map_or(CONTEXT, |at| at + 1);
        &held_out[end.saturating_sub(CONTEXT)..end]
    }

    fn split(&self) -> (&[u8], &[u8]) {
        self.bytes.split_at(self.len() - (self.len() / 10).max(WINDOW))
    }
}

/// Drops a byte-order mark, and turns the UTF-16 that one announces into UTF-8.
fn without_byte_order_mark(raw: Vec<u8>) -> Vec<u8> {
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
    fn training_never_sees_held_out_text() {
        for len in [MIN_BYTES, MIN_BYTES + 1, 659, 1_000, 300_000] {
            let held_out = (len / 10).max(WINDOW);
            let text = Text { bytes: [vec![b't'; len - held_out], vec![b'v'; held_out]].concat() };
            assert_eq!(text.batch(0, 1, 2_000), vec![&[b't'; WINDOW]; 2_000]);
            let windows = (held_out / WINDOW).min(VALIDATION_WINDOWS);
            assert_eq!(text.validation(), vec![&[b'v'; WINDOW]; windows]);
            assert_eq!(text.prompt(), [b'v'; CONTEXT]);
        }
    }

    #[test]
    fn the_cookbook_stays_the_same_so_that_its_runs_resume() {
        let digest = "9b2c2c3e68b954e9a260778f3859b7adbac8a56931f0b04bec4b81db0fc0df11";
        assert_eq!(Text::load(None).unwrap().sha256(), digest);
    }
}
