//! FP8 and FP4 formats, recipes, quantisers and their scaling state.
//!
//! ```
//! use ottava::fp8;
//! use ottava::prelude::*;
//!
//! let device = Device::cpu()?;
//! let codes = fp8::cast(&Tensor::from_slice(&device, &[3], &[1.0f32, 1.1, 1000.0])?, DType::E4M3, 1.0)?;
//! assert_eq!(fp8::dequantize(&codes, DType::F32)?.to_f32()?, [1.0, 1.125, 448.0]);
//!
//! let autocast = Autocast::new(&device, DelayedScaling::new(Format::Hybrid).history_len(16).margin(1))?;
//! assert_eq!(autocast.recipe().map(Recipe::format), Some(Format::Hybrid));
//! # Ok::<(), ottava::Error>(())
//! ```

mod amax_log;
mod description;
mod fp4_recipes;
mod gather;
mod grouped;
mod health;
mod history;
mod natural_order;
mod quantizer;
mod recipe;
mod recipe_quantizer;
mod shard;
mod state;
mod weight_shard;

use crate::device::Device;
use crate::error::{Result, ensure};
use crate::kernels::gemm;
use crate::kernels::quantize::{self, BlockShape, CastFormat, ScaleType, Scaling};
use crate::tensor::{DType, ScaledCodes, Tensor};
pub(crate) use amax_log::AmaxLog;
pub(crate) use description::CastDescription;
pub use fp4_recipes::{Mxfp4Scaling, Nvfp4Scaling, ScaleRounding};
pub(crate) use gather::{all_gather, join_shards, slice_if_per_tensor};
pub(crate) use grouped::GroupedQuantizer;
pub use health::{Advice, Health, TensorHealth, Verdict};
pub use history::AmaxHistory;
pub(crate) use natural_order::natural_order;
pub use quantizer::Quantizer;
pub use recipe::{AmaxAlgorithm, CurrentScaling, DelayedScaling, FirstScale, Format, Fp8Attention, Recipe, Role};
pub(crate) use recipe_quantizer::{RecipeQuantizer, SequenceShards};
pub(crate) use shard::{ShardTransfer, slice_rowwise};
pub use state::ScalingState;
pub(crate) use state::{OwningLinear, ScaleGroups, ScalingAddresses, is_same_scale_amax};
pub(crate) use weight_shard::{GatheringCodes, ShardCast, has_whole_tiles};

/// `input * scale` in the FP8 type `fp8`, rounded to nearest even.
///
/// Finite values saturate. An infinity stays one in `E5M2`, and becomes NaN in `E4M3`.
pub fn cast(input: &Tensor, fp8: DType, scale: f32) -> Result<ScaledCodes> {
    let device = input.device();
    input.check_float("cast", "the input", device)?;
    ensure!(fp8.fp8_max().is_some(), DType, "cast", "{fp8} is no FP8 dtype; use e4m3 or e5m2");
    ensure!(scale.is_normal() && scale > 0.0, Config, "cast", "the scale is {scale}; use a positive, normal number");
    let format = CastFormat::new(fp8, BlockShape::Tensor, ScaleType::F32);
    // A kernel scales by `target_max / amax`, so an amax of one makes that `scale`.
    let scaling = Scaling::PerTensor { amax: Some(Tensor::full(device, &[], DType::F32, 1.0)?), target_max: scale };
    quantize::cast_rowwise(device, input, format, scaling)
}

/// Each code times its scale, in the floating-point type `dtype`.
pub fn dequantize(input: &ScaledCodes, dtype: DType) -> Result<Tensor> {
    ensure!(dtype.is_float(), DType, "dequantize", "the dtype is {dtype}; use float32, bfloat16 or float16");
    quantize::dequantize(input.codes().device(), input, dtype)
}

/// The error that tensor cores may add to a GEMM under `recipe`, relative to the L2 norm of its result.
///
/// A GPU's tensor cores truncate as they accumulate, which a sum in f32 does not. This allows for the least exact
/// kernel that `device` may choose, on sums of `k` products of both signs. Sums of one sign lose more. On a CPU it is
/// zero.
pub fn sum_error(device: &Device, recipe: Recipe, k: usize) -> f64 {
    gemm::sum_error(device, recipe.format().dtype(Role::Input), k, recipe.accumulates_fast())
}
