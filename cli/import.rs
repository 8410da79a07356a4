//! `recipe import`: the recipe for a DeepSpeed config, with the meanings of DeepSpeed 0.20.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Map, Value, json};

use super::{Common, warn};
use crate::compiler::front::encoding::read_text;
use crate::error::bail;
use crate::runtime::checkpoint::reconcile::flatten;
use crate::{Error, Recipe, Result};

/// The start of each schedule. DeepSpeed's count is one behind the clock, and its warm-up has at least two steps.
const WARM_UP: &str = "    let n = max(step - 1, 0)
    let length = max(warmup, 2)
    let rising = if warmup_type == linear then n / length else log(n + 1) / log(length)";

#[derive(clap::Args)]
pub struct Args {
    /// A DeepSpeed config
    file: PathBuf,
}

/// What is left of a config, by dotted key, and what has to be said about the rest.
struct Import {
    keys: BTreeMap<String, Value>,
    automatic: Vec<String>,
    notes: Vec<String>,
}

impl Import {
    /// Takes a value out, unless it is missing or `"auto"`.
    fn take(&mut self, key: &str) -> Option<Value> {
        self.keys.remove(key).filter(|value| !value.is_null())
    }

    /// A table of some keys under a prefix, each with its name in a recipe.
    fn table(&mut self, prefix: &str, names: &[(&str, &str)]) -> Map<String, Value> {
        names
            .iter()
            .filter_map(|&(key, name)| Some((name.to_owned(), self.take(&format!("{prefix}.{key}"))?)))
            .collect()
    }

    fn is_automatic(&self, key: &str) -> bool {
        self.automatic.iter().any(|automatic| automatic == key)
    }

    fn switch(&mut self, key: &str) -> Result<Option<bool>> {
        match self.take(key) {
            Some(value) if !value.is_boolean() => bail!(Usage, "`{key}` is {value}, and must be true or false"),
            value => Ok(value.and_then(|value| value.as_bool())),
        }
    }

    fn optimizer(&mut self) -> Result<Map<String, Value>> {
        let kind = self.take("optimizer.type").map(|kind| kind.as_str().unwrap_or_default().to_lowercase());
        if kind.is_none() {
            self.notes.push("The config names no optimizer, and leaves that to the script. This has AdamW.".into());
        }
        let kind = kind.as_deref().unwrap_or("adamw");
        let is_torch = self.switch("optimizer.params.torch_adam")? == Some(true);
        let decouples = self.switch("optimizer.params.adam_w_mode")? != Some(false);
        let (rule, own): (&str, &[&str]) = match kind {
            "adam" if !decouples => ("adam", &["betas", "eps", "amsgrad"]),
            "adam" | "adamw" => ("adamw", &["betas", "eps", "amsgrad"]),
            "lamb" => ("lamb", &["betas", "eps"]),
            "lion" => ("lion", &["betas"]),
            "adagrad" => ("adagrad", &["eps", "lr_decay", "initial_accumulator_value"]),
            "sgd" => ("sgd", &["momentum", "dampening", "nesterov"]),
            "rmsprop" => ("rmsprop", &["eps", "alpha", "momentum", "centered"]),
            _ => bail!(Usage, "no rule stands for the optimizer {}; see `recipe list`", json!(kind)),
        };
        // These are DeepSpeed's defaults, where they are not the rule's.
        let mut table = Map::from_iter([("rule".to_owned(), json!(rule))]);
        match rule {
            "adamw" if !is_torch || self.is_automatic("optimizer.params.weight_decay") => {
                table.insert("weight_decay".into(), json!(0));
            }
            "lion" => {
                let defaults = [("lr", json!(1e-3)), ("betas", json!([0.9, 0.999]))].into_iter();
                let defaults = defaults.filter(|(key, _)| !self.is_automatic(&format!("optimizer.params.{key}")));
                table.extend(defaults.map(|(key, value)| (key.to_owned(), value)));
            }
            "lamb" => {
                table.insert("eps".into(), json!(1e-8));
                self.notes.push("DeepSpeed's LAMB bounds its trust ratio and corrects its bias differently.".into());
            }
            _ => {}
        }
        let names: Vec<_> = ["lr", "weight_decay"].iter().chain(own).map(|&key| (key, key)).collect();
        table.extend(self.table("optimizer.params", &names));
        Ok(table)
    }

