//! What a run leaves for scripts, `--change`, and `recipe compare`.

use serde_json::json;

use super::*;

fn steps(summary: &Value) -> Vec<u64> {
    summary["validations"].as_array().unwrap().iter().map(|found| found["step"].as_u64().unwrap()).collect()
}

fn timeline(sandbox: &CliSandbox, folder: &str) -> Vec<Value> {
    let text = String::from_utf8(sandbox.read(folder, "timeline.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn validation_changes_no_bit_and_survives_a_stop() {
    let sandbox = CliSandbox::new();
    let args = format!("muon_fp16 --data text.txt --steps 7 {HUGE_SCALE}");
    let whole = sandbox.run(&format!("{args} --validate-every 3 --out a"));
    assert_eq!(steps(&whole), [0, 3, 6, 7]);
    assert!((number(&whole["validations"][0]["loss"]) - 256f64.ln()).abs() < 0.1);
    assert_eq!(whole["validations"][3]["loss"], whole["validation_loss"]);
    assert!(number(&whole["skipped_total"]) > 0.0);
    assert_eq!(serde_json::from_slice::<Value>(&sandbox.read("a", "summary.json")).unwrap(), whole);

    assert_eq!(steps(&sandbox.run(&format!("{args} --validate-every 0 --out b"))), [7]);
    assert!(sandbox.state("b") == sandbox.state("a"));

    assert_eq!(steps(&sandbox.run(&format!("{args} --validate-every 3 --out c --stop-after 4"))), [0, 3, 4]);
    let resumed = sandbox.run("c/recipe.toml --validate-every 3 --out c --resume");
    assert_eq!(resumed["validations"], whole["validations"]);
    assert!(sandbox.read("c", METRICS) == sandbox.read("a", METRICS));
    let moments = timeline(&sandbox, "c");
    assert!(
        moments.iter().map(|moment| moment["attempt"].as_u64()).eq((0..=number(&whole["attempts"]) as u64).map(Some))
    );
    assert!(moments.is_sorted_by(|a, b| number(&a["seconds"]) < number(&b["seconds"])));
}

#[test]
fn a_users_recipe_in_the_runs_folder_stays() {
    let sandbox = CliSandbox::new();
    let own = "# Mine.\n[optimizer]\nrule = 'sgd'\nlr = 0.1\n";
    sandbox.write("recipe.toml", own);
    sandbox.run("recipe.toml --data text.txt --steps 1 --out .");
    assert_eq!(sandbox.read(".", "recipe.toml"), own.as_bytes());
}

#[test]
fn a_change_replaces_one_number_and_lasts() {
    let sandbox = CliSandbox::new();
    let args = "adam_fp32 --set schedule.rule=constant --set schedule.warmup=0 --out a --resume";
    sandbox.run(&format!("{args} --data text.txt --steps 4 --stop-after 1 --set optimizer.eps=0.5"));
    let before = sandbox.state("a");
    sandbox.refused(&format!("{args} --change precision.dtype=bf16"), 2, "its dtype was fp32");
    sandbox.refused(&format!("{args} --change optimizer.lr=-1"), 2, "lr");
    sandbox.refused(&format!("{args} --change schedule.steps=9"), 2, "use --steps");
    sandbox.refused("adam_fp32 --change optimizer.lr=1", 2, "--resume");
    assert!(sandbox.state("a") == before);

    sandbox.run(&format!("{args} --stop-after 1 --change optimizer.lr=0.25"));
    sandbox.run(&format!("{args} --stop-after 1 --change optimizer.maximize=true"));
    let (_, stderr) = succeed(&mut sandbox.command(&format!("{args} --change Optimizer.LR=2^-3")));
    assert!(stderr.contains("`optimizer.eps`") && !stderr.contains("`optimizer.lr`"), "{stderr}");
    let rates: Vec<f64> = sandbox.metrics("a").iter().map(|line| number(&line["lr"])).collect();
    assert_eq!(rates[1..], [0.25, 0.25, 0.125]);
    let recipe = String::from_utf8(sandbox.read("a", "recipe.toml")).unwrap();
    assert!(recipe.contains("lr = 0.125") && recipe.contains("eps = 0.5"), "{recipe}");
}

#[test]
fn a_const_that_differs_does_not_undo_an_earlier_change() {
    let sandbox = CliSandbox::new();
    let args = "muon_bf16 --set schedule=false --data text.txt --out a --resume --stop-after 1";
    for change in ["optimizer.lr=0.25", "optimizer.ns_steps=3"] {
        sandbox.run(&format!("{args} --change {change}"));
    }
    assert_eq!(sandbox.metrics("a")[1]["lr"], 0.25);
}

#[test]
fn compare_says_when_each_run_reached_the_first_ones_loss() {
    let sandbox = CliSandbox::new();
    let args = "adam_bf16 --data text.txt --steps 6 --validate-every 1 --set schedule.warmup=0";
    let first = sandbox.run(&format!("{args} --out first"));
    let fast = sandbox.run(&format!("{args} --out f&st --set optimizer.lr=4e-3"));
    sandbox.run(&format!("{args} --out slow --set optimizer.lr=1e-4 --accumulate 2 --stop-after 2"));
    let (stdout, stderr) = succeed(&mut sandbox.0.command("compare first f&st slow --json"));
    assert_eq!(stderr, "warning: slow has another number of tokens in a step than first\n");

    let found: Value = serde_json::from_str(&stdout).unwrap();
    let losses = fast["validations"].as_array().unwrap().iter().map(|found| number(&found["loss"]));
    let step = losses.take_while(|&loss| loss > number(&first["validation_loss"])).count();
    assert!((1..6).contains(&step));
    assert_eq!(found["target"], first["validation_loss"]);
    assert_eq!([0, 1, 2].map(|n| found["runs"][n]["reached_step"].clone()), [json!(6), json!(step), Value::Null]);
    assert_eq!(found["runs"][1]["reached_seconds"], timeline(&sandbox, "f&st")[step]["seconds"]);

    let (table, _) = succeed(&mut sandbox.0.command("compare first f&st slow --out page.html"));
    let lines: Vec<&str> = table.lines().collect();
    assert!(lines[1].contains("6 (100%)") && lines[3].contains("stopped") && lines[3].ends_with("never"), "{table}");
    let page = String::from_utf8(sandbox.read(".", "page.html")).unwrap();
    assert_eq!(page.matches("<svg").count(), 4);
    assert!(page.contains("f&amp;st") && !page.contains("f&st") && !page.contains("<script"));
    assert!(page.contains("<td>optimizer.lr</td><td>0.001</td><td>0.004</td>") && !page.contains("optimizer.eps"));
}

#[test]
fn compare_names_what_is_missing() {
    let sandbox = CliSandbox::new();
    let refusal = |run: &str| {
        let output = sandbox.0.command(&format!("compare {run}")).output().unwrap();
        assert!(!output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(refusal("a").contains("a is not the folder of a run"));
    sandbox.run("adam_bf16 --data text.txt --steps 2 --stop-after 1 --out a");
    sandbox.write("a/summary.json", "{}");
    assert!(refusal("a").contains("summary.json"));

    // As format 1 left it.
    for file in ["summary.json", "timeline.jsonl", "recipe.toml"] {
        fs::remove_file(sandbox.path("a").join(file)).unwrap();
    }
    assert!(refusal("a").contains("`--resume` it"));
    sandbox.run("adam_bf16 --out a --resume");
    let found: Value = serde_json::from_str(&succeed(&mut sandbox.0.command("compare a --json")).0).unwrap();
    assert_eq!([&found["runs"][0]["reached_step"], &found["runs"][0]["reached_seconds"]], [&json!(2), &Value::Null]);
}
