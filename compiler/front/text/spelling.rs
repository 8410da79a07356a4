//! The other ways in which people write a recipe's keys and words.

/// Other names for keys. No hyperparameter may take one.
pub const KEYS: [(&str, &str); 2] = [("learning_rate", "lr"), ("name", "rule")];

/// transformers' names for keys. They count where the rule has no hyperparameter of that name.
pub const FOREIGN_KEYS: [(&str, &str); 2] = [("num_warmup_steps", "warmup"), ("num_training_steps", "steps")];

const WORDS: [(&str, &str); 5] =
    [("float16", "fp16"), ("half", "fp16"), ("bfloat16", "bf16"), ("float32", "fp32"), ("float", "fp32")];

/// What Python puts before a type's or an optimizer's name.
const MODULES: [&str; 5] = ["torch.optim.", "torch.", "jnp.", "np.", "numpy."];

fn usual(text: &str, aliases: &[(&str, &str)]) -> String {
    let plain = text.trim().to_ascii_lowercase().replace('-', "_");
    aliases.iter().find(|alias| alias.0 == plain).map_or(plain.clone(), |alias| alias.1.to_owned())
}

/// The usual spelling of a key.
pub fn key(text: &str) -> String {
    usual(text, &KEYS)
}

/// The usual spelling of a type, a mode, or a name from the library.
pub fn word(text: &str) -> String {
    let bare = MODULES.iter().find_map(|module| text.trim().strip_prefix(module));
    usual(bare.unwrap_or(text), &WORDS)
}
