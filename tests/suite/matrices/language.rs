//! Functions, loops, words and the types of matrices.

use recipe::internal::ir::Fusion;
use recipe::{DType, ErrorKind, Optimizer, Recipe};

use super::{source, written};
use crate::harness::Backend::Cpu;
use crate::harness::*;

fn file(text: &str) -> recipe::Result<Recipe> {
    Recipe::parse(&format!("[optimizer]\nsource = \"\"\"\n{text}\"\"\""))
}

fn first_weight(recipe: &Recipe) -> f32 {
    let mut model = Cpu.model(recipe, &tensors(DType::F32, &[&[2, 3]]));
    model.step_all(1.0);
    model.weights(0)[0]
}

#[test]
fn the_new_words_are_still_names() {
    let text = "optimizer old(lr = 1, view = 2, rows = 3, repeat = 4, ep1 = 0, ep2 = 0) {
        state column, fn per tensor
        state return, wide
        let is_matrix = 5
        let early = repeat
        let columns = early
        return = is_matrix
        fn = view
        column = rows
        wide = columns
        state repeats
        param = return + fn + column + wide + ep2
    }";
    let recipe = with(file(text).unwrap(), "optimizer.eps=[0,100] group=[{match='a',view=1000}]");
    assert_eq!(first_weight(&recipe), 1112.0);
    assert_eq!(first_weight(&written("state repeat\nrepeat = 7\nparam = repeat", "")), 7.0);
}

#[test]
fn a_loop_carries_old_names_and_drops_new_ones() {
    let body =
        "let x = 1\nlet a = 1000\nrepeat 3 { let y = x\nrepeat a, b, c in early { let x = x + y } }\nparam = x + a";
    assert_eq!(first_weight(&written(body, "")), 1027.0);
    refused(Recipe::parse(&source("repeat 2 { let y = 1 }\nparam = y")), ErrorKind::Recipe, &["unknown name `y`"]);
}

#[test]
fn a_rules_own_definitions_hide_the_librarys() {
    let text = "const late = [2, 3]\nfn whiten(x, by) { repeat n in by { let x = x * n } return x }
        optimizer own(lr = 1) { param = twice(whiten(rows * columns, late)) }\nfn twice(x) { return 2 * x }";
    assert_eq!(first_weight(&file(text).unwrap()), 72.0);
}

#[test]
fn groups_may_differ_in_a_loops_count() {
    let recipe = rule("muon", "optimizer.lr=1 precision.casts=false group=[{match='b',ns_steps=0}]");
    let mut model = Cpu.model(&recipe, &tensors(DType::F32, &[&[1, 1], &[1, 1]]));
    model.step_all(1.0);
    close("a", &model.weights(0), &[0.9 - super::faults::iterated(1.0)], 1e-4);
    all_near(&model.weights(1), &[-0.1]);
}

#[test]
fn a_word_is_set_shown_and_changed_as_a_word() {
    let recipe = rule("muon", "optimizer.lr=1 optimizer.ns_steps=0 optimizer.weight_decay=0 optimizer.eps=1e-30");
    let mut model = Cpu.model(&with(recipe.clone(), "precision.casts=false"), &tensors(DType::F32, &[&[1, 4]]));
    for (word, gain) in [("original", 1.0), ("Match_RMS_AdamW", 0.4), ("spectral_unclamped", 0.5)] {
        model.optimizer().set("optimizer.adjust_lr_fn", word).unwrap();
        assert!(model.optimizer().explain().contains(&format!("\"adjust_lr_fn\":\"{}\"", word.to_lowercase())));
        model.set_weights(0, &[0.0]);
        model.step_all(1.0);
        all_near(&model.weights(0), &[-0.5 * gain]);
    }
    refused(recipe.with("optimizer.adjust_lr_fn", "orignal"), ErrorKind::Recipe, &["did you mean `original`?"]);
    refused(
        recipe.with("optimizer.adjust_lr_fn", 1),
        ErrorKind::Recipe,
        &["the choices are original, match_rms_adamw"],
    );
}

#[test]
fn a_pair_sets_eps1_and_eps2() {
    let text = rule("adafactor", "optimizer.eps=[0.25,0.5]").config().to_toml();
    assert!(text.contains("eps1 = 0.25\neps2 = 0.5"), "{text}");
}

