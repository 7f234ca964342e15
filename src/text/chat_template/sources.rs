//! Finds a model's chat templates, which four places can hold.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::error::{Result, ensure, error};
use crate::files::text::{read_text, with_line_feeds};
use crate::files::{file_error, regular_file_size};
use crate::text::tokenizer::ConfigFile;

const MAX_TEMPLATE_MEBIBYTES: u64 = 1;
const DEFAULT_NAME: &str = "default";
/// The template of this name is for chats that have tools.
const TOOL_USE_NAME: &str = "tool_use";

/// The text of a model's templates, by their names.
pub struct TemplateSources {
    folder: PathBuf,
    by_name: BTreeMap<String, String>,
}

/// The key `chat_template` of a config.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template, or a list of objects with a `name` and a `template`")]
enum ConfigTemplates {
    One(String),
    List(Vec<NamedTemplate>),
    ByName(BTreeMap<String, String>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl TemplateSources {
    /// Fails if the model in `folder` has none. Template files take precedence over `tokenizer_config`.
    pub fn read(folder: &Path, tokenizer_config: &ConfigFile) -> Result<Self> {
        let mut by_name = read_template_files(folder)?;
        if by_name.is_empty() {
            by_name = read_config_templates(tokenizer_config)?;
        }
        if by_name.is_empty() {
            // In `transformers` only processors read this file.
            by_name = read_config_templates(&ConfigFile::read(&folder.join("chat_template.json"))?)?;
        }
        ensure!(!by_name.is_empty(), File, folder.display(), "the model has no chat template");
        Ok(Self { folder: folder.to_owned(), by_name })
    }

    /// The name of the template to use.
    pub fn choose(&self, has_tools: bool) -> &'static str {
        if has_tools && self.by_name.contains_key(TOOL_USE_NAME) { TOOL_USE_NAME } else { DEFAULT_NAME }
    }

    pub fn source(&self, name: &str) -> Result<String> {
        let folder = self.folder.display();
        let Some(source) = self.by_name.get(name) else {
            let names = self.by_name.keys();
            return Err(error!(File, folder, "the model has no chat template called {name}, only {names:?}"));
        };
        ensure!(
            source.len() as u64 <= MAX_TEMPLATE_MEBIBYTES << 20,
            File,
            folder,
            "the chat template is larger than the limit of {MAX_TEMPLATE_MEBIBYTES} MiB"
        );
        Ok(with_line_feeds(source))
    }
}

/// Reads `chat_template.jinja` and `additional_chat_templates/NAME.jinja`. Only those that can be used get their text.
fn read_template_files(folder: &Path) -> Result<BTreeMap<String, String>> {
    let mut paths = BTreeMap::new();
    let main_path = folder.join("chat_template.jinja");
    if main_path.exists() {
        paths.insert(DEFAULT_NAME.to_owned(), main_path);
    }
    let additional_folder = folder.join("additional_chat_templates");
    if additional_folder.is_dir() {
        for entry in additional_folder.read_dir().map_err(file_error(&additional_folder))? {
            let entry = entry.map_err(file_error(&additional_folder))?;
            if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".jinja") {
                paths.insert(name.to_owned(), entry.path());
            }
        }
    }

    let mut templates = BTreeMap::new();
    for (name, path) in paths {
        let mut source = String::new();
        if name == DEFAULT_NAME || name == TOOL_USE_NAME {
            regular_file_size(&path)?;
            source = read_text(&path, MAX_TEMPLATE_MEBIBYTES)?;
        }
        templates.insert(name, source);
    }
    Ok(templates)
}

fn read_config_templates(config: &ConfigFile) -> Result<BTreeMap<String, String>> {
    Ok(match config.get("chat_template")? {
        None => BTreeMap::new(),
        Some(ConfigTemplates::One(template)) => BTreeMap::from([(DEFAULT_NAME.to_owned(), template)]),
        Some(ConfigTemplates::List(entries)) => entries.into_iter().map(|entry| (entry.name, entry.template)).collect(),
        Some(ConfigTemplates::ByName(templates)) => templates,
    })
}