    /// The schedule, which may also set the optimizer's rate.
    fn schedule(&mut self, optimizer: &mut Map<String, Value>) -> Option<Map<String, Value>> {
        let kind = self.keys.get("scheduler.type")?.as_str().unwrap_or_default().to_owned();
        let mut names = vec![("warmup_num_steps", "warmup"), ("warmup_type", "warmup_type")];
        let (hypers, factor) = match kind.as_str() {
            "WarmupLR" => ("lr, warmup_min_lr = 0", "lerp(warmup_min_lr / lr, 1, min(rising, 1))"),
            "WarmupDecayLR" => (
                "steps, lr, warmup_min_lr = 0",
                "lerp(warmup_min_lr / lr, 1, if n < length then rising else max((steps - n) / max(steps - length, 1), 0))",
            ),
            "WarmupCosineLR" => (
                "steps, warmup_min_ratio = 0, cos_min_ratio = 1e-4",
                "if step == 0 then 0 else if n < length then lerp(warmup_min_ratio, 1, rising)
        else lerp(cos_min_ratio, 1, (1 + cos(pi * min((step - length) / max(steps - length, 1), 1))) / 2)",
            ),
            _ => {
                let note = format!("The scheduler {} has no counterpart, so this recipe has no schedule.", json!(kind));
                warn(&note);
                self.notes.push(note);
                return None;
            }
        };
        self.take("scheduler.type");
        let keys = ["warmup_min_lr", "warmup_min_ratio", "cos_min_ratio"];
        names.extend(keys.into_iter().filter(|key| hypers.contains(key)).map(|key| (key, key)));
        names.extend(hypers.contains("steps").then_some(("total_num_steps", "steps")));
        if hypers.contains("warmup_min_lr") {
            // The scheduler's rate replaces the optimizer's.
            let has_default = kind == "WarmupDecayLR" && !self.is_automatic("scheduler.params.warmup_max_lr");
            let rate = self.take("scheduler.params.warmup_max_lr").or(has_default.then_some(json!(1e-3)));
            optimizer.extend(rate.map(|rate| ("lr".to_owned(), rate)));
        }
        let warmup = if self.is_automatic("scheduler.params.warmup_num_steps") { 0 } else { 1000 };
        let source = format!(
            "schedule deepspeed(warmup = {warmup}, warmup_type = log in {{log, linear}}, {hypers}) {{\n{WARM_UP}\n    \
             factor = {factor}\n}}\n"
        );
        let mut table = self.table("scheduler.params", &names);
        table.insert("source".into(), json!(source));
        Some(table)
    }

    fn scaler(&mut self) -> Map<String, Value> {
        let fixed = self.take("fp16.loss_scale").filter(|scale| scale.as_f64() != Some(0.0));
        let power = self.take("fp16.initial_scale_power").unwrap_or(json!(16));
        let own = [("loss_scale_window", "growth_interval"), ("hysteresis", "hysteresis"), ("min_loss_scale", "floor")];
        let given = self.table("fp16", &own);
        let is_consecutive = self.take("fp16.consecutive_hysteresis") == Some(json!(true));
        if let Some(scale) = fixed {
            return ["init", "cap", "floor"].into_iter().map(|key| (key.to_owned(), scale.clone())).collect();
        }
        let defaults =
            [("init", json!(format!("2^{power}"))), ("cap", json!("2^126")), ("growth_interval", json!(1000))];
        let defaults = defaults.into_iter().chain([("hysteresis", json!(2))]);
        let table: Map<_, _> = defaults.map(|(key, value)| (key.to_owned(), value)).chain(given).collect();
        if !is_consecutive && table["hysteresis"] != 1 {
            self.notes.push("`hysteresis` counts overflows in a row here, as under `consecutive_hysteresis`.".into());
        }
        table
    }

