//! Writing named tensors as one checkpoint, with the ranks sharing the work.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use super::draft::Draft;
use super::manifest::{Fingerprint, Listed, Manifest};
use super::{NAME, names};
use crate::comm::Mesh;
use crate::error::{Result, ensure};
use crate::files::{failed, tensors};
use crate::tensor::{Shape, Tensor};

const LEAST_FILE_BYTES: u64 = 4096;
/// More than a safetensors header takes by itself, and than it takes for a tensor beside its name.
const HEADER_BYTES: usize = 64;
const ENTRY_BYTES: usize = 256;

pub struct Entry<'a> {
    pub name: String,
    pub bytes: usize,
    /// What the ranks that hold it must agree on.
    pub description: String,
    /// The whole tensor, if its argument says that this rank writes it. It is called on every rank that holds it.
    pub whole: Box<dyn FnOnce(bool) -> Result<Option<Tensor>> + 'a>,
}

pub fn check_file_bytes(most: u64) -> Result<()> {
    ensure!(
        most >= LEAST_FILE_BYTES,
        Config,
        NAME,
        "files of {most} bytes are too small; allow at least {LEAST_FILE_BYTES}"
    );
    Ok(())
}

/// `ranks` is what the manifest says of the run.
pub fn write(mesh: &Mesh, root: &Path, entries: Vec<Entry<'_>>, max_file_bytes: u64, ranks: usize) -> Result<()> {
    check_file_bytes(max_file_bytes)?;
    let writers = choose_writers(mesh, &entries)?;
    let draft = mesh.agree(NAME, (mesh.rank() == 0).then(|| Draft::new(root)).transpose())?;
    let data = mesh
        .exchange_values("the checkpoint's folder", &draft.as_ref().map(|draft| draft.data.clone()))?
        .swap_remove(0)
        .unwrap_or_default();

    let most = usize::try_from(max_file_bytes).unwrap_or(usize::MAX) - HEADER_BYTES;
    let mut files = Ok(Files {
        folder: root.join(&data),
        rank: mesh.rank(),
        most,
        held: 0,
        pending: Vec::new(),
        written: Manifest::default(),
    });
    for Entry { name, whole, .. } in entries {
        // After a failure this rank still takes part in each gather, so that all learn the cause together.
        let tensor = whole(files.is_ok() && writers[&name] == mesh.rank());
        files = files.and_then(|mut files| tensor?.map_or(Ok(()), |tensor| files.push(name, &tensor)).map(|()| files));
    }
    let own = mesh.agree(NAME, files.and_then(|mut files| files.flush().map(|()| files.written)))?;

    let mut manifest = Manifest { data, ranks, ..Manifest::default() };
    for part in mesh.exchange_values("the checkpoint's files", &own)? {
        manifest.files.extend(part.files);
        manifest.tensors.extend(part.tensors);
    }
    mesh.agree(NAME, draft.map_or(Ok(()), |draft| draft.commit(&manifest)))
}

/// Largest first, each tensor goes to the rank with the least to write among those that hold it.
fn choose_writers(mesh: &Mesh, entries: &[Entry<'_>]) -> Result<BTreeMap<String, usize>> {
    let own: Vec<_> =
        entries.iter().map(|entry| (entry.name.clone(), entry.bytes, entry.description.clone())).collect();
    let mut holders = BTreeMap::new();
    for (rank, listing) in mesh.exchange_values("the checkpoint's tensors", &own)?.into_iter().enumerate() {
        for (name, bytes, description) in listing {
            let (_, first, ranks) =
                holders.entry(name.clone()).or_insert_with(|| (bytes, description.clone(), Vec::new()));
            ensure!(
                *first == description,
                Config,
                NAME,
                "the ranks disagree on {name}: one has {first}, and rank {rank} has {description}"
            );
            ranks.push(rank);
        }
    }
    let mut holders = holders.into_iter().collect::<Vec<_>>();
    let mut loads = vec![0; mesh.size()];
    holders.sort_by_key(|(_, (bytes, ..))| std::cmp::Reverse(*bytes));
    let choose = |(name, (bytes, _, ranks)): (String, (usize, String, Vec<usize>))| {
        let writer = ranks.into_iter().min_by_key(|&rank| loads[rank]).unwrap_or(0);
        loads[writer] += bytes;
        (name, writer)
    };
    Ok(holders.into_iter().map(choose).collect())
}

/// One rank's.
struct Files {
    folder: PathBuf,
    rank: usize,
    /// What the tensors of one file may take, and what the pending ones do.
    most: usize,
    held: usize,
    pending: Vec<(String, Tensor)>,
    written: Manifest,
}

impl Files {
    fn current(&self) -> String {
        format!("rank-{}-{}.safetensors", self.rank, self.written.files.len())
    }

    /// A tensor that no file could hold goes in flat pieces.
    fn push(&mut self, name: String, tensor: &Tensor) -> Result<()> {
        let tensor = tensor.to_device(&tensor.device().host()?)?;
        let overhead = ENTRY_BYTES + serde_json::json!(name).to_string().len();
        let elements = tensor.shape().elements();
        let per_piece = self.most.saturating_sub(overhead) / tensor.dtype().size();
        ensure!(per_piece > 0, Config, NAME, "the name {name} is too long for files of this size");
        let count = elements.div_ceil(per_piece).max(1);
        let mut files = Vec::new();
        for index in 0..count {
            let length = per_piece.min(elements - index * per_piece);
            let piece =
                if count == 1 { tensor.clone() } else { tensor.view(index * per_piece, Shape::new(&[length])?) };
            if self.held + overhead + piece.byte_len() > self.most {
                self.flush()?;
            }
            self.held += overhead + piece.byte_len();
            self.pending.push((names::piece(&name, index, count), piece));
            files.push(self.current());
        }
        self.written
            .tensors
            .insert(name, Listed { dtype: tensor.dtype().to_string(), shape: tensor.shape().to_vec(), files });
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let name = self.current();
        let path = self.folder.join(self.current());
        tensors::write(&path, &std::mem::take(&mut self.pending))?;
        File::options().write(true).open(&path).and_then(|file| file.sync_all()).map_err(failed(&path))?;
        self.written.files.insert(name, Fingerprint::of(&path)?);
        self.held = 0;
        Ok(())
    }
}
