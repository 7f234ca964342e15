//! What a cast writes: the element type, which elements share a scale, and how that scale is stored.
//!
//! Kernels, gathers and the planner read a [`CastFormat`]. None of them knows which recipe it came from.

use crate::tensor::{DType, RowForm, ScaleLayout, Usage};

/// The form of a quantised tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CastFormat {
    /// The type of the codes.
    pub element: DType,
    pub block: BlockShape,
    pub scale: ScaleType,
    pub rounding: Rounding,
    /// The rows of the column-wise copy. Those of the row-wise copy are always the tensor's own.
    pub columnwise_rows: RowForm,
}

/// Which elements share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockShape {
    /// All elements of the tensor.
    Tensor,
    /// This many consecutive elements along the GEMM's k axis. That axis differs between the row-wise and the
    /// column-wise copy, so each is a cast of its own.
    Vector(usize),
    /// A square with this side. It is the same in both directions, so one copy serves as both.
    Square(usize),
}

/// The values that a scale can take, and the type that stores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleType {
    /// Any f32, chosen so that the amax becomes the largest code.
    F32,
    /// The largest power of two that keeps the amax in range, stored as an f32.
    PowerOfTwo,
    /// The same, stored as one byte of exponent.
    E8M0,
    /// An E8M0 by the rule of the OCP's MX specification. It gives the amax the exponent of the largest code, and may
    /// therefore clip it.
    E8M0RoundedDown,
    /// An E4M3 that is multiplied by an f32 for the whole tensor, as in NVFP4.
    E4M3,
}

/// How a scaled value becomes a code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    NearestEven,
    /// Up or down at random, so that the expected value is exact. Only casts to FP4 have it.
    Stochastic,
}

impl ScaleType {
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 | Self::PowerOfTwo => DType::F32,
            Self::E8M0 | Self::E8M0RoundedDown => DType::E8M0,
            Self::E4M3 => DType::E4M3,
        }
    }
}

impl CastFormat {
    /// Rounds to nearest even, and leaves the rows as they are.
    pub const fn new(element: DType, block: BlockShape, scale: ScaleType) -> Self {
        Self { element, block, scale, rounding: Rounding::NearestEven, columnwise_rows: RowForm::Unchanged }
    }

    pub fn is_fp4(self) -> bool {
        self.element == DType::E2M1X2
    }

    /// How many amaxes a tensor has. The Hadamard transform gives the column-wise copy one of its own.
    pub fn amax_count(self) -> usize {
        1 + usize::from(self.columnwise_rows == RowForm::Hadamard)
    }

    /// Whether there are many scales, each for one block of the tensor.
    pub fn has_blocks(self) -> bool {
        self.block != BlockShape::Tensor
    }

    /// Whether the row-wise and the column-wise copy are the same bytes.
    pub fn has_one_copy(self) -> bool {
        self.rowwise_layout() == self.columnwise_layout()
    }

    /// The scale layouts of the copies that `usage` needs, with the row-wise one first. A shared copy appears once.
    pub fn layouts(self, usage: Usage) -> Vec<ScaleLayout> {
        let mut layouts = Vec::new();
        if usage.rowwise {
            layouts.push(self.rowwise_layout());
        }
        if usage.columnwise {
            layouts.push(self.columnwise_layout());
        }
        layouts.dedup();
        layouts
    }

    pub fn rowwise_layout(self) -> ScaleLayout {
        match self.block {
            BlockShape::Tensor => ScaleLayout::PerTensor,
            BlockShape::Vector(length) => ScaleLayout::Tiles { rows: 1, columns: length },
            BlockShape::Square(side) => ScaleLayout::Tiles { rows: side, columns: side },
        }
    }

    pub fn columnwise_layout(self) -> ScaleLayout {
        match self.rowwise_layout() {
            ScaleLayout::PerTensor => ScaleLayout::PerTensor,
            ScaleLayout::Tiles { rows, columns } => ScaleLayout::Tiles { rows: columns, columns: rows },
        }
    }
}
