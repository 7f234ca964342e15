//! Resolves a kernel's names, and turns each instruction into something to run.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use crate::instructions::{self, Effect};
use crate::products::Uses;
use crate::syntax::{Entry, Module, Operand, Statement, Variable, literal};

/// An index into a warp's registers. Literals and special registers have one too.
pub(crate) type Register = usize;

/// In the order of their registers.
pub(crate) const SPECIAL: [&str; 14] = [
    "%tid.x",
    "%tid.y",
    "%tid.z",
    "%ntid.x",
    "%ntid.y",
    "%ntid.z",
    "%ctaid.x",
    "%ctaid.y",
    "%ctaid.z",
    "%nctaid.x",
    "%nctaid.y",
    "%nctaid.z",
    "%laneid",
    "_",
];

const ORDERING_OPCODES: [&str; 11] = [
    "bar",
    "fence",
    "membar",
    "mbarrier.try_wait",
    "cp.async.commit",
    "cp.async.wait",
    "cp.async.bulk.commit",
    "cp.async.bulk.wait",
    "wgmma.fence",
    "wgmma.commit",
    "wgmma.wait",
];

/// A kernel that is ready to launch.
pub struct Kernel {
    pub(crate) name: String,
    /// Of its `.entry`.
    pub(crate) line: usize,
    pub(crate) code: Vec<Compiled>,
    pub(crate) registers: usize,
    pub(crate) has_wgmma: bool,
    pub(crate) constants: Vec<(Register, u64)>,
    pub(crate) parameters: Vec<Range<usize>>,
    pub(crate) shared_bytes: usize,
    pub(crate) local_bytes: usize,
    pub(crate) most_threads: Option<u64>,
    pub(crate) exact_threads: Option<u64>,
}

pub(crate) struct Compiled {
    /// A predicate, and the value that lets a lane run.
    pub guard: Option<(Register, bool)>,
    pub effect: Effect,
    pub uses: Uses,
    /// Whether it is a fence, a wait or a barrier, or commits what a wait is for.
    pub orders: bool,
    pub line: usize,
    pub opcode: String,
}

#[derive(Default)]
pub(crate) struct Names<'a> {
    pub target: u32,
    pub is_exact: bool,
    /// The declared registers that the present instruction has named.
    pub used: Vec<Register>,
    scopes: Vec<HashMap<String, Register>>,
    /// For each open scope.
    labels: Vec<HashMap<&'a str, usize>>,
    /// Shared variables of the module, which take room once they are used.
    outer: HashMap<&'a str, &'a Variable>,
    literals: HashMap<u64, Register>,
    registers: usize,
    dynamic: Vec<(Register, usize)>,
    shared_bytes: usize,
    local_bytes: usize,
}

impl Names<'_> {
    fn fresh(&mut self) -> Register {
        self.registers += 1;
        self.registers - 1
    }

    pub fn constant(&mut self, value: u64) -> Register {
        self.literals.get(&value).copied().unwrap_or_else(|| {
            let register = self.fresh();
            *self.literals.entry(value).or_insert(register)
        })
    }

    fn define(&mut self, name: String, register: Register) {
        self.scopes.last_mut().expect("the kernel's scope is open").insert(name, register);
    }

    /// A register that holds the variable's address.
    fn place(&mut self, variable: &Variable) -> Register {
        let Some(bytes) = variable.bytes else {
            let register = self.fresh();
            self.dynamic.push((register, variable.alignment));
            return register;
        };
        let end = if variable.space == "local" { &mut self.local_bytes } else { &mut self.shared_bytes };
        let start = end.next_multiple_of(variable.alignment);
        *end = start + bytes;
        self.constant(start as u64)
    }

    pub fn named(&mut self, name: &str) -> Result<Register> {
        if let Some(&register) = self.scopes.iter().rev().find_map(|scope| scope.get(name)) {
            self.used.push(register);
            return Ok(register);
        }
        if let Some(variable) = self.outer.remove(name) {
            let register = self.place(variable);
            self.scopes[0].insert(name.to_owned(), register);
            return Ok(register);
        }
        let value = if name == "WARP_SZ" { Some(32) } else { literal(name) };
        value.map(|value| self.constant(value)).with_context(|| format!("{name} is not declared"))
    }

    pub fn register(&mut self, operand: &Operand) -> Result<Register> {
        match self.list(operand)?[..] {
            [only] => Ok(only),
            _ => bail!("expected one register, not {operand:?}"),
        }
    }

    pub fn list(&mut self, operand: &Operand) -> Result<Vec<Register>> {
        match operand {
            Operand::Word(name) => Ok(vec![self.named(name)?]),
            Operand::List(items) => items.iter().map(|item| self.register(item)).collect(),
            _ => bail!("expected registers, not {operand:?}"),
        }
    }

    /// A predicate, and the value that counts as true.
    pub fn condition(&mut self, operand: &Operand) -> Result<(Register, bool)> {
        if let Operand::Not(name) = operand {
            Ok((self.named(name)?, false))
        } else {
            Ok((self.register(operand)?, true))
        }
    }

    pub fn label(&self, operand: &Operand) -> Result<usize> {
        let Operand::Word(name) = operand else { bail!("expected a label, not {operand:?}") };
        self.labels
            .iter()
            .rev()
            .find_map(|scope| scope.get(name.as_str()))
            .copied()
            .with_context(|| format!("there is no label {name}"))
    }
}

