//! Python's `%` and `str.format`. MiniJinja formats the numbers, one field at a time.

use minijinja::value::{Rest, ValueKind};
use minijinja::{FormatStyle, Value, format_filter};

use super::budget::check_size;
use super::print;
use super::text::{Alignment, pad};
use super::value::{CollectionType, Result, as_float, collection_type, failure, iterate, type_name};

/// The limit on a field's width and on its precision.
const MAX_WIDTH: usize = 10_000;
/// Each field pays this much against the limit on size, since one that gives no text still takes time.
const FIELD_BYTES: usize = 32;

/// `template % arguments`.
pub fn percent(template: &str, arguments: &Value) -> Result<Value> {
    if collection_type(arguments) == Some(CollectionType::Tuple) {
        return printf(template, &iterate(arguments)?);
    }
    printf(template, std::slice::from_ref(arguments))
}

/// Jinja's filter `format`.
pub fn filter(template: &Value, arguments: Rest<Value>) -> Result<Value> {
    printf(&print::str(template)?, &arguments)
}

/// The text that is being formatted.
#[derive(Default)]
struct Output {
    text: String,
    /// The size of the fields' values before they were cut to a precision.
    field_bytes: usize,
}

impl Output {
    /// Appends `text`, cut and padded by `size`, which is a width with an optional precision, such as `8.3`.
    fn push_text(&mut self, text: &str, size: &str, fill: char, alignment: Alignment) -> Result<()> {
        let (width, precision) = size.split_once('.').map_or((size, None), |(width, rest)| (width, Some(rest)));
        let length = precision.map(parse_width).transpose()?.unwrap_or(usize::MAX);
        let field = pad(&text.chars().take(length).collect::<String>(), parse_width(width)?, fill, alignment)?;
        self.push_field(&field, text.len())
    }

    fn push_number(&mut self, style: FormatStyle, field: &str, number: Value) -> Result<()> {
        for digits in field.split(|character: char| !character.is_ascii_digit()) {
            parse_width(digits)?;
        }
        if !matches!(number.kind(), ValueKind::Number | ValueKind::Bool | ValueKind::String) {
            return Err(failure(format!("the format {field} does not take {}", type_name(&number))));
        }
        self.push_field(&format_filter(style, field, &[number])?, 0)
    }

    fn push_field(&mut self, field: &str, uncut_bytes: usize) -> Result<()> {
        self.text += field;
        self.field_bytes += FIELD_BYTES + uncut_bytes.max(field.len());
        check_size(self.field_bytes)
    }
}

fn parse_width(digits: &str) -> Result<usize> {
    match digits.parse() {
        _ if digits.is_empty() => Ok(0),
        Ok(width @ ..=MAX_WIDTH) => Ok(width),
        _ if digits.bytes().all(|byte| byte.is_ascii_digit()) => {
            Err(failure(format!("a format's width or precision is larger than the limit of {MAX_WIDTH}")))
        }
        _ => Err(failure(format!("{digits} in a format is not supported"))),
    }
}

fn argument(found: Option<Value>, name: &str) -> Result<Value> {
    found.ok_or_else(|| failure(format!("a format has no argument for its field {name}")))
}

fn lookup(arguments: Option<&Value>, name: &str) -> Result<Value> {
    argument(arguments.and_then(|named| named.as_object()?.get_value(&Value::from(name))), name)
}

