//! The CPU back end: turns a loop into operations on whole tiles of elements.
//!
//! An interpreter pays for each operation with a trip through the first-level cache, so the shape that
//! nearly every update has, `base * a + addend`, is a single one. It rounds exactly as its parts would.
//! Master weights and bf16 state are also decoded and encoded within it, where that work hides behind the divisions.

use crate::compiler::ir::{Array, DType, Format, Prim, Reduction};
use crate::compiler::plan::{Arg, Instr, Location, Loop, Need, Partial, ScalarOperand, assign};

/// A register times one of the uniforms, which may be 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Term {
    /// The register.
    pub x: usize,
    /// The uniform.
    pub by: usize,
}

/// How an [`Addend`] is made of its terms.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    /// `a`
    Term,
    /// `a * b * by`
    Product,
    /// `a * min(b, plus) * by`
    CappedProduct,
    /// `a / (sqrt(b) + plus) * by`
    OverRoot,
    /// `sign(a) * by`
    Sign,
}

/// A small expression. Its shape says which fields count.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each shape's formula names the fields; `plus` and `by` are uniforms")]
pub struct Addend {
    pub shape: Shape,
    pub a: Term,
    pub b: Term,
    pub plus: usize,
    pub by: usize,
}

impl Addend {
    fn plain(term: Term) -> Self {
        Self { shape: Shape::Term, a: term, b: term, plus: term.by, by: term.by }
    }
}

/// An array that an operation decodes or encodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Access {
    /// The array.
    pub array: usize,
    /// Its format.
    pub format: Format,
    /// The key for its random bits, if it takes any.
    pub key: Option<usize>,
}

/// What an [`Addend`] is added to, in a fused multiply-add.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Base {
    /// Nothing.
    None,
    /// A term.
    Term(Term),
    /// The register that is being set, times a uniform.
    Own(usize),
    /// An encoded array, times a uniform. The sum also replaces the array.
    Stored(Access, FusedCodec, usize),
}

/// The formats that a blend can decode and encode by itself. Any other takes a load and a store.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "they are the formats of the same names")]
pub enum FusedCodec {
    Split16(DType),
    Split8(DType),
    StochasticBF16,
}

impl FusedCodec {
    fn of(format: Format) -> Option<Self> {
        match format {
            Format::Split16(dtype) => Some(Self::Split16(dtype)),
            Format::Split8(dtype) => Some(Self::Split8(dtype)),
            Format::Stochastic(DType::BF16) => Some(Self::StochasticBF16),
            Format::Plain(_) | Format::Stochastic(_) => None,
            Format::Int8 | Format::Root8 | Format::Fp8 | Format::UnsignedFp8 | Format::Int4 | Format::Root4 => None,
        }
    }
}

/// One operation on a tile. The first number is the register that it sets, which is none of its operands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TileOp {
    /// Decodes an array.
    Load(usize, Access),
    /// Numbers in `[0, 1)`, from a key.
    Noise(usize, usize),
    /// A primitive of registers. Operands that it lacks repeat the first.
    Apply(usize, Prim, [usize; 3]),
    /// A base plus an addend.
    Blend(usize, Base, Addend),
    /// The same, and notes a result that is not finite.
    CheckedBlend(usize, Base, Addend),
    /// Sets nothing, but notes a NaN in a register, or a magnitude above this.
    Check(usize, f32),
    /// Sets nothing, but adds a register to a numbered partial result's sum.
    Sum(usize, usize),
    /// Sets nothing, but takes a register into a partial result's squares and its largest magnitude.
    Norms(usize, usize),
    /// Sets nothing, but takes each element of a register into its column's entry in an array of partial results.
    Columns(usize, Reduction, usize),
    /// Sets nothing, but encodes a register.
    Store(usize, Access),
}

/// What a register is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Register {
    /// Room for a value.
    Value(Location),
    /// A uniform, repeated.
    Splat(usize),
}

/// A loop, for the CPU.
#[derive(Clone, Debug, PartialEq)]
pub struct TileProgram {
    /// The loop's uniforms, and then 1 and -0.
    pub uniforms: Vec<ScalarOperand>,
    /// The registers.
    pub registers: Vec<Register>,
    /// The operations.
    pub ops: Vec<TileOp>,
    /// The partial result that each of the loop's folds ends in.
    pub partials: Vec<usize>,
}

