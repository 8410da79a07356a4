//! Well-conditioned rules, on which the reference evaluator and both back ends must agree.

use recipe::internal::exec::{ExecutorKind, Options};
use recipe::internal::verify;
use recipe::internal::verify::compare::Difference;
use recipe::{Device, ParamSpec, Recipe};

use super::{ELEMENT, Levels, RUN, TENSOR, Tape, fits, for_each_tape};
use crate::interpreter::Level;

/// No input or state is larger than this.
const SMALL: f64 = 3.0;

/// An expression, with what it takes to keep a rule well-formed and well-conditioned.
#[derive(Clone)]
struct Term {
    text: String,
    levels: Levels,
    /// No value is larger than this.
    bound: f64,
    /// Whether every back end gets the same bits, so that a step function may take it.
    exact: bool,
    /// The longest chain of reductions that leads to it.
    chain: usize,
}

impl Term {
    fn new(text: &str, levels: Levels, bound: f64) -> Self {
        Self { text: text.to_owned(), levels, bound, exact: true, chain: 0 }
    }

    /// Fills `$0`, `$1` and so on in a pattern.
    fn of(pattern: &str, operands: &[&Self], bound: f64) -> Self {
        let mut term = Self::new(&format!("({pattern})"), RUN, bound);
        for (n, operand) in operands.iter().enumerate() {
            let name = format!("${n}");
            if pattern.contains(&name) {
                term.text = term.text.replace(&name, &operand.text);
                term.levels = [0, 1, 2].map(|group| term.levels[group].with(operand.levels[group]));
                (term.exact, term.chain) = (term.exact && operand.exact, term.chain.max(operand.chain));
            }
        }
        if bound > 10.0 { Self::of("$0 / (1 + abs($0))", &[&term], 1.0) } else { term }
    }

    fn inexact(self) -> Self {
        Self { exact: false, ..self }
    }

    /// What may be stored. An inexact value is moved away from 0, where it would have no relative precision.
    fn stored(self) -> Self {
        if self.exact && self.bound <= SMALL { self } else { Self::of("2 + $0 / (1 + abs($0))", &[&self], SMALL) }
    }
}

/// Writes a recipe.
struct Writer<'a> {
    tape: Tape<'a>,
    block: Levels,
    names: Vec<Term>,
}

