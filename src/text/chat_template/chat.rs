//! What a template is given: messages, tools and further variables.

use minijinja::Value;
use serde_json::{Map, Value as Json};

use super::value::{Dict, as_dict};

/// The role of the messages that the model writes.
pub const ASSISTANT: &str = "assistant";
/// The names under which a message may hold its reasoning, from the standard one on.
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// One turn of a chat, for [`Tokenizer::encode_chat`](crate::text::Tokenizer::encode_chat).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    role: String,
    content: String,
}

impl Message {
    /// Most templates know the roles `system`, `user` and `assistant`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }

    pub(in crate::text) fn to_json(&self) -> Map<String, Json> {
        Map::from_iter([
            ("role".to_owned(), self.role.as_str().into()),
            ("content".to_owned(), self.content.as_str().into()),
        ])
    }
}

/// Cloning one does not copy its text.
#[derive(Clone)]
pub struct Chat {
    pub(super) messages: Vec<Value>,
    pub(super) tools: Option<Value>,
    pub(super) variables: Dict,
}

impl Chat {
    /// An empty list of `tools` is passed as none, since some templates announce even an empty one.
    pub fn new(messages: &[Map<String, Json>], tools: &[Json], variables: &Map<String, Json>) -> Self {
        Self {
            messages: messages.iter().map(convert_message).collect(),
            tools: (!tools.is_empty()).then(|| tools.iter().map(convert).collect()),
            variables: convert_object(variables),
        }
    }

    pub fn is_assistant(&self, index: usize) -> bool {
        self.messages[index].get_attr("role").is_ok_and(|role| role.as_str() == Some(ASSISTANT))
    }

    pub fn message_count(&self) -> usize {
        self.messages.len()
    }

    /// The same chat up to, but not including, the message at `end`.
    pub(super) fn before(&self, end: usize) -> Self {
        self.with_messages(self.messages[..end].to_vec())
    }

    pub(super) fn with_messages(&self, messages: Vec<Value>) -> Self {
        Self { messages, tools: self.tools.clone(), variables: self.variables.clone() }
    }

    /// The same chat with `text` as the content of the messages at the indices that `is_replaced` picks.
    pub(super) fn with_content(&self, text: &str, is_replaced: impl Fn(usize) -> bool) -> Self {
        let mut chat = self.clone();
        for (_, message) in chat.messages.iter_mut().enumerate().filter(|(index, _)| is_replaced(*index)) {
            let mut entries = as_dict(message).expect("a message is a dict").clone();
            let has_parts = entries.get(&Value::from("content")).is_some_and(|content| content.as_object().is_some());
            let parts = || Value::from(vec![Value::from_iter([("type", "text"), ("text", text)])]);
            entries.insert("content".into(), if has_parts { parts() } else { text.into() });
            *message = Value::from_object(entries);
        }
        chat
    }
}

/// As `transformers` does, this drops null keys, and copies the reasoning to the names that templates read.
fn convert_message(message: &Map<String, Json>) -> Value {
    let reasoning = REASONING_KEYS.iter().find_map(|&key| message.get(key).filter(|value| !value.is_null()));
    let mut entries = Dict::new();
    entries.extend(reasoning.map(|reasoning| ("thinking".into(), convert(reasoning))));
    entries.extend(convert_object(message).into_iter().filter(|(_, value)| !value.is_none()));
    entries.extend(reasoning.map(|reasoning| ("reasoning_content".into(), convert(reasoning))));
    Value::from_object(entries)
}

fn convert_object(object: &Map<String, Json>) -> Dict {
    object.iter().map(|(key, value)| (key.as_str().into(), convert(value))).collect()
}

fn convert(json: &Json) -> Value {
    match json {
        Json::Null => Value::from(()),
        Json::Bool(flag) => Value::from(*flag),
        Json::Number(number) => number.as_i128().map_or_else(|| Value::from(number.as_f64()), Value::from),
        Json::String(text) => Value::from(text.as_str()),
        Json::Array(items) => items.iter().map(convert).collect(),
        Json::Object(object) => Value::from_object(convert_object(object)),
    }
}
