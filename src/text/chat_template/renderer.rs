//! Compiles a model's templates once, and renders any number of chats with them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::{io, mem, panic, thread};

use minijinja::{Environment, ErrorKind, Value};

use super::budget::{self, Budget};
use super::chat::Chat;
use super::environment;
use super::rewrite::rewrite;
use super::sources::TemplateSources;
use super::trace::{Rendering, Trace};
use super::value::Dict;
use crate::error::{Error, Result, ensure, error};
use crate::sync::lock;
use crate::text::TOKENIZER;
use crate::text::panics::catch_panic;

/// MiniJinja recurses as deep as a template nests. This holds the most that `syntax` allows, in a debug build.
const STACK_BYTES: usize = 64 << 20;

/// Runs `work` on a thread whose stack is large enough for a [`Renderer`].
pub fn on_large_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let worker = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        let worker = worker
            .map_err(|cause| error!(Memory, TOKENIZER, "cannot start a thread for the chat template: {cause}"))?;
        worker.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

/// What follows a chat's last message.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Nothing,
    /// The text after which the assistant's answer begins.
    GenerationPrompt,
}

/// It must be made and used [`on_large_stack`].
pub struct Renderer<'a> {
    sources: &'a TemplateSources,
    /// The text of `bos_token` and the like.
    special_tokens: Dict,
    environment: Environment<'static>,
    /// The names of the templates that `environment` has, and whether each has `generation` blocks.
    compiled: BTreeMap<&'static str, bool>,
    budget: Arc<Mutex<Budget>>,
    trace: Arc<Mutex<Trace>>,
}

impl<'a> Renderer<'a> {
    pub fn new(sources: &'a TemplateSources, special_tokens: &BTreeMap<String, String>) -> Self {
        let budget = Arc::default();
        let trace = Arc::default();
        Self {
            sources,
            special_tokens: special_tokens.iter().map(|(name, text)| (name.into(), text.into())).collect(),
            environment: environment::new(&budget, &trace),
            compiled: BTreeMap::new(),
            budget,
            trace,
        }
    }

    /// Whether the template for `chat` marks the assistant's text itself.
    pub fn has_generation_blocks(&mut self, chat: &Chat) -> Result<bool> {
        let name = self.compile(chat)?;
        Ok(self.compiled[name])
    }

    pub fn render(&mut self, chat: &Chat, ending: Ending) -> Result<Rendering> {
        let name = self.compile(chat)?;
        let mut variables = self.special_tokens.clone();
        variables.insert("documents".into(), Value::from(()));
        variables.extend(chat.variables.clone());
        variables.insert("messages".into(), Value::from(chat.messages.clone()));
        variables.insert("tools".into(), Value::from(chat.tools.clone()));
        variables.insert("add_generation_prompt".into(), Value::from(ending == Ending::GenerationPrompt));

        *lock(&self.budget) = Budget::default();
        *lock(&self.trace) = Trace::new(&chat.messages);
        let rendering = guarded(|| {
            let template = self.environment.get_template(name)?;
            template.render_captured_to(Value::from_object(variables), TraceWriter(&self.trace))?;
            let rendering = mem::take(&mut *lock(&self.trace)).finish();
            budget::check_size(rendering.text.len())?;
            Ok(rendering)
        })?;
        ensure!(!rendering.text.is_empty(), File, TOKENIZER, "the chat template gave no text");
        Ok(rendering)
    }

    /// Compiles the template for `chat` if it is the first to need that one. Returns the template's name.
    fn compile(&mut self, chat: &Chat) -> Result<&'static str> {
        let name = self.sources.choose(chat.tools.is_some());
        if !self.compiled.contains_key(name) {
            let source = self.sources.source(name)?;
            let has_generation_blocks = guarded(|| {
                let rewritten = rewrite(&source)?;
                self.environment.add_template_owned(name, rewritten.source)?;
                Ok(rewritten.has_generation_blocks)
            })?;
            self.compiled.insert(name, has_generation_blocks);
        }
        Ok(name)
    }
}

struct TraceWriter<'a>(&'a Mutex<Trace>);

impl io::Write for TraceWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        lock(self.0).print(str::from_utf8(bytes).map_err(io::Error::other)?);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Calls into MiniJinja, which panics on some templates.
fn guarded<T>(work: impl FnOnce() -> Result<T, minijinja::Error>) -> Result<T> {
    let panicked = || error!(File, TOKENIZER, "the chat template failed: the template engine cannot run it");
    catch_panic(work).ok_or_else(panicked)?.map_err(describe)
}

/// MiniJinja's own message would quote the rewritten template.
fn describe(error: minijinja::Error) -> Error {
    let place = error.line().map(|line| format!(" in line {line}")).unwrap_or_default();
    let cause = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => format!("it takes more than the limit of {} steps", budget::MAX_STEPS),
        (ErrorKind::InvalidOperation, Some(detail)) => detail.to_owned(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    error!(File, TOKENIZER, "the chat template failed{place}: {cause}")
}
