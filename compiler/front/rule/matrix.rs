//! The types of matrices, and the functions and operators that take a block as one.

use std::fmt;

use super::ast::Expr;
use super::expr::{RuleVariant, Scope, Typed};
use crate::Result;
use crate::compiler::front::text::limits;
use crate::compiler::front::text::span::Span;
use crate::compiler::ir::{DType, Dim, Domain, Graph, Id, Level, MatrixOp};

/// Those that take one operand. `@` takes two.
pub const FUNCTIONS: [&str; 6] = ["bf16", "fp16", "wide", "unwide", "eye", "sym"];

/// A value's sizes, and the type that a product takes it in. The sizes are symbols, so they are checked without a model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MatrixType {
    pub dims: [Dim; 2],
    pub dtype: DType,
}

impl MatrixType {
    /// That of `grad` and `param`, and of every value above element level.
    pub const BLOCK: Self = Self { dims: [Dim::Rows, Dim::Columns], dtype: DType::F32 };
    const WIDE: [Dim; 2] = [Dim::Short, Dim::Long];

    /// Whether it has the block's own rows and columns.
    pub fn is_block(self) -> bool {
        self.dims == Self::BLOCK.dims
    }

    /// The hint for a matrix that has to have them.
    pub fn hint(self) -> &'static str {
        match self.dims {
            Self::WIDE => "`unwide` undoes `wide`",
            [Dim::Columns, Dim::Rows] => "transpose it back with `'`",
            _ => "only a rows by columns matrix mixes with elements, rows and columns; others take a block's values",
        }
    }

    /// The type of an operation on each element of these values.
    pub fn common(operands: &[Expr], values: &[Typed], function: &Span) -> Result<Self> {
        let mut fine = values.iter().zip(operands).filter(|(value, _)| value.level > Level::Block);
        let Some((first, first_text)) = fine.next() else { return Ok(Self::BLOCK) };
        if let Some((other, text)) = fine.find(|(value, _)| value.matrix.dims != first.matrix.dims) {
            let [a, b] = [first_text, text].map(|operand| operand.span.text());
            let hint = if first.matrix.is_block() { other.matrix.hint() } else { first.matrix.hint() };
            return Err(function
                .error(format!("the sizes differ: `{a}` is {}, and `{b}` is {}", first.matrix, other.matrix), hint));
        }
        let is_choice = function.text() == "if" && values[1].matrix.dtype == values[2].matrix.dtype;
        Ok(Self { dims: first.matrix.dims, dtype: if is_choice { values[1].matrix.dtype } else { DType::F32 } })
    }
}

impl fmt::Display for MatrixType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} by {}", self.dims[0].noun(), self.dims[1].noun())
    }
}

/// Whether a name is one of this module's functions or operators.
pub fn is_call(name: &str) -> bool {
    FUNCTIONS.contains(&name) || name == "@" || name == "'"
}

/// A matrix's node, with a value for each element even if folding has left it coarser.
pub fn elements(graph: &mut Graph, variant: &RuleVariant, value: Typed) -> Id {
    graph.spread(variant.index, value.id, Domain::of(value.matrix.dims))
}

impl Scope<'_> {
    /// Checks and lowers one of those calls in one variant.
    pub(super) fn matrix_call(
        &self,
        graph: &mut Graph,
        variant: &RuleVariant,
        function: &Span,
        operands: &[Expr],
        values: &[Typed],
    ) -> Result<Typed> {
        let (name, x @ Typed { matrix: MatrixType { dims: [down, across], dtype }, .. }) = (function.text(), values[0]);
        let with = |id, dims, dtype| Typed { id, level: x.level, matrix: MatrixType { dims, dtype } };
        if let Some(dtype) = DType::ALL.into_iter().find(|dtype| dtype.to_string() == name) {
            return Ok(with(if self.casts { graph.cast(x.id, dtype) } else { x.id }, [down, across], dtype));
        }
        self.check_matrices(variant, function, operands, values)?;
        let needs = |what: &str, hint| {
            operands[0].span.error(format!("`{name}` takes a {what} matrix, and this is {}", x.matrix), hint)
        };
        let mut rearranged = |op| {
            let square = elements(graph, variant, x);
            with(graph.rearrange(variant.index, op, square), [down; 2], dtype)
        };
        match name {
            "@" => self.product(graph, variant, function, [x, values[1]]),
            "'" if down == across => Ok(rearranged(MatrixOp::Transpose)),
            "'" => Ok(with(x.id, [across, down], dtype)),
            "wide" if x.matrix.is_block() => Ok(with(x.id, MatrixType::WIDE, dtype)),
            "wide" => Err(needs("rows by columns", "call it once, on a value of the block's own elements")),
            "unwide" if x.matrix.dims == MatrixType::WIDE => Ok(with(x.id, MatrixType::BLOCK.dims, dtype)),
            "unwide" => Err(needs("short by long", "it undoes `wide`")),
            _ if down != across => Err(needs("square", "`x @ x'` is square")),
            "sym" => Ok(rearranged(MatrixOp::Mirror)),
            _ => Ok(with(graph.matrix(variant.index, MatrixOp::Identity(down), &[]), [down; 2], DType::F32)),
        }
    }

    fn check_matrices(
        &self,
        variant: &RuleVariant,
        function: &Span,
        operands: &[Expr],
        values: &[Typed],
    ) -> Result<()> {
        let name = function.text();
        if let Some((value, operand)) = values.iter().zip(operands).find(|(value, _)| value.level != Level::Element) {
            let message = format!("`{name}` takes a matrix, and this has one value per {}", value.level.noun());
            return Err(operand.span.error(message, "`*` multiplies a matrix by a coarser value"));
        }
        if variant.block > Level::Block {
            let message =
                format!("`{name}` takes a block as a matrix, and here a block is one {}", variant.block.noun());
            return Err(function.error(message, "give these parameters a larger `block`, or `view = \"flat\"`"));
        }
        Ok(())
    }

    fn product(&self, graph: &mut Graph, variant: &RuleVariant, at: &Span, sides: [Typed; 2]) -> Result<Typed> {
        if let Some(place) = self.without_products {
            let hint = "products run after the step has been judged, in the body of an optimizer";
            return Err(at.error(format!("{place} cannot have a matrix product"), hint));
        }
        let [a, b] = sides.map(|side| side.matrix);
        if a.dims[1] != b.dims[0] {
            let is_wide = |side: MatrixType| MatrixType::WIDE.contains(&side.dims[0]);
            let hint = if is_wide(a) == is_wide(b) {
                "transpose one, as in `x @ x'`"
            } else {
                "use `wide` on both or on neither"
            };
            return Err(at.error(format!("the inner sizes differ: this is {a} times {b}"), hint));
        }
        if a.dtype != b.dtype {
            let narrow = if a.dtype == DType::F32 { b.dtype } else { a.dtype };
            let message = format!("the types differ: this is {} times {}", a.dtype, b.dtype);
            return Err(at.error(message, format!("arithmetic gives fp32, so round both sides with `{narrow}(..)`")));
        }
        self.spent.products.set(self.spent.products.get() + 1);
        limits::PRODUCTS.check(self.spent.products.get().div_ceil(self.variants.len()), at)?;
        let (dims, dtype) = ([a.dims[0], a.dims[1], b.dims[1]], if self.casts { a.dtype } else { DType::F32 });
        let ids = sides.map(|side| elements(graph, variant, side));
        let id = graph.product(variant.index, dims, dtype, ids);
        Ok(Typed { id, level: Level::Element, matrix: MatrixType { dims: [dims[0], dims[2]], dtype: DType::F32 } })
    }
}
