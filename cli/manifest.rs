//! How to launch the kernel that `recipe build` writes. `docs/cuda.md` explains it.

use serde_json::{Value, json};

use crate::compiler::back::cuda::{self, CudaSource, Form};
use crate::compiler::front::{self, Settings};
use crate::compiler::ir::HISTORY;
use crate::compiler::plan::Plan;
use crate::{Recipe, Result};

/// The version of the manifest's format.
const MANIFEST_FORMAT: u32 = 1;

pub fn manifest(recipe: &Recipe, plan: &Plan, source: &CudaSource, form: Form) -> Result<Value> {
    let fields = |fields: &[(&str, &str, usize)]| {
        let mut offset = 0;
        let field = |&(name, kind, count): &(&str, &str, usize)| {
            let field = json!({ "name": name, "type": kind, "count": count, "offset": offset });
            offset += count * if kind == "u32" { 4 } else { 8 };
            field
        };
        let fields: Value = fields.iter().map(field).collect();
        json!({ "bytes": offset, "fields": fields })
    };
    let levels = plan.cells.len();
    let address = |name| (name, "u64", 1);
    let word = |name| (name, "u32", 1);
    let settings = Settings::new(recipe.config(), &[]);
    let rule =
        |class: &front::Class| class.bound.rule.hypers.iter().map(|hyper| json!(hyper.name.text())).collect::<Vec<_>>();
    let rows: Vec<Vec<Value>> =
        front::foreseen(recipe.config())?.iter().map(|class| [vec![json!("lr_scale")], rule(class)].concat()).collect();
    Ok(json!({
        "format": MANIFEST_FORMAT,
        "generator": concat!("recipe ", env!("CARGO_PKG_VERSION")),
        "recipe": recipe.config().to_json(),
        "plan": plan.to_json(),
        "launch": {
            "entries": source.entries,
            "cooperative": !form.split,
            "threads": form.tuning.threads,
            "piece": form.tuning.piece,
            "arguments": ["Frame", "Call"],
            "options": cuda::OPTIONS,
        },
        "structs": {
            "Frame": fields(&[
                address("records"), address("pointers"), address("settings"), address("variables"), address("columns"),
                address("shared"), address("zeros"),
                ("cells", "u64", levels), ("jobs", "u64", levels), ("items", "u32", levels), ("job_count", "u32", levels),
            ]),
            "Call": fields(&[address("sync"), address("mail"), address("table"), address("number"), ("grads", "u64", form.grads)]),
            "Record": fields(&[
                address("elements"), address("segment"), ("weight", "f64", 1), word("variant"), word("settings"),
                word("name"), word("pieces_per_segment"), word("pieces_per_job"), word("rank"),
                word("elements_before"), word("pieces_before"), word("all_pieces"), word("unused"),
                ("items", "u32", levels), ("first", "u32", levels), ("width", "u32", levels),
            ]),
            "Job": fields(&[word("tensor"), word("index")]),
        },
        "arrays": plan.arrays(),
        "cells": plan.cells,
        "variables": plan.variables,
        "history": HISTORY,
        "settings": settings.values,
        "group_rows": rows,
    }))
}
