//! Settings and rules as people type them: each works, or gets a message with the spelling that does.

use recipe::{ErrorKind, Optimizer, Recipe};
use serde_json::json;

use crate::harness::*;
use crate::sandbox::CliSandbox;

fn with_rule(source: &str) -> recipe::Result<Recipe> {
    Recipe::parse(&format!("optimizer.source = '''{source}'''"))
}

#[test]
fn a_warm_up_may_be_a_share_of_the_run() {
    for (warmup, steps) in [
        ("0.1", ""),
        ("0.1*steps", ""),
        ("0.2", "schedule.steps=50"),
        ("steps/10", ""),
        ("10", ""),
        ("0.2", "schedule.steps=steps/2"),
    ] {
        let recipe = rule("sgd", &format!("optimizer.lr=1 schedule.rule=cosine schedule.warmup={warmup} {steps}"));
        let mut model = Backend::Cpu.model(&recipe, &vectors(&[1]));
        [0.0, 0.1, 0.2, 0.3].into_iter().for_each(|rate| near(model.step_all(1.0).lr, rate));
        assert_eq!(model.optimizer().take_warnings(), [""; 0]);
    }
    let own = "schedule.source = 'schedule own(warmup = 0.1 of steps) { factor = min(1, step / warmup) }'";
    let own = Recipe::parse(&format!("optimizer = {{ rule = 'sgd', lr = 1 }}\n{own}")).unwrap();
    let mut model = Backend::Cpu.model(&own, &vectors(&[1]));
    [0.0, 0.1, 0.2].into_iter().for_each(|rate| near(model.step_all(1.0).lr, rate));
    let constant = rule("sgd", "schedule.rule=constant schedule.warmup=0.1");
    refused(Optimizer::builder(&constant).build(&vectors(&[1])), ErrorKind::Recipe, &["how long the run is"]);
}

#[test]
fn a_warm_up_longer_than_the_run_is_a_warning() {
    for settings in ["schedule.rule=cosine", "schedule.rule=constant", "schedule.rule=linear schedule.steps=900"] {
        let recipe = rule("sgd", &format!("{settings} schedule.warmup=500"));
        let warnings = Backend::Cpu.model(&recipe, &vectors(&[1])).optimizer().take_warnings();
        assert_eq!(warnings, ["`warmup` is 500 steps, and the run ends after 100"], "{settings}");
    }
}

#[test]
fn what_a_rule_declares_and_never_uses_is_a_warning() {
    let warnings = |body: &str| {
        with_rule(&format!("optimizer own(lr = 0.1, weight_decay = 0.1) {{ {body} }}")).unwrap().warnings().join("\n")
    };
    let decayed = "param * (1 - weight_decay)";
    for (body, words) in [
        (
            format!("state v\n param = {decayed} - lr * grad / (1 + v)"),
            "never assigns, and that therefore stays 0: `v`",
        ),
        ("param = param - lr * grad".to_owned(), "never uses, and that do nothing: `weight_decay`"),
        (
            format!("let unused = {decayed}\n param = param - lr * grad"),
            "never uses, and that do nothing: `weight_decay`",
        ),
        (format!("param = {decayed} - grad"), "never uses, and that do nothing: `lr`"),
    ] {
        assert!(warnings(&body).contains(words) && warnings(&body).lines().count() == 1, "{}", warnings(&body));
    }
    assert_eq!(warnings("state first = param\n param = lerp(param, first, weight_decay) - lr * grad"), "");
    every_recipe().iter().for_each(|recipe| assert_eq!(recipe.warnings(), [""; 0]));
}

#[test]
fn each_habit_from_python_gets_the_spelling_that_works() {
    let choice = "`x = if condition then a else b`";
    for (line, spelling) in [
        ("if t > 1 { param = param - grad }", choice),
        ("let u = if t > 1 { grad } else { 0 }", choice),
        ("if t > 1:\n param = param - grad", choice),
        ("let u = grad if t > 1 else 0", choice),
        ("let u = t > 1 ? grad : 0", choice),
        ("let u = False", "write `false`"),
        ("let u = pow(grad + 1, 2)", "write `(grad + 1) ^ 2`"),
        ("let u = where(t > 1, grad, 0)", "write `if t > 1 then grad else 0`"),
        ("param -= lr * grad", "write `param = param - (..)`"),
        ("let u = max(grad, tensor)", "write `amax(grad, tensor)`"),
        ("let u = grad.abs()", "`sqrt(v)`"),
        ("let u = torch.sqrt(grad)", "`sqrt(v)`"),
        ("let u = mean(grad, dim=0)", "`mean(x, row)`"),
        ("state v = grad^2", "write `state v`, and on the next line `v = grad^2`"),
        ("state v per row = grad^2", "write `state v per row`, and"),
        ("let u = log1p(grad)", "write `log(1 + grad)`"),
        ("let eps = (1e-30, 1e-3)", "write `eps1 = 1e-30, eps2 = 1e-3`"),
        ("let u = 0.1 < norm(grad, all) < 10", "write `a < b and b < c`"),
        ("let u = (0.1) < norm(grad, all) + 1 <= 10", "write `a < b and b < c`"),
    ] {
        let source = format!("optimizer own(lr = 0.1) {{\n{line}\nparam = param - lr * grad\n}}");
        refused(with_rule(&source), ErrorKind::Recipe, &[spelling]);
    }
    let betas = with_rule("optimizer own(lr = 0.1, betas = (0.9, 0.99)) { param = param - lr * grad }");
    refused(betas, ErrorKind::Recipe, &["write `beta1 = 0.9, beta2 = 0.99`"]);
    let betas = Recipe::parse("[optimizer]\nrule = 'adam'\nbetas = (0.9, 0.99)");
    refused(betas, ErrorKind::Recipe, &["a list has square brackets"]);
    with_rule("optimizer own(lr = 0.1) { param = param - lr * ((grad > 0) == (param > 0)) }").unwrap();
}

