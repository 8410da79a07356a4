//! The checkpoint's file.

use std::collections::{BTreeMap, HashMap};

use half::f16;
use recipe::internal::files::hex;
use recipe::{Checkpoint, ErrorKind};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::harness::*;

/// Writes a file as another program would, from the documented format.
fn rewritten(checkpoint: &Checkpoint, format: u32, changes: &[(&str, &[u8])]) -> Vec<u8> {
    let file = saved(checkpoint);
    let (_, table) = SafeTensors::read_metadata(&file).unwrap();
    let mut header: Value = serde_json::from_str(&table.metadata().as_ref().unwrap()["recipe"]).unwrap();
    let mut views: BTreeMap<_, _> = SafeTensors::deserialize(&file).unwrap().tensors().into_iter().collect();
    for &(name, bytes) in changes {
        let view = views.get_mut(name).unwrap();
        *view = TensorView::new(view.dtype(), view.shape().to_vec(), bytes).unwrap();
    }
    let mut fields: Vec<Vec<u8>> = Vec::new();
    for (key, value) in header["metadata"].as_object().unwrap() {
        fields.extend([key.as_str().into(), value.as_str().unwrap().into()]);
    }
    for (name, view) in &views {
        let shape = view.shape().iter().flat_map(|&extent| (extent as u64).to_le_bytes()).collect();
        fields.extend([name.as_str().into(), view.dtype().to_string().into(), shape, view.data().into()]);
    }
    let framed: Vec<u8> =
        fields.iter().flat_map(|field| [&(field.len() as u64).to_le_bytes()[..], field].concat()).collect();
    (header["sha256"], header["format"]) = (hex(&Sha256::digest(framed)).into(), format.into());
    safetensors::serialize(views, Some(HashMap::from([("recipe".to_owned(), header.to_string())]))).unwrap()
}

/// A checkpoint with one of its f64 numbers changed.
pub fn with_number(checkpoint: &Checkpoint, name: &str, value: f64) -> Checkpoint {
    let is_count = name.starts_with("optimizer/state/") && name.ends_with("/step");
    let bytes = if is_count { (value as i64).to_le_bytes() } else { value.to_le_bytes() };
    loaded(&rewritten(checkpoint, 1, &[(name, &bytes)])).unwrap()
}

fn sample() -> Checkpoint {
    let mut checkpoint = Checkpoint::default();
    checkpoint.insert("weight", &[2, 1], &[f16::ONE, f16::MAX]).unwrap();
    checkpoint.set_metadata("epoch", "3");
    checkpoint
}

#[test]
fn tensors_and_strings_come_back() {
    let checkpoint = loaded(&saved(&sample())).unwrap();
    assert_eq!(checkpoint.get::<f16>("weight").unwrap(), (vec![2, 1], vec![f16::ONE, f16::MAX]));
    assert_eq!(checkpoint.metadata("epoch"), Some("3"));
    refused(checkpoint.get::<f32>("weight"), ErrorKind::Checkpoint, &["F16"]);
    refused(checkpoint.get::<f32>("bias"), ErrorKind::Checkpoint, &["`bias`"]);
    refused(sample().insert("bias", &[3], &[0.0_f32]), ErrorKind::Usage, &["[3]"]);
}

#[test]
fn no_damage_gives_other_values() {
    let file = saved(&sample());
    for at in 0..file.len() {
        refused(loaded(&file[..at]), ErrorKind::Checkpoint, &["damaged"]);
        for bit in [0, 1 + at % 7] {
            let mut flipped = file.clone();
            flipped[at] ^= 1 << bit;
            refused(loaded(&flipped), ErrorKind::Checkpoint, &[]);
        }
    }
    refused(loaded(&[&file[..], &[0]].concat()), ErrorKind::Checkpoint, &["after its last tensor"]);
}

#[test]
fn a_later_format_is_refused() {
    assert_eq!(loaded(&rewritten(&sample(), 1, &[])).unwrap(), sample());
    refused(loaded(&rewritten(&sample(), 999, &[])), ErrorKind::Checkpoint, &["format 999"]);
}

#[test]
fn a_count_that_is_none_is_refused() {
    let mut model = Backend::Cpu.model(&rule("adam", ""), &vectors(&[2]));
    let good = model.checkpoint();
    for (name, value) in [("run/step", 1e29), ("run/calls", f64::NAN), ("run/applied", 0.5), ("state/a/step", -1.0)] {
        let bad = with_number(&good, &format!("optimizer/{name}"), value);
        refused(model.optimizer().restore(&bad), ErrorKind::Checkpoint, &[name, "no count"]);
        assert_eq!(model.checkpoint(), good);
    }
}

#[test]
fn a_damaged_scale_is_refused() {
    let mut model = Backend::Cpu.model(&rule("adam", "scaler=true"), &vectors(&[2]));
    let good = model.checkpoint();
    for scale in [f64::NAN, -1.0, f64::INFINITY] {
        let bad = with_number(&good, "optimizer/run/scale", scale);
        refused(model.optimizer().restore(&bad), ErrorKind::Checkpoint, &["no loss scale"]);
        assert_eq!(model.checkpoint(), good);
    }
}

#[test]
fn a_missing_file_or_folder_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("absent/state");
    refused(Checkpoint::load(&path), ErrorKind::Io, &["absent"]);
    refused(sample().save(&path), ErrorKind::Io, &["absent"]);
}
