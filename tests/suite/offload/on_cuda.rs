//! Offload from a CUDA device: its link, its checksum kernel and its pinned memory.

use recipe::DType;

use super::MODES;
use crate::harness::Backend::{Cpu, CudaFused};
use crate::harness::*;

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn every_mode_gives_the_bits_of_the_cpu() {
    let plain = shipped("adam_fp16", "schedule.warmup=1 clip.max_norm=1000");
    for mode in MODES {
        let offloaded = with(plain.clone(), &format!("{mode} step.bucket=400"));
        let [found, expected] = [(CudaFused, &offloaded), (Cpu, &plain)].map(|(on, recipe)| {
            let mut model = on.model(recipe, &library_model(recipe, 900)).with_random_weights();
            let previewed = if has(recipe, "eager") { 4 } else { 0 };
            assert_eq!([1, 2].map(|seed| model.train_random(seed).previewed), [previewed; 2]);
            model.backward(&[&[1.0], &[1.0], &[1.0], &[NAN], NONE]);
            assert!(model.finish().skipped);
            model.set_weights(2, &[0.25]);
            model.train_random(3);
            model.everything()
        });
        found.assert_same(&expected);
    }
}

/// A preview stands only if the device's checksums equal the host's, and must fall if one element has changed.
#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn the_checksum_is_the_hosts_at_any_length_and_alignment_and_sees_any_element() {
    let recipe = rule("sgd", &format!("precision.dtype=bf16 optimizer.lr=0.5 {}", MODES[0]));
    for length in [1, 2, 3, 4, 5, 7, 1027, 40_001] {
        let mut model = CudaFused.model(&recipe, &tensors(DType::BF16, &[&[length]]));
        for (shift, at) in [0, length / 3, length / 2, length - 1].into_iter().enumerate() {
            model.0.relocate(0, [shift, 3 - shift]).unwrap();
            model.backward(&[&[0.0]]);
            assert_eq!(model.finish().previewed, 1, "{length} elements at {shift}");

            let (mut grad, before) = (vec![0.0; length], model.weights(0)[at]);
            model.backward(&[&grad]);
            grad[at] = 1.0;
            assert_eq!(model.step(&[&grad]).previewed, 0);
            assert_eq!(model.weights(0)[at], before - 0.5);
        }
    }
}
