//! A layer that holds no values. Each call lends it PyTorch's parameters and amax histories, and takes them back.

use std::collections::HashMap;
use std::sync::Mutex;

use ottava::fp8::{Role, ScalingState};
use ottava::prelude::{AttentionInputs, Batch, Context, Module as _, Parallel, Parameter, Scope, Tensor};
use ottava::train::ExternalStep;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::attention::AttentionCall;
use crate::collectives::Group;
use crate::error::OrRaise;
use crate::layer::{Inputs, Layer, Results};
use crate::options::Options;
use crate::runtime::{Runtime, lock};
use crate::saved::{Saved, SavedPass};
use crate::scaling::{Amaxes, History, Recipe, Scales};
use crate::tensors::{TorchTensor, dtype_of};

/// A layer for one device and dtype.
#[pyclass(frozen, module = "ottava._native")]
pub struct Module {
    pub runtime: Runtime,
    pub layer: Layer,
    /// In the order in which Python passes them.
    pub parameters: Vec<ParameterSlot>,
    pub scaling: Vec<ScalingSlot>,
    /// The number of sequence-parallel ranks, if their shards of the input are taken to be equal. Asking them would
    /// make the host wait for a GPU.
    equal_shards: Option<usize>,
    /// For passes whose amaxes do not count.
    unrecorded: ExternalStep,
    /// Held while the layer has borrowed anything.
    pub in_use: Mutex<()>,
}

pub struct ParameterSlot {
    pub parameter: Parameter,
    /// Whether Python's caller sums the gradient over the sequence-parallel ranks.
    pub stays_partial: bool,
}

pub struct ScalingSlot {
    pub state: ScalingState,
    /// Python's module owns it, so that it outlives a change of device or dtype.
    pub history: Py<History>,
}

/// `ottava/pytorch/_function.py` describes the fields of these two.
#[derive(FromPyObject)]
struct Layout<'py> {
    options: String,
    parameter_names: Vec<String>,
    partial_gradients: Vec<bool>,
    histories: HashMap<String, Py<History>>,
    group: Option<Bound<'py, Group>>,
    sequence_parallel: bool,
    f32_gradients: bool,
}

#[derive(FromPyObject)]
struct Call<'py> {
    recipe: Option<Bound<'py, Recipe>>,
    amaxes: Option<Bound<'py, Amaxes>>,
    is_calibrating: bool,
    records_weight_amax: bool,
    scales: Option<Bound<'py, Scales>>,
    dropout_seed: Option<u64>,
    recasts_weights: bool,
    attention: Option<AttentionCall<'py>>,
}

/// What a forward pass gives Python: the outputs, the saved value, and the tensors of that.
type Forward<'py> = (Bound<'py, PyTuple>, Option<Saved>, Vec<TorchTensor<'py>>);

#[pymethods]
impl Module {
    #[new]
    fn new(py: Python<'_>, runtime: &Runtime, dtype: &Bound<'_, PyAny>, mut layout: Layout<'_>) -> PyResult<Self> {
        let options: Options =
            serde_json::from_str(&layout.options).map_err(|error| PyValueError::new_err(error.to_string()))?;
        let group = layout.group.map(|group| group.get().on(runtime)).transpose()?.unwrap_or_default();
        let parallel = if layout.sequence_parallel { Parallel::sequence(group) } else { Parallel::tensor(group) };
        let has_equal_shards = runtime.gpu.is_some() && parallel.shards_sequence() && !options.takes_whole_sequence();
        let equal_shards = has_equal_shards.then(|| parallel.group().size());

        // Each call has a dropout seed of its own.
        let scope = Scope::new(&runtime.device, 0)
            .with_dtype(dtype_of(dtype)?)
            .with_f32_gradients(layout.f32_gradients)
            .without_values();
        let layer = runtime.enter(py, || options.build(scope, parallel).or_raise())?;
        let unrecorded = runtime.enter(py, || ExternalStep::new(&runtime.device).or_raise())?;

        let unknown = |path: &str| PyValueError::new_err(format!("the module and its native layer differ in {path}"));
        let mut by_path: HashMap<_, _> =
            layer.parameters().into_iter().map(|each| (each.path().to_owned(), each)).collect();
        let mut parameters = Vec::new();
        for (name, stays_partial) in layout.parameter_names.iter().zip(layout.partial_gradients) {
            parameters
                .push(ParameterSlot { parameter: by_path.remove(name).ok_or_else(|| unknown(name))?, stays_partial });
        }
        if let Some(path) = by_path.keys().min() {
            return Err(unknown(path));
        }
        let mut scaling = Vec::new();
        for state in layer.scaling_states() {
            let history = layout.histories.remove(state.path()).ok_or_else(|| unknown(state.path()))?;
            scaling.push(ScalingSlot { state, history });
        }
        Ok(Self {
            runtime: runtime.clone(),
            layer,
            parameters,
            scaling,
            equal_shards,
            unrecorded,
            in_use: Mutex::new(()),
        })
    }

