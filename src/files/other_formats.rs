//! Recognises the files that people have in place of safetensors, so that the error can say how to convert them.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use crate::error::{Result, error};

/// The extensions under which weights of other formats are published.
const WEIGHT_EXTENSIONS: [&str; 6] = ["bin", "pt", "pth", "ckpt", "pkl", "gguf"];
/// `Trainer` writes these beside a model's weights.
const TRAINER_FILES: [&str; 4] = ["training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth"];

const PICKLE_ADVICE: &str = "it holds pickled weights from torch.save, which can run code and are never read; convert \
    them in Python, with save_pretrained for a model of transformers or PEFT, or else with \
    safetensors.torch.save_file(torch.load(FILE, weights_only=True), NEW_FILE)";
const GGUF_ADVICE: &str = "it is a GGUF file; use the model's safetensors release, or convert it in Python with \
    from_pretrained(FOLDER, gguf_file=FILE) and save_pretrained";
const LFS_ADVICE: &str = "it is a Git LFS pointer; fetch the weights with git lfs pull";

/// Fails if `path` is a file of a known format that is not safetensors. Any other fault is left to its reader.
pub fn refuse_other_formats(path: &Path) -> Result<()> {
    let mut start = Vec::new();
    // Opening a pipe would block.
    if !path.is_file() || File::open(path).and_then(|file| file.take(32).read_to_end(&mut start)).is_err() {
        return Ok(());
    }
    let advice = match start[..] {
        // In safetensors, the JSON header follows its length, which may happen to look like any of the signatures.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => return Ok(()),
        // `torch.save` writes a ZIP archive, and before PyTorch 1.6 wrote a bare pickle.
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, 0x8a | 0x95 | b'}' | b'c', ..] => PICKLE_ADVICE,
        [b'G', b'G', b'U', b'F', ..] => GGUF_ADVICE,
        _ if start.starts_with(b"version https://git-lfs") => LFS_ADVICE,
        _ => return Ok(()),
    };
    Err(error!(File, path.display(), "{advice}"))
}

/// Fails if `folder`, which lacks the safetensors that were looked for, has weights in another format.
pub fn refuse_other_formats_in(folder: &Path) -> Result<()> {
    let is_weights = |path: &Path| {
        let has_extension = WEIGHT_EXTENSIONS.iter().any(|&known| path.extension().is_some_and(|found| found == known));
        has_extension && !TRAINER_FILES.iter().any(|name| path.ends_with(name))
    };
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let Some(path) = paths.filter(|path| is_weights(path)).min() else { return Ok(()) };
    let advice = if path.extension().is_some_and(|found| found == "gguf") { GGUF_ADVICE } else { PICKLE_ADVICE };
    Err(error!(File, path.display(), "{advice}"))
}
