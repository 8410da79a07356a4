//! The reference evaluator: the IR's meaning, spelled as plainly as it can be.
//!
//! It evaluates the checked program node by node, on whole tensors. It knows nothing of the planner,
//! of pieces or of tiles, so it can judge all of them.

use std::borrow::Cow;
use std::iter::repeat_n;

use super::view::View;
use super::{Exchange, Executor, cpu};
use crate::Result;
use crate::compiler::back::abi::Frame;
use crate::compiler::front::Tensor;
use crate::compiler::ir::{Array, Cover, Id, Level, Op, Place, Prim, Program, noise, split_factor};
use crate::runtime::device::Stream;
use crate::runtime::device::isa::Isa;

pub struct Reference {
    program: Program,
    tensors: Vec<Tensor>,
    /// Whether elements are computed in f32, as on the back ends, instead of in f64.
    single: bool,
}

/// For each node, for each tensor, for each item, a value. A run-level node has them under tensor 0.
struct Values<'a> {
    reference: &'a Reference,
    view: View<'a>,
    nodes: Vec<Vec<Vec<f64>>>,
}

impl Reference {
    pub fn new(program: &Program, tensors: &[Tensor], single: bool) -> Self {
        Self { program: program.clone(), tensors: tensors.to_vec(), single }
    }

    /// The tensors that a node has values for.
    fn tensors_of(&self, id: Id) -> impl Iterator<Item = usize> {
        let variant = self.program.graph[id].variant;
        (0..self.tensors.len())
            .filter(move |&tensor| variant.map_or(tensor == 0, |v| self.tensors[tensor].variant == v))
    }

    fn array(&self, tensor: usize, array: usize) -> &Array {
        &self.program.variants[self.tensors[tensor].variant].arrays[array]
    }
}

impl Values<'_> {
    /// A node's value for each of a tensor's `count` items, which may be finer than its own.
    fn spread(&self, id: Id, tensor: usize, count: usize) -> Cow<'_, [f64]> {
        let values =
            &self.nodes[id.index()][if self.reference.program.graph[id].variant.is_some() { tensor } else { 0 }];
        if values.len() == count {
            return values.into();
        }
        values.iter().flat_map(|&value| repeat_n(value, count / values.len())).collect()
    }

    /// The value of a node of tensor level or above.
    fn at(&self, id: Id, tensor: usize) -> f64 {
        self.spread(id, tensor, 1)[0]
    }

    fn evaluate(&self, id: Id, tensor: usize) -> Vec<f64> {
        let Reference { program, tensors, single } = self.reference;
        let node = &program.graph[id];
        let count = tensors[tensor].items(node.level);
        let each = |value: &dyn Fn(usize) -> f64| (0..count).map(value).collect();
        match &node.op {
            Op::Const(bits) => vec![f64::from_bits(*bits)],
            Op::Input(input) => vec![self.view.input(tensor, *input)],
            Op::Read(Place::Array(Array::GRAD)) if !self.view.is_active(tensor) => vec![0.0; count],
            Op::Read(Place::Array(array)) if node.level == Level::Element => {
                let (format, parts) = (self.reference.array(tensor, *array).format, self.view.parts(tensor, *array));
                // SAFETY: these are the array's parts, with the tensor's own shape.
                let values =
                    unsafe { cpu::decode_all(Isa::PORTABLE, format, parts, count, tensors[tensor].items(Level::Row)) };
                values.into_iter().map(f64::from).collect()
            }
            // SAFETY: the item exists, and there is one thread.
            Op::Read(place) => each(&|index| unsafe { self.view.read(*place, tensor, index) }),
            Op::Apply(prim, operands) => {
                let values: Vec<_> = operands.iter().map(|&id| self.spread(id, tensor, count)).collect();
                let [a, b, c] = [0, 1, 2].map(|n| &values.get(n).unwrap_or(&values[0])[..]);
                let has_factor = matches!(prim, Prim::Mul | Prim::Fma) && program.graph[operands[1]].level < node.level;
                if *single && node.level == Level::Element && has_factor {
                    each(&|n| {
                        let [shift, rest] = split_factor(b[n]);
                        prim.f32(a[n] as f32 * shift, rest, c[n] as f32).into()
                    })
                } else if *single && node.level == Level::Element {
                    (0..count).map(|n| prim.f32(a[n] as f32, b[n] as f32, c[n] as f32).into()).collect()
                } else {
                    (0..count).map(|n| prim.f64(a[n], b[n], c[n])).collect()
                }
            }
            Op::Noise(key) => {
                let key = self.at(*key, tensor) as u32;
                each(&|index| f64::from(noise(key, index as u32)) / 16_777_216.0)
            }
            Op::Reduce(_, operand, Cover::Active)
                if program.graph[*operand].level == Level::Element && !self.view.is_active(tensor) =>
            {
                vec![0.0; count]
            }
            Op::Reduce(kind, operand, _) => each(&|index| {
                let values = &self.nodes[operand.index()][tensor];
                let length = values.len() / count;
                values[index * length..][..length].iter().fold(0.0, |result, &value| kind.step(result, value))
            }),
            Op::Total(kind, operands) => {
                let values = tensors.iter().enumerate().map(|(n, tensor)| self.at(operands[tensor.variant], n));
                vec![values.fold(0.0, |result, value| kind.step(result, value))]
            }
            Op::Write(_, operands) => self.spread(operands[0], tensor, count).into_owned(),
            op @ (Op::Keep(_) | Op::Fold(..) | Op::Share(..) | Op::Post(..) | Op::Collect(_)) => {
                unreachable!("{op:?} is not in a fused program")
            }
        }
    }
}

