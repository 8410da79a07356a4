//! Random rules, which every back end must run as they are written.
//!
//! `tame` ones are well-conditioned, and try the storage formats and long tensors against the reference evaluator.
//! `wild` ones may be anything, and try the whole compiler against the interpreter. The seed is fixed, and
//! `scripts/test-rules` tries many more. `modes` holds offload and release to the ordinary step.

mod modes;
mod tame;
mod wild;
mod wild_writer;

use proptest::collection::vec;
use proptest::prelude::any;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestError, TestRunner};

use crate::harness::count_from;
use crate::interpreter::Level;

/// A level in each of a recipe's three groups, which differ in their blocks.
type Levels = [Level; 3];

const RUN: Levels = [Level::Run; 3];
const TENSOR: Levels = [Level::Tensor; 3];
const ELEMENT: Levels = [Level::Element; 3];

fn fits(levels: Levels, within: Levels) -> bool {
    levels.iter().zip(&within).all(|(level, &finest)| level.with(finest) == finest)
}

/// Random choices. Past their end every choice is the first, so that a failure shrinks to a short rule.
struct Tape<'a>(std::slice::Iter<'a, u8>);

impl Tape<'_> {
    fn below(&mut self, count: usize) -> usize {
        self.0.next().map_or(0, |&choice| usize::from(choice) % count)
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// One of the levels that `keep` accepts, with its word.
    fn level(&mut self, block: Levels, keep: impl Fn(Levels) -> bool) -> (&'static str, Levels) {
        let column = block.map(|block| if block <= Level::Block { Level::Column } else { Level::Element });
        let all = [
            ("element", ELEMENT),
            ("row", [Level::Row; 3]),
            ("column", column),
            ("block", block),
            ("tensor", TENSOR),
            ("run", RUN),
        ];
        self.pick(&all.into_iter().filter(|level| keep(level.1)).collect::<Vec<_>>())
    }
}

/// Runs a test on random tapes of this length, and panics with the simplest failure.
fn for_each_tape(cases: usize, length: usize, test: impl Fn(&[u8]) -> Result<(), String>) {
    let config = Config {
        cases: count_from("RECIPE_TEST_RULES", cases) as u32,
        rng_seed: RngSeed::Fixed(count_from("RECIPE_TEST_SEED", 0) as u64),
        failure_persistence: None,
        max_shrink_time: count_from("PROPTEST_MAX_SHRINK_TIME", 30_000) as u32,
        max_shrink_iters: 1 << 20,
        ..Config::default()
    };
    let result =
        TestRunner::new(config).run(&vec(any::<u8>(), length), |tape| test(&tape).map_err(TestCaseError::fail));
    if let Err(TestError::Fail(reason, _) | TestError::Abort(reason)) = result {
        panic!("{reason}");
    }
}