impl Writer<'_> {
    fn level(&mut self, keep: impl Fn(Levels) -> bool) -> (&'static str, Levels) {
        self.tape.level(self.block, keep)
    }

    fn term(&mut self, within: Levels, depth: usize) -> Term {
        match if depth == 0 { 0 } else { self.tape.below(10) } {
            0 => {
                // The finest names get a second chance, or constants would crowd them out.
                let names = self.names.iter().filter(|name| fits(name.levels, within));
                let names = names.clone().chain(names.filter(|name| name.levels == within));
                self.tape.pick(&names.cloned().collect::<Vec<_>>())
            }
            1..=3 => self.reduction(within, depth),
            4 => {
                let coarser = self.level(|levels| fits(levels, within)).1;
                let (condition, a, b) =
                    (self.condition(coarser, depth - 1), self.term(within, depth - 1), self.term(within, depth - 1));
                let pattern =
                    self.tape.pick(&["if $0 then $1 else $2", "if $0 then $1 else 0", "if $0 then 0 else $2"]);
                Term::of(pattern, &[&condition, &a, &b], a.bound.max(b.bound))
            }
            5 | 6 => {
                let coarser = self.level(|levels| fits(levels, within)).1;
                let (a, b) = (self.term(within, depth - 1), self.term(coarser, depth - 1));
                let pattern = self.tape.pick(&["$0 * $1", "$1 * $0", "$0 / (1 + abs($1))"]);
                Term::of(pattern, &[&a, &b], a.bound * b.bound.max(1.0))
            }
            _ => self.arithmetic(within, depth),
        }
    }

    fn arithmetic(&mut self, within: Levels, depth: usize) -> Term {
        let (a, b) = (self.term(within, depth - 1), self.term(within, depth - 1));
        let (sum, larger) = (a.bound + b.bound, a.bound.max(b.bound));
        let mut exact = vec![
            ("$0 + $1", sum),
            ("$0 - $1", sum),
            ("-$0", a.bound),
            ("abs($0)", a.bound),
            ("$0^2", a.bound.powi(2)),
            ("$0^3", a.bound.powi(3)),
            ("min($0, $1)", larger),
            ("max($0, $1)", larger),
            ("clamp($0, -0.3, 0.4)", 0.4),
            ("lerp($0, $1, 0.25)", larger),
            ("sqrt(1 + abs($0))", 1.0 + a.bound),
            ("(1 + abs($0))^-0.5", 1.0),
        ];
        if a.exact {
            exact.extend([("sign($0)", 1.0), ("floor(3 * $0) / 3", 1.0 + a.bound)]);
        }
        let rounded = [("exp(-abs($0))", 1.0), ("log(1 + abs($0))", a.bound), ("cos($0)", 1.0), ("0.5^abs($0)", 1.0)];
        let is_rounded = self.tape.below(5) == 4;
        let (pattern, bound) = self.tape.pick(if is_rounded { &rounded } else { &exact });
        let term = Term::of(pattern, &[&a, &b], bound);
        if is_rounded { term.inexact() } else { term }
    }

    fn condition(&mut self, within: Levels, depth: usize) -> Term {
        let (a, b) = (self.term(within, depth), self.term(within, depth));
        let pattern = if a.exact && b.exact {
            self.tape.pick(&["$0 < $1", "$0 >= $1", "$0 == $1", "$0 != 0 and $1 > 0", "not $0 <= 0.1 or $1"])
        } else if a.levels.contains(&Level::Element) && !a.exact {
            // Among so many values, one would lie within a rounding of any threshold.
            "step > 2"
        } else {
            "$0 > 0.3771"
        };
        Term { exact: true, ..Term::of(pattern, &[&a, &b], 1.0) }
    }

    fn reduction(&mut self, within: Levels, depth: usize) -> Term {
        let (scope, to) = match self.level(|levels| fits(levels, within) && levels != ELEMENT) {
            ("run", levels) => ("all", levels),
            scope => scope,
        };
        let (word, over) = self.level(|levels| fits(to, levels) && fits(TENSOR, levels));
        let mut operand = self.term(over, depth - 1);
        if operand.chain >= 4 {
            return Term::new("0.5", RUN, 0.5);
        }
        if !fits(over, operand.levels) {
            let text = if word == "element" { "param".to_owned() } else { format!("rms(param, {word})") };
            let varying = Term { chain: 1, ..Term::new(&text, over, SMALL) };
            operand = Term::of("$0 * $1", &[&varying, &operand], SMALL * operand.bound);
        }
        // A sum of values of both signs is taken as a mean, whose error does not grow with their number.
        let (pattern, bound) = self.tape.pick(&[
            ("mean($0, @)", operand.bound),
            ("rms($0, @)", operand.bound),
            ("amax($0, @)", operand.bound),
            ("log(1 + norm($0, @))", 8.0),
            ("log(1 + sum(abs($0), @)) / 2", 8.0),
            ("log(1 + sum($0^2, @)) / 2", 8.0),
        ]);
        let reduced = Term::of(&pattern.replace('@', scope), &[&operand], bound);
        Term { levels: to, chain: operand.chain + 1, ..reduced.inexact() }
    }

    /// Writes a rule that reads this gradient, and gives the gradient that it leaves.
    fn rule(&mut self, kind: &str, grad: &Term) -> (String, Term) {
        let hypers = if kind == "clip" { RUN } else { TENSOR };
        self.names = vec![
            grad.clone(),
            Term::new("param", ELEMENT, SMALL),
            Term::new("(1 / t)", TENSOR, 1.0),
            Term::new("(step / 8)", RUN, 2.0),
            Term::new("gain", hypers, 1.0),
            Term::new("flag", RUN, 1.0),
            Term::new("0.7", RUN, 0.7),
        ];
        let mut lines = vec![format!("{kind} random(lr = 0.05, gain = 0.6, const flag = {}) {{", self.tape.below(2))];
        let mut states = Vec::new();
        for n in 0..self.tape.below(4) {
            let (word, levels) = self.level(|_| true);
            let starts = [("0", RUN), ("0.25", RUN), ("gain", hypers), ("param", ELEMENT)];
            let starts: Vec<_> = starts.into_iter().filter(|start| fits(start.1, levels)).collect();
            let (mark, start) = (self.tape.pick(&["", "", "nonnegative", "exact"]), self.tape.pick(&starts).0);
            lines.push(format!("state s{n} per {word} {mark} = {start}"));
            states.push(self.names.len());
            self.names.push(Term::new(&format!("s{n}"), levels, SMALL));
        }
        for (n, at) in states.into_iter().enumerate() {
            let within = self.level(|_| true).1;
            let value = self.term(within, 2);
            lines.push(format!("let v{n} = {}", value.text));
            self.names.push(Term { text: format!("v{n}"), ..value });

            let value = self.term(self.names[at].levels, 2).stored();
            lines.push(format!("s{n} = {}", value.text));
            (self.names[at].exact, self.names[at].chain) = (value.exact, value.chain);
        }
        if self.tape.below(2) == 1 {
            lines.push(format!("report {kind}_value = {}", self.term(RUN, 2).stored().text));
        }
        if kind == "clip" && self.tape.below(4) == 3 {
            lines.push(format!("skip if step == 3 and {}", self.condition(RUN, 1).text));
        }
        let within = if kind == "clip" { self.level(|_| true).1 } else { ELEMENT };
        let value = self.term(within, 3).stored();
        let result = if kind == "clip" { "grad = grad *" } else { "param = param - lr *" };
        lines.push(format!("{result} {}", value.text));
        (lines.join("\n    ") + "\n}", Term { exact: value.exact, chain: value.chain, ..grad.clone() })
    }

    fn recipe(tape: &[u8]) -> String {
        let mut writer = Writer { tape: Tape(tape.iter()), block: TENSOR, names: vec![] };
        let blocks = [
            ("'tensor'", Level::Tensor),
            ("'row'", Level::Row),
            ("{ rows = 2 }", Level::Block),
            ("'element'", Level::Element),
        ];
        let blocks = [writer.tape.pick(&blocks), writer.tape.pick(&blocks)];
        writer.block = [blocks[0].1, blocks[1].1, Level::Tensor];
        let precision = writer.tape.pick(&[
            "",
            "dtype = 'fp16'",
            "dtype = 'bf16', master = '24bit', state = 'int8'",
            "dtype = 'bf16', master = 'stochastic', state = 'bf16'",
            "state = 'fp8'",
            "state = 'int4'",
        ]);
        let scaler = writer.tape.pick(&["false", "{ init = 48 }"]);
        let reset =
            writer.tape.pick(&["false", "{ every = 4, match = 'b*' }", "{ at = [4], mode = 'random', ratio = 0.5 }"]);
        let mut toml = format!("precision = {{ {precision} }}\nscaler = {scaler}\nreset = {reset}\n");
        let mut grad = Term::new("(8 * grad)", ELEMENT, SMALL);
        if writer.tape.below(3) > 0 {
            let source;
            (source, grad) = writer.rule("clip", &grad);
            toml += &format!("clip.source = '''\n{source}'''\n");
        }
        let source = writer.rule("optimizer", &grad).0;
        format!(
            "{toml}optimizer.source = '''\n{source}'''\nstep.clock = 'attempted'\n\
            group = [{{ match = 'a*', block = {} }}, {{ match = 'b*', block = {}, gain = '0.9^step' }}]",
            blocks[0].0, blocks[1].0
        )
    }
}

