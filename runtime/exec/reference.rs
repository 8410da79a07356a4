//! The reference evaluator: the IR's meaning, spelled as plainly as it can be.
//!
//! It evaluates the checked program node by node, on whole tensors. It knows nothing of the planner,
//! of pieces or of tiles, so it can judge all of them.

use std::borrow::Cow;

use super::view::View;
use super::{Exchange, Executor, cpu};
use crate::Result;
use crate::compiler::back::abi::Frame;
use crate::compiler::front::Tensor;
use crate::compiler::ir::{Array, Cover, Domain, Id, Level, MatrixOp, Op, Place, Prim, Program, noise, split_factor};
use crate::runtime::device::Stream;
use crate::runtime::device::isa::Isa;

pub struct Reference {
    program: Program,
    tensors: Vec<Tensor>,
    /// The most arrays that a tensor has in the workspace.
    arrays: usize,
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
    pub fn new(program: &Program, tensors: &[Tensor], arrays: usize, single: bool) -> Self {
        Self { program: program.clone(), tensors: tensors.to_vec(), arrays, single }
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

/// A level, and at element level the domain.
type Items = (Level, Domain);

/// The rows and columns of a domain in each block.
fn sizes(tensor: &Tensor, domain: Domain) -> impl Iterator<Item = [usize; 2]> {
    tensor.blocks().map(move |rows| domain.size([rows.len(), tensor.spec.row_length()]))
}

fn count(tensor: &Tensor, (level, domain): Items) -> usize {
    if domain == Domain::Block {
        tensor.items(level)
    } else {
        sizes(tensor, domain).map(|[rows, columns]| rows * columns).sum()
    }
}

/// For each item, the one of a coarser level that holds it.
fn parents(tensor: &Tensor, items @ (level, domain): Items, coarse: Level) -> Vec<usize> {
    if coarse <= Level::Tensor {
        return vec![0; count(tensor, items)];
    }
    let (mut parents, mut first_row) = (Vec::new(), 0);
    for (block, [rows, columns]) in sizes(tensor, domain).enumerate() {
        let down = if level == Level::Column { 1 } else { rows };
        let across = if level == Level::Row { 1 } else { columns };
        parents.extend((0..down * across).map(|n| match coarse {
            Level::Row => first_row + n / across,
            Level::Column => block * columns + n % across,
            _ => block,
        }));
        first_row += rows;
    }
    parents
}

impl Values<'_> {
    /// A node's value for each of some items, which may be finer than its own.
    fn spread(&self, id: Id, tensor: usize, items: Items) -> Cow<'_, [f64]> {
        let (node, of) = (&self.reference.program.graph[id], &self.reference.tensors[tensor]);
        let values = &self.nodes[id.index()][if node.variant.is_some() { tensor } else { 0 }];
        match node.level {
            level if level == items.0 => values.into(),
            level if level <= Level::Tensor => vec![values[0]; count(of, items)].into(),
            level => parents(of, items, level).into_iter().map(|parent| values[parent]).collect(),
        }
    }

    fn rounded(&self, value: f64) -> f64 {
        if self.reference.single { (value as f32).into() } else { value }
    }

    /// A matrix operation on each of a tensor's blocks.
    fn matrices(&self, op: MatrixOp, operands: &[Id], tensor: usize, domain: Domain) -> Vec<f64> {
        let Reference { program, tensors, single, .. } = self.reference;
        let mut rest: Vec<&[f64]> = operands.iter().map(|id| &self.nodes[id.index()][tensor][..]).collect();
        let mut results = Vec::new();
        for block in sizes(&tensors[tensor], Domain::Block) {
            let lengths = operands.iter().map(|&id| program.graph.domain(id).size(block).iter().product());
            let own: Vec<&[f64]> =
                rest.iter_mut().zip(lengths).filter_map(|(rest, length)| rest.split_off(..length)).collect();
            let (first, [rows, columns]) = (results.len(), domain.size(block));
            let MatrixOp::Product(product) = op else {
                results.extend((0..rows * columns).map(|n| (n / columns, n % columns)).map(|(i, j)| match op {
                    MatrixOp::Transpose => own[0][j * columns + i],
                    MatrixOp::Mirror => own[0][i.max(j) * columns + i.min(j)],
                    _ => f64::from(i == j),
                }));
                continue;
            };
            let ([a, b, out], [m, depth, n]) = (product.strides(block), product.dims.map(|dim| dim.of(block)));
            results.resize(first + rows * columns, 0.0);
            for (i, j) in (0..m).flat_map(|i| (0..n).map(move |j| (i, j))) {
                let order = (0..depth.next_multiple_of(2)).map(|k| k ^ 1).filter(|&k| k < depth);
                let terms = order.map(|k| (own[0][i * a[0] + k * a[1]], own[1][k * b[0] + j * b[1]]));
                results[first + i * out[0] + j * out[1]] = match single {
                    true => terms.fold(0.0, |sum, (x, y)| (x as f32).mul_add(y as f32, sum)).into(),
                    false => terms.map(|(x, y)| x * y).sum(),
                };
            }
        }
        results
    }

