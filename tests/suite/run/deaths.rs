//! A dead model never replaces the last good checkpoint.

use recipe::Checkpoint;

use super::*;

const REJECTED: &str = "rejected.safetensors";

impl CliSandbox {
    /// The attempts in one of a run's checkpoints.
    fn attempts(&self, file: &str) -> Value {
        let checkpoint = Checkpoint::load(self.path("a").join(file)).unwrap();
        serde_json::from_str::<Value>(checkpoint.metadata("trainer").unwrap()).unwrap()["attempts"].take()
    }

    /// The summary and the message of a run that must fail.
    fn dies(&self, args: &str) -> (Value, String) {
        let outcome = sandbox::Outcome::of(&mut self.command(&format!("{args} --json"))).exits(1);
        let summary: Value = serde_json::from_str(&outcome.stdout).unwrap();
        assert!(summary["finished"] == false && outcome.stderr.contains(summary["failure"].as_str().unwrap()));
        assert!(!outcome.stderr.contains("--resume continues"), "{outcome:?}");
        (summary, outcome.stderr)
    }
}

/// The flags that a message recommends, with this rate.
fn remedy(message: &str, rate: &str) -> String {
    message.rsplit('`').nth(1).unwrap().replace("RATE", rate)
}

/// A rate that leaps at a step of the clock.
fn leap(step: u32, to: &str) -> String {
    format!("--set optimizer.lr=1e-3+(step>={step})*{to}")
}

fn own_rule(body: &str) -> String {
    format!("optimizer.source = '''optimizer odd(lr = 1e-3) {{\n{body}\n}}'''")
}

#[test]
fn the_checkpoint_survives_a_rate_that_leaps_and_the_remedy_works() {
    let sandbox = CliSandbox::new();
    let args = "adam_bf16 --data text.txt --steps 16 --checkpoint-every 5 --out a";
    let (_, message) = sandbox.dies(&format!("{args} {}", leap(12, "1e9")));
    assert!(message.contains("checkpoint of step 10 is kept"), "{message}");
    assert_eq!(
        (sandbox.attempts(CHECKPOINT), sandbox.attempts(REJECTED)),
        (10.into(), sandbox.metrics("a").len().into())
    );

    sandbox.run(&format!("{args} {} {}", leap(12, "1e9"), remedy(&message, "1e-3")));
    sandbox.run(&format!("{} --set optimizer.lr=1e-3", args.replace("out a", "out whole")));
    assert!(sandbox.state("a") == sandbox.state("whole") && !sandbox.path("a").join(REJECTED).exists());
}

#[test]
fn each_kind_of_death_is_seen_at_a_checkpoint_at_a_stop_and_at_the_end() {
    let sandbox = CliSandbox::new();
    sandbox.write("weight.toml", own_rule("param = param - lr * grad / (4 - t)"));
    sandbox
        .write("state.toml", own_rule("state s\ns = if t < 4 then s else exp(100 + grad)\nparam = param - lr * grad"));
    // In each, the fourth step is the fatal one, and a checkpoint falls due right after it.
    let cases = [
        (format!("adam_fp32 {}", leap(3, "1e9")), "has reached"),
        (format!("adam_fp32 {}", leap(3, "100")), "its loss is"),
        (format!("adam_fp16 {}", leap(3, "1e9")), "has reached 6.550e4"),
        ("weight.toml".into(), "the update has made `embed_tokens.weight`"),
        ("state.toml".into(), "the update has made `embed_tokens.weight` or its state"),
    ];
    for (recipe, finding) in cases {
        for end in ["--steps 4", "--steps 9 --stop-after 5"] {
            let args = "--data text.txt --out a --overwrite --checkpoint-every 2 --set schedule=false";
            let (_, message) = sandbox.dies(&format!("{recipe} {args} --set step.clock=attempted {end}"));
            assert!(message.contains(finding), "{recipe} {end}: {message}");
            assert_eq!(sandbox.attempts(CHECKPOINT), 2, "{recipe} {end}");
            assert!(sandbox.report("a").contains("has diverged"));
        }
    }
}

#[test]
fn a_streak_of_skips_keeps_the_weights_from_before_it_and_numbers_can_be_retuned() {
    let sandbox = CliSandbox::new();
    let args = "adam_fp32 --data text.txt --out a --steps 6 --checkpoint-every 2 --set schedule=false";
    let stuck = "--set optimizer.lr=1e-3*(3.5-step) --set step.max_skips=4";
    let (_, message) = sandbox.dies(&format!("{args} {stuck}"));
    assert!(message.contains("training has stalled") && message.contains("all skipped"), "{message}");
    assert_eq!(sandbox.attempts(CHECKPOINT), 2);

    let (_, message) = sandbox.dies(&format!("{args} --overwrite --set optimizer.lr=1e3 --stop-after 1"));
    let (_, again) = sandbox.dies(&format!("{args} --resume --set optimizer.lr=1e-3 --stop-after 1"));
    assert!(again.contains("the checkpoint's is used"), "{again}");
    assert_eq!(sandbox.run(&format!("{args} {}", remedy(&message, "1e-3")))["finished"], true);
    assert_eq!(sandbox.metrics("a")[0]["lr"], 1e-3);
}

#[test]
fn skips_that_the_recipe_asks_for_leave_the_model_alive() {
    let sandbox = CliSandbox::new();
    let args = "adam_fp32 --data text.txt --out a --steps 6 --set schedule=false --set step.clock=attempted";
    let summary = sandbox.run(&format!("{args} --set clip.skip_above=1e-9+(step<2)*1e9"));
    assert_eq!((&summary["finished"], &summary["skipped_total"]), (&true.into(), &4.into()));
    assert_eq!(sandbox.attempts(CHECKPOINT), 6);
}

#[test]
fn a_model_that_is_not_finite_still_gets_its_report() {
    let sandbox = CliSandbox::new();
    sandbox.write("own.toml", own_rule("param = param - lr * grad / (t - 1)"));
    let (summary, message) = sandbox.dies("own.toml --data text.txt --out a");
    assert_eq!((&summary["validation_loss"], &summary["sample"]), (&Value::Null, &"".into()));
    assert!(message.contains("warning: training has diverged") && sandbox.metrics("a").len() == 1, "{message}");
    assert_eq!(sandbox.metrics("a")[0]["diverged"], "embed_tokens.weight");
    assert!(sandbox.report("a").contains("Failed at step 1 of 400"));
}

#[test]
#[cfg(unix)]
fn ctrl_c_does_not_save_a_dead_model() {
    let sandbox = CliSandbox::new();
    let args = "adam_fp32 --data text.txt --out a --steps 1000000 --checkpoint-every 2 --set schedule=false";
    let mut run = sandbox.command(&format!("{args} --set optimizer.weight_decay=0 {}", leap(3, "100")));
    let mut child = run.stderr(fs::File::create(sandbox.path("log")).unwrap()).spawn().unwrap();
    let log = || fs::read_to_string(sandbox.path("log")).unwrap();
    crashes::wait_until(&mut child, || log().contains("the checkpoint of step 2 stays"));
    crashes::send(&child, signal_hook::consts::SIGINT);
    assert_eq!((child.wait().unwrap().code(), sandbox.attempts(CHECKPOINT)), (Some(1), 2.into()));
    assert!(log().contains("Interrupted") && log().contains("has diverged"), "{}", log());
}
