//! The product kernels and the reductions over columns, at sizes that cross their tiles and strips.

use recipe::internal::device::isa::Isa;
use recipe::internal::exec::{ExecutorKind, Options};
use recipe::internal::verify::synthetic::random;
use recipe::{DType, Device, Recipe};

use super::written;
use crate::harness::Backend::{CudaFused, CudaSplit, Reference};
use crate::harness::*;

/// Rules without a reduction or a constant, whose every bit is fixed. They read operands in each direction.
fn exact_rules() -> impl Iterator<Item = (Recipe, &'static str)> {
    ["bf16", "fp16", ""].into_iter().map(|cast| {
        let body = format!(
            "let x = {cast}(wide(grad))\nlet y = {cast}(wide(param))\nlet s = {cast}(x @ x')\n\
             let r = {cast}(sym(s + x @ y'))\nlet q = {cast}(y @ x')\nparam = unwide({cast}(r @ q') @ x + y)"
        );
        (written(&body, ""), cast)
    })
}

fn weights(mut model: Model) -> Vec<Vec<f32>> {
    model = model.with_random_weights();
    assert_eq!(model.step_random(1).diverged, None);
    (0..model.0.count()).map(|n| model.weights(n)).collect()
}

#[test]
fn every_instruction_set_and_count_of_threads_gives_the_references_bits() {
    let specs = tensors(DType::F32, &[&[1, 1], &[1, 9], &[7, 1], &[5, 3], &[33, 530], &[261, 101], &[5, 3]]);
    for (recipe, cast) in exact_rules() {
        let expected = weights(Reference.model(&recipe, &specs));
        for (isa, threads) in Isa::all().flat_map(|isa| [(isa, 1), (isa, 5)]) {
            let options = Options { executor: ExecutorKind::Cpu(isa), ..Options::default() };
            let model = Model::new(builder(&recipe, &Device::cpu_with_threads(threads)), options, &specs);
            assert!(weights(model) == expected, "{cast} with {isa} on {threads} threads");
        }
    }
}

#[test]
fn a_square_of_several_tiles_is_mirrored_whole() {
    let (recipe, specs) = (written("param = (grad @ grad') @ param", ""), tensors(DType::F32, &[&[1100, 3]]));
    assert!(weights(Backend::Cpu.model(&recipe, &specs)) == weights(Reference.model(&recipe, &specs)));
}

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn the_tile_kernel_gives_those_bits_too_and_cublas_comes_close() {
    let specs = tensors(DType::F32, &[&[1, 9], &[7, 1], &[5, 3], &[67, 66], &[3, 35], &[5, 3], &[1, 1]]);
    for (recipe, cast) in exact_rules() {
        let expected = weights(Reference.model(&recipe, &specs));
        let [tiles, cublas] = ["tiles", "cublas"]
            .map(|way| weights(CudaSplit.model(&recipe.with("step.products", way).unwrap(), &specs)));
        assert!(tiles == expected, "{cast}");
        let share = if cast.is_empty() { 1e-5 } else { 2e-2 };
        cublas.iter().zip(&expected).for_each(|(found, expected)| close(cast, found, &widened(expected), share));
    }
}

/// Sums, squares beyond f32's range and peaks, over strips that blocks cut and rows that are longer than a piece.
fn columns_are_reduced(on: Backend, longest: usize) {
    let body = "state a, b, c per column\na = sum(grad, column)\nb = norm(grad * 1e25 + param, column)\n\
                c = amax(grad * rms(grad, row), column)\nparam = a + c";
    let recipe = written(body, "group=[{match='b',block={rows=[1,270,40]}},{match='c',view='stack'}]");
    let shapes: [&[usize]; 4] = [&[600, 7], &[311, 12], &[90, 3, 2], &[2, longest]];
    let blocks: [&[usize]; 4] = [&[600], &[1, 270, 40], &[3; 90], &[2]];
    let mut model = on.model(&recipe, &tensors(DType::F32, &shapes));
    let grads: Vec<_> = (0..4).map(|n| random(n, model.0.elements(n), 1.0)).collect();
    model.step(&grads.iter().map(Vec::as_slice).collect::<Vec<_>>());
    for (n, name) in ["a", "b", "c", "d"].into_iter().enumerate() {
        let (width, grad) = (shapes[n][shapes[n].len() - 1], widened(&grads[n]));
        let (mut rows, mut expected) = (grad.chunks(width), [vec![], vec![], vec![]]);
        for &count in blocks[n] {
            let rows: Vec<(&[f64], f64)> =
                rows.by_ref().take(count).map(|row| (row, norm(row) / (width as f64).sqrt())).collect();
            for column in 0..width {
                let own: Vec<f64> = rows.iter().map(|(row, _)| row[column]).collect();
                expected[0].push(own.iter().sum());
                expected[1].push(norm(&own) * 1e25);
                expected[2].push(rows.iter().map(|(row, rms)| (row[column] * rms).abs()).fold(0.0, f64::max));
            }
        }
        ["a", "b", "c"]
            .iter()
            .zip(&expected)
            .for_each(|(state, expected)| close(name, &model.state(name, state), expected, 1e-6));
    }
}

#[test]
fn columns_are_reduced_on_the_cpu() {
    columns_are_reduced(Backend::Cpu, 70_001);
}

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn columns_are_reduced_on_cuda() {
    columns_are_reduced(CudaFused, 4099);
}

#[test]
fn scratch_is_one_wave_of_matrices() {
    let scratch = |name: &str, limit: &str| {
        let mut model = Backend::Cpu
            .model(&rule(name, &format!("step.scratch={limit}")), &tensors(DType::F32, &[&[500_usize, 200][..]; 5]));
        let text = model.optimizer().explain();
        text.lines()
            .find(|line| line.contains("scratch for"))
            .unwrap()
            .split_whitespace()
            .skip(4)
            .take(2)
            .collect::<Vec<_>>()
            .join(" ")
    };
    // 4 s l + 4 s^2 bytes for each, and some padding.
    assert_eq!(
        [scratch("muon", "1"), scratch("muon", "1200000"), scratch("muon", "2^28")],
        ["560.4 kB", "1.1 MB", "2.8 MB"]
    );
    assert_eq!(scratch("gram_muon", "1"), "800.9 kB");
}
