//! Launches the attention kernels for sm_90a, which are in the files `cuda/attention*_hopper.cu`.

use std::ops::Range;

use super::argument::Attention;
use super::{Kernels, Side, Variant, launch_delta, probe};
use crate::device::{AttentionProducts, Cuda, GemmKernel, Launch, ProbeResult, TensorMap, TensorMapSizes, TmaBox};
use crate::error::{Result, error};
use crate::kernels::attention::Problem;
use crate::kernels::cuda::args::{self, Array};
use crate::kernels::cuda::{kernel_argument, suits_tma};
use crate::kernels::tokens::Layout;
use crate::sync::lock;
use crate::tensor::{DType, Tensor};

// These sizes are those of the kernels.
const ELEMENT_BYTES: usize = 2;
const PANEL_COLUMNS: usize = 64;
pub const RESIDENT_ROWS: usize = 128;
const STREAMED_KEYS: usize = 128;
/// A tile of streamed queries has this many elements, whatever the head dimension.
const STREAMED_QUERY_ELEMENTS: usize = 64 * 128;
const STAGES_OF_KEYS: usize = 2;
const STAGES_OF_QUERIES: usize = 4;
const FIVE_PRODUCT_STAGES: usize = 2;
/// The kernel that stores dQ from its sums has no producer warps.
const CONSUMER_THREADS: u32 = 256;
/// The one head dimension that has kernels with a soft cap.
const CAPPED_HEAD_DIM: usize = 128;
/// The softmax finds the largest score before it applies the scale, and divides sinks, ALiBi and the soft cap by that.
const SOFTMAX_SCALES: Range<f32> = 1e-9..1e9;

// The kernels' files describe the fields.
kernel_argument! {
    pub struct HopperAttention {
        pub query_map: TensorMap,
        pub key_map: TensorMap,
        pub value_map: TensorMap,
        pub grad_output_map: TensorMap,
        pub attention: Attention,
        pub emit: args::Emit,
        pub is_sequence_first: i64,
    }

    struct FiveProductAttention {
        hopper: HopperAttention,
        grad_query_sums: Array,
        parts_added: Array,
        next_ticket: Array,
        tiles_per_head: usize,
    }
}

/// Whether the kernels support `problem`, and have passed their probe for its [`Variant`].
pub fn can_run(cuda: Cuda<'_>, problem: &Problem) -> Result<bool> {
    if !cuda.can_use_hopper_kernels() || !is_supported(problem) {
        return Ok(false);
    }
    Ok(probe_once(cuda, problem, Kernels::Hopper, "hopper attention")? == ProbeResult::Passed)
}

/// The backward kernels that the device was set to, for a problem that [`can_run`]. Five products take no soft cap.
pub fn backward_kernels(cuda: Cuda<'_>, problem: &Problem) -> Result<Kernels> {
    let products = lock(cuda.gemm).attention_products;
    if products == AttentionProducts::Seven || problem.soft_cap.is_some() {
        return Ok(Kernels::Hopper);
    }
    match probe_once(cuda, problem, Kernels::HopperFiveProducts, "hopper five-product attention")? {
        ProbeResult::Passed => Ok(Kernels::HopperFiveProducts),
        ProbeResult::Failed(cause) => {
            Err(error!(Device, "attention", "five products were chosen, but disagree with the CPU: {cause}; use seven"))
        }
    }
}

fn probe_once(cuda: Cuda<'_>, problem: &Problem, kernels: Kernels, name: &str) -> Result<ProbeResult> {
    let variant = Variant::new(problem, problem.head_dim_qk());
    let name = variant.probe_name(name);
    cuda.gpu.probe_once(GemmKernel::Hopper, &name, || probe::compare_with_cpu(cuda, kernels, variant))
}

