//! The syntax tree of a PTX file.

use std::collections::HashMap;

/// A parsed PTX file. Its kernels are compiled on demand.
#[derive(Debug, Default)]
pub struct Module {
    /// The PTX version times ten, such as 84.
    pub version: u32,
    /// The compute capability that it was written for.
    pub target: u32,
    /// Whether it runs on that capability alone, as `sm_90a` does.
    pub is_architecture_specific: bool,
    /// The shared variables that are declared outside any kernel.
    pub(crate) variables: Vec<Variable>,
    /// The kernels, by name.
    pub(crate) entries: HashMap<String, Entry>,
}

impl Module {
    /// The names of the kernels.
    pub fn kernels(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }
}

/// An `.entry`, which is a kernel.
#[derive(Debug, Default)]
pub(crate) struct Entry {
    pub line: usize,
    pub parameters: Vec<Variable>,
    /// The product of the sizes in `.maxntid`.
    pub max_threads: Option<u64>,
    /// The product of the sizes in `.reqntid`.
    pub required_threads: Option<u64>,
    /// The blocks of a cluster, from `.reqnctapercluster`. They lie along x.
    pub cluster_size: Option<usize>,
    /// Without its outer braces.
    pub body: Vec<Statement>,
}

#[derive(Clone, Debug)]
pub(crate) struct Variable {
    /// `param`, `shared` or `local`.
    pub state_space: String,
    pub name: String,
    pub alignment: usize,
    /// `None` for dynamic shared memory.
    pub bytes: Option<usize>,
}

#[derive(Debug)]
pub(crate) enum Statement {
    OpenScope,
    CloseScope,
    Label(String),
    /// One register, or with a count, as in `%r<3>`, the numbered registers `%r0` to `%r2`.
    Registers {
        name: String,
        count: Option<usize>,
    },
    Variable(Variable),
    Instruction(Instruction),
}

#[derive(Debug)]
pub(crate) struct Instruction {
    pub line: usize,
    /// The predicate after `@`.
    pub guard: Option<Operand>,
    /// With all its modifiers, such as `ld.global.v2.f32`.
    pub opcode: String,
    pub operands: Vec<Operand>,
}

#[derive(Clone, Debug)]
pub(crate) enum Operand {
    /// A register, variable or label, or a literal.
    Word(String),
    /// `!p`
    Not(String),
    /// Both `{a, b}` and `a|b`.
    List(Vec<Operand>),
    /// `[base+offset]`
    Address { base: String, offset: i64 },
    /// `[map, {x, y}]`
    TensorElement { map: String, coordinates: Box<Operand> },
}

/// The bits of an integer, or of a float in hexadecimal.
pub(crate) fn parse_literal(word: &str) -> Option<u64> {
    if let Some(magnitude) = word.strip_prefix('-') {
        return parse_literal(magnitude).map(u64::wrapping_neg);
    }
    let digits = word.trim_end_matches('U');
    match digits.get(..2) {
        Some("0x" | "0X" | "0f" | "0F" | "0d" | "0D") => u64::from_str_radix(&digits[2..], 16).ok(),
        _ => digits.parse().ok(),
    }
}
