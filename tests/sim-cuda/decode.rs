//! The syntax tree to [`Kernel`]s: resolves names, inlines calls and refuses whatever it does not know.

use std::collections::HashMap;

use crate::arithmetic::{self, Function, binary, unary};
use crate::fault::{Fault, INVALID_PTX, Result};
use crate::kernel::{
    Access, Exchange, Home, Instruction, Kernel, Operation, SPECIAL, Shuffle, Source, Variable, Vote, ZERO,
};
use crate::memory::{MAX_VARIABLE_BYTES, MAX_VARIABLES, variable_address};
use crate::opcode::{Opcode, Space, Type};
use crate::parse::{self, Declaration, Operand, Statement};

const CARRY: u32 = SPECIAL.len() as u32;
/// Takes results that nothing reads, and values that live only within the expansion of one PTX instruction.
const SCRATCH: u32 = CARRY + 1;

const MAX_PARAMETER_BYTES: usize = 32764;
const MAX_SHARED_BYTES: usize = 48 << 10;
const MAX_CALL_DEPTH: usize = 32;

const UNKNOWN: &str = "unknown instruction";
const OPERANDS: &str = "unexpected operands";

/// Decodes a kernel, given the addresses of the module's `.global` variables.
pub fn decode<'a>(
    module: &'a parse::Module,
    entry: &'a parse::Function,
    globals: &HashMap<&str, u64>,
) -> Result<Kernel> {
    let kernel =
        Kernel { name: entry.name.into(), max_threads: entry.max_threads, registers: SCRATCH + 1, ..Kernel::default() };
    let mut decoder = Decoder {
        module,
        globals,
        kernel,
        scopes: Vec::new(),
        constants: HashMap::new(),
        statics: HashMap::new(),
        returns: Vec::new(),
        guard: None,
        at: None,
    };
    decoder.entry(entry).map_err(|message| {
        let place = decoder.at.map_or(String::new(), |at| format!(": `{}` at PTX line {}", at.opcode, at.line));
        Fault::new(INVALID_PTX, format!("{message}{place} in kernel `{}`", entry.name))
    })?;
    Ok(decoder.kernel)
}

#[derive(Clone, Copy)]
enum Symbol<'a> {
    Register(u32),
    /// `name<count>`. Its registers are numbered as they are met.
    Registers(u64),
    Address(u64),
    Label(usize),
    BranchTargets(&'a [Operand<'a>]),
}

type Scope<'a> = HashMap<&'a str, Symbol<'a>>;

struct Decoder<'a, 'g> {
    module: &'a parse::Module<'a>,
    globals: &'g HashMap<&'g str, u64>,
    kernel: Kernel,
    /// The open scopes of the function being decoded, innermost last.
    scopes: Vec<Scope<'a>>,
    constants: HashMap<u64, u32>,
    /// Shared and constant variables, which have one address however often their function is inlined.
    statics: HashMap<*const Declaration<'a>, u64>,
    /// The label that `ret` goes to, for each call being inlined.
    returns: Vec<usize>,
    guard: Option<(Source, bool)>,
    at: Option<&'a parse::Instruction<'a>>,
}

