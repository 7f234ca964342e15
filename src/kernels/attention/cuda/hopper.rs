//! The kernels for sm_90a, and the probe that admits them.

use super::{run_backward, run_forward};
use crate::device::{Cuda, Device, GemmKernel, Launch, TensorMap, Verdict};
use crate::error::Result;
use crate::kernels::attention::{self, Dropout, Problem};
use crate::kernels::cuda::{suits_tma, with_maps, words};
use crate::kernels::probe;
use crate::kernels::random::{self, Draw, Key};
use crate::kernels::tokens::Layout;
use crate::tensor::{DType, Tensor};

const OWNED: usize = 128;
/// The rows of all tiles in shared memory. The backward pass also holds three floats for each streamed query.
const FORWARD_ROWS: usize = OWNED + 2 * 2 * 128;
const BACKWARD_ROWS: usize = 2 * OWNED + 4 * 2 * 64;
const STATISTICS_BYTES: usize = 4 * 3 * 64 * 4;
/// The offsets of a short document and a long one. Some tiles then come by TMA and some by hand, and each pass goes
/// round its stages.
const PROBE_QUERIES: [i32; 3] = [0, 5, 141];
const PROBE_KEYS: [i32; 3] = [0, 70, 334];

impl Problem {
    /// The columns, rows and planes of `tensor`, which has the heads of one side.
    fn map_sizes(&self, side: usize) -> [usize; 3] {
        let [length, heads] = self.extent(side);
        let channels = self.query.shape().columns();
        match self.layout {
            Layout::SequenceFirst => [self.samples() * heads * channels, length, 1],
            Layout::BatchFirst => [heads * channels, length, self.samples()],
            _ => [heads * channels, length, 1],
        }
    }

    pub(super) fn takes_hopper(&self, cuda: Cuda<'_>) -> Result<bool> {
        let dtype = self.query.dtype();
        let channels = self.query.shape().columns();
        let suits = cuda.offers_hopper()
            && dtype != DType::F32
            && matches!([channels, self.value.shape().columns()], [64, 64] | [128, 128])
            && self.bias.is_none()
            // The softmax finds the largest product before it is scaled, and divides by the scale.
            && (1e-9..1e9).contains(&self.scale)
            && [&self.query, &self.key, &self.value].into_iter().all(suits_tma)
            && self.map_sizes(0)[0] < 1 << 30;
        if !suits {
            return Ok(false);
        }
        let name = format!("hopper attention {dtype} {channels}");
        Ok(cuda.gpu.verdict(GemmKernel::Hopper, &name, || probe(cuda, dtype, channels))? == Verdict::Admitted)
    }

    /// The backward pass if there is a gradient.
    pub(super) fn attend_on_hopper(
        &self,
        cuda: Cuda<'_>,
        gradient: Option<&Tensor>,
        arguments: Vec<u64>,
    ) -> Result<()> {
        let map = |tensor: &Tensor, side| cuda.gpu.tensor_map(tensor.address(), 2, self.map_sizes(side), [64, 64]);
        let of_gradient = gradient.map_or(Ok(TensorMap::default()), |gradient| map(gradient, 0))?;
        let maps = [map(&self.query, 0)?, map(&self.key, 1)?, map(&self.value, 1)?, of_gradient];
        let arguments = with_maps(&maps, words![arguments, self.layout == Layout::SequenceFirst]);
        let dtype = self.query.dtype();
        let channels = self.query.shape().columns();
        let run = |file, name, side, tile_bytes| {
            let [length, heads] = self.extent(side);
            let blocks = (length.div_ceil(OWNED) * heads).saturating_mul(self.samples());
            Launch::on_hopper(file, &format!("{name}_{dtype}_{channels}"), blocks, tile_bytes)
                .run(cuda, arguments.clone())
        };
        if gradient.is_none() {
            return run("attention_hopper", "outputs", 0, FORWARD_ROWS * 2 * channels);
        }
        [("queries", 0), ("keys", 1)].into_iter().try_for_each(|(name, side)| {
            run("attention_backward_hopper", name, side, BACKWARD_ROWS * 2 * channels + STATISTICS_BYTES)
        })
    }
}

/// The probe's problem on `device`, and its output's gradient.
fn probe_inputs(device: &Device, dtype: DType, channels: usize) -> Result<(Problem, Tensor)> {
    let uniform = |seed: u64, offsets: [i32; 3], heads: usize| {
        let tokens = offsets[2] as usize;
        let values: Vec<_> = probe::uniform(seed, tokens * heads * channels).map(|value| 4.0 * value - 2.0).collect();
        Tensor::from_f32(device, &[tokens, heads, channels], dtype, &values)
    };
    let offsets = |offsets: [i32; 3]| Tensor::from_slice(device, &[3], &offsets);
    let draw = Draw { key: Key(0), step: random::step_counter(device, 1)? };
    let problem = Problem {
        query: uniform(0, PROBE_QUERIES, 2)?,
        key: uniform(1, PROBE_KEYS, 1)?,
        value: uniform(2, PROBE_KEYS, 1)?,
        layout: Layout::Packed,
        documents: Some([offsets(PROBE_QUERIES)?, offsets(PROBE_KEYS)?]),
        scale: 0.1,
        bottom_right: true,
        window: [None, Some(0)],
        masks: Vec::new(),
        bias: None,
        slopes: None,
        sinks: None,
        dropout: Some(Dropout { draw, probability: 0.25, first_sample: 0, first_head: 0, all_heads: 2 }),
    };
    let gradient = uniform(3, PROBE_QUERIES, 2)?.reshape(&problem.output_shape()?)?;
    Ok((problem, gradient))
}

/// Both passes must agree with the CPU's, within a few roundings of each result's largest value.
///
/// The portable kernels would serve as well, but the driver takes longer to compile them than the CPU to do this.
fn probe(cuda: Cuda<'_>, dtype: DType, channels: usize) -> Result<()> {
    let (problem, gradient) = probe_inputs(cuda.device, dtype, channels)?;
    let [output, statistics] = run_forward(cuda, &problem, true)?;
    let found = run_backward(cuda, &problem, [&output, &statistics, &gradient], true)?;

    let cpu = cuda.device.host()?;
    let (problem, gradient) = probe_inputs(&cpu, dtype, channels)?;
    let [expected_output, statistics] = attention::forward(&cpu, &problem)?;
    let expected = attention::backward(&cpu, &problem, [&expected_output, &statistics, &gradient])?;

    let share = if dtype == DType::BF16 { 1.0 / 64.0 } else { 1.0 / 512.0 };
    let compare = |name, found: &Tensor, expected: &Tensor| {
        let largest = expected.to_f32()?.into_iter().fold(0f32, |largest, value| largest.max(value.abs()));
        probe::compare(name, found, expected, share * largest)
    };
    compare("output", &output, &expected_output)?;
    compare("query_gradient", &found.query, &expected.query)?;
    compare("key_gradient", &found.key, &expected.key)?;
    compare("value_gradient", &found.value, &expected.value)
}