pub fn is_supported(problem: &Problem) -> bool {
    problem.query.dtype() != DType::F32
        && matches!(problem.head_dim_qk(), 64 | 128)
        && problem.head_dim_v() == problem.head_dim_qk()
        && problem.bias.is_none()
        && (problem.soft_cap.is_none() || problem.head_dim_qk() == CAPPED_HEAD_DIM)
        && problem.has_moderate_scales()
        && problem.input_tensors().all(|tensor| suits_tma(tensor) && map_sizes(problem, tensor).columns < 1 << 30)
}

/// The sizes of the tensor map of a tensor whose leading axes are the tokens. Each row is one position.
pub fn map_sizes(problem: &Problem, tensor: &Tensor) -> TensorMapSizes {
    let token_elements: usize = tensor.shape()[problem.layout.token_axes()..].iter().product();
    let positions = tensor.shape()[problem.layout.sequence_axis()];
    match problem.layout {
        Layout::SequenceFirst => {
            TensorMapSizes { columns: problem.samples() * token_elements, rows: positions, planes: 1 }
        }
        Layout::BatchFirst => TensorMapSizes { columns: token_elements, rows: positions, planes: problem.samples() },
        _ => TensorMapSizes { columns: token_elements, rows: positions, planes: 1 },
    }
}

/// One pass of one problem.
pub struct Call<'a> {
    pub cuda: Cuda<'a>,
    pub problem: &'a Problem,
    pub attention: &'a Attention,
    /// Absent in the forward pass.
    pub grad_output: Option<&'a Tensor>,
    /// What to write of the output, or of the gradient of the tensor that holds the query, besides its dense values.
    pub emit: args::Emit,
}

