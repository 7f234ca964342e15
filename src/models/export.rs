//! Writing a model as a folder that `transformers` loads.

use std::fs;
use std::path::Path;

use serde_json::{Map, json};

use super::names::split_path;
use super::{Family, Model};
use crate::comm::Group;
use crate::error::{Result, ensure, error};
use crate::files::tensors::{self, INDEX, SINGLE};
use crate::files::{Staging, failed, write_json};
use crate::modules::Linear;
use crate::ops;
use crate::tensor::Tensor;
use crate::train::{Module, Parameter};

const NAME: &str = "export";
/// What the first rank holds on the host before it writes a file.
const SHARD_BYTES: usize = 2 << 30;
/// Copied from the folder that the model was loaded from.
const COMPANIONS: [&str; 10] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
];

struct Shards {
    staging: Staging,
    pending: Vec<(String, Tensor)>,
    /// Each written file's tensors.
    written: Vec<Vec<String>>,
    total_bytes: usize,
}

impl Shards {
    fn push(&mut self, name: String, tensor: Tensor) -> Result<()> {
        let held: usize = self.pending.iter().map(|each| each.1.byte_len()).sum();
        if held > 0 && held + tensor.byte_len() > SHARD_BYTES {
            self.flush()?;
        }
        self.total_bytes += tensor.byte_len();
        self.pending.push((name, tensor));
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        tensors::write(&self.staging.folder.join(self.written.len().to_string()), &self.pending)?;
        self.written.push(self.pending.drain(..).map(|each| each.0).collect());
        Ok(())
    }

    /// The files' names hold their number, which is known only now.
    fn finish(mut self) -> Result<Staging> {
        self.flush()?;
        let folder = &self.staging.folder;
        let count = self.written.len();
        let mut map = Map::new();
        for (index, names) in self.written.iter().enumerate() {
            let file = if count == 1 {
                SINGLE.to_owned()
            } else {
                format!("model-{:05}-of-{count:05}.safetensors", index + 1)
            };
            fs::rename(folder.join(index.to_string()), folder.join(&file)).map_err(failed(folder))?;
            map.extend(names.iter().map(|name| (name.clone(), json!(file))));
        }
        if count > 1 {
            write_json(
                &folder.join(INDEX),
                json!({ "metadata": { "total_size": self.total_bytes }, "weight_map": map }),
            )?;
        }
        Ok(self.staging)
    }
}

impl Model {
    pub(super) fn family(&self, operation: &str) -> Result<&Family> {
        self.family
            .as_ref()
            .ok_or_else(|| error!(Config, operation, "the model has no family; give one in its options"))
    }

    /// Runs `work` on the first rank, and tells every rank how it went.
    pub(super) fn on_first_rank<T>(&self, operation: &str, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        let groups = [self.parallel.group(), self.parallel.context()].map(Group::clone);
        let result = groups.iter().all(|group| group.rank() == 0).then(work).transpose();
        Group::all_agree(&groups, operation, result.as_ref().map(drop).map_err(Clone::clone))?;
        result
    }

    /// Writes the config and the weights to a new or empty `folder`, with the tokenizer's files if it was loaded.
    ///
    /// All ranks must call it, and the first writes. The folder appears whole or not at all. Compressed weights are
    /// written as their values, in the model's dtype.
    pub fn export(&self, folder: impl AsRef<Path>) -> Result<()> {
        let family = self.family(NAME)?;
        let parameters = self.parameters();
        let adapted = Linear::all_in(self).into_iter().find(Linear::has_adapter).map(|linear| linear.path().to_owned());
        ensure!(
            adapted.is_none(),
            State,
            NAME,
            "{} has an adapter; merge or detach it first",
            adapted.unwrap_or_default()
        );
        let mut config = self.origin.as_ref().map(|origin| origin.config.clone()).unwrap_or_default();
        config.retain(|key, _| !matches!(key.as_str(), "quantization_config" | "compression_config"));
        config.extend(["dtype", "torch_dtype"].map(|key| (key.to_owned(), json!(parameters[0].dtype().to_string()))));
        let config = family.config(&self.architecture, config)?;

        let start = |staging| Shards { staging, pending: Vec::new(), written: Vec::new(), total_bytes: 0 };
        let mut shards = self.on_first_rank(NAME, || Staging::new(folder.as_ref()).map(start))?;
        for parameter in &parameters {
            let whole = parameter.gather(&parameter.value()?)?;
            self.on_first_rank(NAME, || {
                shards.as_mut().map_or(Ok(()), |shards| self.store(family, parameter, &whole, shards))
            })?;
        }
        let finish = |shards: Shards| {
            let staging = shards.finish()?;
            write_json(&staging.folder.join("config.json"), config)?;
            for (origin, name) in
                self.origin.iter().flat_map(|origin| COMPANIONS.map(|name| (origin.folder.join(name), name)))
            {
                if origin.is_file() {
                    // Not `fs::copy`, which would bring along a cache's read-only permissions.
                    fs::read(&origin)
                        .and_then(|bytes| fs::write(staging.folder.join(name), bytes))
                        .map_err(failed(&origin))?;
                }
            }
            staging.commit()
        };
        self.on_first_rank(NAME, || shards.map_or(Ok(()), finish)).map(drop)
    }

    fn store(&self, family: &Family, parameter: &Parameter, whole: &Tensor, shards: &mut Shards) -> Result<()> {
        let module = split_path(parameter.path()).0;
        let segments = parameter.placement().segments();
        let (pieces, kind) = family.pieces_of_parameter(parameter.path(), parameter.placement())?;
        let rows = if pieces[0].segment.is_some() {
            segments.iter().map(|each| each.rows).collect()
        } else {
            vec![whole.shape()[0]]
        };
        for (piece, mut tensor) in pieces.iter().zip(ops::split(whole, 0, &rows)?) {
            if tensor.shape().len() == 2 && family.is_transposed(module) {
                tensor = ops::transpose(&tensor, 0, 1)?;
            }
            let name = family.stored(module, &format!("{}.{kind}", piece.name), self.architecture.causal);
            shards.push(name, tensor.to_device(&tensor.device().host()?)?)?;
        }
        Ok(())
    }
}
