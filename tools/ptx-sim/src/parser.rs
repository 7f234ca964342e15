//! Parses PTX text by recursive descent.

use anyhow::{Context, Result, bail, ensure};

use crate::syntax::{Entry, Instruction, Module, Operand, Statement, Variable, parse_literal};

impl Module {
    /// Parses `text`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut parser = Parser { tokens: tokenize(text), position: 0 };
        parser.module().with_context(|| format!("line {}", parser.line()))
    }
}

/// A word, which may hold dots and `::`, or one character of punctuation.
struct Token<'a> {
    text: &'a str,
    /// Counted from one.
    line: usize,
}

fn tokenize(text: &str) -> Vec<Token<'_>> {
    let mut tokens = Vec::new();
    for (line, line_text) in (1..).zip(text.lines()) {
        let mut remaining = line_text.split("//").next().unwrap_or_default().trim();
        // These debugging directives end with their line, not with a semicolon.
        if remaining.starts_with(".loc\t") || remaining.starts_with(".loc ") || remaining.starts_with(".file") {
            continue;
        }
        while let Some(first) = remaining.chars().next() {
            let (text, after) = remaining.split_at(word_length(remaining).max(first.len_utf8()));
            tokens.push(Token { text, line });
            remaining = after.trim_start();
        }
    }
    tokens
}

/// The length of the word that `text` starts with, or zero.
fn word_length(text: &str) -> usize {
    let mut length = 0;
    loop {
        match text.as_bytes()[length..] {
            [b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_' | b'$' | b'%' | b'.', ..] => length += 1,
            [b':', b':', ..] if length > 0 => length += 2,
            _ => return length,
        }
    }
}

struct Parser<'a> {
    tokens: Vec<Token<'a>>,
    /// The index of the next token.
    position: usize,
}

