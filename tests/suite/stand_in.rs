//! What only the stand-in driver can show: counts of calls and bytes, other schedules, and failures.
//! On a real GPU, leave these out with `--skip stand_in`.

#[path = "../gpu/capture.rs"]
mod capture;
mod sharing;

use std::ffi::{CString, c_char};

use half::f16;
use libloading::Library;
use recipe::internal::bench;
use recipe::internal::exec::Options;
use recipe::internal::ir::Fusion;
use recipe::internal::verify::synthetic::random;
use recipe::{Buffer, DType, Device, ErrorKind, Param, ParamSpec};

use crate::harness::Backend::{Cpu, CudaFused};
use crate::harness::*;
use crate::sandbox::CliSandbox;

/// The stand-in's settings and counters, which belong to the calling thread.
struct Driver(Library);

impl Driver {
    const DEFAULTS: &str =
        "sms=2 order=forward lockstep=1 cooperative=1 share=100 driver_version=13000 devices=1 fail=";

    fn new() -> Self {
        assert!(std::env::var_os("SIM_CUDA").is_some(), "run this under scripts/with-sim-cuda");
        // SAFETY: the stand-in has no initialisers.
        Self(unsafe { Library::new("libcuda.so") }.unwrap())
    }

    /// Takes settings such as `sms=1 order=reverse`. All others return to their defaults.
    fn set(&self, settings: &str) {
        for setting in Self::DEFAULTS.split(' ').chain(settings.split_whitespace()) {
            let (key, value) = setting.split_once('=').unwrap();
            let [key, value] = [key, value].map(|text| CString::new(text).unwrap());
            // SAFETY: this is the function's type, and it only reads the strings.
            let status = unsafe {
                let set = self.0.get::<unsafe extern "C" fn(*const c_char, *const c_char) -> i32>("simCudaSet");
                set.unwrap()(key.as_ptr(), value.as_ptr())
            };
            assert_eq!(status, 0, "{setting}");
        }
    }

    fn count(&self, name: &str) -> u64 {
        let name = CString::new(name).unwrap();
        // SAFETY: this is the function's type, and it only reads the string.
        let count =
            unsafe { self.0.get::<unsafe extern "C" fn(*const c_char) -> u64>("simCudaCount").unwrap()(name.as_ptr()) };
        assert_ne!(count, u64::MAX, "{name:?}");
        count
    }

    /// How far some work moves the counters.
    fn during<const N: usize>(&self, names: [&str; N], work: impl FnOnce()) -> [u64; N] {
        let before = names.map(|name| self.count(name));
        work();
        std::array::from_fn(|n| self.count(names[n]) - before[n])
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.set("");
    }
}

/// Steps with gradients that move from tensor to tensor, and checks the calls and the results.
fn steady_state(tensors: usize, steps: usize, launches: u64) {
    let (driver, recipe) = (Driver::new(), shipped("adam_fp16", "clip=false schedule=false"));
    let specs: Vec<_> = (0..tensors).map(|n| ParamSpec::new(format!("t{n}"), &[5], DType::F16)).collect();
    let [cuda, cpu] = [CudaFused, Cpu].map(|on| {
        let device = on.device();
        let mut optimizer = builder(&recipe, &device).build(&specs).unwrap();
        let buffer = |n| device.upload(&random(n, 5, 1.0).into_iter().map(f16::from_f32).collect::<Vec<_>>()).unwrap();
        let [mut weights, mut grads]: [Vec<Buffer>; 2] =
            [0..tensors, tensors..2 * tensors + 1].map(|seeds| seeds.map(buffer).collect());
        for step in 0..steps {
            grads.rotate_left(1);
            let mut params: Vec<_> = weights.iter_mut().zip(&grads).map(|(w, g)| Param::buffers(w, Some(g))).collect();
            let counts =
                driver.during(["launches", "syncs", "allocations", "copies"], || optimizer.step(&mut params).unwrap());
            if on.is_cuda() && step > 0 {
                assert_eq!(counts, [launches, 0, 0, 0], "in step {step}");
            }
        }
        let moments: Vec<_> = (0..tensors).map(|n| optimizer.state(&format!("t{n}"), "exp_avg").unwrap()).collect();
        (optimizer.stats().unwrap(), moments, weights.iter().map(|w| w.read::<f16>().unwrap()).collect::<Vec<_>>())
    });
    assert_eq!(cuda.0.applied, steps as u64);
    near(cuda.0.grad_norm, cpu.0.grad_norm);
    assert!(cuda.1 == cpu.1 && cuda.2 == cpu.2);
}

