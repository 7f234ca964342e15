//! A model's tokenizer and chat template.

use std::panic::{AssertUnwindSafe, catch_unwind, set_hook, take_hook};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};

use crate::text_file::{read_json, read_text};

const MAX_MEBIBYTES: u64 = 256;
const MAX_TEMPLATE_MEBIBYTES: u64 = 1;
/// Far more steps than any chat template takes, so that only an endless one runs out.
const TEMPLATE_STEPS: u64 = 1_000_000;

pub struct Tokenizer(pub tokenizers::Tokenizer);

/// The crate panics on some damaged files.
pub fn guarded<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    let hook = take_hook();
    set_hook(Box::new(|_| ()));
    let result = catch_unwind(AssertUnwindSafe(work));
    set_hook(hook);
    result.unwrap_or_else(|_| Err("it is damaged".into())).map_err(|cause| anyhow!("tokenizer.json: {cause}"))
}

impl Tokenizer {
    pub fn load(folder: &Path) -> Result<Self> {
        let text = read_text(&folder.join("tokenizer.json"), MAX_MEBIBYTES)?;
        guarded(|| {
            let mut tokenizer: tokenizers::Tokenizer = text.parse()?;
            tokenizer.with_padding(None).with_truncation(None)?;
            Ok(Self(tokenizer))
        })
    }

    pub fn encode(&self, text: &str, with_special_tokens: bool) -> Result<Vec<u32>> {
        guarded(|| Ok(self.0.encode_fast(text, with_special_tokens)?.get_ids().to_vec()))
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        guarded(|| self.0.decode(ids, true))
    }
}

/// What the model reads when a user says `prompt`.
pub fn chat(folder: &Path, system: Option<&str>, prompt: &str) -> Result<String> {
    let file = |name: &str| Some(folder.join(name)).filter(|path| path.exists());
    let config = file("tokenizer_config.json").map_or(Ok(Value::Null), |path| read_json(&path))?;
    let listed = config["chat_template"].as_array().and_then(|all| all.iter().find(|each| each["name"] == "default"));
    let inline = listed.map_or(&config["chat_template"], |each| &each["template"]).as_str().map(str::to_owned);
    let apart = file("chat_template.jinja").map(|path| read_text(&path, MAX_TEMPLATE_MEBIBYTES)).transpose()?;
    let template = apart.or(inline).context("--chat: the model has no chat template")?;

    let messages = system.map(|text| ("system", text)).into_iter().chain([("user", prompt)]);
    let messages: Vec<_> = messages.map(|(role, content)| json!({ "role": role, "content": content })).collect();
    let mut variables = json!({ "messages": messages, "add_generation_prompt": true });
    for (name, token) in
        config.as_object().into_iter().flatten().filter(|entry| entry.0.ends_with("_token") && !entry.1.is_null())
    {
        variables[name] = token.get("content").unwrap_or(token).clone();
    }
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_fuel(Some(TEMPLATE_STEPS));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    let refuse = |message: String| Err::<String, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message));
    environment.add_function("raise_exception", refuse);
    environment.add_function("strftime_now", move |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).or_else(|cause| refuse(cause.to_string()))
    });
    environment.render_str(&template, variables).context("the chat template failed")
}
