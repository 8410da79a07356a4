//! The command line: what all commands share, and one file for each.

mod bench;
mod build;
mod check;
#[cfg(feature = "trainer")]
mod compare;
mod editing;
mod import;
#[cfg(feature = "trainer")]
mod interrupt;
mod library;
mod manifest;
#[cfg(feature = "trainer")]
mod progress;
#[cfg(feature = "trainer")]
mod run;
mod verify;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{ErrorKind as IoKind, Write};
use std::sync::Mutex;

use clap::{Parser, Subcommand, ValueEnum};

use crate::compiler::front::{self, lower};
use crate::compiler::ir::Fusion;
use crate::compiler::plan::Plan;
use crate::{Device, Error, ErrorKind, Recipe, Result};

/// Compiles a training recipe into one fused optimizer step.
///
/// RECIPE is the path of a TOML file, or a name from `recipe list`.
#[derive(Parser)]
#[command(name = "recipe", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: Common,
}

#[derive(Subcommand)]
enum Command {
    /// Write a recipe's CUDA kernel as source, PTX and cubin
    Build(build::Args),
    /// Check a recipe, and print it with its defaults, its plan and the memory that it takes
    Check(check::Args),
    /// Train a language model with a recipe: a small built-in one, or one from Hugging Face
    #[cfg(feature = "trainer")]
    Run(run::Args),
    /// Put runs side by side: a table, and a page with their losses against steps and time
    #[cfg(feature = "trainer")]
    Compare(compare::Args),
    /// Time the fused step against unfused ones and the bandwidth floor
    Bench(bench::Args),
    /// Prove a recipe on a device, against the reference evaluator
    Verify(verify::Args),
    /// Print the recipe for a DeepSpeed config
    Import(import::Args),
    /// List the library's recipes and rules
    List,
    /// Print a recipe or a rule of the library, to start from
    Show(library::ShowArgs),
    /// Print the JSON Schema of recipes, for editors
    Schema,
    /// Print a shell's completions
    Completions(editing::CompletionsArgs),
}

/// The flags of every command.
#[derive(clap::Args)]
struct Common {
    /// Change one key of the recipe, such as scaler.cap=2^15; may be repeated
    #[arg(long, global = true, value_name = "TABLE.KEY=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as table.key=value")?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}

impl Common {
    /// Loads a recipe with the changes of `--set`.
    fn read(&self, name_or_path: &str) -> Result<Recipe> {
        Recipe::load(name_or_path)?.with_all(self.set.iter().map(|(key, value)| (key.as_str(), value.as_str())))
    }

    /// The same, and prints its warnings.
    fn load(&self, name_or_path: &str) -> Result<Recipe> {
        let recipe = self.read(name_or_path)?;
        recipe.warnings().iter().for_each(|warning| warn(warning));
        Ok(recipe)
    }

    /// Prints a result in the form that was asked for.
    fn report(&self, json: &serde_json::Value, text: &str) -> Result<()> {
        if self.json { print(&format!("{json:#}")) } else { print(text) }
    }
}

/// The plan for every kind of tensor that a recipe foresees.
fn plan(recipe: &Recipe) -> Result<Plan> {
    Ok(Plan::new(&lower::step(recipe.config(), &front::foreseen(recipe.config())?, Fusion::Fused)?, Fusion::Fused))
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum DeviceChoice {
    /// The first GPU if there is one, and else the CPU
    Auto,
    /// The CPU
    Cpu,
    /// The first GPU
    Cuda,
}

impl DeviceChoice {
    fn open(self) -> Result<Device> {
        match self {
            Self::Cpu => Ok(Device::cpu()),
            Self::Cuda => Device::cuda(0),
            Self::Auto => Ok(Device::cuda(0).unwrap_or_else(|reason| {
                tell(&format!("note: using the CPU, because {reason}"));
                Device::cpu()
            })),
        }
    }
}

/// A line on standard error. There is nobody to tell if that fails.
fn tell(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// Prints a warning, unless it has been printed before.
fn warn(message: &str) {
    static SEEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SEEN.lock().map_or(true, |mut seen| seen.insert(message.to_owned())) {
        tell(&format!("warning: {message}"));
    }
}

/// A line on standard output. A reader that has gone away is no error.
fn print(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(cause) if cause.kind() != IoKind::BrokenPipe => Err(Error::io("standard output".as_ref(), cause)),
        _ => Ok(()),
    }
}

/// The process that a command runs in.
#[derive(Clone, Copy)]
enum Process<'a> {
    /// The `recipe` binary, which has started no thread, with its command line.
    Own(#[cfg_attr(not(feature = "trainer"), expect(dead_code))] &'a [OsString]),
    #[cfg(feature = "trainer")]
    Python(&'a dyn crate::trainer::PythonHost),
}

/// Runs a command line as the whole job of a process that has started no thread, and gives its exit code.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments: Vec<OsString> = arguments.into_iter().collect();
    let code = execute(&arguments, Process::Own(&arguments));
    #[cfg(feature = "trainer")]
    if code == 0 {
        interrupt::deliver();
    }
    code
}

/// Runs a command line inside Python, and gives its exit code. It leaves the environment's variables alone.
///
/// A code above 128 stands for a signal, which the caller raises once it has told the other ranks.
#[cfg(feature = "trainer")]
pub fn main_in_python(arguments: &[OsString], host: &dyn crate::trainer::PythonHost) -> u8 {
    match execute(arguments, Process::Python(host)) {
        0 => interrupt::exit_code().unwrap_or(0),
        code => code,
    }
}

fn execute(arguments: &[OsString], process: Process<'_>) -> u8 {
    let Cli { command, common } = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let result = match &command {
        Command::Build(args) => build::run(args, &common),
        Command::Check(args) => check::run(args, &common, process),
        #[cfg(feature = "trainer")]
        Command::Run(args) => run::run(args, &common, process),
        #[cfg(feature = "trainer")]
        Command::Compare(args) => compare::run(args, &common),
        Command::Bench(args) => bench::run(args, &common),
        Command::Verify(args) => verify::run(args, &common),
        Command::Import(args) => import::run(args, &common),
        Command::List => library::list(&common),
        Command::Show(args) => library::show(args, &common),
        Command::Schema => editing::schema(),
        Command::Completions(args) => editing::completions(args),
    };
    let Err(error) = result else { return 0 };
    tell(&format!("error: {error}"));
    if matches!(error.kind(), ErrorKind::Recipe | ErrorKind::Usage) { 2 } else { 1 }
}
