//! Recipes, and the state of delayed scaling.

use std::sync::{Mutex, MutexGuard, PoisonError};

use ottava::fp8::{
    self, AmaxAlgorithm, AmaxHistory, CurrentScaling, DelayedScaling, FirstScale, Format, Fp8Attention, Mxfp4Scaling,
    Nvfp4Scaling, Role,
};
use ottava::train::{Context, ExternalStep};
use ottava::{CpuOptions, Device};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::collectives::Group;
use crate::error::OrRaise;
use crate::module::Module;
use crate::runtime::{Runtime, lock, with_gpus};

/// A device for values that wait on the host until a module needs them.
fn host(py: Python<'_>) -> PyResult<&'static Device> {
    static HOST: PyOnceLock<Device> = PyOnceLock::new();
    HOST.get_or_try_init(py, || CpuOptions::default().threads(1).build().or_raise())
}

/// A recipe whose settings have been checked.
#[pyclass(frozen, module = "ottava._native")]
pub struct Recipe(pub fp8::Recipe);

fn format(name: &str) -> PyResult<Format> {
    match name {
        "HYBRID" => Ok(Format::Hybrid),
        "E4M3" => Ok(Format::E4M3),
        "E5M2" => Ok(Format::E5M2),
        _ => Err(PyValueError::new_err(format!("fp8_format is {name}; use HYBRID, E4M3 or E5M2"))),
    }
}

#[pymethods]
impl Recipe {
    #[staticmethod]
    fn delayed(
        py: Python<'_>,
        fp8_format: &str,
        margin: i32,
        history_len: usize,
        uses_most_recent: bool,
        starts_at_one: bool,
    ) -> PyResult<Self> {
        let settings = DelayedScaling::new(format(fp8_format)?)
            .margin(margin)
            .history_len(history_len)
            .algorithm(if uses_most_recent { AmaxAlgorithm::MostRecent } else { AmaxAlgorithm::Max })
            .first_scale(if starts_at_one { FirstScale::One } else { FirstScale::Measured });
        // Making a context checks the settings' ranges.
        Context::inference(host(py)?, settings).or_raise()?;
        Ok(Self(settings.into()))
    }

    #[staticmethod]
    fn current(fp8_format: &str, fast_accumulation: bool) -> PyResult<Self> {
        Ok(Self(CurrentScaling::new(format(fp8_format)?).fast_accumulation(fast_accumulation).into()))
    }

    #[staticmethod]
    fn block(fp8_format: &str) -> PyResult<Self> {
        Ok(Self(fp8::Recipe::block(format(fp8_format)?)))
    }

    #[staticmethod]
    fn mxfp8(fp8_format: &str) -> PyResult<Self> {
        Ok(Self(fp8::Recipe::mxfp8(format(fp8_format)?)))
    }

    #[staticmethod]
    fn nvfp4(has_transform: bool, is_stochastic: bool, has_square_tiles: bool) -> Self {
        let settings = Nvfp4Scaling::default().hadamard_transform(has_transform).stochastic_rounding(is_stochastic);
        Self(settings.square_weight_tiles(has_square_tiles).into())
    }

    #[staticmethod]
    fn mxfp4(has_transform: bool, is_stochastic: bool, has_square_tiles: bool) -> Self {
        let settings = Mxfp4Scaling::default().hadamard_transform(has_transform).stochastic_rounding(is_stochastic);
        Self(settings.square_weight_tiles(has_square_tiles).into())
    }

    fn with_fp8_attention(&self, fp8_mha: bool) -> Self {
        Self(self.0.with_fp8_attention(if fp8_mha { Fp8Attention::Multihead } else { Fp8Attention::DotProduct }))
    }

    #[getter]
    fn has_fp8_attention(&self) -> bool {
        self.0.fp8_attention() != Fp8Attention::Off
    }

    #[getter]
    fn rounds_stochastically(&self) -> bool {
        self.0.rounds_stochastically()
    }

    /// A per-tensor scale is this over its amax.
    fn target_max(&self, is_gradient: bool) -> f32 {
        self.0.target_max(if is_gradient { Role::Gradient } else { Role::Input })
    }
}

/// The amax history of one operand of one linear.
#[pyclass(frozen, module = "ottava._native")]
#[derive(Default)]
pub struct History(Mutex<AmaxHistory>);

impl History {
    pub fn value(&self) -> AmaxHistory {
        self.lock().clone()
    }

    /// The value on `device`, where it stays for later calls.
    pub fn moved_to(&self, device: &Device) -> ottava::Result<AmaxHistory> {
        let moved = self.value().to_device(device)?;
        *self.lock() = moved.clone();
        Ok(moved)
    }

    /// Nothing waits for the GIL while it holds this.
    fn lock(&self) -> MutexGuard<'_, AmaxHistory> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl History {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// The amax of the next scale and then those of past steps, newest first. It is empty before the first update.
    fn read(&self, py: Python<'_>) -> PyResult<Vec<f32>> {
        let history = self.value();
        with_gpus(py, None, || Ok(history.amax().or_raise()?.into_iter().chain(history.past().or_raise()?).collect()))
    }

    /// The inverse of [`Self::read`].
    fn write(&self, py: Python<'_>, values: Vec<f32>) -> PyResult<()> {
        let history = match values.split_first() {
            Some((&amax, past)) => AmaxHistory::new(host(py)?, amax, past).or_raise()?,
            None => AmaxHistory::default(),
        };
        *self.lock() = history;
        Ok(())
    }

    fn __getstate__(&self, py: Python<'_>) -> PyResult<Vec<f32>> {
        self.read(py)
    }

    fn __setstate__(&self, py: Python<'_>, values: Vec<f32>) -> PyResult<()> {
        self.write(py, values)
    }
}

/// A module's amax histories at one moment, with which a checkpoint repeats its casts.
#[pyclass(frozen, module = "ottava._native")]
pub struct Scales(pub Vec<AmaxHistory>);

/// The amaxes of an autocast region or of a backward pass, until they update the scales.
#[pyclass(frozen, module = "ottava._native")]
#[derive(Default)]
pub struct Amaxes(Mutex<Vec<DeviceStep>>);

struct DeviceStep {
    device: Device,
    step: ExternalStep,
}

impl Amaxes {
    /// The step of the modules on the device of `runtime`.
    pub fn step(&self, py: Python<'_>, runtime: &Runtime) -> PyResult<ExternalStep> {
        let device = &runtime.device;
        let mut steps = lock(py, &self.0);
        if let Some(known) = steps.iter().find(|known| known.device == *device) {
            return Ok(known.step.clone());
        }
        let step = ExternalStep::new(device).or_raise()?;
        steps.push(DeviceStep { device: device.clone(), step: step.clone() });
        Ok(step)
    }
}

#[pymethods]
impl Amaxes {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Updates the histories of `modules`, which are distinct. The ranks of `group` must give the same ones.
    fn update(&self, py: Python<'_>, modules: Vec<Bound<'_, Module>>, group: Option<Bound<'_, Group>>) -> PyResult<()> {
        let mut remaining: Vec<&Module> = modules.iter().map(Bound::get).collect();
        while let Some(&Module { runtime, .. }) = remaining.first().as_ref() {
            let on_device: Vec<_> =
                remaining.extract_if(.., |module| module.runtime.device == runtime.device).collect();
            let replicas = group.as_ref().map(|group| group.get().on(runtime)).transpose()?.unwrap_or_default();
            runtime.enter(py, || update_scales(py, &self.step(py, runtime)?, &on_device, &replicas))?;
        }
        Ok(())
    }
}

fn update_scales(
    py: Python<'_>,
    step: &ExternalStep,
    modules: &[&Module],
    replicas: &ottava::comm::Group,
) -> PyResult<()> {
    // Every thread must take the locks in the same order.
    let mut by_address = modules.to_vec();
    by_address.sort_by_key(|&module| std::ptr::from_ref(module));
    let _locks: Vec<_> = by_address.iter().map(|module| lock(py, &module.in_use)).collect();

    let before: Vec<_> = modules.iter().map(|module| module.lend_histories(None)).collect::<PyResult<_>>()?;
    let layers: Vec<_> = modules.iter().map(|module| &module.layer).collect();
    py.detach(|| step.update_scales(&layers, replicas)).or_raise()?;

    for (module, Scales(before)) in modules.iter().zip(before) {
        for (slot, before) in module.scaling.iter().zip(before) {
            let after = slot.state.snapshot();
            // A layer and its part share a history, which the one that did not run must leave alone.
            if !after.is_same_as(&before) {
                *slot.history.get().lock() = after;
            }
        }
    }
    Ok(())
}
