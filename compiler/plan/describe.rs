//! A plan for people and for JSON.

use std::fmt;

use serde_json::{Value, json};

use super::{Loop, Phase, Plan};
use crate::compiler::ir::Level;

impl Plan {
    /// The plan in figures. Those at the top are for the first variant, that of a plain matrix.
    pub fn to_json(&self) -> Value {
        let variant = |(variant, layout): (usize, &super::Layout)| {
            let array = |array: &crate::compiler::ir::Array| json!({ "name": array.name, "per": array.level.noun(), "format": array.format.to_string(), "part_bytes": array.format.sizes() });
            json!({
                "label": layout.label,
                "bytes_moved": number(self.bytes_moved(variant)),
                "bytes_held": number(self.bytes_held(variant)),
                "products": self.products(variant).count(),
                "arrays": layout.arrays.iter().map(array).collect::<Value>(),
            })
        };
        json!({
            "passes": self.passes().count(),
            "launches": 1,
            "bytes_moved": number(self.bytes_moved(0)),
            "bytes_held": number(self.bytes_held(0)),
            "phases": self.all_phases().map(Phase::title).collect::<Value>(),
            "variants": self.layouts.iter().enumerate().map(variant).collect::<Value>(),
        })
    }

    /// What a loop of a variant does, in a few words.
    pub fn describe(&self, variant: usize, code: &Loop) -> String {
        let names = |arrays: &mut dyn Iterator<Item = usize>| {
            arrays.map(|array| self.layouts[variant].arrays[array].name.as_str()).collect::<Vec<_>>().join(", ")
        };
        let reductions = match code.folds.len() {
            0 => String::new(),
            1 => "1 reduction".to_owned(),
            count => format!("{count} reductions"),
        };
        let parts = [("reads", names(&mut code.loads())), ("takes", reductions), ("writes", names(&mut code.stores()))];
        let parts = parts.iter().filter(|part| !part.1.is_empty()).map(|(verb, what)| format!("{verb} {what}"));
        parts.collect::<Vec<_>>().join("; ")
    }
}

impl Phase {
    /// What it runs over.
    pub fn title(&self) -> String {
        match self {
            Self::Pass(_) => "pass over the elements".to_owned(),
            Self::Exchange(_) => "sum over the ranks".to_owned(),
            Self::Products(_) => "matrix products".to_owned(),
            Self::Waves(_) => "the rest for each wave of tensors".to_owned(),
            Self::Sweep(Level::Run, _) => "values of the run".to_owned(),
            Self::Sweep(level, _) => format!("values of each {}", level.noun()),
        }
    }
}

/// A JSON number without a needless `.0`.
fn number(value: f64) -> Value {
    if value.fract() == 0.0 { json!(value as u64) } else { json!(value) }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.passes().count(), self.exchanges().count()) {
            (passes, 0) if self.wave().is_some() => write!(f, "plan: {passes} passes, and matrix products in waves")?,
            (passes, 0) => write!(f, "plan: {passes} passes in one launch")?,
            (passes, exchanges) => write!(f, "plan: {passes} passes, with {exchanges} all-reduce")?,
        }
        for (variant, layout) in self.layouts.iter().enumerate() {
            let (moved, held) = (self.bytes_moved(variant), self.bytes_held(variant));
            write!(f, "\n  {}: {moved} bytes moved and {held} held per parameter", layout.label)?;
            for array in layout.arrays.iter().filter(|array| !array.role.is_scratch()) {
                let level =
                    if array.level == Level::Element { String::new() } else { format!(" per {}", array.level.noun()) };
                write!(f, "\n    {:<12} {}{level}", array.name, array.format)?;
            }
            if let count @ 1.. = self.products(variant).count() {
                let symmetric = self.products(variant).filter(|product| product.is_mirrored).count();
                write!(f, "\n    products     {count}, of which {symmetric} are symmetric")?;
            }
            for (n, pass) in self.passes().enumerate() {
                for code in pass[variant].iter().filter(|code| !code.seldom) {
                    write!(f, "\n    pass {:<7} {}", n + 1, self.describe(variant, code))?;
                }
            }
        }
        Ok(())
    }
}