impl<'a> Decoder<'a, '_> {
    fn entry(&mut self, entry: &'a parse::Function) -> Result<(), String> {
        self.constant(0);
        let mut scope = Scope::new();
        for parameter in &entry.parameters {
            scope.insert(parameter.name, Symbol::Address(self.place(parameter, Home::Launch)?));
        }
        self.kernel.parameters = entry.parameters.len();
        if self.kernel.image.len() > MAX_PARAMETER_BYTES {
            return Err(format!("more than {MAX_PARAMETER_BYTES} bytes of parameters"));
        }
        self.scope(&entry.body, scope)?;
        self.emit(Operation::Exit);
        self.kernel.rank();
        Ok(())
    }

    fn scope(&mut self, body: &'a [Statement], mut scope: Scope<'a>) -> Result<(), String> {
        for statement in body {
            match statement {
                Statement::Register(name, None) => scope.insert(name, Symbol::Register(self.new_register())),
                Statement::Register(name, Some(count)) => scope.insert(name, Symbol::Registers(*count)),
                Statement::Variable(variable) => scope.insert(variable.name, Symbol::Address(self.variable(variable)?)),
                Statement::Label(name) => scope.insert(name, Symbol::Label(self.new_label())),
                Statement::BranchTargets(name, labels) => scope.insert(name, Symbol::BranchTargets(labels)),
                Statement::Scope(_) | Statement::Instruction(_) => None,
            };
        }
        self.scopes.push(scope);
        for statement in body {
            match statement {
                Statement::Label(name) => {
                    let label = self.label(&Operand::Name(name))?;
                    self.kernel.labels[label] = self.kernel.code.len();
                }
                Statement::Scope(inner) => self.scope(inner, Scope::new())?,
                Statement::Instruction(instruction) => self.instruction(instruction)?,
                _ => {}
            }
        }
        self.scopes.pop();
        Ok(())
    }

    fn new_register(&mut self) -> u32 {
        self.kernel.registers += 1;
        self.kernel.registers - 1
    }

    fn new_label(&mut self) -> usize {
        self.kernel.labels.push(0);
        self.kernel.labels.len() - 1
    }

    fn constant(&mut self, value: u64) -> Source {
        Source::Constant(*self.constants.entry(value).or_insert_with(|| {
            self.kernel.constants.push([value; 32]);
            self.kernel.constants.len() as u32 - 1
        }))
    }

    fn variable(&mut self, variable: &'a Declaration) -> Result<u64, String> {
        let home = match variable.space {
            Space::Global => {
                return self.globals.get(variable.name).copied().ok_or("`.global` in a function".into());
            }
            Space::Local | Space::Param => return self.place(variable, Home::Thread),
            Space::Shared => Home::Block,
            Space::Const => Home::Launch,
        };
        if let Some(&address) = self.statics.get(&std::ptr::from_ref(variable)) {
            return Ok(address);
        }
        let address = self.place(variable, home)?;
        self.statics.insert(variable, address);
        Ok(address)
    }

    /// Makes room for a variable and gives its address.
    fn place(&mut self, variable: &Declaration, home: Home) -> Result<u64, String> {
        let &Declaration { name, space, size, align, .. } = variable;
        let kernel = &mut self.kernel;
        let mut image_bytes = kernel.image.len();
        let used = match home {
            Home::Launch => &mut image_bytes,
            Home::Block => &mut kernel.block_bytes,
            Home::Thread => &mut kernel.thread_bytes,
        };
        let offset = used.next_multiple_of(align);
        *used = offset + size;
        if size > MAX_VARIABLE_BYTES || kernel.block_bytes > MAX_SHARED_BYTES || kernel.variables.len() == MAX_VARIABLES
        {
            return Err(format!("no room for `{name}`"));
        }
        if home == Home::Launch {
            kernel.image.resize(offset, 0);
            kernel.image.extend(&variable.initial);
            kernel.image.resize(image_bytes, 0);
        }
        kernel.variables.push(Variable { name: name.into(), space, home, offset, size });
        Ok(variable_address(kernel.variables.len() - 1))
    }

    fn symbol(&mut self, operand: &Operand<'a>) -> Result<Symbol<'a>, String> {
        let &Operand::Name(name) = operand else { return Err(OPERANDS.into()) };
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        for depth in (0..self.scopes.len()).rev() {
            match (self.scopes[depth].get(name), self.scopes[depth].get(stem)) {
                (Some(&symbol), _) => return Ok(symbol),
                (_, Some(&Symbol::Registers(count))) if name[stem.len()..].parse().is_ok_and(|n: u64| n < count) => {
                    let symbol = Symbol::Register(self.new_register());
                    self.scopes[depth].insert(name, symbol);
                    return Ok(symbol);
                }
                _ => {}
            }
        }
        let variable = self.module.variables.iter().find(|variable| variable.name == name);
        Ok(Symbol::Address(self.variable(variable.ok_or(format!("unknown name `{name}`"))?)?))
    }

    fn label(&mut self, operand: &Operand<'a>) -> Result<usize, String> {
        if let Symbol::Label(label) = self.symbol(operand)? { Ok(label) } else { Err(OPERANDS.into()) }
    }

    fn register(&mut self, operand: &Operand<'a>) -> Result<u32, String> {
        if let Operand::Name("_") = operand {
            return Ok(SCRATCH);
        }
        if let Symbol::Register(register) = self.symbol(operand)? { Ok(register) } else { Err(OPERANDS.into()) }
    }

    fn source(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Source, String> {
        let value = match *operand {
            Operand::Name("%tid.y" | "%tid.z" | "%ctaid.y" | "%ctaid.z") => 0,
            Operand::Name("%ntid.y" | "%ntid.z" | "%nctaid.y" | "%nctaid.z") => 1,
            Operand::Name("WARP_SZ") => 32,
            Operand::Name(name) => match SPECIAL.iter().position(|&special| special == name) {
                Some(special) => return Ok(Source::Register(special as u32)),
                None => match self.symbol(operand)? {
                    Symbol::Address(address) => address,
                    _ => return self.register(operand).map(Source::Register),
                },
            },
            Operand::Not(name) => {
                let (from, to) = (self.source(&Operand::Name(name), ty)?, self.new_register());
                self.compute(unary(|a| !a), to, &[from])?;
                return Ok(Source::Register(to));
            }
            Operand::Offset(ref base, offset) => match self.symbol(base)? {
                Symbol::Address(address) => address.wrapping_add(offset),
                _ => return Err(OPERANDS.into()),
            },
            _ => operand.literal(ty).ok_or(OPERANDS)?,
        };
        Ok(self.constant(value))
    }

    fn sources(&mut self, operands: &[Operand<'a>], ty: Type) -> Result<Vec<Source>, String> {
        operands.iter().map(|operand| self.source(operand, ty)).collect()
    }

    fn emit(&mut self, operation: Operation) {
        let line = self.at.map_or(0, |at| at.line);
        self.kernel.code.push(Instruction { operation, guard: self.guard, line, rank: 0 });
    }

    fn compute(&mut self, function: Function, to: u32, sources: &[Source]) -> Result<(), String> {
        if sources.len() != function.arity {
            return Err(OPERANDS.into());
        }
        let from = std::array::from_fn(|i| sources.get(i).copied().unwrap_or(ZERO));
        self.emit(Operation::Compute { function, to, from });
        Ok(())
    }

    fn instruction(&mut self, instruction: &'a parse::Instruction) -> Result<(), String> {
        self.at = Some(instruction);
        self.guard = match &instruction.guard {
            Some(Operand::Not(name)) => Some((self.source(&Operand::Name(name), Type::B64)?, false)),
            Some(predicate) => Some((self.source(predicate, Type::B64)?, true)),
            None => None,
        };
        let (opcode, operands) = (&mut Opcode::new(instruction.opcode), &instruction.operands[..]);
        match opcode.name {
            "ld" | "ldu" | "st" | "atom" | "red" => self.memory(opcode, operands)?,
            "bra" | "brx" | "call" | "ret" | "exit" | "trap" => self.control(opcode, operands)?,
            "bar" | "barrier" | "shfl" | "vote" => self.collective(opcode, operands)?,
            // Every store is visible at once, and time does not pass.
            "fence" | "membar" => while opcode.flag("sc acq_rel acquire release cta gl gpu sys") {},
            "nanosleep" => _ = opcode.flag("u32"),
            _ => self.arithmetic(opcode, operands)?,
        }
        self.guard = None;
        opcode.modifiers.first().map_or(Ok(()), |modifier| Err(format!("unknown modifier `.{modifier}`")))
    }

    fn arithmetic(&mut self, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Result<(), String> {
        let [to, from @ ..] = operands else { return Err(UNKNOWN.into()) };
        let carry_in = matches!(opcode.name, "addc" | "subc" | "madc");
        let carry_out = (carry_in || matches!(opcode.name, "add" | "sub" | "mad")) && opcode.flag("cc");
        if carry_in || carry_out {
            let (high, ty) = (opcode.choice("lo hi") == Some("hi"), opcode.ty().ok_or(UNKNOWN)?);
            let (to, mut from) = (self.register(to)?, self.sources(from, ty)?);
            from.push(if carry_in { Source::Register(CARRY) } else { ZERO });
            self.compute(arithmetic::extended(opcode.name, high, ty, false), SCRATCH, &from)?;
            if carry_out {
                self.compute(arithmetic::extended(opcode.name, high, ty, true), CARRY, &from)?;
            }
            return self.compute(unary(|a| a), to, &[Source::Register(SCRATCH)]);
        }
        if opcode.name == "cvta" {
            // An address is the same in its own state space as in the generic one.
            opcode.flag("to");
            opcode.take(Space::named).ok_or(UNKNOWN)?;
            opcode.name = "mov";
        }
        let combine = if opcode.name == "setp" { opcode.choice("and or xor") } else { None };
        let (function, ty) = arithmetic::build(opcode).ok_or(UNKNOWN)?;
        match (opcode.name, to, from) {
            ("mov", Operand::List(parts), [whole]) => {
                let whole = self.source(whole, ty)?;
                parts.iter().enumerate().try_for_each(|(i, part)| {
                    let (to, shift) = (self.register(part)?, i * ty.bits as usize / parts.len());
                    self.compute(unary(move |a| a >> shift), to, &[whole])
                })
            }
            ("mov", _, [Operand::List(parts)]) if matches!(parts.len(), 2 | 4) => {
                let (to, from) = (self.register(to)?, self.sources(parts, ty)?);
                self.compute(arithmetic::pack(ty, parts.len()), to, &from)
            }
            ("setp", _, [_, _, rest @ ..]) if combine.is_some() || to.items().len() == 2 => {
                let (compared, rest) = (self.sources(&from[..2], ty)?, self.sources(rest, ty)?);
                self.compute(function, SCRATCH, &compared)?;
                // The second result starts from the opposite of the comparison.
                to.items().iter().zip([0, 1]).try_for_each(|(to, flip)| {
                    let function = match combine {
                        Some("and") => binary(move |a, b| (a ^ flip) & b),
                        Some("or") => binary(move |a, b| (a ^ flip) | b),
                        Some(_) => binary(move |a, b| a ^ flip ^ b),
                        None => unary(move |a| a ^ flip),
                    };
                    let to = self.register(to)?;
                    self.compute(function, to, &[&[Source::Register(SCRATCH)], &rest[..]].concat())
                })
            }
            _ => {
                let (to, from) = (self.register(to)?, self.sources(from, ty)?);
                self.compute(function, to, &from)
            }
        }
    }

    fn memory(&mut self, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Result<(), String> {
        let polls = opcode.flag("volatile relaxed acquire release acq_rel cv cg");
        while opcode.flag("weak cta gpu sys nc ca cg cs lu wb wt L2::64B L2::128B L2::256B L1::no_allocate")
            || opcode.flag("L1::evict_normal L1::evict_unchanged L1::evict_first L1::evict_last")
            || opcode.flag("L2::evict_normal L2::evict_first L2::evict_last")
        {}
        let operands = &operands[..operands.len().saturating_sub(opcode.flag("L2::cache_hint").into())];
        let count = opcode.choice("v2 v4").map_or(1, |vector| if vector == "v2" { 2 } else { 4 });
        let (space, ty) = (opcode.take(Space::named), opcode.ty().ok_or(UNKNOWN)?);
        let (to, address, from) = match (opcode.name, operands) {
            ("ld" | "ldu", [to, address]) if to.items().len() == count => (to.items(), address, &[][..]),
            ("st", [address, from]) if from.items().len() == count => (&[][..], address, from.items()),
            ("atom", [to, address, from @ ..]) if count == 1 => (to.items(), address, from),
            ("red", [address, from @ ..]) if count == 1 => (&[][..], address, from),
            _ => return Err(OPERANDS.into()),
        };
        let Operand::Offset(base, offset) = address else { return Err(OPERANDS.into()) };
        let access =
            Access { space, base: self.source(base, Type::B64)?, offset: *offset, ty, bytes: count * ty.bytes() };
        let to = to.iter().map(|to| self.register(to)).collect::<Result<Vec<_>, _>>()?;
        let from = self.sources(from, ty)?;
        self.emit(match opcode.name {
            "ld" | "ldu" => Operation::Load { access, to, polls },
            "st" => Operation::Store { access, from },
            _ => {
                let function = arithmetic::atomic(opcode, ty).ok_or(UNKNOWN)?;
                if function.arity != 1 + from.len() {
                    return Err(OPERANDS.into());
                }
                let to = to.first().copied().unwrap_or(SCRATCH);
                Operation::Atomic { access, function, to, from: [from[0], from[from.len() - 1]] }
            }
        });
        Ok(())
    }

    fn control(&mut self, opcode: &mut Opcode, operands: &'a [Operand]) -> Result<(), String> {
        opcode.flag("uni");
        let operation = match (opcode.name, operands) {
            ("bra", [label]) => Operation::Branch { label: self.label(label)? },
            ("brx", [index, table]) if opcode.flag("idx") => {
                let Symbol::BranchTargets(labels) = self.symbol(table)? else {
                    return Err(OPERANDS.into());
                };
                let labels = labels.iter().map(|label| self.label(label)).collect::<Result<_, _>>()?;
                Operation::Switch { index: self.source(index, Type::B64)?, labels }
            }
            ("call", [Operand::List(results), Operand::Name(name), rest @ ..]) => {
                return self.inline(name, results, rest);
            }
            ("call", [Operand::Name(name), rest @ ..]) => return self.inline(name, &[], rest),
            ("ret", []) => self.returns.last().map_or(Operation::Exit, |&label| Operation::Branch { label }),
            ("exit", []) => Operation::Exit,
            ("trap", []) => Operation::Trap,
            _ => return Err(OPERANDS.into()),
        };
        self.emit(operation);
        Ok(())
    }

    /// Decodes a function in place of a call. Its parameters are other names for the caller's `.param` variables.
    fn inline(&mut self, name: &str, results: &[Operand<'a>], arguments: &[Operand<'a>]) -> Result<(), String> {
        let function = self.module.functions.iter().find(|function| function.name == name);
        let function = function.ok_or(format!("unknown function `{name}`"))?;
        let arguments = arguments.first().map_or(&[][..], Operand::items);
        if (results.len(), arguments.len()) != (function.results.len(), function.parameters.len()) {
            return Err(OPERANDS.into());
        }
        if self.returns.len() == MAX_CALL_DEPTH {
            return Err(format!("recursion through `{name}` is not supported"));
        }
        let mut scope = Scope::new();
        for (formal, actual) in function.results.iter().zip(results).chain(function.parameters.iter().zip(arguments)) {
            scope.insert(formal.name, self.symbol(actual)?);
        }
        let label = self.new_label();
        if let Some((predicate, wanted)) = self.guard {
            self.guard = Some((predicate, !wanted));
            self.emit(Operation::Branch { label });
        }
        let caller = (std::mem::take(&mut self.scopes), self.at);
        self.returns.push(label);
        self.scope(&function.body, scope)?;
        self.returns.pop();
        (self.scopes, self.at) = caller;
        self.kernel.labels[label] = self.kernel.code.len();
        Ok(())
    }

    fn collective(&mut self, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Result<(), String> {
        let aligned = opcode.flag("aligned") || opcode.name == "bar";
        let kind = if opcode.name == "bar" && opcode.flag("warp") { "warp" } else { opcode.name };
        opcode.flag("cta");
        opcode.flag("b32 u32 pred");
        let vote = opcode.choice("all and any or popc ballot").map(|vote| match vote {
            "all" | "and" => Vote::All,
            "any" | "or" => Vote::Any,
            "popc" => Vote::Count,
            _ => Vote::Ballot,
        });
        let ty = Type::B64;
        let operation = match (kind, opcode.choice("sync red").ok_or(UNKNOWN)?, vote, operands) {
            ("bar" | "barrier", "sync", None, [Operand::Bits(0)]) => Operation::Barrier { aligned, reduce: None },
            ("bar" | "barrier", "red", Some(vote), [to, Operand::Bits(0), predicate]) => Operation::Barrier {
                aligned: true,
                reduce: Some((vote, self.register(to)?, self.source(predicate, ty)?)),
            },
            ("warp", "sync", None, [members]) => {
                Operation::Collective { members: self.source(members, ty)?, exchange: Exchange::Nothing }
            }
            ("vote", "sync", Some(vote), [to, predicate, members]) => {
                let exchange = Exchange::Vote { vote, to: self.register(to)?, predicate: self.source(predicate, ty)? };
                Operation::Collective { members: self.source(members, ty)?, exchange }
            }
            ("shfl", "sync", None, [to, from @ ..]) => {
                let mode = match opcode.choice("up down bfly idx").ok_or(UNKNOWN)? {
                    "up" => Shuffle::Up,
                    "down" => Shuffle::Down,
                    "bfly" => Shuffle::Butterfly,
                    _ => Shuffle::Index,
                };
                let [value, lane, clamp, members] = self.sources(from, ty)?[..] else {
                    return Err(OPERANDS.into());
                };
                let in_range = to.items().get(1).map_or(Ok(SCRATCH), |predicate| self.register(predicate))?;
                let to = self.register(to.items().first().ok_or(OPERANDS)?)?;
                Operation::Collective {
                    members,
                    exchange: Exchange::Shuffle { mode, to, in_range, value, lane, clamp },
                }
            }
            _ => return Err(OPERANDS.into()),
        };
        self.emit(operation);
        Ok(())
    }
}
