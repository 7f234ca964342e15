//! The loss scale and the count of skipped updates, which stay on the device.

use std::ops::RangeInclusive;

use bytemuck::{Pod, Zeroable};

use crate::device::{Backend, Device, Launch};
use crate::error::{Result, ensure};
use crate::kernels::cuda::words;
use crate::tensor::{DType, Shape, Tensor};

pub const SCALE_RANGE: RangeInclusive<f32> = 1.0 / 16_777_216.0..=16_777_216.0;
const FIELDS: usize = size_of::<Ledger>() / size_of::<f32>();

/// The elements of an f32 vector. Checkpoints store it as it is.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Ledger {
    pub scale: f32,
    pub inverse: f32,
    /// Since the scale last changed.
    pub good_updates: f32,
    pub skipped: f32,
    pub was_skipped: f32,
    /// One if an update has run with loss scaling.
    pub adapts: f32,
}

impl Ledger {
    pub fn new(scale: f32) -> Self {
        Self { scale, inverse: scale.recip(), ..Self::zeroed() }
    }

    pub fn to_tensor(self, device: &Device) -> Result<Tensor> {
        Tensor::from_slice::<f32>(device, &[FIELDS], bytemuck::cast_slice(&[self]))
    }

    pub fn read(operation: &str, tensor: &Tensor) -> Result<Self> {
        tensor.check(operation, "the ledger", tensor.device(), &[FIELDS], DType::F32)?;
        let ledger: Self = bytemuck::pod_read_unaligned(&tensor.read()?);
        ensure!(SCALE_RANGE.contains(&ledger.scale), Data, operation, "the loss scale is {}", ledger.scale);
        Ok(Self { inverse: ledger.scale.recip(), ..ledger })
    }

    pub fn scale_in(tensor: &Tensor) -> Tensor {
        tensor.view(0, Shape::SCALAR)
    }

    pub fn inverse_in(tensor: &Tensor) -> Tensor {
        tensor.view(1, Shape::SCALAR)
    }
}

/// The ledger after an update whose gradients had this `norm`. With a `growth_interval` of zero, the scale stays.
pub fn advance(ledger: &Tensor, norm: &Tensor, growth_interval: u32) -> Result<Tensor> {
    let device = ledger.device();
    let interval = growth_interval as f32;
    let (least, most) = SCALE_RANGE.into_inner();
    if let Backend::Cuda(cuda) = device.backend() {
        let next = Tensor::empty(device, &[FIELDS], DType::F32)?;
        return Launch::one_thread("adamw", "advance")
            .run(cuda, words![ledger, next, norm, interval, least, most])
            .map(|()| next);
    }
    let old = ledger.host::<Ledger>()[0];
    let is_good = norm.host::<f32>()[0].is_finite();
    let adapts = growth_interval > 0;
    let grows = is_good && old.good_updates + 1.0 >= interval;
    let factor = match (adapts, is_good, grows) {
        (true, false, _) => 0.5,
        (true, _, true) => 2.0,
        _ => 1.0,
    };
    let next = Ledger {
        good_updates: if is_good && !grows { old.good_updates + 1.0 } else { 0.0 },
        skipped: old.skipped + f32::from(!is_good),
        was_skipped: (!is_good).into(),
        adapts: adapts.into(),
        ..Ledger::new((old.scale * factor).clamp(least, most))
    };
    next.to_tensor(device)
}