#[test]
fn a_groups_own_warm_up_may_be_too_long() {
    let source = "optimizer own(lr = 0.1, ramp = 1 of steps) { param = param - lr * min(1, t / ramp) * grad }";
    let recipe = Recipe::parse(&format!("optimizer.source = '{source}'\ngroup = [{{ match = 'a', ramp = 500 }}]"));
    let warnings = Backend::Cpu.model(&recipe.unwrap(), &vectors(&[1, 1])).optimizer().take_warnings();
    assert_eq!(warnings, ["`ramp` is 500 steps, and the run ends after 100"]);
}

#[test]
fn a_const_cannot_follow_a_formula() {
    let source = "optimizer own(lr = 0.1, beta2 = 0.5, const beta3 = sqrt(beta2)) { param = param - lr * beta3 }";
    let recipe = with_rule(source).unwrap();
    refused(recipe.with("optimizer.beta2", "1 - 1 / (step + 2)"), ErrorKind::Recipe, &["`beta3` cannot depend on"]);
}

#[test]
fn torchs_names_work_or_get_a_hint() {
    let sandbox = CliSandbox::new();
    let found =
        sandbox.json("check adam_bf16 --set precision.dtype=torch.float16 --set precision.state=torch.bfloat16");
    assert_eq!(found["recipe"]["precision"], json!({ "dtype": "fp16", "master": "fp32", "state": "bf16" }));
    sandbox.run("check adam_bf16 --set optimizer.rule=adamw_8bit").exits(2).says("`precision.state = \"int8\"`");
    sandbox.run("check adam_bf16 --set lr=3e-3").exits(2).says("write `optimizer.lr`");
    sandbox.run("check adam_bf16 --set max_norm=2").exits(2).says("write `clip.max_norm`");
    sandbox.run("check adam_bf16 --set schedule.warmup_ratio=0.1").exits(2).says("write `warmup`");
    sandbox.run("check adam_bf16 --set schedule.warmup=10%").exits(2).says("0.1 for 10%");
    sandbox.run("check adam_bf16 --set optimizer.rule=adam_8bit_bf16").exits(2).says("a whole recipe");
    assert_eq!(sandbox.json("check adam_bf16 --set clip=False")["recipe"]["clip"], false);
}

#[test]
fn another_rule_keeps_the_settings_that_it_has_names_for() {
    let sandbox = CliSandbox::new();
    let [adam, lion] = ["", "--set optimizer.rule=lion"].map(|set| sandbox.json(&format!("check adam_bf16 {set}")));
    let (adam, lion) = (&adam["recipe"]["optimizer"], &lion["recipe"]["optimizer"]);
    assert_eq!((&lion["rule"], &lion["lr"], lion.get("eps")), (&json!("lion"), &adam["lr"], None));
    sandbox.run("check adam_bf16 --set optimizer.rule=lion --set optimizer.eps=1e-6").exits(2).says("`eps`");
}

#[test]
fn check_takes_a_rule_file() {
    let sandbox = CliSandbox::new();
    sandbox.write("adopt.rule", "optimizer adopt(lr = 0.1) {\n    param = param - lr * sign(grad)\n}");
    sandbox.write("limit.rule", "clip limit(most = 1) {\n    grad = clamp(grad, -most, mots)\n}");
    sandbox.run("check adopt.rule").exits(0).prints("adopt: 16 bytes moved");
    sandbox.run("check limit.rule").exits(2).says("limit.rule:2:").says("did you mean `most`?");
    sandbox.run("build adopt.rule").exits(2).says("is a rule, not a recipe");
}

#[test]
fn what_check_prints_reads_back() {
    let sandbox = CliSandbox::new();
    sandbox.write("own/signs.rule", "optimizer signs(lr = 0.1) { # '''\n    param = param - lr * sign(grad)\n}");
    sandbox.write(
        "own/mixed.toml",
        "optimizer = { rule = 'sgd', momentum = 'min(0.9, step / 5)' }\nschedule = { rule = 'wsd', warmup = 0.1 }
        group = [{ match = '*.bias', rule = 'signs.rule' }]",
    );
    sandbox.write("own/signs.toml", "optimizer.rule = 'signs.rule'");
    let library = every_recipe().into_iter().map(|recipe| recipe.name().to_owned());
    for name in library.chain(["own/mixed.toml", "own/signs.toml"].map(str::to_owned)) {
        sandbox.write("printed.toml", sandbox.run(&format!("check {name}")).exits(0).stdout);
        assert_eq!(sandbox.json("check printed.toml"), sandbox.json(&format!("check {name}")), "{name}");
    }
}