    /// The amax histories as they are now.
    fn scales(&self) -> Scales {
        Scales(self.scaling.iter().map(|slot| slot.history.get().value()).collect())
    }

    /// `tensors` are the [`Inputs`] and then the parameters. Without `needs_gradient`, one for each, nothing is saved.
    fn forward<'py>(
        this: &Bound<'py, Self>,
        call: Call<'py>,
        tensors: Vec<Option<TorchTensor<'py>>>,
        needs_gradient: Option<Vec<bool>>,
    ) -> PyResult<Forward<'py>> {
        let py = this.py();
        let module = this.get();
        let runtime = &module.runtime;
        let (inputs, parameters) = tensors.split_at(tensors.len().saturating_sub(module.parameters.len()));
        let is_trained =
            |index| needs_gradient.as_ref().is_some_and(|needs| needs.get(inputs.len() + index) == Some(&true));

        module.lending(py, || {
            for (index, (slot, tensor)) in module.parameters.iter().zip(parameters).enumerate() {
                module.lend_parameter(slot, tensor.as_ref())?;
                slot.parameter.set_frozen(!is_trained(index));
            }
            let layer_inputs = module.borrow_inputs(inputs)?;
            let mut batch = Batch::default();
            let mut attention = AttentionInputs::default();
            if let Some(call) = &call.attention {
                batch = call.batch(runtime)?;
                attention = call.inputs(runtime, layer_inputs.attention_bias.as_ref())?;
            }
            let batch = module.with_lengths(batch, &layer_inputs);

            let recipe = call.recipe.as_ref().map(|recipe| recipe.get().0);
            let scales = match recipe {
                Some(ottava::fp8::Recipe::Delayed(_)) => {
                    Some(module.lend_histories(call.scales.as_ref().map(Bound::get))?)
                }
                _ => None,
            };
            let step = module.step(call.amaxes.as_ref())?;
            let cx = call.context(runtime, &step, &batch, needs_gradient.is_some()).or_raise()?;
            let (results, saved) = py.detach(|| module.layer.forward(&cx, &layer_inputs, attention)).or_raise()?;
            if !call.records_weight_amax {
                let weights = module.scaling.iter().filter(|slot| slot.state.role() == Role::Weight);
                weights.for_each(|slot| step.discard_amaxes(&slot.state));
            }

            let results: Vec<Tensor> = [results.output].into_iter().chain(results.norm_output).collect();
            let outputs: Vec<_> =
                results.iter().map(|result| runtime.hand_over(py, result)).collect::<PyResult<_>>()?;
            let Some(needs_gradient) = &needs_gradient else {
                return Ok((PyTuple::new(py, outputs)?, None, Vec::new()));
            };
            let pass = SavedPass {
                module: this.clone().unbind(),
                layout: batch.layout(),
                needs_gradient: needs_gradient.clone(),
                is_delayed: scales.is_some(),
                rereads_weights: cx.recipe().is_none() || call.recasts_weights,
            };
            let (saved, saved_tensors) = Saved::new(py, pass, saved, &results, &outputs, parameters)?;
            Ok((PyTuple::new(py, outputs)?, Some(saved), saved_tensors))
        })
    }
}

