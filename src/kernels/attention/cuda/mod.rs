mod hopper;

use super::{BackwardInputs, ForwardOutputs, Gradients, Problem};
use crate::device::{Cuda, Launch};
use crate::error::{Result, ensure, error};
use crate::kernels::cuda::{padded, suits_tma, words};
use crate::kernels::elementwise;
use crate::kernels::random::cuda::chance;
use crate::kernels::tokens::Layout;
use crate::tensor::{DType, Tensor};

/// The widths of head that there are kernels for.
const WIDTHS: [usize; 3] = [64, 128, 256];
const ROWS_PER_WARP: usize = 16;
/// Six tensors and the bias's gradient.
const BACKWARD_WORDS: usize = 18;

impl Problem {
    fn samples(&self) -> usize {
        self.documents.as_ref().map_or(self.scores_shape()[0], |offsets| offsets[0].shape()[0] - 1)
    }

    /// The length and the heads of the queries or of the keys.
    fn extent(&self, side: usize) -> [usize; 2] {
        let shape = [&self.query, &self.key][side].shape();
        [shape[self.layout.sequence_axis()], shape[self.layout.token_axes()]]
    }

    fn side(&self, side: usize) -> Vec<u64> {
        let [length, heads] = self.extent(side);
        let strides = if self.layout == Layout::SequenceFirst { vec![self.samples(), 1] } else { vec![1, length] };
        words![length, heads, strides, self.documents.as_ref().map(|offsets| &offsets[side])]
    }

    fn per_score(&self, tensor: Option<&Tensor>) -> Vec<u64> {
        let strides = tensor.and_then(|tensor| tensor.shape().broadcast_strides(&self.scores_shape()));
        words![tensor, strides.unwrap_or_default()[..4].to_vec()]
    }

    fn arguments(&self, cuda: Cuda<'_>, output: &Tensor, statistics: &Tensor, backward: Vec<u64>) -> Vec<u64> {
        let dropout = self.dropout.as_ref();
        let (bias, bias_factor) = self.bias.as_ref().map(|(bias, factor)| (bias, *factor)).unzip();
        words![
            words![
                self.side(0),
                self.side(1),
                self.samples(),
                self.query.shape().columns(),
                self.value.shape().columns(),
                self.bottom_right
            ],
            self.window.map(|reach| reach.unwrap_or(usize::MAX).min(1 << 29)).to_vec(),
            words![
                self.scale,
                bias_factor.unwrap_or(0.0),
                self.query,
                self.key,
                self.value,
                output,
                statistics,
                self.slopes,
                self.sinks
            ],
            [self.masks.first(), self.masks.get(1), bias].map(|tensor| self.per_score(tensor)).to_vec(),
            words![dropout.map(|dropout| &dropout.draw), chance(dropout.map_or(0.0, |dropout| dropout.probability))],
            dropout.map_or(vec![0; 3], |dropout| vec![dropout.first_sample, dropout.first_head, dropout.all_heads]),
            cuda,
            padded(backward, BACKWARD_WORDS),
        ]
    }

    /// Offsets that turn out to be bad leave rows unwritten, so packed results start as zeros.
    fn result(&self, cuda: Cuda<'_>, shape: &[usize], dtype: DType) -> Result<Tensor> {
        if self.documents.is_some() {
            Tensor::zeros(cuda.device, shape, dtype)
        } else {
            Tensor::empty(cuda.device, shape, dtype)
        }
    }

