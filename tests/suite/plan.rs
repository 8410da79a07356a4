//! What the planner makes of the library, and how tensors are cut.

use recipe::internal::back::cuda::{self, Form, Tuning};
use recipe::internal::exec::cpu;
use recipe::internal::front::{Binding, Settings, lower};
use recipe::internal::ir::{Fusion, Level};
use recipe::internal::layout::geometry::{Geometry, Tiling};
use recipe::internal::plan::{Loop, Plan};
use recipe::{DType, ParamSpec};

use crate::harness::*;

#[test]
fn passes_and_bytes() {
    let cases = [
        (shipped("adam_fp16", ""), 2, 28.0, 14.0),
        (shipped("adam_bf16", ""), 2, 28.0, 14.0),
        (shipped("adam_fp32", ""), 2, 32.0, 16.0),
        (shipped("adam_fp16", "clip.rule=tensor_norm"), 2, 28.0, 14.0),
        (shipped("adam_fp16", "reset.every=10"), 2, 28.0, 14.0),
        (shipped("adam_mini_bf16", ""), 2, 20.0, 10.0),
        (shipped("sgd_fp16", ""), 2, 20.0, 10.0),
        (shipped("lamb_fp16", ""), 3, 42.0, 14.0),
        (rule("sgd", ""), 2, 16.0, 8.0),
    ];
    for (recipe, passes, moved, held) in cases {
        let plan = plan(&recipe, Fusion::Fused);
        assert_eq!((plan.passes().count(), plan.bytes_moved(0), plan.bytes_held(0)), (passes, moved, held), "{plan}");
    }
}

#[test]
fn the_baselines_move_more() {
    let moved = |fusion| plan(&shipped("adam_fp16", ""), fusion).bytes_moved(0);
    assert_eq!(moved(Fusion::Staged), 60.0);
    assert!(moved(Fusion::PerOp) > 120.0);
}

#[test]
fn only_the_last_pass_stores() {
    for recipe in every_recipe() {
        let plan = plan(&recipe, Fusion::Fused);
        let lasts = |variant: usize, array: usize| !plan.layouts[variant].arrays[array].role.is_scratch();
        let stores = |pass: &[Vec<Loop>]| {
            let mut variants = pass.iter().enumerate();
            variants.any(|(variant, loops)| loops.iter().flat_map(Loop::stores).any(|array| lasts(variant, array)))
        };
        let stores: Vec<bool> = plan.passes().map(|pass| stores(pass)).collect();
        assert_eq!(stores.iter().position(|&stores| stores), Some(stores.len() - 1), "{plan}");
    }
}

fn kernel(settings: &str) -> String {
    cuda::print(&plan(&shipped("adam_fp16", settings), Fusion::Fused), Form::default()).text
}

#[test]
fn numbers_are_no_part_of_the_kernel() {
    assert!(
        kernel("optimizer.lr=0 optimizer.weight_decay=0 scaler.cap=4 clip.max_norm=inf schedule.warmup=0")
            == kernel("")
    );
}

#[test]
fn the_kernel_of_adam_fp16() {
    let text = kernel("");
    insta::assert_snapshot!(text[text.find("// ---- Phase 0").unwrap()..]);
}

#[test]
fn pieces_cover_a_huge_tensor_once() {
    let Tuning { threads, piece, .. } = Tuning::default();
    let shapes: [(&str, &[usize]); 3] =
        [("a", &[(1 << 31) + 8]), ("b", &[(1 << 32) + 8]), ("mlp", &[3, (1 << 31) + 1])];
    let specs = shapes.map(|(name, shape)| ParamSpec::new(name, shape, DType::BF16));
    let recipe = rule("adam_mini", "");
    let binding = Binding::new(recipe.config(), &specs, None).unwrap();
    let plan = Plan::new(&lower::step(recipe.config(), &binding.classes, Fusion::Fused).unwrap(), Fusion::Fused);
    let rows = Settings::new(recipe.config(), &binding.choices).rows;
    for tiling in [cpu::TILING, Tiling { piece, threads, teams: true }] {
        let geometry = Geometry::new(&binding.tensors, &plan.layouts, &rows, tiling).unwrap();
        let mut covered = [0; 3];
        for job in &geometry.jobs[Level::Element as usize] {
            let (record, covered) = (&geometry.records[job.tensor as usize], &mut covered[job.tensor as usize]);
            let (per_job, pieces) = (record.per_job(Level::Element, tiling), record.items[Level::Element as usize]);
            for index in (job.index as usize * per_job..pieces as usize).take(per_job) {
                let piece = record.piece(index, tiling.piece);
                assert!(piece.start == *covered && (1..=tiling.piece).contains(&piece.length), "{piece:?}");
                *covered += piece.length;
            }
        }
        assert_eq!(covered, shapes.map(|(_, shape)| shape.iter().product::<usize>()));
    }
}
