//! Python's operators.

use std::cmp::Ordering;

use minijinja::value::{Object, ObjectRepr, Rest, ValueKind};
use minijinja::{Error, Value};

use super::arguments::optional;
use super::budget::{check_item_count, check_size};
use super::value::{
    Dict, Result, as_dict, as_float, as_integer, collection_type, expect_count, expect_integer, expect_str, failure,
    has_length, is_sequence, iterate, sequence_like, type_name,
};
use super::{filters, format, methods, print};

/// A method that is named but not called, as in `schema.items`. It is defined and true, and cannot be printed.
#[derive(Debug)]
struct UncalledMethod;

impl Object for UncalledMethod {
    fn repr(self: &std::sync::Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}

fn unsupported_operands(left: &Value, symbol: &str, right: &Value) -> Error {
    failure(format!("{symbol} does not take {} and {}", type_name(left), type_name(right)))
}

/// `value.name`, which prefers a method to a key.
pub fn attribute(value: &Value, name: &str) -> Result<Value> {
    if value.is_undefined() {
        return Err(failure(format!("an undefined value has no attribute {name}")));
    }
    if as_dict(value).is_some() && methods::DICT_METHODS.contains(&name) {
        return Ok(Value::from_object(UncalledMethod));
    }
    value.get_attr(name)
}

/// `value[key]`.
pub fn item(value: &Value, key: &Value) -> Result<Value> {
    if value.is_undefined() {
        return Err(failure(format!("an undefined value has no item {}", print::str(key)?)));
    }
    match key.as_str() {
        Some(name) if as_dict(value).is_some_and(|dict| !dict.contains_key(key)) => attribute(value, name),
        _ => value.get_item(key),
    }
}

/// `value[start:stop:step]`.
pub fn slice(value: &Value, start: &Value, stop: &Value, step: &Value) -> Result<Value> {
    if let Some(text) = value.as_str() {
        let characters: Vec<char> = text.chars().collect();
        return Ok(Value::from(slice_items(&characters, start, stop, step)?.into_iter().collect::<String>()));
    }
    if value.kind() != ValueKind::Seq || !has_length(value) {
        return Err(failure(format!("{} cannot be sliced", type_name(value))));
    }
    Ok(sequence_like(value, slice_items(&iterate(value)?, start, stop, step)?))
}

fn slice_items<T: Clone>(items: &[T], start: &Value, stop: &Value, step: &Value) -> Result<Vec<T>> {
    let step = optional(step, expect_integer)?.unwrap_or(1);
    let stride = usize::try_from(step.unsigned_abs()).unwrap_or(usize::MAX);
    let length = items.len() as i128;
    // Going backwards, `start` is the last item to be taken and `stop` lies before the first.
    let shift = i128::from(step < 0);
    let boundary = |bound: &Value| {
        let index = optional(bound, expect_integer)?.map(|index| if index < 0 { index + length } else { index });
        Ok::<_, Error>(index.map(|index| index.saturating_add(shift).clamp(0, length) as usize))
    };
    let between = |low: Option<usize>, high: Option<usize>| {
        items.get(low.unwrap_or(0)..high.unwrap_or(items.len())).unwrap_or_default().iter()
    };
    match step.cmp(&0) {
        Ordering::Greater => Ok(between(boundary(start)?, boundary(stop)?).step_by(stride).cloned().collect()),
        Ordering::Less => Ok(between(boundary(stop)?, boundary(start)?).rev().step_by(stride).cloned().collect()),
        Ordering::Equal => Err(failure("the step of a slice cannot be zero")),
    }
}

pub fn dict_literal(keys_and_values: Vec<Value>) -> Value {
    let (entries, _) = keys_and_values.as_chunks();
    Value::from_object(entries.iter().cloned().map(|[key, value]| (key, value)).collect::<Dict>())
}

/// Passes on a value for an attribute of a namespace. Namespaces that held each other could form chains of any length.
pub fn store(value: Value) -> Result<Value> {
    fn is_plain_data(value: &Value) -> bool {
        match (value.kind(), as_dict(value)) {
            (_, Some(dict)) => dict.iter().all(|(key, item)| is_plain_data(key) && is_plain_data(item)),
            (ValueKind::Map, None) => false,
            (ValueKind::Seq | ValueKind::Iterable, _) => {
                value.try_iter().into_iter().flatten().all(|item| is_plain_data(&item))
            }
            _ => true,
        }
    }
    if !is_plain_data(&value) {
        return Err(failure("storing a namespace, a loop or a macro in a namespace is not supported"));
    }
    Ok(value)
}

/// `+` and `~`.
pub fn concatenate(left: &Value, symbol: &str, right: &Value) -> Result<Value> {
    if symbol == "~" {
        return Ok(Value::from(print::str(left)? + &print::str(right)?));
    }
    if let (Some(left_text), Some(right_text)) = (left.as_str(), right.as_str()) {
        // Jinja escapes a string that is added to one marked as safe.
        if left.is_safe() || right.is_safe() {
            let escaped = print::str(&filters::escape(left)?)? + &print::str(&filters::escape(right)?)?;
            return Ok(Value::from_safe_string(escaped));
        }
        return Ok(Value::from([left_text, right_text].concat()));
    }
    if is_sequence(left) && is_sequence(right) && collection_type(left) == collection_type(right) {
        return Ok(sequence_like(left, [iterate(left)?, iterate(right)?].concat()));
    }
    calculate(left, symbol, right)
}

/// The arithmetic operators. `neg` negates `left`.
pub fn calculate(left: &Value, symbol: &str, right: &Value) -> Result<Value> {
    let is_repeatable = |value: &Value| value.as_str().is_some() || is_sequence(value);
    match (symbol, left.as_str()) {
        ("%", Some(template)) => return format::percent(template, right),
        ("*", _) if is_repeatable(left) => return repeat(left, expect_count(right)?),
        ("*", _) if is_repeatable(right) => return repeat(right, expect_count(left)?),
        _ => {}
    }
    let (Some(a), Some(b)) = (as_float(left), as_float(right)) else {
        return Err(unsupported_operands(left, symbol, right));
    };
    if b == 0.0 && matches!(symbol, "/" | "//" | "%") {
        return Err(failure("division by zero"));
    }
    let has_float_result = symbol == "/" || (symbol == "**" && b < 0.0);
    match (as_integer(left), as_integer(right)) {
        (Some(a), Some(b)) if !has_float_result => {
            let result = calculate_integers(a, symbol, b);
            Ok(integer(result.ok_or_else(|| failure("an integer is larger than the limit of 128 bits"))?))
        }
        _ => Ok(Value::from(calculate_floats(a, symbol, b))),
    }
}

/// MiniJinja's filters take only integers of the smallest type that holds them.
pub fn integer(value: i128) -> Value {
    i64::try_from(value).map_or(Value::from(value), Value::from)
}

fn calculate_integers(a: i128, symbol: &str, b: i128) -> Option<i128> {
    // Python rounds a quotient down, where Rust rounds it towards zero.
    let rounds_up = || Some(a.checked_rem(b)? != 0 && (a < 0) != (b < 0));
    match symbol {
        "+" => a.checked_add(b),
        "-" => a.checked_sub(b),
        "*" => a.checked_mul(b),
        "//" => Some(a.checked_div(b)? - i128::from(rounds_up()?)),
        "%" => Some(a.checked_rem(b)? + b * i128::from(rounds_up()?)),
        "**" => a.checked_pow(b.try_into().ok()?),
        _ => a.checked_neg(),
    }
}

fn calculate_floats(a: f64, symbol: &str, b: f64) -> f64 {
    let remainder = || if a % b != 0.0 && (a < 0.0) != (b < 0.0) { a % b + b } else { (a % b).copysign(b) };
    match symbol {
        "+" => a + b,
        "-" => a - b,
        "*" => a * b,
        "/" => a / b,
        "//" => ((a - remainder()) / b).round(),
        "%" => remainder(),
        "**" => a.powf(b),
        _ => -a,
    }
}

fn repeat(value: &Value, count: usize) -> Result<Value> {
    if let Some(text) = value.as_str() {
        check_size(text.len().saturating_mul(count))?;
        return Ok(Value::from(text.repeat(count)));
    }
    let items = iterate(value)?;
    let length = items.len().saturating_mul(count);
    check_item_count(length)?;
    Ok(sequence_like(value, items.into_iter().cycle().take(length).collect()))
}

/// `a < b <= c`, where `links` has a symbol before each further operand.
pub fn compare_chain(first: &Value, links: Rest<Value>) -> Result<bool> {
    let mut left = first;
    for [symbol, right] in links.as_chunks().0 {
        if !compare(left, expect_str(symbol)?, right)? {
            return Ok(false);
        }
        left = right;
    }
    Ok(true)
}

pub fn compare(left: &Value, symbol: &str, right: &Value) -> Result<bool> {
    let order = || order(left, right).ok_or_else(|| unsupported_operands(left, symbol, right));
    Ok(match symbol {
        "==" => left == right && collection_type(left) == collection_type(right),
        "!=" => !compare(left, "==", right)?,
        "<" => order()?.is_lt(),
        "<=" => order()?.is_le(),
        ">" => order()?.is_gt(),
        ">=" => order()?.is_ge(),
        "not in" => !compare(left, "in", right)?,
        _ => match (right.as_str(), as_dict(right)) {
            (Some(text), _) => text.contains(left.as_str().ok_or_else(|| unsupported_operands(left, "in", right))?),
            (_, Some(dict)) => dict.contains_key(left),
            _ => iterate(right)?.contains(left),
        },
    })
}

/// `None` for types that Python does not order.
fn order(left: &Value, right: &Value) -> Option<Ordering> {
    match (left.kind(), right.kind()) {
        (ValueKind::String, ValueKind::String) | (ValueKind::Seq, ValueKind::Seq) => Some(left.cmp(right)),
        (ValueKind::Number, ValueKind::Number) => Some(left.cmp(right)),
        _ => as_float(left)?.partial_cmp(&as_float(right)?),
    }
}
