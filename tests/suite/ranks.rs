//! The sharded step, with a thread for each rank.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use recipe::internal::front::{Kind, library_names};
use recipe::internal::verify::synthetic::random;
use recipe::{DType, ErrorKind, OptimizerBuilder, ParamSpec, Recipe, Stats};

use crate::harness::Backend::{Cpu, CudaSplit};
use crate::harness::*;

/// One rank's channels to and from each rank. Once a rank has failed, those that wait for it fail too.
#[derive(Default)]
struct Post {
    to: Vec<mpsc::Sender<Vec<u8>>>,
    from: Mutex<Vec<mpsc::Receiver<Vec<u8>>>>,
}

impl Post {
    fn swap(&self, letters: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, Box<dyn std::error::Error + Send + Sync>> {
        self.to.iter().zip(letters).try_for_each(|(to, letter)| to.send(letter))?;
        self.from.lock().unwrap().iter().map(|from| Ok(from.recv_timeout(Duration::from_secs(300))?)).collect()
    }
}

/// Builders for ranks that add their partial results and swap rows over channels, and a count of rank 0's sums.
pub fn connected(backend: Backend, recipe: &Recipe, ranks: usize) -> (Vec<OptimizerBuilder>, Arc<AtomicUsize>) {
    let mut posts: Vec<Post> = (0..ranks).map(|_| Post::default()).collect();
    for (from, to) in (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to))) {
        let (sender, receiver) = mpsc::channel();
        posts[from].to.push(sender);
        posts[to].from.get_mut().unwrap().push(receiver);
    }
    let sums = Arc::new(AtomicUsize::new(0));
    let builder = |(rank, for_sums): (usize, Arc<Post>)| {
        let (for_rows, sums) = (for_sums.clone(), sums.clone());
        let builder = backend.builder(recipe).sharded(rank, ranks, move |partials| {
            sums.fetch_add(usize::from(rank == 0), Ordering::Relaxed);
            let mut total = vec![0.0; partials.len()];
            for bytes in for_sums.swap(vec![bytemuck::cast_slice(&partials.read()?).to_vec(); ranks])? {
                let theirs: Vec<f64> = bytemuck::pod_collect_to_vec(&bytes);
                assert_eq!(theirs.len(), total.len());
                total.iter_mut().zip(theirs).for_each(|(total, value)| *total += value);
            }
            Ok(partials.write(&total)?)
        });
        builder.all_to_all(move |transfers| {
            let received = for_rows.swap((0..ranks).map(|to| transfers.read(to)).collect::<Result<_, _>>()?)?;
            Ok(received.iter().enumerate().try_for_each(|(from, bytes)| transfers.write(from, bytes))?)
        })
    };
    (posts.into_iter().map(Arc::new).enumerate().map(builder).collect(), sums)
}

