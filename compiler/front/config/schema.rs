//! The JSON Schema of recipes: the fixed tables from `grammar/tables.schema.json`, and the library's rules.

use serde_json::{Map, Value, json};

use crate::compiler::front::rule::ast::{Hyper, Kind, Rule};
use crate::compiler::front::rule::expr::evaluate;
use crate::compiler::front::rule::parse;
use crate::compiler::front::text::library;
use crate::compiler::front::text::span::Span;
use crate::{Error, ErrorKind, Result};

const TABLES: &str = include_str!("../../../grammar/tables.schema.json");

/// The schema, in the draft that editors' TOML plug-ins read.
pub fn schema() -> Result<Value> {
    let mut schema: Value = serde_json::from_str(TABLES)
        .map_err(|cause| Error::new(ErrorKind::Recipe, format!("the schema's tables are unreadable: {cause}")))?;
    let parsed = |file: library::File| Ok((parse::rule(&Span::file(file.name, file.text))?, file.summary()));
    let rules = library::rules().into_iter().map(parsed).collect::<Result<Vec<_>>>()?;
    for kind in [Kind::Optimizer, Kind::Clip, Kind::Schedule] {
        let rules = || rules.iter().filter(|(rule, _)| rule.kind == kind);
        let names = rules().map(|(rule, summary)| json!({ "const": rule.name.text(), "description": summary }));
        let file = json!({ "type": "string", "pattern": "\\.rule$", "description": "A file, relative to the recipe" });
        schema["definitions"][format!("{kind}_rule")] = json!({ "anyOf": names.chain([file]).collect::<Value>() });
        // Each of the library's rules has its own keys. Those of any other are not known here.
        let cases = rules().map(|(rule, _)| {
            let chosen = json!({ "rule": { "const": rule.name.text() } });
            let keys = Map::from_iter([("rule".to_owned(), json!(true))].into_iter().chain(hypers(rule)));
            json!({
                "if": { "properties": chosen, "required": ["rule"] },
                "then": { "properties": keys, "additionalProperties": false },
            })
        });
        schema["properties"][kind.to_string()]["allOf"] = cases.collect();
        if kind == Kind::Optimizer {
            for (name, _) in rules().flat_map(|(rule, _)| hypers(rule)) {
                schema["properties"]["group"]["items"]["properties"][name] = json!({ "$ref": "#/definitions/setting" });
            }
        }
    }
    Ok(schema)
}

/// A rule's keys, with `betas` for `beta1`, `beta2` and so on.
fn hypers(rule: &Rule) -> Vec<(String, Value)> {
    let mut keys: Vec<_> = rule.hypers.iter().map(|hyper| (hyper.name.text().to_owned(), setting(hyper))).collect();
    for stem in rule.hypers.iter().filter_map(|hyper| hyper.name.text().strip_suffix('1')) {
        let members = (1..).map_while(|n| rule.hyper(&format!("{stem}{n}"))).map(|at| setting(&rule.hypers[at]));
        let list =
            json!({ "type": "array", "minItems": 2, "items": members.collect::<Value>(), "additionalItems": false });
        keys.push((format!("{}s", stem.trim_end_matches('s')), list));
    }
    keys
}

/// A default or a bound that depends on another hyperparameter is left out.
fn setting(hyper: &Hyper) -> Value {
    if !hyper.words.is_empty() {
        return json!({ "enum": hyper.words.iter().map(Span::text).collect::<Value>() });
    }
    let number = |expr| evaluate(expr, &[]).ok().filter(|value| value.is_finite());
    let mut setting = json!({ "type": ["number", "string", "boolean"] });
    if let Some(default) = hyper.default.as_ref().and_then(number) {
        setting["default"] = json!(default);
    }
    if let Some(range) = &hyper.range {
        let keys = [["exclusiveMinimum", "minimum"], ["exclusiveMaximum", "maximum"]];
        for ((keys, end), closed) in keys.iter().zip(&range.ends).zip(range.closed) {
            if let Some(bound) = number(end) {
                setting[keys[usize::from(closed)]] = json!(bound);
            }
        }
    }
    setting
}
