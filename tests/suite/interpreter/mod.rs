//! An interpreter of the rule language, written from `docs/language.md` and `docs/recipe.md`.
//!
//! It shares nothing with the compiler but the parser. It walks the syntax tree in f64 interval arithmetic, and so
//! gives the range in which each value of a step must lie, however ill-conditioned the rule. Each step starts from
//! what the compiled one stored, so the ranges do not grow.

mod arithmetic;
mod matrices;
mod range;
mod rule;
mod setup;
mod tensor;

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use recipe::Stats;
use recipe::internal::front::ast::{Expr, Hyper, Kind, Rule};
use recipe::internal::front::{Span, parse};

use self::arithmetic::Number;
use self::range::Range;
use self::rule::evaluate;
pub use self::setup::{Group, Reset, Setup};
pub use self::tensor::Level;
use self::tensor::{Tensor, Value};
use crate::harness::Model;

/// What has been compared.
#[derive(Debug, Default)]
pub struct Tally {
    pub steps: usize,
    pub applied: usize,
    pub diverged: usize,
    pub values: usize,
    /// The values whose range was finite and at most 0.01% wide.
    pub tight: usize,
}

impl Tally {
    fn check(&mut self, what: &str, found: impl IntoIterator<Item = f64>, right: &[Range]) -> Result<(), String> {
        let found: Vec<f64> = found.into_iter().collect();
        check_count(&format!("the length of {what}"), found.len() as u64, right.len() as u64)?;
        self.values += right.len();
        self.tight += right.iter().filter(|range| range.is_tight()).count();
        let wrong = found.iter().zip(right).position(|(&found, right)| !right.contains(found));
        wrong.map_or(Ok(()), |n| Err(format!("{what}[{n}] is {:e}, where {} is right", found[n], right[n])))
    }
}

/// Unlike a panic, the error is shown with the recipe that caused it.
fn check_count(what: &str, found: u64, right: u64) -> Result<(), String> {
    if found == right { Ok(()) } else { Err(format!("{what} is {found}, where {right} is right")) }
}

/// One rule of the recipe, and the state that it has for its tensors.
#[derive(Clone)]
struct Stage {
    rule: Rc<Rule>,
    /// The positions of its tensors.
    positions: Vec<usize>,
    state: Vec<HashMap<String, Value>>,
}

/// A run of a recipe.
#[derive(Clone)]
pub struct Interpreter<'a> {
    setup: &'a Setup,
    /// The schedule, the clip, and then the optimizers.
    stages: Vec<Stage>,
    counts: Vec<u64>,
    clock: u64,
    next_reset: u64,
}

/// What a step should do.
struct Forecast {
    /// Each stage's tensors after it has run.
    stages: Vec<Vec<Tensor>>,
    reports: BTreeMap<String, Number>,
    /// The step is skipped if any of these is true.
    faults: Vec<Range>,
}

impl<'a> Interpreter<'a> {
    pub fn new(setup: &'a Setup) -> Self {
        let all = 0..setup.tensors.len();
        let stage = |source: &String, positions: Vec<usize>| Stage {
            rule: Rc::new(parse::rule(&Span::file("a rule", source)).unwrap()),
            state: vec![HashMap::new(); positions.len()],
            positions,
        };
        let shared = setup.schedule.iter().chain(&setup.clip).map(|source| stage(source, all.clone().collect()));
        let own = |(rule, source)| stage(source, all.clone().filter(|&n| setup.group(n).rule == rule).collect());
        let stages = shared.chain(setup.optimizers.iter().enumerate().map(own)).collect();
        let next_reset = setup.reset.as_ref().map_or(u64::MAX, |reset| reset.every);
        Self { setup, stages, counts: vec![0; all.len()], clock: 0, next_reset }
    }

    /// Does what `Optimizer::reset_state` does for a tensor.
    pub fn reset_state(&mut self, position: usize) {
        self.forget(position);
        self.counts[position] = 0;
    }

    /// Drops a tensor's optimizer state, and the run-level state of its rule.
    fn forget(&mut self, position: usize) {
        for stage in self.stages.iter_mut().filter(|stage| stage.rule.kind == Kind::Optimizer) {
            if let Some(own) = stage.positions.iter().position(|&n| n == position) {
                stage.state.iter_mut().for_each(|state| state.retain(|_, value| value.level > Level::Run));
                stage.state[own].clear();
            }
        }
    }