fn printf(template: &str, arguments: &[Value]) -> Result<Value> {
    let incomplete = || failure("a format ends in the middle of a field");
    let mut positional = arguments.iter().cloned();
    let mut output = Output::default();
    let mut rest = template;
    while let Some((text, field)) = rest.split_once('%') {
        output.text += text;
        let (name, field) = match field.strip_prefix('(') {
            Some(named) => named.split_once(')').map(|(name, field)| (Some(name), field)).ok_or_else(incomplete)?,
            None => (None, field),
        };
        let end = field.find(|character: char| character.is_ascii_alphabetic() || character == '%');
        let (options, conversion_and_rest) = field.split_at(end.ok_or_else(incomplete)?);
        let conversion;
        (conversion, rest) = conversion_and_rest.split_at(1);
        if conversion == "%" {
            output.text.push('%');
            continue;
        }

        let mut value = match name {
            Some(name) => lookup(arguments.first(), name)?,
            None => argument(positional.next(), conversion)?,
        };
        if let "s" | "r" = conversion {
            let text = if conversion == "s" { print::str(&value)? } else { print::repr(&value)? };
            let alignment = if options.contains('-') { Alignment::Left } else { Alignment::Right };
            output.push_text(&text, options.trim_start_matches(['-', '+', ' ', '#', '0']), ' ', alignment)?;
        } else {
            if let ("d" | "i", false, Some(float)) = (conversion, value.is_integer(), as_float(&value)) {
                value = Value::from(float as i128);
            }
            output.push_number(FormatStyle::Printf, &format!("%{options}{conversion}"), value)?;
        }
    }
    if positional.any(|unused| unused.kind() != ValueKind::Map) {
        return Err(failure("a format has more arguments than fields"));
    }
    Ok(Value::from(output.text + rest))
}

/// `template.format(arguments)`.
pub fn method(template: &str, arguments: &[Value]) -> Result<Value> {
    let named = arguments.last().filter(|last| last.is_kwargs());
    let positional = &arguments[..arguments.len() - usize::from(named.is_some())];
    let mut unnumbered = positional.iter().cloned();
    let mut output = Output::default();
    let mut rest = template;
    while let Some(start) = rest.find(['{', '}']) {
        output.text += &rest[..start];
        let (brace, after_brace) = rest[start..].split_at(1);
        if let Some(after_pair) = after_brace.strip_prefix(brace) {
            output.text += brace;
            rest = after_pair;
            continue;
        }
        let field;
        (field, rest) = (after_brace.split_once('}').filter(|_| brace == "{"))
            .ok_or_else(|| failure(format!("a format has a single {brace}")))?;
        let (name, options) = field.split_once(':').unwrap_or((field, ""));
        let (name, conversion) = name.split_once('!').unwrap_or((name, ""));
        let value = match name.parse::<usize>() {
            _ if name.is_empty() => argument(unnumbered.next(), "{}")?,
            Ok(index) => argument(positional.get(index).cloned(), name)?,
            Err(_) if name.contains(['.', '[']) => {
                return Err(failure(format!("the field {{{name}}} is not supported")));
            }
            Err(_) => lookup(named, name)?,
        };
        match conversion {
            "r" => push_str_field(&mut output, &print::repr(&value)?, options)?,
            "s" => push_str_field(&mut output, &print::str(&value)?, options)?,
            "" if options.is_empty() || value.as_str().is_some() => {
                push_str_field(&mut output, &print::str(&value)?, options)?
            }
            // Without a letter for its type, MiniJinja would round a float to six digits.
            "" if value.is_integer() || options.ends_with(char::is_alphabetic) => {
                output.push_number(FormatStyle::StrFormat, &format!("{{:{options}}}"), value)?
            }
            _ => return Err(failure(format!("the field {{{field}}} is not supported for {}", type_name(&value)))),
        }
    }
    Ok(Value::from(output.text + rest))
}

/// `options` is `[[fill]alignment][width][.precision][s]`.
fn push_str_field(output: &mut Output, text: &str, options: &str) -> Result<()> {
    let options = options.strip_suffix('s').unwrap_or(options);
    let Some(index) = options.rfind(['<', '^', '>']) else {
        let fill = if options.starts_with('0') { '0' } else { ' ' };
        return output.push_text(text, options, fill, Alignment::Left);
    };
    let alignment = match &options[index..=index] {
        "<" => Alignment::Left,
        "^" => Alignment::Center,
        _ => Alignment::Right,
    };
    output.push_text(text, &options[index + 1..], options[..index].chars().next().unwrap_or(' '), alignment)
}
