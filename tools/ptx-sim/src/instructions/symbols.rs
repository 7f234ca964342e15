//! The symbol table of a kernel that is being compiled.
//!
//! Every operand becomes a register, so that an instruction reads them all in one way. A literal gets one that holds
//! its value, and a variable one that holds its address.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};

use crate::registers::{Predicate, Register, SPECIAL_REGISTERS, WARP_SIZE};
use crate::syntax::{Module, Operand, Variable, parse_literal};

/// For each label of a scope, the index of the instruction after it.
pub type Labels<'a> = HashMap<&'a str, usize>;

pub struct Symbols<'a> {
    pub module: &'a Module,
    /// The declared registers that the current instruction has named.
    pub used_registers: Vec<Register>,
    pub register_count: usize,
    /// For each thread.
    pub local_bytes: usize,
    static_shared_bytes: usize,
    /// The outermost holds the special registers, the parameters and the module's variables.
    open_scopes: Vec<Scope<'a>>,
    /// The register of each constant value.
    constants: HashMap<u64, Register>,
    /// The register and the offset of each static shared variable.
    static_shared_variables: Vec<(Register, u64)>,
    /// The registers of the `.extern .shared` arrays, whose address is known once all static ones have theirs.
    dynamic_shared_registers: Vec<Register>,
    dynamic_shared_alignment: usize,
}

#[derive(Default)]
struct Scope<'a> {
    registers: HashMap<String, Register>,
    labels: Labels<'a>,
}

impl<'a> Symbols<'a> {
    pub fn new(module: &'a Module) -> Self {
        let mut symbols = Self {
            module,
            used_registers: Vec::new(),
            register_count: 0,
            local_bytes: 0,
            static_shared_bytes: 0,
            open_scopes: vec![Scope::default()],
            constants: HashMap::new(),
            static_shared_variables: Vec::new(),
            dynamic_shared_registers: Vec::new(),
            dynamic_shared_alignment: 1,
        };
        for name in SPECIAL_REGISTERS {
            symbols.declare_register(name.to_owned());
        }
        symbols
    }

    pub fn open_scope(&mut self, labels: Labels<'a>) {
        self.open_scopes.push(Scope { registers: HashMap::new(), labels });
    }

    pub fn close_scope(&mut self) {
        self.open_scopes.pop();
    }

    pub fn declare_register(&mut self, name: String) {
        let register = self.new_register();
        self.define(name, register);
    }

    pub fn declare_parameter(&mut self, name: &str, address: u64) {
        let register = self.constant(address);
        self.define(name.to_owned(), register);
    }

    pub fn declare_variable(&mut self, variable: &Variable) {
        let register = self.allocate(variable);
        self.define(variable.name.clone(), register);
    }

    fn new_register(&mut self) -> Register {
        self.register_count += 1;
        self.register_count - 1
    }

    fn define(&mut self, name: String, register: Register) {
        self.open_scopes.last_mut().expect("the outermost scope stays open").registers.insert(name, register);
    }

    /// Gives `variable` its bytes, and returns a register that holds their address.
    fn allocate(&mut self, variable: &Variable) -> Register {
        let Some(bytes) = variable.bytes else {
            let register = self.new_register();
            self.dynamic_shared_registers.push(register);
            self.dynamic_shared_alignment = self.dynamic_shared_alignment.max(variable.alignment);
            return register;
        };
        let is_local = variable.state_space == "local";
        let end = if is_local { &mut self.local_bytes } else { &mut self.static_shared_bytes };
        let start = end.next_multiple_of(variable.alignment);
        *end = start + bytes;
        if is_local {
            return self.constant(start as u64);
        }
        // Its address depends on the block's rank in its cluster.
        let register = self.new_register();
        self.static_shared_variables.push((register, start as u64));
        register
    }

    /// A register that holds `value` in every lane.
    pub fn constant(&mut self, value: u64) -> Register {
        if let Some(&register) = self.constants.get(&value) {
            return register;
        }
        let register = self.new_register();
        self.constants.insert(value, register);
        register
    }

    /// The register of a name or a literal.
    pub fn resolve(&mut self, word: &str) -> Result<Register> {
        if let Some(&register) = self.open_scopes.iter().rev().find_map(|scope| scope.registers.get(word)) {
            self.used_registers.push(register);
            return Ok(register);
        }
        // A variable of the module takes room only in the kernels that use it.
        if let Some(variable) = self.module.variables.iter().find(|variable| variable.name == word) {
            let register = self.allocate(variable);
            self.open_scopes[0].registers.insert(word.to_owned(), register);
            return Ok(register);
        }
        let value = if word == "WARP_SZ" { Some(WARP_SIZE as u64) } else { parse_literal(word) };
        Ok(self.constant(value.with_context(|| format!("{word} is not declared"))?))
    }

    pub fn register(&mut self, operand: &Operand) -> Result<Register> {
        match self.register_list(operand)?[..] {
            [register] => Ok(register),
            _ => bail!("expected one register, not {operand:?}"),
        }
    }

    /// The registers of a list, or the one of a word.
    pub fn register_list(&mut self, operand: &Operand) -> Result<Vec<Register>> {
        match operand {
            Operand::Word(word) => Ok(vec![self.resolve(word)?]),
            Operand::List(items) => self.registers(items),
            _ => bail!("expected registers, not {operand:?}"),
        }
    }

    /// One register for each operand.
    pub fn registers(&mut self, operands: &[Operand]) -> Result<Vec<Register>> {
        operands.iter().map(|operand| self.register(operand)).collect()
    }

    pub fn predicate(&mut self, operand: &Operand) -> Result<Predicate> {
        Ok(match operand {
            Operand::Not(word) => Predicate { register: self.resolve(word)?, is_negated: true },
            _ => Predicate { register: self.register(operand)?, is_negated: false },
        })
    }

    /// The index of the instruction that a label stands before.
    pub fn label(&self, operand: &Operand) -> Result<usize> {
        let Operand::Word(name) = operand else { bail!("expected a label, not {operand:?}") };
        let target = self.open_scopes.iter().rev().find_map(|scope| scope.labels.get(name.as_str()));
        target.copied().with_context(|| format!("there is no label {name}"))
    }

    /// The address of the dynamic shared memory. It is final only once the whole kernel has been compiled.
    pub fn dynamic_shared_start(&self) -> usize {
        self.static_shared_bytes.next_multiple_of(self.dynamic_shared_alignment)
    }

    /// The registers that a warp must start with, and their values.
    pub fn constants(&self) -> Vec<(Register, u64)> {
        self.constants.iter().map(|(&value, &register)| (register, value)).collect()
    }

    /// The registers that hold the addresses of shared variables, and those variables' offsets.
    pub fn shared_variables(&self) -> Vec<(Register, u64)> {
        let dynamic =
            self.dynamic_shared_registers.iter().map(|&register| (register, self.dynamic_shared_start() as u64));
        self.static_shared_variables.iter().copied().chain(dynamic).collect()
    }
}
