//! Hints for what people write out of habit from Python, PyTorch or C: each gives the spelling that works here.

const CHOICE: &str = "a choice is a value, and always has an `else`: write `x = if condition then a else b`";

/// Functions from elsewhere. `$0`, `$1` and `$2` stand for their operands.
const FUNCTIONS: [(&[&str], &str); 21] = [
    (&["pow", "power"], "$0 ^ $1"),
    (&["where", "select"], "if $0 then $1 else $2"),
    (&["square"], "$0 ^ 2"),
    (&["rsqrt"], "1 / sqrt($0)"),
    (&["reciprocal"], "1 / $0"),
    (&["maximum", "fmax", "clamp_min"], "max($0, $1)"),
    (&["minimum", "fmin", "clamp_max"], "min($0, $1)"),
    (&["clip"], "clamp($0, $1, $2)"),
    (&["relu"], "max($0, 0)"),
    (&["ln"], "log($0)"),
    (&["log1p"], "log(1 + $0)"),
    (&["expm1"], "exp($0) - 1"),
    (&["sin"], "cos($0 - pi / 2)"),
    (&["atan"], "atan2($0, 1)"),
    (&["sigmoid"], "1 / (1 + exp(-$0))"),
    (&["ceil"], "-floor(-$0)"),
    (&["isnan"], "$0 != $0"),
    (&["isfinite"], "abs($0) < inf"),
    (&["numel", "len"], "numel"),
    (&["zeros_like", "zeros"], "0"),
    (&["ones_like", "ones"], "1"),
];

fn is_letter(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// The name that a text ends with, but for white space.
fn last_word(text: &str) -> &str {
    text.trim_end().rsplit(|c| !is_letter(c)).next().unwrap_or_default()
}

/// For a rule that cannot be parsed beyond `before`. `expected` is what could have come next, in words.
pub fn in_syntax(before: &str, rest: &str, expected: &[&str]) -> Option<String> {
    let (last, next) = (last_word(before), rest.split(|c| !is_letter(c)).next().unwrap_or_default());
    let line = before.rsplit('\n').next().unwrap_or_default();
    let sign = rest.chars().next()?;
    // The name, if this is within the brackets of `name = (a, b)`.
    let list = line.rsplit_once('=').filter(|(_, value)| match sign {
        '[' => value.trim().is_empty(),
        _ => sign == ',' && value.trim_start().starts_with('(') && value.matches(['(', ')']).count() == 1,
    });
    if let Some(name) = list.map(|(name, _)| last_word(name)).filter(|name| !name.is_empty()) {
        let stem = name.strip_suffix('s').filter(|stem| stem.len() > 2).unwrap_or(name);
        let written = [line.rsplit('=').next().unwrap_or_default(), rest].concat();
        let mut values = written.trim_start()[1..].split([',', ')', ']', '\n']).map(str::trim);
        let [a, b] = ["a", "b"].map(|blank| values.next().filter(|value| !value.is_empty()).unwrap_or(blank));
        let recipe = format!("a recipe can still set both with `{stem}s = [{a}, {b}]`");
        return Some(format!("a value is one number: write `{stem}1 = {a}, {stem}2 = {b}`; {recipe}"));
    }
    let operator = ["+=", "-=", "*=", "/=", "**=", "^=", "%="].into_iter().find(|operator| rest.starts_with(operator));
    if let Some(operator) = operator.filter(|_| !last.is_empty()) {
        return Some(format!("write `{last} = {last} {} (..)`", operator.trim_end_matches('=')));
    }
    let hint = match (sign, next) {
        (_, "elif") => "write `else if`",
        (_, "if" | "else") if !expected.contains(&"a name") || expected.contains(&"a statement") => CHOICE,
        ('{' | ':', _)
            if expected.contains(&"`then`") || expected.contains(&"a value") && ["then", "else"].contains(&last) =>
        {
            CHOICE
        }
        ('?', _) => CHOICE,
        _ if last == "return" => "a rule ends by assigning its result, as in `param = param - lr * grad`",
        (_, "def" | "class") => "a rule starts with its kind, as in `optimizer name(lr = 1e-3) { .. }`",
        ('.', _) if !last.is_empty() => "a function stands alone, before its operands: `sqrt(v)`, `norm(grad, tensor)`",
        ('&', _) => "write `a and b`",
        ('|', _) => "write `a or b`",
        ('!' | '~', _) if !rest.starts_with("!=") => "write `not a`",
        ('%', _) if rest[1..].trim().is_empty() => "write a share as a fraction: 0.1 for 10%",
        ('/', _) if line.ends_with('/') || rest.starts_with("//") => {
            "`#` starts a comment, and `floor(a / b)` divides to a whole number"
        }
        (';', _) => "a statement needs no `;`",
        ('=', _) if ["dim", "axis", "keepdim"].contains(&last) => "a reduction takes a scope, as in `mean(x, row)`",
        ('=', _) if ["min", "max"].contains(&last) => {
            "operands have no names: write `clamp(x, low, high)` or `max(x, low)`"
        }
        ('=', _) if expected.contains(&"`then`") => "write `==` to compare",
        _ => return None,
    };
    Some(hint.to_owned())
}

/// For a name that is not one of `known`.
pub fn in_name(name: &str, known: &[&str]) -> Option<String> {
    let meant = match name {
        "True" | "TRUE" => return Some("write `true`".to_owned()),
        "False" | "FALSE" => return Some("write `false`".to_owned()),
        "None" | "null" => return Some("every value is a number: write `0`, `false` or `inf`".to_owned()),
        "g" | "d_p" | "gradient" => "grad",
        "p" | "w" | "weight" | "theta" => "param",
        _ => return None,
    };
    known.contains(&meant).then(|| format!("did you mean `{meant}`?"))
}

/// For a key that is not one of `known`, but is what another library calls one of them.
pub fn in_key(key: &str, is_known: impl Fn(&str) -> bool) -> Option<String> {
    let (meant, note) = match key {
        "warmup_steps" | "warmup_ratio" | "pct_start" => {
            ("warmup", ", which is a number of steps, or below 1 a share of them")
        }
        "total_steps" | "max_steps" | "t_max" => ("steps", ""),
        "max_grad_norm" => ("max_norm", ""),
        "epsilon" | "adam_epsilon" => ("eps", ""),
        "wd" => ("weight_decay", ""),
        _ => return None,
    };
    is_known(meant).then(|| format!("write `{meant}`{note}"))
}

/// For a call of a function that the language lacks.
pub fn in_call(name: &str, operands: &[&str]) -> Option<String> {
    let (_, pattern) = FUNCTIONS.iter().find(|(names, _)| names.contains(&name))?;
    let mut parts = pattern.split('$');
    let mut spelling = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (n, rest) = (usize::from(part.as_bytes()[0] - b'0'), &part[1..]);
        match operands.get(n).copied().unwrap_or(["a", "b", "c"][n]) {
            operand if operand.chars().all(|c| is_letter(c) || c == '.') || pattern.starts_with("if") => {
                spelling += operand
            }
            operand if spelling.ends_with(['(']) || spelling.ends_with(", ") => spelling += operand,
            operand => spelling.extend(["(", operand, ")"]),
        }
        spelling += rest;
    }
    Some(format!("write `{spelling}`"))
}

