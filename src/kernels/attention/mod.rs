//! Softmax attention in tiles, with memory linear in the sequence.
//!
//! Query, key and value are `[tokens.., heads, channels]`. A query that sees no key gives zeros. Key `k` of query `q`
//! takes dropout decision `k % 8` of the counter `[q, k / 8, global sample * all heads + global head]`.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::kernels::random::Draw;
use crate::kernels::tokens::Layout;
use crate::tensor::{Shape, Tensor};

/// The most tokens in one sequence: distances between them stay exact in f32.
pub const MAX_SEQUENCE: usize = 1 << 24;

#[derive(Clone, Debug)]
pub struct Problem {
    pub query: Tensor,
    pub key: Tensor,
    pub value: Tensor,
    pub layout: Layout,
    /// For packed tokens, the `I32` offsets of the queries' documents and of the keys'.
    pub documents: Option<[Tensor; 2]>,
    pub scale: f32,
    /// The diagonal joins the last query to the last key, not the first to the first.
    pub bottom_right: bool,
    /// How far behind the diagonal, and ahead of it, a query sees.
    pub window: [Option<usize>; 2],
    /// Each broadcasts to `[batch, heads, queries, keys]`, and hides what it marks.
    pub masks: Vec<Tensor>,
    /// Broadcasts likewise. Times its factor, it is added to the scaled scores.
    pub bias: Option<(Tensor, f32)>,
    /// Per head, an f32 penalty for each step away from the diagonal.
    pub slopes: Option<Tensor>,
    /// Per head, the score of an extra key whose value is zero.
    pub sinks: Option<Tensor>,
    pub dropout: Option<Dropout>,
}

#[derive(Clone, Debug)]
pub struct Dropout {
    pub draw: Draw,
    pub probability: f32,
    pub first_sample: usize,
    pub first_head: usize,
    pub all_heads: usize,
}

impl Problem {
    pub fn heads(&self) -> usize {
        self.query.shape()[self.layout.token_axes()]
    }

    /// `[batch, heads, queries, keys]`. Packed tokens count as one sample.
    pub fn scores_shape(&self) -> [usize; 4] {
        let axis = self.layout.sequence_axis();
        let query = self.query.shape();
        [
            if self.layout == Layout::Packed { 1 } else { query[1 - axis] },
            self.heads(),
            query[axis],
            self.key.shape()[axis],
        ]
    }

    /// `[tokens.., heads * value channels]`
    pub fn output_shape(&self) -> Result<Shape> {
        let columns = self.heads().saturating_mul(self.value.shape().columns());
        Shape::new(&[&self.query.shape()[..self.layout.token_axes()], &[columns]].concat())
    }
}

pub struct Gradients {
    pub query: Tensor,
    pub key: Tensor,
    pub value: Tensor,
    pub bias: Option<Tensor>,
    /// In f32.
    pub sinks: Option<Tensor>,
}

/// The output, and statistics for [`backward`].
pub fn forward(device: &Device, problem: &Problem) -> Result<[Tensor; 2]> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::forward(cpu, problem),
        Backend::Cuda(cuda) => cuda::forward(cuda, problem),
    }
}

pub fn backward(device: &Device, problem: &Problem, [output, statistics, gradient]: [&Tensor; 3]) -> Result<Gradients> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::backward(cpu, problem, [output, statistics, gradient]),
        Backend::Cuda(cuda) => cuda::backward(cuda, problem, [output, statistics, gradient]),
    }
}
