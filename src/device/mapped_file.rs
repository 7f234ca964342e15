//! A read-only memory-mapped file. Only the pages that are read become resident.

use std::fs::File;
use std::io;
use std::path::Path;

use memmap2::Mmap;

pub(crate) struct MappedFile {
    map: Mmap,
}

impl MappedFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        // SAFETY: the map is only copied from, and loading asks that no one changes the files meanwhile.
        let map = unsafe { Mmap::map(&file) }?;
        Ok(Self { map })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.map
    }

    /// Takes the pages out of this process's resident memory. A refusal only leaves them there.
    pub fn evict_pages(&self) {
        #[cfg(unix)]
        // SAFETY: the map is shared and never written, so a page comes back with the same bytes.
        let _ = unsafe { self.map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
    }
}
