//! One dot product on a GPU's tensor cores, through a real instruction.

use anyhow::Result;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use ptx_sim::{Gpu, GpuSpec, Kernel, LaunchConfig, Module};

/// Loads fragments in which every row is `a` and every column `b`.
///
/// `data` has 32 bytes of each, then `c` and the result.
const PROLOGUE: &str = "
.address_size 64
.visible .entry dot_product(.param .u64 data) {
    .reg .pred %p;
    .reg .b32 %t, %word, %at, %a0, %a1, %b0, %b1, %d<4>;
    .reg .b64 %data, %lane_data, %descriptor;
    .shared .align 256 .b8 columns[256];
    ld.param.u64 %data, [data];
    mov.u32 %t, %tid.x;
    and.b32 %word, %t, 3;
    mad.wide.u32 %lane_data, %word, 4, %data;
    ld.global.u32 %a0, [%lane_data];
    ld.global.u32 %a1, [%lane_data+16];
    ld.global.u32 %b0, [%lane_data+32];
    ld.global.u32 %b1, [%lane_data+48];
    ld.global.u32 %d0, [%data+64];
    mov.b32 %d1, %d0;
    mov.b32 %d2, %d0;
    mov.b32 %d3, %d0;";

/// Only the first column is looked at, and the swizzle leaves that in place.
const COLUMNS_TO_SHARED: &str = "
    and.b32 %word, %t, 7;
    mad.wide.u32 %lane_data, %word, 4, %data;
    ld.global.u32 %b0, [%lane_data+32];
    shl.b32 %at, %t, 2;
    setp.lt.u32 %p, %t, 64;
    @%p st.shared.u32 [%at], %b0;
    fence.proxy.async.shared::cta;
    bar.sync 0;
    mov.b64 %descriptor, 0xc000000000000000;
    setp.eq.u32 %p, %t, %t;
    wgmma.fence.sync.aligned;";

const EPILOGUE: &str = "
    setp.eq.u32 %p, %t, 0;
    @%p st.global.u32 [%data+68], %d0;
    ret;
}";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Instruction {
    Mma,
    Wgmma,
}

pub struct DotProduct {
    gpu: Gpu,
    kernel: Kernel,
    threads: u32,
    /// `f16`, `bf16`, `e4m3` or `e5m2`.
    operand_type: &'static str,
}

impl DotProduct {
    pub fn new(architecture: &str, instruction: Instruction, operand_type: &'static str) -> Result<Self> {
        let is_fp8 = operand_type.starts_with('e');
        let k = if is_fp8 { 32 } else { 16 };
        let transposes = if is_fp8 { "" } else { ", 0" };
        let d = "{%d0,%d1,%d2,%d3}";
        let a = "{%a0,%a0,%a1,%a1}";
        let types = format!("f32.{operand_type}.{operand_type}");
        let ptx = match instruction {
            Instruction::Mma => format!(
                ".version 8.4 .target {architecture} {PROLOGUE}
                mma.sync.aligned.m16n8k{k}.row.col.{types}.f32 {d}, {a}, {{%b0,%b1}}, {d}; {EPILOGUE}"
            ),
            Instruction::Wgmma => format!(
                ".version 8.4 .target {architecture}a {PROLOGUE} {COLUMNS_TO_SHARED}
                wgmma.mma_async.sync.aligned.m64n8k{k}.{types} {d}, {a}, %descriptor, %p, 1, 1{transposes};
                wgmma.commit_group.sync.aligned;
                wgmma.wait_group.sync.aligned 0; {EPILOGUE}"
            ),
        };
        let kernel = Kernel::new(&Module::parse(&ptx)?, "dot_product")?;
        let threads = if instruction == Instruction::Mma { 32 } else { 128 };
        Ok(Self { gpu: Gpu::new(GpuSpec::for_architecture(architecture)?, 0), kernel, threads, operand_type })
    }

    /// `a · b + c`. The operand type must hold `a` and `b`, which are padded with zeros.
    pub fn run(&mut self, a: &[f32], b: &[f32], c: f32) -> Result<f32> {
        let encode = |&value: &f32| match self.operand_type {
            "f16" => f16::from_f32(value).to_le_bytes().to_vec(),
            "bf16" => bf16::from_f32(value).to_le_bytes().to_vec(),
            "e4m3" => vec![F8E4M3::from_f32(value).to_bits()],
            _ => vec![F8E5M2::from_f32(value).to_bits()],
        };
        let padded = |values: &[f32]| values.iter().flat_map(encode).chain([0; 32]).take(32).collect::<Vec<_>>();
        let data = self.gpu.upload(&[padded(a), padded(b), c.to_le_bytes().to_vec(), vec![0; 4]].concat())?;
        let config =
            LaunchConfig { grid: [1; 3], block: [self.threads, 1, 1], shared_bytes: 0, max_shared_bytes: None };
        self.gpu.launch(&self.kernel, config, |_, parameter| parameter.copy_from_slice(&data.to_le_bytes()))?;
        let mut sum = [0; 4];
        self.gpu.download(data + 68, &mut sum)?;
        Ok(f32::from_le_bytes(sum))
    }
}
