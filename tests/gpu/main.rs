//! The checks that need a real GPU. `scripts/gpu-check` bundles and runs them.
//!
//! Usage: `gpu-check stress | graph | capture | refused | huge | sweep RECIPE WORKLOAD [THREADS,PIECE,IN_FLIGHT]...`

mod capture;

use std::error::Error;

use clap::ValueEnum;
use cudarc::driver::sys::CUstream_flags;
use half::bf16;
use recipe::internal::back::cuda::Tuning;
use recipe::internal::bench::{self, Workload};
use recipe::internal::exec::Options;
use recipe::internal::verify::synthetic::{SyntheticModel, random};
use recipe::{DType, Device, Optimizer, Param, ParamSpec, Recipe};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let device = Device::cuda(0)?;
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["stress"] => stress(&device),
        ["graph"] => graph(&device),
        ["capture"] => capture::survives_other_optimizers(1 << 26).map(|()| println!("both kinds of capture survived")),
        ["refused"] => refused(&device),
        ["huge"] => huge(&device),
        ["sweep", recipe, workload, ref tunings @ ..] => sweep(&device, recipe, workload, tunings),
        _ => Err("usage: gpu-check stress | graph | capture | refused | huge | sweep RECIPE WORKLOAD [THREADS,PIECE,IN_FLIGHT]...".into()),
    }
}

fn assert_same(a: &SyntheticModel, b: &SyntheticModel) -> Result {
    assert_eq!(a.optimizer.checkpoint()?, b.optimizer.checkpoint()?);
    for n in 0..a.count() {
        assert!(a.weights(n)? == b.weights(n)?, "parameter {n} differs");
    }
    Ok(())
}

/// Many short steps, whose barriers must give the bits that kernel boundaries give. The scale doubles
/// in each step, so a block that read anything stale would change the result.
fn stress(device: &Device) -> Result {
    const STEPS: u64 = 20_000;
    for name in ["lamb_fp16", "adam_mini_bf16"] {
        let recipe = Recipe::load(name)?.with("scaler.growth_interval", 1)?.with("scaler.cap", "2^15")?;
        let recipe = recipe.with("reset.every", 7)?.with("scaler.init", 64)?;
        let spec = |n: usize| ParamSpec::new(format!("mlp.{n}"), &[1 + n % 9, 3 + n % 500], recipe.dtype());
        let specs: Vec<ParamSpec> = (0..1000).map(spec).collect();
        let forms = [(true, None), (false, None), (false, Some(37))];
        let mut models = Vec::new();
        for (split, max_blocks) in forms {
            let mut model =
                bench::prepare(&recipe, &specs, device, Options { split, max_blocks, ..Options::default() })?;
            for step in 0..STEPS {
                if step % 5 < 2 {
                    model.set_grad(500, Some(&[if step % 5 == 0 { f32::INFINITY } else { 1.0 }]))?;
                }
                model.step()?;
            }
            assert_eq!(model.optimizer.stats()?.skipped_total, STEPS / 5);
            models.push(model);
        }
        models[1..].iter().try_for_each(|model| assert_same(&models[0], model))?;
        println!("{name}: {STEPS} fused steps on two grids equal the split form's, bit for bit");
    }
    Ok(())
}

