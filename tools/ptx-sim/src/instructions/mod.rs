//! The instructions, by family. Each must account for every one of its modifiers, or it is unknown.

mod bulk;
mod convert;
mod float;
mod integer;
mod matrix;
mod memory;
mod movement;
mod together;
mod warpgroup;

use anyhow::{Context, Result, bail, ensure};

use crate::block::Block;
use crate::compile::{Names, Register};
use crate::syntax::{Instruction, Operand, literal};
use crate::warp::{Warp, each};

/// Runs on the given lanes.
pub type Action<T = ()> = Box<dyn Fn(&mut Warp, &mut Block<'_>, u32) -> Result<T> + Send + Sync>;

pub enum Effect {
    Each(Action),
    /// It waits for the lanes that the register names.
    Together(Register, Action),
    /// It is tried again later until it says that it is done.
    Attempt(Action<bool>),
    Branch(usize),
    Barrier {
        number: Register,
        count: Option<Register>,
        is_aligned: bool,
        waits: bool,
    },
    Exit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Type {
    /// `b`, `u`, `s` or `f`. A predicate is `b1`.
    kind: u8,
    bits: u32,
}

impl Type {
    fn parse(name: &str) -> Option<Self> {
        if name == "pred" {
            return Some(Self { kind: b'b', bits: 1 });
        }
        let kind = *name.as_bytes().first()?;
        let bits = name.get(1..)?.parse().ok()?;
        (b"busf".contains(&kind) && [8, 16, 32, 64].contains(&bits)).then_some(Self { kind, bits })
    }

    /// The value's bits, extended by its sign or by zeros.
    fn extend(self, value: u64) -> u64 {
        let spare = 64 - self.bits;
        if self.kind == b's' { ((value << spare) as i64 >> spare) as u64 } else { value << spare >> spare }
    }

    fn value(self, bits: u64) -> i128 {
        if self.kind == b's' { (self.extend(bits) as i64).into() } else { self.extend(bits).into() }
    }
}

/// An instruction while it is being compiled.
struct Parts<'a, 'b> {
    name: &'a str,
    modifiers: Vec<&'a str>,
    operands: &'a [Operand],
    names: &'a mut Names<'b>,
}

impl<'a> Parts<'a, '_> {
    fn flag(&mut self, name: &str) -> bool {
        self.one_of(&[name]).is_some()
    }

    fn find<T>(&mut self, read: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let index = self.modifiers.iter().position(|modifier| read(modifier).is_some())?;
        read(self.modifiers.remove(index))
    }

    fn one_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.find(|modifier| names.contains(&modifier).then_some(modifier))
    }

    fn require(&mut self, names: &[&str]) -> Result<&'a str> {
        self.one_of(names).with_context(|| format!("unknown instruction: expected one of {names:?}"))
    }

    fn kind(&mut self) -> Result<Type> {
        self.find(Type::parse).context("unknown instruction: it has no known type")
    }

    fn operands<const N: usize>(&self) -> Result<&'a [Operand; N]> {
        self.operands.try_into().ok().with_context(|| format!("expected {N} operands"))
    }

    fn registers<const N: usize>(&mut self, operands: &[Operand]) -> Result<[Register; N]> {
        let registers = operands.iter().map(|operand| self.names.register(operand)).collect::<Result<Vec<_>>>()?;
        registers.try_into().ok().with_context(|| format!("expected {N} sources"))
    }

    fn number(operand: &Operand) -> Result<u64> {
        if let Operand::Word(word) = operand { literal(word) } else { None }.context("expected a number")
    }

    /// `destination = function(sources)` in each lane.
    fn map<const N: usize>(&mut self, function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static) -> Result<Effect> {
        let (destination, sources) = self.operands.split_first().context("expected operands")?;
        let destination = self.names.register(destination)?;
        let sources = self.registers::<N>(sources)?;
        Ok(Effect::Each(Box::new(move |warp, _, lanes| {
            let registers = &mut warp.registers[..];
            if lanes == u32::MAX {
                let sources = sources.map(|source| &registers[source]);
                registers[destination] = std::array::from_fn(|lane| function(sources.map(|source| source[lane])));
            } else {
                each(lanes).for_each(|lane| {
                    registers[destination][lane] = function(sources.map(|source| registers[source][lane]))
                });
            }
            Ok(())
        })))
    }

    fn needs(&self, capability: u32) -> Result<()> {
        ensure!(
            self.names.target >= capability,
            "it needs sm_{capability}, but the target is sm_{}",
            self.names.target
        );
        Ok(())
    }
}

pub fn compile(instruction: &Instruction, names: &mut Names<'_>) -> Result<Effect> {
    let mut modifiers: Vec<_> = instruction.opcode.split('.').collect();
    let mut parts = Parts { name: modifiers.remove(0), modifiers, operands: &instruction.operands, names };
    let is_float = parts.modifiers.iter().any(|modifier| ["f32", "f64"].contains(modifier));
    let effect = match parts.name {
        "bra" => {
            parts.flag("uni");
            Effect::Branch(parts.names.label(&parts.operands::<1>()?[0])?)
        }
        "ret" | "exit" => Effect::Exit,
        "trap" => Effect::Each(Box::new(|_, _, _| bail!("the kernel trapped"))),
        "mov" | "selp" | "prmt" | "setp" => movement::compile(&mut parts)?,
        "cvt" => convert::compile(&mut parts)?,
        "ld" | "st" | "cp" | "cvta" | "atom" | "red" | "membar" | "fence" => memory::compile(&mut parts)?,
        "bar" | "barrier" | "shfl" | "vote" | "redux" | "elect" => together::compile(&mut parts)?,
        "ldmatrix" | "stmatrix" | "mma" => matrix::compile(&mut parts)?,
        "wgmma" | "setmaxnreg" => warpgroup::compile(&mut parts)?,
        "mbarrier" => bulk::mbarrier(&mut parts)?,
        _ if is_float => float::compile(&mut parts)?,
        _ => integer::compile(&mut parts)?,
    };
    ensure!(parts.modifiers.is_empty(), "unknown instruction: {:?} is not understood", parts.modifiers);
    Ok(effect)
}
