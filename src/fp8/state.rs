//! What a linear remembers about one of its operands between steps: its amax history, and a weight's cached cast.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::{AmaxHistory, Recipe, Role};
use crate::comm::{Group, Parallel};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::sync::{lock, unique_id};
use crate::tensor::{Operand, Shape, Tensor};

/// The amax history of one operand of one linear. Cloning shares it.
#[derive(Clone)]
pub struct ScalingState(Arc<SharedState>);

struct SharedState {
    id: u64,
    path: String,
    role: Role,
    groups: ScaleGroups,
    linear: Arc<OwningLinear>,
    buffers: Mutex<Buffers>,
}

/// What all the states of one linear or grouped linear share. A GEMM casts either all its operands or none.
#[derive(Default)]
pub(crate) struct OwningLinear {
    path: String,
    is_kept_out_of_fp8: AtomicBool,
}

impl OwningLinear {
    pub fn new(path: &str) -> Arc<Self> {
        Arc::new(Self { path: path.to_owned(), ..Self::default() })
    }
}

/// The groups whose ranks share a scale.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct ScaleGroups {
    pub tensor: Group,
    pub context: Group,
}

impl ScaleGroups {
    pub fn new(parallel: &Parallel) -> Self {
        Self { tensor: parallel.group().clone(), context: parallel.context().clone() }
    }
}

/// The addresses that kernels read from a state, which a CUDA graph therefore depends on. An absent tensor has zero.
#[derive(PartialEq)]
pub(crate) struct ScalingAddresses {
    amax_history: u64,
    /// A weight's cached FP8 cast, which stands for the version and the scale that it was made from.
    weight_cast: u64,
    /// Whether the kernels read none of them.
    is_kept_out_of_fp8: bool,
}

#[derive(Default)]
struct Buffers {
    /// See [`ScalingState::stored_history`].
    history: Option<Tensor>,
    weight_cast: Option<WeightCast>,
}

/// A weight's cast, with everything that it depends on.
#[derive(Clone)]
pub(super) struct WeightCast {
    pub version: u64,
    pub recipe: Recipe,
    /// The amax from the history that gave the scale.
    pub scale_amax: Option<Tensor>,
    pub operand: Operand,
    /// The weight's own amax, which each step that uses the cast records again.
    pub amax: Option<Tensor>,
}

impl ScalingState {
    pub(crate) fn new(path: String, role: Role, groups: ScaleGroups, linear: Arc<OwningLinear>) -> Self {
        Self(Arc::new(SharedState { id: unique_id(), path, role, groups, linear, buffers: Mutex::default() }))
    }

    /// The linear's path and the operand, such as `mlp.fc1_input_scaling`.
    pub fn path(&self) -> &str {
        &self.0.path
    }

    /// The path of the linear or grouped linear, such as `mlp.fc1`.
    pub fn linear_path(&self) -> &str {
        &self.0.linear.path
    }

    /// Whether [`keep_out_of_fp8`](crate::train::keep_out_of_fp8) has chosen the linear.
    pub fn is_kept_out_of_fp8(&self) -> bool {
        self.0.linear.is_kept_out_of_fp8.load(Ordering::Relaxed)
    }

    /// Keeps the whole linear out of FP8, and frees this operand's cached cast.
    pub(crate) fn keep_out_of_fp8(&self) {
        self.0.linear.is_kept_out_of_fp8.store(true, Ordering::Relaxed);
        self.set_weight_cast(None);
    }

    /// Which of the linear's operands this is for.
    pub fn role(&self) -> Role {
        self.0.role
    }

    /// The amaxes of past steps, newest first. A step that did not use the operand, or saw only zeros, leaves none.
    pub fn history(&self) -> Result<Vec<f32>> {
        self.snapshot().past()
    }

    /// The amax that the next delayed scale comes from, once a step has left one.
    pub fn amax(&self) -> Result<Option<f32>> {
        self.snapshot().amax()
    }

    /// The history as it is now. It reads nothing from the device.
    pub fn snapshot(&self) -> AmaxHistory {
        AmaxHistory(self.stored_history())
    }

    /// Replaces the history, and with it the next scale. `device` is the linear's, to which it is copied if need be.
    pub fn restore(&self, device: &Device, history: &AmaxHistory) -> Result<()> {
        self.set_history(history.to_device(device)?.0);
        Ok(())
    }

    /// A state with this one's present history, which later updates of this one leave alone.
    pub(crate) fn detached_copy(&self) -> Self {
        let copy = Self::new(self.path().to_owned(), self.role(), self.groups().clone(), Arc::clone(&self.0.linear));
        copy.set_history(self.stored_history());
        copy
    }

    /// Replaces the history by the one entry `amax`.
    pub(crate) fn set_amax(&self, device: &Device, amax: f32) -> Result<()> {
        ensure!(amax.is_finite() && amax > 0.0, Config, self.path(), "the amax is {amax}; use a positive number");
        self.set_history(Some(Tensor::from_slice(device, &[2], &[amax; 2])?));
        Ok(())
    }

    /// An f32 vector: the amax that sets the next scale, and then those of past steps, newest first and padded with
    /// zeros. It is absent until a step has left an amax.
    pub(crate) fn stored_history(&self) -> Option<Tensor> {
        lock(&self.0.buffers).history.clone()
    }

    /// Replaces the stored history. That changes the scale, so the cached cast goes too.
    pub(crate) fn set_history(&self, history: Option<Tensor>) {
        *lock(&self.0.buffers) = Buffers { history, weight_cast: None };
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn groups(&self) -> &ScaleGroups {
        &self.0.groups
    }

    /// [`Self::amax`] as a scalar on the device.
    pub(crate) fn scale_amax(&self) -> Option<Tensor> {
        self.stored_history().map(|history| history.view(0, Shape::SCALAR))
    }

    pub(crate) fn addresses(&self) -> ScalingAddresses {
        let buffers = lock(&self.0.buffers);
        let cached = buffers.weight_cast.as_ref().and_then(|cast| cast.operand.quantized()?.rowwise());
        ScalingAddresses {
            amax_history: buffers.history.as_ref().map_or(0, Tensor::address),
            weight_cast: cached.map_or(0, |rowwise| rowwise.codes().address()),
            is_kept_out_of_fp8: self.is_kept_out_of_fp8(),
        }
    }

    pub(super) fn weight_cast(&self) -> Option<WeightCast> {
        lock(&self.0.buffers).weight_cast.clone()
    }

    pub(super) fn set_weight_cast(&self, cast: Option<WeightCast>) {
        lock(&self.0.buffers).weight_cast = cast;
    }
}

/// Whether two results of [`ScalingState::scale_amax`] give the same scale.
///
/// Every change of a history makes a new tensor, so comparing addresses is enough and needs no read from the device.
pub(crate) fn is_same_scale_amax(a: Option<&Tensor>, b: Option<&Tensor>) -> bool {
    match (a, b) {
        (Some(a), Some(b)) => a.aliases(b),
        (None, None) => true,
        _ => false,
    }
}

impl fmt::Debug for ScalingState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ScalingState({})", self.path())
    }
}
