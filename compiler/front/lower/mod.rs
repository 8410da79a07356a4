//! Lowers a whole step: unscale, clip, verdict, reset, update, scaler and clock.

mod baseline;
mod control;
mod release;
mod reset;
mod rule;
mod state;

use std::collections::HashSet;
use std::sync::Arc;

use self::control::Verdict;
pub use self::reset::{SEARCH_ROUNDS, threshold_search};
use self::rule::Lowered;
pub use self::state::restarts;
use super::bind::Class;
use super::bind::settings::{Fixed, Settings};
use super::config::Config;
use super::config::formula::Setting;
use super::config::hypers::Bound;
use super::rule::expr::{self, RuleVariant, Typed};
use super::text::span::Span;
use crate::Result;
use crate::compiler::ir::{
    Array, Format, Fusion, Graph, Id, Input, Level, Op, Place, Prim, Program, Role, Store, TensorField, Turn, Update,
    Var, Variant, Verdicts, hash,
};

/// The array that says whether a clip rule's state has had its start value, if it has one. It is 1 if so, and -1 if
/// not. At 0, the update count tells.
pub const CLIP_STARTED: &str = "started.clip";

/// Lowers a recipe for these classes of tensor, which become the program's variants.
pub fn step(recipe: &Config, classes: &[Class], fusion: Fusion) -> Result<Program> {
    // State that never leaves zero is found by lowering, and left out by lowering again.
    let mut absent = HashSet::new();
    loop {
        let mut lowering = Lowering::new(recipe, classes, fusion, absent.clone());
        let verdict = lowering.run()?;
        if lowering.absent == absent {
            let is_per_tensor = lowering.is_per_tensor();
            let Lowering { graph, variants, variables, active, .. } = lowering;
            let verdicts = is_per_tensor.then_some(Verdicts { applied: verdict.applied, updated: active });
            let program = Program { graph, variants, variables, fused: fusion == Fusion::Fused, verdicts };
            check_vectors(&program, classes)?;
            return Ok(program);
        }
        absent = lowering.absent;
    }
}

/// Refuses a model in which a vector or a scalar reaches a product.
fn check_vectors(program: &Program, classes: &[Class]) -> Result<()> {
    let mut vectors = program.multiplies().map(|(variant, _)| &classes[variant]).filter(|class| !class.is_matrix);
    let Some((name, rule)) = vectors.find_map(|class| Some((class.example.as_ref()?, &class.bound.rule.name))) else {
        return Ok(());
    };
    Err(rule.error(
        format!("`{name}` has fewer than two axes, and `{}` multiplies it as a matrix", rule.text()),
        "give such parameters another rule, in a [[group]] with `max_ndim = 1` and `rule = \"adamw\"`",
    ))
}

/// A program under construction.
struct Lowering<'a> {
    recipe: &'a Config,
    classes: &'a [Class],
    fusion: Fusion,
    settings: Settings,
    graph: Graph,
    variants: Vec<Variant>,
    variables: Vec<String>,
    /// The variables that restart run-level state, which follow all of the rules' own.
    restarts: Vec<String>,
    /// For each variant, whether a tensor takes part in the step. It must have a gradient, and under release that
    /// must have passed the checks that have been lowered so far.
    active: Vec<Id>,
    /// For each variant, whether its new state above element level is finite.
    sound: Vec<Id>,
    /// Under release, the same for the run's state, which `sound` then leaves out.
    run_is_sound: Id,
    /// The state that a variant does not need to hold, by name.
    absent: HashSet<(usize, String)>,
}

/// The values that a rule can read in one variant.
#[derive(Clone, Copy)]
struct Inputs {
    grad: Id,
    param: Id,
    t: Id,
}

