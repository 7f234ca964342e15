//! Compiles one kernel of a parsed module: resolves its names, and decodes each instruction into something to run.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use crate::instructions::{self, Effect, Labels, Symbols};
use crate::registers::{Predicate, Register};
use crate::syntax::{Entry, Instruction, Module, Operand, Statement};
use crate::wgmma_tracker::RegisterUse;

/// How the opcodes of fences, waits and barriers start, and those that commit what a wait is for.
const SYNC_OPCODES: [&str; 11] = [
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
    /// The PTX line of its `.entry`.
    pub(crate) line: usize,
    pub(crate) code: Vec<CompiledInstruction>,
    pub(crate) register_count: usize,
    pub(crate) has_wgmma: bool,
    /// Whether it has an `ld.acquire`.
    pub(crate) waits_between_blocks: bool,
    pub(crate) cluster_size: usize,
    /// The registers that hold literals and the addresses of parameters and local variables, with their values.
    pub(crate) constants: Vec<(Register, u64)>,
    /// The registers that hold the addresses of shared variables, with their offsets in a block.
    pub(crate) shared_variables: Vec<(Register, u64)>,
    /// The bytes that each parameter takes in the parameter space.
    pub(crate) parameters: Vec<Range<usize>>,
    /// With the padding that aligns the dynamic shared memory after it.
    pub(crate) static_shared_bytes: usize,
    /// For each thread.
    pub(crate) local_bytes: usize,
    /// From `.maxntid`.
    pub(crate) max_threads: Option<u64>,
    /// From `.reqntid`.
    pub(crate) required_threads: Option<u64>,
}

pub(crate) struct CompiledInstruction {
    /// Only the lanes in which it is true run the instruction.
    pub guard: Option<Predicate>,
    pub effect: Effect,
    pub register_use: RegisterUse,
    /// Whether it polls, or its opcode is among [`SYNC_OPCODES`].
    pub is_sync: bool,
    pub line: usize,
    pub opcode: String,
}

impl Kernel {
    /// Compiles the kernel called `name`. An instruction that the interpreter does not know is an error.
    pub fn new(module: &Module, name: &str) -> Result<Self> {
        let entry = module.entries.get(name).with_context(|| format!("there is no kernel called {name}"))?;
        let mut symbols = Symbols::new(module);
        let parameters = lay_out_parameters(entry, &mut symbols)?;
        let code = compile_body(entry, &mut symbols).with_context(|| format!("kernel {name}"))?;
        Ok(Self {
            name: name.to_owned(),
            line: entry.line,
            has_wgmma: code.iter().any(|instruction| instruction.opcode.starts_with("wgmma")),
            waits_between_blocks: code.iter().any(|instruction| matches!(instruction.effect, Effect::Poll(_))),
            cluster_size: entry.cluster_size.unwrap_or(1),
            code,
            register_count: symbols.register_count,
            constants: symbols.constants(),
            shared_variables: symbols.shared_variables(),
            parameters,
            static_shared_bytes: symbols.dynamic_shared_start(),
            local_bytes: symbols.local_bytes,
            max_threads: entry.max_threads,
            required_threads: entry.required_threads,
        })
    }

    /// The contents of the parameter space. `write_argument` fills in each parameter's bytes, given its index.
    pub(crate) fn pack_parameters(&self, mut write_argument: impl FnMut(usize, &mut [u8])) -> Vec<u8> {
        let mut bytes = vec![0; self.parameters.last().map_or(0, |last| last.end)];
        for (index, range) in self.parameters.iter().enumerate() {
            write_argument(index, &mut bytes[range.clone()]);
        }
        bytes
    }
}

fn lay_out_parameters(entry: &Entry, symbols: &mut Symbols<'_>) -> Result<Vec<Range<usize>>> {
    let mut ranges = Vec::new();
    let mut end = 0usize;
    for parameter in &entry.parameters {
        let start = end.next_multiple_of(parameter.alignment);
        end = start + parameter.bytes.context("a parameter has no size")?;
        ranges.push(start..end);
        symbols.declare_parameter(&parameter.name, start as u64);
    }
    Ok(ranges)
}

/// The labels of each scope, in the order that the scopes open. A first pass finds them, since branches go forward too.
fn find_labels(entry: &Entry) -> Result<Vec<Labels<'_>>> {
    let mut scopes = vec![Labels::new()];
    let mut open_scopes = vec![0];
    let mut pc = 0;
    for statement in &entry.body {
        match statement {
            Statement::OpenScope => {
                open_scopes.push(scopes.len());
                scopes.push(Labels::new());
            }
            Statement::CloseScope => {
                open_scopes.pop();
            }
            Statement::Label(label) => {
                let innermost = &mut scopes[open_scopes[open_scopes.len() - 1]];
                let earlier = innermost.insert(label.as_str(), pc);
                ensure!(earlier.is_none(), "the label {label} is repeated");
            }
            Statement::Instruction(_) => pc += 1,
            Statement::Registers { .. } | Statement::Variable(_) => {}
        }
    }
    Ok(scopes)
}

fn compile_body<'a>(entry: &'a Entry, symbols: &mut Symbols<'a>) -> Result<Vec<CompiledInstruction>> {
    let mut code = Vec::new();
    let mut labels = find_labels(entry)?.into_iter();
    symbols.open_scope(labels.next().unwrap_or_default());
    for statement in &entry.body {
        match statement {
            Statement::OpenScope => symbols.open_scope(labels.next().unwrap_or_default()),
            Statement::CloseScope => symbols.close_scope(),
            Statement::Label(_) => {}
            Statement::Registers { name, count: None } => symbols.declare_register(name.clone()),
            Statement::Registers { name, count: Some(count) } => {
                for index in 0..*count {
                    symbols.declare_register(format!("{name}{index}"));
                }
            }
            Statement::Variable(variable) => symbols.declare_variable(variable),
            Statement::Instruction(instruction) => code.push(compile_instruction(instruction, symbols)?),
        }
    }

    // Lanes that run off the end exit.
    code.push(CompiledInstruction {
        guard: None,
        effect: Effect::Exit,
        register_use: RegisterUse::Access(Vec::new()),
        is_sync: false,
        line: 0,
        opcode: "the end".to_owned(),
    });
    Ok(code)
}

fn compile_instruction(instruction: &Instruction, symbols: &mut Symbols<'_>) -> Result<CompiledInstruction> {
    let Instruction { line, guard, opcode, operands } = instruction;
    let guard = match guard {
        Some(operand) => Some(symbols.predicate(operand)?),
        None => None,
    };
    symbols.used_registers.clear();
    let effect = instructions::compile(instruction, symbols).with_context(|| format!("line {line}, {opcode}"))?;

    let register_use = match &operands[..] {
        [destination @ Operand::Word(_), source @ Operand::Word(_)] if opcode.starts_with("mov.") => {
            let destination = symbols.register(destination)?;
            match symbols.register(source) {
                Ok(source) => RegisterUse::Move { destination, source },
                // The source is `%globaltimer_hi`, which has no register.
                Err(_) => RegisterUse::Access(vec![destination]),
            }
        }
        _ => RegisterUse::Access(symbols.used_registers.clone()),
    };
    let is_sync = matches!(effect, Effect::Poll(_)) || SYNC_OPCODES.iter().any(|prefix| opcode.starts_with(prefix));
    Ok(CompiledInstruction { guard, effect, register_use, is_sync, line: *line, opcode: opcode.clone() })
}
