//! Finds the assistant's turns in a rendered chat, for templates that do not mark them.
//!
//! A turn runs from the end of its generation prompt to the end of what the template prints for its message. For most
//! templates, rendering the chat up to those two points gives prefixes of the whole text, whose lengths are the answer.
//!
//! Others print a turn differently once more follow: they drop its reasoning, move the system message, or end the chat
//! with a token of its own. For these, a turn is what the loop over the messages printed for it. That is checked by
//! rendering the chat again with other contents.

use std::ops::Range;

use minijinja::Value;

use super::chat::Chat;
use super::renderer::{Ending, Renderer};
use super::trace::Rendering;
use crate::error::{Error, Result, error};
use crate::text::TOKENIZER;

/// Stands in for a message's content. No real text starts with this character, which is for private use.
const PLACEHOLDER: &str = "\u{f8f1}";

pub struct TurnFinder<'a, 'r> {
    renderer: &'a mut Renderer<'r>,
    chat: &'a Chat,
    whole: &'a Rendering,
}

impl<'a, 'r> TurnFinder<'a, 'r> {
    /// `whole` is the rendering of `chat` without a generation prompt.
    pub fn new(renderer: &'a mut Renderer<'r>, chat: &'a Chat, whole: &'a Rendering) -> Self {
        Self { renderer, chat, whole }
    }

    /// The assistant's turns, without those that start past the offset `limit`.
    pub fn turns_before(&mut self, limit: usize) -> Result<Vec<Range<usize>>> {
        let chat = self.chat;
        let mut turns = Vec::new();
        for index in (0..chat.message_count()).filter(|&index| chat.is_assistant(index)) {
            let start = self.start(index)?;
            if start > limit {
                break;
            }
            turns.push(start..self.end(index, start)?);
        }
        Ok(turns)
    }

    /// Where the generation prompt of the message at `index` ends.
    pub fn start(&mut self, index: usize) -> Result<usize> {
        let text = &self.whole.text;
        let span = self.whole.message_span(index);
        // A template may refuse a part of a chat that it takes whole, such as an empty one.
        if index > 0
            && let Ok(prompt) = self.renderer.render(&self.chat.before(index), Ending::GenerationPrompt)
            && text.starts_with(&prompt.text)
            && span.as_ref().is_none_or(|span| prompt.text.len() >= span.start)
        {
            return Ok(prompt.text.len());
        }

        let span = span.ok_or_else(|| unclear(index, "starts"))?;
        let content_start = self.content_start(index)?.min(span.end);
        if content_start < span.start {
            return Err(unclear(index, "starts"));
        }
        let generation_prompt = self.generation_prompt(index, &text[span.start..content_start])?;
        if generation_prompt.trim().is_empty() {
            // The first iteration may also print a default system message.
            return Ok(if index == 0 { content_start } else { span.start });
        }

        // The turn may have only the start of the generation prompt, such as its role but not an opening `<think>`.
        let mut best_match = span.start..span.start;
        for start in (span.start..=content_start).filter(|&start| text.is_char_boundary(start)) {
            let matched = shared_start(generation_prompt.trim_start(), &text[start..span.end]);
            if matched.len() > best_match.len() {
                best_match = start..start + matched.len();
            }
        }
        let has_other_header = best_match.is_empty() && !text[span.start..content_start].trim().is_empty();
        if has_other_header { Err(unclear(index, "starts")) } else { Ok(best_match.end) }
    }