fn disagreement(toml: &str, shapes: &[(&str, &[usize])], device: &Device) -> recipe::Result<Option<String>> {
    let recipe = Recipe::parse(toml)?;
    let specs: Vec<_> = shapes.iter().map(|&(name, shape)| ParamSpec::new(name, shape, recipe.dtype())).collect();
    let mut difference = Difference::default();
    verify::run(&recipe, &specs, device, Options::default(), ExecutorKind::Reference32, &mut difference)?;
    assert!(difference.values > 0);
    Ok(difference.failure)
}

fn check(cases: usize, shapes: &[(&str, &[usize])], devices: &[Device]) {
    for_each_tape(cases, 400, |tape| {
        let toml = Writer::recipe(tape);
        devices.iter().try_for_each(|device| {
            let failure = disagreement(&toml, shapes, device).unwrap_or_else(|error| Some(error.to_string()));
            failure.map_or(Ok(()), |failure| Err(format!("on {device}: {failure}\n{toml}")))
        })
    });
}

#[test]
fn the_cpu_agrees_with_the_reference() {
    let shapes: [(&str, &[usize]); 7] = [
        ("a0", &[6, 7]),
        ("b0", &[18, 229]),
        ("b1", &[0]),
        ("a1", &[2, 2100]),
        ("b2", &[]),
        ("a2", &[33]),
        ("b3", &[70, 2]),
    ];
    check(300, &shapes, &[Device::cpu()]);
}

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn cuda_and_the_cpu_agree_with_the_reference() {
    let shapes: [(&str, &[usize]); 5] =
        [("a0", &[6, 7]), ("b0", &[18, 229]), ("a1", &[2, 300]), ("a2", &[33]), ("a3", &[0])];
    check(10, &shapes, &[Device::cpu(), Device::cuda(0).unwrap()]);
}
