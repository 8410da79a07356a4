//! Writes recipes that are well-formed and otherwise reckless.

use super::{ELEMENT, Levels, RUN, TENSOR, Tape, fits};
use crate::interpreter::{Group, Level, Reset, Setup};

const TENSORS: [(&str, &[usize]); 7] =
    [("a0", &[4, 3]), ("b0", &[2, 19]), ("a1", &[5]), ("c0", &[6, 2]), ("b1", &[]), ("c1", &[2]), ("b2", &[2, 2, 3])];

/// What every rule's file starts with.
const DEFINITIONS: &str = "const steps_ = [[0.5, 1], [-2, 0.25]]
fn chain(x, by, table) {
    repeat a, b in table { let x = a * x + b * by }
    return x
}
fn turn(x, a) {
    let s = x @ x'
    return a * x - 0.1 * (s @ x)
}
fn spin(x, a, times) {
    repeat times { let x = turn(x / (1 + norm(x, block)), a) }
    return x
}
";

const NUMBERS: [&str; 8] = ["0.7", "2", "0", "1", "(-3)", "1e-20", "1e25", "pi"];

// In these patterns `$0` and `$1` are of one level, `$2` is coarser, and `$3` is a condition.
const ARITHMETIC: [&str; 30] = [
    "$0 + $1",
    "$0 - $2",
    "$0 * $1",
    "-$0",
    "abs($0)",
    "$0^2",
    "$0^3",
    "min($0, $2)",
    "max($0, $1)",
    "clamp($0, -0.3, 0.4)",
    "lerp($0, $1, $2)",
    "sqrt(abs($0))",
    "(1 + abs($0))^-0.5",
    "sign($0)",
    "floor($0)",
    "exp(-abs($0))",
    "log(1 + abs($0))",
    "cos($0)",
    "tanh($0)",
    "atan2($0, abs($1) + 1e-3)",
    "abs($0)^0.3",
    "0.5^abs($0)",
    "$0 / $1",
    "$0 % 0.75",
    "$0 % $2",
    "$3",
    "bf16($0)",
    "fp16($0 * $2)",
    "chain($0, $2, steps_)",
    "if is_matrix then $0 else $2",
];
const FACTORS: [&str; 10] = [
    "$0 * $2",
    "$2 * $0",
    "$0 / (1 + abs($2))",
    "$0 / $2",
    "($0 * $2)^2",
    "abs($0 * $2)",
    "$0 * $2 * $0",
    "$0 * min(1, 0.5 / abs($2))",
    "$0 / max(abs($2), 1e-40)",
    "$0 * $2 + $1",
];
const GUARDS: [&str; 15] = [
    "if $2 != 0 then $0 / $2 else 0",
    "if $2 > 0 then $0 / sqrt($2) else 0",
    "if $2 <= 0 then 0 else $0 * log($2)",
    "if abs($2) > 1 then $0 / $2 else $0",
    "if $2 then $0 * $2^-1 else $1",
    // True, though an f32 cannot hold it.
    "if $2 * 1e-60 then $0 else $1",
    "if $1 != 0 then $0 / $1 else 0",
    "if $0 > 0 then log($0) * $2 else 0",
    "if $0 < 0 then 0 else sqrt($0) * $2",
    "if $0 != 0 then $0 / abs($2) else 0",
    "if $3 then $0 * $2 else 0",
    "if $3 then 0 else $0 / sqrt($2)",
    "if $3 then $0 * $2 else $1 * $2",
    "if $3 then $0 * $2 else $0",
    "if $3 then $0 else $1",
];
/// In these, `$0` and `$1` are elements, and `$2` is a block's value.
const PRODUCTS: [&str; 16] = [
    "$0 @ $1' @ $0",
    "$0 @ ($1' @ $0) * $2",
    "($1' @ $0 @ $0')'",
    "unwide(wide($0) @ wide($1)' @ wide($0))",
    "unwide(wide($0) @ (wide($1)' @ wide($0)) - 3 * wide($0))",
    "sym($0 @ $1') @ $0",
    "(2 * ($0 @ $1') - ($1 @ $0')') @ $1",
    "($0 @ $1')' @ $0 + $1",
    "(eye($0 @ $0') * $2 + $1 @ $1') @ $0",
    "$1 * mean(abs($0' @ $0), block) + sum($0 @ $1', tensor) * $2",
    "$0 @ max($1' @ $1, $2) / (1 + rms($0 @ $0', tensor))",
    "unwide(quintic(bf16(wide($0)), 3, -0.5, 0.25))",
    "fp16(sym(0.5 * fp16($0 @ $0') + fp16($0) @ fp16($1)')) @ fp16($1)",
    "bf16($0 @ $0' @ $1) - eye($1 @ $1') @ $0",
    "spin($0, $2, 1 + on)",
    "unwide(turn(wide($0), 1.5)) * mean($1 @ $1' @ $0, column)",
];
const CONDITIONS: [&str; 8] =
    ["$0 > 0", "$0 < $2", "$0 != 0", "$0 >= 0.3", "$0 == 0", "$0 and $2 > 0.3", "not $0 <= $1 or step > 4", "step > 1"];

