//! A file as memory, of which only the pages that are read take room.

use std::fs::File;
use std::io;
use std::path::Path;

use memmap2::Mmap;

pub(crate) struct MappedFile(Mmap);

impl MappedFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        // SAFETY: the map is only copied from, and loading asks that no one changes the files meanwhile.
        unsafe { Mmap::map(&File::open(path)?) }.map(Self)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Takes the pages out of this process's resident memory. A refusal only leaves them there.
    pub fn release(&self) {
        #[cfg(unix)]
        // SAFETY: the map is shared and never written, so a page comes back with the same bytes.
        let _ = unsafe { self.0.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
    }
}
