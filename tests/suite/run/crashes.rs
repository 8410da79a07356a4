//! However a run ends, `--resume` takes it to the unbroken run's bits. `scripts/test-kills` kills many more.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Child;
use std::sync::LazyLock;
use std::time::Instant;

use recipe::internal::files::partial_prefix;
use recipe::internal::verify::synthetic::random;
use signal_hook::consts::{SIGINT, SIGKILL, SIGTERM};

use super::*;
use crate::harness::{after_shell, count_from};

/// It has skips, a reset and a growing scale, and saves at every second attempt.
const RUN: &str = "adam_fp16 --steps 6 --checkpoint-every 2 --resume --set reset.every=4 \
    --set precision.state=fp8 \
    --set scaler.init=2^21 --set scaler.cap=2^21 --set scaler.growth_interval=4";

struct Unbroken {
    state: [Vec<u8>; 2],
    attempts: usize,
    took: Duration,
}

/// One text for every run, because a checkpoint holds its path.
static TEXT: LazyLock<PathBuf> =
    LazyLock::new(|| [env!("CARGO_MANIFEST_DIR"), "tests/format1/lora/text.txt"].iter().collect());

static UNBROKEN: LazyLock<Unbroken> = LazyLock::new(|| {
    let (sandbox, start) = (CliSandbox::new(), Instant::now());
    succeed(&mut command(&sandbox, ""));
    let lines = sandbox.metrics("a");
    assert!(["skipped", "reset"].iter().all(|key| lines.iter().any(|line| line[key] == true)));
    Unbroken { state: sandbox.state("a"), attempts: lines.len(), took: start.elapsed() }
});

fn command(sandbox: &CliSandbox, more: &str) -> Command {
    let flags = std::env::var("RECIPE_TEST_RUN_FLAGS").unwrap_or_default();
    let mut command = sandbox.command(&format!("{RUN} {flags} --out a {more}"));
    command.arg("--data").arg(&*TEXT).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn names(sandbox: &CliSandbox) -> Vec<String> {
    let entries = fs::read_dir(sandbox.path("a")).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn is_saving(sandbox: &CliSandbox) -> bool {
    names(sandbox).iter().any(|name| name.starts_with(".partial-"))
}

fn lines(sandbox: &CliSandbox) -> usize {
    fs::read_to_string(sandbox.path("a").join(METRICS)).unwrap_or_default().matches('\n').count()
}

/// Returns when the condition holds, or the process has ended.
pub fn wait_until(child: &mut Child, condition: impl Fn() -> bool) {
    while !condition() && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_micros(500));
    }
}

pub fn send(child: &Child, signal: i32) {
    succeed(Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())]));
}

#[track_caller]
fn resumes_to_the_same_bits(sandbox: &CliSandbox, after: &str) {
    let (_, stderr) = succeed(&mut command(sandbox, ""));
    assert!(sandbox.state("a") == UNBROKEN.state, "after {after}: {stderr}");
    assert_eq!(
        names(sandbox),
        [CHECKPOINT, METRICS, "recipe.toml", REPORT, "summary.json", "timeline.jsonl"],
        "after {after}"
    );
}

#[test]
fn after_a_kill_at_any_moment() {
    let Unbroken { attempts, took, .. } = *UNBROKEN;
    let (wanted, mut kills, mut in_saves) = (count_from("RECIPE_TEST_KILLS", 3), 0, 0);
    for seed in 0.. {
        let (sandbox, dice) = (CliSandbox::new(), random(seed, 2, 1.0));
        let (line, delay) = ((dice[0].abs() * (attempts + 1) as f32) as usize, took.mul_f32(dice[1].abs()));
        let mut child = command(&sandbox, "").spawn().unwrap();
        // By turns in a save, in an attempt, and anywhere: the first two are a small part of so short a run.
        match seed % 3 {
            0 => wait_until(&mut child, || lines(&sandbox) >= line && is_saving(&sandbox)),
            1 => {
                wait_until(&mut child, || lines(&sandbox) >= line);
                std::thread::sleep(delay / attempts as u32);
            }
            _ => std::thread::sleep(delay),
        }
        child.kill().unwrap();
        let status = child.wait().unwrap();
        assert!(status.success() || status.signal() == Some(SIGKILL), "{status}");
        kills += usize::from(!status.success());
        in_saves += usize::from(is_saving(&sandbox));
        // What a `--model` would leave, had it been writing its folder.
        fs::create_dir_all(sandbox.path("a").join(partial_prefix("model".as_ref()) + "killed/new")).unwrap();
        resumes_to_the_same_bits(&sandbox, &format!("kill {seed}, which left {} lines", lines(&sandbox)));
        if kills >= wanted {
            break;
        }
    }
    println!("{kills} kills, of which {in_saves} left half a file");
}

