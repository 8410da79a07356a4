//! The CPU back end: turns a loop into operations on whole tiles of elements.
//!
//! An interpreter pays for each operation with a trip through the first-level cache, so a few common
//! shapes of expression are one operation. They round exactly as their parts would.

use crate::compiler::ir::{Array, Format, Prim, Reduction};
use crate::compiler::plan::{Arg, Instr, Location, Loop, Need, Source, assign};

/// A register times one of the uniforms, which may be 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Term {
    /// The register.
    pub x: usize,
    /// The uniform.
    pub by: usize,
}

/// What an operation puts in its register. Bare numbers are registers, unless named otherwise.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each operation's formula names its fields")]
pub enum Compute {
    /// Decodes an array.
    Load { array: usize, format: Format },
    /// Numbers in `[0, 1)`.
    Noise { key: usize },
    /// A primitive. Operands that it lacks repeat the first.
    Apply(Prim, [usize; 3]),
    /// The term.
    Scale(Term),
    /// `a + b`, with `a`'s product fused.
    Sum { a: Term, b: Term },
    /// `a + (b * c) * uniforms[by]`, with `a`'s product fused.
    SumProduct { a: Term, b: Term, c: Term, by: usize },
    /// `a / (sqrt(b) + uniforms[plus])`
    OverRoot { a: Term, b: Term, plus: usize },
}

/// One operation on a tile.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "as for `Compute`")]
pub enum TileOp {
    /// Sets a register, which may also be an operand.
    Set(usize, Compute),
    /// Takes a register into the n-th reduction.
    Fold { kind: Reduction, x: usize, n: usize },
    /// Encodes a register into an array.
    Store { array: usize, format: Format, x: usize, key: Option<usize> },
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
    /// The loop's uniforms, and then 1.
    pub uniforms: Vec<Source>,
    /// The registers.
    pub registers: Vec<Register>,
    /// The operations.
    pub ops: Vec<TileOp>,
}

impl Compute {
    fn registers(&mut self) -> Vec<&mut usize> {
        match self {
            Self::Load { .. } | Self::Noise { .. } => vec![],
            Self::Apply(_, operands) => operands.iter_mut().collect(),
            Self::Scale(a) => vec![&mut a.x],
            Self::Sum { a, b } | Self::OverRoot { a, b, .. } => vec![&mut a.x, &mut b.x],
            Self::SumProduct { a, b, c, .. } => vec![&mut a.x, &mut b.x, &mut c.x],
        }
    }
}

/// Recognises the fused shapes. Until registers are given out, an operand is an instruction's
/// position, or the number of instructions plus a uniform's.
struct Matcher<'a> {
    code: &'a Loop,
    /// How many instructions, folds and stores use each instruction.
    users: Vec<usize>,
}

impl Matcher<'_> {
    /// The operands of an instruction of this kind that has no other user.
    fn inner(&self, value: usize, prim: Prim) -> Option<&[Arg]> {
        match &self.code.instrs[value].op {
            Instr::Apply(found, args) if *found == prim && self.users[value] == 1 => Some(args),
            _ => None,
        }
    }

    /// A multiplication is cheaper than a load and a store, so it is repeated for each user.
    fn term(&self, value: usize) -> Term {
        match &self.code.instrs[value].op {
            Instr::Apply(Prim::Mul, args) if let [Arg::Value(x), Arg::Uniform(by)] = args[..] => Term { x, by },
            _ => Term { x: value, by: self.code.uniforms.len() },
        }
    }

    fn fused(&self, at: usize, prim: Prim, args: &[Arg]) -> Option<Compute> {
        match (prim, args) {
            (Prim::Mul, [Arg::Value(_), Arg::Uniform(_)]) => Some(Compute::Scale(self.term(at))),
            (Prim::Fma, &[Arg::Value(x), Arg::Uniform(by), Arg::Value(addend)]) => {
                let (a, b) = (Term { x, by }, self.term(addend));
                Some(match self.inner(b.x, Prim::Mul) {
                    Some(&[Arg::Value(p), Arg::Value(q)]) => {
                        Compute::SumProduct { a, b: self.term(p), c: self.term(q), by: b.by }
                    }
                    _ => Compute::Sum { a, b },
                })
            }
            (Prim::Div, &[Arg::Value(a), Arg::Value(divisor)]) => {
                let &[Arg::Value(root), Arg::Uniform(plus)] = self.inner(divisor, Prim::Add)? else {
                    return None;
                };
                let &[Arg::Value(b)] = self.inner(root, Prim::Sqrt)? else { return None };
                Some(Compute::OverRoot { a: self.term(a), b: self.term(b), plus })
            }
            _ => None,
        }
    }

    fn compute(&self, at: usize, arrays: &[Array]) -> Compute {
        match &self.code.instrs[at].op {
            &Instr::Load(array) => Compute::Load { array, format: arrays[array].format },
            &Instr::Noise(key) => Compute::Noise { key },
            Instr::Apply(prim, args) => self.fused(at, *prim, args).unwrap_or_else(|| {
                let operand = |n| match *args.get(n).unwrap_or(&args[0]) {
                    Arg::Value(value) => value,
                    Arg::Uniform(uniform) => self.code.instrs.len() + uniform,
                };
                Compute::Apply(*prim, [0, 1, 2].map(operand))
            }),
        }
    }
}

