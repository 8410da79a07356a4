//! Fits a line in fp16, on a GPU if there is one, and resumes from a checkpoint half-way.
//!
//! Run it with `cargo run --example regression`.

use half::f16;
use recipe::{Buffer, Checkpoint, DType, Device, Optimizer, Param, ParamSpec, Recipe};

const STEPS: u64 = 400;
const TRUTH: [f32; 2] = [1.5, -0.5];

/// The gradient of the mean squared error of `slope * x + intercept`, times the loss scale.
fn gradient(line: &[f16], scale: f64) -> [f16; 2] {
    let points = (0..32).map(|n| n as f32 / 16.0 - 1.0);
    let error = |x: f32| (line[0].to_f32() - TRUTH[0]) * x + line[1].to_f32() - TRUTH[1];
    let sums = points.fold([0.0; 2], |[slope, intercept], x| [slope + error(x) * x, intercept + error(x)]);
    sums.map(|sum| f16::from_f32(sum / 16.0 * scale as f32))
}

fn train(optimizer: &mut Optimizer, device: &Device, line: &mut Buffer, until: u64) -> recipe::Result<()> {
    while let stats = optimizer.stats()?
        && stats.step < until
    {
        let grad = device.upload(&gradient(&line.read()?, stats.scale))?;
        optimizer.step(&mut [Param::buffers(line, Some(&grad))])?;
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The scale starts far too high, so the first steps overflow and are skipped.
    let recipe = Recipe::load("adam_fp16")?.with("optimizer.lr", 0.05)?;
    let recipe = recipe.with("scaler.cap", "2^20")?.with("scaler.init", "2^20")?;
    let device = Device::cuda(0).unwrap_or_else(|_| Device::cpu());
    let specs = [ParamSpec::new("line", &[2], DType::F16)];
    let builder = Optimizer::builder(&recipe).device(&device).steps(STEPS);

    let mut optimizer = builder.clone().build(&specs)?;
    let mut line = device.zeros(DType::F16, 2)?;
    train(&mut optimizer, &device, &mut line, STEPS / 2)?;

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("checkpoint.safetensors");
    let mut checkpoint = optimizer.checkpoint()?;
    checkpoint.insert("model/line", &[2], &line.read::<f16>()?)?;
    checkpoint.save(&path)?;

    let checkpoint = Checkpoint::load(&path)?;
    let mut optimizer = builder.build(&specs)?;
    optimizer.restore(&checkpoint)?;
    let mut line = device.upload(&checkpoint.get::<f16>("model/line")?.1)?;
    train(&mut optimizer, &device, &mut line, STEPS)?;

    let (line, stats) = (line.read::<f16>()?, optimizer.stats()?);
    println!("on {device}: y = {} x + {}, after {} skipped steps", line[0], line[1], stats.skipped_total);
    assert!(line.iter().zip(TRUTH).all(|(found, truth)| (found.to_f32() - truth).abs() < 0.01));
    Ok(())
}

#[test]
fn finds_the_line() {
    main().unwrap();
}
