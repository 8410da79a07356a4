//! The bounds on a recipe, which `docs/limits.md` lists.
//!
//! They keep recursion within a thread's usual stack, and a refusal quick. Each is checked before the
//! work that grows with it.

use super::span::Span;
use crate::Result;

/// The most of something that there may be.
pub struct Limit {
    pub most: usize,
    /// Completes "there may be at most N ..".
    what: &'static str,
    hint: &'static str,
}

impl Limit {
    /// Refuses a count above the limit, and blames the start of a place.
    pub fn check(&self, count: usize, place: &Span) -> Result<()> {
        if count <= self.most {
            return Ok(());
        }
        let first = place.text().chars().next().map_or(0, char::len_utf8);
        Err(place.slice(0..first).error(format!("there may be at most {} {}", self.most, self.what), self.hint))
    }
}

const fn limit(most: usize, what: &'static str, hint: &'static str) -> Limit {
    Limit { most, what, hint }
}

/// The most bytes in a recipe.
pub const RECIPE_BYTES: usize = 1 << 20;
pub const NESTING: Limit = limit(32, "levels of brackets and dotted keys", "no key of a recipe lies that deep");
pub const VALUES: Limit = limit(32_768, "keys and list entries in a recipe", "one glob can match many names");
pub const KEY_BYTES: Limit = limit(256, "bytes in a key", "no key of a recipe is that long");
pub const GLOB_BYTES: Limit = limit(4096, "bytes in a glob", "give a list of shorter ones");
pub const GROUPS: Limit = limit(4096, "groups in a recipe", "one group can match many names");

pub const RULE_BYTES: Limit = limit(64 << 10, "bytes in a rule or a formula", "shorten it");
pub const PARENTHESES: Limit = limit(32, "levels of parentheses", "break it up with `let`");
pub const BRACES: Limit = limit(8, "levels of braces", "move the inner loops into a function");
pub const REPEATS: Limit = limit(100, "rounds of a `repeat`", "each is compiled by itself, so use fewer");
pub const INLINED: Limit =
    limit(200_000, "operations in a rule with its calls and loops written out", "use fewer rounds");
pub const PRODUCTS: Limit = limit(1024, "matrix products in a rule with its loops written out", "use fewer rounds");
pub const BLOCKS: Limit = limit(256, "entries in a list of rows", "blocks of one size are written `{ rows = N }`");
pub const CHOICES: Limit = limit(64, "`if`s in a rule", "name a repeated choice with `let`");
pub const DEPTH: Limit = limit(128, "levels of operations in an expression", "break it up with `let`");
pub const TERMS: Limit = limit(8192, "numbers, names and operations in a rule", "name a repeated part with `let`");
pub const HYPERS: Limit = limit(128, "hyperparameters in a rule", "write those that never change as numbers");
pub const STATES: Limit = limit(128, "states in a rule", "`let` names a value that no later step needs");
pub const REPORTS: Limit = limit(128, "reports in a rule", "remove some");
pub const DEFAULTS: Limit = limit(128, "defaults by name in a rule", "one default can list many globs");

const FEWER_VARIANTS: &str = "groups share their code unless they differ in rule, block, state, a formula or a `const`";
pub const VARIANTS: Limit = limit(256, "variants of the step's code", FEWER_VARIANTS);
pub const NODES: Limit = limit(100_000, "operations in a step, over all its variants", FEWER_VARIANTS);
