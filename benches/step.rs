//! Criterion benchmarks of the compiler, and of steps on the CPU and on a GPU if there is one.
//!
//! They track one contender over time. For ratios between contenders use `recipe bench`, which
//! interleaves them.

use criterion::{Criterion, Throughput};
use recipe::internal::bench::{Workload, prepare};
use recipe::internal::exec::Options;
use recipe::internal::front::library;
use recipe::internal::ir::Fusion;
use recipe::{Device, Optimizer, Recipe};

fn compile(criterion: &mut Criterion) -> recipe::Result<()> {
    criterion.bench_function("load adam_fp16", |bencher| bencher.iter(|| Recipe::load("adam_fp16").unwrap()));
    let recipe = Recipe::load("adam_fp16")?;
    let specs = Workload::Lora.specs(recipe.dtype(), false);
    criterion.bench_function("build adam_fp16 for lora", |bencher| {
        bencher.iter(|| Optimizer::builder(&recipe).steps(1000).build(&specs).unwrap());
    });
    Ok(())
}

fn steps(criterion: &mut Criterion, device: &Device, workload: Workload) {
    let mut group =
        criterion.benchmark_group(format!("{}/{workload:?}", if device.is_cuda() { "cuda" } else { "cpu" }));
    group.sample_size(10);
    let fused = library::recipes().into_iter().map(|file| (file.name, Fusion::Fused));
    for (name, fusion) in fused.chain([("adam_fp16", Fusion::Staged), ("adam_fp16", Fusion::PerOp)]) {
        let recipe = Recipe::load(name).unwrap();
        let specs = workload.specs(recipe.dtype(), device.is_cuda());
        group.throughput(Throughput::Elements(specs.iter().map(recipe::ParamSpec::elements).sum::<usize>() as u64));
        // Made only if the filter selects this benchmark.
        let mut model = None;
        group.bench_function(format!("{name}/{fusion:?}"), |bencher| {
            let options = Options { fusion, split: fusion != Fusion::Fused, ..Options::default() };
            let model = model.get_or_insert_with(|| prepare(&recipe, &specs, device, options).unwrap());
            bencher.iter(|| model.step().and_then(|()| device.synchronize()).unwrap());
        });
    }
}

fn main() -> recipe::Result<()> {
    let mut criterion = Criterion::default().configure_from_args();
    compile(&mut criterion)?;
    for device in [Ok(Device::cpu()), Device::cuda(0)] {
        match device {
            Ok(device) => [Workload::Gpt2, Workload::Lora].into_iter().for_each(|w| steps(&mut criterion, &device, w)),
            Err(reason) => eprintln!("skipping the CUDA benchmarks: {reason}"),
        }
    }
    criterion.final_summary();
    Ok(())
}
