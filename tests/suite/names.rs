//! A user's words stay words in generated CUDA. `run.rs` checks the report.

use std::fs;

use recipe::internal::back::cuda::{Form, print};
use recipe::internal::ir::Fusion;
use recipe::{DType, ErrorKind, ParamSpec, Recipe};

use crate::harness::*;

/// Keywords, macros, and names that the templates use. The last three are hyperparameters, which have no capitals.
const HOSTILE: &str = "float __global__ threadIdx THREADS __LINE__ _ e fma v0 item asm define";
const PLAIN: &str = "a b c d e f g h i j k l";
/// It would end a comment, a string or a line, or join two lines.
const BREAKOUT: &str = "*/ \"; #error INJECTED ??/ \\";

const RECIPE: &str = "
optimizer.rule = 'own.rule'
group = [{ match = '''{*,BREAKOUT\\\n}''', lr = '''0.5 ^ step # BREAKOUT\n''' }]
clip.source = '''clip <2>(<9> = 9) { # BREAKOUT
    state <3> per run
    <3> = <3> + norm(grad, all)
    grad = min(grad, <9> + <3>)
    report <4> = <3>
}'''";

const RULE: &str = "optimizer <2>(lr = 1, <10> = 0.5, const <11> = 2) { # BREAKOUT
    state <0>, <1>
    state <5> per row
    let <6> = grad * <10>
    let <7> = <6> + <11>
    let <8> = <7> * <7>
    <0> = <0> + <8>
    <1> = <1> + <7>
    <5> = <5> + amax(<7>, row)
    param = param + lr * (<0> + <1>) / <5>
}";

/// The recipe with these names in it, from files whose own names are as bad as the system allows.
fn load(names: &str) -> Recipe {
    let fill = |text: String, (n, name)| text.replace(&format!("<{n}>"), name);
    let [recipe, rule] =
        [RECIPE, RULE].map(|text| names.split(' ').enumerate().fold(text.replace("BREAKOUT", BREAKOUT), fill));
    let folder = tempfile::tempdir().unwrap();
    let name = if cfg!(unix) { "a*\n#error INJECTED\n\\" } else { "INJECTED" };
    let inside = folder.path().join(name);
    fs::create_dir(&inside).unwrap();
    fs::write(inside.join("own.rule"), rule).unwrap();
    fs::write(inside.join(name), recipe).unwrap();
    Recipe::load(inside.join(name)).unwrap()
}

/// The code without its comments, and without the words that follow the number in a value's name.
fn skeleton(source: &str) -> Vec<String> {
    let word = |word: &str| match word.as_bytes() {
        [b'c' | b'f' | b'v', b'0'..=b'9', ..] if word.contains('_') => {
            let end = word.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
            format!("{}{end}", word.split('_').next().unwrap())
        }
        _ => word.to_owned(),
    };
    let code = source.lines().map(|line| line.split("//").next().unwrap());
    code.map(|line| line.split_inclusive(|c: char| !c.is_ascii_alphanumeric() && c != '_').map(word).collect())
        .collect()
}

#[test]
fn names_change_only_comments_and_the_ends_of_identifiers() {
    for split in [false, true] {
        let [hostile, plain] = [HOSTILE, PLAIN]
            .map(|names| print(&plan(&load(names), Fusion::Fused), Form { split, ..Form::default() }).text);
        assert!(hostile.contains("_float") && !hostile.contains("INJECTED"));
        let continued = |source: &str| source.lines().filter(|line| line.ends_with('\\')).count();
        assert_eq!(continued(&hostile), continued(&plain));
        for (hostile, plain) in skeleton(&hostile).iter().zip(skeleton(&plain)) {
            assert_eq!(*hostile, plain);
        }
        assert_eq!(hostile.lines().count(), plain.lines().count());
    }
}

#[test]
fn a_name_in_a_rule_is_letters_digits_and_underscores() {
    for name in ["a*/", "a\\", "a\\\nb", "a//b", "\"a\"", "é"] {
        for (rule, state) in [(name, "a"), ("a", name)] {
            let text = format!("optimizer.source = '''optimizer {rule}(lr = 1) {{ state {state}\nparam = grad }}'''");
            refused(Recipe::parse(&text), ErrorKind::Recipe, &["unexpected"]);
        }
    }
}

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn such_names_compile_and_give_the_reference_values() {
    let tensor = format!("{BREAKOUT}\n#error INJECTED\n\\");
    let specs = [ParamSpec::new(&tensor, &[2, 3], DType::F32)];
    let [cuda, reference] = [(Backend::CudaFused, HOSTILE), (Backend::Reference, PLAIN)].map(|(backend, names)| {
        let mut model = backend.model(&load(names), &specs);
        (0..2).for_each(|seed| assert!(!model.step_random(seed).skipped));
        assert_eq!(model.step(&[&[NAN]]).offender.as_ref(), Some(&tensor));
        [model.weights(0), model.state(&tensor, names.split(' ').next().unwrap())].concat()
    });
    all_near(&cuda, &widened(&reference));
}
