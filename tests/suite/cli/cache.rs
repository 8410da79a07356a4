//! The kernel cache is only an optimisation: whatever state it is in, a command works.

use super::*;

const VERIFY: &str = "verify small.toml --device cuda";

fn sandbox() -> CliSandbox {
    let sandbox = CliSandbox::new().env("RECIPE_CACHE_DIR", "cache");
    sandbox.write("small.toml", "optimizer.rule = \"sgd\"\nreset.every = 9");
    sandbox
}

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn an_entry_is_shared_used_again_and_repaired() {
    let sandbox = sandbox();
    std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(|| sandbox.run(VERIFY).exits(0))));
    let [name] = &sandbox.files("cache")[..] else { panic!("{:?}", sandbox.files("cache")) };
    let entry = sandbox.path("cache").join(name);
    let (bytes, long_ago) = (fs::read(&entry).unwrap(), std::time::UNIX_EPOCH);

    fs::File::open(&entry).unwrap().set_modified(long_ago).unwrap();
    sandbox.run(&format!("{VERIFY} --set optimizer.lr=0.5")).exits(0);
    assert_eq!((sandbox.files("cache").len(), entry.metadata().unwrap().modified().unwrap()), (1, long_ago));

    let mut flipped = bytes.clone();
    flipped[1000] ^= 1;
    for damaged in [&flipped[..], &bytes[..bytes.len() / 2]] {
        fs::write(&entry, damaged).unwrap();
        sandbox.run(VERIFY).exits(0);
        assert!(fs::read(&entry).unwrap() == bytes);
    }
}

#[test]
#[ignore = "needs CUDA: run scripts/test"]
fn a_cache_that_cannot_be_made_is_left_out() {
    let sandbox = sandbox();
    sandbox.write("cache", "");
    sandbox.run(VERIFY).exits(0);
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs CUDA: run scripts/test"]
fn a_read_only_cache_is_left_alone() {
    use std::os::unix::fs::DirBuilderExt;
    use std::os::unix::process::CommandExt;

    /// What lets root write where the permissions forbid it.
    const CAP_DAC_OVERRIDE: libc::c_ulong = 1;
    let sandbox = sandbox();
    fs::DirBuilder::new().mode(0o555).create(sandbox.path("cache")).unwrap();
    let mut command = sandbox.command(VERIFY);
    let give_up_the_right = || {
        // SAFETY: the call takes no pointer. It fails for another user, who lacks the right anyway.
        unsafe { libc::prctl(libc::PR_CAPBSET_DROP, CAP_DAC_OVERRIDE) };
        Ok(())
    };
    // SAFETY: the closure makes one system call.
    Outcome::of(unsafe { command.pre_exec(give_up_the_right) }).exits(0);
    assert_eq!(sandbox.files("cache"), [""; 0]);
}
