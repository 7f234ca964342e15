//! An amax history as a value, for a framework that stores and replays scales itself.

use super::is_same_scale_amax;
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::tensor::{Shape, Tensor};

/// What a [`ScalingState`](super::ScalingState) held at one moment. The default is empty. Cloning copies no tensor.
#[derive(Clone, Debug, Default)]
pub struct AmaxHistory(pub(super) Option<Tensor>);

impl AmaxHistory {
    /// A history whose next scale comes from `amax`. `past` holds the amaxes of past steps, newest first.
    pub fn new(device: &Device, amax: f32, past: &[f32]) -> Result<Self> {
        let values = [&[amax], past].concat();
        for value in &values {
            ensure!(value.is_finite() && *value > 0.0, Data, "AmaxHistory", "an amax is {value}; use positive numbers");
        }
        Ok(Self(Some(Tensor::from_slice(device, &[values.len()], &values)?)))
    }

    /// The amax that the next scale comes from, unless it is empty.
    pub fn amax(&self) -> Result<Option<f32>> {
        self.0.as_ref().map(|values| values.view(0, Shape::SCALAR).to_scalar()).transpose()
    }

    /// The amaxes of past steps, newest first.
    pub fn past(&self) -> Result<Vec<f32>> {
        let Some(values) = &self.0 else { return Ok(Vec::new()) };
        Ok(values.to_vec()?.into_iter().skip(1).take_while(|&amax| amax > 0.0).collect())
    }

    /// The same history on `device`.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        self.0.as_ref().map(|values| values.to_device(device)).transpose().map(Self)
    }

    /// Whether one is a clone of the other. It reads nothing from the device.
    pub fn is_same_as(&self, other: &Self) -> bool {
        is_same_scale_amax(self.0.as_ref(), other.0.as_ref())
    }
}