/// An expression, with what it takes to keep a rule well-formed.
#[derive(Clone)]
struct Term {
    text: String,
    levels: Levels,
    /// The longest chain of reductions that leads to it.
    chain: usize,
    /// Whether a product does.
    is_multiplied: bool,
}

impl Term {
    fn new(text: &str, levels: Levels) -> Self {
        Self { text: text.to_owned(), levels, chain: 0, is_multiplied: false }
    }

    /// Puts an operand in the place of `$n`.
    fn fill(self, n: usize, operand: &Self) -> Self {
        Self {
            text: self.text.replace(&format!("${n}"), &operand.text),
            levels: [0, 1, 2].map(|group| self.levels[group].with(operand.levels[group])),
            chain: self.chain.max(operand.chain),
            is_multiplied: self.is_multiplied || operand.is_multiplied,
        }
    }
}

struct Writer<'a, 'b> {
    tape: &'a mut Tape<'b>,
    block: Levels,
    names: Vec<Term>,
    /// Whether there are tensors to reduce.
    reduces: bool,
    /// How many more products the rule may have.
    products: usize,
}

impl Writer<'_, '_> {
    fn coarser(&mut self, within: Levels) -> Levels {
        self.tape.level(self.block, |levels| fits(levels, within) && (levels != within || within == RUN)).1
    }

    fn term(&mut self, within: Levels, depth: usize) -> Term {
        match self.tape.below(if depth == 0 { 1 } else { 10 }) {
            0 if self.tape.one_in(8) => Term::new(self.tape.pick(&NUMBERS), RUN),
            0 => {
                // The finest names get more chances, or the others would crowd them out.
                let names = self.names.iter().filter(|name| fits(name.levels, within));
                let finest = names.clone().filter(|name| name.levels == within);
                self.tape.pick(&finest.clone().chain(finest).chain(names).cloned().collect::<Vec<_>>())
            }
            1..5 if within == ELEMENT && self.products > 0 => self.product(depth),
            1 | 2 => self.pattern(&ARITHMETIC, within, depth),
            3 | 4 => self.pattern(&FACTORS, within, depth),
            5 | 6 => self.pattern(&GUARDS, within, depth),
            _ if within == ELEMENT && self.tape.one_in(2) => self.normalised(depth),
            _ if self.reduces => self.reduction(within, depth),
            _ => self.pattern(&ARITHMETIC, within, depth),
        }
    }

    fn pattern(&mut self, patterns: &[&str], within: Levels, depth: usize) -> Term {
        // A value of the whole run belongs to no tensor.
        let pattern = self.tape.pick(patterns).replace("is_matrix", if within == RUN { "true" } else { "is_matrix" });
        let mut term = Term::new(&format!("({pattern})"), if pattern.contains("is_matrix") { TENSOR } else { RUN });
        for n in 0..4 {
            if term.text.contains(&format!("${n}")) {
                let levels = if n == 2 || n == 3 && self.tape.one_in(2) { self.coarser(within) } else { within };
                let operand = if n == 3 { self.pattern(&CONDITIONS, levels, 1) } else { self.term(levels, depth - 1) };
                term = term.fill(n, &operand);
            }
        }
        term
    }

    /// Products of elements, in the tensors that are matrices.
    fn product(&mut self, depth: usize) -> Term {
        self.products -= 1;
        let pattern = format!("(if is_matrix then {} else $0)", self.tape.pick(&PRODUCTS));
        let mut term = Term { is_multiplied: true, ..Term::new(&pattern, ELEMENT) };
        for n in 0..3 {
            let operand = self.term(if n == 2 { self.block } else { ELEMENT }, depth.min(2) - 1);
            // A cast would give the product's operands two types.
            let operand = Term { text: format!("(1 * {})", operand.text), ..operand };
            term = term.fill(n, &if n == 2 || operand.levels == ELEMENT { operand } else { self.names[0].clone() });
        }
        Term { chain: term.chain + 2, ..term }
    }

