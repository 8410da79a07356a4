//! `recipe run`: trains the built-in model or a Hugging Face one with a recipe.

use std::path::{Path, PathBuf};

use clap::builder::NonEmptyStringValueParser;
use clap::{ValueEnum, value_parser};
use serde_json::json;

use super::progress::Progress;
use super::{Common, DeviceChoice, Process, assignment, interrupt};
use crate::Result;
use crate::error::bail;
use crate::trainer::{self, Backend, EarlierRun, Files, MAX_ACCUMULATE, MAX_BATCH, Request, Runner, Start, Summary};

/// The heading of the flags that the built-in model does not take.
const PRETRAINED: &str = "Hugging Face models";

#[derive(clap::Args)]
pub struct Args {
    /// A recipe file, or the name of one in the library
    recipe: String,
    /// The text file to train on [default: a built-in text]
    #[arg(long, value_name = "TEXT")]
    data: Option<PathBuf>,
    /// Train until the recipe's clock reaches N [default: 400]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    steps: Option<u64>,
    /// The folder for the metrics, the checkpoint and the report [default: runs/NAME]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Where a --model and the optimizer's step run; the built-in model stays on the CPU
    #[arg(long, value_enum, default_value = "auto")]
    device: DeviceChoice,
    /// Average the gradients of N batches for each step [default: 1]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_ACCUMULATE)))]
    accumulate: Option<u32>,
    /// Seeds the weights, the batches and the optimizer [default: the recipe's step.seed]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Save a checkpoint after every N attempted steps, as well as at the end
    #[arg(long, value_name = "N", default_value_t = 100)]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    checkpoint_every: u64,
    /// Take the validation loss before training and after every N steps; 0 takes it only at the end
    /// [default: a tenth of the run, and at least 25]
    #[arg(long, value_name = "N")]
    validate_every: Option<u64>,
    /// Save and stop after N more steps, leaving the rest for --resume
    #[arg(long, value_name = "N")]
    stop_after: Option<u64>,
    /// Continue the run in the folder, with its own model, data, steps, seed and accumulation
    #[arg(long)]
    resume: bool,
    /// With --resume, take the recipe's numbers where they differ from the checkpoint's
    #[arg(long, requires = "resume")]
    retune: bool,
    /// With --resume, go on with a new value for one key, such as optimizer.lr=1e-4; may be repeated
    #[arg(long, requires = "resume", value_name = "TABLE.KEY=VALUE", value_parser = assignment)]
    change: Vec<(String, String)>,
    /// Replace the run in the folder
    #[arg(long, conflicts_with = "resume")]
    overwrite: bool,
    /// Train this causal language model, from the hub or a folder, through the Python package
    #[arg(long, value_name = "NAME_OR_DIR", value_parser = NonEmptyStringValueParser::new(), help_heading = PRETRAINED)]
    model: Option<String>,
    /// Train adapters of this rank, and merge and restart them at each of the recipe's resets
    #[arg(long, value_name = "RANK", value_parser = value_parser!(u32).range(1..), help_heading = PRETRAINED)]
    lora: Option<u32>,
    /// The windows of text in a batch, on each rank [default: 8]
    #[arg(long, value_name = "N", help_heading = PRETRAINED)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_BATCH)))]
    batch: Option<u32>,
    /// The tokens in a window [default: 256, or the model's limit if that is less]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), help_heading = PRETRAINED)]
    context: Option<u32>,
    /// Under torchrun, spread the model over the ranks with FSDP2 instead of copying it with DDP
    #[arg(long, help_heading = PRETRAINED)]
    shard: bool,
    /// Allow GPU kernels whose results vary from run to run
    #[arg(long, help_heading = PRETRAINED)]
    inexact: bool,
}

impl Args {
    /// Refuses what only a Hugging Face model can do.
    fn check_for_builtin(&self, ranks: u32) -> Result<()> {
        let uses = [
            ("--lora", self.lora.is_some()),
            ("--batch", self.batch.is_some()),
            ("--context", self.context.is_some()),
            ("--shard", self.shard),
            ("--inexact", self.inexact),
            ("training on several ranks", ranks > 1),
        ];
        match uses.iter().find(|(_, is_used)| *is_used) {
            Some((what, _)) => bail!(Usage, "{what} needs a --model, and this run is of the built-in one"),
            None => Ok(()),
        }
    }
}

