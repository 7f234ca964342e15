//! Casting each group of a matrix's rows as a tensor of its own.

use super::{Cast, Emit, cpu, cuda, fp4};
use crate::device::{Backend, Device};
use crate::error::Result;
use crate::kernels::groups::Groups;
use crate::tensor::{DType, QuantizedTensor, ScaleLayout, ScaledCodes, Tensor};

/// Each group's largest finite magnitude, as an f32 vector.
pub fn measure(device: &Device, input: &Tensor, groups: &Groups) -> Result<Tensor> {
    let mut amaxes = Tensor::zeros(device, &[groups.count()], DType::F32)?;
    run(device, input, groups, None, &mut [], Some(&mut amaxes))?;
    Ok(amaxes)
}

/// Casts each group. The amax of a per-tensor `cast` is a vector here, with an entry for each group.
///
/// If `amaxes` is given, it must hold a zero for each group, and gets what [`measure`] would return.
pub fn cast(
    device: &Device,
    input: &Tensor,
    groups: &Groups,
    cast: &Cast,
    amaxes: Option<&mut Tensor>,
) -> Result<QuantizedTensor> {
    if cast.format.is_fp4() {
        return fp4::cast(device, input, Some(groups), cast);
    }
    let allocate_scales = |layout, dtype| match layout {
        // An empty group writes no scale, so its entry is cleared here.
        ScaleLayout::PerTensor => Tensor::zeros(device, &[groups.count()], dtype),
        ScaleLayout::Tiles { rows, columns } => {
            Tensor::empty(device, &[groups.max_row_tiles(rows), input.shape().columns().div_ceil(columns)], dtype)
        }
    };
    let mut copies = cast.allocate_with(device, input.shape(), &allocate_scales)?;
    run(device, input, groups, Some(cast), &mut copies, amaxes)?;
    Ok(cast.assemble(input.shape(), input.dtype(), &copies))
}

fn run(
    device: &Device,
    input: &Tensor,
    groups: &Groups,
    cast: Option<&Cast>,
    copies: &mut [ScaledCodes],
    amaxes: Option<&mut Tensor>,
) -> Result<()> {
    let emit = Emit { dense: false, cast: cast.cloned(), amax: amaxes.is_some(), ..Emit::dense(input.dtype()) };
    match device.backend() {
        Backend::Cpu(cpu) => cpu::quantize_groups(cpu, input, groups, &emit, copies, amaxes),
        Backend::Cuda(cuda) => cuda::quantize_groups(cuda, input, groups, &emit, copies, amaxes.as_deref()),
    }
}