impl<'a> Lowering<'a> {
    fn new(recipe: &'a Config, classes: &'a [Class], fusion: Fusion, absent: HashSet<(usize, String)>) -> Self {
        let variant = |class: &Class| {
            let mut arrays = vec![
                Array::of_elements("param", class.param, Role::Model),
                Array::of_elements("grad", Format::Plain(class.grad), Role::Model),
            ];
            baseline::add_master_copy(&mut arrays, fusion);
            let block =
                if class.block == Level::Tensor { String::new() } else { format!(" by {}", class.block.noun()) };
            let kind = if class.is_matrix { "" } else { " for vectors" };
            let label = format!("{}{block}{kind}", class.bound.rule.name.text());
            Variant { label, block: class.block, is_uneven: class.is_uneven, arrays, updates: vec![] }
        };
        let variants: Vec<Variant> = classes.iter().map(variant).collect();
        let mut graph = Graph::new(&variants);
        Self {
            recipe,
            classes,
            fusion,
            settings: Settings::new(recipe, &[]),
            sound: vec![graph.number(1.0); classes.len()],
            run_is_sound: graph.number(1.0),
            active: (0..classes.len()).map(|variant| graph.input(variant, Input::Active)).collect(),
            graph,
            restarts: vec![],
            variants,
            variables: Var::NAMES.iter().map(|&name| name.to_owned()).collect(),
            absent,
        }
    }

    fn run(&mut self) -> Result<Verdict> {
        let recipe = self.recipe;
        let all: Vec<usize> = (0..self.classes.len()).collect();
        let (checked, mut inputs): (Vec<Id>, Vec<Inputs>) = all.iter().map(|&variant| self.unscale(variant)).unzip();
        let unscaled: Vec<Id> = inputs.iter().map(|inputs| inputs.grad).collect();

        if self.is_per_tensor() {
            self.leave_out_non_finite(&checked);
        }

        let mut rules = Vec::new();
        let mut factor = self.graph.number(1.0);
        if let Some(schedule) = &recipe.schedule {
            let hypers = self.run_hypers(schedule, self.settings.schedule)?;
            rules.push(self.rule(&schedule.rule, &all, vec![hypers; all.len()], &inputs)?);
            factor = rules[0].result[0].id;
        }
        let mut clipped = checked.clone();
        let seen: Vec<usize> = all.iter().copied().filter(|&variant| self.classes[variant].is_clipped).collect();
        if let Some(clip) = recipe.clip.as_ref().filter(|_| !seen.is_empty()) {
            let hypers = self.run_hypers(clip, self.settings.clip)?;
            let lowered = self.rule(&clip.rule, &seen, vec![hypers; seen.len()], &inputs)?;
            for (&variant, value) in seen.iter().zip(&lowered.result) {
                (clipped[variant], inputs[variant].grad) = (value.id, self.stage(value.id));
            }
            rules.push(lowered);
        }
        let mut vetoes = self.out_of_range()?;
        vetoes.extend(rules.iter().flat_map(|rule| &rule.skips));
        let verdict = self.verdict(&checked, &unscaled, &clipped, &vetoes, factor);

        let mut weights = vec![factor; all.len()];
        for variants in self.by_rule() {
            let hypers = variants.iter().map(|&v| self.group_hypers(v, factor, None)).collect::<Result<_>>()?;
            let lowered = self.rule(&self.classes[variants[0]].bound.rule, &variants, hypers, &inputs)?;
            variants.iter().zip(&lowered.result).for_each(|(&variant, value)| weights[variant] = value.id);
            rules.push(lowered);
        }
        all.iter().for_each(|&variant| self.update(variant, weights[variant], inputs[variant].t, &verdict));
        rules.iter().try_for_each(|rule| self.commit(rule, &verdict))?;

        let first = self.group_hypers(0, factor, Some(self.settings.first_row))?;
        let lr = first[self.classes[0].bound.rule.hyper("lr").expect("every optimizer has one")].id;
        self.advance(&verdict, lr);
        self.record_clip_start(verdict.applied);
        self.flags(&verdict, factor);
        Ok(verdict)
    }

    /// Whether each tensor gets a verdict of its own. The baselines never do.
    fn is_per_tensor(&self) -> bool {
        self.recipe.step.mode.is_per_tensor() && self.fusion == Fusion::Fused
    }

