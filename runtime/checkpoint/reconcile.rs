//! Compares a checkpoint's recipe with the one that loads it.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value;

use crate::compiler::front::{Recipe, StepMode, library, same_code};

/// A key whose value in a checkpoint is not the recipe's. It prints as a warning.
#[derive(Clone, Debug)]
pub struct Difference {
    /// The dotted key.
    pub key: String,
    /// Whether the checkpoint's value is the one that is used.
    pub is_adopted: bool,
    saved: Option<Value>,
    own: Option<Value>,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [saved, own] =
            [&self.saved, &self.own].map(|value| value.as_ref().map_or("unset".into(), Value::to_string));
        let (key, winner) = (&self.key, if self.is_adopted { "checkpoint" } else { "recipe" });
        write!(f, "`{key}` is {saved} in the checkpoint and {own} in the recipe; the {winner}'s is used")
    }
}

/// The recipe with the checkpoint's numbers, if they differ and `bind` takes them, and each difference.
pub fn reconcile<T>(
    recipe: &Recipe,
    saved: &Value,
    bind: impl Fn(&Recipe) -> Option<T>,
) -> (Option<(Recipe, T)>, Vec<Difference>) {
    let (mut own, mut theirs) = (BTreeMap::new(), BTreeMap::new());
    flatten("", &recipe.config().to_json(), &mut own);
    flatten("", saved, &mut theirs);
    let keys: std::collections::BTreeSet<&String> = own.keys().chain(theirs.keys()).collect();
    // A checkpoint has no say in the run's length, or in where the step runs.
    let is_ours = |key: &str| {
        key.ends_with(".steps") || key.strip_prefix("step.").is_some_and(|key| StepMode::KEYS.contains(&key))
    };
    let differing: Vec<&String> =
        keys.into_iter().filter(|&key| own.get(key) != theirs.get(key) && !is_ours(key)).collect();

    let is_number = |value: Option<&Value>| value.is_some_and(|value| value.is_number() || value == "inf");
    let same_rule = |key: &str| {
        let rule = format!("{}.rule", key.rsplit_once('.').map_or(key, |parts| parts.0));
        own.get(&rule) == theirs.get(&rule)
    };
    let numbers =
        differing.iter().filter(|&&key| is_number(own.get(key)) && is_number(theirs.get(key)) && same_rule(key));
    let mut numbers: Vec<(&str, String)> = numbers.map(|&key| (key.as_str(), theirs[key].to_string())).collect();
    let adopt = |numbers: &[(&str, String)]| {
        let recipe = recipe.with_all(numbers.iter().map(|(key, value)| (*key, value.as_str()))).ok()?;
        Some((recipe.clone(), bind(&recipe)?))
    };
    let adopt = |numbers: &[(&str, String)]| if numbers.is_empty() { None } else { adopt(numbers) };
    let adopted = adopt(&numbers).or_else(|| {
        // One that needs other code, as a `const` does, must not cost the others.
        numbers.retain(|number| adopt(std::slice::from_ref(number)).is_some());
        adopt(&numbers)
    });
    let difference = |&key: &&String| Difference {
        key: key.clone(),
        is_adopted: adopted.is_some() && numbers.iter().any(|number| number.0 == key),
        saved: theirs.get(key).cloned(),
        own: own.get(key).cloned(),
    };
    let differences = differing.iter().map(difference).collect();
    (adopted, differences)
}

/// A warning for each rule whose text, but for its comments and layout, is not what a checkpoint has for that name.
pub fn edited_rules(recipe: &Recipe, saved: &BTreeMap<String, String>) -> Vec<String> {
    let is_edited = |(name, text): &(String, String)| saved.get(name).is_some_and(|old| !same_code(old, text));
    let warning = |(name, _)| {
        format!(
            "the rule `{name}` has been edited since the checkpoint was saved, and the run goes on with the new text"
        )
    };
    // A rule of the library keeps its meaning from version to version, whatever becomes of its text.
    let is_own =
        |(name, text): &(String, String)| library::rules().iter().all(|file| (file.name, file.text) != (name, text));
    recipe.config().rule_texts().into_iter().filter(is_own).filter(is_edited).map(warning).collect()
}

/// Lists a resolved recipe's values under the dotted keys that set them.
pub fn flatten(key: &str, value: &Value, values: &mut BTreeMap<String, Value>) {
    let child = |name: &dyn std::fmt::Display| {
        if key.is_empty() { name.to_string() } else { format!("{key}.{name}") }
    };
    match value {
        Value::Object(table) => table.iter().for_each(|(name, value)| flatten(&child(name), value, values)),
        Value::Array(groups) if key == "group" => {
            groups.iter().enumerate().for_each(|(n, group)| flatten(&child(&n), group, values))
        }
        _ => _ = values.insert(key.to_owned(), value.clone()),
    }
}