    /// Where the turn of the message at `index` ends, given where it starts.
    fn end(&mut self, index: usize, start: usize) -> Result<usize> {
        let text = &self.whole.text;
        let span = self.whole.message_span(index);
        let is_last = index + 1 == self.chat.message_count();
        let shorter = (!is_last).then(|| self.renderer.render(&self.chat.before(index + 1), Ending::Nothing));
        let as_last = shorter.as_ref().map_or(Some(self.whole), |shorter| shorter.as_ref().ok());
        let mut text_as_last = as_last.map_or("", |as_last| &as_last.text);
        let mut closing = as_last.map_or("", |as_last| as_last.text_after_message(index));

        // Some templates end every chat with a generation prompt, which belongs to no turn.
        let header = span.as_ref().map_or("", |span| &text[span.start..start]);
        if !closing.trim().is_empty() && header.ends_with(closing) {
            text_as_last = &text_as_last[..text_as_last.len() - closing.len()];
            closing = "";
        }

        let is_prefix = text.starts_with(text_as_last) && text_as_last.len() >= start;
        let prefix_end = is_prefix.then_some(text_as_last.len());
        // A prefix is too short if the template leaves the last turn open.
        if let Some(end) = prefix_end.filter(|&end| span.as_ref().is_none_or(|span| end >= span.end)) {
            return Ok(end);
        }

        let Some(span) = span.filter(|span| span.end >= start && self.is_assistants_alone(index, start..span.end))
        else {
            return prefix_end.ok_or_else(|| unclear(index, "ends"));
        };
        // A template may close each turn in the next iteration, and the last one after the loop.
        Ok(span.end + shared_start(closing, &text[span.end..]).len())
    }

    /// The first offset at which the text depends on the content of the message at `index`.
    fn content_start(&mut self, index: usize) -> Result<usize> {
        let changed = self.chat.with_content(PLACEHOLDER, |other| other == index);
        let changed = self.renderer.render(&changed, Ending::Nothing).map_err(|_| unclear(index, "starts"))?;
        Ok(common_prefix(&self.whole.text, &changed.text).len())
    }

    /// What `add_generation_prompt` adds in front of the message at `index`. `header` is what the message's span has
    /// before its content.
    fn generation_prompt(&mut self, index: usize, header: &str) -> Result<String> {
        let question = Value::from_iter([("role", "user"), ("content", PLACEHOLDER)]);
        // Templates need not take an empty chat.
        let chat = if index == 0 { self.chat.with_messages(vec![question]) } else { self.chat.before(index) };
        let mut render = |ending| self.renderer.render(&chat, ending).map_err(|_| unclear(index, "starts"));
        let with = render(Ending::GenerationPrompt)?.text;
        let without = render(Ending::Nothing)?;
        // Some templates add it unasked.
        let closing = without.text_after_message(chat.message_count() - 1);
        if with == without.text && header.ends_with(closing) {
            return Ok(closing.to_owned());
        }
        let without = without.text;
        let shared = if with.starts_with(&without) { &without } else { shared_start(&with, &without) };
        Ok(with[shared.len()..].to_owned())
    }

    /// Whether `turn`, which ends the span of the message at `index`, does not depend on what other roles say.
    fn is_assistants_alone(&mut self, index: usize, turn: Range<usize>) -> bool {
        let changed = self.chat.with_content(PLACEHOLDER, |other| !self.chat.is_assistant(other));
        let Ok(changed) = self.renderer.render(&changed, Ending::Nothing) else { return false };
        changed.message_span(index).is_some_and(|span| changed.text[span].ends_with(&self.whole.text[turn]))
    }
}

fn unclear(index: usize, boundary: &str) -> Error {
    error!(
        File,
        TOKENIZER,
        "the chat template does not show where the assistant's turn in message {} {boundary}; mark the assistant's \
         text in the template with {{% generation %}} and {{% endgeneration %}}",
        index + 1
    )
}

fn common_prefix<'a>(text: &'a str, other: &str) -> &'a str {
    let equal_characters = text.chars().zip(other.chars()).take_while(|(a, b)| a == b);
    &text[..equal_characters.map(|(character, _)| character.len_utf8()).sum()]
}

/// The start of `markup` that `text` starts with too, in whole tags and words: `<|user|>` and `<|end|>` share nothing.
fn shared_start<'a>(markup: &'a str, text: &str) -> &'a str {
    let shared = common_prefix(markup, text);
    if let Some(tag_start) = shared.rfind(['<', '['])
        && !shared[tag_start..].contains(['>', ']'])
        && markup[shared.len()..].contains(['>', ']'])
    {
        return &shared[..tag_start];
    }
    let ends_inside_word = markup[shared.len()..].starts_with(char::is_alphanumeric);
    if ends_inside_word { shared.trim_end_matches(char::is_alphanumeric) } else { shared }
}
