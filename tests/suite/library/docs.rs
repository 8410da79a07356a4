//! The examples in the docs are run, and their tables are held to the library.

use recipe::internal::exec::Options;
use recipe::internal::front::{Kind, library, library_names};
use recipe::internal::verify;
use recipe::internal::verify::synthetic::{SyntheticModel, random};
use recipe::{Device, Optimizer, Recipe, Result};

use super::{parse, plan, specs, step};

const LANGUAGE: &str = include_str!("../../../docs/language.md");
const LIBRARY: &str = include_str!("../../../docs/library.md");
const TUTORIAL: &str = include_str!("../../../docs/tutorial.md");

/// Each fenced block's language and text.
pub fn blocks(page: &str) -> Vec<(&str, &str)> {
    page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap()).collect()
}

fn begins_a_rule(line: &str) -> bool {
    ["optimizer ", "clip ", "schedule "].iter().any(|kind| line.starts_with(kind))
}

/// Follows a page as its reader would, and returns its recipes. A `rule` block is saved under the rule's
/// name and tried in a plain recipe; a `toml` block is a recipe; a `text` block is the error or the plan
/// of the block before it.
fn follow(page: &str) -> Vec<Recipe> {
    let folder = tempfile::tempdir().unwrap();
    let load = |toml: &str| -> Result<Recipe> {
        std::fs::write(folder.path().join("example.toml"), toml).unwrap();
        Recipe::load(folder.path().join("example.toml"))
    };
    let (blocks, mut recipes) = (blocks(page), Vec::new());
    for (n, &(language, text)) in blocks.iter().enumerate() {
        let loaded = match language {
            "toml" => load(text),
            "rule" => {
                let header = text.lines().find(|line| begins_a_rule(line)).unwrap();
                let (kind, name) = header.split_once('(').unwrap().0.split_once(' ').unwrap();
                std::fs::write(folder.path().join(format!("{name}.rule")), text).unwrap();
                let optimizer = if kind == "optimizer" { "" } else { "optimizer.rule = 'adamw'" };
                load(&format!("{optimizer}\n{kind}.rule = '{name}.rule'"))
            }
            _ => continue,
        };
        let shown = blocks.get(n + 1).filter(|block| block.0 == "text").map(|block| block.1.trim_end());
        if let Some(expected) = shown.and_then(|shown| shown.strip_prefix("error: ")) {
            let found = loaded.unwrap_err().to_string().replace(&format!("{}/", folder.path().display()), "");
            assert_eq!(found.trim_end(), expected);
            continue;
        }
        let recipe = loaded.unwrap_or_else(|error| panic!("{error}"));
        assert_eq!(verify::verify(&recipe, &Device::cpu(), Options::default()).unwrap().failure, None, "{text}");
        if let Some(expected) = shown {
            let model = specs(&[("w", &[64, 64])], recipe.dtype());
            assert_eq!(plan(&recipe.with("schedule", false).unwrap(), &model).1.to_string(), expected);
        }
        recipes.push(recipe);
    }
    recipes
}

#[test]
fn the_examples_of_the_language_and_the_library_run() {
    assert!(follow(LANGUAGE).len() >= 5);
    assert!(follow(LIBRARY).len() >= 2);
}

#[test]
fn the_recipes_of_the_other_pages_run() {
    let pages = [
        include_str!("../../../README.md"),
        include_str!("../../../docs/choosing.md"),
        include_str!("../../../docs/matrices.md"),
        include_str!("../../../docs/recipe.md"),
    ];
    pages.into_iter().for_each(|page| assert!(!follow(page).is_empty()));
}

#[test]
fn the_tutorial_makes_optimizers_that_converge() {
    let recipes = follow(TUTORIAL);
    assert!(recipes.len() >= 3);
    for recipe in recipes {
        let builder = Optimizer::builder(&recipe).steps(400);
        let mut model =
            SyntheticModel::new(builder, Options::default(), &specs(&[("w", &[4, 8])], recipe.dtype())).unwrap();
        let target = random(0, 32, 0.5);
        let errors = |model: &SyntheticModel| -> Vec<f32> {
            model.weights(0).unwrap().iter().zip(&target).map(|(weight, target)| weight - target).collect()
        };
        for _ in 0..400 {
            let grad = errors(&model);
            step(&mut model, &[grad]);
        }
        assert!(errors(&model).iter().all(|error| error.abs() < 0.05), "{:?}", errors(&model));
    }
}

/// The cells of the row of docs/library.md for a rule or a recipe.
fn row(name: &str) -> Vec<&'static str> {
    let line = LIBRARY.lines().find(|line| line.starts_with(&format!("| `{name}` |")));
    line.unwrap_or_else(|| panic!("`{name}` has no row")).split('|').map(str::trim).skip(1).collect()
}

#[test]
fn the_tables_give_the_true_costs() {
    let planned =
        |recipe: Recipe| plan(&recipe.with("schedule", false).unwrap(), &specs(&[("w", &[64, 64])], recipe.dtype())).1;
    for file in library::recipes() {
        let plan = planned(parse(file.text));
        let costs = [plan.passes().count() as f64, plan.bytes_moved(0), plan.bytes_held(0)];
        assert_eq!(row(file.name)[2..5], costs.map(|cost| cost.to_string()), "{}", file.name);
    }
    let optimizers = library_names(Kind::Optimizer).into_iter().map(|rule| (rule, rule, "global_norm"));
    for (name, optimizer, clip) in optimizers.chain(library_names(Kind::Clip).into_iter().map(|c| (c, "adamw", c))) {
        let plan = planned(parse(&format!("optimizer.rule = '{optimizer}'\nclip.rule = '{clip}'")));
        assert_eq!(row(name)[3], plan.passes().count().to_string(), "{name}");
    }
}

#[test]
fn the_tables_give_every_hyperparameter_with_its_default() {
    for file in library::rules() {
        let code: String = file.text.lines().skip_while(|line| !begins_a_rule(line)).collect();
        let header = code.split_once('(').unwrap().1.split_once(") {").unwrap().0.replace(" of steps", "");
        let header = header.replace(" per run", "");
        let header = header.split(['{', '}']).step_by(2).collect::<Vec<_>>().join("words");
        // A range has one comma, so what follows that is its upper end.
        let hypers = header.split(',').map(str::trim).filter(|part| !part.is_empty() && !part.ends_with([')', ']']));
        let hypers = hypers.filter(|&hyper| hyper != "optional maximize = false");
        let hypers = hypers.map(|hyper| format!("`{}`", hyper.split(" in ").next().unwrap()));
        assert_eq!(row(file.name)[1], hypers.collect::<Vec<_>>().join(", "));
        assert_eq!(code.starts_with("optimizer"), code.contains("if maximize then -grad"), "{}", file.name);
        assert!(!file.summary().is_empty(), "{}", file.name);
    }
}