#[test]
fn after_ctrl_c_or_sigterm_which_save_every_attempt() {
    let sandbox = CliSandbox::new();
    for signal in [SIGINT, SIGTERM] {
        let mut endless =
            sandbox.command("adam_fp16 --out a --steps 1000000 --checkpoint-every 1000000 --resume --json");
        endless.args(["--data", "text.txt"]).stdout(Stdio::piped()).stderr(Stdio::piped());
        let (before, mut child) = (lines(&sandbox), endless.spawn().unwrap());
        wait_until(&mut child, || lines(&sandbox) > before);
        send(&child, signal);
        if signal == SIGTERM {
            // As a scheduler and a launcher may each send one.
            send(&child, signal);
        }
        let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
        assert_eq!(status.signal(), Some(signal), "{}", String::from_utf8_lossy(&stderr));
        let summary: Value = serde_json::from_slice(&stdout).unwrap();
        assert_eq!((&summary["finished"], &summary["attempts"]), (&false.into(), &lines(&sandbox).into()));
    }
    sandbox.run(&format!("adam_fp16 --data text.txt --out whole --steps 1000000 --stop-after {}", lines(&sandbox)));
    assert!(sandbox.state("a") == sandbox.state("whole"));
}

#[test]
fn ctrl_c_again_ends_an_attempt_that_takes_too_long() {
    let sandbox = CliSandbox::new();
    let mut slow = sandbox.command("adam_fp16 --data text.txt --out a --accumulate 65536");
    let mut child = slow.stderr(fs::File::create(sandbox.path("log")).unwrap()).spawn().unwrap();
    wait_until(&mut child, || fs::read_to_string(sandbox.path("log")).unwrap().contains("Training"));
    let mut presses = 0;
    while child.try_wait().unwrap().is_none() {
        send(&child, SIGINT);
        presses += 1;
        std::thread::sleep(Duration::from_millis(100));
    }
    assert_eq!((child.wait().unwrap().signal(), lines(&sandbox), presses > 1), (Some(SIGINT), 0, true));
}

/// A limit on the size of files stands in for the disk: a write stops part of the way, and fails.
#[test]
fn after_a_full_disk() {
    let sandbox = CliSandbox::new();
    let fails = |blocks: u32, file: &str| {
        let limited = format!("trap '' XFSZ; ulimit -f {blocks}");
        let Output { status, stderr, .. } = after_shell(&limited, &command(&sandbox, "")).output().unwrap();
        let stderr = String::from_utf8(stderr).unwrap();
        assert!(status.code() == Some(1) && stderr.contains(&format!("{file}: File too large")), "{stderr}");
        assert!(!is_saving(&sandbox));
        stderr
    };
    fails(100, CHECKPOINT);
    succeed(&mut command(&sandbox, "--stop-after 3"));
    let saved = sandbox.read("a", CHECKPOINT);
    for (blocks, file) in [(100, CHECKPOINT), (1, METRICS)] {
        assert!(fails(blocks, file).contains("saved at step 3"));
        assert!(sandbox.read("a", CHECKPOINT) == saved);
    }
    resumes_to_the_same_bits(&sandbox, "a full disk");
}