    /// For each hyperparameter that follows the clock, or whose range does, whether it has left that range.
    fn out_of_range(&mut self) -> Result<Vec<Id>> {
        let (step, g) = (self.var(Var::Step), &mut self.graph);
        let bounds = self.classes.iter().map(|class| &class.bound).chain(&self.recipe.clip);
        let fails = |condition| expr::scalar(g, condition, &[("step", step)]).map(|holds| g.not(holds));
        bounds.flat_map(|bound| &bound.conditions).map(fails).collect()
    }

    /// The variants of each optimizer.
    fn by_rule(&self) -> Vec<Vec<usize>> {
        let mut lists: Vec<Vec<usize>> = Vec::new();
        for (variant, class) in self.classes.iter().enumerate() {
            match lists.iter_mut().find(|list| Arc::ptr_eq(&self.classes[list[0]].bound.rule, &class.bound.rule)) {
                Some(list) => list.push(variant),
                None => lists.push(vec![variant]),
            }
        }
        lists
    }

    /// The unscaled gradient as the inf check sees it, and what the rules start from.
    fn unscale(&mut self, variant: usize) -> (Id, Inputs) {
        let mut grad = self.read(variant, Array::GRAD);
        if self.classes[variant].grad.size() < 4 {
            grad = self.stage(grad);
        }
        let mut checked = grad;
        if let Some(scale) = self.used_scale() {
            checked = self.graph.div(grad, scale);
            grad = self.stage(checked);
        }
        let (count, one) = (self.count(variant), self.graph.number(1.0));
        let t = self.graph.add(count, one);
        (checked, Inputs { grad, param: self.read(variant, self.weights(variant)), t: self.graph.name(t, "t") })
    }

    /// The scale that the gradients have, if any.
    fn used_scale(&mut self) -> Option<Id> {
        if self.recipe.host().scales {
            return Some(self.fixed(Fixed::OutsideScale));
        }
        self.recipe.scaler.as_ref().map(|_| self.var(Var::Scale))
    }

    /// Stores the new weights and the update count. The state's stores join them later.
    fn update(&mut self, variant: usize, weights: Id, t: Id, verdict: &Verdict) {
        let active = self.active[variant];
        let guard = self.graph.only(verdict.applied, active);
        let array = self.weights(variant);
        let stores = vec![self.store(variant, array, weights)];
        self.variants[variant].updates.push(Update { turn: Turn::Step, guard, stores, watch: None });
        self.copy_masters(variant, guard);
        let (old, restarted) = (self.field(variant, TensorField::Count), self.count(variant));
        let count = self.graph.select(active, t, restarted);
        let count = self.graph.select(verdict.applied, count, old);
        self.graph.write(Place::TensorField(TensorField::Count), Level::Tensor, Some(variant), count);
    }

    fn store(&mut self, variant: usize, array: usize, value: Id) -> Store {
        let stochastic = self.variants[variant].arrays[array].format.is_stochastic();
        let value = self.graph.at_level(value, Level::Element);
        Store { array, value, key: stochastic.then(|| self.key(variant, array)), may_be_infinite: false }
    }

    /// A key for random bits, from the seed, the step, the tensor's name and the array they are for.
    fn key(&mut self, variant: usize, array: usize) -> Id {
        let salt = hash(&self.variants[variant].arrays[array].name);
        let parts = [self.var(Var::Applied), self.graph.number(salt.into()), self.graph.input(variant, Input::Name)];
        let seed = self.fixed(Fixed::Seed);
        parts.into_iter().fold(seed, |key, part| self.graph.apply(Prim::Mix, &[key, part]))
    }

