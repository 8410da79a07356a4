//! A tensor's blocks, rows and columns, and the values that it has at each level.

use std::collections::HashMap;
use std::rc::Rc;

use recipe::internal::front::ast::{Expr, Rule};

use super::arithmetic::{Number, Operand, Precision};

/// How many values of something there are, from the fewest. Neither of a row and a column holds the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Run,
    Tensor,
    /// Two rows, unless the group lists others.
    Block,
    Row,
    Column,
    Element,
}

impl Level {
    /// That of an operation on values of both.
    pub fn with(self, other: Self) -> Self {
        if (self.min(other), self.max(other)) == (Self::Row, Self::Column) { Self::Element } else { self.max(other) }
    }
}

/// One of a matrix's sizes.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Rows,
    Columns,
    Short,
    Long,
}

/// A value in one tensor. A run-level one is repeated in each. Elements come block by block, and row by row.
#[derive(Clone)]
pub struct Value {
    pub level: Level,
    pub items: Vec<Number>,
    pub sides: [Side; 2],
}

impl Value {
    pub const OWN: [Side; 2] = [Side::Rows, Side::Columns];

    pub fn one(level: Level, item: Number) -> Self {
        Self { level, items: vec![item], sides: Self::OWN }
    }

    pub fn of(level: Level, values: &[f32]) -> Self {
        Self { level, items: values.iter().map(|&value| f64::from(value).into()).collect(), sides: Self::OWN }
    }
}

/// Where an item lies, or starts.
#[derive(Clone, Copy, Default)]
pub struct Place {
    block: usize,
    /// Counted over all blocks, as is the element.
    row: usize,
    column: usize,
    element: usize,
}

/// A tensor, as a rule sees it.
#[derive(Clone, Default)]
pub struct Tensor {
    /// The rows of each block. Where a block is a row or an element, the whole tensor counts as one here.
    pub blocks: Vec<usize>,
    pub columns: usize,
    pub is_matrix: bool,
    pub block: Option<Level>,
    pub has_gradient: bool,
    pub names: HashMap<String, Value>,
    /// What the last step left of the state. State that is not here takes its start value.
    pub state: HashMap<String, Value>,
    /// The rule that is running, and the tables that a function has been passed.
    pub rule: Option<Rc<Rule>>,
    pub tables: HashMap<String, Rc<Vec<Vec<Expr>>>>,
}

impl Tensor {
    /// `rows` are those of the blocks in turn, if the block is [`Level::Block`].
    pub fn new(shape: &[usize], block: Level, rows: &[usize], is_stack: bool) -> Self {
        let (elements, is_matrix) = (shape.iter().product::<usize>(), shape.len() > 1);
        let columns = match shape {
            [_, .., last] if is_stack => *last,
            [first, _, ..] => elements / first,
            _ => elements,
        };
        let blocks = match block {
            Level::Block if is_matrix => rows.repeat(elements / columns / rows.iter().sum::<usize>()),
            _ => vec![elements / columns],
        };
        Self { blocks, columns, is_matrix, block: Some(block), has_gradient: true, ..Self::default() }
    }

    pub fn level(&self, word: Option<&str>) -> Level {
        match word {
            Some("run" | "all") => Level::Run,
            Some("tensor") => Level::Tensor,
            Some("block") => self.block.unwrap(),
            Some("row") => Level::Row,
            Some("column") if self.is_matrix && self.block <= Some(Level::Block) => Level::Column,
            _ => Level::Element,
        }
    }

    /// `rows`, `columns`, `numel` or `is_matrix`.
    pub fn size(&self, name: &str) -> Value {
        let size = |&rows: &usize| match (name, self.block.unwrap()) {
            ("is_matrix", _) => Number::constant(self.is_matrix.into()),
            ("numel", _) => ((self.blocks.iter().sum::<usize>() * self.columns) as f64).into(),
            ("rows", Level::Row) | ("rows" | "columns", Level::Element) => Number::constant(1.0),
            ("rows", _) => (rows as f64).into(),
            ("columns", _) => (self.columns as f64).into(),
            _ => panic!("the interpreter has no `{name}`"),
        };
        match self.block {
            Some(Level::Block) if matches!(name, "rows" | "columns") => {
                Value { level: Level::Block, items: self.blocks.iter().map(size).collect(), sides: Value::OWN }
            }
            _ => Value::one(Level::Tensor, size(&self.blocks[0])),
        }
    }

    /// The rows and columns of a matrix in each block.
    pub fn sizes(&self, sides: [Side; 2]) -> impl Iterator<Item = [usize; 2]> {
        self.blocks.iter().map(move |&rows| {
            sides.map(|side| [rows, self.columns, rows.min(self.columns), rows.max(self.columns)][side as usize])
        })
    }

    /// Those of a level's items, in order.
    pub fn places(&self, level: Level, sides: [Side; 2]) -> Vec<Place> {
        let (mut places, mut first) = (vec![], 0);
        for (block, [rows, columns]) in self.sizes(sides).enumerate() {
            let [down, across] = [(Level::Row, rows), (Level::Column, columns)]
                .map(|(own, size)| if level.with(own) == level { size } else { 1 });
            for n in 0..down * across {
                places.push(Place { block, row: first + n / across, column: n % across, element: places.len() });
            }
            first += rows;
        }
        places.truncate(if level <= Level::Tensor { 1 } else { usize::MAX });
        places
    }

    /// The item of a level that holds a place.
    pub fn index(&self, level: Level, place: Place) -> usize {
        match level {
            Level::Run | Level::Tensor => 0,
            Level::Block => place.block,
            Level::Row => place.row,
            Level::Column => place.block * self.columns + place.column,
            Level::Element => place.element,
        }
    }

    /// Applies a function item by item, at the finest level of its operands.
    pub fn call(&self, name: &str, operands: &[&Value]) -> Value {
        let level = operands.iter().map(|operand| operand.level).reduce(Level::with).unwrap();
        let sides =
            operands.iter().find(|operand| operand.level == Level::Element).map_or(Value::OWN, |operand| operand.sides);
        // Elements take a column's value as they take one of their own.
        let own =
            |&value: &&Value| if value.level == Level::Column { self.repeated(value, level) } else { value.clone() };
        let (operands, precision): (Vec<Value>, _) =
            (operands.iter().map(own).collect(), Precision { is_f32: level == Level::Element });
        let item = |place| {
            let at = |value: &Value| Operand(value.items[self.index(value.level, place)], value.level < level);
            precision.call(name, &operands.iter().map(at).collect::<Vec<_>>())
        };
        Value { level, items: self.places(level, sides).into_iter().map(item).collect(), sides }
    }

    pub fn repeated(&self, value: &Value, level: Level) -> Value {
        let item = |place| {
            let item = value.items[self.index(value.level, place)];
            if level == Level::Element { item.with(item.range.rounded()) } else { item }
        };
        Value { level, items: self.places(level, Value::OWN).into_iter().map(item).collect(), sides: Value::OWN }
    }
}
