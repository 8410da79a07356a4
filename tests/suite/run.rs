//! `recipe run`, through the binary.

mod comparing;
#[cfg(unix)]
mod crashes;
mod deaths;

use std::fs;
use std::ops::Deref;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use serde_json::Value;

use crate::sandbox;

const METRICS: &str = "metrics.jsonl";
const CHECKPOINT: &str = "checkpoint.safetensors";
const REPORT: &str = "report.html";
const HUGE_SCALE: &str = "--set scaler.init=2^24 --set scaler.cap=2^24";

/// A desk whose commands are runs, with a short `text.txt`.
struct CliSandbox(sandbox::CliSandbox);

impl Deref for CliSandbox {
    type Target = sandbox::CliSandbox;

    fn deref(&self) -> &sandbox::CliSandbox {
        &self.0
    }
}

impl CliSandbox {
    fn new() -> Self {
        let sandbox = Self(sandbox::CliSandbox::new());
        sandbox.write("text.txt", text());
        sandbox
    }

    fn read(&self, folder: &str, file: &str) -> Vec<u8> {
        fs::read(self.path(folder).join(file)).unwrap()
    }

    fn report(&self, folder: &str) -> String {
        String::from_utf8(self.read(folder, REPORT)).unwrap()
    }

    fn metrics(&self, folder: &str) -> Vec<Value> {
        let text = String::from_utf8(self.read(folder, METRICS)).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Everything that must not depend on where a run was interrupted.
    fn state(&self, folder: &str) -> [Vec<u8>; 2] {
        [METRICS, CHECKPOINT].map(|file| self.read(folder, file))
    }

    fn command(&self, args: &str) -> Command {
        self.0.command(&format!("run --device cpu {args}"))
    }

    /// The summary of a run that must succeed.
    fn run(&self, args: &str) -> Value {
        serde_json::from_str(&succeed(self.command(args).arg("--json")).0).unwrap()
    }

    /// Checks that a run fails with this exit code and says this.
    fn refused(&self, args: &str, code: i32, reason: &str) {
        let Output { status, stderr, .. } = self.command(args).output().unwrap();
        let stderr = String::from_utf8_lossy(&stderr);
        assert_eq!(status.code(), Some(code), "{args}: {stderr}");
        assert!(stderr.contains(reason), "{args}: {stderr}");
    }
}

fn text() -> String {
    (0..60).map(|number| format!("Crêpe {number} is ready.\n")).collect()
}

/// The command's stdout and stderr.
fn succeed(command: &mut Command) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(status.success(), "{command:?}: {stderr}");
    (String::from_utf8(stdout).unwrap(), stderr)
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn a_plain_run_learns_the_built_in_text_and_writes_its_files() {
    let sandbox = CliSandbox::new();
    let (stdout, stderr) = succeed(&mut sandbox.command("adam_fp16 --steps 40"));
    assert!(stderr.contains("built-in text") && stderr.contains("step 40/40"), "{stderr}");
    assert!(stdout.contains("Finished at step 40") && stdout.contains("Sample:"), "{stdout}");

    let lines = sandbox.metrics("runs/adam_fp16");
    assert!(lines.iter().map(|line| line["attempt"].as_u64().unwrap()).eq(1..=40));
    assert!((number(&lines[0]["loss"]) - 256f64.ln()).abs() < 0.1);
    assert!(number(&lines[39]["loss"]) < 4.5);
    for key in ["step", "applied", "skipped_total", "scale", "grad_norm", "lr"] {
        assert!(lines[39][key].is_number(), "{key}");
    }

    let report = sandbox.report("runs/adam_fp16");
    assert_eq!(report.matches("<svg").count(), 4);
    assert!(report.contains("[optimizer]") && report.contains("Validation loss"));
    for fetching in ["<script", "<link", "src=", "href=", "url("] {
        assert!(!report.contains(fetching), "{fetching}");
    }
}

#[test]
fn other_dtypes_and_rules_learn_too() {
    let sandbox = CliSandbox::new();
    for name in ["adam_fp32", "adam_mini_bf16", "sgd_fp16", "lamb_fp16"] {
        let summary = sandbox.run(&format!("{name} --data text.txt --steps 6 --set schedule.warmup=0"));
        assert!(name.ends_with(summary["dtype"].as_str().unwrap()));
        assert!(number(&summary["validation_loss"]) < number(&summary["first_loss"]), "{summary}");
    }
}

#[test]
fn fp16_overflows_at_a_huge_scale_and_recovers() {
    let sandbox = CliSandbox::new();
    let args = format!("adam_fp16 --data text.txt --steps 6 --out a {HUGE_SCALE} --set reset.every=4");
    let summary = sandbox.run(&args);
    let lines = sandbox.metrics("a");
    assert_eq!(lines[0]["skipped"], true);
    assert_eq!(number(&lines[0]["scale"]), 2f64.powi(23));
    assert!(lines[0]["offender"].is_string());

    let skips = lines.iter().filter(|line| line["skipped"] == true).count();
    assert_eq!(lines.len(), 6 + skips);
    assert_eq!(summary["skipped_total"], skips);
    assert_eq!(summary["resets"], 1);
    assert!(number(&summary["validation_loss"]) < number(&summary["first_loss"]));

    // Each of the four plots has a red line for every skip and a green one for the reset.
    let report = sandbox.report("a");
    assert_eq!(report.matches("stroke=\"#DC2626\"").count(), 4 * skips);
    assert_eq!(report.matches("stroke=\"#059669\"").count(), 4);
}

#[test]
fn a_resumed_run_has_the_unbroken_runs_bits() {
    let sandbox = CliSandbox::new();
    for recipe in [&format!("adam_fp16 {HUGE_SCALE}"), "adam_mini_bf16 --accumulate 2"] {
        let args = format!("{recipe} --data text.txt --steps 6 --seed 7 --overwrite");
        let whole = sandbox.run(&format!("{args} --out whole"));
        let half = sandbox.run(&format!("{args} --out parts --stop-after 3 --checkpoint-every 2"));
        assert_eq!((&half["step"], &half["finished"]), (&3.into(), &false.into()));

        sandbox.run(&format!("{recipe} --out parts --resume --stop-after 1"));
        sandbox.run(&format!("{recipe} --out parts --resume"));
        assert!(sandbox.state("parts") == sandbox.state("whole"), "{recipe}");

        let again = sandbox.run(&format!("{recipe} --out parts --resume"));
        assert_eq!(again["sample"], whole["sample"]);
        assert!(sandbox.state("parts") == sandbox.state("whole"), "{recipe}");
    }
}

#[test]
fn the_seed_and_accumulation_change_the_batches_but_not_the_gradients_size() {
    let sandbox = CliSandbox::new();
    let first_line = |args: &str| {
        sandbox.run(&format!("adam_fp32 --data text.txt --steps 1 --out a --overwrite {args}"));
        sandbox.metrics("a").remove(0)
    };
    let (plain, seeded) = (first_line(""), first_line("--seed 3"));
    assert_ne!(seeded["loss"], plain["loss"]);
    assert_eq!(first_line("--set step.seed=3"), seeded);
    let ratio = number(&first_line("--accumulate 4")["grad_norm"]) / number(&plain["grad_norm"]);
    assert!(ratio != 1.0 && (0.9..1.1).contains(&ratio), "{ratio}");
}

#[test]
fn a_killed_run_resumes_and_a_live_one_keeps_others_out() {
    let sandbox = CliSandbox::new();
    let args = "adam_fp16 --data text.txt --out killed --checkpoint-every 3 --steps 1000000";
    let mut child = sandbox.command(args).stderr(Stdio::null()).spawn().unwrap();
    let lines = || fs::read_to_string(sandbox.path("killed").join(METRICS)).unwrap_or_default();
    while lines().lines().count() < 5 && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(5));
    }
    let second = sandbox.command("adam_fp16 --out killed --overwrite --steps 1").output();
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(String::from_utf8_lossy(&second.unwrap().stderr).contains("another run is writing"));

    sandbox.write("killed/metrics.jsonl", lines() + "{\"attempt\":9");
    let summary = sandbox.run("adam_fp16 --out killed --resume --stop-after 3");
    sandbox.run(&format!("{} --stop-after {}", args.replace("killed", "whole"), summary["step"]));
    assert!(sandbox.state("killed") == sandbox.state("whole"));
}

