//! Writes a model's tensors to as many safetensors files as they need, with an index if there are several.

use std::path::Path;

use serde_json::{Map, json};

use crate::error::Result;
use crate::files::tensors::{self, NamedTensor, SHARD_INDEX_FILE, WEIGHTS_FILE};
use crate::files::{StagingFolder, write_json};

/// The size limit of one safetensors file, unless a single tensor is larger. The writer holds that much on the host.
const MAX_SHARD_BYTES: usize = 2 << 30;

pub(super) struct ShardWriter {
    staging: StagingFolder,
    /// The named tensors of the next file.
    pending: Vec<NamedTensor>,
    /// For each file that has been written, the names of its tensors.
    names_by_shard: Vec<Vec<String>>,
    total_bytes: usize,
}

impl ShardWriter {
    pub fn new(folder: &Path) -> Result<Self> {
        Ok(Self {
            staging: StagingFolder::new(folder)?,
            pending: Vec::new(),
            names_by_shard: Vec::new(),
            total_bytes: 0,
        })
    }

    /// Adds tensors that go into the same file, such as a weight and its scales.
    pub fn push(&mut self, tensors: Vec<NamedTensor>) -> Result<()> {
        let byte_len = |tensors: &[NamedTensor]| tensors.iter().map(|named| named.tensor.byte_len()).sum::<usize>();
        let pending_bytes = byte_len(&self.pending);
        if pending_bytes > 0 && pending_bytes + byte_len(&tensors) > MAX_SHARD_BYTES {
            self.flush()?;
        }
        self.total_bytes += byte_len(&tensors);
        self.pending.extend(tensors);
        Ok(())
    }

    /// Writes the pending tensors to a file that is named by its index alone. Its final name includes the number of
    /// files, which only [`Self::finish`] knows.
    fn flush(&mut self) -> Result<()> {
        let index = self.names_by_shard.len();
        self.staging.write(index.to_string(), |path| tensors::write(path, &self.pending))?;
        self.names_by_shard.push(self.pending.drain(..).map(|named| named.name).collect());
        Ok(())
    }

    /// Writes the last file, gives all files their final names, and writes the index if there are several.
    pub fn finish(mut self) -> Result<StagingFolder> {
        self.flush()?;
        let count = self.names_by_shard.len();
        let mut weight_map = Map::new();
        for (index, names) in self.names_by_shard.iter().enumerate() {
            let file = if count == 1 {
                WEIGHTS_FILE.to_owned()
            } else {
                format!("model-{:05}-of-{count:05}.safetensors", index + 1)
            };
            self.staging.rename(&index.to_string(), &file)?;
            weight_map.extend(names.iter().map(|name| (name.clone(), json!(file))));
        }
        if count > 1 {
            let index = json!({ "metadata": { "total_size": self.total_bytes }, "weight_map": weight_map });
            self.staging.write(SHARD_INDEX_FILE, |path| write_json(path, index))?;
        }
        Ok(self.staging)
    }
}
