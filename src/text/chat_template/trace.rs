//! Collects a template's output, and records which part of it each message and each `generation` block gave.
//!
//! The rewritten template reports here as it enters and leaves its loops. Text that a macro or a `set` block captures
//! counts for the place where it is printed in the end.

use std::collections::BTreeMap;
use std::ops::Range;

use minijinja::Value;

use super::value::as_dict;

/// What a template printed.
#[derive(Default)]
pub struct Rendering {
    pub text: String,
    /// For each message, what was printed while it was a loop's item. Blank stretches are left out.
    iterations: Vec<Vec<Range<usize>>>,
    generation_blocks: Vec<GenerationBlock>,
}

struct GenerationBlock {
    /// How much had been printed before it.
    start: usize,
    body: Value,
}

impl Rendering {
    /// The part of the text that the message at `index` gave, unless the template's loops do not show that.
    pub fn message_span(&self, index: usize) -> Option<Range<usize>> {
        match &self.iterations[index][..] {
            [span] => Some(span.clone()),
            _ => None,
        }
    }

    /// What follows the span of the message at `index`, or nothing if it has none.
    pub fn text_after_message(&self, index: usize) -> &str {
        self.message_span(index).map_or("", |span| &self.text[span.end..])
    }

    /// The parts of the text inside `generation` blocks, unless one was captured and so printed elsewhere.
    pub fn generation_spans(&self) -> Option<Vec<Range<usize>>> {
        let span_of = |GenerationBlock { start, body }: &GenerationBlock| {
            let body = body.as_str()?;
            self.text[*start..].starts_with(body).then(|| *start..start + body.len())
        };
        self.generation_blocks.iter().map(span_of).collect()
    }
}

/// A rendering that is under way.
#[derive(Default)]
pub struct Trace {
    rendering: Rendering,
    /// A message is known by its address, which slicing and filtering the list of messages keep.
    index_by_address: BTreeMap<usize, usize>,
    /// The loops that are running, from the outermost on. One whose item is no message is `None`.
    loops: Vec<Option<Iteration>>,
}

struct Iteration {
    message_index: usize,
    start: usize,
}

fn address(value: &Value) -> Option<usize> {
    as_dict(value).map(|dict| std::ptr::from_ref(dict).addr())
}

impl Trace {
    pub fn new(messages: &[Value]) -> Self {
        Self {
            rendering: Rendering { iterations: vec![Vec::new(); messages.len()], ..Rendering::default() },
            index_by_address: messages.iter().filter_map(address).zip(0..).collect(),
            loops: Vec::new(),
        }
    }

    pub fn print(&mut self, text: &str) {
        self.rendering.text += text;
    }

    pub fn enter_loop(&mut self) {
        self.loops.push(None);
    }

    pub fn start_iteration(&mut self, item: &Value) {
        self.leave_loop();
        let message_index = address(item).and_then(|address| self.index_by_address.get(&address));
        let start = self.rendering.text.len();
        self.loops.push(message_index.map(|&message_index| Iteration { message_index, start }));
    }

    pub fn leave_loop(&mut self) {
        let Rendering { text, iterations, .. } = &mut self.rendering;
        if let Some(Iteration { message_index, start }) = self.loops.pop().flatten()
            && !text[start..].trim_start().is_empty()
        {
            iterations[message_index].push(start..text.len());
        }
    }

    /// `body` is about to be printed.
    pub fn add_generation_block(&mut self, body: Value) {
        let start = self.rendering.text.len();
        self.rendering.generation_blocks.push(GenerationBlock { start, body });
    }

    pub fn finish(self) -> Rendering {
        self.rendering
    }
}