#[test]
#[ignore = "needs the stand-in driver: run scripts/test"]
fn a_step_is_one_launch_with_1_tensor() {
    // Long enough to go round the ring that stalls are reported through.
    steady_state(1, 70, 1);
}

#[test]
#[ignore = "needs the stand-in driver: run scripts/test"]
fn a_step_is_one_launch_with_400_tensors() {
    steady_state(400, 3, 1);
}

#[test]
#[ignore = "needs the stand-in driver: run scripts/test"]
fn a_step_is_one_launch_with_4000_tensors() {
    steady_state(4000, 2, 1);
}

#[test]
#[ignore = "needs the stand-in driver: run scripts/test"]
fn more_addresses_than_fit_in_a_launch_are_uploaded_by_kernels() {
    steady_state(4100, 2, 3);
}

#[test]
#[ignore = "needs the stand-in driver: run scripts/test"]
fn counted_bytes_are_the_plans() {
    let (driver, elements) = (Driver::new(), 256 * 1024);
    // The count cannot tell memory from cache, which serves a column's value for every row, nor see into cuBLAS.
    let is_plain = |recipe: &recipe::Recipe| !["adafactor", "muon"].iter().any(|rule| recipe.name().starts_with(rule));
    for recipe in recipes_without_offload().filter(is_plain) {
        let specs = [ParamSpec::new("lora_A", &[256, 1024], recipe.dtype())];
        // The pieces of a large model, which would take too long to interpret.
        let options = Options { tuning: Some(Default::default()), ..Options::default() };
        let mut model = bench::prepare(&recipe, &specs, &CudaFused.device(), options).unwrap();
        model.step().unwrap();
        let counted: u64 = driver.during(["bytes_read", "bytes_written"], || model.step().unwrap()).iter().sum();
        assert_eq!(model.optimizer.stats().unwrap().applied, 2);
        let (counted, planned) = (counted as f64 / elements as f64, plan(&recipe, Fusion::Fused).bytes_moved(0));
        println!("{}: {counted:.3} bytes counted for each parameter, {planned} planned", recipe.name());
        assert!((counted / planned - 1.0).abs() <= 0.03, "{}: {counted} for {planned}", recipe.name());
    }
}

fn trained(name: &str) -> Bits {
    let recipe = shipped(name, "schedule.warmup=0");
    let mut model = CudaFused.model(&recipe, &library_model(&recipe, 9000)).with_random_weights();
    assert!(!model.step_random(1).skipped && model.step_all(NAN).skipped && !model.step_random(2).skipped);
    model.everything()
}

#[test]
#[ignore = "needs the stand-in driver: run scripts/test"]
fn no_schedule_of_blocks_or_threads_changes_a_bit() {
    let driver = Driver::new();
    for name in ["adam_fp16", "adam_mini_bf16", "lamb_fp16"] {
        driver.set("");
        let usual = trained(name);
        for settings in ["sms=1", "order=reverse", "sms=3 order=7", "sms=40 order=8", "lockstep=0 order=9"] {
            driver.set(settings);
            assert_eq!(trained(name).differences(&usual), [""; 0], "{name} with {settings}");
        }
    }
}