#[test]
fn a_stall_fails_but_keeps_the_run() {
    let sandbox = CliSandbox::new();
    let args = format!("adam_fp16 --data text.txt --steps 2 {HUGE_SCALE} --set step.max_skips=5");
    sandbox.refused(&format!("{args} --out a"), 1, "--resume");
    assert_eq!(sandbox.metrics("a").len(), 5);
    assert!(sandbox.report("a").contains("Failed at step 0 of 2"));

    let summary = sandbox.run(&format!("{args} --out a --resume"));
    assert_eq!(summary["finished"], true);
    assert_eq!(summary["attempts"], sandbox.metrics("a").len());
}

#[test]
fn a_run_keeps_the_text_of_its_rules_and_warns_of_an_edit() {
    let sandbox = CliSandbox::new();
    let go_on = |update: &str| {
        sandbox.write("own.rule", format!("optimizer own(lr = 0.01) {{\n{update}\n}}"));
        succeed(&mut sandbox.command("own.toml --data text.txt --out a --resume --stop-after 1")).1
    };
    sandbox.write("own.toml", "optimizer.rule = 'own.rule'");
    let (first, edited) = ("param = param - lr * grad", "param = param - lr * sign(grad)");
    go_on(first);
    let checkpoint = recipe::Checkpoint::load(sandbox.path("a").join(CHECKPOINT)).unwrap();
    assert!(checkpoint.metadata("optimizer").unwrap().contains(first) && sandbox.report("a").contains(first));
    for (update, warns) in [(&format!("{first}  # plain")[..], false), (edited, true), (edited, false)] {
        assert_eq!(go_on(update).contains("the rule `own` has been edited"), warns, "{update}");
    }
}

