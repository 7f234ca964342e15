//! What a cast writes: the element type, which elements share a scale, and how that scale is stored.
//!
//! Kernels, gathers and the planner read a [`CastFormat`]. None of them knows which recipe it came from.

use crate::tensor::{DType, ScaleLayout, Usage};

/// The form of a quantised tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CastFormat {
    /// The type of the codes.
    pub element: DType,
    pub block: BlockShape,
    pub scale: ScaleType,
    pub rounding: Rounding,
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
    /// A power of two, stored as one byte of exponent.
    E8M0,
}

/// How a scaled value becomes a code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    NearestEven,
}

impl ScaleType {
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 | Self::PowerOfTwo => DType::F32,
            Self::E8M0 => DType::E8M0,
        }
    }
}

impl CastFormat {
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

    fn rowwise_layout(self) -> ScaleLayout {
        match self.block {
            BlockShape::Tensor => ScaleLayout::PerTensor,
            BlockShape::Vector(length) => ScaleLayout::Tiles { rows: 1, columns: length },
            BlockShape::Square(side) => ScaleLayout::Tiles { rows: side, columns: side },
        }
    }

    fn columnwise_layout(self) -> ScaleLayout {
        match self.rowwise_layout() {
            ScaleLayout::PerTensor => ScaleLayout::PerTensor,
            ScaleLayout::Tiles { rows, columns } => ScaleLayout::Tiles { rows: columns, columns: rows },
        }
    }
}
