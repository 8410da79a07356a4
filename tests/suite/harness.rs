//! What the tests share: the back ends, a model to step, and comparisons that NaN cannot pass.

use std::collections::BTreeMap;
use std::process::Command;

use recipe::internal::exec::{ExecutorKind, Options};
use recipe::internal::front::{foreseen, library, lower};
use recipe::internal::ir::Fusion;
use recipe::internal::plan::Plan;
use recipe::internal::verify::synthetic::{SyntheticModel, random};
use recipe::{Checkpoint, DType, Device, ErrorKind, Optimizer, OptimizerBuilder, ParamSpec, Recipe, Stats};
use safetensors::SafeTensors;

pub const INF: f32 = f32::INFINITY;
pub const NAN: f32 = f32::NAN;
/// In place of a gradient: the tensor has none.
pub const NONE: &[f32] = &[];

/// One way to run a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Reference,
    Cpu,
    CudaFused,
    CudaSplit,
}

impl Backend {
    pub fn is_cuda(self) -> bool {
        matches!(self, Self::CudaFused | Self::CudaSplit)
    }

    pub fn device(self) -> Device {
        if self.is_cuda() { Device::cuda(0).unwrap() } else { Device::cpu_with_threads(2) }
    }

    pub fn options(self) -> Options {
        let executor = if self == Self::Reference { ExecutorKind::Reference32 } else { ExecutorKind::Native };
        Options { executor, split: self == Self::CudaSplit, ..Options::default() }
    }

    pub fn builder(self, recipe: &Recipe) -> OptimizerBuilder {
        builder(recipe, &self.device())
    }

    /// A model whose weights are all 1.
    pub fn model(self, recipe: &Recipe, specs: &[ParamSpec]) -> Model {
        Model::new(self.builder(recipe), self.options(), specs)
    }
}

pub fn builder(recipe: &Recipe, device: &Device) -> OptimizerBuilder {
    Optimizer::builder(recipe).device(device).steps(100).head_dim(2)
}

/// A recipe from a rule's name and dotted settings, such as `optimizer.lr=1 scaler.init=8`.
pub fn rule(name: &str, settings: &str) -> Recipe {
    with(Recipe::parse(&format!("[optimizer]\nrule = \"{name}\"")).unwrap(), settings)
}

/// The same, but an optimizer that multiplies matrices leaves vectors to `adamw`.
pub fn rule_for_any_shape(name: &str, settings: &str) -> Recipe {
    with(rule(name, if multiplies(name) { "group=[{max_ndim=1,rule='adamw'}]" } else { "" }), settings)
}

pub fn multiplies(name: &str) -> bool {
    plan(&rule(name, ""), Fusion::Fused).products(0).next().is_some()
}

/// A recipe of the library, with such settings.
pub fn shipped(name: &str, settings: &str) -> Recipe {
    with(Recipe::load(name).unwrap(), settings)
}

pub fn with(recipe: Recipe, settings: &str) -> Recipe {
    let settings = settings.split_whitespace().map(|setting| setting.split_once('=').unwrap());
    settings.fold(recipe, |recipe, (key, value)| recipe.with(key, value).unwrap())
}

/// Whether a key of `[step]` is true.
pub fn has(recipe: &Recipe, key: &str) -> bool {
    recipe.config().to_toml().contains(&format!("\n{key} = true"))
}

/// Every recipe of the library.
pub fn every_recipe() -> Vec<Recipe> {
    let recipes: Vec<Recipe> = library::recipes().iter().map(|file| shipped(file.name, "")).collect();
    assert!(recipes.len() >= 6);
    recipes
}

/// Those whose step runs where the parameters are.
pub fn recipes_without_offload() -> impl Iterator<Item = Recipe> {
    every_recipe().into_iter().filter(|recipe| !has(recipe, "offload"))
}

/// The plan that `recipe build` prints.
pub fn plan(recipe: &Recipe, fusion: Fusion) -> Plan {
    Plan::new(&lower::step(recipe.config(), &foreseen(recipe.config()).unwrap(), fusion).unwrap(), fusion)
}

/// Parameters called `a`, `b` and so on.
pub fn tensors(dtype: DType, shapes: &[&[usize]]) -> Vec<ParamSpec> {
    shapes.iter().zip('a'..).map(|(shape, name)| ParamSpec::new(name, shape, dtype)).collect()
}