    /// A rule's hyperparameters. `stored` gives the node for the n-th one that is a run-time value.
    fn hypers(&mut self, bound: &Bound, level: Level, stored: impl Fn(&mut Graph, usize) -> Id) -> Result<Vec<Typed>> {
        let step = self.var(Var::Step);
        let hyper = |(n, setting): (usize, &Setting)| {
            let (hyper, shared) = (&bound.rule.hypers[n], self.settings.per_run(&bound.rule, n));
            let level = if hyper.is_per_run { Level::Run } else { level };
            let (id, level) = match setting {
                Setting::Formula(formula) => (expr::scalar(&mut self.graph, formula, &[("step", step)])?, level),
                _ if hyper.is_const => (self.graph.number(setting.number()), Level::Run),
                _ if let Some(entry) = shared => (self.graph.setting(entry), level),
                _ => (stored(&mut self.graph, n), level),
            };
            Ok(Typed::new(self.graph.name(id, hyper.name.text()), level))
        };
        bound.settings.iter().enumerate().map(hyper).collect()
    }

    fn run_hypers(&mut self, bound: &Bound, start: usize) -> Result<Vec<Typed>> {
        self.hypers(bound, Level::Run, |graph, n| graph.setting(start + n))
    }

    /// An optimizer's hyperparameters, with `lr` scaled: each tensor's own, or those of one row.
    fn group_hypers(&mut self, variant: usize, factor: Id, row: Option<usize>) -> Result<Vec<Typed>> {
        let entry = |graph: &mut Graph, n: usize| match row {
            Some(row) => graph.setting(row + n),
            None => graph.input(variant, Input::Hyper(n)),
        };
        let bound = &self.classes[variant].bound;
        let mut hypers = self.hypers(bound, Level::Tensor, |graph, n| entry(graph, 1 + n))?;
        let lr = &mut hypers[bound.rule.hyper("lr").expect("every optimizer has one")];
        let lr_scale = entry(&mut self.graph, 0);
        let scaled = self.graph.mul(lr.id, lr_scale);
        let scheduled = self.graph.mul(scaled, factor);
        self.graph.name(lr_scale, "lr_scale");
        *lr = Typed::new(self.graph.name(scheduled, "lr"), Level::Tensor);
        Ok(hypers)
    }

    fn rule_variant(&self, variant: usize) -> RuleVariant {
        let Class { block, row, is_matrix, .. } = self.classes[variant];
        RuleVariant { index: variant, block, row, is_matrix }
    }

    fn commit(&mut self, rule: &Lowered, verdict: &Verdict) -> Result<()> {
        rule.states.iter().try_for_each(|state| self.commit_state(state, verdict.applied))?;
        for (name, value) in &rule.reports {
            // An optimizer's values mean nothing unless its update ran.
            let valid = if rule.is_optimizer { verdict.complete } else { verdict.clean };
            let nothing = self.graph.number(f64::NAN);
            let value = self.graph.select(valid, *value, nothing);
            let variable = self.variable(format!("{}{}", Program::REPORT, name.text()), name)?;
            self.graph.write(Place::Variable(variable), Level::Run, None, value);
        }
        Ok(())
    }

    fn variable(&mut self, name: String, span: &Span) -> Result<usize> {
        if self.variables.contains(&name) {
            return Err(span.error(format!("this recipe already has `{name}`"), "rename one of the two"));
        }
        self.variables.push(name);
        Ok(self.variables.len() - 1)
    }

    fn fixed(&mut self, entry: Fixed) -> Id {
        self.graph.setting(entry as usize)
    }

    fn var(&mut self, var: Var) -> Id {
        let id = self.graph.insert(Op::Read(Place::Variable(var as usize)), Level::Run, None);
        self.graph.name(id, Var::NAMES[var as usize])
    }

    fn field(&mut self, variant: usize, field: TensorField) -> Id {
        self.graph.insert(Op::Read(Place::TensorField(field)), Level::Tensor, Some(variant))
    }

    /// Whether a tensor has had no update yet.
    fn fresh(&mut self, variant: usize) -> Id {
        let count = self.field(variant, TensorField::Count);
        self.graph.not(count)
    }

    fn read(&mut self, variant: usize, array: usize) -> Id {
        let Array { name, level, .. } = &self.variants[variant].arrays[array];
        let id = self.graph.insert(Op::Read(Place::Array(array)), *level, Some(variant));
        self.graph.name(id, name)
    }
}
