//! Choosing the CPU's vector instructions at run time.

use std::fmt;

use crate::error::{Result, error};

/// A family of vector instructions that the CPU kernels can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InstructionSet {
    /// No vector instructions.
    Scalar,
    /// x86-64 with AVX2, FMA and F16C.
    Avx2,
    /// x86-64 with AVX-512 F, BW, CD, DQ and VL.
    Avx512,
    /// [`Self::Avx512`] with BF16 and VBMI, which multiplies bf16 and FP8 matrices two elements at a time.
    Avx512Bf16,
    /// 64-bit Arm.
    Neon,
}

impl InstructionSet {
    /// The sets that this machine can run.
    pub fn available() -> Vec<Self> {
        let slowest_first = [Self::Scalar, Self::Neon, Self::Avx2, Self::Avx512, Self::Avx512Bf16];
        slowest_first.into_iter().filter(|&set| Isa::detect(set).is_some()).collect()
    }

    /// The set that a device takes by default.
    pub fn fastest() -> Self {
        let is_worthwhile = |set: &Self| *set != Self::Avx512Bf16 || is_amd();
        Self::available().into_iter().rfind(is_worthwhile).unwrap_or(Self::Scalar)
    }
}

/// Only on AMD's cores have we measured the bf16 dot product to beat two multiply-adds.
fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe)] // newer compilers know it to be safe
    // SAFETY: every x86-64 has `cpuid`. EBX holds the start of the vendor's name, which for AMD is "AuthenticAMD".
    return unsafe { std::arch::x86_64::__cpuid(0) }.ebx == u32::from_le_bytes(*b"Auth");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Avx512Bf16 => "avx512bf16",
            Self::Neon => "neon",
        })
    }
}

/// An instruction set with its `pulp` token. A token exists only if the CPU has the instructions, so they are safe to
/// use.
#[derive(Clone, Copy)]
pub(crate) enum Isa {
    Scalar(pulp::Scalar),
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4, Option<Bf16Dot>),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
}

/// A token that proves that this machine has [`InstructionSet::Avx512Bf16`]. Other architectures cannot make one.
#[derive(Clone, Copy)]
pub(crate) struct Bf16Dot(
    #[cfg(target_arch = "x86_64")] pulp::x86::V4,
    #[cfg(not(target_arch = "x86_64"))] std::convert::Infallible,
);

#[cfg(target_arch = "x86_64")]
impl Bf16Dot {
    /// The token for the rest of AVX-512.
    pub fn lanes(self) -> pulp::x86::V4 {
        self.0
    }
}

impl Isa {
    /// The token for bf16 dot products, if this instruction set has them.
    pub fn bf16_dot(self) -> Option<Bf16Dot> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_, dot) => dot,
            _ => None,
        }
    }

    /// Fails if this machine lacks `set`.
    pub fn new(set: InstructionSet) -> Result<Self> {
        Self::detect(set).ok_or_else(|| {
            let available: Vec<_> = InstructionSet::available().iter().map(ToString::to_string).collect();
            error!(Device, "device", "this CPU lacks {set}; it has {}", available.join(", "))
        })
    }

    fn detect(set: InstructionSet) -> Option<Self> {
        match set {
            InstructionSet::Scalar => Some(Self::Scalar(pulp::Scalar)),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 if is_x86_feature_detected!("f16c") => pulp::x86::V3::try_new().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => pulp::x86::V4::try_new().map(|token| Self::Avx512(token, None)),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Bf16
                if is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512vbmi") =>
            {
                pulp::x86::V4::try_new().map(|token| Self::Avx512(token, Some(Bf16Dot(token))))
            }
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon => pulp::aarch64::Neon::try_new().map(Self::Neon),
            _ => None,
        }
    }

    pub fn instruction_set(self) -> InstructionSet {
        match self {
            Self::Scalar(_) => InstructionSet::Scalar,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => InstructionSet::Avx2,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_, None) => InstructionSet::Avx512,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_, Some(_)) => InstructionSet::Avx512Bf16,
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => InstructionSet::Neon,
        }
    }
}