#[test]
fn an_earlier_run_is_kept_unless_told_otherwise() {
    let sandbox = CliSandbox::new();
    sandbox.run("adam_fp16 --data text.txt --steps 2 --seed 4 --out a");
    let before = sandbox.state("a");
    sandbox.write("other.txt", text() + "!");
    for (args, code, reason) in [
        ("", 2, "--overwrite"),
        ("--resume --overwrite", 2, "cannot be used with"),
        ("--overwrite --data missing.txt", 1, "missing.txt"),
        ("--resume --data other.txt", 2, "other.txt holds a different text"),
        ("--resume --seed 5", 2, "--seed was 4, not 5"),
        ("--resume --accumulate 2", 2, "--accumulate was 1, not 2"),
        ("--resume --set precision.dtype=bf16", 2, "dtype was fp16, not bf16"),
    ] {
        sandbox.refused(&format!("adam_fp16 --out a {args}"), code, reason);
        assert!(sandbox.state("a") == before, "{args}");
    }

    fs::rename(sandbox.path("text.txt"), sandbox.path("moved.txt")).unwrap();
    sandbox.refused("adam_fp16 --out a --resume", 1, "--data");
    assert_eq!(sandbox.run("adam_fp16 --out a --resume --data moved.txt --steps 3")["step"], 3);
    sandbox.run("adam_fp16 --out a --overwrite --data other.txt --steps 1");
    assert_eq!(sandbox.metrics("a").len(), 1);
}

#[test]
fn resuming_copes_with_missing_and_damaged_files() {
    let sandbox = CliSandbox::new();
    let args = "adam_fp16 --data text.txt --steps 3 --out a --resume --stop-after 1";
    assert!(succeed(&mut sandbox.command(args)).1.contains("no run to resume"));

    fs::remove_file(sandbox.path("a").join(METRICS)).unwrap();
    assert!(succeed(&mut sandbox.command(args)).1.contains("plots will be incomplete"));
    assert_eq!(sandbox.metrics("a")[0]["attempt"], 2);

    let [metrics, mut checkpoint] = sandbox.state("a");
    let middle = checkpoint.len() / 2;
    checkpoint[middle] ^= 1;
    for damaged in [&checkpoint[..], &checkpoint[..middle], &[]] {
        sandbox.write("a/checkpoint.safetensors", damaged);
        sandbox.refused(args, 1, CHECKPOINT);
        assert!(sandbox.state("a") == [&metrics[..], damaged]);
    }
    fs::remove_file(sandbox.path("a").join(CHECKPOINT)).unwrap();
    sandbox.refused(args, 2, "no checkpoint");
    assert_eq!(sandbox.read("a", METRICS), metrics);
}

