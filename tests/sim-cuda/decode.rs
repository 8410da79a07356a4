//! The body of a function to a [`Kernel`]: resolves names, inlines calls and refuses whatever it does not know.

use std::collections::HashMap;

use crate::arithmetic::{self, Function, unary};
use crate::fault::{ILLEGAL_INSTRUCTION, LAUNCH_FAILED};
use crate::kernel::{Access, Instruction, Kernel, Operation, Register, SPECIAL, Shuffle, Use, Variable};
use crate::memory::{MAX_VARIABLES, variable_address};
use crate::opcode::{Opcode, Space};
use crate::parse::{self, Declaration, Module, Parsed, Tokens};

/// Takes results that nothing reads, and values that live only within the expansion of one PTX instruction.
const SCRATCH: Register = SPECIAL.len();
/// The room for a kernel's own variables in each [`Space`].
const MAX_BYTES: [usize; 4] = [0, 48 << 10, 128 << 10, 32764];
const MAX_DEPTH: usize = 64;
const UNKNOWN: &str = "unknown instruction";
const OPERANDS: &str = "unexpected operands";

/// Decodes a kernel, given the addresses of the module's `.global` variables.
pub fn decode<'a>(
    tokens: &mut Tokens<'a>,
    module: &Module<'a>,
    entry: &parse::Function<'a>,
    globals: &HashMap<&str, u64>,
) -> Parsed<Kernel> {
    let (name, max_threads, parameters) = (entry.name.into(), entry.max_threads, entry.parameters.len());
    let kernel = Kernel { name, max_threads, parameters, registers: SCRATCH + 1, ..Kernel::default() };
    let mut decoder = Decoder { tokens, module, kernel, scopes: Vec::new(), frame: Frame::default(), guard: None };
    let mut scope = Scope { registers: SPECIAL.into_iter().chain(["_"]).zip(0..).collect(), ..Scope::default() };
    for parameter in &entry.parameters {
        scope.registers.insert(parameter.name, decoder.place(parameter)?);
    }
    for variable in &module.variables {
        let address = globals.get(variable.name).map(|&address| Ok(decoder.kernel.constant(address)));
        scope.registers.insert(variable.name, address.unwrap_or_else(|| decoder.place(variable))?);
    }
    decoder.function(entry, scope)?;
    decoder.emit(Operation::Exit);
    decoder.kernel.rank();
    Ok(decoder.kernel)
}

#[derive(Default)]
struct Scope<'a> {
    /// A variable's name stands for a register that holds its address.
    registers: HashMap<&'a str, Register>,
    /// Each `name<count>`. Its registers are numbered as they are met, since many are never used.
    families: HashMap<&'a str, u64>,
}

/// A function that is being decoded.
#[derive(Default)]
struct Frame<'a> {
    labels: HashMap<&'a str, usize>,
    /// The labels of each `.branchtargets`.
    tables: HashMap<&'a str, Vec<&'a str>>,
}

struct Decoder<'a, 'm> {
    tokens: &'m mut Tokens<'a>,
    module: &'m Module<'a>,
    kernel: Kernel,
    /// The open scopes, innermost last.
    scopes: Vec<Scope<'a>>,
    frame: Frame<'a>,
    guard: Option<(Register, bool)>,
}

