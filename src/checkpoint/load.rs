//! Reading all that a run needs, and only then changing it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::{Checkpoint, NAME, Stored, names};
use crate::comm::Mesh;
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::fp8::ScalingState;
use crate::kernels::adamw::{Ledger, Moments};
use crate::kernels::{quantize, random};
use crate::tensor::{DType, Tensor};
use crate::train::Parameter;

/// Transformer Engine keeps its FP8 state under this ending, as a pickle.
const EXTRA_STATE: &str = "_extra_state";

/// What a load found. The names are those of all ranks.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Loaded {
    /// What the run has, and the checkpoint lacks. Such weights are as they were, and other such state is fresh.
    pub missing: Vec<String>,
    /// What the checkpoint has, and the run lacks.
    pub unexpected: Vec<String>,
    /// The number of ranks that saved it.
    pub ranks: usize,
    user: BTreeMap<String, Vec<u8>>,
}

impl Loaded {
    /// See [`UserState::global`](super::UserState::global).
    pub fn global(&self, key: &str) -> Option<&[u8]> {
        self.user.get(&format!("{}{key}", names::USER)).map(Vec::as_slice)
    }

    /// What `rank` of the run that saved it gave to [`UserState::per_rank`](super::UserState::per_rank).
    pub fn per_rank(&self, rank: usize, key: &str) -> Option<&[u8]> {
        self.user.get(&format!("{}{rank}/{key}", names::RANK)).map(Vec::as_slice)
    }
}

/// This rank's new state.
#[derive(Default)]
struct Staged {
    weights: Vec<(Parameter, Tensor)>,
    histories: Vec<(ScalingState, Option<Tensor>)>,
    moments: Vec<(usize, Option<Moments>)>,
    ledger: Option<Tensor>,
    steps: Option<(u64, Tensor)>,
    user: BTreeMap<String, Vec<u8>>,
}

struct Reader<'a> {
    stored: &'a Stored,
    device: &'a Device,
    /// Every name that was asked for.
    wanted: BTreeSet<String>,
}

impl Reader<'_> {
    fn has(&self, name: &str) -> bool {
        self.stored.tensors().contains_key(name)
    }

    /// On the host.
    fn whole(&mut self, name: &str) -> Result<Option<Tensor>> {
        self.wanted.insert(name.to_owned());
        self.has(name).then(|| self.stored.read(name, &self.device.host()?)).transpose()
    }

    /// This rank's part of something that is placed like `parameter`.
    fn placed(&mut self, name: &str, parameter: &Parameter, dtype: DType) -> Result<Option<Tensor>> {
        let Some(whole) = self.whole(name)? else { return Ok(None) };
        let found = whole.shape();
        let expected = parameter.global_shape();
        ensure!(found == expected, Shape, name, "it is stored with shape {found}, but the model's is {expected}");
        whole.check_float(name, "the stored tensor", whole.device())?;
        let part = quantize::convert(whole.device(), &parameter.placement().shard(&whole)?, dtype)?;
        part.to_device(parameter.device()).map(Some)
    }

    fn history(&mut self, state: &ScalingState) -> Result<Option<Tensor>> {
        let name = format!("{}{}", names::FP8, state.path());
        let Some(history) = self.whole(&name)?.filter(|history| history.shape().elements() > 0) else {
            return Ok(None);
        };
        history.check(&name, "the history", history.device(), &[history.shape().elements().max(2)], DType::F32)?;
        let amaxes = history.host::<f32>();
        ensure!(
            amaxes[0] > 0.0 && amaxes.iter().all(|amax| (0.0..f32::INFINITY).contains(amax)),
            Data,
            name,
            "it holds no valid amaxes"
        );
        history.to_device(self.device).map(Some)
    }

    fn moments(&mut self, parameter: &Parameter) -> Result<Option<Moments>> {
        let [of_mean, of_variance, of_master, of_updates] = names::moments(parameter.path());
        let Some(updates) = self.whole(&of_updates)? else { return Ok(None) };
        updates.check(&of_updates, "the count", updates.device(), &[], DType::I32)?;
        let count = updates.host::<i32>()[0];
        ensure!(count >= 0, Data, of_updates, "the count is {count}");
        if count == 0 && !self.has(&of_mean) {
            return Ok(None);
        }
        let master = if self.has(&of_master) { self.placed(&of_master, parameter, DType::F32)? } else { None };
        let master = master.filter(|_| parameter.dtype() != DType::F32);
        let updates = updates.to_device(parameter.device())?;
        let both =
            self.placed(&of_mean, parameter, DType::F32)?.zip(self.placed(&of_variance, parameter, DType::F32)?);
        Ok(both.map(|(mean, variance)| Moments { mean, variance, master, updates }))
    }
}

