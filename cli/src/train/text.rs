//! The text that `train` learns, and the batches that are cut from it. Each byte is a token.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs::Encoding;
use ottava::{Device, Tensor};

use crate::text_file::read_bytes;

const MAX_MEBIBYTES: u64 = 1024;
const DEFAULT_PROMPT_BYTES: usize = 16;

pub struct TrainingText {
    /// At least two: one to read and one to predict.
    bytes: Vec<u8>,
}

/// Both tensors are `[seq_len, batch]`.
pub struct TokenBatch {
    pub ids: Tensor,
    /// The byte that follows each of `ids`.
    pub targets: Tensor,
}

impl TrainingText {
    pub fn built_in() -> Self {
        Self { bytes: include_bytes!("text.txt").to_vec() }
    }

    pub fn read(path: &Path) -> Result<Self> {
        read_bytes(path, MAX_MEBIBYTES).and_then(Self::decode).with_context(|| format!("--text {}", path.display()))
    }

    /// A file with a byte order mark becomes UTF-8 without one. Any other bytes are learnt as they are.
    fn decode(mut bytes: Vec<u8>) -> Result<Self> {
        if let Some((encoding, _)) = Encoding::for_bom(&bytes) {
            let (text, _) = encoding.decode_with_bom_removal(&bytes);
            bytes = text.into_owned().into_bytes();
        }
        ensure!(!bytes.trim_ascii().is_empty(), "the text is empty");
        ensure!(bytes.len() > 1, "the text is too short: it needs a byte to read and one to predict");
        Ok(Self { bytes })
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Tells this text from another, whatever their paths.
    pub fn describe(&self) -> String {
        format!("{} bytes with the checksum {:08x}", self.len(), crc32fast::hash(&self.bytes))
    }

    pub fn default_prompt(&self) -> &[u8] {
        &self.bytes[..self.len().min(DEFAULT_PROMPT_BYTES)]
    }

    pub fn random_offsets(&self, rng: &mut fastrand::Rng, count: usize) -> Vec<usize> {
        (0..count).map(|_| rng.usize(..self.len())).collect()
    }

    /// A batch with one window of `seq_len` bytes from each of `starts`. The text wraps around at its end.
    pub fn windows(&self, device: &Device, starts: &[usize], seq_len: usize) -> Result<TokenBatch> {
        let batch_size = starts.len();
        // This is `[seq_len + 1, batch]`, so the targets are the ids shifted by one row.
        let mut tokens = Vec::with_capacity((seq_len + 1) * batch_size);
        for position in 0..=seq_len {
            tokens.extend(starts.iter().map(|start| i32::from(self.bytes[(start + position) % self.len()])));
        }
        let shape = [seq_len, batch_size];
        Ok(TokenBatch {
            ids: Tensor::from_slice(device, &shape, &tokens[..seq_len * batch_size])?,
            targets: Tensor::from_slice(device, &shape, &tokens[batch_size..])?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::TrainingText;

    #[test]
    fn byte_order_marks_do_not_change_the_text() {
        let units = || "\u{feff}naïve 🙂".encode_utf16();
        for saved in [
            "\u{feff}naïve 🙂".as_bytes().to_vec(),
            units().flat_map(u16::to_le_bytes).collect(),
            units().flat_map(u16::to_be_bytes).collect(),
        ] {
            assert_eq!(TrainingText::decode(saved).unwrap().bytes, "naïve 🙂".as_bytes());
        }
    }
}
