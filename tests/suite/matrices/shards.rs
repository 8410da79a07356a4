//! Sharded steps with products and columns, on ranks that are threads.

use std::ops::Range;

use recipe::internal::verify::synthetic::random;
use recipe::{DType, ErrorKind, ParamSpec, Recipe};

use super::{On, written};
use crate::harness::Backend::{Cpu, CudaFused};
use crate::harness::*;
use crate::ranks::{connected, together};

/// The chunks of torch's DTensor, each held by this many ranks.
fn chunks(rows: usize, shards: usize, copies: usize) -> Vec<Range<usize>> {
    let size = rows.div_ceil(shards);
    (0..shards * copies).map(|rank| (rank % shards * size).min(rows)..((rank % shards + 1) * size).min(rows)).collect()
}

/// Each tensor's weights after these steps. A rank that holds a copy must agree with the first.
fn train(
    On(on, products): On,
    recipe: &Recipe,
    shapes: &[&[usize]],
    [shards, copies]: [usize; 2],
    steps: &[Vec<Vec<f32>>],
) -> Vec<Vec<f32>> {
    let (count, recipe) = (shards * copies, recipe.with("step.products", products).unwrap());
    let run = |rank: usize, builder| {
        let all = |n: usize| chunks(shapes[n][0], shards, copies);
        let shard = |(n, spec): (usize, ParamSpec)| spec.shard(all(n)[rank].clone()).copies(copies).all_shards(all(n));
        let specs: Vec<_> = tensors(DType::F32, shapes).into_iter().enumerate().map(shard).collect();
        let mut model = Model::new(builder, on.options(), &specs);
        (0..specs.len()).for_each(|n| model.set_weights(n, &[0.0]));
        for grads in steps {
            let own = grads.iter().enumerate().map(|(n, grad)| {
                let (rows, width) = (all(n)[rank].clone(), grad.len() / shapes[n][0]);
                &grad[rows.start * width..rows.end * width]
            });
            model.step(&own.collect::<Vec<_>>());
        }
        (0..specs.len()).map(|n| model.weights(n)).collect::<Vec<_>>()
    };
    let ranks = together(connected(on, &recipe, count).0, run);
    assert!((shards..count).all(|rank| ranks[rank] == ranks[rank - shards]));
    (0..shapes.len()).map(|n| ranks[..shards].iter().flat_map(|rank| rank[n].clone()).collect()).collect()
}

fn agrees_with_one_rank(on: On, recipe: &Recipe, layout: [usize; 2]) {
    let shapes: [&[usize]; 5] = [&[18, 5], &[3, 7], &[18, 5], &[5, 2, 3], &[12, 4]];
    let recipe = with(
        recipe.clone(),
        "precision.casts=false clip.rule=global_norm group=[{match='d',view='stack'},{match='e',block={rows=[7,1,4]}}]",
    );
    let grads = |step: usize| (0..5).map(|n| random(10 * step + n, shapes[n].iter().product(), 1.0)).collect();
    let mut steps: Vec<Vec<Vec<f32>>> = (0..4).map(grads).collect();
    // One rank overflows in one step, and a tensor has no gradient in the next.
    steps[1][1][20] = INF;
    steps[2][0].clear();
    let mut whole = On(Cpu, "auto").model(&recipe, &tensors(DType::F32, &shapes));
    steps.iter().for_each(|grads| _ = whole.step(&grads.iter().map(Vec::as_slice).collect::<Vec<_>>()));
    for (n, found) in train(on, &recipe, &shapes, layout, &steps).iter().enumerate() {
        close(&format!("tensor {n} on {layout:?}"), found, &widened(&whole.weights(n)), 2e-4);
    }
}

/// Goes back and forth between products and a rank's own elements, and reduces a square matrix on the way.
fn mixed() -> Recipe {
    let body = "state c per column\nlet x = grad / norm(grad, block)\nlet s = x @ x'\n\
                let y = (s / norm(s, block)) @ x + param * rms(x, row)\nc = c + mean(y, column)\n\
                param = y @ (y' @ x) * mean(s, tensor) + 0.1 * c";
    written(body, "")
}

#[test]
fn uneven_and_empty_shards_give_the_unsharded_result() {
    let library = ["muon", "normuon", "gram_muon", "adafactor", "came"].map(|name| rule(name, ""));
    for recipe in library.into_iter().chain([mixed()]) {
        // With 8 shards, two have none of the 18 rows.
        for (layout, settings) in
            [([8, 1], ""), ([2, 2], "step.scratch=1"), ([3, 1], "step.offload=true step.scratch=900")]
        {
            agrees_with_one_rank(On(Cpu, "auto"), &with(recipe.clone(), settings), layout);
        }
    }
}

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn shards_agree_on_cuda() {
    agrees_with_one_rank(On(CudaFused, "auto"), &mixed(), [4, 1]);
}

#[test]
fn normuon_measures_the_whole_matrix() {
    let recipe = rule("normuon", "optimizer.lr=1 precision.casts=false");
    let weights = train(On(Cpu, "auto"), &recipe, &[&[2, 1]], [2, 1], &[vec![vec![3.0, 4.0]]]);
    close("weights", &weights[0], &[-0.696; 2], 1e-3);
}

#[test]
fn a_cut_matrix_needs_every_shard_and_a_way_to_move_rows() {
    let builder = Cpu.builder(&rule("muon", "")).sharded(0, 2, |_| Ok(()));
    let spec = ParamSpec::new("w", &[4, 2], DType::F32).shard(0..2);
    for (shards, words) in [
        (vec![], "`all_shards` must list"),
        (vec![0..2, 3..4], "do not cover"),
        (vec![0..2, 2..4], "needs `all_to_all`"),
    ] {
        refused(builder.clone().build(&[spec.clone().all_shards(shards)]), ErrorKind::Usage, &[words]);
    }
}
