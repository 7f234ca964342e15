//! Parses and checks one line of JSONL.

use serde_json::{Map, Value};

use super::lines::LINE_LIMIT;
use crate::error::{Error, Result, error};
use crate::files::json_text::{NonFinite, replace_non_finite_numbers};
use crate::text::TOKENIZER;
use crate::text::chat_template::ASSISTANT;

/// A message needs one of these keys, or it says nothing.
const CONTENT_KEYS: [&str; 6] = ["content", "tool_calls", "function_call", "reasoning_content", "thinking", "tools"];
/// An error lists at most this many of a line's keys or roles.
const MAX_LISTED: usize = 8;

type Object = Map<String, Value>;

pub enum Record {
    Text(String),
    Completion { prompt: String, completion: String },
    Chat(ChatRecord),
}

pub struct ChatRecord {
    pub messages: Vec<Object>,
    /// The index of the completion's first message, if the line has a prompt and a completion.
    pub completion_start: Option<usize>,
    pub tools: Vec<Value>,
    /// Further variables for the template.
    pub variables: Object,
}

/// The caller adds the file and the line.
macro_rules! bad_line {
    ($($message:tt)+) => {
        error!(File, TOKENIZER, $($message)+)
    };
}

impl Record {
    pub fn parse(line: &str) -> Result<Self> {
        let mut object = match parse_json(line)? {
            Value::Object(object) => object,
            other => return Err(bad_line!("it is {}, not an object such as {{\"text\": \"...\"}}", type_name(&other))),
        };
        let keys = listed(object.keys().map(String::as_str));
        let [text, messages, prompt, completion] =
            ["text", "messages", "prompt", "completion"].map(|key| take(&mut object, key));

        match (text, messages, prompt, completion) {
            (Some(Value::String(text)), None, None, None) => Ok(Self::Text(text)),
            (Some(text), None, None, None) => Err(wrong_type("text", &text, "a string")),
            // Well-known chat datasets repeat the first question as a `prompt`.
            (None, Some(messages), _, None) => Self::chat(parse_messages("messages", messages)?, None, object),
            (None, None, Some(prompt), Some(completion)) => Self::completion(prompt, completion, object),
            (None, None, Some(_), None) => Err(bad_line!("it has a prompt, but its completion is missing or null")),
            (None, None, None, Some(_)) => Err(bad_line!("it has a completion, but its prompt is missing or null")),
            (None, None, None, None) => Err(bad_line!(
                "it needs \"messages\", \"prompt\" and \"completion\", or \"text\", with a value other than null; its \
                 keys are {keys}"
            )),
            _ => Err(bad_line!(
                "it mixes several formats; keep only \"messages\", or \"prompt\" and \"completion\", or \"text\", of \
                 its keys {keys}"
            )),
        }
    }

    fn completion(prompt: Value, completion: Value, other_keys: Object) -> Result<Self> {
        match (prompt, completion) {
            (Value::String(prompt), Value::String(completion)) => Ok(Self::Completion { prompt, completion }),
            (Value::String(_), completion) => Err(wrong_type("completion", &completion, "a string, as the prompt is")),
            (prompt @ Value::Array(_), completion) => {
                let mut messages = parse_messages("prompt", prompt)?;
                let completion_start = messages.len();
                messages.extend(parse_messages("completion", completion)?);
                if role(&messages[completion_start]) != ASSISTANT {
                    return Err(bad_line!("the completion must start with a message whose role is \"{ASSISTANT}\""));
                }
                Self::chat(messages, Some(completion_start), other_keys)
            }
            (prompt, _) => Err(wrong_type("prompt", &prompt, "a string or a list of messages")),
        }
    }

