//! The safe interface, and its misuse.

use half::{bf16, f16};
use recipe::{DType, ErrorKind, Param, ParamSpec, RawParam};

use crate::harness::*;

on_every_backend!(
    buffers_can_change_from_step_to_step,
    slices_are_for_the_cpu,
    a_step_on_the_wrong_tensors_changes_nothing,
    a_buffer_checks_its_type_and_length,
    a_model_must_have_something_to_train,
);

fn buffers_can_change_from_step_to_step(on: Backend) {
    let (device, mut model) = (on.device(), on.model(&rule("sgd", "optimizer.lr=1"), &vectors(&[2])));
    let mut weights = [[1.0_f32, 2.0], [10.0, 20.0]].map(|values| device.upload(&values).unwrap());
    let grads = [[3.0_f32, 4.0], [6.0, 8.0]].map(|values| device.upload(&values).unwrap());
    for (weight, grad) in [(0, 0), (1, 1), (0, 1)] {
        model.optimizer().step(&mut [Param::buffers(&mut weights[weight], Some(&grads[grad]))]).unwrap();
    }
    assert_eq!(weights.map(|buffer| buffer.read::<f32>().unwrap()), [[-8.0, -10.0], [4.0, 12.0]]);
    assert_eq!(model.stats().grad_norm, 10.0);
}

fn slices_are_for_the_cpu(on: Backend) {
    let mut optimizer = on.builder(&rule("sgd", "optimizer.lr=1")).build(&vectors(&[2])).unwrap();
    let mut weights = [1.0_f32; 3];
    let result = optimizer.step(&mut [Param::slices(&mut weights[1..], Some(&[3.0_f32, 4.0]))]);
    if on.is_cuda() {
        refused(result, ErrorKind::Parameter, &["`a` is on cpu", "cuda:0"]);
    } else {
        assert_eq!((result, weights), (Ok(()), [1.0, -2.0, -3.0]));
    }
}

fn a_step_on_the_wrong_tensors_changes_nothing(on: Backend) {
    let (device, mut model) = (on.device(), on.model(&rule("adam", ""), &vectors(&[2, 2])));
    let before = model.everything();
    let [mut first, mut second, grad] = [(); 3].map(|()| device.upload(&[1.0_f32; 2]).unwrap());
    let (mut long, mut narrow) = (device.zeros(DType::F32, 3).unwrap(), device.zeros(DType::F16, 2).unwrap());
    let optimizer = model.optimizer();
    let mut wrong = |second: Option<Param<'_>>, words| {
        let mut params: Vec<_> = [Param::buffers(&mut first, Some(&grad))].into_iter().chain(second).collect();
        refused(optimizer.step(&mut params), ErrorKind::Parameter, &[words]);
    };
    wrong(None, "given 1 parameters");
    wrong(Some(Param::buffers(&mut long, None)), "the parameter `b` has 3 fp32");
    wrong(Some(Param::buffers(&mut narrow, None)), "the parameter `b` has 2 fp16");
    wrong(Some(Param::buffers(&mut second, Some(&long))), "the gradient of `b` has 3 fp32");
    wrong(Some(Param::buffers(&mut second, Some(&narrow))), "the gradient of `b` has 2 fp16");
    for (value, grad) in [(0, None), (long.address() + 2, None), (second.address(), Some(long.address() + 1))] {
        let params = [RawParam::new(first.address(), None), RawParam::new(value, grad)];
        // SAFETY: null and misaligned addresses are refused before they are used.
        refused(unsafe { optimizer.step_raw(&params, 0) }, ErrorKind::Parameter, &["`b`"]);
    }
    refused(optimizer.master_weights("a", &[f16::ONE; 2]), ErrorKind::Parameter, &["fp16"]);
    refused(optimizer.master_weights("a", &[1.0_f32; 1]), ErrorKind::Parameter, &["2 fp32"]);
    assert_eq!(first.read::<f32>().unwrap(), [1.0; 2]);
    model.everything().assert_same(&before);
}

fn a_buffer_checks_its_type_and_length(on: Backend) {
    let device = on.device();
    let mut buffer = device.zeros(DType::F16, 2).unwrap();
    refused(buffer.write(&[f16::ONE; 3]), ErrorKind::Parameter, &["not 3 fp16"]);
    refused(buffer.write(&[bf16::ONE; 2]), ErrorKind::Parameter, &["not 2 bf16"]);
    refused(buffer.read::<f32>(), ErrorKind::Parameter, &["fp32"]);
    assert_eq!(buffer.read::<f16>().unwrap(), [f16::ZERO; 2]);
    assert_eq!(device.upload::<f32>(&[]).unwrap().read::<f32>().unwrap(), [0.0; 0]);
    refused(device.zeros(DType::F32, usize::MAX), ErrorKind::Device, &["bytes"]);
}

fn a_model_must_have_something_to_train(on: Backend) {
    let frozen = rule("adam", r#"group=[{match="*",frozen=true}]"#);
    let build = |specs: &[ParamSpec]| on.builder(&frozen).build(specs);
    refused(build(&[]), ErrorKind::Parameter, &["no trainable parameter", "none was given"]);
    refused(build(&vectors(&[1])), ErrorKind::Parameter, &["no trainable parameter", "freeze"]);
    refused(build(&[ParamSpec::new("", &[1], DType::F32)]), ErrorKind::Recipe, &["`match` needs names"]);
    refused(build(&tensors(DType::F32, &[&[usize::MAX, 2]])), ErrorKind::Parameter, &["`a` has the shape"]);
}
