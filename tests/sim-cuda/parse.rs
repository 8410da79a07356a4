//! PTX text to a syntax tree that borrows from it.

use crate::fault::{Fault, INVALID_PTX, Result};
use crate::opcode::{Space, Type};

#[derive(Default)]
pub struct Module<'a> {
    /// The major and minor version of the instruction set.
    pub version: (u32, u32),
    pub variables: Vec<Declaration<'a>>,
    pub functions: Vec<Function<'a>>,
}

pub struct Function<'a> {
    pub name: &'a str,
    pub is_kernel: bool,
    pub results: Vec<Declaration<'a>>,
    pub parameters: Vec<Declaration<'a>>,
    pub max_threads: u32,
    pub body: Vec<Statement<'a>>,
}

pub struct Declaration<'a> {
    pub name: &'a str,
    pub space: Space,
    pub size: usize,
    pub align: usize,
    /// The leading bytes of the initial value.
    pub initial: Vec<u8>,
}

pub enum Statement<'a> {
    /// One register, or `name<count>`.
    Register(&'a str, Option<u64>),
    Variable(Declaration<'a>),
    Label(&'a str),
    BranchTargets(&'a str, Vec<Operand<'a>>),
    Scope(Vec<Statement<'a>>),
    Instruction(Instruction<'a>),
}

pub struct Instruction<'a> {
    pub line: u32,
    pub guard: Option<Operand<'a>>,
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

#[derive(Debug)]
pub enum Operand<'a> {
    Name(&'a str),
    Not(&'a str),
    /// An integer, or the bits of a `0f` literal.
    Bits(u64),
    Double(f64),
    /// `[base+offset]` or `variable+offset`.
    Offset(Box<Operand<'a>>, u64),
    /// `{a, b}`, `(a, b)` or `a|b`.
    List(Vec<Operand<'a>>),
}

impl Operand<'_> {
    /// The members of a list, or else the operand alone.
    pub fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { std::slice::from_ref(self) }
    }

    /// The value of a literal, where one of the given type is expected.
    pub fn literal(&self, ty: Type) -> Option<u64> {
        match *self {
            Self::Bits(bits) => Some(bits),
            Self::Double(value) if ty.bits == 32 => Some((value as f32).to_bits().into()),
            Self::Double(value) => Some(value.to_bits()),
            _ => None,
        }
    }
}

pub fn parse(text: &str) -> Result<Module<'_>> {
    let mut parser = Parser { tokens: tokens(text), next: 0 };
    parser.module().map_err(|message| {
        let line = parser.tokens.get(parser.next.saturating_sub(1)).or(parser.tokens.last()).map_or(1, |token| token.1);
        Fault::new(INVALID_PTX, format!("{message} at PTX line {line}"))
    })
}

/// Words and punctuation with their lines. An opcode with its modifiers is one word, but `.reg.b32` is two.
fn tokens(text: &str) -> Vec<(&str, u32)> {
    let in_word = |c: char| c.is_ascii_alphanumeric() || "_$%".contains(c);
    let mut tokens = Vec::new();
    let (mut rest, mut line) = (text, 1);
    while let Some(first) = rest.chars().next() {
        let through = |end: &str| rest[1..].find(end).map_or(rest.len(), |at| 1 + at + end.len());
        let (length, keep) = if ["//", ".loc\t", ".loc ", ".file"].iter().any(|start| rest.starts_with(start)) {
            (through("\n"), false)
        } else if rest.starts_with("/*") {
            (through("*/"), false)
        } else if first == '"' {
            (through("\""), true)
        } else if first == '.' || in_word(first) {
            let mut tail = rest[1..].trim_start_matches(in_word);
            while let Some(more) = tail.strip_prefix("::").or(tail.strip_prefix('.').filter(|_| first != '.')) {
                tail = more.trim_start_matches(in_word);
            }
            (rest.len() - tail.len(), true)
        } else {
            (first.len_utf8(), !first.is_whitespace())
        };
        let token;
        (token, rest) = rest.split_at(length);
        tokens.extend(keep.then_some((token, line)));
        line += token.matches('\n').count() as u32;
    }
    tokens
}

fn number(word: &str) -> Option<Operand<'static>> {
    let digits = |text: &str, radix| u64::from_str_radix(text.trim_end_matches('U'), radix).ok();
    match word.split_at_checked(2) {
        Some(("0x" | "0X" | "0f" | "0F", hex)) => digits(hex, 16).map(Operand::Bits),
        Some(("0d" | "0D", hex)) => digits(hex, 16).map(f64::from_bits).map(Operand::Double),
        _ if word.contains('.') => word.parse().ok().map(Operand::Double),
        _ => digits(word, if word.starts_with('0') { 8 } else { 10 }).map(Operand::Bits),
    }
}

struct Parser<'a> {
    tokens: Vec<(&'a str, u32)>,
    next: usize,
}

impl<'a> Parser<'a> {
    fn peek(&self) -> &'a str {
        self.tokens.get(self.next).map_or("", |token| token.0)
    }

    fn take(&mut self) -> Result<&'a str, String> {
        let token = self.tokens.get(self.next).ok_or("unexpected end of the text")?;
        self.next += 1;
        Ok(token.0)
    }

    fn eat(&mut self, token: &str) -> bool {
        let found = self.peek() == token;
        self.next += usize::from(found);
        found
    }

    fn expect(&mut self, token: &str) -> Result<(), String> {
        let found = self.take()?;
        if found == token { Ok(()) } else { Err(format!("expected `{token}` but found `{found}`")) }
    }

    fn integer(&mut self) -> Result<u64, String> {
        match self.operand()? {
            Operand::Bits(value) => Ok(value),
            other => Err(format!("expected an integer but found {other:?}")),
        }
    }

    /// Items with commas between them, up to and including `end`.
    fn list<T>(&mut self, end: &str, item: fn(&mut Self) -> Result<T, String>) -> Result<Vec<T>, String> {
        let mut items = Vec::new();
        while !self.eat(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn module(&mut self) -> Result<Module<'a>, String> {
        let mut module = Module::default();
        self.expect(".version")?;
        let version = self.take()?.split_once('.').and_then(|(a, b)| Some((a.parse().ok()?, b.parse().ok()?)));
        module.version = version.ok_or("malformed version")?;
        self.expect(".target")?;
        self.take()?;
        self.expect(".address_size")?;
        self.expect("64")?;
        while self.next < self.tokens.len() {
            match self.peek() {
                ".visible" | ".weak" | ".extern" => self.next += 1,
                ".section" => while self.take()? != "}" {},
                ".entry" | ".func" => module.functions.extend(self.function()?),
                _ => {
                    module.variables.push(self.declaration()?);
                    self.expect(";")?;
                }
            }
        }
        Ok(module)
    }

    /// A definition, or nothing for a prototype.
    fn function(&mut self) -> Result<Option<Function<'a>>, String> {
        let is_kernel = self.take()? == ".entry";
        let results = if self.eat("(") { self.list(")", Self::declaration)? } else { Vec::new() };
        let name = self.take()?;
        let parameters = if self.eat("(") { self.list(")", Self::declaration)? } else { Vec::new() };
        let mut max_threads = 1024;
        loop {
            match self.take()? {
                ";" => return Ok(None),
                "{" => break,
                ".noreturn" => {}
                ".minnctapersm" | ".maxnreg" => _ = self.integer()?,
                ".maxntid" => {
                    max_threads = self.integer()? as u32;
                    while self.eat(",") {
                        max_threads *= self.integer()? as u32;
                    }
                }
                other => return Err(format!("unknown directive `{other}`")),
            }
        }
        Ok(Some(Function { name, is_kernel, results, parameters, max_threads, body: self.scope()? }))
    }

    fn declaration(&mut self) -> Result<Declaration<'a>, String> {
        let word = self.take()?;
        let space = word.strip_prefix('.').and_then(Space::named).ok_or(format!("unknown directive `{word}`"))?;
        let mut align = if self.eat(".align") { self.integer()? as usize } else { 1 };
        let word = self.take()?;
        let ty = word.strip_prefix('.').and_then(Type::named).ok_or(format!("unknown type `{word}`"))?;
        align = align.max(ty.bytes());
        if self.eat(".ptr") {
            self.eat(".global");
            if self.eat(".align") {
                self.integer()?;
            }
        }
        let name = self.take()?;
        let mut size = ty.bytes();
        while self.eat("[") {
            size *= self.integer().map_err(|_| format!("`{name}` has no static size"))? as usize;
            self.expect("]")?;
        }
        let mut initial = Vec::new();
        if self.eat("=") {
            for item in self.operand()?.items() {
                let value = item.literal(ty).ok_or(format!("unsupported initialiser {item:?}"))?;
                initial.extend(&value.to_le_bytes()[..ty.bytes()]);
            }
        }
        Ok(Declaration { name, space, size, align, initial })
    }

    /// Statements, up to and including the closing brace.
    fn scope(&mut self) -> Result<Vec<Statement<'a>>, String> {
        let mut body = Vec::new();
        while !self.eat("}") {
            if self.eat("{") {
                body.push(Statement::Scope(self.scope()?));
            } else if self.eat(".pragma") {
                self.list(";", Self::take)?;
            } else if self.eat(".reg") {
                self.take()?;
                body.extend(self.list(";", Self::register)?);
            } else if self.peek().starts_with('.') {
                body.push(Statement::Variable(self.declaration()?));
                self.expect(";")?;
            } else if !self.eat(";") {
                let guard = if self.eat("@") { Some(self.operand()?) } else { None };
                let word = self.take()?;
                let line = self.tokens[self.next - 1].1;
                body.push(if !self.eat(":") {
                    let operands = self.list(";", Self::operand)?;
                    Statement::Instruction(Instruction { line, guard, opcode: word, operands })
                } else if self.eat(".branchtargets") {
                    Statement::BranchTargets(word, self.list(";", Self::operand)?)
                } else {
                    Statement::Label(word)
                });
            }
        }
        Ok(body)
    }

    fn register(&mut self) -> Result<Statement<'a>, String> {
        let name = self.take()?;
        if !self.eat("<") {
            return Ok(Statement::Register(name, None));
        }
        let count = self.integer()?;
        self.expect(">")?;
        Ok(Statement::Register(name, Some(count)))
    }

    fn operand(&mut self) -> Result<Operand<'a>, String> {
        let first = match self.take()? {
            "{" => Operand::List(self.list("}", Self::operand)?),
            "(" => Operand::List(self.list(")", Self::operand)?),
            "!" => Operand::Not(self.take()?),
            "[" => {
                let address = self.operand()?;
                self.expect("]")?;
                if let Operand::Offset(..) = address { address } else { Operand::Offset(address.into(), 0) }
            }
            "-" => match number(self.take()?) {
                Some(Operand::Bits(value)) => Operand::Bits(value.wrapping_neg()),
                Some(Operand::Double(value)) => Operand::Double(-value),
                _ => return Err("expected a number after `-`".into()),
            },
            word if word.starts_with(|c: char| c.is_ascii_digit()) => {
                number(word).ok_or(format!("malformed number `{word}`"))?
            }
            word => Operand::Name(word),
        };
        Ok(if self.eat("+") {
            Operand::Offset(first.into(), self.integer()?)
        } else if self.eat("|") {
            Operand::List(vec![first, self.operand()?])
        } else {
            first
        })
    }
}
