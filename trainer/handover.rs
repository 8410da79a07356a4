//! Passes a command line from the `recipe` binary on to the Python package, which has the same commands.

use std::env;
use std::ffi::OsString;
use std::io::{self, ErrorKind as IoKind};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::error::bail;
use crate::{Error, Result};

const NEEDED: &str = "a Hugging Face model is loaded by the Python package";
const INSTALL: &str = "run `pip install '.[models]'` in recipe's source folder";

/// Runs the command line in the active environment's Python, in place of this process. It returns only to fail.
pub fn hand_over(arguments: &[OsString]) -> Result<()> {
    let python = interpreter()?;
    let mut command = Command::new(&python);
    command.args(["-m", "recipe_optim"]).args(arguments.iter().skip(1));
    Err(Error::io(&python, replace_process(command)))
}

/// The active environment's interpreter, once it has shown that it has the package.
fn interpreter() -> Result<PathBuf> {
    let inside = if cfg!(windows) { "Scripts/python.exe" } else { "bin/python" };
    let venv = env::var_os("VIRTUAL_ENV").map(|folder| Path::new(&folder).join(inside));
    for python in venv.into_iter().chain(["python3", "python"].map(PathBuf::from)) {
        match Command::new(&python).args(["-c", "import recipe_optim"]).stdin(Stdio::null()).output() {
            Ok(output) if output.status.success() => return Ok(python),
            Ok(output) => {
                let complaint = String::from_utf8_lossy(&output.stderr);
                let (shown, why) = (python.display(), complaint.lines().last().unwrap_or("it gave no reason"));
                bail!(
                    Io,
                    "{NEEDED}, which {shown} cannot import ({why})\n  help: activate its environment, or {INSTALL}"
                );
            }
            Err(cause) if cause.kind() == IoKind::NotFound => {}
            Err(cause) => return Err(Error::io(&python, cause)),
        }
    }
    bail!(Io, "{NEEDED}, and there is no Python on the PATH\n  help: activate an environment, and {INSTALL}")
}

#[cfg(unix)]
fn replace_process(mut command: Command) -> io::Error {
    std::os::unix::process::CommandExt::exec(&mut command)
}

#[cfg(not(unix))]
fn replace_process(mut command: Command) -> io::Error {
    match command.status() {
        Ok(status) => std::process::exit(status.code().unwrap_or(1)),
        Err(cause) => cause,
    }
}
