//! The tokenised prompts of `generate`: that of `--prompt`, or those of `--prompts`.

use std::path::Path;

use anyhow::{Context, Result};
use ottava::comm::Settings;
use ottava::text::PromptFile;

pub enum Prompts<'a> {
    One(Vec<u32>),
    Many { path: &'a Path, file: PromptFile },
}

impl Prompts<'_> {
    pub fn count(&self) -> usize {
        match self {
            Self::One(_) => 1,
            Self::Many { file, .. } => file.line_numbers().len(),
        }
    }

    pub fn ids(&self, index: usize) -> Result<Vec<u32>> {
        match self {
            Self::One(ids) => Ok(ids.clone()),
            Self::Many { file, .. } => Ok(file.ids(index)?),
        }
    }

    /// Has an error about the prompt at `index` name its line.
    pub fn locate<T>(&self, index: usize, result: ottava::Result<T>) -> Result<T> {
        match self {
            Self::One(_) => Ok(result?),
            Self::Many { path, file } => {
                result.with_context(|| format!("{}: line {}", path.display(), file.line_numbers()[index]))
            }
        }
    }

    /// What processes compare, to check that they have the same prompts.
    pub fn settings(&self) -> Settings {
        let bytes: Vec<_> = match self {
            Self::One(ids) => ids.iter().flat_map(|id| id.to_le_bytes()).collect(),
            Self::Many { file, .. } => file.checksum().to_le_bytes().into(),
        };
        Settings::default().with_contents("the tokenised --prompt or --prompts", &bytes)
    }
}