    fn reduction(&mut self, within: Levels, depth: usize) -> Term {
        let (word, to) = self.tape.level(self.block, |levels| fits(levels, within) && levels != ELEMENT);
        let is_finer = |levels| fits(to, levels) && fits(TENSOR, levels);
        let (fine, over) =
            if self.tape.one_in(3) { self.tape.level(self.block, is_finer) } else { ("element", ELEMENT) };
        let mut operand = self.term(over, depth);
        if !fits(over, operand.levels) {
            let text = if fine == "element" { "(grad * $0)".to_owned() } else { format!("(rms(param, {fine}) * $0)") };
            let chain = self.names[0].chain + 1;
            operand = Term { chain, ..Term::new(&text, over) }.fill(0, &operand);
        }
        self.reduced(&operand, (word, to))
    }

    fn reduced(&mut self, operand: &Term, (word, to): (&str, Levels)) -> Term {
        if operand.chain >= 5 || (operand.is_multiplied && to == RUN) {
            return Term::new("0.5", RUN);
        }
        let (function, scope) = (self.tape.pick(&["rms", "sum", "amax", "norm", "mean"]), word.replace("run", "all"));
        Term {
            text: format!("{function}({}, {scope})", operand.text),
            levels: to,
            chain: operand.chain + 1,
            ..*operand
        }
    }

    /// Elements over their own size, with a guard that leaves out a size of 0.
    fn normalised(&mut self, depth: usize) -> Term {
        let mut elements = self.term(ELEMENT, depth - 1);
        if elements.levels != ELEMENT {
            elements = self.names[0].clone();
        }
        let scope = self.tape.level(self.block, |levels| levels != ELEMENT);
        let size = self.reduced(&elements, scope);
        let patterns = ["(if $0 != 0 then $0 / $1 else 0)", "(if $1 == 0 then 0 else $0 / $1)", "($0 / (1 + abs($1)))"];
        Term::new(self.tape.pick(&patterns), RUN).fill(0, &elements).fill(1, &size)
    }

    /// Declares a state whose start may use the weights and the hyperparameters.
    fn state(&mut self, name: &str, hypers: Levels) -> String {
        let (word, levels) = self.tape.level(self.block, |levels| self.reduces || levels == RUN);
        let mut starts = vec![("0", RUN), ("0", RUN), ("0.25", RUN), ("gain", hypers), ("decay * lr", hypers)];
        if self.reduces {
            let of_weights = ["param", "param / (1 + amax(param, tensor))"].map(|start| (start, ELEMENT));
            starts.extend(of_weights.into_iter().chain([("norm(param, tensor)", TENSOR), ("rms(param, all)", RUN)]));
        }
        starts.retain(|start| fits(start.1, levels));
        let start = self.tape.pick(&starts).0;
        self.names.push(Term { chain: start.contains('(').into(), ..Term::new(name, levels) });
        format!("state {name} per {word} = {start}")
    }

