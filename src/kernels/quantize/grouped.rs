//! Casting each group of a matrix's rows as a tensor of its own.

use super::{Cast, Emit, Scaling, cuda};
use crate::device::{Backend, Cuda, Device, Launch};
use crate::error::Result;
use crate::kernels::copy;
use crate::kernels::cuda::{MATRIX_WORDS, fp8_matrix, padded, words};
use crate::kernels::groups::Groups;
use crate::tensor::{DType, QuantizedTensor, ScaleLayout, ScaledCodes, Shape, Tensor, Window};

/// Each group's largest finite magnitude, as an f32 vector.
pub fn measure(device: &Device, input: &Tensor, groups: &Groups) -> Result<Tensor> {
    let mut amaxes = Tensor::zeros(device, &[groups.count()], DType::F32)?;
    run(device, input, groups, None, &mut [], Some(&mut amaxes)).map(|()| amaxes)
}

/// The codes, and what [`measure`] gives if the cast `measures`. A per-tensor `cast` has an amax for each group.
pub fn cast(
    device: &Device,
    input: &Tensor,
    groups: &Groups,
    cast: &Cast,
    measures: bool,
) -> Result<(QuantizedTensor, Option<Tensor>)> {
    let scales = |layout, dtype| match layout {
        // An empty group writes none.
        ScaleLayout::PerTensor => Tensor::zeros(device, &[groups.count()], dtype),
        ScaleLayout::Tiles { rows, columns } => {
            Tensor::empty(device, &[groups.bands(rows), input.shape().columns().div_ceil(columns)], dtype)
        }
    };
    let mut copies = cast.allocate_with(device, input.shape(), scales)?;
    let mut amaxes = measures.then(|| Tensor::zeros(device, &[groups.count()], DType::F32)).transpose()?;
    run(device, input, groups, Some(cast), &mut copies, amaxes.as_mut())?;
    Ok((cast.assemble(input.shape(), input.dtype(), &copies), amaxes))
}

fn run(
    device: &Device,
    input: &Tensor,
    groups: &Groups,
    cast: Option<&Cast>,
    copies: &mut [ScaledCodes],
    mut amaxes: Option<&mut Tensor>,
) -> Result<()> {
    if let Backend::Cuda(cuda) = device.backend() {
        return launch(cuda, input, groups, cast, copies, amaxes.as_deref());
    }
    let place = |all: &mut Tensor, row: usize, own: &Tensor| {
        let first = row * all.shape().around(0).1;
        copy::assign(device, Window { tensor: all, elements: first..first + own.shape().elements() }, Some(own))
    };
    for run in groups.runs()?.into_iter().filter(|run| !run.rows.is_empty()) {
        let mut cast = cast.cloned();
        if let Some(Cast { scaling: Scaling::PerTensor { amax: Some(all), .. }, .. }) = &mut cast {
            *all = all.view(run.index, Shape::SCALAR);
        }
        let emit = Emit { dense: false, cast, amax: amaxes.is_some(), ..Emit::dense(input.dtype()) };
        let emitted = super::quantize(device, &input.leading_rows(run.rows.clone())?, &emit)?;
        let written =
            emitted.operand.quantized().into_iter().flat_map(|fp8| fp8.rowwise().into_iter().chain(fp8.columnwise()));
        for (all, own) in copies.iter_mut().zip(written) {
            place(&mut all.codes, run.rows.start, &own.codes)?;
            place(&mut all.scales, run.scale_rows(all.layout).start, &own.scales)?;
        }
        amaxes.as_deref_mut().zip(emitted.amax).map_or(Ok(()), |(all, own)| place(all, run.index, &own))?;
    }
    Ok(())
}

fn launch(
    cuda: Cuda<'_>,
    input: &Tensor,
    groups: &Groups,
    cast: Option<&Cast>,
    copies: &[ScaledCodes],
    amaxes: Option<&Tensor>,
) -> Result<()> {
    let (columns, dtype, none) = (input.shape().columns(), input.dtype(), None::<Tensor>);
    let (per_tensor, tiles) = match (cast.map(|cast| &cast.scaling), copies) {
        (Some(Scaling::PerTensor { amax, limit }), [copy]) => {
            (words![copy.codes, none, copy.scales, amax, limit], Vec::new())
        }
        _ => (vec![0; 9], copies.iter().flat_map(fp8_matrix).collect()),
    };
    let shared_bytes = if tiles.is_empty() { 0 } else { cuda::TILE * cuda::TILE * dtype.size() };
    let emit = words![groups.rows, columns, dtype, none, per_tensor, padded(tiles, 2 * MATRIX_WORDS), amaxes, none];
    let blocks = groups.bands(cuda::TILE) * columns.div_ceil(cuda::TILE);
    Launch { shared_bytes, ..Launch::new("quantize", "convert_groups", blocks) }
        .run(cuda, words![emit, input, groups.words(cuda)])
}
