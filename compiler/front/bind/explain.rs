//! The list of parameters in `explain`, in which the layers of a deep model share their lines.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;

use super::Binding;
use super::spec::ParamSpec;
use crate::compiler::front::config::tables::View;

/// Fewer equal lines than this are left apart.
const MIN_GROUP: usize = 3;

/// A name, cut wherever digits start or end.
fn segments(name: &str) -> Vec<&str> {
    let mut rest = name;
    let lengths = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).map(<[u8]>::len);
    let next = |length| {
        let segment;
        (segment, rest) = rest.split_at(length);
        segment
    };
    lengths.map(next).collect()
}

fn number(segment: &str) -> Option<u64> {
    segment.parse().ok().filter(|number: &u64| number.to_string() == segment)
}

/// Names that differ only in their numbers, as one: `h.{0-5,7}.weight`.
fn merged(names: &[Vec<&str>]) -> String {
    let segment = |(at, first): (usize, &&str)| {
        let numbers: Vec<u64> =
            names.iter().filter_map(|name| number(name[at])).collect::<BTreeSet<_>>().into_iter().collect();
        let run = |run: &[u64]| {
            if run.len() == 1 { run[0].to_string() } else { format!("{}-{}", run[0], run[run.len() - 1]) }
        };
        let runs: Vec<String> = numbers.chunk_by(|a, b| a + 1 == *b).map(run).collect();
        if numbers.len() > 1 { format!("{{{}}}", runs.join(",")) } else { (*first).to_owned() }
    };
    names[0].iter().enumerate().map(segment).collect()
}

impl Binding {
    /// Each parameter's plan, counted from 1, and its block and settings.
    pub fn explain(&self, specs: &[ParamSpec]) -> String {
        let labels: Vec<String> = specs.iter().enumerate().map(|(position, spec)| spec.label(position)).collect();
        let (mut groups, mut known) = (Vec::<(String, Vec<Vec<&str>>)>::new(), HashMap::new());
        let settings = |choice: &super::Choice| {
            let view = if choice.view == View::Stack { ", view stack" } else { "" };
            let clip = if choice.is_clipped { "" } else { ", not clipped" };
            format!("block {}{view}{clip}, lr_scale {}, {}", choice.block.0, choice.lr_scale, choice.bound.to_json())
        };
        let settings: Vec<String> = self.choices.iter().map(settings).collect();
        let mut trained = self.tensors.iter().peekable();
        for (position, (spec, label)) in specs.iter().zip(&labels).enumerate() {
            let got = trained.next_if(|tensor| tensor.position == position).map_or("frozen".to_owned(), |tensor| {
                format!("{}, plan {}", settings[tensor.choice], tensor.variant + 1)
            });
            let (line, name) = (format!("{:?} {}: {got}", spec.shape, spec.dtype), segments(label));
            let pattern: Vec<_> = name.iter().map(|&segment| number(segment).is_none().then_some(segment)).collect();
            let group = *known.entry((line.clone(), pattern)).or_insert(groups.len());
            if group == groups.len() {
                groups.push((line, vec![]));
            }
            groups[group].1.push(name);
        }
        let mut text = "parameters:".to_owned();
        for (line, names) in groups {
            if names.len() >= MIN_GROUP {
                let _ = write!(text, "\n  {} x {} {line}", names.len(), merged(&names));
            } else {
                names.iter().for_each(|name| _ = write!(text, "\n  {} {line}", name.concat()));
            }
        }
        text
    }
}