/// For `min` or `max` that is used as a reduction.
pub fn in_extreme(name: &str, operand: &str, scope: &str) -> String {
    match name {
        "max" => format!("write `amax({operand}, {scope})` for the largest absolute value"),
        _ => format!("write `1 / amax(1 / ({operand}), {scope})` for the least absolute value"),
    }
}

/// For the name of a rule that the library lacks, which may be one that it has with a format or a back end added.
pub fn in_rule_name(name: &str, known: &[&str]) -> Option<String> {
    let rule = known.iter().filter(|rule| name.contains(**rule)).max_by_key(|rule| rule.len())?;
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    if has(&["8bit", "8_bit", "int8", "fp8", "4bit"]) {
        Some(format!("any rule can have 8-bit state: write `rule = \"{rule}\"`, and `precision.state = \"int8\"`"))
    } else if has(&["bf16", "fp16", "fp32"]) {
        Some(format!("write `rule = \"{rule}\"`; the types are `precision.dtype` and `precision.state`"))
    } else {
        has(&["torch", "fused", "paged", "apex", "32bit"]).then(|| format!("write `rule = \"{rule}\"`"))
    }
}

/// For TOML that cannot be parsed beyond `before`.
pub fn in_toml(before: &str, rest: &str) -> Option<&'static str> {
    let line = [before.rsplit('\n').next()?, rest.lines().next()?].concat();
    match line.split_once('=')?.1.trim() {
        value if value.starts_with('(') && value.contains(',') => Some("a list has square brackets, as in [0.9, 0.99]"),
        value if value.starts_with("True") || value.starts_with("False") => Some("write `true` or `false`"),
        value if value.starts_with("None") => Some("leave the key out, or write `false` to turn a table off"),
        _ => None,
    }
}