    /// Runs one pass with as many warps to a block as shared memory has room for.
    fn attend(&self, cuda: Cuda<'_>, backward: bool, arguments: Vec<u64>) -> Result<()> {
        let dtype = self.query.dtype();
        let channels = self.query.shape().columns().max(self.value.shape().columns());
        let width = WIDTHS.into_iter().find(|&width| channels <= width);
        let width = width.ok_or_else(|| {
            error!(Shape, "attention", "a head has {channels} channels; the limit on a GPU is {}", WIDTHS[2])
        })?;
        let streamed = 64 / dtype.size();
        let sides = 1 + usize::from(backward);
        let row_bytes = |columns: usize| columns * dtype.size() + 16;
        let shared_bytes =
            |owned: usize| (sides * owned + 2 * streamed) * row_bytes(width) + owned * row_bytes(streamed);
        let owned = [4, 2]
            .map(|warps| warps * ROWS_PER_WARP)
            .into_iter()
            .find(|&owned| shared_bytes(owned) <= cuda.gpu.shared_bytes)
            .unwrap_or(ROWS_PER_WARP);
        let blocks = (0..sides)
            .map(|side| self.extent(side))
            .map(|[length, heads]| (length.div_ceil(owned) * heads).saturating_mul(self.samples()));
        let blocks = blocks.max().unwrap_or(0);
        let kernel = format!("{}_{dtype}_{width}", if backward { "backward" } else { "forward" });
        let size = Launch {
            blocks: [blocks, if backward { 3 } else { 1 }],
            threads: 2 * owned as u32,
            shared_bytes: shared_bytes(owned),
            ..Launch::new("attention", &kernel, 0)
        };
        size.run(cuda, arguments)
    }
}

pub fn forward(cuda: Cuda<'_>, problem: &Problem) -> Result<ForwardOutputs> {
    let has_documents =
        problem.documents.is_none() || problem.samples() > 0 || problem.extent(0)[0] + problem.extent(1)[0] == 0;
    ensure!(has_documents, Data, "attention", "cu_seqlens lists no document, but there are tokens");
    let [output, softmax_stats] = run_forward(cuda, problem, problem.takes_hopper(cuda)?)?;
    Ok(ForwardOutputs { output, softmax_stats })
}

fn run_forward(cuda: Cuda<'_>, problem: &Problem, on_hopper: bool) -> Result<[Tensor; 2]> {
    let output = problem.result(cuda, &problem.output_shape()?, problem.query.dtype())?;
    let statistics = problem.result(cuda, &[output.shape().rows(), problem.heads(), 2], DType::F32)?;
    let arguments = problem.arguments(cuda, &output, &statistics, Vec::new());
    if on_hopper { problem.attend_on_hopper(cuda, None, arguments) } else { problem.attend(cuda, false, arguments) }?;
    Ok([output, statistics])
}

pub fn backward(cuda: Cuda<'_>, problem: &Problem, inputs: BackwardInputs<'_>) -> Result<Gradients> {
    run_backward(
        cuda,
        problem,
        [inputs.output, inputs.softmax_stats, inputs.grad_output],
        suits_tma(inputs.grad_output) && problem.takes_hopper(cuda)?,
    )
}

fn run_backward(
    cuda: Cuda<'_>,
    problem: &Problem,
    [output, statistics, gradient]: [&Tensor; 3],
    on_hopper: bool,
) -> Result<Gradients> {
    let device = cuda.device;
    let like = |tensor: &Tensor| problem.result(cuda, tensor.shape(), tensor.dtype());
    let query = like(&problem.query)?;
    let key = like(&problem.key)?;
    let value = like(&problem.value)?;
    let per_query = || Tensor::empty(device, statistics.shape().leading(), DType::F32);
    let means = per_query()?;
    let sink_terms = problem.sinks.as_ref().map(|_| per_query()).transpose()?;
    let per_score =
        problem.bias.as_ref().map(|_| Tensor::zeros(device, &problem.scores_shape(), DType::F32)).transpose()?;
    let results = words![gradient, means, sink_terms, query, key, value, problem.per_score(per_score.as_ref())];
    let arguments = problem.arguments(cuda, output, statistics, results);
    Launch::new("attention", "means", means.shape().elements().div_ceil(256)).run(cuda, arguments.clone())?;
    if on_hopper {
        problem.attend_on_hopper(cuda, Some(gradient), arguments)
    } else {
        problem.attend(cuda, true, arguments)
    }?;
    let bias = problem
        .bias
        .as_ref()
        .zip(per_score)
        .map(|((bias, _), all)| elementwise::sum_to(device, &all, bias.shape(), bias.dtype()));
    let sinks = sink_terms.map(|terms| elementwise::sum_to(device, &terms, &[problem.heads()], DType::F32));
    Ok(Gradients { query, key, value, bias: bias.transpose()?, sinks: sinks.transpose()? })
}
