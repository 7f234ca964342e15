//! Writing named tensors as one checkpoint, with the ranks sharing the work.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::folder::{LockedFolder, SharedSave};
use super::manifest::{Fingerprint, Manifest, TensorRecord};
use super::{NAME, names};
use crate::comm::{Held, Mesh};
use crate::error::{Result, ensure};
use crate::files::file_error;
use crate::files::tensors::{self, NamedTensor};
use crate::tensor::{Shape, Tensor};

const MIN_FILE_BYTES: u64 = 4096;
/// An upper bound on a safetensors header that lists no tensor.
const HEADER_BYTES: usize = 64;
/// An upper bound on what each tensor adds to that header, apart from its name.
const HEADER_ENTRY_BYTES: usize = 256;

/// A tensor that this rank could write, and that is not gathered until its turn comes.
pub struct SaveEntry<'a> {
    pub summary: TensorSummary,
    pub fetch: FetchTensor<'a>,
}

/// What a rank tells the others about a tensor that it holds.
#[derive(Clone, Serialize, Deserialize)]
pub struct TensorSummary {
    pub name: String,
    /// The size of the global tensor.
    pub bytes: usize,
    /// What the ranks that hold it must agree on, such as its dtype and shape.
    pub description: String,
}

/// Gives the global tensor to its writer, and `None` to the others. It may be a collective, so every rank that holds
/// the tensor calls it.
pub type FetchTensor<'a> = Box<dyn FnOnce(SaveRole) -> Result<Option<Tensor>> + 'a>;

/// What a rank does for one tensor that it holds.
#[derive(Clone, Copy, PartialEq)]
pub enum SaveRole {
    Writer,
    /// It only takes part in the gather, if there is one.
    Contributor,
}

pub fn check_max_file_bytes(max_file_bytes: u64) -> Result<()> {
    ensure!(
        max_file_bytes >= MIN_FILE_BYTES,
        Config,
        NAME,
        "files of {max_file_bytes} bytes are too small; allow at least {MIN_FILE_BYTES}"
    );
    Ok(())
}

/// Writes the entries of all ranks to `folder`. The manifest will say that `saving_ranks` ranks saved them.
pub fn write(
    folder: &mut LockedFolder,
    entries: Vec<SaveEntry<'_>>,
    max_file_bytes: u64,
    saving_ranks: usize,
) -> Result<()> {
    check_max_file_bytes(max_file_bytes)?;
    let mesh = &folder.mesh().clone();
    let writers = choose_writers(mesh, &entries)?;

    let SharedSave { data_folder, staged } = folder.begin_save()?;
    let files = RankFiles::new(folder.path().join(&data_folder), mesh.rank(), max_file_bytes);
    let local_manifest = mesh.propagate_errors(NAME, write_entries(files, entries, &writers))?;

    // Rank 0 commits a manifest of the files of all ranks.
    let mut manifest = Manifest { data_folder, ranks: saving_ranks, ..Manifest::default() };
    for rank_manifest in mesh.all_gather_object("the checkpoint's files", &local_manifest)? {
        manifest.files.extend(rank_manifest.files);
        manifest.tensors.extend(rank_manifest.tensors);
    }
    let committed = match staged {
        Some(save) => save.commit(&manifest),
        None => Ok(()),
    };
    mesh.propagate_errors(NAME, committed)
}

/// Writes the entries that `writers` gives to this rank, and returns its part of the manifest.
fn write_entries(
    mut files: RankFiles,
    entries: Vec<SaveEntry<'_>>,
    writers: &HashMap<String, usize>,
) -> Result<Manifest> {
    // After a failure this rank still takes part in each gather, so that all learn the cause together.
    let mut status = Ok(());
    for SaveEntry { summary, fetch } in entries {
        let is_writer = status.is_ok() && writers[&summary.name] == files.rank;
        let fetched = fetch(if is_writer { SaveRole::Writer } else { SaveRole::Contributor });
        status = status.and_then(|()| match fetched? {
            Some(tensor) => files.push(summary.name, &tensor),
            None => Ok(()),
        });
    }
    status?;
    files.flush()?;
    Ok(files.manifest)
}

/// A tensor, and the ranks that hold it.
struct TensorHolders {
    summary: TensorSummary,
    ranks: Vec<usize>,
}