impl<'a> Decoder<'a, '_> {
    /// Decodes a function in place, with `scope` giving its parameters. `ret` is a branch to the label `ret`.
    fn function(&mut self, function: &parse::Function, scope: Scope<'a>) -> Parsed {
        let resume = std::mem::replace(&mut self.tokens.next, function.body);
        let caller = std::mem::take(&mut self.frame);
        self.scope(scope)?;
        self.define("ret")?;
        let labels = std::mem::replace(&mut self.frame, caller).labels;
        if let Some((name, _)) = labels.iter().find(|&(_, &label)| self.kernel.labels[label] == usize::MAX) {
            return Err(format!("unknown label `{name}`"));
        }
        (self.tokens.next, self.guard) = (resume, None);
        Ok(())
    }

    /// Statements, up to and including the closing brace.
    fn scope(&mut self, scope: Scope<'a>) -> Parsed {
        let depth = self.scopes.len();
        self.scopes.push(scope);
        while !self.tokens.eat("}") {
            if self.tokens.eat("{") {
                self.scope(Scope::default())?;
            } else if self.tokens.eat(".pragma") {
                while self.tokens.take()? != ";" {}
            } else if self.tokens.eat(".reg") {
                self.tokens.take()?;
                let scope = &mut self.scopes[depth];
                self.tokens.list(";", |tokens| {
                    let name = tokens.take()?;
                    if tokens.eat("<") {
                        scope.families.insert(name, tokens.number()?);
                        return tokens.expect(">");
                    }
                    scope.registers.insert(name, self.kernel.new_register());
                    Ok(())
                })?;
            } else if self.tokens.peek().starts_with('.') {
                let variable = self.tokens.declaration()?;
                let space = if variable.space == Space::Param { Space::Local } else { variable.space };
                let address = self.place(&Declaration { space, ..variable })?;
                self.scopes[depth].registers.insert(variable.name, address);
            } else if let Some(name) = self.tokens.peek().strip_suffix(':') {
                self.tokens.take()?;
                self.define(name)?;
            } else if !self.tokens.eat(";") {
                let (guarded, negated) = (self.tokens.eat("@"), self.tokens.eat("!"));
                self.guard = if guarded { Some((self.value()?, !negated)) } else { None };
                let word = self.tokens.take()?;
                self.instruction(&mut Opcode::new(word)).map_err(|message| format!("{message}: `{word}`"))?;
            }
        }
        self.scopes.pop();
        Ok(())
    }

    fn label(&mut self, name: &'a str) -> usize {
        let fresh = self.kernel.labels.len();
        let label = *self.frame.labels.entry(name).or_insert(fresh);
        self.kernel.labels.extend((label == fresh).then_some(usize::MAX));
        label
    }

    /// Makes `name` the label of the next instruction, or of the `.branchtargets` that follows.
    fn define(&mut self, name: &'a str) -> Parsed {
        if self.tokens.eat(".branchtargets") {
            let targets = self.tokens.list(";", Tokens::take)?;
            self.frame.tables.insert(name, targets);
        }
        let label = self.label(name);
        let before = std::mem::replace(&mut self.kernel.labels[label], self.kernel.code.len());
        if before == usize::MAX { Ok(()) } else { Err(format!("a second label `{name}`")) }
    }

    /// Makes room for a variable, and gives the register that holds its address.
    fn place(&mut self, &Declaration { name, space, size, align, .. }: &Declaration) -> Parsed<Register> {
        let offset = self.kernel.bytes[space as usize].next_multiple_of(align);
        if offset + size > MAX_BYTES[space as usize] || self.kernel.variables.len() == MAX_VARIABLES {
            return Err(format!("no room for `{name}`"));
        }
        self.kernel.bytes[space as usize] = offset + size;
        self.kernel.variables.push(Variable { name: name.into(), space, offset, size });
        Ok(self.kernel.constant(variable_address(self.kernel.variables.len() - 1)))
    }

    fn lookup(&mut self, name: &'a str) -> Parsed<Register> {
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let is_member = |&count: &u64| name[stem.len()..].parse().is_ok_and(|n: u64| n < count);
        let declares = |scope: &&mut Scope<'a>| {
            scope.registers.contains_key(name) || scope.families.get(stem).is_some_and(is_member)
        };
        let scope = self.scopes.iter_mut().rfind(declares).ok_or_else(|| format!("unknown name `{name}`"))?;
        Ok(*scope.registers.entry(name).or_insert_with(|| self.kernel.new_register()))
    }

    /// Reads a name or a number.
    fn value(&mut self) -> Parsed<Register> {
        if self.tokens.peek().starts_with(|c: char| c == '-' || c.is_ascii_digit()) {
            return Ok(self.kernel.constant(self.tokens.number()?));
        }
        self.tokens.take().and_then(|name| self.lookup(name))
    }

    /// Reads the rest of an instruction. Each operand is a list: `a`, `{a, b}`, `a|b`, or `[base+offset]`.
    fn operands(&mut self) -> Parsed<Vec<Vec<Register>>> {
        let mut operands = Vec::new();
        while !self.tokens.eat(";") {
            let (vector, address) = (self.tokens.eat("{"), self.tokens.eat("["));
            let mut parts = vec![self.value()?];
            while vector && self.tokens.eat(",") || self.tokens.eat("|") || address && self.tokens.eat("+") {
                parts.push(self.value()?);
            }
            while self.tokens.eat("}") || self.tokens.eat("]") || self.tokens.eat(",") {}
            operands.push(parts);
        }
        Ok(operands)
    }

    fn emit(&mut self, operation: Operation) {
        self.kernel.code.push(Instruction { operation, guard: self.guard, line: self.tokens.line(), rank: 0 });
    }

    fn branch(&mut self, name: &'a str) {
        let label = self.label(name);
        self.emit(Operation::Branch { label });
    }

    fn compute(&mut self, function: Function, to: Register, sources: &[Register]) -> Parsed {
        if sources.len() != function.arity {
            return Err(OPERANDS.into());
        }
        let from = std::array::from_fn(|i| sources.get(i).copied().unwrap_or_else(|| self.kernel.constant(0)));
        self.emit(Operation::Compute { function, to, from });
        Ok(())
    }

    fn instruction(&mut self, opcode: &mut Opcode) -> Parsed {
        opcode.flag("uni");
        let name = opcode.name;
        match name {
            "bra" => self.tokens.take().map(|name| self.branch(name))?,
            "brx" if opcode.flag("idx") && self.guard.is_none() => self.switch()?,
            "call" if self.guard.is_none() => self.call()?,
            "ret" => self.branch("ret"),
            "exit" => self.emit(Operation::Exit),
            "trap" => self.emit(Operation::Fail(LAUNCH_FAILED, "trap")),
            "ld" | "st" | "atom" | "red" => self.memory(opcode)?,
            "bar" | "shfl" if opcode.flag("sync") => self.collective(opcode)?,
            // Every store is visible at once, there are no caches, and time does not pass.
            "fence" | "membar" | "prefetch" | "nanosleep" => {
                while opcode.flag("sc acq_rel acquire release cta gl gpu sys global L1 L2 u32") || opcode.hint() {}
                self.operands()?;
            }
            _ => self.arithmetic(opcode)?,
        }
        opcode.modifiers.first().map_or(Ok(()), |modifier| Err(format!("unknown modifier `.{modifier}`")))
    }

    /// `brx.idx`, as one comparison and one branch for each target.
    fn switch(&mut self) -> Parsed {
        let index = self.value()?;
        self.tokens.expect(",")?;
        let table = self.tokens.take()?;
        for (name, case) in self.frame.tables.get(table).ok_or(OPERANDS)?.clone().into_iter().zip(0..) {
            self.compute(unary(move |a| (a as u32 == case).into()), SCRATCH, &[index])?;
            self.guard = Some((SCRATCH, true));
            self.branch(name);
            self.guard = None;
        }
        self.emit(Operation::Fail(ILLEGAL_INSTRUCTION, "branch index out of range"));
        Ok(())
    }

    /// Inlines a function. Its parameters are other names for the caller's `.param` variables.
    fn call(&mut self) -> Parsed {
        let mut names = Vec::new();
        while !self.tokens.eat(";") {
            names.extend(Some(self.tokens.take()?).filter(|token| !["(", ")", ","].contains(token)));
        }
        let function = self.module.functions.iter().find(|function| names.contains(&function.name));
        let function = function.ok_or(format!("unknown function in {names:?}"))?;
        names.retain(|&name| name != function.name);
        if names.len() != function.parameters.len() {
            return Err(OPERANDS.into());
        } else if self.scopes.len() > MAX_DEPTH {
            return Err(format!("recursion through `{}` is not supported", function.name));
        }
        let mut scope = Scope::default();
        for (formal, actual) in function.parameters.iter().zip(names) {
            scope.registers.insert(formal.name, self.lookup(actual)?);
        }
        self.function(function, scope)
    }

    fn arithmetic(&mut self, opcode: &mut Opcode) -> Parsed {
        let (function, ty) = arithmetic::build(opcode).ok_or(UNKNOWN)?;
        let operands = self.operands()?;
        let (to, from) = operands.split_first().ok_or(OPERANDS)?;
        match (opcode.name, &to[..], from) {
            ("mov", [_, _, ..], [whole]) => to.iter().enumerate().try_for_each(|(i, &part)| {
                let shift = i * ty.bits as usize / to.len();
                self.compute(unary(move |a| a >> shift), part, whole)
            }),
            ("mov", &[to], [parts]) if matches!(parts.len(), 2 | 4) => {
                self.compute(arithmetic::pack(ty, parts.len()), to, parts)
            }
            (_, &[to], _) => self.compute(function, to, &from.concat()),
            _ => Err(OPERANDS.into()),
        }
    }

    fn memory(&mut self, opcode: &mut Opcode) -> Parsed {
        let polls = opcode.flag("volatile relaxed acquire release acq_rel cv cg");
        while opcode.flag("weak cta gpu sys") || opcode.hint() {}
        let mut operands = self.operands()?;
        operands.pop_if(|_| opcode.flag("L2::cache_hint"));
        let count = opcode.choice("v2 v4").map_or(1, |vector| if vector == "v2" { 2 } else { 4 });
        let (space, ty) = (opcode.take(Space::named), opcode.ty().ok_or(UNKNOWN)?);
        let update = matches!(opcode.name, "atom" | "red").then(|| arithmetic::atomic(opcode, ty).ok_or(UNKNOWN));
        let update = update.transpose()?;
        let fits = |from: &[_]| count == 1 && update.as_ref().is_some_and(|update| update.arity == 1 + from.len());
        let (usage, to, address, from) = match (opcode.name, &operands[..]) {
            ("ld", [to, address]) if to.len() == count => (Use::Read, to.clone(), address, vec![]),
            ("st", [address, from]) if from.len() == count => (Use::Write, vec![], address, from.clone()),
            ("atom", [to, address, from @ ..]) if fits(from) => (Use::Update, to.clone(), address, from.concat()),
            ("red", [address, from @ ..]) if fits(from) => (Use::Update, vec![], address, from.concat()),
            _ => return Err(OPERANDS.into()),
        };
        let address = [address[0], address.get(1).copied().unwrap_or_else(|| self.kernel.constant(0))];
        let bytes = count * ty.bytes();
        self.emit(Operation::Memory(Access { usage, space, address, ty, bytes, to, from, polls, update }));
        Ok(())
    }

    fn collective(&mut self, opcode: &mut Opcode) -> Parsed {
        let (operands, zero) = (self.operands()?, self.kernel.constant(0));
        let (mode, to, from) = match (opcode.name, opcode.choice("warp up down bfly idx"), &operands.concat()[..]) {
            ("bar", None, &[number]) if number == zero => {
                self.emit(Operation::Barrier);
                return Ok(());
            }
            // To wait for a warp is to shuffle nothing.
            ("bar", Some("warp"), &[members]) => ("idx", [SCRATCH; 2], [zero, zero, zero, members]),
            ("shfl", Some(mode), &[to, a, b, c, members]) => (mode, [to, SCRATCH], [a, b, c, members]),
            ("shfl", Some(mode), &[to, in_range, a, b, c, members]) => (mode, [to, in_range], [a, b, c, members]),
            _ => return Err(OPERANDS.into()),
        };
        opcode.flag("b32");
        let source = match mode {
            "up" => |own, b, _, bound| Some(own - b).filter(|&lane| lane >= bound),
            "down" => |own, b, _, bound| Some(own + b).filter(|&lane| lane <= bound),
            "bfly" => |own, b, _, bound| Some(own ^ b).filter(|&lane| lane <= bound),
            _ => {
                |own: i32, b: i32, segment: i32, bound| Some(own & segment | b & !segment).filter(|&lane| lane <= bound)
            }
        };
        self.emit(Operation::Shuffle(Shuffle { source, to, from }));
        Ok(())
    }
}