impl Kernel {
    /// Compiles the kernel called `name`. An instruction that the interpreter does not know is an error.
    pub fn new(module: &Module, name: &str) -> Result<Self> {
        let entry = module.entries.get(name).with_context(|| format!("there is no kernel called {name}"))?;
        let mut names = Names {
            target: module.target,
            is_exact: module.exact_target,
            registers: SPECIAL.len(),
            ..Names::default()
        };
        names.scopes.push(SPECIAL.iter().enumerate().map(|(register, &name)| (name.to_owned(), register)).collect());
        names.outer = module.variables.iter().map(|variable| (variable.name.as_str(), variable)).collect();
        let mut parameters: Vec<Range<usize>> = Vec::new();
        for parameter in &entry.parameters {
            let start = parameters.last().map_or(0, |last| last.end).next_multiple_of(parameter.alignment);
            parameters.push(start..start + parameter.bytes.context("a parameter has no size")?);
            let address = names.constant(start as u64);
            names.define(parameter.name.clone(), address);
        }
        let code = compile_body(entry, &mut names).with_context(|| format!("kernel {name}"))?;
        let shared_bytes =
            names.dynamic.iter().fold(names.shared_bytes, |bytes, (_, alignment)| bytes.next_multiple_of(*alignment));
        let dynamic = names.dynamic.iter().map(|&(register, _)| (register, shared_bytes as u64));
        Ok(Self {
            name: name.to_owned(),
            line: entry.line,
            has_wgmma: code.iter().any(|instruction| instruction.opcode.starts_with("wgmma")),
            code,
            registers: names.registers,
            constants: names.literals.iter().map(|(&value, &register)| (register, value)).chain(dynamic).collect(),
            parameters,
            shared_bytes,
            local_bytes: names.local_bytes,
            most_threads: entry.most_threads,
            exact_threads: entry.exact_threads,
        })
    }
}

/// The labels of each scope, in the order that the scopes open.
fn labels_of(entry: &Entry) -> Result<Vec<HashMap<&str, usize>>> {
    let mut all = vec![HashMap::new()];
    let mut open = vec![0];
    let mut count = 0;
    for statement in &entry.body {
        match statement {
            Statement::Open => {
                open.push(all.len());
                all.push(HashMap::new());
            }
            Statement::Close => drop(open.pop()),
            Statement::Label(label) => {
                let scope = &mut all[open[open.len() - 1]];
                ensure!(scope.insert(label.as_str(), count).is_none(), "the label {label} is repeated")
            }
            Statement::Instruction(_) => count += 1,
            _ => {}
        }
    }
    Ok(all)
}

fn compile_body<'a>(entry: &'a Entry, names: &mut Names<'a>) -> Result<Vec<Compiled>> {
    let mut code = Vec::new();
    let mut labels = labels_of(entry)?.into_iter();
    names.labels.extend(labels.next());
    for statement in &entry.body {
        match statement {
            Statement::Open => {
                names.scopes.push(HashMap::new());
                names.labels.extend(labels.next());
            }
            Statement::Close => drop((names.scopes.pop(), names.labels.pop())),
            Statement::Label(_) => {}
            Statement::Registers(name, count) => {
                for name in count.map_or_else(
                    || vec![name.clone()],
                    |count| (0..count).map(|index| format!("{name}{index}")).collect(),
                ) {
                    let register = names.fresh();
                    names.define(name, register);
                }
            }
            Statement::Variable(variable) => {
                let address = names.place(variable);
                names.define(variable.name.clone(), address);
            }
            Statement::Instruction(instruction) => {
                let line = instruction.line;
                let opcode = instruction.opcode.clone();
                let guard = instruction.guard.as_ref().map(|guard| names.condition(guard)).transpose()?;
                names.used.clear();
                let effect =
                    instructions::compile(instruction, names).with_context(|| format!("line {line}, {opcode}"))?;
                let uses = match (opcode.starts_with("mov."), &instruction.operands[..]) {
                    (true, [to @ Operand::Word(_), from @ Operand::Word(_)]) => {
                        let to = names.register(to)?;
                        names.register(from).map_or(Uses::All(vec![to]), |from| Uses::Move { to, from })
                    }
                    _ => Uses::All(names.used.clone()),
                };
                let orders = ORDERING_OPCODES.iter().any(|start| opcode.starts_with(start));
                code.push(Compiled { guard, effect, uses, orders, line, opcode });
            }
        }
    }
    code.push(Compiled {
        guard: None,
        effect: Effect::Exit,
        uses: Uses::All(Vec::new()),
        orders: false,
        line: 0,
        opcode: "the end".to_owned(),
    });
    Ok(code)
}
