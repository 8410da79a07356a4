//! A text's tokens: holding part of them out, and cutting them into windows.

use super::random::{Purpose, Random};

/// Validation reads about this many tokens, but at least `MIN_VALIDATION_WINDOWS` where the text has them.
const VALIDATION_TOKENS: usize = 16_384;
const MIN_VALIDATION_WINDOWS: usize = 16;

/// Tokens whose last tenth is held out for validation.
pub struct Corpus<T> {
    tokens: Vec<T>,
    /// A context of inputs, and one more token so that each has a next one to predict.
    window: usize,
}

impl<T> Corpus<T> {
    /// Fails with the number of tokens needed, for one window to train on and one to validate on.
    pub fn new(tokens: Vec<T>, context: usize) -> Result<Self, usize> {
        let window = context + 1;
        if tokens.len() < 2 * window { Err(2 * window) } else { Ok(Self { tokens, window }) }
    }

    /// `count` training windows, which depend only on the seed and the attempt's number.
    pub fn batch(&self, seed: u64, attempt: u64, count: usize) -> Vec<&[T]> {
        let (training, _) = self.split();
        let mut random = Random::new(seed, Purpose::Batch, attempt);
        let starts = training.len() - self.window + 1;
        (0..count).map(|_| &training[random.below(starts)..][..self.window]).collect()
    }

    /// At least one window, and at most `limit`, spread evenly over the held-out tokens.
    pub fn validation(&self, limit: usize) -> Vec<&[T]> {
        let (_, held_out) = self.split();
        let most = (VALIDATION_TOKENS / (self.window - 1)).max(MIN_VALIDATION_WINDOWS);
        let count = (held_out.len() / self.window).min(most).min(limit);
        held_out.chunks_exact(held_out.len() / count).take(count).map(|c| &c[..self.window]).collect()
    }

    /// The context that a sample continues: held-out tokens, up to the last that `ends` it if there is one.
    pub fn prompt(&self, ends: impl Fn(&T) -> bool) -> &[T] {
        let ((_, held_out), context) = (self.split(), self.window - 1);
        let end = held_out.iter().rposition(ends).map_or(context, |at| at + 1);
        &held_out[end.saturating_sub(context)..end]
    }

    fn split(&self) -> (&[T], &[T]) {
        let len = self.tokens.len();
        self.tokens.split_at(len - (len / 10).max(self.window))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn training_never_sees_held_out_text() {
        for len in [130, 131, 659, 1_000, 300_000] {
            let held_out = (len / 10).max(65);
            let corpus = Corpus::new([vec![b't'; len - held_out], vec![b'v'; held_out]].concat(), 64).unwrap();
            assert_eq!(corpus.batch(0, 1, 2_000), vec![&[b't'; 65]; 2_000]);
            assert_eq!(corpus.validation(usize::MAX), vec![&[b'v'; 65]; (held_out / 65).min(256)]);
            assert_eq!(corpus.prompt(|_| false), [b'v'; 64]);
        }
    }
}
