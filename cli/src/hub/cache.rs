//! One model's part of the cache that Hugging Face's own tools use.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::variables::path_in;

pub struct Cache(PathBuf);

pub fn home() -> Result<PathBuf> {
    match (path_in("HF_HOME"), path_in("XDG_CACHE_HOME")) {
        (Some(home), _) => Ok(home),
        (None, Some(caches)) => Ok(caches.join("huggingface")),
        (None, None) => {
            Ok(std::env::home_dir().context("there is no home folder; set HF_HOME")?.join(".cache/huggingface"))
        }
    }
}

/// Whether `name` can be one part of a path or a URL as it is.
pub fn is_plain(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with('.')
        && name.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each))
}

/// Fills `path` in one step, so that a reader sees all of it or none.
fn write_whole(path: &Path, fill: impl FnOnce(&mut fs::File) -> Result<()>) -> Result<()> {
    let folder = path.parent().expect("the cache's files are in folders");
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    let file = fs::create_dir_all(folder).and_then(|()| builder.suffix(".incomplete").tempfile_in(folder));
    let mut file = file.with_context(|| format!("cannot write to {}", folder.display()))?;
    fill(file.as_file_mut())?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}

impl Cache {
    pub fn new(model: &str) -> Result<Self> {
        let root = path_in("HF_HUB_CACHE").or_else(|| path_in("HUGGINGFACE_HUB_CACHE"));
        let root = root.map_or_else(|| home().map(|home| home.join("hub")), Ok)?;
        Ok(Self(root.join(format!("models--{}", model.replace('/', "--")))))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.0.join("snapshots").join(commit)
    }

    /// The folder of a branch, a tag or a commit, if it has been fetched.
    pub fn find(&self, revision: &str) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.0.join("refs").join(revision)).unwrap_or_else(|_| revision.to_owned());
        is_plain(commit.trim()).then(|| self.snapshot(commit.trim())).filter(|folder| folder.is_dir())
    }

    pub fn remember(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit || self.find(revision) == Some(self.snapshot(commit)) {
            return Ok(());
        }
        write_whole(&self.0.join("refs").join(revision), |file| Ok(file.write_all(commit.as_bytes())?))
    }

    /// Puts the content called `etag` into a snapshot. `fill` writes it, unless another snapshot has it already.
    pub fn add(&self, [commit, name, etag]: [&str; 3], fill: impl FnOnce(&mut fs::File) -> Result<()>) -> Result<()> {
        let blob = self.0.join("blobs").join(etag);
        let link = self.snapshot(commit).join(name);
        if !blob.exists() {
            write_whole(&blob, fill)?;
        }
        fs::create_dir_all(self.snapshot(commit))?;
        #[cfg(unix)]
        let linked = std::os::unix::fs::symlink(Path::new("../../blobs").join(etag), &link);
        #[cfg(not(unix))]
        let linked = fs::hard_link(&blob, &link);
        Ok(linked.or_else(|cause| if link.exists() { Ok(()) } else { Err(cause) })?)
    }
}