/// The rank that writes each tensor. Largest first, each goes to the holder with the least to write so far.
fn choose_writers(mesh: &Mesh, entries: &[SaveEntry<'_>]) -> Result<HashMap<String, usize>> {
    let mut tensors = tensors_of_all_ranks(mesh, entries)?;
    tensors.sort_unstable_by(|a, b| {
        b.summary.bytes.cmp(&a.summary.bytes).then_with(|| a.summary.name.cmp(&b.summary.name))
    });

    let mut bytes_by_rank = vec![0; mesh.size()];
    let mut writers = HashMap::new();
    for TensorHolders { summary, ranks } in tensors {
        let writer = ranks.into_iter().min_by_key(|&rank| (bytes_by_rank[rank], rank)).unwrap_or(0);
        bytes_by_rank[writer] += summary.bytes;
        writers.insert(summary.name, writer);
    }
    Ok(writers)
}

/// Every tensor that any rank holds, sorted by name. It fails if two ranks describe one differently.
fn tensors_of_all_ranks(mesh: &Mesh, entries: &[SaveEntry<'_>]) -> Result<Vec<TensorHolders>> {
    let local_summaries: Vec<_> = entries.iter().map(|entry| entry.summary.clone()).collect();
    let distinct_summaries = mesh.all_gather_distinct("the checkpoint's tensors", &local_summaries)?;

    let mut tensors = BTreeMap::new();
    for Held { value: summaries, ranks } in distinct_summaries {
        for summary in summaries {
            let tensor = tensors
                .entry(summary.name.clone())
                .or_insert_with(|| TensorHolders { summary: summary.clone(), ranks: Vec::new() });
            ensure!(
                tensor.summary.description == summary.description,
                Config,
                NAME,
                "the ranks disagree on {}: one has {}, and rank {} has {}",
                summary.name,
                tensor.summary.description,
                ranks[0],
                summary.description
            );
            tensor.ranks.extend(&ranks);
        }
    }
    Ok(tensors.into_values().collect())
}

/// Packs one rank's tensors into safetensors files of a limited size.
struct RankFiles {
    folder: PathBuf,
    rank: usize,
    /// What the tensors of one file may take, with their entries in its header.
    capacity_bytes: usize,
    /// The named tensors for the next file, on the host.
    pending: Vec<NamedTensor>,
    /// How much of the capacity those take.
    pending_bytes: usize,
    /// This rank's files and tensors so far.
    manifest: Manifest,
}

impl RankFiles {
    fn new(folder: PathBuf, rank: usize, max_file_bytes: u64) -> Self {
        let capacity_bytes = usize::try_from(max_file_bytes).unwrap_or(usize::MAX) - HEADER_BYTES;
        Self { folder, rank, capacity_bytes, pending: Vec::new(), pending_bytes: 0, manifest: Manifest::default() }
    }

    fn next_file_name(&self) -> String {
        format!("rank-{}-{}.safetensors", self.rank, self.manifest.files.len())
    }

    /// Adds a tensor, and writes each file that fills up. A tensor that no file could hold goes in flat pieces.
    fn push(&mut self, name: String, tensor: &Tensor) -> Result<()> {
        let tensor = tensor.to_device(&tensor.device().host()?)?;
        let header_bytes = HEADER_ENTRY_BYTES + serde_json::json!(name).to_string().len();
        let elements = tensor.shape().elements();
        let elements_per_piece = self.capacity_bytes.saturating_sub(header_bytes) / tensor.dtype().size();
        ensure!(elements_per_piece > 0, Config, NAME, "the name {name} is too long for files of this size");
        let piece_count = elements.div_ceil(elements_per_piece).max(1);

        let mut files = Vec::new();
        for index in 0..piece_count {
            let piece = if piece_count == 1 {
                tensor.clone()
            } else {
                let start = index * elements_per_piece;
                tensor.view(start, Shape::new(&[elements_per_piece.min(elements - start)])?)
            };
            let piece_bytes = header_bytes + piece.byte_len();
            if self.pending_bytes + piece_bytes > self.capacity_bytes {
                self.flush()?;
            }
            self.pending_bytes += piece_bytes;
            self.pending.push(NamedTensor { name: names::piece(&name, index, piece_count), tensor: piece });
            files.push(self.next_file_name());
        }

        let record = TensorRecord { dtype: tensor.dtype().to_string(), shape: tensor.shape().to_vec(), files };
        self.manifest.tensors.insert(name, record);
        Ok(())
    }

    /// Writes the pending tensors as one file, and makes that durable.
    fn flush(&mut self) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let file_name = self.next_file_name();
        let path = self.folder.join(&file_name);
        tensors::write(&path, &std::mem::take(&mut self.pending))?;
        File::options().write(true).open(&path).and_then(|file| file.sync_all()).map_err(file_error(&path))?;
        self.manifest.files.insert(file_name, Fingerprint::of(&path)?);
        self.pending_bytes = 0;
        Ok(())
    }
}