impl Call<'_> {
    pub fn forward(&self) -> Result<()> {
        let shared_bytes = self.tile_bytes(RESIDENT_ROWS + STAGES_OF_KEYS * 2 * STREAMED_KEYS);
        let kernel = self.kernel_name("outputs");
        let launch =
            Launch::on_hopper("attention_hopper", &kernel, self.problem.resident_blocks(Side::Queries), shared_bytes);
        self.cuda.launch(launch, &self.argument(Side::Queries)?)
    }

    /// One kernel computes D and dQ, and a second dK and dV.
    pub fn backward_with_seven_products(&self) -> Result<()> {
        let queries_bytes = self.tile_bytes(2 * RESIDENT_ROWS + STAGES_OF_KEYS * 2 * STREAMED_KEYS);
        let keys_bytes = self.keys_pass_bytes(STAGES_OF_QUERIES);
        for (name, side, shared_bytes) in [("queries", Side::Queries, queries_bytes), ("keys", Side::Keys, keys_bytes)]
        {
            let kernel = self.kernel_name(name);
            let launch = Launch::on_hopper(
                "attention_backward_hopper",
                &kernel,
                self.problem.resident_blocks(side),
                shared_bytes,
            );
            self.cuda.launch(launch, &self.argument(side)?)?;
        }
        Ok(())
    }

    /// After D, one kernel computes dK, dV and the sums of dQ, and a last one stores dQ from those.
    pub fn backward_with_five_products(&self) -> Result<()> {
        const FILE: &str = "attention_five_products_hopper";
        let Self { cuda, problem, .. } = *self;
        launch_delta(cuda, self.attention)?;

        let heads = problem.query_heads();
        let tiles_per_head = problem.tile_count(Side::Queries, self.streamed_queries());
        let sums = Tensor::empty(cuda.device, &[heads, tiles_per_head, STREAMED_QUERY_ELEMENTS], DType::F32)?;
        let parts_added = Tensor::zeros(cuda.device, &[heads, tiles_per_head], DType::I32)?;
        let next_ticket = Tensor::zero_scalar(cuda)?;
        let argument = |resident_side| {
            Ok(FiveProductAttention {
                hopper: self.argument(resident_side)?,
                grad_query_sums: Array::from(&sums),
                parts_added: Array::from(&parts_added),
                next_ticket: Array::from(&next_ticket),
                tiles_per_head,
            })
        };

        let ds_bytes = RESIDENT_ROWS * self.streamed_queries() * ELEMENT_BYTES;
        let dq_bytes = STREAMED_QUERY_ELEMENTS * size_of::<f32>();
        let shared_bytes = self.keys_pass_bytes(FIVE_PRODUCT_STAGES) + 2 * ds_bytes + dq_bytes;
        let kernel = self.kernel_name("five_products");
        cuda.launch(
            Launch::on_hopper(FILE, &kernel, self.problem.resident_blocks(Side::Keys), shared_bytes),
            &argument(Side::Keys)?,
        )?;

        let kernel = self.kernel_name("grad_query");
        let launch = Launch::on_hopper(
            FILE,
            &kernel,
            self.problem.resident_blocks(Side::Queries),
            self.tile_bytes(RESIDENT_ROWS),
        );
        cuda.launch(Launch { threads: CONSUMER_THREADS, ..launch }, &argument(Side::Queries)?)
    }

    fn kernel_name(&self, stem: &str) -> String {
        format!("{stem}_{}", Variant::new(self.problem, self.problem.head_dim_qk()))
    }

    fn streamed_queries(&self) -> usize {
        STREAMED_QUERY_ELEMENTS / self.problem.head_dim_qk()
    }

    /// The shared memory of tiles with so many rows in all.
    fn tile_bytes(&self, rows: usize) -> usize {
        rows * self.problem.head_dim_qk() * ELEMENT_BYTES
    }

    /// The shared memory of K and V, and of each stage's Q and dO with three floats for each query and a flag.
    fn keys_pass_bytes(&self, stages: usize) -> usize {
        let queries = self.streamed_queries();
        let stats_bytes = queries * 3 * size_of::<f32>() + 16;
        self.tile_bytes(2 * RESIDENT_ROWS) + stages * (self.tile_bytes(2 * queries) + stats_bytes)
    }

    fn argument(&self, resident_side: Side) -> Result<HopperAttention> {
        let problem = self.problem;
        let map = |tensor: &Tensor, rows| {
            let tma_box = TmaBox { columns: PANEL_COLUMNS, rows };
            self.cuda.gpu.tensor_map(tensor.address(), ELEMENT_BYTES, map_sizes(problem, tensor), tma_box)
        };
        let (query_rows, key_rows) = match resident_side {
            Side::Queries => (RESIDENT_ROWS, STREAMED_KEYS),
            Side::Keys => (self.streamed_queries(), RESIDENT_ROWS),
        };
        let writes_with_query = match resident_side {
            Side::Queries => true,
            Side::Keys => problem.input_tensors().count() == 1,
        };
        Ok(HopperAttention {
            query_map: map(&problem.query.tensor, query_rows)?,
            key_map: map(&problem.key.tensor, key_rows)?,
            value_map: map(&problem.value.tensor, key_rows)?,
            grad_output_map: match self.grad_output {
                Some(grad_output) => map(grad_output, query_rows)?,
                None => TensorMap::default(),
            },
            attention: *self.attention,
            emit: if writes_with_query { self.emit } else { args::Emit::default() },
            is_sequence_first: (problem.layout == Layout::SequenceFirst).into(),
        })
    }
}

impl Problem {
    /// Whether the softmax scale and any soft cap lie in [`SOFTMAX_SCALES`].
    pub(super) fn has_moderate_scales(&self) -> bool {
        [self.softmax_scale].iter().chain(&self.soft_cap).all(|scale| SOFTMAX_SCALES.contains(scale))
    }

    /// The grid of a kernel whose blocks find their tokens by `BlockPlace`.
    pub(super) fn resident_blocks(&self, resident_side: Side) -> usize {
        self.tile_count(resident_side, RESIDENT_ROWS).saturating_mul(self.heads_of(resident_side))
    }

    /// How many tiles of `rows` tokens one head of this side has, as `first_tile_of` numbers them.
    pub(super) fn tile_count(&self, side: Side, rows: usize) -> usize {
        let length = self.length_of(side);
        if self.cu_seqlens.is_some() { length / rows + self.samples() } else { self.samples() * length.div_ceil(rows) }
    }
}