/// fp32 vectors called `a`, `b` and so on.
pub fn vectors(lengths: &[usize]) -> Vec<ParamSpec> {
    lengths.iter().zip('a'..).map(|(&length, name)| ParamSpec::new(name, &[length], DType::F32)).collect()
}

/// A model with names for every kind of block, and one tensor of two rows of this length.
pub fn library_model(recipe: &Recipe, length: usize) -> [ParamSpec; 5] {
    let shapes: [(&str, &[usize]); 5] =
        [("q_proj", &[6, 700]), ("bias", &[37]), ("mlp", &[40, 9]), ("lora_A", &[2, length]), ("empty", &[0])];
    shapes.map(|(name, shape)| ParamSpec::new(name, shape, recipe.dtype()))
}

/// Named bytes. A difference prints the names alone.
pub struct Bits(BTreeMap<String, Vec<u8>>);

impl Bits {
    /// A checkpoint's tensors.
    pub fn of(checkpoint: &Checkpoint) -> Self {
        let file = saved(checkpoint);
        let file = SafeTensors::deserialize(&file).unwrap();
        Self(file.iter().map(|(name, view)| (name.to_owned(), view.data().to_vec())).collect())
    }

    /// The names whose bytes differ, or that only one side has.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let extra = other.0.keys().filter(|name| !self.0.contains_key(*name));
        self.0.keys().filter(|name| self.0.get(*name) != other.0.get(*name)).chain(extra).cloned().collect()
    }

    #[track_caller]
    pub fn assert_same(&self, other: &Self) {
        assert_eq!(self.differences(other), [""; 0], "these differ");
    }

    pub fn only(mut self, keep: impl Fn(&str) -> bool) -> Self {
        self.0.retain(|name, _| keep(name));
        assert!(!self.0.is_empty());
        self
    }
}

/// A checkpoint's file.
pub fn saved(checkpoint: &Checkpoint) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved");
    checkpoint.save(&path).unwrap();
    std::fs::read(path).unwrap()
}

/// Loads a checkpoint from a file with these bytes.
pub fn loaded(bytes: &[u8]) -> recipe::Result<Checkpoint> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Checkpoint::load(&file)
}

/// An optimizer with its parameters. Values that are too few for a tensor are repeated.
pub struct Model(pub SyntheticModel);

impl Model {
    pub fn new(builder: OptimizerBuilder, options: Options, specs: &[ParamSpec]) -> Self {
        let mut model = Self(SyntheticModel::new(builder, options, specs).unwrap());
        (0..specs.len()).for_each(|n| model.set_weights(n, &[1.0]));
        model
    }

    pub fn optimizer(&mut self) -> &mut Optimizer {
        &mut self.0.optimizer
    }

    pub fn set_weights(&mut self, n: usize, values: &[f32]) {
        self.0.set_weights(n, values).unwrap();
    }

    pub fn with_random_weights(mut self) -> Self {
        (0..self.0.count()).for_each(|n| self.set_weights(n, &random(n, self.0.elements(n), 0.5)));
        self
    }

    /// Sets each tensor's gradient, as the backward pass left it.
    pub fn set_grads(&mut self, grads: &[&[f32]]) {
        assert_eq!(grads.len(), self.0.count());
        for (n, grad) in grads.iter().enumerate() {
            self.0.set_grad(n, Some(*grad).filter(|grad| !grad.is_empty())).unwrap();
        }
    }

    #[track_caller]
    pub fn step(&mut self, grads: &[&[f32]]) -> Stats {
        self.set_grads(grads);
        self.finish()
    }

    /// A step in which every true gradient has one value.
    #[track_caller]
    pub fn step_all(&mut self, value: f32) -> Stats {
        let scaled = [value * self.stats().scale as f32];
        self.step(&vec![&scaled[..]; self.0.count()])
    }

    /// Gradients that are large enough to be clipped.
    pub fn random_grads(&mut self, seed: usize) -> Vec<Vec<f32>> {
        let size = 0.25 * self.stats().scale as f32;
        (0..self.0.count()).map(|n| random(1000 * seed + n, self.0.elements(n), size)).collect()
    }

    /// A step on those.
    #[track_caller]
    pub fn step_random(&mut self, seed: usize) -> Stats {
        let grads = self.random_grads(seed);
        self.step(&grads.iter().map(Vec::as_slice).collect::<Vec<_>>())
    }

    /// The same, with the gradients from a [`backward`](Self::backward) pass.
    #[track_caller]
    pub fn train_random(&mut self, seed: usize) -> Stats {
        let grads = self.random_grads(seed);
        self.backward(&grads.iter().map(Vec::as_slice).collect::<Vec<_>>());
        self.finish()
    }

