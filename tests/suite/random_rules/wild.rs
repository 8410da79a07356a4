//! Reckless rules on hostile numbers, held to the interpreter.

use std::cell::RefCell;

use recipe::Recipe;
use recipe::internal::verify::synthetic::random;

use super::{Tape, for_each_tape, wild_writer};
use crate::harness::*;
use crate::interpreter::{Interpreter, Setup, Tally};

const STEPS: usize = 10;

/// A tensor's values: mostly ordinary ones and zeros, and in an extreme run also those at the ends of f32.
pub fn values(tape: &mut Tape<'_>, count: usize, is_extreme: bool) -> Vec<f32> {
    let (kind, seed) = (tape.below(if is_extreme { 12 } else { 6 }), tape.below(256));
    let sizes = [1e-40, 1e-25, 1e18, if seed < 64 { 1.5e38 } else { 1e-44 }];
    let value = |(n, value): (usize, f32)| match kind {
        1 => 0.0,
        2 => value.round(),
        3 if n < count.div_ceil(2) => 0.0,
        6..=9 => value * sizes[kind - 6],
        10 => value * [1.0, 0.0, 1e-40, 1e15][(n + seed) % 4],
        _ => value,
    };
    random(seed, count, 2.0).into_iter().enumerate().map(value).collect()
}

fn run(setup: &Setup, on: Backend, tape: &mut Tape<'_>, tally: &mut Tally) -> Result<(), String> {
    let recipe = Recipe::parse(&setup.to_toml()).map_err(|error| error.to_string())?;
    let (mut model, mut interpreter) = (on.model(&recipe, &setup.specs()), Interpreter::new(setup));
    let (is_extreme, sizes) = (tape.one_in(2), setup.specs().iter().map(|spec| spec.elements()).collect::<Vec<_>>());
    for call in 0..STEPS {
        for (n, &size) in sizes.iter().enumerate().filter(|_| call % 3 == 0) {
            let is_extreme = is_extreme && tape.one_in(3);
            model.set_weights(n, &values(tape, size, is_extreme));
        }
        if tape.one_in(12) {
            let n = tape.below(sizes.len());
            model.optimizer().reset_state(Some(&[setup.tensors[n].0])).unwrap();
            interpreter.reset_state(n);
        }
        let always = tape.below(4);
        let mut grad =
            |n: usize| if n != always && tape.one_in(4) { vec![] } else { values(tape, sizes[n], is_extreme) };
        let grads: Vec<_> = (0..sizes.len()).map(&mut grad).collect();

        let weights: Vec<_> = (0..sizes.len()).map(|n| model.weights(n)).collect();
        let before = (model.checkpoint(), interpreter.clone());
        let checked = interpreter.check_step(&mut model, &grads, tally);
        let stats =
            checked.map_err(|fault| format!("call {call}: {fault}\nweights {weights:?}\ngradients {grads:?}"))?;
        // Nothing can be learnt from steps on NaN, so that step is taken back.
        if stats.diverged.is_some() {
            weights.iter().enumerate().for_each(|(n, weights)| model.set_weights(n, weights));
            model.optimizer().restore(&before.0).unwrap();
            interpreter = before.1;
        }
    }
    Ok(())
}

fn check(cases: usize, on: Backend) {
    let tally = RefCell::new(Tally::default());
    for_each_tape(cases, 1200, |tape| {
        let (for_rules, for_values) = tape.split_at(800);
        let setup = wild_writer::setup(&mut Tape(for_rules.iter()));
        let result = run(&setup, on, &mut Tape(for_values.iter()), &mut tally.borrow_mut());
        result.map_err(|fault| format!("{fault}\n{}", setup.to_toml()))
    });
    let tally = tally.into_inner();
    println!("{} recipes agree on {on:?}: {tally:?}", tally.steps / STEPS);
    // Ranges that allow anything, or steps that do nothing, would agree with any compiler.
    let is_telling = tally.applied > tally.steps / 2 && tally.tight > tally.values * 2 / 3 && tally.diverged > 0;
    assert!(is_telling, "all agree, but the sample is too small or too loose to tell: {tally:?}");
}

#[test]
fn the_cpu_agrees_with_the_interpreter() {
    check(1000, Backend::Cpu);
}

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn cuda_agrees_with_the_interpreter() {
    check(12, Backend::CudaFused);
}
