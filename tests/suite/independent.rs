//! The reference evaluator and the CPU back end, against plain f64 loops that follow the papers and
//! share no code with the compiler.

use recipe::internal::exec::{ExecutorKind, Options};
use recipe::internal::verify::synthetic::random;
use recipe::{DType, ParamSpec, Recipe};

use crate::harness::*;

const ENGINES: [ExecutorKind; 3] = [ExecutorKind::Reference64, ExecutorKind::Reference32, ExecutorKind::Native];
const LR: f64 = 0.05;
const BETAS: (f64, f64) = (0.8, 0.9);
/// Large enough that its place in a formula matters.
const EPS: f64 = 0.01;
const DECAY: f64 = 0.3;

/// One tensor of 6 rows of 5, with two moments for each element.
#[derive(Clone)]
struct Tensor {
    p: Vec<f64>,
    m: Vec<f64>,
    v: Vec<f64>,
}

impl Tensor {
    /// Adam's step direction, with one second moment for each `block` elements.
    fn adam(&mut self, g: &[f64], t: i32, block: usize) -> Vec<f64> {
        let (b1, b2) = BETAS;
        let direction = |i: usize| {
            let square = g[i / block * block..][..block].iter().map(|g| g * g).sum::<f64>() / block as f64;
            self.m[i] = b1 * self.m[i] + (1.0 - b1) * g[i];
            self.v[i] = b2 * self.v[i] + (1.0 - b2) * square;
            self.m[i] / (1.0 - b1.powi(t)) / ((self.v[i] / (1.0 - b2.powi(t))).sqrt() + EPS)
        };
        (0..g.len()).map(direction).collect()
    }

    fn with_decay(&self, values: &[f64]) -> Vec<f64> {
        values.iter().zip(&self.p).map(|(value, p)| value + DECAY * p).collect()
    }

    fn descend(&mut self, rate: f64, direction: &[f64]) {
        self.p.iter_mut().zip(direction).for_each(|(p, direction)| *p -= rate * direction);
    }
}

fn adam_like(name: &str, settings: &str) -> Recipe {
    let (b1, b2) = BETAS;
    let numbers = format!("optimizer.lr={LR} optimizer.betas=[{b1},{b2}] optimizer.eps={EPS}");
    rule(name, &format!("{numbers} optimizer.weight_decay={DECAY} {settings}"))
}

fn model(recipe: &Recipe, executor: ExecutorKind, specs: &[ParamSpec]) -> Model {
    Model::new(Backend::Cpu.builder(recipe), Options { executor, ..Options::default() }, specs)
}

/// Takes six steps on a random tensor and one that starts at zero, with gradients of changing size.
/// `moments` names the rule's first and second moment, and the elements that share a second.
fn check(recipe: &Recipe, moments: (&str, &str, usize), step: impl Fn(&mut [Tensor], &[Vec<f64>], i32)) {
    for executor in ENGINES {
        let mut model = model(recipe, executor, &tensors(DType::F32, &[&[6, 5], &[6, 5]])).with_random_weights();
        model.set_weights(1, &[0.0]);
        let mut own = [0, 1].map(|n| Tensor { p: widened(&model.weights(n)), m: vec![0.0; 30], v: vec![0.0; 30] });
        for (t, size) in (1..).zip([1.0, 0.01, 5.0, 0.1, 0.0, 0.4]) {
            let grads = [0, 1].map(|n| random(10 * t + n, 30, size / (1 + 3 * n) as f32));
            let stats = model.step(&[&grads[0], &grads[1]]);
            near(stats.grad_norm, norm(&widened(&grads.concat())));
            step(&mut own, &grads.map(|grad| widened(&grad)), t as i32);
            for (n, (name, own)) in ["a", "b"].into_iter().zip(&own).enumerate() {
                let what = |array: &str| format!("{executor:?}, step {t}, {array} of {name}");
                close(&what("weights"), &model.weights(n), &own.p, 2e-6);
                let (first, second, block) = moments;
                let states = [(first, own.m.clone()), (second, own.v.iter().copied().step_by(block).collect())];
                for (state, expected) in states.iter().filter(|state| !state.0.is_empty()) {
                    close(&what(state), &model.state(name, state), expected, 2e-6);
                }
            }
        }
    }
}

fn each(update: impl Fn(&mut Tensor, &[f64], i32)) -> impl Fn(&mut [Tensor], &[Vec<f64>], i32) {
    move |tensors, grads, t| tensors.iter_mut().zip(grads).for_each(|(tensor, grad)| update(tensor, grad, t))
}

fn adamw_step(tensor: &mut Tensor, g: &[f64], t: i32, block: usize) {
    let direction = tensor.adam(g, t, block);
    tensor.descend(LR, &tensor.with_decay(&direction));
}

const ADAM: (&str, &str, usize) = ("exp_avg", "exp_avg_sq", 1);