    /// The value of a node of tensor level or above.
    fn at(&self, id: Id, tensor: usize) -> f64 {
        self.spread(id, tensor, (Level::Tensor, Domain::Block))[0]
    }

    fn evaluate(&self, id: Id, tensor: usize) -> Vec<f64> {
        let Reference { program, tensors, single, .. } = self.reference;
        let node = &program.graph[id];
        let items = (node.level, program.graph.domain(id));
        let count = count(&tensors[tensor], items);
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
                let values: Vec<_> = operands.iter().map(|&id| self.spread(id, tensor, items)).collect();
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
            &Op::Reduce(kind, operand, _) => {
                let (mut results, from) =
                    (vec![0.0; count], (program.graph[operand].level, program.graph.domain(operand)));
                for (parent, &value) in
                    parents(&tensors[tensor], from, node.level).into_iter().zip(&self.nodes[operand.index()][tensor])
                {
                    results[parent] = kind.step(results[parent], value);
                }
                results
            }
            Op::Total(kind, operands) => {
                let values = tensors.iter().enumerate().map(|(n, tensor)| self.at(operands[tensor.variant], n));
                vec![values.fold(0.0, |result, value| kind.step(result, value))]
            }
            Op::Write(_, operands) => self.spread(operands[0], tensor, items).into_owned(),
            Op::Spread(_, operand) => {
                self.spread(*operand, tensor, items).iter().map(|&value| self.rounded(value)).collect()
            }
            Op::Size(dim) => {
                let sizes = sizes(&tensors[tensor], Domain::Block).map(|size| dim.of(size) as f64);
                sizes.chain([0.0]).take(count).collect()
            }
            Op::Matrix(op, _, operands) => self.matrices(*op, operands, tensor, items.1),
            op @ (Op::Keep(_)
            | Op::Fold(..)
            | Op::ColumnFold(..)
            | Op::Pack(..)
            | Op::Share(..)
            | Op::Post(..)
            | Op::Collect(_)) => {
                unreachable!("{op:?} is not in a fused program")
            }
        }
    }
}

impl Executor for Reference {
    unsafe fn run(&mut self, frame: &Frame, grads: &[u64], _: Stream, _: Exchange<'_>) -> Result<u64> {
        let (graph, variants) = (&self.program.graph, &self.program.variants);
        // SAFETY: the caller's promise.
        let view = unsafe { View::new(frame, grads, self.arrays, self.program.variables.len()) };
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
                let elements = (Level::Element, Domain::Block);
                let new: Vec<f32> = values.spread(store.value, n, elements).iter().map(|&value| value as f32).collect();
                let key = store.key.map_or(0, |key| values.at(key, n) as u32);
                let (format, parts) = (self.array(n, store.array).format, view.parts(n, store.array));
                // SAFETY: these are the array's parts, with the tensor's own shape.
                unsafe { cpu::encode_all(Isa::PORTABLE, format, parts, &new, tensor.items(Level::Row), key) };
                if let Some(watch) = update.watch.filter(|watch| values.at(watch.earlier, n) == 0.0) {
                    let is_finite = new.iter().all(|value| value.abs() <= store.limit(format));
                    if !is_finite || values.spread(watch.sound, n, elements).contains(&0.0) {
                        view.diverge(n);
                    }
                }
            }
        }
        Ok(view.news())
    }
}