    /// Writes a rule whose gradient has come through a chain of reductions, and gives its own result's chain.
    fn rule(&mut self, kind: &str, name: &str, chain: usize) -> (String, usize) {
        let hypers = if kind == "optimizer" { TENSOR } else { RUN };
        self.reduces = kind != "schedule";
        let multiplies =
            kind == "optimizer" && chain < 3 && fits(self.block, [Level::Block; 3]) && !self.tape.one_in(3);
        self.products = if multiplies { 2 } else { 0 };
        let grad = Term { chain, ..Term::new("grad", ELEMENT) };
        let names = [("param", ELEMENT), ("t", TENSOR), ("step", RUN), ("gain", hypers), ("decay", hypers)];
        let names = names
            .into_iter()
            .chain([("flag", RUN), ("(on * gain)", hypers)])
            .map(|(name, level)| Term::new(name, level));
        let sizes = self.block.map(|block| if block == Level::Block { block } else { Level::Tensor });
        let names = names.chain([Term::new("(rows / columns)", sizes), Term::new("(mode == slow)", hypers)]);
        let names = names.chain([Term::new("numel", TENSOR)]);
        self.names = [grad.clone(), grad].into_iter().chain(names).collect();

        let hypers_text =
            "lr = 0.05, gain = 0.6 in [0, 1], decay = sqrt(gain), const on = gain != 0, mode = fast in {fast, slow}";
        let mut lines =
            vec![format!("{DEFINITIONS}{kind} {name}({hypers_text}, const flag = {}) {{", self.tape.below(2))];
        let first = self.names.len();
        for n in 0..self.tape.below(4) {
            lines.push(self.state(&format!("{name}_{n}"), hypers));
        }
        let states = first..self.names.len();
        for n in states.clone() {
            let within = self.tape.level(self.block, |levels| self.reduces || levels == RUN).1;
            let value = self.term(within, 2);
            lines.push(format!("let v{n} = {}", value.text));
            self.names.push(Term { text: format!("v{n}"), ..value });

            let (state, value) = (self.names[n].clone(), self.term(self.names[n].levels, 2));
            let pattern = self.tape.pick(&["$0", "$1 + $0^2", "0.5 * $1 + $0", "if flag then $0 else 0"]);
            let value = Term::new(pattern, RUN).fill(0, &value).fill(1, &state);
            lines.push(format!("{} = {}", state.text, value.text));
            (self.names[n].chain, self.names[n].is_multiplied) = (value.chain, value.is_multiplied);
        }
        // The interpreter reads run-level state from these.
        let shown = self.names[states].iter().filter(|state| state.levels == RUN);
        lines.extend(shown.map(|state| format!("report {0} = {0}", state.text)));
        if self.tape.one_in(2) {
            lines.push(format!("report {name}_value = {}", self.term(RUN, 2).text));
        }
        if kind == "clip" && self.tape.one_in(4) {
            lines.push(format!("skip if step == 2 and {}", self.pattern(&CONDITIONS, RUN, 2).text));
        }
        let (result, within) = match kind {
            "schedule" => ("factor =", RUN),
            "clip" if self.tape.one_in(3) => ("grad = grad *", self.coarser(ELEMENT)),
            "clip" => ("grad =", ELEMENT),
            _ => (self.tape.pick(&["param =", "param = param - lr *"]), ELEMENT),
        };
        let value = self.term(within, 2 + usize::from(kind == "optimizer"));
        lines.push(format!("{result} {}", value.text));
        (lines.join("\n    ") + "\n}", value.chain)
    }
}

pub fn setup(tape: &mut Tape<'_>) -> Setup {
    let block = [(); 3].map(|()| tape.pick(&[Level::Tensor, Level::Row, Level::Block, Level::Element, Level::Block]));
    // The recipe is also checked for a tensor of no group, whose block is the tensor.
    let block = [block[0], block[1], Level::Tensor];
    let (has_schedule, has_clip, has_two_rules) = (tape.one_in(4), tape.one_in(2), tape.one_in(4));
    let settings: [&[(&str, &str)]; 7] = [
        &[],
        &[("lr", "0.3"), ("gain", "0.25"), ("mode", "slow")],
        &[("gain", "0")],
        &[("gain", "0.9^step")],
        &[("gain", "min(0.9, step / 5)"), ("lr", "0.1 / (1 + step)")],
        &[("decay", "if step < 2 then 0 else 2")],
        &[("gain", "step / 7")],
    ];
    let group = |n: usize| Group {
        rule: usize::from(has_two_rules && n == 2),
        block: block[n],
        rows: tape.pick(&[&[2][..], [&[1, 3][..], &[1, 1], &[2]][n]]),
        is_stack: n == 1 && block[n] != Level::Tensor && tape.one_in(2),
        lr_scale: tape.pick(&[1.0, 0.5, 0.0, 3.0]),
        given: tape.pick(&settings).to_vec(),
    };
    let groups = [0, 1, 2].map(group).into();
    let reset =
        Reset { every: 2 + tape.below(3) as u64, prefix: tape.pick(&["", "b"]), restart_count: !tape.one_in(3) };
    let (reset, scale, counts_attempts) =
        (tape.one_in(2).then_some(reset), tape.pick(&[None, Some(48.0)]), tape.one_in(2));

    let mut writer = Writer { tape, block, names: vec![], reduces: true, products: 0 };
    let schedule = has_schedule.then(|| writer.rule("schedule", "pace", 0).0);
    let (clip, chain) = has_clip.then(|| writer.rule("clip", "trim", 0)).unzip();
    let names = &["first", "second"][..1 + usize::from(has_two_rules)];
    let optimizers = names.iter().map(|name| writer.rule("optimizer", name, chain.unwrap_or(0)).0).collect();
    Setup { schedule, clip, optimizers, groups, reset, scale, counts_attempts, tensors: &TENSORS }
}