impl Checkpoint<'_> {
    /// Reads a checkpoint, or [plain weights](Stored::open), and clears the gradients. If it fails, nothing changes.
    ///
    /// FP8 state may always be missing, and with plain weights so may everything but weights.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<Loaded> {
        self.load_from(&Stored::open(path, &self.ranks()?)?)
    }

    /// [`Self::load`] from what you have opened, such as to read your settings first.
    pub fn load_from(&mut self, stored: &Stored) -> Result<Loaded> {
        let mesh = self.ranks()?;
        let mut reader = Reader { stored, device: mesh.device(), wanted: BTreeSet::new() };
        let mut staged = mesh.agree(NAME, self.stage(&mut reader))?;
        let wanted: BTreeSet<_> =
            mesh.exchange_values("the names to load", &reader.wanted)?.into_iter().flatten().collect();
        let loaded = Loaded {
            missing: wanted.iter().filter(|name| !reader.has(name)).cloned().collect(),
            unexpected: stored
                .tensors()
                .keys()
                .filter(|name| !wanted.contains(*name) && self.concerns(name))
                .cloned()
                .collect(),
            ranks: stored.ranks(),
            user: std::mem::take(&mut staged.user),
        };
        mesh.agree(NAME, self.check_names(&loaded, stored.version().is_none()))?;
        self.commit(&mesh, staged).map(|()| loaded)
    }

    fn stage(&self, reader: &mut Reader<'_>) -> Result<Staged> {
        let mut staged = Staged::default();
        for parameter in self.weights() {
            let Some(value) = reader.placed(parameter.path(), parameter, parameter.dtype())? else { continue };
            // Compressing the same values again could round them differently.
            if parameter.compression().is_none() || parameter.value()?.read()? != value.read()? {
                staged.weights.push((parameter.clone(), value));
            }
        }
        for state in self.scales() {
            staged.histories.push((state.clone(), reader.history(state)?));
        }
        for (index, parameter) in self.trained() {
            staged.moments.push((index, reader.moments(parameter)?));
        }
        if let Some(optimizer) = self.optimizer.as_deref() {
            let stored = reader.whole(names::LEDGER)?.map(|ledger| Ledger::read(names::LEDGER, &ledger)).transpose()?;
            staged.ledger = Some(optimizer.resumed_scaler_state(stored)?);
        }
        if let Some(autocast) = self.autocast {
            reader.wanted.insert(names::STEPS.to_owned());
            let steps = reader.stored.steps()?.unwrap_or(0);
            staged.steps = Some((steps, random::step_counter(autocast.device(), steps)?));
        }
        for name in
            reader.stored.tensors().keys().filter(|name| name.starts_with(names::USER) || name.starts_with(names::RANK))
        {
            staged.user.insert(name.clone(), reader.stored.bytes(name)?);
        }
        Ok(staged)
    }

    /// Whether a stored name is of a kind, and has a path, that this load asks for.
    fn concerns(&self, name: &str) -> bool {
        let path = names::owner(name).filter(|_| self.optimizer.is_some()).or(name.strip_prefix(names::FP8));
        path.or(names::is_weight(name).then_some(name)).is_some_and(&self.filter)
    }

    fn check_names(&self, loaded: &Loaded, is_plain: bool) -> Result<()> {
        let is_fatal = |name: &&String| {
            self.is_strict
                && !name.starts_with(names::FP8)
                && !name.ends_with(EXTRA_STATE)
                && (!is_plain || names::is_weight(name))
        };
        for (names, what) in
            [(&loaded.missing, "missing from the checkpoint"), (&loaded.unexpected, "unexpected in the checkpoint")]
        {
            let fatal: Vec<_> = names.iter().filter(is_fatal).map(String::as_str).collect();
            let more = if fatal.len() > 3 { format!(" and {} more", fatal.len() - 3) } else { String::new() };
            ensure!(fatal.is_empty(), File, NAME, "{what}: {}{more}", fatal[..fatal.len().min(3)].join(", "));
        }
        Ok(())
    }

    fn commit(&mut self, mesh: &Mesh, staged: Staged) -> Result<()> {
        let snapshots: Vec<_> = staged.weights.iter().map(|each| each.0.snapshot()).collect();
        let written = staged.weights.into_iter().try_for_each(|(parameter, value)| parameter.set_value(&value));
        mesh.agree(NAME, written).inspect_err(|_| snapshots.into_iter().for_each(|snapshot| snapshot.restore()))?;

        // Nothing below can fail.
        self.weights().for_each(Parameter::clear_gradient);
        staged.histories.into_iter().for_each(|(state, history)| state.restore(history));
        if let Some((optimizer, ledger)) = self.optimizer.as_deref_mut().zip(staged.ledger) {
            optimizer.restore(staged.moments, ledger);
        }
        if let Some((autocast, (steps, counter))) = self.autocast.zip(staged.steps) {
            autocast.restore(steps, counter);
        }
        Ok(())
    }
}