/// Runs `work` for each rank at once.
pub fn together<T: Send>(
    builders: Vec<OptimizerBuilder>,
    work: impl Fn(usize, OptimizerBuilder) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let start = |(rank, builder)| scope.spawn(move || work(rank, builder));
        let threads: Vec<_> = builders.into_iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

type Cuts = [usize; 4];

/// Names, shapes, and where three ranks cut the first axis. Heads of two rows are cut, a vector is cut,
/// shards are empty, and `norm` is on every rank.
const TENSORS: [(&str, &[usize], Option<Cuts>); 6] = [
    ("q_proj", &[6, 700], Some([0, 3, 5, 6])),
    ("bias", &[37], Some([0, 13, 26, 37])),
    ("mlp", &[40, 9], Some([0, 0, 39, 40])),
    ("norm", &[5], None),
    ("lora_A", &[2, 5000], Some([0, 1, 2, 2])),
    ("empty", &[0], Some([0, 0, 0, 0])),
];
const OVERFLOW: usize = 1;
const STEPS: usize = 5;

/// A rank's elements of a tensor, or with no rank all of them.
fn elements(tensor: usize, rank: Option<usize>) -> Range<usize> {
    let (_, shape, cuts) = TENSORS[tensor];
    let stride: usize = shape[1..].iter().product();
    cuts.zip(rank).map_or(0..shape[0] * stride, |(cuts, rank)| cuts[rank] * stride..cuts[rank + 1] * stride)
}

/// The statistics of each step, and the master weights at the end.
fn train(
    backend: Backend,
    builder: OptimizerBuilder,
    dtype: DType,
    rank: Option<usize>,
) -> (Vec<Stats>, Vec<Vec<f32>>) {
    let specs = TENSORS.map(|(name, shape, cuts)| match (ParamSpec::new(name, shape, dtype), cuts.zip(rank)) {
        (spec, Some((cuts, rank))) => {
            spec.shard(cuts[rank]..cuts[rank + 1]).all_shards(cuts.windows(2).map(|cut| cut[0]..cut[1]))
        }
        (spec, None) => spec,
    });
    let mut model = Model::new(builder, backend.options(), &specs);
    let whole = |seed: usize, n: usize| random(seed * 10 + n, elements(n, None).end, 8.0);
    (0..specs.len()).for_each(|n| {
        model.set_weights(n, &whole(99, n).iter().map(|w| w / 16.0).collect::<Vec<_>>()[elements(n, rank)])
    });
    for step in 0..STEPS {
        let scale = model.stats().scale as f32;
        // Few bits, so that sums of squares are exact wherever they are cut.
        let mut grads: Vec<Vec<f32>> =
            (0..specs.len()).map(|n| whole(step, n).iter().map(|g| g.round() / 64.0 * scale).collect()).collect();
        if step == OVERFLOW {
            *grads[2].last_mut().unwrap() = INF;
        }
        // In one step the middle rank has no gradient at all, and in the next no rank has one for `bias`.
        if step == 2 {
            (0..specs.len()).for_each(|n| grads[n][elements(n, Some(1))].fill(0.0));
        }
        let own = |n: usize| match (step, n, rank) {
            (2, _, Some(1)) | (3, 1, _) => NONE,
            _ => &grads[n][elements(n, rank)],
        };
        model.step(&(0..specs.len()).map(own).collect::<Vec<_>>());
    }
    (model.optimizer().history().unwrap(), (0..specs.len()).map(|n| model.masters(n)).collect())
}

/// Holds three ranks to the unsharded run, and gives the sums that they made.
fn agree(backend: Backend, recipe: &Recipe, what: &str) -> usize {
    let (stats, weights) = train(backend, backend.builder(recipe), recipe.dtype(), None);
    assert_eq!(stats[OVERFLOW].offender.as_deref(), Some("mlp"), "{what}");
    let (builders, sums) = connected(backend, recipe, 3);
    let ranks = together(builders, |rank, builder| train(backend, builder, recipe.dtype(), Some(rank)));
    for (rank, (own_stats, own_weights)) in ranks.iter().enumerate() {
        assert_eq!(format!("{own_stats:?}"), format!("{:?}", ranks[0].0), "{what}");
        assert_eq!(own_stats.len(), STEPS);
        for (own, whole) in own_stats.iter().zip(&stats) {
            let facts = |s: &Stats| (s.step, s.applied, s.skipped, s.scale, s.reset, s.offender.clone(), s.lr);
            assert_eq!(facts(own), facts(whole), "{what}");
            if !own.skipped {
                near(own.grad_norm, whole.grad_norm);
                own.reports.values().zip(whole.reports.values()).for_each(|(&own, &whole)| near(own, whole));
            }
        }
        for (n, own) in own_weights.iter().enumerate() {
            let what = format!("{what}: {} on rank {rank}", TENSORS[n].0);
            close(&what, own, &widened(&weights[n][elements(n, Some(rank))]), 1e-6);
        }
    }
    sums.load(Ordering::Relaxed)
}

fn shipped_recipes(backend: Backend, keep: impl Fn(&str) -> bool) {
    for recipe in every_recipe().into_iter().filter(|recipe| keep(recipe.name())) {
        let mut settings = String::from("schedule.warmup=0");
        if recipe.name() == "relora_fp16" {
            settings += " reset.every=3";
        }
        let sums = agree(backend, &with(recipe.clone(), &settings), recipe.name());
        let expected = match recipe.name() {
            "lamb_fp16" | "adafactor_bf16" | "muon_bf16" | "muon_fp16" => 2 * STEPS,
            // The search for its one threshold takes 11 rounds.
            "relora_fp16" => STEPS + 11,
            _ => STEPS,
        };
        assert_eq!(sums, expected, "{}", recipe.name());
    }
}

#[test]
fn every_recipe_equals_the_unsharded_run() {
    shipped_recipes(Cpu, |_| true);
}

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn on_cuda_too() {
    let names = ["adam_fp16", "adam_mini_bf16", "adam_8bit_bf16", "lamb_fp16", "relora_fp16"];
    shipped_recipes(CudaSplit, |name| names.contains(&name));
    agree(CudaSplit, &with_peaks(), "peaks");
}

/// A rule with a largest magnitude and a signed sum at each level.
fn with_peaks() -> Recipe {
    let source = "optimizer peaks(lr = 0.1) {
        state most per row
        most = max(most, amax(grad, row))
        let shift = sum(grad, block) + mean(param, tensor) + sum(grad, row)
        param = param - lr * (grad + shift / 64) / (most + amax(grad, block) + amax(param, all))
    }";
    rule("sgd", "")
        .with("optimizer.source", source)
        .unwrap()
        .with("group", "[{ max_ndim = 9, block = 'head' }]")
        .unwrap()
}

