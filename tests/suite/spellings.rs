//! Recipes as people write them.

use recipe::{DType, ErrorKind, Optimizer, ParamSpec, Recipe};

use crate::harness::refused;

const CLEAN: &str = r#"[optimizer]
rule = "adam_mini"
lr = 1e-3
weight_decay = 1.0
[precision]
dtype = "fp16"
state = "bf16"
[scaler]
cap = 32768
growth_interval = 10
[[group]]
max_ndim = 1
lr = 0.5
"#;

/// A checkpoint holds the resolved recipe.
fn resolved(recipe: &Recipe) -> recipe::Checkpoint {
    Optimizer::builder(recipe).build(&[ParamSpec::new("w", &[2], DType::F16)]).unwrap().checkpoint().unwrap()
}

#[test]
fn other_spellings_give_the_same_recipe() {
    let clean = Recipe::parse(CLEAN).unwrap();
    let changes = [
        ("[optimizer]", "\u{feff}[Optimizer]"),
        ("\n", "\r\n"),
        ("rule = \"adam_mini\"", "name = \"Adam-Mini\""),
        ("lr =", "Learning-Rate ="),
        ("weight_decay = 1.0", "WEIGHT-DECAY = 1"),
        ("1e-3", "\"1e-3\""),
        ("1e-3", "\" +1E-3 \""),
        ("32768", "\"2**15\""),
        ("fp16", "float16"),
        ("fp16", "Half"),
        ("bf16", "bfloat16"),
        ("[[group]]\nmax_ndim", "[[Group]]\nmax-ndim"),
    ];
    for (old, new) in changes {
        assert!(CLEAN.contains(old));
        assert_eq!(resolved(&Recipe::parse(&CLEAN.replace(old, new)).unwrap()), resolved(&clean), "{new}");
    }
    let set = |key| resolved(&clean.with(key, 0.25).unwrap());
    assert_eq!(set("Optimizer.learning_rate"), set("optimizer.lr"));
    assert_ne!(set("optimizer.lr"), resolved(&clean));
    assert_eq!(Recipe::load("Adam-FP16").unwrap().name(), "adam_fp16");
}

#[test]
fn what_is_ambiguous_is_refused_by_name() {
    let cases = [
        ("lr = 0.5", "lr = 0,5", "`lr` has a comma"),
        ("lr = 0.5", "lr = '0,5'", "`lr` has a comma"),
        ("lr = 0.5", "lr = 'NaN'", "`lr` is not a number"),
        ("lr = 0.5", "lr =\u{a0}0.5", "U+00A0"),
        ("lr = 0.5", "Betas = [0,9, 0,95]", "`betas` has 4 values, and takes 2"),
        ("lr = 0.5", "eps = [1,5]", "`eps` has 2 values, and takes 1"),
        ("lr = 0.5", "matches = ['a', 'b']", "`matches`"),
        ("lr = 1e-3", "lr = 1e-3\nLearning_Rate = 1", "`lr` is given twice"),
        ("[optimizer]", "name = 'mine'\n[optimizer]", "unknown table `name`"),
        ("rule = \"adam_mini\"", "source = 'optimizer x(lr = 1, K = 2) { param = param }'", "`K` has a capital"),
    ];
    for (old, new, message) in cases {
        refused(Recipe::parse(&CLEAN.replace(old, new)), ErrorKind::Recipe, &[message]);
    }
}

/// Windows PowerShell saves `recipe show adam_fp16 > mine.toml` as UTF-16.
#[test]
fn a_recipe_and_its_rule_may_be_utf16() {
    let folder = tempfile::tempdir().unwrap();
    let rule = include_str!("../../recipes/rules/adam_mini.rule");
    for (name, text) in [("à moi.toml", &*CLEAN.replace("adam_mini", "ma règle.rule")), ("ma règle.rule", rule)] {
        let bytes: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    let recipe = Recipe::load(folder.path().join("à moi.toml")).unwrap();
    assert_eq!(resolved(&recipe), resolved(&Recipe::parse(CLEAN).unwrap()));
}

#[test]
#[cfg(unix)]
fn an_endless_file_is_refused() {
    refused(Recipe::load("/dev/zero"), ErrorKind::Recipe, &["1 MiB"]);
    refused(Recipe::parse(&"#".repeat(2 << 20)), ErrorKind::Recipe, &["1 MiB"]);
}