    /// Has the model take a step with these gradients, and checks all that it does.
    pub fn check_step(&mut self, model: &mut Model, grads: &[Vec<f32>], tally: &mut Tally) -> Result<Stats, String> {
        let weights: Vec<_> = (0..grads.len()).map(|n| model.weights(n)).collect();
        let (before, mut next) = (model.stats(), self.clone());
        let is_reset = next.reset_if_due();
        let forecast = next.forecast(&weights, grads);
        let stats = model.step(&grads.iter().map(Vec::as_slice).collect::<Vec<_>>());
        tally.steps += 1;

        let may_skip = forecast.faults.iter().any(|fault| fault.may_be_true());
        let may_apply = forecast.faults.iter().all(|fault| fault.may_be_false());
        if !(if stats.skipped { may_skip } else { may_apply }) {
            return Err(format!("`skipped` is wrongly {}", stats.skipped));
        }
        if stats.skipped {
            self.clock += u64::from(self.setup.counts_attempts);
        } else {
            tally.applied += 1;
            let diverged = next.store(model, &stats, &forecast, &weights, tally)?;
            tally.diverged += usize::from(diverged.is_some());
            let diverged = before.diverged.or(diverged.map(|n| self.setup.tensors[n].0.to_owned()));
            if (&stats.diverged, stats.reset) != (&diverged, is_reset) {
                return Err(format!("`diverged` should be {diverged:?} and `reset` {is_reset} in {stats:?}"));
            }
            *self = Self { clock: self.clock + 1, ..next };
        }
        check_count("`step`", stats.step, self.clock)?;
        Ok(stats)
    }

    fn reset_if_due(&mut self) -> bool {
        let Some(reset) = self.setup.reset.as_ref().filter(|_| self.clock >= self.next_reset) else { return false };
        self.next_reset = (self.clock + 1).next_multiple_of(reset.every);
        for n in (0..self.counts.len()).filter(|&n| self.setup.tensors[n].0.starts_with(reset.prefix)) {
            if reset.restart_count { self.reset_state(n) } else { self.forget(n) }
        }
        true
    }

    fn forecast(&self, weights: &[Vec<f32>], grads: &[Vec<f32>]) -> Forecast {
        let mut forecast = Forecast { stages: vec![], reports: BTreeMap::new(), faults: vec![] };
        let beyond = |limit: f64| move |item: &Number| item.range.map(|x| f64::from(x.is_nan() || x.abs() > limit));
        let mut inputs: Vec<_> = (0..grads.len()).map(|n| self.inputs(n, &weights[n], &grads[n])).collect();
        let mut factor = Value::one(Level::Run, Number::constant(1.0));
        for stage in &self.stages {
            let prepare = |(&n, state): (&usize, &HashMap<String, Value>)| {
                let mut tensor = Tensor { state: state.clone(), ..inputs[n].clone() };
                let given = if stage.rule.kind == Kind::Optimizer { &self.setup.group(n).given[..] } else { &[] };
                forecast.faults.extend(self.set_hypers(&mut tensor, &stage.rule, given));
                if stage.rule.kind == Kind::Optimizer {
                    let scale = Value::one(Level::Tensor, self.setup.group(n).lr_scale.into());
                    let lr = tensor.call("*", &[&tensor.call("*", &[&tensor.names["lr"], &scale]), &factor]);
                    tensor.names.insert("lr".into(), lr);
                }
                tensor
            };
            let mut tensors: Vec<_> = stage.positions.iter().zip(&stage.state).map(prepare).collect();
            let outcome = rule::run(&stage.rule, &mut tensors);
            match stage.rule.kind {
                Kind::Schedule => factor = tensors[0].names["factor"].clone(),
                Kind::Clip => {
                    for (input, clipped) in inputs.iter_mut().zip(&tensors) {
                        input.names.insert("grad".into(), clipped.names["grad"].clone());
                    }
                }
                Kind::Optimizer => {}
            }
            forecast.reports.extend(outcome.reports);
            forecast.faults.extend(outcome.skips.iter().map(|skip| skip.range));
            forecast.stages.push(tensors);
        }
        let clipped = inputs.iter().filter(|input| input.has_gradient).flat_map(|input| &input.names["grad"].items);
        forecast.faults.extend(clipped.map(beyond(1e19)).chain(factor.items.iter().map(beyond(f64::MAX))));
        forecast.faults.push(f64::from(grads.iter().flatten().any(|grad| !grad.is_finite())).into());
        forecast
    }

    fn inputs(&self, n: usize, weights: &[f32], grad: &[f32]) -> Tensor {
        let Group { block, rows, is_stack, .. } = *self.setup.group(n);
        let mut tensor = Tensor::new(self.setup.tensors[n].1, block, rows, is_stack);
        tensor.has_gradient = !grad.is_empty();
        let mut grad = Value::of(Level::Element, if grad.is_empty() { weights } else { grad });
        if let Some(scale) = self.setup.scale {
            grad = tensor.call("/", &[&grad, &Value::one(Level::Run, scale.into())]);
        }
        let names = [
            ("grad", grad),
            ("param", Value::of(Level::Element, weights)),
            ("t", Value::one(Level::Tensor, (self.counts[n] as f64 + 1.0).into())),
            ("step", Value::one(Level::Run, (self.clock as f64).into())),
        ];
        tensor.names = names.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        tensor
    }

