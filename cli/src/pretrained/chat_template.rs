//! Renders a model's Jinja chat template, as `apply_chat_template` of `transformers` does.

use std::path::Path;

use anyhow::{Context, Result};
use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};

use crate::text_file::{read_json, read_text};

const MAX_TEMPLATE_MEBIBYTES: u64 = 1;
/// Far more instructions than any real template runs, so that only an endless one is stopped.
const MAX_TEMPLATE_STEPS: u64 = 1_000_000;

/// The text that the model in `folder` reads when a user says `prompt`, up to where its answer begins.
pub fn render_chat(folder: &Path, system: Option<&str>, prompt: &str) -> Result<String> {
    let config_path = folder.join("tokenizer_config.json");
    let config = if config_path.exists() { read_json(&config_path)? } else { Value::Null };
    let template = find_template(folder, &config)?;

    let mut messages = Vec::new();
    if let Some(system) = system {
        messages.push(json!({ "role": "system", "content": system }));
    }
    messages.push(json!({ "role": "user", "content": prompt }));
    let mut variables = json!({ "messages": messages, "add_generation_prompt": true });
    // Templates refer to `bos_token` and the like. The config has each as a string, or as an object with a `content`.
    for (name, token) in config.as_object().into_iter().flatten() {
        if name.ends_with("_token") && !token.is_null() {
            variables[name] = token.get("content").unwrap_or(token).clone();
        }
    }
    environment().render_str(&template, variables).context("the chat template failed")
}

/// A file of its own takes precedence over the tokenizer's config, which holds one template or a list of named ones.
fn find_template(folder: &Path, config: &Value) -> Result<String> {
    let path = folder.join("chat_template.jinja");
    if path.exists() {
        return read_text(&path, MAX_TEMPLATE_MEBIBYTES);
    }
    let template = match &config["chat_template"] {
        Value::Array(entries) => {
            entries.iter().find(|entry| entry["name"] == "default").and_then(|entry| entry["template"].as_str())
        }
        template => template.as_str(),
    };
    Ok(template.context("--chat: the model has no chat template")?.to_owned())
}

/// Has the settings, the Python methods and the functions that templates written for `transformers` rely on.
fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_fuel(Some(MAX_TEMPLATE_STEPS));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).or_else(|cause| raise_exception(cause.to_string()))
    });
    environment
}

fn raise_exception(message: String) -> Result<String, minijinja::Error> {
    Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
}
