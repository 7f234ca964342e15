//! Renders a model's Jinja chat template, as `apply_chat_template` of `transformers` does.
//!
//! MiniJinja parses the template and runs its control flow. Its values behave like Rust's, though, and nothing limits
//! their size. So [`rewrite`] turns every operation into a call of a filter, and those filters follow Python and draw
//! on a [`budget`].

mod arguments;
mod budget;
mod collections;
mod environment;
mod filters;
mod format;
mod functions;
mod methods;
mod operators;
mod print;
mod rewrite;
mod syntax;
mod text;
mod value;

use std::collections::BTreeMap;
use std::path::Path;
use std::thread;

use anyhow::{Context, Result, anyhow, bail, ensure};
use minijinja::{ErrorKind, Value, context};
use serde::Deserialize;

use super::panics::catch_panic;
use super::tokenizer::ConfigFile;
use crate::text_file::{read_text, with_line_feeds};

const MAX_TEMPLATE_MEBIBYTES: u64 = 1;
const DEFAULT_NAME: &str = "default";
/// MiniJinja recurses as deep as a template nests. This holds the most that [`syntax`] allows, in a debug build.
const STACK_BYTES: usize = 64 << 20;

pub struct Message<'a> {
    pub role: &'a str,
    pub content: &'a str,
}

pub struct ChatTemplate {
    source: String,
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

impl ChatTemplate {
    /// Finds the default template of the model in `folder`. Template files take precedence over `tokenizer_config`.
    pub fn load(folder: &Path, tokenizer_config: &ConfigFile) -> Result<Self> {
        let mut templates = read_template_files(folder)?;
        if templates.is_empty() {
            templates = read_config_templates(tokenizer_config)?;
        }
        if templates.is_empty() {
            // In `transformers` only processors read this file.
            templates = read_config_templates(&ConfigFile::read(&folder.join("chat_template.json"))?)?;
        }
        ensure!(!templates.is_empty(), "the model has no chat template");
        let Some(source) = templates.remove(DEFAULT_NAME) else {
            bail!("the model has no chat template called {DEFAULT_NAME}, only {:?}", templates.keys());
        };
        ensure!(
            source.len() as u64 <= MAX_TEMPLATE_MEBIBYTES << 20,
            "the chat template is larger than the limit of {MAX_TEMPLATE_MEBIBYTES} MiB"
        );
        Ok(Self { source: with_line_feeds(&source) })
    }

    /// The text that the model reads after `messages`, up to where its answer begins. `special_tokens` has the text of
    /// `bos_token` and the like.
    pub fn render(&self, messages: &[Message<'_>], special_tokens: &BTreeMap<String, String>) -> Result<String> {
        let as_dict = |message: &Message<'_>| Value::from_iter([("role", message.role), ("content", message.content)]);
        let variables = context! {
            messages => Value::from_iter(messages.iter().map(as_dict)),
            tools => (),
            documents => (),
            add_generation_prompt => true,
            ..Value::from_serialize(special_tokens)
        };
        let render = || {
            let rewritten = rewrite::rewrite(&self.source)?;
            let prompt = environment::new().render_str(&rewritten, variables)?;
            budget::check_size(prompt.len())?;
            Ok(prompt)
        };
        let outcome = thread::scope(|scope| {
            let renderer = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, || catch_panic(render));
            anyhow::Ok(renderer.context("cannot start a thread for the chat template")?.join().ok().flatten())
        })?;
        let prompt =
            outcome.context("the chat template failed: the template engine cannot run it")?.map_err(describe)?;
        ensure!(!prompt.is_empty(), "the chat template gave no text");
        Ok(prompt)
    }
}

/// Reads `chat_template.jinja` and `additional_chat_templates/NAME.jinja`. Only the default one gets its text.
fn read_template_files(folder: &Path) -> Result<BTreeMap<String, String>> {
    let mut paths = BTreeMap::new();
    let main_path = folder.join("chat_template.jinja");
    if main_path.exists() {
        paths.insert(DEFAULT_NAME.to_owned(), main_path);
    }
    let additional_folder = folder.join("additional_chat_templates");
    if additional_folder.is_dir() {
        for entry in additional_folder.read_dir().with_context(|| additional_folder.display().to_string())? {
            let entry = entry?;
            if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".jinja") {
                paths.insert(name.to_owned(), entry.path());
            }
        }
    }

    let mut templates = BTreeMap::new();
    for (name, path) in paths {
        let source = if name == DEFAULT_NAME { read_text(&path, MAX_TEMPLATE_MEBIBYTES)? } else { String::new() };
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

/// MiniJinja's own message would quote the rewritten template.
fn describe(error: minijinja::Error) -> anyhow::Error {
    let place = error.line().map(|line| format!(" in line {line}")).unwrap_or_default();
    let cause = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => format!("it takes more than the limit of {} steps", budget::MAX_STEPS),
        (ErrorKind::InvalidOperation, Some(detail)) => detail.to_owned(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    anyhow!("the chat template failed{place}: {cause}")
}
