//! Keeps examples in two anonymous temporary files, so that memory does not grow with their number.
//!
//! One file holds each token as its id and a byte for its mask. The other holds where each example starts in the first,
//! and where the last one ends.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::sync::Mutex;

use super::{Dataset, DatasetSummary};
use crate::error::{Error, Result, error};
use crate::models::Example;
use crate::sync::lock;

const TOKEN_BYTES: usize = size_of::<u32>() + 1;
const OFFSET_BYTES: usize = size_of::<u64>();

pub struct StoreWriter {
    tokens: BufWriter<File>,
    offsets: BufWriter<File>,
    count: usize,
    summary: DatasetSummary,
    checksum: crc32fast::Hasher,
}

impl StoreWriter {
    pub fn new() -> Result<Self> {
        let create = || tempfile::tempfile().map(BufWriter::new).map_err(temporary_file_error);
        let mut writer = Self {
            tokens: create()?,
            offsets: create()?,
            count: 0,
            summary: DatasetSummary::default(),
            checksum: crc32fast::Hasher::new(),
        };
        writer.write_offset()?;
        Ok(writer)
    }

    pub fn add(&mut self, example: &Example, was_cut: bool) -> Result<()> {
        let ids = example.ids();
        let mut bytes = Vec::with_capacity(ids.len() * TOKEN_BYTES);
        for (id, &counts) in ids.iter().zip(example.loss_mask()) {
            bytes.extend(id.to_le_bytes());
            bytes.push(counts.into());
        }
        self.checksum.update(&(ids.len() as u64).to_le_bytes());
        self.checksum.update(&bytes);

        let predicted_count = example.predicted_count();
        let summary = &mut self.summary;
        summary.tokens += ids.len() as u64;
        summary.predicted_tokens += predicted_count as u64;
        summary.cut_examples += usize::from(was_cut);
        summary.unpredicted_examples += usize::from(predicted_count == 0);
        summary.largest_id = ids.iter().copied().fold(summary.largest_id, u32::max);
        self.count += 1;

        self.tokens.write_all(&bytes).map_err(temporary_file_error)?;
        self.write_offset()
    }

    fn write_offset(&mut self) -> Result<()> {
        let offset = self.summary.tokens * TOKEN_BYTES as u64;
        self.offsets.write_all(&offset.to_le_bytes()).map_err(temporary_file_error)
    }

    pub fn finish(self) -> Result<Dataset> {
        let flush = |file: BufWriter<File>| file.into_inner().map_err(|cause| temporary_file_error(cause.into_error()));
        let files = Files { tokens: flush(self.tokens)?, offsets: flush(self.offsets)? };
        Ok(Dataset {
            store: Store { files: Mutex::new(files), count: self.count },
            summary: DatasetSummary { checksum: self.checksum.finalize(), ..self.summary },
        })
    }
}

#[derive(Debug)]
pub struct Store {
    /// A file has one position, which threads must not move under each other.
    files: Mutex<Files>,
    count: usize,
}

#[derive(Debug)]
struct Files {
    tokens: File,
    offsets: File,
}

impl Store {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn read(&self, index: usize) -> Result<Example> {
        let bytes = lock(&self.files).read_tokens(index).map_err(temporary_file_error)?;
        let (tokens, _) = bytes.as_chunks::<TOKEN_BYTES>();
        let (ids, loss_mask) = tokens.iter().map(|&[id @ .., mask]| (u32::from_le_bytes(id), mask != 0)).unzip();
        Example::with_loss_mask(ids, loss_mask)
    }
}

impl Files {
    fn read_tokens(&mut self, index: usize) -> io::Result<Vec<u8>> {
        let mut bounds = [[0; OFFSET_BYTES]; 2];
        self.offsets.seek(SeekFrom::Start(index as u64 * OFFSET_BYTES as u64))?;
        self.offsets.read_exact(bounds.as_flattened_mut())?;
        let [start, end] = bounds.map(u64::from_le_bytes);

        let mut bytes = vec![0; (end - start) as usize];
        self.tokens.seek(SeekFrom::Start(start))?;
        self.tokens.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

fn temporary_file_error(cause: io::Error) -> Error {
    let folder = tempfile::env::temp_dir();
    error!(
        File,
        "Dataset",
        "cannot keep the tokens in a temporary file in {}: {cause}; TMPDIR picks another folder",
        folder.display()
    )
}
