//! One sum of products on a card's tensor cores, through a real instruction.

use anyhow::Result;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use ptx_sim::{Card, Gpu, Kernel, Launch, Module};

/// Every row is `a`, and every column `b`. Each has 32 bytes, and `c` follows them.
const START: &str = "
.address_size 64
.visible .entry one_sum(.param .u64 data) {
    .reg .pred %p;
    .reg .b32 %t, %word, %at, %a0, %a1, %b0, %b1, %d<4>;
    .reg .b64 %data, %own, %descriptor;
    .shared .align 256 .b8 columns[256];
    ld.param.u64 %data, [data];
    mov.u32 %t, %tid.x;
    and.b32 %word, %t, 3;
    mad.wide.u32 %own, %word, 4, %data;
    ld.global.u32 %a0, [%own];
    ld.global.u32 %a1, [%own+16];
    ld.global.u32 %b0, [%own+32];
    ld.global.u32 %b1, [%own+48];
    ld.global.u32 %d0, [%data+64];
    mov.b32 %d1, %d0;
    mov.b32 %d2, %d0;
    mov.b32 %d3, %d0;";

/// Only the first column is looked at, and the swizzle leaves that in place.
const COLUMNS_TO_SHARED: &str = "
    and.b32 %word, %t, 7;
    mad.wide.u32 %own, %word, 4, %data;
    ld.global.u32 %b0, [%own+32];
    shl.b32 %at, %t, 2;
    setp.lt.u32 %p, %t, 64;
    @%p st.shared.u32 [%at], %b0;
    fence.proxy.async.shared::cta;
    bar.sync 0;
    mov.b64 %descriptor, 0xc000000000000000;
    setp.eq.u32 %p, %t, %t;
    wgmma.fence.sync.aligned;";

const END: &str = "
    setp.eq.u32 %p, %t, 0;
    @%p st.global.u32 [%data+68], %d0;
    ret;
}";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Instruction {
    Mma,
    Wgmma,
}

pub struct OneSum {
    gpu: Gpu,
    kernel: Kernel,
    threads: u32,
    /// `f16`, `bf16`, `e4m3` or `e5m2`.
    operands: &'static str,
}

impl OneSum {
    pub fn new(card: &str, instruction: Instruction, operands: &'static str) -> Result<Self> {
        let (k, transposes) = if operands.starts_with('e') { (32, "") } else { (16, ", 0") };
        let d = "{%d0,%d1,%d2,%d3}";
        let a = "{%a0,%a0,%a1,%a1}";
        let types = format!("f32.{operands}.{operands}");
        let text = match instruction {
            Instruction::Mma => format!(
                ".version 8.4 .target {card} {START}
                mma.sync.aligned.m16n8k{k}.row.col.{types}.f32 {d}, {a}, {{%b0,%b1}}, {d}; {END}"
            ),
            Instruction::Wgmma => format!(
                ".version 8.4 .target {card}a {START} {COLUMNS_TO_SHARED}
                wgmma.mma_async.sync.aligned.m64n8k{k}.{types} {d}, {a}, %descriptor, %p, 1, 1{transposes};
                wgmma.commit_group.sync.aligned;
                wgmma.wait_group.sync.aligned 0; {END}"
            ),
        };
        let kernel = Kernel::new(&Module::parse(&text)?, "one_sum")?;
        let threads = if instruction == Instruction::Mma { 32 } else { 128 };
        Ok(Self { gpu: Gpu::new(Card::named(card)?, 0), kernel, threads, operands })
    }

    /// `a · b + c`. The operands' type must hold `a` and `b`, which are padded with zeros.
    pub fn run(&mut self, a: &[f32], b: &[f32], c: f32) -> Result<f32> {
        let encode = |&value: &f32| match self.operands {
            "f16" => f16::from_f32(value).to_le_bytes().to_vec(),
            "bf16" => bf16::from_f32(value).to_le_bytes().to_vec(),
            "e4m3" => vec![F8E4M3::from_f32(value).to_bits()],
            _ => vec![F8E5M2::from_f32(value).to_bits()],
        };
        let line = |values: &[f32]| values.iter().flat_map(encode).chain([0; 32]).take(32).collect::<Vec<_>>();
        let data = self.gpu.upload(&[line(a), line(b), c.to_le_bytes().to_vec(), vec![0; 4]].concat())?;
        let launch = Launch { grid: [1; 3], block: [self.threads, 1, 1], shared_bytes: 0, allowed_shared_bytes: None };
        self.gpu.launch(&self.kernel, launch, |_, to| to.copy_from_slice(&data.to_le_bytes()))?;
        let mut sum = [0; 4];
        self.gpu.download(data + 68, &mut sum)?;
        Ok(f32::from_le_bytes(sum))
    }
}
