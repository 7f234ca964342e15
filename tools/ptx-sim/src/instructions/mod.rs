//! Turns each PTX instruction into an [`Effect`]. A family must take every one of its modifiers, or it is unknown.
//!
//! Each file uses only those before it: `effect`, `symbols`, `scalar_type`, `decoder`, `address`, and then the families
//! `integer`, `float`, `half`, `convert`, `movement`, `collective`, `cluster`, `atomic`, `memory`, `async_copy`,
//! `mbarrier`, `tma`, `mma`, `block_scaled_mma`, `wgmma`.

mod address;
mod async_copy;
mod atomic;
mod block_scaled_mma;
mod cluster;
mod collective;
mod convert;
mod decoder;
mod effect;
mod float;
mod half;
mod integer;
mod mbarrier;
mod memory;
mod mma;
mod movement;
mod scalar_type;
mod symbols;
mod tma;
mod wgmma;

use anyhow::{Result, bail, ensure};
use decoder::Decoder;
pub use effect::{BarrierOperands, Effect};
pub use symbols::{Labels, Symbols};

use crate::syntax::Instruction;

pub fn compile(instruction: &Instruction, symbols: &mut Symbols<'_>) -> Result<Effect> {
    let decoder = &mut Decoder::new(instruction, symbols);
    let is_float = decoder.has("f32") || decoder.has("f64");
    let effect = match decoder.mnemonic {
        "bra" => {
            decoder.take("uni");
            let [label] = decoder.operands()?;
            Effect::Branch { target: decoder.symbols.label(label)? }
        }
        "ret" | "exit" => Effect::Exit,
        "trap" => Effect::independent(|_, _, _| bail!("the kernel trapped")),
        "mov" | "selp" | "prmt" | "setp" => movement::compile(decoder)?,
        "cvt" => convert::compile(decoder)?,
        "ld" | "st" | "cvta" => memory::compile(decoder)?,
        "atom" | "red" => atomic::compile(decoder)?,
        "membar" | "fence" => atomic::compile_fence(decoder)?,
        // A warp that waits for another block gives up its turn anyway, and there are no caches to warm.
        "nanosleep" | "prefetch" => {
            decoder.modifiers.clear();
            Effect::independent(|_, _, _| Ok(()))
        }
        "mapa" => cluster::compile(decoder)?,
        "barrier" if decoder.has("cluster") => cluster::compile(decoder)?,
        "cp" => {
            let prefetches = decoder.has("L2::128B");
            atomic::Semantics::take(decoder);
            decoder.require("async")?;
            decoder.require_target(80)?;
            if decoder.take("bulk") { tma::compile(decoder)? } else { async_copy::compile(decoder, prefetches)? }
        }
        "mbarrier" => mbarrier::compile(decoder)?,
        "bar" | "barrier" | "shfl" | "vote" | "redux" | "elect" => collective::compile(decoder)?,
        "mma" if decoder.has("block_scale") => block_scaled_mma::compile(decoder)?,
        "ldmatrix" | "stmatrix" | "mma" => mma::compile(decoder)?,
        "wgmma" | "setmaxnreg" => wgmma::compile(decoder)?,
        _ if half::TYPES.iter().any(|name| decoder.has(name)) => half::compile(decoder)?,
        _ if is_float => float::compile(decoder)?,
        _ => integer::compile(decoder)?,
    };
    ensure!(decoder.modifiers.is_empty(), "unknown instruction: {:?} is not understood", decoder.modifiers);
    Ok(effect)
}