impl<'a> Parser<'a> {
    /// The next token, which is empty at the end of the text.
    fn peek(&self) -> &'a str {
        self.tokens.get(self.position).map_or("", |token| token.text)
    }

    fn line(&self) -> usize {
        self.tokens.get(self.position).or(self.tokens.last()).map_or(0, |token| token.line)
    }

    fn take(&mut self) -> Result<&'a str> {
        let token = self.tokens.get(self.position).context("the text ends early")?;
        self.position += 1;
        Ok(token.text)
    }

    /// Takes the next token if it is `token`, and says whether it was.
    fn accept(&mut self, token: &str) -> bool {
        let is_next = self.peek() == token;
        self.position += usize::from(is_next);
        is_next
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        ensure!(self.accept(token), "expected {token:?}, not {:?}", self.peek());
        Ok(())
    }

    fn number(&mut self) -> Result<u64> {
        parse_literal(self.take()?).context("expected a number")
    }

    /// A name or a literal, with its minus sign.
    fn word(&mut self) -> Result<String> {
        let sign = if self.accept("-") { "-" } else { "" };
        Ok([sign, self.take()?].concat())
    }

    /// Items with commas between them, up to and including `end`.
    fn list<T>(&mut self, end: &str, item: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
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
                    let architecture = self.take()?.trim_start_matches("sm_");
                    module.target = architecture.trim_end_matches('a').parse()?;
                    module.is_architecture_specific = architecture.ends_with('a');
                }
                ".address_size" => self.expect("64")?,
                ".visible" | ".extern" => {}
                ".entry" => {
                    let name = self.take()?.to_owned();
                    module.entries.insert(name, self.entry()?);
                }
                other => bail!("{other} is not supported outside a kernel"),
            }
        }
        ensure!(module.version > 0 && module.target > 0, "there is no .version or no .target");
        Ok(module)
    }

    /// A declaration such as `.shared .align 16 .b8 tile[1024]`.
    fn variable(&mut self) -> Result<Variable> {
        let state_space = self.take()?.trim_start_matches('.').to_owned();
        let mut alignment = 1;
        let mut element_bytes = 0;
        let mut is_pointer = false;
        while self.peek().starts_with('.') {
            match self.take()? {
                ".ptr" => is_pointer = true,
                ".global" | ".shared" if is_pointer => {}
                ".align" => {
                    let stated = self.number()? as usize;
                    // After `.ptr` the alignment is the pointee's.
                    alignment = if is_pointer { 1 } else { stated };
                }
                type_name => {
                    let bits = type_name.get(2..).and_then(|digits| digits.parse::<usize>().ok());
                    element_bytes = bits.with_context(|| format!("unknown type {type_name}"))? / 8;
                }
            }
        }
        let name = self.take()?.to_owned();
        let element_count = if self.accept("[") { self.list("]", Self::number)?.pop() } else { Some(1) };
        let bytes = element_count.map(|count| count as usize * element_bytes);
        Ok(Variable { state_space, name, alignment: alignment.max(element_bytes), bytes })
    }

    /// All of a kernel after its name.
    fn entry(&mut self) -> Result<Entry> {
        let mut entry = Entry { line: self.line(), ..Entry::default() };
        if self.accept("(") {
            entry.parameters = self.list(")", Self::variable)?;
        }

        while !self.accept("{") {
            let directive = self.take()?;
            if directive == ".explicitcluster" {
                continue;
            }
            let width = self.number()?;
            let mut product = width;
            while self.accept(",") {
                product *= self.number()?;
            }
            match directive {
                ".maxntid" => entry.max_threads = Some(product),
                ".reqntid" => entry.required_threads = Some(product),
                ".reqnctapercluster" if product == width => entry.cluster_size = Some(width as usize),
                ".minnctapersm" | ".maxnreg" => {}
                _ => bail!("unknown directive {directive}"),
            }
        }

        let mut nested_scopes = 0;
        while nested_scopes > 0 || !self.accept("}") {
            match self.peek() {
                "{" => nested_scopes += 1,
                "}" => nested_scopes -= 1,
                _ => {}
            }
            self.statement(&mut entry.body)?;
        }
        Ok(entry)
    }

    /// Adds the next statement to `body`. A declaration of several registers adds several.
    fn statement(&mut self, body: &mut Vec<Statement>) -> Result<()> {
        let line = self.line();
        if matches!(self.peek(), ".shared" | ".local") {
            body.push(Statement::Variable(self.variable()?));
            return self.expect(";");
        }
        let guard = if self.accept("@") { Some(self.operand()?) } else { None };
        match self.take()? {
            "{" => body.push(Statement::OpenScope),
            "}" => body.push(Statement::CloseScope),
            ";" => {}
            ".pragma" => while self.take()? != ";" {},
            directive if directive.starts_with(".reg") => {
                // Registers have no type here. It is a token of its own, unless it is joined on as in `.reg.b32`.
                if directive == ".reg" {
                    self.take()?;
                }
                body.extend(self.list(";", Self::registers)?);
            }
            label if self.accept(":") => body.push(Statement::Label(label.to_owned())),
            opcode => {
                let operands = self.list(";", Self::operand)?;
                body.push(Statement::Instruction(Instruction { line, guard, opcode: opcode.to_owned(), operands }));
            }
        }
        Ok(())
    }

    fn registers(&mut self) -> Result<Statement> {
        let name = self.word()?;
        let count = if self.accept("<") { self.list(">", Self::number)?.pop() } else { None };
        Ok(Statement::Registers { name, count: count.map(|count| count as usize) })
    }

    fn operand(&mut self) -> Result<Operand> {
        if self.accept("{") {
            return self.list("}", Self::operand).map(Operand::List);
        }
        if self.accept("!") {
            return self.word().map(Operand::Not);
        }
        if self.accept("[") {
            let operand = self.address()?;
            self.expect("]")?;
            return Ok(operand);
        }
        let word = Operand::Word(self.word()?);
        Ok(if self.accept("|") { Operand::List(vec![word, Operand::Word(self.word()?)]) } else { word })
    }

    /// What stands between square brackets.
    fn address(&mut self) -> Result<Operand> {
        let base = self.word()?;
        if self.accept(",") {
            return Ok(Operand::TensorElement { map: base, coordinates: Box::new(self.operand()?) });
        }
        let offset = if self.accept("+") { parse_literal(&self.word()?).context("expected an offset")? } else { 0 };
        Ok(Operand::Address { base, offset: offset as i64 })
    }
}
