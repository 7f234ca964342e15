//! The text to train on.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs::Encoding;
use ottava::{Device, Tensor};

use crate::text_file::read_bytes;

const MAX_MEBIBYTES: u64 = 1024;

/// At least two bytes.
pub struct Text(Vec<u8>);

impl Text {
    pub fn built_in() -> Self {
        Self(include_bytes!("text.txt").to_vec())
    }

    pub fn read(path: &Path) -> Result<Self> {
        read_bytes(path, MAX_MEBIBYTES).and_then(Self::decode).with_context(|| format!("--text {}", path.display()))
    }

    /// A byte order mark is dropped, and UTF-16 with one becomes UTF-8. Any other bytes are learnt as they are.
    fn decode(bytes: Vec<u8>) -> Result<Self> {
        let bytes = Encoding::for_bom(&bytes)
            .map(|(encoding, _)| encoding.decode(&bytes).0.as_bytes().to_vec())
            .unwrap_or(bytes);
        ensure!(!bytes.trim_ascii().is_empty(), "the text is empty");
        ensure!(bytes.len() > 1, "the text is too short: it needs a byte to read and one to predict");
        Ok(Self(bytes))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The first few bytes, as a prompt.
    pub fn opening(&self) -> &[u8] {
        &self.0[..self.0.len().min(16)]
    }

    /// The `own` windows of `[length, windows]` bytes from random places, and the bytes that follow them. The text wraps around.
    pub fn batch(
        &self,
        device: &Device,
        random: &mut fastrand::Rng,
        length: usize,
        windows: usize,
        own: Range<usize>,
    ) -> Result<(Tensor, Tensor)> {
        let starts: Vec<_> = (0..windows).map(|_| random.usize(..self.len())).collect();
        let windows = own.len();
        let starts = &starts[own];
        let bytes: Vec<_> = (0..=length)
            .flat_map(|position| starts.iter().map(move |start| i32::from(self.0[(start + position) % self.len()])))
            .collect();
        let tensor = |bytes| Tensor::from_slice(device, &[length, windows], bytes);
        Ok((tensor(&bytes[..length * windows])?, tensor(&bytes[windows..])?))
    }
}

#[cfg(test)]
mod tests {
    use super::Text;

    #[test]
    fn byte_order_marks_do_not_change_the_text() {
        let units = || "\u{feff}naïve 🙂".encode_utf16();
        for saved in [
            "\u{feff}naïve 🙂".as_bytes().to_vec(),
            units().flat_map(u16::to_le_bytes).collect(),
            units().flat_map(u16::to_be_bytes).collect(),
        ] {
            assert_eq!(Text::decode(saved).unwrap().0, "naïve 🙂".as_bytes());
        }
    }
}
