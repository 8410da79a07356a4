//! A steady-state step on the CPU allocates nothing, on any of its threads.

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::Command;
use std::sync::atomic::{AtomicIsize, AtomicU64, Ordering::Relaxed};

use recipe::{Device, Param, ParamSpec};

use crate::harness::*;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);

struct Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        LIVE_BYTES.fetch_add(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations_in(work: impl FnOnce()) -> u64 {
    let before = ALLOCATIONS.load(Relaxed);
    work();
    ALLOCATIONS.load(Relaxed) - before
}

pub fn live_bytes() -> isize {
    LIVE_BYTES.load(Relaxed)
}

/// The counts are the whole process's. Unless this test is alone in it, runs the test again in one where it is.
pub fn is_alone(test: &str) -> bool {
    const ALONE: &str = "RECIPE_TEST_ALONE";
    if std::env::var_os(ALONE).is_some() {
        return true;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args(["--exact", test, "--show-output"]).env(ALONE, "1").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
    print!("{text}");
    false
}

#[test]
fn a_step_allocates_nothing() {
    if !is_alone("allocations::a_step_allocates_nothing") {
        return;
    }
    assert!(allocations_in(|| drop(std::hint::black_box(vec![1]))) > 0);
    for recipe in recipes_without_offload() {
        let recipe = with(recipe, "reset.every=2");
        let specs = library_model(&recipe, 50_000);
        let device = Device::cpu_with_threads(3);
        let mut model = Model::new(builder(&recipe, &device), Default::default(), &specs);
        model.set_grads(&vec![&[0.5_f32][..]; specs.len()]);
        assert_steady(recipe.name(), || (0..4).for_each(|_| model.0.step().unwrap()));
    }

    let specs = [ParamSpec::new("a", &[200_000], recipe::DType::F32)];
    let recipe = rule("adam", "scaler.init=8 clip.rule=global_norm");
    let mut optimizer = builder(&recipe, &Device::cpu_with_threads(3)).build(&specs).unwrap();
    let (mut weights, grads) = ([(); 2].map(|()| vec![0.0_f32; 200_000]), [1.0, NAN, 2.0].map(|g| vec![g; 200_000]));
    assert_steady("moving slices, and skips", || {
        for call in 0..6 {
            optimizer.step(&mut [Param::slices(&mut weights[call % 2], Some(&grads[call % 3][..]))]).unwrap();
        }
    });
}

/// A thread may allocate as it starts, at a time of the system's choosing, so a few rounds may count.
fn assert_steady(what: &str, mut round: impl FnMut()) {
    let counts = [(); 12].map(|()| allocations_in(&mut round));
    assert!(counts.iter().filter(|&&count| count > 0).count() <= 4, "{what}: {counts:?}");
}
