//! One model's folder in the cache that Hugging Face's own tools use.
//!
//! `blobs/ETAG` holds the content of a file, `snapshots/COMMIT/NAME` links to a blob, and `refs/REVISION` holds the
//! commit that a branch or a tag pointed to when it was fetched.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::env;

pub struct ModelCache {
    folder: PathBuf,
}

/// The folder in which Hugging Face's tools keep their caches and the user's token.
pub fn hf_home() -> Result<PathBuf> {
    if let Some(hf_home) = env::path("HF_HOME") {
        return Ok(hf_home);
    }
    if let Some(cache_home) = env::path("XDG_CACHE_HOME") {
        return Ok(cache_home.join("huggingface"));
    }
    Ok(std::env::home_dir().context("there is no home folder; set HF_HOME")?.join(".cache/huggingface"))
}

/// Whether `name` can be one segment of a path or a URL without escaping, and cannot lead out of its folder.
pub fn is_safe_segment(name: &str) -> bool {
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_allowed)
}

/// Writes through a temporary file, so that a reader sees all of `path` or nothing.
fn write_atomically(path: &Path, write: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    let folder = path.parent().expect("the cache's files are in folders");
    let mut builder = tempfile::Builder::new();
    // Several users may share a cache, so only the umask should restrict who can read it.
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    let mut file = fs::create_dir_all(folder)
        .and_then(|()| builder.suffix(".incomplete").tempfile_in(folder))
        .with_context(|| format!("cannot write to {}", folder.display()))?;

    write(file.as_file_mut())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

impl ModelCache {
    pub fn new(model: &str) -> Result<Self> {
        let root = match env::path("HF_HUB_CACHE").or_else(|| env::path("HUGGINGFACE_HUB_CACHE")) {
            Some(root) => root,
            None => hf_home()?.join("hub"),
        };
        Ok(Self { folder: root.join(format!("models--{}", model.replace('/', "--"))) })
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    fn ref_path(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    /// The folder of a branch, a tag or a commit, if it has been fetched.
    pub fn find_snapshot(&self, revision: &str) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.ref_path(revision)).unwrap_or_else(|_| revision.to_owned());
        let commit = commit.trim();
        if !is_safe_segment(commit) {
            return None;
        }
        Some(self.snapshot(commit)).filter(|folder| folder.is_dir())
    }

    /// Records that a branch or a tag points to `commit`.
    pub fn write_ref(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit || self.find_snapshot(revision) == Some(self.snapshot(commit)) {
            return Ok(());
        }
        write_atomically(&self.ref_path(revision), |file| Ok(file.write_all(commit.as_bytes())?))
    }

    /// Adds a file to the snapshot of `commit`. `download` runs only if the cache lacks the blob called `etag`.
    pub fn add_file(
        &self,
        commit: &str,
        name: &str,
        etag: &str,
        download: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<()> {
        let blob = self.folder.join("blobs").join(etag);
        if !blob.exists() {
            write_atomically(&blob, download)?;
        }

        fs::create_dir_all(self.snapshot(commit))?;
        let link = self.snapshot(commit).join(name);
        #[cfg(unix)]
        let linked = std::os::unix::fs::symlink(Path::new("../../blobs").join(etag), &link);
        #[cfg(not(unix))]
        let linked = fs::hard_link(&blob, &link);
        match linked {
            // Another process may have made the same link meanwhile.
            Err(cause) if !link.exists() => Err(cause.into()),
            _ => Ok(()),
        }
    }
}