impl Call<'_> {
    fn context(&self, runtime: &Runtime, step: &ExternalStep, batch: &Batch, saves: bool) -> ottava::Result<Context> {
        let recipe = self.recipe.as_ref().map(|recipe| recipe.get().0);
        // The first pass of a reentrant checkpoint saves nothing, but has dropout and records amaxes.
        let is_inference = !saves && self.dropout_seed.is_none() && (self.amaxes.is_none() || self.is_calibrating);
        let mut cx = match is_inference {
            true => Context::inference(&runtime.device, recipe)?.with_batch(batch.clone()),
            false => step.context(recipe, batch.clone(), self.dropout_seed)?,
        };
        if self.is_calibrating {
            cx = step.calibrating(&cx);
        }
        Ok(if self.recasts_weights { cx.recasting_borrowed_weights() } else { cx })
    }
}

impl Module {
    /// Runs one pass. Whether or not it succeeds, the layer holds nothing of PyTorch's afterwards.
    pub fn lending<T>(&self, py: Python<'_>, pass: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        self.runtime.enter(py, || {
            let _lock = lock(py, &self.in_use);
            let result = pass();
            for ParameterSlot { parameter, .. } in &self.parameters {
                parameter.release_values().or_raise()?;
                parameter.clear_gradient();
            }
            for slot in &self.scaling {
                self.unrecorded.discard_amaxes(&slot.state);
            }
            result
        })
    }

    pub fn lend_parameter(&self, slot: &ParameterSlot, tensor: Option<&TorchTensor<'_>>) -> PyResult<()> {
        let path = slot.parameter.path();
        let tensor = tensor
            .ok_or_else(|| PyValueError::new_err(format!("{path} is None, but the module was built with one")))?;
        let values = self.runtime.borrow(tensor).map_err(|error| {
            let py = tensor.py();
            PyErr::from_type(error.get_type(py), format!("{path}: {}", error.value(py)))
        })?;
        slot.parameter.borrow_values(&values).or_raise()
    }

    /// Gives the layer the histories of `replayed`, or else the present ones, and returns them.
    pub fn lend_histories(&self, replayed: Option<&Scales>) -> PyResult<Scales> {
        let device = &self.runtime.device;
        let mut lent = Vec::with_capacity(self.scaling.len());
        for (index, ScalingSlot { state, history }) in self.scaling.iter().enumerate() {
            let history = match replayed.and_then(|scales| scales.0.get(index)) {
                Some(replayed) => replayed.clone(),
                None => history.get().moved_to(device).or_raise()?,
            };
            state.restore(device, &history).or_raise()?;
            lent.push(history);
        }
        Ok(Scales(lent))
    }

    /// Where a pass records its amaxes.
    pub fn step(&self, amaxes: Option<&Bound<'_, Amaxes>>) -> PyResult<ExternalStep> {
        amaxes.map_or_else(|| Ok(self.unrecorded.clone()), |amaxes| amaxes.get().step(amaxes.py(), &self.runtime))
    }

    pub fn borrow_results(&self, tensors: &[TorchTensor<'_>]) -> PyResult<Results> {
        let output = tensors.first().ok_or_else(|| PyValueError::new_err("the output's gradient is missing"))?;
        Ok(Results { output: self.runtime.borrow(output)?, norm_output: self.runtime.borrow_optional(tensors.get(1))? })
    }

    fn borrow_inputs(&self, tensors: &[Option<TorchTensor<'_>>]) -> PyResult<Inputs> {
        let borrow = |index: usize| self.runtime.borrow_optional(tensors.get(index).and_then(Option::as_ref));
        let input = borrow(0)?.ok_or_else(|| PyValueError::new_err("the input is None"))?;
        Ok(Inputs { input, second: borrow(1)?, attention_bias: borrow(2)?, value: borrow(3)? })
    }

    fn with_lengths(&self, mut batch: Batch, inputs: &Inputs) -> Batch {
        let axis = batch.layout().sequence_axis();
        let whole_length = |shard: &Tensor| Some(shard.shape().get(axis)? * self.equal_shards?);
        if let Some(length) = whole_length(&inputs.input) {
            batch = batch.sequence_length(length);
        }
        if let Some(length) = inputs.second.as_ref().and_then(whole_length) {
            batch = batch.encoder_length(length);
        }
        batch
    }
}
