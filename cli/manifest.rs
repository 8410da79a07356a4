//! How to launch the kernel that `recipe build` writes. `docs/cuda.md` explains it.

use serde_json::{Map, Value, json};

use crate::compiler::back::abi::{self, Description, Field};
use crate::compiler::back::cuda::{self, CudaSource, Form};
use crate::compiler::front::{self, Settings};
use crate::compiler::ir::HISTORY;
use crate::compiler::plan::Plan;
use crate::{Recipe, Result};

pub fn manifest(recipe: &Recipe, plan: &Plan, source: &CudaSource, form: Form) -> Result<Value> {
    let settings = Settings::new(recipe.config(), &[]);
    let rule = |class: &front::Class| -> Vec<Value> {
        class.bound.rule.stored_hypers().map(|hyper| json!(hyper.name.text())).collect()
    };
    let rows: Vec<Vec<Value>> =
        front::foreseen(recipe.config())?.iter().map(|class| [vec![json!("lr_scale")], rule(class)].concat()).collect();
    Ok(json!({
        // Format 2 adds what columns and extents need. A plan without them can be launched by a reader of format 1.
        "format": if plan.has_columns() || plan.has_extents() { 2 } else { 1 },
        "generator": concat!("recipe ", env!("CARGO_PKG_VERSION")),
        "recipe": recipe.config().to_json(),
        "plan": plan.to_json(),
        "launch": {
            "entries": source.entries,
            "cooperative": !form.split && plan.wave().is_none(),
            "threads": form.tuning.threads,
            "piece": form.tuning.piece,
            "arguments": ["Frame", "Call"],
            "options": cuda::OPTIONS,
        },
        "structs": Map::from_iter(abi::describe(form.grads, plan.has_extents()).into_iter().map(layout)),
        "arrays": plan.arrays(),
        "cells": plan.cells,
        "variables": plan.variables,
        "history": HISTORY,
        "settings": settings.values,
        "group_rows": rows,
    }))
}

fn layout(Description { name, fields, .. }: Description) -> (String, Value) {
    let field = |field: &Field| json!({ "name": field.name, "type": field.scalar, "count": field.count, "offset": field.offset });
    let bytes: usize = fields.iter().map(|field| field.bytes).sum();
    (name.to_owned(), json!({ "bytes": bytes, "fields": fields.iter().map(field).collect::<Value>() }))
}