impl TileOp {
    /// Its first register, and then the others.
    fn registers(&mut self) -> Vec<&mut usize> {
        match self {
            Self::Load(x, _) | Self::Noise(x, _) | Self::Sum(x, _) | Self::Norms(x, _) => vec![x],
            Self::Store(x, _) | Self::Check(x, _) | Self::Columns(x, ..) => vec![x],
            Self::Apply(to, _, [a, b, c]) => vec![to, a, b, c],
            Self::Blend(to, base, addend) | Self::CheckedBlend(to, base, addend) => {
                let base = if let Base::Term(base) = base { Some(&mut base.x) } else { None };
                [to, &mut addend.a.x, &mut addend.b.x].into_iter().chain(base).collect()
            }
        }
    }
}

/// Chooses the operation for each instruction. Until registers are given out, one is the position of
/// an instruction, or the number of instructions plus that of a uniform.
struct Matcher<'a> {
    code: &'a Loop,
    arrays: &'a [Array],
    /// How many instructions, folds and stores use each instruction.
    users: Vec<usize>,
}

impl Matcher<'_> {
    fn one(&self) -> usize {
        self.code.uniforms.len()
    }

    fn access(&self, array: usize, key: Option<usize>) -> Access {
        Access { array, format: self.arrays[array].format, key }
    }

    fn operands(&self, value: usize, prim: Prim) -> Option<&[Arg]> {
        match &self.code.instrs[value].op {
            Instr::Apply(found, args) if *found == prim => Some(args),
            _ => None,
        }
    }

    /// A multiplication is cheaper than a load and a store, so it is repeated for each user.
    fn term(&self, value: usize) -> Term {
        match self.operands(value, Prim::Mul) {
            Some(&[Arg::Value(x), Arg::Uniform(by)]) => Term { x, by },
            _ => Term { x: value, by: self.one() },
        }
    }

    fn is(&self, uniform: usize, number: f64) -> bool {
        self.code.uniforms[uniform].op == ScalarOperand::Const(number)
    }

    /// The `x` of a value that is `(0 < x) - (x < 0)`.
    fn sign_of(&self, value: usize) -> Option<usize> {
        let &[Arg::Value(below), Arg::Uniform(by), Arg::Value(above)] = self.operands(value, Prim::Fma)? else {
            return None;
        };
        let &[Arg::Value(x), Arg::Uniform(zero)] = self.operands(below, Prim::Less)? else { return None };
        let is_mirrored = self.operands(above, Prim::Less)? == [Arg::Uniform(zero), Arg::Value(x)];
        (is_mirrored && self.is(zero, 0.0) && self.is(by, -1.0)).then_some(x)
    }

    /// A sign, a product or a quotient of terms, times a uniform.
    fn compound(&self, value: usize, by: usize) -> Option<Addend> {
        if let Some(a) = self.sign_of(value).map(|x| self.term(x)) {
            return Some(Addend { shape: Shape::Sign, a, b: a, plus: by, by });
        }
        if let Some(&[Arg::Value(a), Arg::Value(b)]) = self.operands(value, Prim::Mul) {
            for (a, capped) in [(a, b), (b, a)].into_iter().filter(|pair| self.users[pair.1] == 1) {
                if let Some(&[Arg::Value(b), Arg::Uniform(plus)]) = self.operands(capped, Prim::Min) {
                    return Some(Addend { shape: Shape::CappedProduct, a: self.term(a), b: self.term(b), plus, by });
                }
            }
            return Some(Addend { shape: Shape::Product, a: self.term(a), b: self.term(b), plus: by, by });
        }
        let &[Arg::Value(a), Arg::Value(divisor)] = self.operands(value, Prim::Div)? else { return None };
        let &[Arg::Value(root), Arg::Uniform(plus)] = self.operands(divisor, Prim::Add)? else { return None };
        let &[Arg::Value(b)] = self.operands(root, Prim::Sqrt)? else { return None };
        let unshared = self.users[divisor] == 1 && self.users[root] == 1;
        unshared.then(|| Addend { shape: Shape::OverRoot, a: self.term(a), b: self.term(b), plus, by })
    }

    fn addend(&self, term: Term) -> Addend {
        self.compound(term.x, term.by).filter(|_| self.users[term.x] == 1).unwrap_or(Addend::plain(term))
    }

    fn blend(&self, at: usize, prim: Prim, args: &[Arg]) -> Option<(Base, Addend)> {
        let is_unit = |by: usize| self.is(by, 1.0) || self.is(by, -1.0);
        match (prim, args) {
            _ if self.sign_of(at).is_some() => Some((Base::None, self.compound(at, self.one())?)),
            // That product is exact, so the other side can be the base.
            (Prim::Fma, &[Arg::Value(x), Arg::Uniform(by), Arg::Value(y)]) if is_unit(by) => {
                Some((Base::Term(Term { x: y, by: self.one() }), self.addend(Term { x, by })))
            }
            (Prim::Fma, &[Arg::Value(x), Arg::Uniform(by), Arg::Value(y)]) => {
                Some((Base::Term(Term { x, by }), self.addend(self.term(y))))
            }
            (Prim::Mul, [Arg::Value(_), Arg::Uniform(_)]) => {
                // Adding -0 changes nothing, and lets an array be scaled where it lies.
                let nothing = Addend::plain(Term { x: self.code.instrs.len() + self.one() + 1, by: self.one() });
                let base = Base::Term(self.term(at));
                let in_place = self.own_array(TileOp::Blend(at, base, nothing)).map(|_| (base, nothing));
                in_place.or(Some((Base::None, self.addend(self.term(at)))))
            }
            _ => Some((Base::None, self.compound(at, self.one())?)),
        }
    }

    fn op(&self, at: usize) -> TileOp {
        match &self.code.instrs[at].op {
            &Instr::Load(array) => TileOp::Load(at, self.access(array, None)),
            &Instr::Noise(key) => TileOp::Noise(at, key),
            Instr::Apply(prim, args) => {
                let operand = |n| match *args.get(n).unwrap_or(&args[0]) {
                    Arg::Value(value) => value,
                    Arg::Uniform(uniform) => self.code.instrs.len() + uniform,
                };
                let plain = TileOp::Apply(at, *prim, [0, 1, 2].map(operand));
                self.blend(at, *prim, args).map_or(plain, |(base, addend)| TileOp::Blend(at, base, addend))
            }
        }
    }

    /// The array that an operation can update in place: its base's, if its result is stored there.
    fn replaced(&self, op: TileOp) -> Option<Access> {
        let TileOp::Blend(at, Base::Term(base), addend) = op else { return None };
        let Instr::Load(array) = self.code.instrs[base.x].op else { return None };
        let put = self.code.puts.iter().find(|put| (put.value, put.array) == (at, array))?;
        (addend.a.x != base.x && addend.b.x != base.x).then(|| self.access(array, put.key))
    }

    fn own_array(&self, op: TileOp) -> Option<usize> {
        self.replaced(op).filter(|access| access.format == Format::F32).map(|access| access.array)
    }

    /// An encoded array can be replaced at once, because its other users have a decoded copy.
    fn with_codec(&self, op: TileOp) -> TileOp {
        match (op, self.replaced(op).and_then(|access| Some((access, FusedCodec::of(access.format)?)))) {
            (TileOp::Blend(at, Base::Term(base), addend), Some((access, codec))) => {
                TileOp::Blend(at, Base::Stored(access, codec, base.by), addend)
            }
            _ => op,
        }
    }

    /// What an operation asks of the allocator.
    fn need(&self, at: usize, mut op: TileOp, outlives: bool) -> Need {
        let mut stored = self.code.puts.iter().filter(|put| put.value == at).map(|put| put.array);
        let own = self.own_array(op);
        Need {
            loads: if let TileOp::Load(_, Access { array, format: Format::F32, .. }) = op { Some(array) } else { None },
            stores: own.or(stored.find(|&array| self.arrays[array].format == Format::F32)),
            in_place: own.is_some(),
            operands: op.registers().into_iter().skip(1).map(|x| *x).filter(|&x| x < self.code.instrs.len()).collect(),
            outlives,
        }
    }
}

