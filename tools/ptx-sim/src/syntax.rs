//! From PTX text to declarations and statements.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

/// A parsed PTX file. Its kernels are compiled on demand.
#[derive(Debug, Default)]
pub struct Module {
    /// The PTX version times ten, such as 84.
    pub version: u32,
    /// The compute capability that it was written for.
    pub target: u32,
    /// Whether it runs on that capability alone, as `sm_90a` does.
    pub exact_target: bool,
    pub(crate) variables: Vec<Variable>,
    pub(crate) entries: HashMap<String, Entry>,
}

#[derive(Debug, Default)]
pub(crate) struct Entry {
    pub line: usize,
    pub parameters: Vec<Variable>,
    pub most_threads: Option<u64>,
    pub exact_threads: Option<u64>,
    pub body: Vec<Statement>,
}

#[derive(Clone, Debug)]
pub(crate) struct Variable {
    pub space: String,
    pub name: String,
    pub alignment: usize,
    /// `None` for dynamic shared memory.
    pub bytes: Option<usize>,
}

#[derive(Debug)]
pub(crate) enum Statement {
    Open,
    Close,
    Label(String),
    /// A name, and how many numbered registers it stands for.
    Registers(String, Option<usize>),
    Variable(Variable),
    Instruction(Instruction),
}

#[derive(Debug)]
pub(crate) struct Instruction {
    pub line: usize,
    pub guard: Option<Operand>,
    pub opcode: String,
    pub operands: Vec<Operand>,
}

#[derive(Clone, Debug)]
pub(crate) enum Operand {
    /// A register, variable or label, or a literal.
    Word(String),
    Not(String),
    /// Both `{a, b}` and `a|b`.
    List(Vec<Operand>),
    Address(String, i64),
    /// A tensor map, and indices into its tensor.
    Element(String, Box<Operand>),
}

struct Tokens<'a> {
    tokens: Vec<(&'a str, usize)>,
    next: usize,
}

impl<'a> Tokens<'a> {
    fn new(text: &'a str) -> Self {
        let mut tokens = Vec::new();
        let in_word = |c: char| c.is_ascii_alphanumeric() || "_$%.".contains(c);
        for (number, line) in (1..).zip(text.lines()) {
            let mut rest = line.split("//").next().unwrap_or_default().trim();
            // These two end with their line, not with a semicolon.
            if rest.starts_with(".loc\t") || rest.starts_with(".loc ") || rest.starts_with(".file") {
                continue;
            }
            while let Some(first) = rest.chars().next() {
                let mut end = if in_word(first) { 0 } else { first.len_utf8() };
                while in_word(first) && end < rest.len() {
                    match rest[end..].chars().next() {
                        Some(':') if rest[end..].starts_with("::") => end += 2,
                        Some(c) if in_word(c) => end += 1,
                        _ => break,
                    }
                }
                tokens.push((&rest[..end], number));
                rest = rest[end..].trim_start();
            }
        }
        Self { tokens, next: 0 }
    }