impl Executor for Reference {
    unsafe fn run(&mut self, frame: &Frame, grads: &[u64], _: Stream, _: Exchange<'_>) -> Result<u64> {
        let (graph, variants) = (&self.program.graph, &self.program.variants);
        let arrays = variants.iter().map(|variant| variant.arrays.len()).max().unwrap_or(0);
        // SAFETY: the caller's promise. A fused plan has no arrays but the program's.
        let view = unsafe { View::new(frame, grads, arrays, self.program.variables.len()) };
        // SAFETY: there is one thread.
        unsafe { view.keep_history() };
        let mut values =
            Values { reference: self, view, nodes: vec![vec![vec![]; self.tensors.len()]; graph.ids().len()] };
        let live = graph.ancestors(self.program.outputs(), |_| true);
        for &id in &live {
            for tensor in self.tensors_of(id) {
                values.nodes[id.index()][tensor] = values.evaluate(id, tensor);
            }
        }

        for &id in &live {
            let Op::Write(place, _) = graph[id].op else { continue };
            for tensor in self.tensors_of(id) {
                for (index, &value) in values.nodes[id.index()][tensor].iter().enumerate() {
                    // SAFETY: the item exists, and there is one thread.
                    unsafe { view.write(place, tensor, index, value) };
                }
            }
        }
        for (n, tensor) in self.tensors.iter().enumerate() {
            let updates = variants[tensor.variant].updates.iter().filter(|update| values.at(update.guard, n) != 0.0);
            for (update, store) in updates.flat_map(|update| update.stores.iter().map(move |store| (update, store))) {
                let count = tensor.items(Level::Element);
                let new: Vec<f32> = values.spread(store.value, n, count).iter().map(|&value| value as f32).collect();
                let key = store.key.map_or(0, |key| values.at(key, n) as u32);
                let (format, parts) = (self.array(n, store.array).format, view.parts(n, store.array));
                // SAFETY: these are the array's parts, with the tensor's own shape.
                unsafe { cpu::encode_all(Isa::PORTABLE, format, parts, &new, tensor.items(Level::Row), key) };
                if let Some(watch) = update.watch.filter(|watch| values.at(watch.earlier, n) == 0.0) {
                    let is_finite = new.iter().all(|value| value.abs() <= store.limit(format));
                    if !is_finite || values.spread(watch.sound, n, count).contains(&0.0) {
                        view.diverge(n);
                    }
                }
            }
        }
        Ok(view.news())
    }
}