pub fn run(args: &Args, common: &Common, process: Process<'_>) -> Result<()> {
    let ranks = match process {
        Process::Own(arguments) if args.model.is_some() => return trainer::hand_over(arguments),
        Process::Own(_) => 1,
        Process::Python(host) => {
            let device = args.device.to_possible_value().unwrap_or_default();
            match Runner::new(host).join(device.get_name(), args.shard)? {
                place if place.rank == 0 => place.ranks,
                _ => {
                    // Rank 0 cannot save without the others, so they wait for it to end the run.
                    interrupt::defer();
                    return Ok(());
                }
            }
        }
    };
    let recipe = common.load(&args.recipe)?;
    let folder = args.out.clone().unwrap_or_else(|| Path::new("runs").join(recipe.name()));
    let request = Request {
        data: args.data.clone(),
        steps: args.steps,
        seed: args.seed,
        accumulate: args.accumulate,
        model: args.model.clone(),
        lora: args.lora,
        batch: args.batch,
        context: args.context,
        inexact: args.inexact,
        ranks,
        files: Files::in_folder(folder),
        earlier_run: match (args.resume, args.overwrite) {
            (true, _) => EarlierRun::Resume,
            (_, true) => EarlierRun::Overwrite,
            _ => EarlierRun::Refuse,
        },
        retune: args.retune,
        changes: args.change.clone(),
        validate_every: args.validate_every,
        checkpoint_every: args.checkpoint_every,
        stop_after: args.stop_after,
    };

    let start = Start::read(&recipe, &request)?;
    let backend = match process {
        Process::Python(host) if start.needs_python() => Backend::Python(Runner::new(host)),
        Process::Own(arguments) if start.needs_python() => {
            drop(start);
            return trainer::hand_over(arguments);
        }
        _ => {
            args.check_for_builtin(ranks)?;
            keep_candle_on_one_thread(process);
            Backend::Builtin(args.device.open()?)
        }
    };
    let summary = start.train(backend, &mut Progress::new())?;
    if common.json || summary.failure.is_none() {
        common.report(&json!(summary), &describe(&summary, &request.files))?;
    }
    summary.failure.map_or(Ok(()), Err)
}

/// The trainer spreads a batch over the cores itself. Without this variable candle also counts them
/// for every matrix product, on Linux by reading `/proc/cpuinfo`, which is slower than the product.
///
/// A Python process may have threads that read the environment, so there the package's entry point sets it.
fn keep_candle_on_one_thread(process: Process<'_>) {
    if let Process::Own(_) = process {
        // SAFETY: this process began without threads, and the command has started none yet.
        unsafe { std::env::set_var("RAYON_NUM_THREADS", "1") };
    }
}

fn describe(summary: &Summary, files: &Files) -> String {
    let loss = |loss: Option<f64>| loss.map_or("n/a".into(), |loss| format!("{loss:.3}"));
    let Summary { step, skipped_total, resets, scale, seconds, .. } = summary;
    let state = if summary.finished {
        format!("Finished at step {step} after {seconds:.1} s.")
    } else {
        let steps = summary.setup.steps;
        format!("Stopped at step {step} of {steps} after {seconds:.1} s; --resume continues.")
    };
    let mut lines = vec![String::new(), "Sample:".into()];
    lines.extend(summary.sample.lines().map(|line| format!("  | {line}")));
    lines.extend([
        String::new(),
        state,
        format!("  loss        {} -> {}", loss(summary.first_loss), loss(summary.final_loss)),
        format!("  validation  {}", loss(summary.validation_loss)),
        format!("  loss scale  {scale}"),
        format!("  skipped     {skipped_total}"),
        format!("  resets      {resets}"),
        format!("  metrics     {}", files.metrics.display()),
        format!("  checkpoint  {}", files.checkpoint.display()),
        format!("  summary     {}", files.summary.display()),
        format!("  report      {}", files.report.display()),
    ]);
    if summary.setup.model.is_some() {
        lines.push(format!("  model       {}", files.model.display()));
    }
    lines.join("\n")
}