#[test]
#[ignore = "needs the stand-in driver: run scripts/test"]
fn without_cooperative_launch_the_split_form_runs() {
    let driver = Driver::new();
    let mut runs = Vec::new();
    let [[fused], [split]] = ["", "cooperative=0"].map(|settings| {
        driver.set(settings);
        driver.during(["launches"], || runs.push(trained("adam_fp16")))
    });
    assert!(fused == 3 && split >= 6, "{fused} and {split} launches");
    runs[1].assert_same(&runs[0]);
}

#[test]
#[ignore = "needs the stand-in driver: run scripts/test"]
fn a_device_that_cannot_be_used_says_why() {
    let driver = Driver::new();
    refused(Device::cuda(1), ErrorKind::Device, &["no cuda:1"]);
    driver.set("devices=0");
    refused(Device::cuda(0), ErrorKind::Device, &["no GPU can be used"]);
    driver.set("driver_version=12080");
    refused(Device::cuda(0), ErrorKind::Device, &["CUDA 12.8", "older than NVRTC 13", "nvidia-cuda-nvrtc-cu12"]);
}

#[test]
#[ignore = "needs the stand-in driver: run scripts/test"]
fn a_failure_while_building_is_an_error_and_leaks_nothing() {
    let (driver, device) = (Driver::new(), CudaFused.device());
    let cases = [
        ("cuMemAlloc_v2:2:1", "cannot allocate"),
        ("cuMemAlloc_v2:2:2", "CUDA_ERROR_OUT_OF_MEMORY"),
        ("cuMemHostAlloc:2", "cuMemHostAlloc failed"),
        ("cuModuleLoadData:218", "cannot load the kernel"),
        ("cuMemcpyHtoDAsync_v2:999", "cuMemcpyHtoDAsync failed"),
    ];
    for (failure, words) in cases {
        driver.set(&format!("fail={failure}"));
        let build = || refused(builder(&rule("adam", ""), &device).build(&vectors(&[9])), ErrorKind::Device, &[words]);
        let [allocations, frees] = driver.during(["allocations", "frees"], build);
        assert_eq!(allocations, frees, "{failure}");
    }
}

#[test]
#[ignore = "needs the stand-in driver: run scripts/test"]
fn too_little_pinned_memory_is_an_error_with_the_figure() {
    let (driver, device) = (Driver::new(), CudaFused.device());
    driver.set("fail=cuMemHostAlloc:2");
    let result = builder(&shipped("adam_offload_bf16", ""), &device).build(&tensors(DType::BF16, &[&[1000, 1000]]));
    refused(result, ErrorKind::Device, &["pin", "4.0 MB"]);
}

#[test]
#[ignore = "needs the stand-in driver: run scripts/test"]
fn a_failed_launch_is_an_error_and_can_be_repeated() {
    let (driver, mut model) = (Driver::new(), CudaFused.model(&rule("adam", "optimizer.lr=0.1"), &vectors(&[9])));
    model.step_all(1.0);
    let before = model.everything();
    driver.set("fail=cuLaunchCooperativeKernel:701:1");
    refused(model.0.step(), ErrorKind::Device, &["cuLaunchCooperativeKernel failed"]);
    model.everything().assert_same(&before);
    assert_eq!(model.step_all(1.0).applied, 2);
    all_near(&model.weights(0), &[0.8]);
}

#[test]
#[ignore = "needs the stand-in driver: run scripts/test"]
fn commands_report_driver_errors() {
    let sandbox = CliSandbox::new().env("SIM_CUDA_FAIL", "cuMemAlloc_v2:2");
    sandbox.run("verify adam_fp16 --device cuda").exits(1).says("cannot allocate");
    let sandbox = CliSandbox::new().env("SIM_CUDA_DRIVER_VERSION", "12080");
    sandbox.run("verify sgd_fp16").exits(0).says("using the CPU, because the driver supports CUDA 12.8");
}
