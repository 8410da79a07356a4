//! The functions and operators that take each block as a matrix. Unlike the compiler, this moves every element.

use super::arithmetic::{Number, dot};
use super::tensor::{Level, Side, Tensor, Value};

/// One block's elements.
#[derive(Clone, Copy)]
struct Matrix<'a> {
    items: &'a [Number],
    size: [usize; 2],
}

impl Matrix<'_> {
    fn at(self, row: usize, column: usize) -> Number {
        self.items[row * self.size[1] + column]
    }
}

fn blocks<'a>(value: &'a Value, tensor: &Tensor) -> Vec<Matrix<'a>> {
    let mut rest = &value.items[..];
    tensor.sizes(value.sides).map(|size| Matrix { items: rest.split_off(..size[0] * size[1]).unwrap(), size }).collect()
}

/// The result, if the name is one of them.
pub fn call(name: &str, operands: &[&Value], tensor: &Tensor) -> Option<Value> {
    let [down, across] = operands[0].sides;
    let sides = match name {
        "@" => [down, operands[1].sides[1]],
        "'" => [across, down],
        "wide" => [Side::Short, Side::Long],
        "unwide" => Value::OWN,
        "eye" | "sym" => [down, across],
        _ => return None,
    };
    let (left, right, mut items) = (blocks(operands[0], tensor), blocks(operands[operands.len() - 1], tensor), vec![]);
    for (block, [rows, columns]) in tensor.sizes(sides).enumerate() {
        let (a, b, is_tall) = (left[block], right[block], tensor.blocks[block] > tensor.columns);
        items.extend((0..rows * columns).map(|n| (n / columns, n % columns)).map(|(i, j)| match name {
            "@" => dot(&(0..a.size[1]).map(|k| [a.at(i, k), b.at(k, j)]).collect::<Vec<_>>()),
            "eye" => f64::from(i == j).into(),
            "sym" => a.at(i.max(j), i.min(j)),
            _ if name == "'" || is_tall => a.at(j, i),
            _ => a.at(i, j),
        }));
    }
    Some(Value { level: Level::Element, items, sides })
}