#[test]
fn every_rule_reset_and_format_equals_the_unsharded_run() {
    library_names(Kind::Optimizer).into_iter().for_each(|name| _ = agree(Cpu, &rule_for_any_shape(name, ""), name));
    let clips = library_names(Kind::Clip).into_iter().map(|name| format!("clip.rule={name}"));
    let others = [
        "reset.every=3",
        "reset.every=3 reset.mode=random reset.ratio=0.5",
        "reset.every=3 reset.mode=magnitude reset.ratio=0.5 step.clock=attempted",
        "precision.dtype=bf16 precision.master=stochastic precision.state=bf16",
        "precision.dtype=fp16 precision.master=24bit precision.state=int8 scaler.init=8",
        "precision.state=fp8",
        "precision.state=int4",
    ];
    for settings in clips.chain(others.map(String::from)) {
        let all = settings.split(' ').map(|setting| setting.split_once('=').unwrap());
        let toml: String = all.map(|(key, value)| format!("{key} = \"{value}\"\n")).collect();
        agree(Cpu, &Recipe::parse(&format!("optimizer.rule = \"adamw\"\n{toml}")).unwrap(), &settings);
    }
    agree(Cpu, &with_peaks(), "peaks");
}

#[test]
fn the_librarys_buffer_does_not_grow_with_the_ranks() {
    for clip in library_names(Kind::Clip) {
        let recipe = rule("adam_mini", "").with("clip.rule", clip).unwrap();
        let [few, many] = [2, 1024].map(|ranks| {
            let length = Arc::new(AtomicUsize::new(0));
            let seen = length.clone();
            let builder = Cpu.builder(&recipe).sharded(0, ranks, move |partials| {
                seen.fetch_add(partials.len(), Ordering::Relaxed);
                Ok(())
            });
            let specs = [ParamSpec::new("mlp", &[1024, 4], DType::F32).shard(0..1)];
            Model::new(builder, Cpu.options(), &specs).step(&[&[1.0; 4]]);
            length.load(Ordering::Relaxed)
        });
        assert!(few > 0 && few == many, "{clip}: {few} and {many}");
    }
}

#[test]
fn copies_count_once() {
    // A mesh of two by two: each half of `a` is on two ranks, and `b` on all four.
    let stats = together(connected(Cpu, &rule("sgd", ""), 4).0, |rank, builder| {
        let [a, b] = [("a", 2), ("b", 1)].map(|(name, length)| ParamSpec::new(name, &[length], DType::F32));
        let mut model = Model::new(builder, Cpu.options(), &[a.shard(rank % 2..rank % 2 + 1).copies(2), b]);
        model.step(&[&[[3.0, 4.0][rank % 2]], &[12.0]])
    });
    assert!(stats.iter().all(|stats| stats.grad_norm == 13.0), "{stats:?}");
}

fn stall_at_one_call(backend: Backend, expected: usize) {
    let calls = together(connected(backend, &rule("sgd", "step.max_skips=3"), 2).0, |rank, builder| {
        let mut model = Model::new(builder, backend.options(), &[vectors(&[2]).remove(0).shard(rank..rank + 1)]);
        model.set_grads(&[&[[1.0, NAN][rank]]]);
        (1..100).find(|_| {
            // Only one rank looks at the statistics, which must not take its error away.
            (rank == 0).then(|| model.stats());
            model.0.step().is_err_and(|error| error.kind() == ErrorKind::Stalled)
        })
    });
    assert_eq!(calls, [Some(expected); 2]);
}

#[test]
fn a_stall_is_raised_at_one_call() {
    stall_at_one_call(Cpu, 3);
}

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn a_stall_is_raised_at_one_call_on_cuda() {
    stall_at_one_call(CudaSplit, 35);
}

#[test]
fn a_failed_sum_is_an_error_and_changes_nothing() {
    let builder = Cpu.builder(&shipped("lamb_fp16", "")).sharded(0, 2, |_| Err("the link is down".into()));
    let mut model = Model::new(builder, Cpu.options(), &vectors(&[3]));
    let before = model.everything();
    model.set_grads(&[&[1.0]]);
    refused(model.0.step(), ErrorKind::Io, &["the link is down"]);
    before.assert_same(&model.everything());
}

#[test]
fn shards_must_make_sense() {
    let (recipe, spec) = (rule("sgd", ""), ParamSpec::new("a", &[4, 2], DType::F32));
    let build = |rank, spec| Cpu.builder(&recipe).sharded(rank, 2, |_| Ok(())).build(&[spec]);
    refused(build(0, spec.clone().shard(3..5)), ErrorKind::Parameter, &["3..5", "`a`"]);
    refused(build(0, spec.clone().copies(0)), ErrorKind::Parameter, &["0 copies"]);
    refused(build(2, spec.clone()), ErrorKind::Usage, &["rank 2 of 2"]);
    refused(Cpu.builder(&recipe).build(&[spec.clone().shard(0..2)]), ErrorKind::Usage, &["`a` is a shard"]);
    let [first, mut second] = [0..2, 2..4].map(|rows| build(0, spec.clone().shard(rows)).unwrap());
    refused(second.restore(&first.checkpoint().unwrap()), ErrorKind::Checkpoint, &["shard 0..2", "shard 2..4"]);
}
