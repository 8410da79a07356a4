//! The manual's shell examples, run as a reader would run them. `tests/python/test_docs.py` has those that need Python.

use std::path::Path;
use std::process::Command;

use crate::library::docs::blocks;
use crate::sandbox::CliSandbox;

/// Stands for the installed command. Training stops early, and installing has a script of its own.
const PRELUDE: &str = r#"
    recipe() {
        case "$*" in
            *--model*) ;;
            run*--stop-after*) "$RECIPE" "${@/#200/2}" ;;
            run*) "$RECIPE" "$@" --stop-after 2 --device cpu ;;
            *) "$RECIPE" "$@" ;;
        esac
    }
    pip() { :; }
    torchrun() { :; }
"#;

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn every_example_of_the_command_runs() {
    let pages = glob::glob(&format!("{}/docs/*.md", glob::Pattern::escape(env!("CARGO_MANIFEST_DIR")))).unwrap();
    let mut examples = 0;
    for path in pages.flatten() {
        let (page, sandbox) = (std::fs::read_to_string(&path).unwrap(), CliSandbox::new());
        sandbox.write("book.txt", "A line of a book. ".repeat(100));
        sandbox.write("my_recipe.toml", "optimizer.rule = 'sgd'");
        for (language, text) in blocks(&page) {
            // The tutorial's reader saves the first rule and the first recipe under these names.
            let saved = match language {
                "rule" => "novograd.rule",
                _ => "novograd.toml",
            };
            if ["rule", "toml"].contains(&language) && !sandbox.path(saved).exists() {
                sandbox.write(saved, text);
            } else if language == "sh" && text.lines().any(|line| line.starts_with("recipe ")) {
                run(&sandbox, &path, text);
                examples += 1;
            }
        }
    }
    assert!(examples >= 10, "only {examples} examples were found");
}

fn run(sandbox: &CliSandbox, page: &Path, example: &str) {
    let _ = std::fs::remove_dir_all(sandbox.path("runs"));
    let recipe = sandbox.command("");
    let output = Command::new("bash")
        .args(["-ec", &format!("{PRELUDE}\n{example}")])
        .envs(recipe.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .env("RECIPE", recipe.get_program())
        .current_dir(sandbox.path(""))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}:\n{example}\n{}", page.display(), String::from_utf8_lossy(&output.stderr));
}