    fn tables(&mut self) -> Result<Map<String, Value>> {
        let mut optimizer = self.optimizer()?;
        let schedule = self.schedule(&mut optimizer);
        let mut tables = Map::from_iter([("optimizer".to_owned(), optimizer.into())]);
        let fp16 = self.switch("fp16.enabled")?;
        let bf16 = self.switch("bf16.enabled")?.or(self.switch("bfloat16.enabled")?);
        match (fp16 == Some(true), bf16 == Some(true)) {
            (true, true) => bail!(Usage, "the config turns on both fp16 and bf16"),
            (false, false) => {}
            (is_fp16, _) => {
                _ = tables.insert("precision".into(), json!({ "dtype": if is_fp16 { "fp16" } else { "bf16" } }))
            }
        }
        if fp16 == Some(true) || (self.is_automatic("fp16.enabled") && bf16 != Some(true)) {
            tables.insert("scaler".into(), self.scaler().into());
        }
        self.keys.retain(|key, _| !key.starts_with("fp16.") || tables.contains_key("scaler"));
        let limit = self.take("gradient_clipping");
        if limit.is_none() && !self.is_automatic("gradient_clipping") {
            self.notes.push("The config has no `gradient_clipping`, whose default in DeepSpeed 0.20 is 1.".into());
        }
        if limit.as_ref().and_then(Value::as_f64).is_none_or(|limit| limit > 0.0) {
            tables.insert("clip".into(), json!({ "rule": "global_norm", "max_norm": limit.unwrap_or(json!(1.0)) }));
        }
        tables.extend(schedule.map(|schedule| ("schedule".to_owned(), schedule.into())));
        let device = self.take("zero_optimization.offload_optimizer.device").filter(|device| device != "none");
        if device.as_ref().is_some_and(|device| device != "cpu") {
            self.notes.push("The optimizer's state goes to host memory, and not to a disk.".into());
        }
        if self.switch("zero_optimization.cpu_offload")? == Some(true) || device.is_some() {
            tables.insert("step".into(), json!({ "offload": true }));
        }
        Ok(tables)
    }

    /// The comments above the recipe. A key is quoted, so that it stays on its line.
    fn comments(&self) -> String {
        let list = |title: &str, keys: Vec<&String>| {
            let lines: String = keys.iter().map(|key| format!("#   {key:?}\n")).collect();
            if keys.is_empty() { lines } else { format!("# {title}\n{lines}") }
        };
        let automatic = "These are \"auto\", and have defaults here. Set them: `use_recipe` takes only those arguments of\n\
                         # Trainer's that are not at their own defaults.";
        let notes: String = self.notes.iter().map(|note| format!("# {note}\n")).collect();
        notes
            + &list(automatic, self.automatic.iter().collect())
            + &list("These have no counterpart:", self.keys.keys().collect())
    }
}

pub fn run(args: &Args, common: &Common) -> Result<()> {
    let text = read_text(&args.file).map_err(|cause| Error::io(&args.file, cause))?;
    // DeepSpeed reads Hjson, which is JSON that may have comments and stray commas.
    let config: Map<String, Value> = match deser_hjson::from_str(&text) {
        Ok(config) => config,
        Err(cause) => bail!(Usage, "{} is no DeepSpeed config: {cause}", args.file.display()),
    };
    let mut keys = BTreeMap::new();
    flatten("", &config.into(), &mut keys);
    let automatic = keys.extract_if(.., |_, value| value == "auto").map(|(key, _)| key).collect();
    let mut import = Import { keys, automatic, notes: vec![] };
    let count = import.keys.len() + import.automatic.len();
    let tables = match toml::to_string(&import.tables()?) {
        Ok(_) if count == 0 => bail!(Usage, "{} has no settings", args.file.display()),
        Ok(tables) => tables,
        Err(cause) => bail!(Usage, "{} has a value that no recipe can hold: {cause}", args.file.display()),
    };
    let recipe =
        Recipe::parse(&tables)?.with_all(common.set.iter().map(|(key, value)| (key.as_str(), value.as_str())))?;
    let tables = if common.set.is_empty() { tables } else { recipe.config().to_toml() };
    if import.is_automatic("optimizer.params.lr") {
        warn("the learning rate is \"auto\", so the recipe has its rule's default; set `optimizer.lr`");
    }
    let text = format!("{}\n{tables}", import.comments());
    let unused: Vec<_> = import.keys.keys().collect();
    let object =
        json!({ "text": text, "recipe": recipe.config().to_json(), "auto": import.automatic, "unused": unused });
    common.report(&object, text.trim())
}
