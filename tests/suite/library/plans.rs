//! What the library's rules cost: passes, bytes, and how their reductions are cut up.

use recipe::internal::back::cuda::Tuning;
use recipe::internal::front::{Settings, library};
use recipe::internal::ir::Level;
use recipe::internal::layout::geometry::{Geometry, Tiling};
use recipe::internal::plan::Plan;
use recipe::{DType, Recipe};

use super::{parse, plan, specs};

/// The plan for a model whose names give Adam-mini each kind of block. Its first variant is a matrix's.
fn planned(recipe: &Recipe) -> Plan {
    let shapes: [(&str, &[usize]); 4] =
        [("other", &[64, 64]), ("q_proj", &[64, 64]), ("mlp", &[64, 64]), ("bias", &[64])];
    plan(&recipe.with("schedule", false).unwrap(), &specs(&shapes, recipe.dtype())).1
}

fn passes(optimizer: &str, tables: &str) -> usize {
    planned(&parse(&format!("optimizer.rule = '{optimizer}'\n{tables}"))).passes().count()
}

#[test]
fn clipping_by_a_factor_adds_no_pass() {
    for clip in ["global_norm", "tensor_norm", "agc", "zclip"] {
        let tables = format!("clip.rule = '{clip}'\nscaler = {{}}");
        assert_eq!(["adamw", "adam_mini", "lamb"].map(|rule| passes(rule, &tables)), [2, 2, 3], "{clip}");
    }
    assert_eq!(["adamw", "adam_mini", "lamb"].map(|rule| passes(rule, "clip.rule = 'value'")), [2, 2, 2]);
}

#[test]
fn zero_and_random_resets_add_no_pass_and_no_traffic() {
    for file in library::recipes() {
        let recipe = parse(file.text).with("reset", false).unwrap();
        let cost = |plan: Plan| (plan.passes().count(), plan.bytes_moved(0));
        for reset in ["{ every = 10 }", "{ at = [3, 8], mode = 'random', ratio = 0.999 }"] {
            assert_eq!(cost(planned(&recipe.with("reset", reset).unwrap())), cost(planned(&recipe)), "{}", file.name);
        }
    }
}

#[test]
fn different_rules_share_their_passes() {
    let groups = "clip.rule = 'global_norm'
        group = [{ match = 'mlp', rule = 'lion' }, { match = 'q_proj', rule = 'lamb' }, { max_ndim = 1, rule = 'sgd' }]";
    let plan = planned(&parse(&format!("optimizer.rule = 'stable_adamw'\n{groups}")));
    assert_eq!((plan.layouts.len(), plan.passes().count()), (4, 3));
}

#[test]
fn adam_8bit_holds_little_more_than_seven_bytes() {
    assert_eq!(planned(&Recipe::load("adam_8bit_bf16").unwrap()).bytes_held(0), 7.125);
}

#[test]
fn unused_state_is_not_held() {
    for (keys, expected) in [
        ("rule = 'sgd'", &[][..]),
        ("rule = 'sgd', momentum = 0.9", &["momentum_buffer"]),
        ("rule = 'rmsprop'", &["square_avg"]),
        ("rule = 'rmsprop', centered = true", &["square_avg", "grad_avg"]),
        ("rule = 'rmsprop', momentum = 0.9", &["square_avg", "momentum_buffer"]),
    ] {
        let plan = planned(&parse(&format!("optimizer = {{ {keys} }}")));
        let held: Vec<&str> = plan.layouts[0].arrays[2..].iter().map(|array| array.name.as_str()).collect();
        assert_eq!(held, expected, "{keys}");
    }
}

/// How a GPU cuts one tensor under Adam-mini.
fn cut(shape: &[usize], block: &str) -> (Geometry, Tiling) {
    let recipe = parse(&format!("optimizer.rule = 'adam_mini'\ngroup = [{{ match = '*', block = '{block}' }}]"));
    let (binding, plan) = plan(&recipe, &specs(&[("w", shape)], DType::F32));
    let Tuning { threads, piece, .. } = Tuning::default();
    let (tiling, rows) =
        (Tiling { piece, threads, teams: true }, Settings::new(recipe.config(), &binding.choices).rows);
    (Geometry::new(&binding.tensors, &plan.layouts, &rows, tiling).unwrap(), tiling)
}

#[test]
fn short_rows_are_reduced_side_by_side() {
    let (geometry, tiling) = cut(&[1 << 20, 16], "row");
    let record = geometry.records[0];
    // Neighbouring teams read neighbouring rows, and every thread of a block has a part of one.
    assert!((0..1000).all(|row| record.piece(row, tiling.piece).start == 16 * row));
    let team = record.width[Level::Element as usize] as usize;
    assert!((2..=4).contains(&team), "a team of {team}");
    assert!(record.per_job(Level::Element, tiling).is_multiple_of(tiling.threads / team));
    assert_eq!(record.per_job(Level::Row, tiling), tiling.threads);
    assert!([Level::Element, Level::Row].iter().all(|&level| geometry.jobs[level as usize].len() >= 512));
}

#[test]
fn one_large_block_is_reduced_by_the_whole_device() {
    let (geometry, tiling) = cut(&[10_000, 10_000], "tensor");
    let record = geometry.records[0];
    assert_eq!(geometry.jobs[Level::Element as usize].len(), 100_000_000_usize.div_ceil(tiling.piece));
    assert!(geometry.jobs[Level::Element as usize].len() >= 2048);
    // A whole block reads each piece, and a whole block adds up the pieces' sums.
    assert_eq!([Level::Element, Level::Tensor].map(|level| record.width[level as usize] as usize), [tiling.threads; 2]);
}