    fn peek(&self) -> &'a str {
        self.tokens.get(self.next).map_or("", |token| token.0)
    }

    fn line(&self) -> usize {
        self.tokens.get(self.next).or(self.tokens.last()).map_or(0, |token| token.1)
    }

    fn take(&mut self) -> Result<&'a str> {
        let token = self.tokens.get(self.next).context("the text ends early")?.0;
        self.next += 1;
        Ok(token)
    }

    fn skip(&mut self, token: &str) -> bool {
        let found = self.peek() == token;
        self.next += usize::from(found);
        found
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        ensure!(self.skip(token), "expected {token:?}, not {:?}", self.peek());
        Ok(())
    }

    fn number(&mut self) -> Result<u64> {
        literal(self.take()?).context("expected a number")
    }

    /// Items with commas between them, up to `end`.
    fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.skip(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn variable(&mut self) -> Result<Variable> {
        let space = self.take()?.trim_start_matches('.').to_owned();
        let mut alignment = 1;
        let mut size = 0;
        let mut is_pointer = false;
        while self.peek().starts_with('.') {
            match self.take()? {
                ".ptr" => is_pointer = true,
                ".global" | ".shared" if is_pointer => {}
                // After `.ptr` the alignment is the pointee's.
                ".align" => alignment = self.number().map(|value| if is_pointer { 1 } else { value as usize })?,
                kind => {
                    size = kind
                        .get(2..)
                        .and_then(|bits| bits.parse::<usize>().ok())
                        .with_context(|| format!("unknown type {kind}"))?
                        / 8
                }
            }
        }
        let name = self.take()?.to_owned();
        let count = if self.skip("[") { self.list("]", Self::number)?.pop() } else { Some(1) };
        Ok(Variable { space, name, alignment: alignment.max(size), bytes: count.map(|count| count as usize * size) })
    }

    fn word(&mut self) -> Result<String> {
        Ok(if self.skip("-") { "-" } else { "" }.to_owned() + self.take()?)
    }

    fn operand(&mut self) -> Result<Operand> {
        if self.skip("{") {
            return self.list("}", Self::operand).map(Operand::List);
        }
        if self.skip("!") {
            return self.word().map(Operand::Not);
        }
        if self.skip("[") {
            let base = self.word()?;
            if self.skip(",") {
                let indices = Box::new(self.operand()?);
                return self.expect("]").map(|()| Operand::Element(base, indices));
            }
            let offset = if self.skip("+") { literal(&self.word()?).context("expected an offset")? } else { 0 };
            return self.expect("]").map(|()| Operand::Address(base, offset as i64));
        }
        let word = Operand::Word(self.word()?);
        Ok(if self.skip("|") { Operand::List(vec![word, Operand::Word(self.word()?)]) } else { word })
    }

    fn entry(&mut self) -> Result<Entry> {
        let mut entry = Entry { line: self.line(), ..Entry::default() };
        if self.skip("(") {
            entry.parameters = self.list(")", Self::variable)?;
        }
        while !self.skip("{") {
            let directive = self.take()?;
            let mut product = self.number()?;
            while self.skip(",") {
                product *= self.number()?;
            }
            match directive {
                ".maxntid" => entry.most_threads = Some(product),
                ".reqntid" => entry.exact_threads = Some(product),
                ".minnctapersm" | ".maxnreg" => {}
                _ => bail!("unknown directive {directive}"),
            }
        }
        let mut depth = 1;
        while depth > 0 {
            depth += i32::from(self.peek() == "{") - i32::from(self.peek() == "}");
            self.statement(&mut entry.body)?;
        }
        entry.body.pop();
        Ok(entry)
    }

    fn statement(&mut self, body: &mut Vec<Statement>) -> Result<()> {
        let line = self.line();
        if [".shared", ".local"].contains(&self.peek()) {
            body.push(Statement::Variable(self.variable()?));
            return self.expect(";");
        }
        let guard = if self.skip("@") { Some(self.operand()?) } else { None };
        match self.take()? {
            "{" => body.push(Statement::Open),
            "}" => body.push(Statement::Close),
            ";" => {}
            ".pragma" => while self.take()? != ";" {},
            first if first.starts_with(".reg") => {
                self.next += usize::from(first == ".reg");
                body.extend(self.list(";", |tokens| {
                    let name = tokens.word()?;
                    let count = if tokens.skip("<") { tokens.list(">", Self::number)?.pop() } else { None };
                    Ok(Statement::Registers(name, count.map(|count| count as usize)))
                })?);
            }
            label if self.skip(":") => body.push(Statement::Label(label.to_owned())),
            opcode => body.push(Statement::Instruction(Instruction {
                line,
                guard,
                opcode: opcode.to_owned(),
                operands: self.list(";", Self::operand)?,
            })),
        }
        Ok(())
    }

    fn module(&mut self) -> Result<Module> {
        let mut module = Module::default();
        while !self.peek().is_empty() {
            if self.peek() == ".shared" {
                module.variables.push(self.variable()?);
                self.expect(";")?;
                continue;
            }
            match self.take()? {
                ".version" => module.version = self.take()?.replace('.', "").parse()?,
                ".target" => {
                    let name = self.take()?.trim_start_matches("sm_");
                    (module.target, module.exact_target) = (name.trim_end_matches('a').parse()?, name.ends_with('a'));
                }
                ".address_size" => self.expect("64")?,
                ".visible" | ".extern" => {}
                ".entry" => drop(module.entries.insert(self.take()?.to_owned(), self.entry()?)),
                other => bail!("{other} is not supported outside a kernel"),
            }
        }
        ensure!(module.version > 0 && module.target > 0, "there is no .version or no .target");
        Ok(module)
    }
}

impl Module {
    /// Parses `text`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut tokens = Tokens::new(text);
        tokens.module().with_context(|| format!("line {}", tokens.line()))
    }

    /// The names of the kernels.
    pub fn kernels(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }
}

/// The bits of an integer, or of a float in hexadecimal.
pub(crate) fn literal(word: &str) -> Option<u64> {
    if let Some(magnitude) = word.strip_prefix('-') {
        return literal(magnitude).map(u64::wrapping_neg);
    }
    let digits = word.trim_end_matches('U');
    match digits.get(..2) {
        Some("0x" | "0X" | "0f" | "0F" | "0d" | "0D") => u64::from_str_radix(&digits[2..], 16).ok(),
        _ => digits.parse().ok(),
    }
}