/// A captured step, replayed under a schedule with one overflow, must equal ordinary steps.
fn graph(device: &Device) -> Result {
    const REPLAYS: usize = 50;
    let recipe = Recipe::load("adam_fp16")?.with("scaler.growth_interval", 10)?;
    let specs = Workload::Tiny.specs(recipe.dtype(), true);
    let mut plain = bench::prepare(&recipe, &specs, device, Options::default())?;
    let mut captured = bench::prepare(&recipe, &specs, device, Options::default())?;
    plain.step()?;
    captured.step()?;
    device.synchronize()?;

    let replay =
        capture::Stream::new(CUstream_flags::CU_STREAM_NON_BLOCKING)?.capture(&mut captured, Box::new(|| Ok(())))?;
    for step in 0..REPLAYS {
        let grad = if step == 7 { vec![f32::INFINITY] } else { random(step, 1000, 20.0) };
        [&mut plain, &mut captured].into_iter().try_for_each(|model| model.set_grad(2, Some(&grad)))?;
        plain.step()?;
        device.synchronize()?;
        replay()?;
        // As text, because the skipped step's norm is not equal to itself if it is NaN.
        assert_eq!(format!("{:?}", captured.optimizer.stats()?), format!("{:?}", plain.optimizer.stats()?));
    }
    let stats = captured.optimizer.stats()?;
    assert_eq!((stats.applied, stats.skipped_total), (REPLAYS as u64, 1));
    assert_same(&plain, &captured)?;
    println!("{REPLAYS} replays of a captured step, one of them skipped, equal ordinary steps bit for bit");
    Ok(())
}

/// A grid that no GPU can hold gets the driver's own refusal, after which the split form must take over.
fn refused(device: &Device) -> Result {
    let recipe = Recipe::load("adam_fp16")?;
    let specs = Workload::Tiny.specs(recipe.dtype(), true);
    let mut plain = bench::prepare(&recipe, &specs, device, Options::default())?;
    let mut large =
        bench::prepare(&recipe, &specs, device, Options { fused_blocks: Some(1 << 20), ..Options::default() })?;
    (0..3).try_for_each(|_| plain.step().and(large.step()))?;
    assert_same(&plain, &large)?;
    println!("after a refused cooperative launch, the steps equal fused ones bit for bit");
    Ok(())
}

/// Every element of a tensor past 2^32 is counted once and updated once.
fn huge(device: &Device) -> Result {
    const ELEMENTS: usize = (1 << 32) + 8;
    const TAIL: f32 = 16384.0;
    let recipe = Recipe::parse("optimizer = { rule = 'sgd', lr = 1 }")?;
    let mut optimizer =
        Optimizer::builder(&recipe).device(device).build(&[ParamSpec::new("w", &[ELEMENTS], DType::BF16)])?;
    let mut values = vec![bf16::ONE; ELEMENTS];
    values[1 << 32..].fill(bf16::from_f32(TAIL));
    let (mut weights, grad) = (device.zeros(DType::BF16, ELEMENTS)?, device.upload(&values)?);
    optimizer.step(&mut [Param::buffers(&mut weights, Some(&grad))])?;
    assert_eq!(optimizer.stats()?.grad_norm, (2_f64.powi(32) + 8.0 * f64::from(TAIL * TAIL)).sqrt());
    assert!(weights.read::<bf16>()?.iter().zip(&values).all(|(&weight, &grad)| weight.to_bits() == (-grad).to_bits()));
    println!("{ELEMENTS} elements in one tensor: the norm is exact, and each was updated once");
    Ok(())
}

/// Times the fused step with other sizes than the default ones.
fn sweep(device: &Device, name: &str, workload: &str, tunings: &[&str]) -> Result {
    let recipe = Recipe::load(name)?;
    let specs = Workload::from_str(workload, true)?.specs(recipe.dtype(), true);
    for text in tunings {
        let sizes = text.split(',').map(str::parse).collect::<std::result::Result<Vec<usize>, _>>()?;
        let [threads, piece, in_flight] = sizes[..] else { return Err(format!("`{text}` is not three sizes").into()) };
        let options = Options { tuning: Some(Tuning { threads, piece, in_flight }), ..Options::default() };
        let rows = bench::bench(&recipe, &specs, device, options, 31, false)?;
        let (fused, floor) = (rows[0].median_ms, rows[1].median_ms);
        println!("{name} {workload} {text:>14}: {fused:.4} ms, floor {floor:.4} ms, {:.3} x floor", fused / floor);
    }
    Ok(())
}