/// Compiles a loop of the variant that has these arrays.
pub fn compile(code: &Loop, arrays: &[Array]) -> TileProgram {
    let count = code.instrs.len();
    let results: Vec<usize> =
        code.folds.iter().map(|fold| fold.value).chain(code.puts.iter().map(|put| put.value)).collect();
    let mut users = vec![0; count];
    code.instrs.iter().flat_map(|instr| instr.op.values()).chain(results.clone()).for_each(|value| users[value] += 1);
    let matcher = Matcher { code, users };

    // Backwards from the results, so that what a fused operation has absorbed is left out.
    let mut computes: Vec<Option<Compute>> = vec![None; count];
    let mut needs = vec![Need::default(); count];
    let mut wanted: Vec<bool> = (0..count).map(|at| results.contains(&at)).collect();
    for at in (0..count).rev() {
        if wanted[at] {
            let mut compute = matcher.compute(at, arrays);
            let operands: Vec<usize> = compute.registers().into_iter().map(|x| *x).filter(|&x| x < count).collect();
            operands.iter().for_each(|&operand| wanted[operand] = true);
            let stored = code.puts.iter().filter(|put| put.value == at).map(|put| put.array);
            needs[at] = Need {
                operands,
                loads: if let Compute::Load { array, format: Format::F32 } = compute { Some(array) } else { None },
                stores: stored.into_iter().find(|&array| arrays[array].format == Format::F32),
                outlives: results.contains(&at),
            };
            computes[at] = Some(compute);
        }
    }

    let locations = assign(&needs);
    let mut registers = Vec::new();
    let mut register = |value: usize| {
        let wanted = locations.get(value).map_or_else(|| Register::Splat(value - count), |&at| Register::Value(at));
        registers.iter().position(|&known| known == wanted).unwrap_or_else(|| {
            registers.push(wanted);
            registers.len() - 1
        })
    };
    let mut ops = Vec::new();
    for (at, compute) in computes.into_iter().enumerate() {
        if let Some(mut compute) = compute.filter(|_| needs[at].loads.is_none()) {
            compute.registers().into_iter().for_each(|x| *x = register(*x));
            ops.push(TileOp::Set(register(at), compute));
        }
    }
    ops.extend(code.folds.iter().enumerate().map(|(n, fold)| TileOp::Fold {
        kind: fold.kind,
        x: register(fold.value),
        n,
    }));
    for put in code.puts.iter().filter(|put| locations[put.value] != Location::Array(put.array)) {
        ops.push(TileOp::Store {
            array: put.array,
            format: arrays[put.array].format,
            x: register(put.value),
            key: put.key,
        });
    }
    let uniforms = code.uniforms.iter().map(|uniform| uniform.op).chain([Source::Const(1.0)]).collect();
    TileProgram { uniforms, registers, ops }
}
