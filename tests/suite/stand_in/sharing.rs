//! A GPU that others use too: another client has part of it, or another stream is capturing.

use cudarc::driver::sys::CUstream_flags::CU_STREAM_NON_BLOCKING;

use super::*;

/// It has a magnitude reset, and so a second kernel that searches for the threshold.
fn searching() -> Model {
    let recipe = shipped("adam_fp16", "schedule.warmup=0 step.clock=attempted");
    let recipe = recipe.with("reset", "{ every = 2, mode = 'magnitude', ratio = 0.5 }").unwrap();
    CudaFused.model(&recipe, &tensors(DType::F16, &[&[9], &[3, 40], &[70]])).with_random_weights()
}

#[test]
#[ignore = "needs the stand-in driver: run scripts/test"]
fn a_refused_cooperative_launch_gives_way_to_the_split_form_at_any_step() {
    let driver = Driver::new();
    let run = |refusal: &str, from: usize| {
        driver.set("");
        let mut model = searching();
        for step in 0..4 {
            driver.set(if step < from { "" } else { refusal });
            assert_eq!(model.step_random(step).reset, step == 2);
        }
        // The launch is not tried again.
        driver.set(if refusal.is_empty() { "" } else { "fail=cuLaunchCooperativeKernel:999" });
        assert_eq!(model.step_random(4).applied, 5);
        model.everything()
    };
    let fused = run("", 0);
    for (refusal, from) in [("share=25", 0), ("share=25", 2), ("cooperative=0", 1)] {
        assert_eq!(run(refusal, from).differences(&fused), [""; 0], "{refusal} from step {from}");
    }
}

#[test]
#[ignore = "needs the stand-in driver: run scripts/test"]
fn a_refusal_during_a_capture_records_the_split_form_and_earlier_graphs_still_run() {
    let (driver, recipe) = (Driver::new(), rule("adam", "optimizer.lr=0.1"));
    let mut model = CudaFused.model(&recipe, &vectors(&[9]));
    model.step_all(1.0);
    let stream = capture::Stream::new(CU_STREAM_NON_BLOCKING).unwrap();
    let replays = ["", "share=0"].map(|settings| {
        driver.set(settings);
        stream.capture(&mut model.0, Box::new(|| Ok(()))).unwrap()
    });
    let [[fused], [split]] = replays.map(|replay| driver.during(["launches"], || replay().unwrap()));
    assert!(fused == 1 && split > 1, "{fused} and {split} launches");
    all_near(&model.weights(0), &[0.7]);
}

#[test]
#[ignore = "needs the stand-in driver: run scripts/test"]
fn a_split_form_that_cannot_be_loaded_is_an_error_and_changes_nothing() {
    let (driver, mut model) = (Driver::new(), CudaFused.model(&rule("adam", "optimizer.lr=0.1"), &vectors(&[9])));
    model.step_all(1.0);
    let before = model.everything();
    driver.set("share=0 fail=cuModuleLoadData:2");
    refused(model.0.step(), ErrorKind::Device, &["cannot load the kernel"]);
    model.everything().assert_same(&before);
    driver.set("share=0");
    model.step_all(1.0);
    all_near(&model.weights(0), &[0.8]);
}

#[test]
#[ignore = "needs the stand-in driver: run scripts/test"]
fn a_capture_survives_optimizers_that_come_and_go_and_they_leak_nothing() {
    let work = || capture::survives_other_optimizers(100).unwrap();
    let [allocations, frees] = Driver::new().during(["allocations", "frees"], work);
    assert_eq!(allocations, frees);
}
