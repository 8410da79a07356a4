//! The wild rules again, with previews and with gradient release, held to the bits of their ordinary step.

use std::cell::Cell;

use recipe::{ErrorKind, Recipe};

use super::wild::values;
use super::{Tape, for_each_tape, wild_writer};
use crate::harness::Backend::Cpu;
use crate::harness::*;
use crate::interpreter::Setup;

/// How many steps were compared, and how many of those used a preview.
fn run(setup: &Setup, mode: &str, tape: &mut Tape<'_>) -> Result<[usize; 2], String> {
    let plain = Recipe::parse(&setup.to_toml()).map_err(|error| error.to_string())?;
    let other = match plain.with("step", format!("{{ clock = 'attempted', {mode} }}")) {
        Err(error) if error.kind() == ErrorKind::Recipe && !mode.contains("offload") => return Ok([0; 2]),
        other => other.map_err(|error| error.to_string())?,
    };
    let clock = if setup.counts_attempts { "step.clock=attempted" } else { "step.clock=applied" };
    let mut models = [plain, with(other, clock)].map(|recipe| Cpu.model(&recipe, &setup.specs()));
    let (sizes, mut counts): (Vec<usize>, _) = (setup.specs().iter().map(|spec| spec.elements()).collect(), [0; 2]);
    for (n, &size) in sizes.iter().enumerate() {
        let weights = values(tape, size, false);
        models.iter_mut().for_each(|model| model.set_weights(n, &weights));
    }
    for call in 0..8 {
        let (always, is_extreme) = (tape.below(4), tape.one_in(6));
        let grad = |n: usize| if n != always && tape.one_in(4) { vec![] } else { values(tape, sizes[n], is_extreme) };
        let grads: Vec<_> = (0..sizes.len()).map(grad).collect();
        let [expected, mut found] = models.each_mut().map(|model| {
            model.backward(&grads.iter().map(Vec::as_slice).collect::<Vec<_>>());
            model.finish()
        });
        if !mode.contains("offload") {
            // An overflow costs only its own tensor, and the first to diverge is the first in the backward pass.
            if expected.skipped {
                return Ok(counts);
            }
            found.diverged = found.diverged.map(|own| expected.diverged.clone().unwrap_or(own));
        }
        counts = [counts[0] + 1, counts[1] + usize::from(std::mem::take(&mut found.previewed) > 0)];
        if format!("{found:?}") != format!("{expected:?}") {
            return Err(format!("call {call}: {found:?} for {expected:?}\n{grads:?}"));
        }
        if expected.diverged.is_some() {
            break;
        }
    }
    let differences = models[1].everything().differences(&models[0].everything());
    if differences.is_empty() { Ok(counts) } else { Err(format!("{differences:?} differ")) }
}

/// Those counts for each recipe, on average.
fn check(mode: &str) -> [f64; 2] {
    let (recipes, counts) = (Cell::new(0.0), Cell::new([0; 2]));
    for_each_tape(150, 1200, |tape| {
        let (for_rules, for_values) = tape.split_at(800);
        let setup = wild_writer::setup(&mut Tape(for_rules.iter()));
        let own =
            run(&setup, mode, &mut Tape(for_values.iter())).map_err(|fault| format!("{fault}\n{}", setup.to_toml()))?;
        recipes.set(recipes.get() + 1.0);
        counts.set([0, 1].map(|n| counts.get()[n] + own[n]));
        Ok(())
    });
    println!("{} recipes agree with {mode}: {:?} steps, all and previewed", recipes.get(), counts.get());
    counts.get().map(|count| count as f64 / recipes.get())
}

#[test]
fn previews_change_no_bit() {
    let [_, previewed] = check("offload = true, eager = true, bucket = 1");
    assert!(previewed > 1.0, "all agree, but {previewed} previewed steps for each recipe are too few to tell");
}

#[test]
fn release_changes_no_bit_or_is_refused() {
    let [steps, _] = check("release = true");
    assert!(steps > 0.5, "all agree, but {steps} released steps for each recipe are too few to tell");
}

/// A preview's loop lists its constants anew.
#[test]
fn a_preview_keeps_the_sign_of_a_zero() {
    let source = "optimizer o(lr = 1, const c = 0) { param = if grad == 0 then -3 * c else 1 }";
    let plain = Recipe::parse(&format!("optimizer.source = '{source}'")).unwrap();
    let [expected, found] = [plain.clone(), with(plain, "step.offload=true step.eager=true")].map(|recipe| {
        let mut model = Cpu.model(&recipe, &vectors(&[2]));
        model.backward(&[&[0.0, 1.0]]);
        (model.finish().previewed, model.weights(0)[0].to_bits())
    });
    assert_eq!([expected, found], [0, 1].map(|previewed| (previewed, (-0.0_f32).to_bits())));
}
