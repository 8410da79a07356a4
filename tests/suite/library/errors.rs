//! A rule that cannot be compiled gets an error that points at the cause.

use recipe::{DType, Error, ErrorKind, Optimizer, Recipe};

use super::{parse, plan, specs};

/// The source text above the marks in a rendered error.
fn marked(error: &Error) -> String {
    let text = error.to_string();
    let lines: Vec<&str> = text.lines().collect();
    let is_marks = |pair: &&[&str]| pair[1].trim_start().starts_with(':') && pair[1].contains('^');
    let pair = lines.windows(2).find(is_marks).unwrap_or_else(|| panic!("nothing is marked in\n{text}"));
    pair[0].chars().zip(pair[1].chars()).filter(|pair| pair.1 == '^').map(|pair| pair.0).collect()
}

#[track_caller]
fn assert_error(error: &Error, cause: &str, words: &str) {
    assert_eq!((error.kind(), marked(error).as_str()), (ErrorKind::Recipe, cause), "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

fn optimizer(body: &str) -> String {
    format!("[optimizer]\nsource = '''\noptimizer own(lr = 1) {{\n{body}\n}}'''")
}

#[test]
fn levels_must_fit() {
    for (body, cause, words) in [
        ("state v per tensor\nv = grad^2", "grad^2", "`v` has one value per tensor, and this has one per element"),
        ("state v per block\nv = norm(grad, row)", "norm(grad, row)", "this has one per row"),
        ("state v per run\nv = lr", "lr", "hyperparameters are per tensor unless `const`"),
        ("state v per row = param", "v", "its start has one per element"),
        ("state v per tensor\nparam = mean(v, row)", "v", "there is nothing to reduce"),
        ("report size = norm(grad, tensor)", "norm(grad, tensor)", "a report has one value per run"),
    ] {
        assert_error(&Recipe::parse(&optimizer(body)).unwrap_err(), cause, words);
    }
}

#[test]
fn names_must_be_known() {
    for (body, cause, words) in [
        ("param = param - lr * gard", "gard", "`grad`"),
        ("param = sqr(grad)", "sqr", "`sqrt`"),
        ("param = mean(grad, layer)", "layer", "unknown scope"),
        ("state v per layer", "layer", "unknown level"),
        ("m = grad", "m", "`let m = ..`"),
    ] {
        assert_error(&Recipe::parse(&optimizer(body)).unwrap_err(), cause, words);
    }
}

#[test]
fn passes_are_limited() {
    let centred = |times: usize, last: &str| {
        optimizer(&format!("let g = grad\n{}{last}", "let g = g - mean(g, tensor)\n".repeat(times)))
    };
    let longest = parse(&centred(6, "param = g"));
    assert_eq!(plan(&longest, &specs(&[("w", &[4])], DType::F32)).1.passes().count(), 7);
    let error = Recipe::parse(&centred(6, "param = g / rms(g, row)")).unwrap_err();
    assert_error(&error, "rms", "too many passes");
}

#[test]
fn blocks_must_divide_their_tensor() {
    let model = specs(&[("q_proj", &[10, 4])], DType::F32);
    let recipe = parse("[optimizer]\nrule = 'adam_mini'\n[[group]]\nmatch = 'q*'\nblock = { rows = 4 }");
    let error = Optimizer::builder(&recipe).build(&model).unwrap_err();
    assert_error(&error, "{ rows = 4 }", "blocks of 4 rows do not divide `q_proj`, which has 10");

    let builder = Optimizer::builder(&parse("optimizer.rule = 'adam_mini'"));
    assert_error(&builder.clone().head_dim(3).build(&model).unwrap_err(), "head", "blocks of 3 rows do not divide");
    assert_error(&builder.build(&model).unwrap_err(), "head", "pass `head_dim`");
}

#[test]
fn a_reset_must_match_and_have_a_clock_that_suits_it() {
    let recipe = parse("optimizer.rule = 'adam'\nreset = { every = 2, match = 'lora*' }");
    let error = Optimizer::builder(&recipe).build(&specs(&[("w", &[4])], DType::F32)).unwrap_err();
    assert_error(&error, "'lora*'", "this reset matches no trained parameter");
    let error = Recipe::parse("optimizer.rule = 'adam'\nreset = { every = 2, mode = 'magnitude', ratio = 0.9 }");
    assert_error(&error.unwrap_err(), "'magnitude'", "clock = \"attempted\"");
}
