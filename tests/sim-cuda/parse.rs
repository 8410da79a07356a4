//! PTX text to tokens, and the outline of a module. The bodies of functions are left for `decode` to read.

use crate::opcode::{Space, Type};

/// What was read, or what is wrong at the latest token.
pub type Parsed<T = ()> = Result<T, String>;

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
    /// The result, if there is one, and then the parameters.
    pub parameters: Vec<Declaration<'a>>,
    pub max_threads: u32,
    /// The token after the opening brace.
    pub body: usize,
}

pub struct Declaration<'a> {
    pub name: &'a str,
    pub space: Space,
    pub size: usize,
    pub align: usize,
    /// The leading bytes of the initial value.
    pub initial: Vec<u8>,
}

pub struct Tokens<'a> {
    /// Words and punctuation with their lines. An opcode with its modifiers is one word, but `.reg.b32` is two.
    all: Vec<(&'a str, u32)>,
    pub next: usize,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        let in_word = |c: char| c.is_ascii_alphanumeric() || "_$%:".contains(c);
        let mut all = Vec::new();
        for (line, number) in text.lines().zip(1..) {
            let mut rest = line.trim_start();
            while let Some(first) = rest.chars().next().filter(|_| !rest.starts_with("//")) {
                let goes_on = |c| in_word(first) && c == '.' || (in_word(first) || first == '.') && in_word(c);
                let tail = rest[first.len_utf8()..].trim_start_matches(goes_on);
                all.push((&rest[..rest.len() - tail.len()], number));
                rest = tail.trim_start();
            }
        }
        Self { all, next: 0 }
    }

    /// The line of the latest token.
    pub fn line(&self) -> u32 {
        self.all[..self.next].last().map_or(1, |token| token.1)
    }

    pub fn peek(&self) -> &'a str {
        self.all.get(self.next).map_or("", |token| token.0)
    }

    pub fn take(&mut self) -> Parsed<&'a str> {
        let token = self.all.get(self.next).ok_or("unexpected end of the text")?;
        self.next += 1;
        Ok(token.0)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let found = self.peek() == token;
        self.next += usize::from(found);
        found
    }

    pub fn expect(&mut self, token: &str) -> Parsed {
        let found = self.take()?;
        if found == token { Ok(()) } else { Err(format!("expected `{token}` but found `{found}`")) }
    }

    /// An integer, or the bits of a `0f` or `0d` literal.
    pub fn number(&mut self) -> Parsed<u64> {
        let (negative, word) = (self.eat("-"), self.take()?);
        let (digits, radix) = match word.split_at_checked(2) {
            Some(("0x" | "0X" | "0f" | "0F" | "0d" | "0D", hex)) => (hex, 16),
            _ => (word, if word.starts_with('0') { 8 } else { 10 }),
        };
        let value = u64::from_str_radix(digits.trim_end_matches('U'), radix);
        let value = value.map_err(|_| format!("expected a number but found `{word}`"))?;
        Ok(if negative { value.wrapping_neg() } else { value })
    }

    /// Items with commas between them, up to and including `end`.
    pub fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Skips what lies between a `{` that has been read and its `}`.
    fn skip_scope(&mut self) -> Parsed {
        while !self.eat("}") {
            if self.take()? == "{" {
                self.skip_scope()?;
            }
        }
        Ok(())
    }

    pub fn module(&mut self) -> Parsed<Module<'a>> {
        self.expect(".version")?;
        let version = self.take()?.split_once('.').and_then(|(a, b)| Some((a.parse().ok()?, b.parse().ok()?)));
        let mut module = Module { version: version.ok_or("malformed version")?, ..Module::default() };
        while self.next < self.all.len() {
            if self.eat(".target") || self.eat(".address_size") {
                self.take()?;
            } else if matches!(self.peek(), ".entry" | ".func") {
                module.functions.extend(self.function()?);
            } else if !(self.eat(".visible") || self.eat(".weak") || self.eat(";")) {
                module.variables.push(self.declaration()?);
            }
        }
        Ok(module)
    }

    /// A definition, or nothing for a prototype.
    fn function(&mut self) -> Parsed<Option<Function<'a>>> {
        let is_kernel = self.take()? == ".entry";
        let mut parameters = if self.eat("(") { self.list(")", Self::declaration)? } else { Vec::new() };
        let (name, mut max_threads) = (self.take()?, 1024);
        while !self.eat("{") {
            match self.take()? {
                ";" => return Ok(None),
                "(" => parameters.extend(self.list(")", Self::declaration)?),
                ".minnctapersm" | ".maxnreg" => _ = self.number()?,
                ".maxntid" => max_threads = self.number()? as u32,
                // The other dimensions of `.maxntid`.
                "," => max_threads *= self.number()? as u32,
                other => return Err(format!("unknown directive `{other}`")),
            }
        }
        let body = self.next;
        self.skip_scope()?;
        Ok(Some(Function { name, is_kernel, parameters, max_threads, body }))
    }

    pub fn declaration(&mut self) -> Parsed<Declaration<'a>> {
        let word = self.take()?;
        let space = word.strip_prefix('.').and_then(Space::named).ok_or(format!("unknown directive `{word}`"))?;
        let align = if self.eat(".align") { self.number()? as usize } else { 1 };
        let word = self.take()?;
        let ty = word.strip_prefix('.').and_then(Type::named).ok_or(format!("unknown type `{word}`"))?;
        // What a pointer parameter points to makes no difference here.
        while self.eat(".ptr") || self.eat(".global") || self.eat(".align") && self.number().is_ok() {}
        let (name, mut size) = (self.take()?, ty.bytes());
        if self.eat("[") {
            size *= self.number()? as usize;
            self.expect("]")?;
        }
        let values = match self.eat("=") {
            true if self.eat("{") => self.list("}", Self::number)?,
            true => vec![self.number()?],
            false => Vec::new(),
        };
        let initial = values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(ty.bytes())).collect();
        Ok(Declaration { name, space, size, align: align.max(ty.bytes()), initial })
    }
}
