//! A run's state as named tensors.

use std::path::Path;

use super::draft::Draft;
use super::writer::{self, Entry};
use super::{Checkpoint, NAME, UserState, names};
use crate::comm::Mesh;
use crate::error::Result;
use crate::kernels::adamw::Moments;
use crate::tensor::{DType, Tensor};
use crate::train::Parameter;

impl<'a> Entry<'a> {
    /// Something that every rank holds whole.
    fn whole(name: String, tensor: Tensor) -> Self {
        let description = format!("{} {}", tensor.dtype(), tensor.shape());
        Self { name, bytes: tensor.byte_len(), description, whole: Box::new(|writes| Ok(writes.then_some(tensor))) }
    }

    /// Something that is placed like `parameter`.
    fn placed(
        name: String,
        parameter: &'a Parameter,
        dtype: DType,
        local: impl FnOnce() -> Result<Tensor> + 'a,
    ) -> Self {
        let shape = parameter.global_shape();
        let whole = Box::new(move |writes: bool| Ok(Some(parameter.gather(&local()?)?).filter(|_| writes)));
        Self { name, bytes: shape.elements() * dtype.size(), description: format!("{dtype} {shape}"), whole }
    }
}

impl Checkpoint<'_> {
    /// Writes to `folder`, and replaces a checkpoint that is there. Call it between updates: gradients are not saved.
    ///
    /// Once it returns, the data is on the disk. If it fails or is killed, the folder holds the old checkpoint or the new.
    pub fn save(&self, folder: impl AsRef<Path>, user: &UserState) -> Result<()> {
        let mesh = self.ranks()?;
        let entries = mesh.agree(NAME, self.entries(&mesh, user))?;
        writer::write(&mesh, folder.as_ref(), entries, self.max_file_bytes, mesh.size())
    }

    /// Makes `folder`, and fails if a save could not begin there. Call it before a long run.
    pub fn prepare(&self, folder: impl AsRef<Path>) -> Result<()> {
        let mesh = self.ranks()?;
        writer::check_file_bytes(self.max_file_bytes)?;
        mesh.agree(NAME, if mesh.rank() == 0 { Draft::new(folder.as_ref()).map(drop) } else { Ok(()) })
    }

    fn entries(&self, mesh: &Mesh, user: &UserState) -> Result<Vec<Entry<'_>>> {
        let host = mesh.device().host()?;
        let mut entries = Vec::new();
        for parameter in self.weights() {
            entries
                .push(Entry::placed(parameter.path().to_owned(), parameter, parameter.dtype(), || parameter.value()));
        }
        for state in self.scales() {
            let history = state.stored_history().map_or_else(|| Tensor::zeros(&host, &[0], DType::F32), Ok)?;
            entries.push(Entry::whole(format!("{}{}", names::FP8, state.path()), history));
        }
        if let Some(optimizer) = self.optimizer.as_deref() {
            entries.push(Entry::whole(names::LEDGER.to_owned(), optimizer.scaler_state().clone()));
            for (index, parameter) in self.trained() {
                let [of_mean, of_variance, of_master, of_updates] = names::moments(parameter.path());
                let Some(Moments { mean, variance, master, updates }) = optimizer.moments(index) else {
                    entries.push(Entry::whole(of_updates, Tensor::zeros(&host, &[], DType::I32)?));
                    continue;
                };
                for (name, local) in
                    [(of_mean, mean), (of_variance, variance)].into_iter().chain(Some(of_master).zip(master))
                {
                    entries.push(Entry::placed(name, parameter, DType::F32, || Ok(local)));
                }
                entries.push(Entry::whole(of_updates, updates));
            }
        }
        let steps = self.autocast.map(|autocast| (names::STEPS.to_owned(), autocast.steps().to_le_bytes().to_vec()));
        let global = user.global.iter().map(|(key, value)| (format!("{}{key}", names::USER), value.clone()));
        let own =
            user.per_rank.iter().map(|(key, value)| (format!("{}{}/{key}", names::RANK, mesh.rank()), value.clone()));
        for (name, value) in steps.into_iter().chain(global).chain(own) {
            let description = format!("{} bytes with the checksum {:08x}", value.len(), crc32fast::hash(&value));
            entries
                .push(Entry { description, ..Entry::whole(name, Tensor::from_slice(&host, &[value.len()], &value)?) });
        }
        Ok(entries)
    }
}
