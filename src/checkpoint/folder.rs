//! A checkpoint's folder that one run has to itself.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::manifest::{self, Manifest};
use super::staging::{StagedSave, StagingAddress};
use super::{NAME, Stored};
use crate::comm::Mesh;
use crate::error::Result;
use crate::files::FolderLock;

/// A folder in which no other run can save, until this is dropped or its process ends.
///
/// [`Checkpoint::save`](super::Checkpoint::save) locks its folder only while it writes, so two runs that take turns
/// would replace each other's checkpoints. Readers need no lock. All ranks must make each call.
///
/// ```
/// use ottava::checkpoint::{Checkpoint, LockedFolder, Stored, UserState};
/// use ottava::prelude::*;
///
/// # let path = tempfile::tempdir().unwrap();
/// let mesh = Mesh::new(&Device::cpu()?, Vec::new())?;
/// let model = Linear::builder(4, 4).build(Scope::new(mesh.device(), 0))?;
///
/// let mut folder = LockedFolder::open(&path, &mesh)?;
/// assert!(LockedFolder::open(&path, &mesh).is_err());
/// if Stored::exists(&path) {
///     Checkpoint::new(&model).load(&path)?;
/// }
/// Checkpoint::new(&model).save_in(&mut folder, &UserState::default())?;
/// # Ok::<(), ottava::Error>(())
/// ```
pub struct LockedFolder {
    path: PathBuf,
    mesh: Mesh,
    /// Only rank 0 holds it.
    lock: Option<FolderLock>,
}

/// A checkpoint that [`LockedFolder::keep`] has put where saves do not replace it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Kept {
    /// Its folder, which loads like any other checkpoint's.
    pub path: PathBuf,
    /// See [`Stored::steps`].
    pub steps: Option<u64>,
}

/// A [`Kept`] as rank 0 tells it to the others, whose paths to the folder may differ.
#[derive(Serialize, Deserialize)]
struct KeptEntry {
    name: String,
    steps: Option<u64>,
}

impl LockedFolder {
    /// Makes the folder if need be, and locks it. It fails at once if another run has the lock.
    pub fn open(path: impl AsRef<Path>, mesh: &Mesh) -> Result<Self> {
        let path = path.as_ref();
        let lock = on_rank_zero(mesh, || FolderLock::acquire(path))?;
        Ok(Self { path: path.to_owned(), mesh: mesh.clone(), lock })
    }

    /// The path that it was opened by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// False if the file system has no locks, so that nothing keeps other runs out. Only rank 0 knows. Tell your user.
    pub fn is_exclusive(&self) -> bool {
        self.lock.as_ref().is_none_or(|lock| lock.is_exclusive)
    }

    /// Copies the folder's checkpoint, if it has one, to the subfolder `kept-step-N`, which saves leave alone.
    ///
    /// The copy is made of hard links where the file system has them. A name that another checkpoint has taken gets
    /// the suffix `-2`, `-3` and so on.
    pub fn keep(&mut self) -> Result<Option<Kept>> {
        self.renew_lock()?;
        let entry = on_rank_zero(&self.mesh, || keep_checkpoint(&self.path))?.flatten();
        let entry = self.mesh.all_gather_object("the kept checkpoint", &entry)?.swap_remove(0);
        Ok(entry.map(|KeptEntry { name, steps }| Kept { path: self.path.join(name), steps }))
    }

    pub(super) fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// Makes an empty data folder, and fails unless every rank sees it.
    pub(super) fn begin_save(&mut self) -> Result<SharedSave> {
        self.renew_lock()?;
        let staged = on_rank_zero(&self.mesh, || StagedSave::begin(&self.path))?;
        let local_address = staged.as_ref().map(|staged| staged.address.clone());
        let address: StagingAddress =
            self.mesh.all_gather_object("the checkpoint's folder", &local_address)?.swap_remove(0).unwrap_or_default();
        self.mesh.propagate_errors(NAME, address.check_is_in(&self.path))?;
        Ok(SharedSave { data_folder: address.data_folder, staged })
    }

    /// Takes the lock again if someone has deleted its file, or the whole folder.
    fn renew_lock(&mut self) -> Result<()> {
        let held_lock = self.lock.take().filter(FolderLock::is_in_place);
        self.lock = on_rank_zero(&self.mesh, || held_lock.map_or_else(|| FolderLock::acquire(&self.path), Ok))?;
        Ok(())
    }
}

/// A save that has begun on all ranks.
pub(super) struct SharedSave {
    /// The name of the folder that the ranks fill.
    pub data_folder: String,
    /// Only rank 0 has it, and commits it.
    pub staged: Option<StagedSave>,
}

/// Runs `work` on rank 0, and gives the others `None`. If it fails, all ranks do.
fn on_rank_zero<T>(mesh: &Mesh, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    mesh.propagate_errors(NAME, (mesh.rank() == 0).then(work).transpose())
}

fn keep_checkpoint(root: &Path) -> Result<Option<KeptEntry>> {
    if !root.join(manifest::FILE).exists() {
        return Ok(None);
    }
    let manifest = Manifest::read(root)?;
    // A checkpoint whose files are damaged is kept too, for what can be rescued from it.
    let steps = Stored::map_checkpoint(root, &manifest).and_then(|stored| stored.steps()).unwrap_or_default();
    let base_name = steps.map_or("kept".to_owned(), |steps| format!("kept-step-{steps}"));

    let mut name = base_name.clone();
    for suffix in 2.. {
        let target = root.join(&name);
        if fs::symlink_metadata(&target).is_err() {
            StagedSave::begin(root)?.commit_as_copy(&manifest, &target)?;
            break;
        }
        let is_kept_already = Manifest::read(&target).is_ok_and(|kept| kept.files == manifest.files);
        if is_kept_already {
            break;
        }
        name = format!("{base_name}-{suffix}");
    }
    Ok(Some(KeptEntry { name, steps }))
}

impl fmt::Debug for LockedFolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockedFolder").field("path", &self.path).finish_non_exhaustive()
    }
}