    /// Gives a tensor a rule's hyperparameters, and says of each with a range whether it has left it.
    fn set_hypers(&self, tensor: &mut Tensor, rule: &Rule, given: &[(&str, &str)]) -> Vec<Range> {
        let [now, later] = [self.clock, 1000].map(|clock| hypers(rule, given, clock));
        let mut faults = vec![];
        tensor.names.extend(words(rule));
        for Hyper { name, is_const, is_per_run, range, .. } in &rule.hypers {
            let level =
                if rule.kind == Kind::Optimizer && !is_const && !is_per_run { Level::Tensor } else { Level::Run };
            // A `const` that asks whether a formula is 0 goes by more than its first values.
            let value = if *is_const { &later } else { &now }.names[name.text()].items[0];
            let value = if *is_const { value } else { value.range.into() };
            tensor.names.insert(name.text().into(), Value::one(level, value));
            if let Some(range) = range {
                assert_eq!(range.closed, [true; 2]);
                let [low, high] = range.ends.each_ref().map(|end| scalar(end, &now).items[0].range);
                faults
                    .extend([(value.range, low), (high, value.range)].map(|(a, b)| a.zip(b, |a, b| f64::from(a < b))));
            }
        }
        faults
    }

    /// Checks what an applied step has stored, and goes on from that. Gives the first tensor that has diverged.
    fn store(
        &mut self,
        model: &mut Model,
        stats: &Stats,
        forecast: &Forecast,
        weights: &[Vec<f32>],
        tally: &mut Tally,
    ) -> Result<Option<usize>, String> {
        for (name, report) in &forecast.reports {
            tally.check(&format!("the report {name}"), [stats.reports[name]], &[report.range])?;
        }
        let mut diverged = vec![];
        for (stage, tensors) in self.stages.iter_mut().zip(&forecast.stages) {
            let has_run = tensors.iter().any(|tensor| tensor.has_gradient);
            for ((&n, tensor), held) in stage.positions.iter().zip(tensors).zip(&mut stage.state) {
                let name = self.setup.tensors[n].0;
                let mut check = |what: &str, found: Vec<f32>, right: &Value| {
                    diverged.extend((tensor.has_gradient && found.iter().any(|x| !x.is_finite())).then_some(n));
                    let ranges: Vec<_> = right.items.iter().map(|item| item.range.as_f32()).collect();
                    let checked = tally.check(&format!("{what} of {name}"), found.iter().map(|&x| x.into()), &ranges);
                    checked.map(|()| Value::of(right.level, &found))
                };
                if stage.rule.kind == Kind::Optimizer {
                    let old = Value::of(Level::Element, &weights[n]);
                    check("param", model.weights(n), if tensor.has_gradient { &tensor.names["param"] } else { &old })?;
                    self.counts[n] += u64::from(tensor.has_gradient);
                    check_count(&format!("the update count of {name}"), model.count(name), self.counts[n])?;
                }
                let (mut stored, mut is_sound) = (HashMap::new(), true);
                for state in stage.rule.states().map(|state| state.name.text()) {
                    let right = if tensor.has_gradient { &tensor.names[state] } else { &tensor.state[state] };
                    let found = if right.level == Level::Run {
                        // The report of the same name shows it.
                        is_sound &= stats.reports[state].is_finite();
                        Value::one(Level::Run, stats.reports[state].into())
                    } else {
                        let key = if stage.rule.kind == Kind::Clip { format!("clip.{state}") } else { state.into() };
                        check(&key, model.optimizer().state(name, &key).unwrap_or(vec![0.0; right.items.len()]), right)?
                    };
                    // Until its first update, state follows its start value.
                    let has_started = match (right.level, stage.rule.kind) {
                        (Level::Run, _) if !has_run => {
                            stored.extend(held.remove_entry(state));
                            false
                        }
                        (Level::Run, _) => true,
                        (_, Kind::Optimizer) => self.counts[n] > 0,
                        _ => tensor.has_gradient || held.contains_key(state),
                    };
                    stored.extend(has_started.then(|| (state.to_owned(), found)));
                }
                diverged.extend((tensor.has_gradient && !is_sound).then_some(n));
                *held = stored;
            }
        }
        Ok(diverged.into_iter().min())
    }
}

fn scalar(expr: &Expr, names: &Tensor) -> Value {
    evaluate(expr, std::slice::from_ref(names)).remove(0)
}

/// A number for each word that a hyperparameter can be. Rules only compare them.
fn words(rule: &Rule) -> impl Iterator<Item = (String, Value)> {
    let number = |word: &str| word.bytes().fold(0.0, |number, letter| 31.0 * number + f64::from(letter)) % 1000.0;
    rule.hypers
        .iter()
        .flat_map(|hyper| &hyper.words)
        .map(move |word| (word.text().to_owned(), Value::one(Level::Run, Number::constant(number(word.text())))))
}

/// A rule's hyperparameters at one time, as the names of a tensor.
fn hypers(rule: &Rule, given: &[(&str, &str)], clock: u64) -> Tensor {
    let mut known = Tensor::new(&[], Level::Tensor, &[], false);
    known.names.insert("step".into(), Value::one(Level::Run, Number::constant(clock as f64)));
    known.names.extend(words(rule));
    for hyper in &rule.hypers {
        let given = given.iter().find(|setting| setting.0 == hyper.name.text());
        let given = given.map(|setting| parse::formula(&Span::file("a setting", setting.1)).unwrap());
        let value = scalar(given.as_ref().or(hyper.default.as_ref()).unwrap(), &known);
        known.names.insert(hyper.name.text().into(), value);
    }
    known
}