    fn chat(messages: Vec<Object>, completion_start: Option<usize>, mut other_keys: Object) -> Result<Self> {
        if !messages.iter().any(|message| role(message) == ASSISTANT) {
            let roles = listed(messages.iter().map(role));
            return Err(bad_line!("it has no {ASSISTANT} message to learn from; its roles are {roles}"));
        }
        let tools = match take(&mut other_keys, "tools") {
            // Tools differ in their keys, so tables of data keep them as JSON text.
            Some(Value::String(text)) if text.is_empty() => None,
            Some(Value::String(text)) => Some(parse_json(&text).map_err(|_| bad_line!("tools is text, but not JSON"))?),
            tools => tools,
        };
        let tools = match tools {
            None | Some(Value::Null) => Vec::new(),
            Some(Value::Array(tools)) if tools.iter().all(Value::is_object) => tools,
            Some(other) => return Err(wrong_type("tools", &other, "a list of objects")),
        };
        let variables = match take(&mut other_keys, "chat_template_kwargs") {
            None => Object::new(),
            Some(Value::Object(variables)) => variables,
            Some(other) => return Err(wrong_type("chat_template_kwargs", &other, "an object")),
        };
        Ok(Self::Chat(ChatRecord { messages, completion_start, tools, variables }))
    }
}

pub fn parse_json(text: &str) -> Result<Value> {
    LINE_LIMIT.check_value_count(TOKENIZER, text)?;
    serde_json::from_str(text).or_else(|_| {
        // pandas has `NaN` for a missing value.
        serde_json::from_str(&replace_non_finite_numbers(text, NonFinite::Null)).map_err(|cause| {
            // The parser's own line number is always 1.
            let message = cause.to_string();
            let reason = message.rsplit_once(" at line ").map_or(message.as_str(), |(reason, _)| reason);
            let advice = if cause.is_eof() { "; each example must be whole on one line" } else { "" };
            bad_line!("it is not JSON: {reason} at column {}{advice}", cause.column())
        })
    })
}

/// Returns at least one message. Errors call the list `key`.
fn parse_messages(key: &str, list: Value) -> Result<Vec<Object>> {
    let Value::Array(items) = list else { return Err(wrong_type(key, &list, "a list of messages")) };
    if items.is_empty() {
        return Err(bad_line!("{key} is an empty list, so it has no {ASSISTANT} message to learn from"));
    }
    let parse = |(item, number): (Value, usize)| parse_message(&format!("message {number} of {key}"), item);
    items.into_iter().zip(1..).map(parse).collect()
}

fn parse_message(name: &str, item: Value) -> Result<Object> {
    let Value::Object(message) = item else {
        return Err(wrong_type(name, &item, "an object with a role and a content"));
    };
    let get = |key: &str| message.get(key).filter(|value| !value.is_null());
    let missing = |key| bad_line!("{name} has no {key}; its keys are {}", listed(message.keys().map(String::as_str)));
    match get("role") {
        Some(Value::String(_)) => {}
        Some(role) => return Err(wrong_type(&format!("the role of {name}"), role, "a string")),
        None => return Err(missing("role")),
    }
    // In OpenAI's format, a weight of 0 leaves an answer out of the loss.
    if get("weight").is_some_and(|weight| weight.as_f64() != Some(1.0)) && role(&message) == ASSISTANT {
        return Err(bad_line!(
            "{name} has a weight other than 1; to leave answers out of the loss, put them in a \"prompt\" list, and \
             the rest in a \"completion\" list"
        ));
    }
    match get("content") {
        Some(Value::String(_) | Value::Array(_)) => {}
        // A tool may answer with any value.
        Some(_) if matches!(role(&message), "tool" | "ipython") => {}
        Some(content) => return Err(wrong_type(&format!("the content of {name}"), content, "a string or a list")),
        None if CONTENT_KEYS.into_iter().any(|key| get(key).is_some()) => {}
        None => return Err(missing("content")),
    }
    Ok(message)
}

fn role(message: &Object) -> &str {
    message.get("role").and_then(Value::as_str).unwrap_or_default()
}

/// A key that is null counts as missing, since tables of data give every line all the columns.
fn take(object: &mut Object, key: &str) -> Option<Value> {
    object.get_mut(key).map(Value::take).filter(|value| !value.is_null())
}

fn listed<'a>(names: impl Iterator<Item = &'a str>) -> String {
    format!("{:?}", names.take(MAX_LISTED).collect::<Vec<_>>())
}

fn wrong_type(name: &str, value: &Value, expected: &str) -> Error {
    bad_line!("{name} is {}, but must be {expected}", type_name(value))
}

pub fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    }
}
