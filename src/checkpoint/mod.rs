//! Saving a training run, and going on from it on any number of ranks.
//!
//! ```
//! use ottava::checkpoint::{Checkpoint, UserState};
//! use ottava::prelude::*;
//!
//! # let folder = tempfile::tempdir().unwrap();
//! let device = Device::cpu()?;
//! let layer = TransformerLayer::builder(32, 64, 4).build(Scope::new(&device, 0))?;
//! let autocast = Autocast::new(&device, Recipe::delayed(Format::Hybrid))?;
//! let mut optimizer = AdamW::new([ParameterGroup::new(&layer)])?;
//!
//! let mut checkpoint = Checkpoint::new(&layer).optimizer(&mut optimizer).autocast(&autocast);
//! checkpoint.save(&folder, &UserState::default().global("epoch", "3"))?;
//! assert_eq!(checkpoint.load(&folder)?.global("epoch"), Some(&b"3"[..]));
//! # Ok::<(), ottava::Error>(())
//! ```

mod draft;
mod load;
mod manifest;
mod names;
mod save;
mod stored;
mod writer;

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use crate::comm::Mesh;
use crate::error::{Result, ensure, error};
use crate::fp8::ScalingState;
use crate::optim::AdamW;
use crate::train::{Autocast, Module, Parameter};
pub use load::Loaded;
pub use stored::{Stored, StoredTensor};

const NAME: &str = "Checkpoint";

/// What to save or load: a model's weights and FP8 state, and whatever else you add. All ranks must make each call.
#[must_use]
pub struct Checkpoint<'a> {
    parameters: Vec<Parameter>,
    states: Vec<ScalingState>,
    optimizer: Option<&'a mut AdamW>,
    autocast: Option<&'a Autocast>,
    mesh: Option<&'a Mesh>,
    filter: Box<dyn Fn(&str) -> bool + 'a>,
    max_file_bytes: u64,
    is_strict: bool,
}

/// Your own bytes, such as your place in the data.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct UserState {
    global: BTreeMap<String, Vec<u8>>,
    per_rank: BTreeMap<String, Vec<u8>>,
}

impl UserState {
    /// A value that is the same on every rank that gives it.
    pub fn global(mut self, key: &str, value: impl Into<Vec<u8>>) -> Self {
        self.global.insert(key.to_owned(), value.into());
        self
    }

    /// This rank's own value.
    pub fn per_rank(mut self, key: &str, value: impl Into<Vec<u8>>) -> Self {
        self.per_rank.insert(key.to_owned(), value.into());
        self
    }
}

impl<'a> Checkpoint<'a> {
    /// The default for [`Self::max_file_bytes`]: 2 GiB.
    pub const DEFAULT_FILE_BYTES: u64 = 2 << 30;

    /// For the weights, scales and amax histories of `model`.
    pub fn new(model: &(impl Module + ?Sized)) -> Self {
        Self {
            parameters: model.parameters(),
            states: model.scaling_states(),
            optimizer: None,
            autocast: None,
            mesh: None,
            filter: Box::new(|_| true),
            max_file_bytes: Self::DEFAULT_FILE_BYTES,
            is_strict: true,
        }
    }

    /// Adds the optimiser's moments, master weights, counts and loss scale. Its settings stay yours to give.
    pub fn optimizer(self, optimizer: &'a mut AdamW) -> Self {
        Self { optimizer: Some(optimizer), ..self }
    }

    /// Adds the count of steps, which is dropout's position.
    pub fn autocast(self, autocast: &'a Autocast) -> Self {
        Self { autocast: Some(autocast), ..self }
    }

    /// All ranks of the run, which must see the same folder. They may hold different parts of the model.
    pub fn mesh(self, mesh: &'a Mesh) -> Self {
        Self { mesh: Some(mesh), ..self }
    }

    /// Keeps only the parameters and scaling states whose paths pass. A parameter's optimiser state goes with it.
    pub fn filter(self, filter: impl Fn(&str) -> bool + 'a) -> Self {
        Self { filter: Box::new(filter), ..self }
    }

    /// The size that no file of tensors exceeds, from 4 KiB on. A rank holds about as much on its host while it writes.
    pub fn max_file_bytes(self, max_file_bytes: u64) -> Self {
        Self { max_file_bytes, ..self }
    }

    /// Whether a missing or unexpected name is an error, instead of only being reported. Default: yes.
    pub fn strict(self, is_strict: bool) -> Self {
        Self { is_strict, ..self }
    }

    /// The ranks, once all have found their part fit to save or load.
    fn ranks(&self) -> Result<Mesh> {
        let first = self.parameters.first().ok_or_else(|| error!(Config, NAME, "the model has no parameters"));
        let Some(mesh) = self.mesh else {
            let spread =
                self.parameters.iter().flat_map(|parameter| parameter.placement().spreads().map(|each| each.0));
            let replicas = [self.optimizer.as_deref().map(AdamW::replicas), self.autocast.map(Autocast::replicas)];
            let is_alone = spread.chain(replicas.into_iter().flatten()).all(|group| group.size() == 1);
            ensure!(is_alone, Config, NAME, "the run has several ranks; give their mesh");
            return self.check_paths().and_then(|()| Mesh::new(first?.device(), Vec::new()));
        };
        mesh.agree(NAME, self.check_paths()).map(|()| mesh.clone())
    }

    fn check_paths(&self) -> Result<()> {
        let mut seen = HashSet::new();
        for path in self.parameters.iter().map(Parameter::path).chain(self.states.iter().map(ScalingState::path)) {
            ensure!(
                seen.insert(path),
                Config,
                NAME,
                "two parts of the model are called {path}; build them from one Scope"
            );
            ensure!(names::is_weight(path), Config, NAME, "the path {path} is reserved; rename that module");
        }
        let known: HashSet<_> = self.parameters.iter().map(Parameter::id).collect();
        let stranger =
            self.optimizer.iter().flat_map(|optimizer| optimizer.parameters()).find(|each| !known.contains(&each.id()));
        stranger.map_or(Ok(()), |each| {
            Err(error!(Config, NAME, "the optimiser has {}, but the model does not", each.path()))
        })
    }

    fn weights(&self) -> impl Iterator<Item = &Parameter> {
        self.parameters.iter().filter(|parameter| (self.filter)(parameter.path()))
    }

    fn scales(&self) -> impl Iterator<Item = &ScalingState> {
        self.states.iter().filter(|state| (self.filter)(state.path()))
    }

    /// The optimiser's parameters, each with its index there.
    fn trained(&self) -> impl Iterator<Item = (usize, &Parameter)> {
        let all = self.optimizer.iter().flat_map(|optimizer| optimizer.parameters().iter().enumerate());
        all.filter(|each| (self.filter)(each.1.path()))
    }
}

impl fmt::Debug for Checkpoint<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint")
            .field("parameters", &self.parameters.len())
            .field("optimizer", &self.optimizer)
            .field("autocast", &self.autocast)
            .field("strict", &self.is_strict)
            .finish_non_exhaustive()
    }
}