#[test]
fn bad_input_is_refused_before_anything_is_written() {
    let sandbox = CliSandbox::new();
    sandbox.write("empty.txt", "");
    sandbox.write("short.txt", "x".repeat(129));
    for (args, code, reason) in [
        ("--data missing.txt", 1, "missing.txt"),
        ("--data empty.txt", 1, "empty.txt is empty"),
        ("--data short.txt", 1, "short.txt is too short"),
        ("--out text.txt", 1, "text.txt"),
        ("--steps 0", 2, "--steps"),
        ("--accumulate 0", 2, "--accumulate"),
        ("--checkpoint-every 0", 2, "--checkpoint-every"),
        ("--lora 8", 2, "--lora needs a --model"),
        ("--shard", 2, "--shard needs a --model"),
        ("--model gpt2 --lora 0", 2, "--lora"),
    ] {
        sandbox.refused(&format!("adam_fp16 {args}"), code, reason);
    }
    assert!(!sandbox.path("runs").exists());
}

#[test]
#[cfg(unix)]
fn a_model_goes_to_the_active_python_or_says_what_is_missing() {
    let sandbox = CliSandbox::new();
    let run = || {
        let mut command = sandbox.command("adam_fp16 --model gpt2");
        let Output { status, stdout, stderr } =
            command.env("PATH", sandbox.path("nowhere")).env("VIRTUAL_ENV", sandbox.path("env")).output().unwrap();
        (status.code(), String::from_utf8([stdout, stderr].concat()).unwrap())
    };
    let (code, said) = run();
    assert!(code == Some(1) && said.contains("no Python") && said.contains("pip install"), "{said}");

    fs::create_dir_all(sandbox.path("env/bin")).unwrap();
    let python = sandbox.path("env/bin/python");
    std::os::unix::fs::symlink("/usr/bin/false", &python).unwrap();
    let (code, said) = run();
    assert!(code == Some(1) && said.contains("env/bin/python cannot import"), "{said}");

    fs::remove_file(&python).unwrap();
    std::os::unix::fs::symlink("/bin/echo", &python).unwrap();
    assert_eq!(run(), (Some(0), "-m recipe_optim run --device cpu adam_fp16 --model gpt2\n".into()));
}

#[test]
fn encodings_and_line_ends_give_the_same_text() {
    let sandbox = CliSandbox::new();
    sandbox.run("adam_fp32 --data text.txt --steps 1 --out a");
    let windows = format!("\u{feff}{}", text().replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    let variants: [Vec<u8>; 4] =
        [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), windows.clone().into(), text().replace('\n', "\r").into()];
    // A resume accepts only the text that the run began with.
    for bytes in variants {
        sandbox.write("même texte.txt", bytes);
        succeed(sandbox.command("adam_fp32 --out a --resume --data").arg("même texte.txt"));
    }
}

#[test]
#[cfg(unix)]
fn the_users_text_stays_text_in_the_report() {
    let sandbox = CliSandbox::new();
    sandbox.write("<s>.toml", "[optimizer]\nrule = 'adamw'\nlr = 0.01\n[[group]]\nmatch = '<u>'\nlr = 1");
    sandbox.write("<i>.txt", "<b>\u{1b}".repeat(100));
    let summary = sandbox.run("<s>.toml --data <i>.txt --steps 20 --out a");
    assert!(summary["sample"].as_str().unwrap().contains("<b>\u{fffd}"), "{summary}");
    let report = sandbox.report("a");
    for tag in ["s", "u", "i", "b"] {
        assert!(report.contains(&format!("&lt;{tag}&gt;")), "{tag}");
        assert!(!report.contains(&format!("<{tag}>")), "{tag}");
    }
}