#[test]
fn mistakes_are_refused_where_they_stand() {
    let deep = format!("{}let x = 1{}\nparam = 1", "repeat 1 {".repeat(9), "}".repeat(9));
    let cases: [(&str, &[&str]); 23] = [
        ("param = grad @ grad", &["rows by columns times rows by columns", "transpose one", ":4:14]"]),
        ("param = wide(grad) @ grad'", &["short by long times columns by rows", "`wide` on both"]),
        ("param = bf16(grad @ grad') @ grad", &["bf16 times fp32", "`bf16(..)`"]),
        ("param = grad @ lr", &["`@` takes a matrix, and this has one value per tensor"]),
        ("param = grad'", &["`param` is rows by columns, and this is columns by rows"]),
        ("param = wide(grad)", &["`unwide` undoes `wide`"]),
        ("param = grad + grad @ grad'", &["`grad` is rows by columns, and `grad @ grad'` is rows by rows"]),
        ("param = unwide(wide(grad) * rms(grad, row))", &["the sizes differ"]),
        ("param = rms(grad @ grad', row)", &["rows by rows, and so has none of the block's rows"]),
        ("param = unwide(grad)", &["takes a short by long matrix"]),
        ("param = sym(grad)", &["takes a square matrix"]),
        ("state c per column\nc = rms(grad, row)\nparam = c", &["one value per column, and this has one per row"]),
        ("param = sum(rms(grad, row), column)", &["reduce it over `block`"]),
        ("param = grad * norm(grad @ grad', all)", &["cannot feed a reduction over `all`"]),
        ("state m = param @ param' @ param\nparam = m", &["a start value cannot have a matrix product"]),
        ("param = quintic(grad', 1, 2, 3)", &["the types differ", "functions.rule", "in this call", ":4:9]"]),
        ("param = quintic(grad)", &["write `quintic(x, a, b, c)`"]),
        ("repeat lr { let x = 1 }\nparam = 1", &["not known when compiling"]),
        ("repeat 101 { let x = 1 }\nparam = 1", &["at most 100 rounds"]),
        ("repeat a, b in early { let x = 1 }\nparam = 1", &["has 3 values, and these are 2 names"]),
        ("repeat 2 { let param = 1 }\nparam = 1", &["a loop assigns nothing"]),
        ("repeat 99 { repeat 99 { repeat 99 { let x = 1 } } }\nparam = 1", &["calls and loops written out"]),
        (&deep, &["at most 8 levels of braces"]),
    ];
    cases.into_iter().for_each(|(body, words)| refused(Recipe::parse(&source(body)), ErrorKind::Recipe, words));

    let clip = "[clip]\nsource = \"clip own() { grad = grad @ grad' @ grad }\"";
    refused(Recipe::parse(&(source("param = grad") + clip)), ErrorKind::Recipe, &["a clip rule cannot have"]);
    refused(rule("muon", "").with("group", "[{match='a',block='row'}]"), ErrorKind::Recipe, &["a block is one row"]);
    let rest = "optimizer own(lr = 1) { param = f(grad) }";
    for (start, words) in [
        ("fn f(x) { return f(x) }", "unknown function `f`"),
        ("fn f(x) { return lr }", "unknown name `lr`"),
        ("fn f(x, x) { return x }", "declared twice"),
        ("fn sqrt(x) { return x }", "a function of the language"),
        ("const c = [[1, 2], [3]]", "this row has 1 values"),
    ] {
        refused(file(&format!("{start}\n{rest}")), ErrorKind::Recipe, &[words]);
    }
}

#[test]
fn a_model_that_does_not_suit_the_rule_is_refused_by_name() {
    let build = |recipe: &Recipe, shapes: &[&[usize]]| Optimizer::builder(recipe).build(&tensors(DType::F32, shapes));
    refused(build(&rule("muon", ""), &[&[2, 2], &[4]]), ErrorKind::Recipe, &["`b` has fewer than two axes", "adamw"]);
    let listed = rule("muon", "group=[{match='a',block={rows=[2,1]}}]");
    refused(build(&listed, &[&[4, 2]]), ErrorKind::Recipe, &["[2, 1] rows do not add up to those of `a`, which has 4"]);
    let long = written("param = grad @ (grad' @ grad)", "");
    refused(build(&long, &[&[1, 40_000]]), ErrorKind::Parameter, &["40000 by 40000", "`wide`"]);
}

#[test]
fn the_librarys_iterations_need_no_pass_between_products() {
    for (name, passes, products, symmetric) in
        [("muon", 3, 15, 10), ("polar_muon", 3, 15, 10), ("normuon", 4, 15, 10), ("gram_muon", 5, 18, 16)]
    {
        let plan = plan(&rule(name, ""), Fusion::Fused);
        let mirrored = plan.products(0).filter(|product| product.is_mirrored).count();
        assert_eq!(
            (plan.passes().count(), plan.products(0).count(), mirrored),
            (passes, products, symmetric),
            "{name}"
        );
    }
    for (name, passes) in [("adafactor", 3), ("adafactor_hf", 3), ("came", 4)] {
        assert_eq!(plan(&rule(name, "clip.rule=global_norm"), Fusion::Fused).passes().count(), passes, "{name}");
    }
}
