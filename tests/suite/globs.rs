//! Which names a glob matches. `cli/limits.rs` has the large ones.

use globset::GlobBuilder;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use recipe::internal::front::wildcards::matches;
use recipe::{DType, ParamSpec, Recipe};

use crate::harness::Backend::Cpu;
use crate::harness::*;

fn globs() -> impl Strategy<Value = String> {
    let parts = r"a a B b . - ] * * * ? \* \{ [ab] [!a] [^B] [A-b] []-] [,}*] [[:upper:].] [![:punct:]] / /**/a";
    let part = select(parts.split(' ').collect::<Vec<_>>()).prop_map(String::from);
    let sequence = |part: BoxedStrategy<String>| prop::collection::vec(part, 0..4).prop_map(|parts| parts.concat());
    let braces =
        move |inner| prop::collection::vec(sequence(inner), 1..4).prop_map(|all| format!("{{{}}}", all.join(",")));
    let start = select(&["", "", "", ",", "**/b"][..]);
    (start, sequence(part.prop_recursive(2, 12, 3, braces).boxed())).prop_map(|(start, rest)| format!("{start}{rest}"))
}

#[test]
fn random_globs_match_what_globset_matches() {
    let names = prop::collection::vec("[aaAbB./*,-]{0,4}", 200);
    let config = Config { cases: 2000, failure_persistence: None, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let matched = std::cell::Cell::new(0);
    let check = |(glob, names): (String, Vec<String>)| {
        let judge = GlobBuilder::new(&glob).case_insensitive(true).backslash_escape(true).build()?.compile_matcher();
        for name in names {
            prop_assert_eq!(matches(&glob, &name), judge.is_match(&name), "`{}` on `{}`", glob, name);
            matched.set(matched.get() + usize::from(judge.is_match(&name)));
        }
        Ok(())
    };
    runner.run(&(globs(), names), check).unwrap();
    assert!(matched.get() > 10_000, "{matched:?}");
}

#[test]
fn a_wildcard_takes_a_whole_character() {
    assert!(matches("cr?pe.*", "Crêpe.bias") && matches("*[à-ê]pe", "crêpe") && !matches("cr??pe", "crêpe"));
}

#[test]
fn thousands_of_names_or_globs_in_one_list_select_their_parameters() {
    let names = [
        "model.layers.0.mlp.UP_proj.weight",
        "model.layers.3999.mlp.up_proj.weight",
        "model.layers.4000.mlp.up_proj.weight",
    ];
    let specs = names.map(|name| ParamSpec::new(name, &[1], DType::F32));
    for form in ["Model.layers.@.mlp.up_proj.weight", "*.layers.@.mlp.{up,down}_proj.*"] {
        let list: Vec<String> = (0..4000).map(|n| form.replace('@', &n.to_string())).collect();
        let text = format!("optimizer = {{ rule = 'sgd', lr = 0.1 }}\n[[group]]\nlr = 0.5\nmatch = {list:?}");
        let mut model = Cpu.model(&Recipe::parse(&text).unwrap(), &specs);
        model.step_all(1.0);
        all_near(&[0, 1, 2].map(|n| model.weights(n)[0]), &[0.5, 0.5, 0.9]);
    }
}