    /// What a hook does with the gradient that a tensor has.
    pub fn offer(&mut self, n: usize) -> recipe::Result<()> {
        let param = self.0.addresses()[n];
        // SAFETY: the model owns the memory, and `land` waits for any copy.
        unsafe { self.optimizer().offer(n, param, 0, true)? };
        self.optimizer().land(true)?;
        if has(self.optimizer().recipe(), "release") { self.0.set_grad(n, None) } else { Ok(()) }
    }

    /// Sets the gradients, and offers each that there is, from the last to the first.
    #[track_caller]
    pub fn backward(&mut self, grads: &[&[f32]]) {
        self.set_grads(grads);
        (0..grads.len()).rev().filter(|&n| !grads[n].is_empty()).for_each(|n| self.offer(n).unwrap());
    }

    /// The step after that.
    #[track_caller]
    pub fn finish(&mut self) -> Stats {
        self.0.step().unwrap();
        self.stats()
    }

    #[track_caller]
    pub fn stats(&mut self) -> Stats {
        self.0.optimizer.stats().unwrap()
    }

    pub fn weights(&self, n: usize) -> Vec<f32> {
        self.0.weights(n).unwrap()
    }

    pub fn masters(&self, n: usize) -> Vec<f32> {
        self.0.masters(n).unwrap()
    }

    #[track_caller]
    pub fn state(&self, param: &str, state: &str) -> Vec<f32> {
        self.0.optimizer.state(param, state).unwrap()
    }

    pub fn count(&self, param: &str) -> u64 {
        self.0.optimizer.update_count(param).unwrap()
    }

    pub fn checkpoint(&self) -> Checkpoint {
        self.0.optimizer.checkpoint().unwrap()
    }

    /// The weights, and all that a checkpoint holds.
    pub fn everything(&self) -> Bits {
        let weights =
            (0..self.0.count()).map(|n| (format!("weights/{n}"), bytemuck::cast_slice(&self.weights(n)).into()));
        Bits(Bits::of(&self.checkpoint()).0.into_iter().chain(weights).collect())
    }

    /// What a skipped step must keep: all but the scaler, the clock and the statistics.
    pub fn learned(&self) -> Bits {
        self.everything().only(|name| !name.starts_with("optimizer/run/") || name.starts_with("optimizer/run/clip."))
    }
}

/// How much of something a test does. A script asks for more through this variable.
pub fn count_from(variable: &str, usual: usize) -> usize {
    std::env::var(variable).map_or(usual, |text| text.parse().expect(variable))
}

/// The same command, run by a shell that has first set its limits.
pub fn after_shell(limits: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-ec", &format!("{limits}; exec \"$@\""), "sh"]).arg(command.get_program()).args(command.get_args());
    shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.current_dir(command.get_current_dir().unwrap());
    shell
}

/// Checks a value to two parts in a million.
#[track_caller]
pub fn near(found: f64, expected: f64) {
    assert!((found - expected).abs() <= 2e-6 * expected.abs(), "{found:e} where {expected:e} is right");
}

/// Checks each value in the same way. The expected ones are repeated.
#[track_caller]
pub fn all_near(found: &[f32], expected: &[f64]) {
    assert!(!found.is_empty() && !expected.is_empty() && found.len().is_multiple_of(expected.len()));
    for (&found, &expected) in found.iter().zip(expected.iter().cycle()) {
        near(found.into(), expected);
    }
}

/// Checks each value to a share of the largest.
#[track_caller]
pub fn close(what: &str, found: &[f32], expected: &[f64], share: f64) {
    assert_eq!(found.len(), expected.len(), "{what}");
    let slack = share * expected.iter().fold(0.0, |peak, value| value.abs().max(peak));
    for (n, (&found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((f64::from(found) - expected).abs() <= slack, "{what}, entry {n}: {found:e} for {expected:e}");
    }
}

pub fn widened(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

pub fn norm(values: &[f64]) -> f64 {
    values.iter().map(|value| value * value).sum::<f64>().sqrt()
}

/// Checks that a call fails in this way, and says all of this.
#[track_caller]
pub fn refused<T>(result: recipe::Result<T>, kind: ErrorKind, words: &[&str]) {
    let Err(error) = result else { panic!("no error, where one with {words:?} is right") };
    assert_eq!(error.kind(), kind, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{words:?} are not all in: {error}");
}