/// Checks a value that is stored in this format. An operation of its own would cost a few percent of the step.
fn check(ops: &mut Vec<TileOp>, value: usize, format: Format, limit: f32) {
    // These formats' encoders have a slow path for such values anyway, and note them there.
    if matches!(format, Format::Stochastic(_) | Format::Split16(_) | Format::Split8(_)) {
        return;
    }
    for op in ops.iter_mut().filter(|_| limit == f32::MAX) {
        if let TileOp::Blend(to, base @ (Base::None | Base::Term(_) | Base::Own(_)), addend) = *op
            && to == value
        {
            *op = TileOp::CheckedBlend(to, base, addend);
            return;
        }
    }
    ops.push(TileOp::Check(value, limit));
}

/// Compiles a loop of the variant that has these arrays.
pub fn compile(code: &Loop, arrays: &[Array]) -> TileProgram {
    let count = code.instrs.len();
    let results: Vec<usize> =
        code.folds.iter().map(|fold| fold.value).chain(code.puts.iter().map(|put| put.value)).collect();
    let mut users = vec![0; count];
    code.instrs.iter().flat_map(|instr| instr.op.values()).chain(results.clone()).for_each(|value| users[value] += 1);
    let matcher = Matcher { code, arrays, users };

    // Backwards from the results, so that what an operation has absorbed is left out.
    let (mut chosen, mut needs) = (Vec::new(), vec![Need::default(); count]);
    let mut wanted: Vec<bool> = (0..count).map(|at| results.contains(&at)).collect();
    for at in (0..count).rev() {
        if wanted[at] {
            let op = matcher.with_codec(matcher.op(at));
            needs[at] = matcher.need(at, op, results.contains(&at));
            needs[at].operands.iter().for_each(|&operand| wanted[operand] = true);
            chosen.extend(needs[at].loads.is_none().then_some((at, op)));
        }
    }
    let locations = assign(&needs, false);
    let settle = |(at, op): (usize, TileOp)| match op {
        TileOp::Blend(_, Base::Term(base), addend) if locations[at] == locations[base.x] => {
            TileOp::Blend(at, Base::Own(base.by), addend)
        }
        _ => op,
    };
    let mut ops: Vec<TileOp> = chosen.into_iter().rev().map(settle).collect();

    let mut partials = Vec::new();
    for (n, fold) in code.folds.iter().enumerate() {
        let partial = code.folds.iter().position(|first| first.value == fold.value).unwrap_or(n);
        let op = match (fold.into, fold.kind) {
            (Partial::Strips(array), kind) => TileOp::Columns(fold.value, kind, array),
            (_, Reduction::Sum) => TileOp::Sum(fold.value, partial),
            _ => TileOp::Norms(fold.value, partial),
        };
        if !ops.contains(&op) {
            ops.push(op);
        }
        partials.push(partial);
    }
    for put in code.puts.iter().filter(|put| locations[put.value] != Location::Array(put.array)) {
        if !ops
            .iter()
            .any(|op| matches!(op, TileOp::Blend(_, Base::Stored(access, ..), _) if access.array == put.array))
        {
            ops.push(TileOp::Store(put.value, matcher.access(put.array, put.key)));
        }
    }

    for put in &code.puts {
        put.limit.into_iter().for_each(|limit| check(&mut ops, put.value, arrays[put.array].format, limit));
    }

    let mut registers = Vec::new();
    for x in ops.iter_mut().flat_map(TileOp::registers) {
        let register = locations.get(*x).map_or_else(|| Register::Splat(*x - count), |&at| Register::Value(at));
        *x = registers.iter().position(|&known| known == register).unwrap_or_else(|| {
            registers.push(register);
            registers.len() - 1
        });
    }
    let uniforms =
        code.uniforms.iter().map(|uniform| uniform.op).chain([1.0, -0.0].map(ScalarOperand::Const)).collect();
    TileProgram { uniforms, registers, ops, partials }
}