#[test]
fn adamw() {
    check(&adam_like("adamw", ""), ADAM, each(|tensor, g, t| adamw_step(tensor, g, t, 1)));
}

#[test]
fn adam() {
    let update = |tensor: &mut Tensor, g: &[f64], t| {
        let direction = tensor.adam(&tensor.with_decay(g), t, 1);
        tensor.descend(LR, &direction);
    };
    check(&adam_like("adam", ""), ADAM, each(update));
}

#[test]
fn adam_mini() {
    for (block, elements) in
        [(r#""element""#, 1), (r#""row""#, 5), (r#""head""#, 10), ("{rows=3}", 15), (r#""tensor""#, 30)]
    {
        let recipe = adam_like("adam_mini", &format!("group=[{{max_ndim=2,block={block}}}]"));
        check(&recipe, ("m", "vmean", elements), each(|tensor, g, t| adamw_step(tensor, g, t, elements)));
    }
}

#[test]
fn lamb() {
    let update = |tensor: &mut Tensor, g: &[f64], t| {
        let direction = tensor.adam(g, t, 1);
        let direction = tensor.with_decay(&direction);
        let trust = if norm(&tensor.p) > 0.0 { norm(&tensor.p) / norm(&direction) } else { 1.0 };
        tensor.descend(LR * trust, &direction);
    };
    check(&adam_like("lamb", ""), ADAM, each(update));
}

#[test]
fn sgd() {
    for (momentum, dampening, nesterov) in [(0.0, 0.0, false), (0.9, 0.0, false), (0.9, 0.25, false), (0.9, 0.0, true)]
    {
        let update = |tensor: &mut Tensor, g: &[f64], t| {
            let mut g = tensor.with_decay(g);
            for (g, buffer) in g.iter_mut().zip(&mut tensor.m).filter(|_| momentum > 0.0) {
                *buffer = if t == 1 { *g } else { momentum * *buffer + (1.0 - dampening) * *g };
                *g = if nesterov { *g + momentum * *buffer } else { *buffer };
            }
            tensor.descend(LR, &g);
        };
        let settings = format!(
            "optimizer.lr={LR} optimizer.weight_decay={DECAY} optimizer.momentum={momentum} \
             optimizer.dampening={dampening} optimizer.nesterov={nesterov}"
        );
        check(&rule("sgd", &settings), (if momentum > 0.0 { "momentum_buffer" } else { "" }, "", 1), each(update));
    }
}

fn times(values: &[f64], factor: f64) -> Vec<f64> {
    values.iter().map(|value| value * factor).collect()
}

/// With Adam-mini, whose block means the planner takes from the unclipped gradient.
#[test]
fn global_norm() {
    let recipe = adam_like("adam_mini", r#"clip.rule=global_norm clip.max_norm=0.5 group=[{max_ndim=2,block="row"}]"#);
    check(&recipe, ("m", "vmean", 5), |tensors, grads, t| {
        let factor = (0.5 / (norm(&grads.concat()) + 1e-6)).min(1.0);
        each(|tensor, g, t| adamw_step(tensor, &times(g, factor), t, 5))(tensors, grads, t);
    });
}

#[test]
fn tensor_norm() {
    let update = |tensor: &mut Tensor, g: &[f64], t| {
        let factor = 0.5 / (norm(g) + 1e-7);
        adamw_step(tensor, &times(g, if factor < 0.1 { 0.0 } else { factor.min(1.0) }), t, 1);
    };
    check(&adam_like("adamw", "clip.rule=tensor_norm clip.max_norm=0.5 clip.drop_below=0.1"), ADAM, each(update));
}

#[test]
fn schedules() {
    let decay = "schedule.warmup=2 schedule.steps=5 schedule.min_ratio=0.2";
    let cases = [
        ("constant", "", [1.0; 7]),
        ("constant", "schedule.warmup=4", [0.0, 0.25, 0.5, 0.75, 1.0, 1.0, 1.0]),
        ("linear", decay, [0.0, 0.5, 1.0, 11.0 / 15.0, 7.0 / 15.0, 0.2, 0.2]),
        ("cosine", decay, [0.0, 0.5, 1.0, 0.8, 0.4, 0.2, 0.2]),
        // `steps` is the run's length, 100.
        ("linear", "", [1.0, 0.99, 0.98, 0.97, 0.96, 0.95, 0.94]),
    ];
    for (name, settings, factors) in cases {
        for executor in ENGINES {
            let recipe = rule("sgd", &format!("optimizer.lr=2 schedule.rule={name} {settings}"));
            let mut model = model(&recipe, executor, &vectors(&[1]));
            for factor in factors {
                model.set_weights(0, &[0.0]);
                near(model.step_all(-1.0).lr, 2.0 * factor);
                all_near(&model.weights(0), &[2.0 * factor]);
            }
        }
    }
}
