//! Jinja's filters on lists and dicts.

use std::cmp::Ordering;

use minijinja::value::{Kwargs, Rest, ValueKind};
use minijinja::{State, Value};

use super::arguments::{bind, bind_optional};
use super::budget::check_item_count;
use super::value::{
    CollectionType, Result, as_dict, collect, collection, dict_items, expect_count, expect_str, failure, has_length,
    iterate, type_name,
};
use super::{operators, print, text};

/// Makes one of MiniJinja's filters take what Python can iterate, and return a generator.
pub fn generator(filter: Value) -> impl Fn(&State, &Value, Rest<Value>) -> Result<Value> {
    move |state, value, arguments| {
        // Jinja's `map` and `select` skip anything that is false, such as None.
        let items = if value.is_true() { iterate(value)? } else { Vec::new() };
        let result = filter.call(state, &[&[Value::from(items)], &arguments[..]].concat())?;
        Ok(collection(CollectionType::Generator, collect(result.try_iter()?)?))
    }
}

/// Guards one of MiniJinja's filters that allocates by its first argument.
pub fn sized(filter: Value) -> Value {
    Value::from_function(move |state: &State, value: Value, arguments: Rest<Value>| {
        let [count, fill] = bind(&arguments, ["count", "fill_with"])?;
        check_item_count(expect_count(&count)?)?;
        filter.call(state, &[value, count, fill])
    })
}

/// Unlike `value.name`, this never reads a dict's key.
pub fn attr(value: &Value, name: &str) -> Result<Value> {
    let found = operators::attribute(value, name)?;
    Ok(if as_dict(value).is_some() && found.kind() != ValueKind::Plain { Value::UNDEFINED } else { found })
}

pub fn default(value: &Value, arguments: Rest<Value>) -> Result<Value> {
    let [default, replaces_false] = bind_optional(&arguments, ["default_value", "boolean"])?;
    let is_replaced = value.is_undefined() || (replaces_false.is_some_and(|flag| flag.is_true()) && !value.is_true());
    Ok(if is_replaced { default.unwrap_or(Value::from("")) } else { value.clone() })
}

pub fn length(value: &Value) -> Result<usize> {
    if !has_length(value) {
        return Err(failure(format!("{} has no length", type_name(value))));
    }
    Ok(value.len().unwrap_or(0))
}

pub fn items(value: &Value) -> Result<Value> {
    match as_dict(value) {
        Some(dict) => Ok(collection(CollectionType::Generator, dict_items(dict))),
        None if value.is_undefined() => Ok(collection(CollectionType::Generator, [])),
        None => Err(failure(format!("items takes a dict, not {}", type_name(value)))),
    }
}

pub fn last(value: &Value) -> Result<Value> {
    match value.as_str() {
        Some(text) => Ok(text.chars().next_back().map(Value::from).unwrap_or_default()),
        None => Ok(iterate(value)?.pop().unwrap_or_default()),
    }
}

pub fn reverse(value: &Value) -> Result<Value> {
    match value.as_str() {
        Some(text) => Ok(Value::from(text.chars().rev().collect::<String>())),
        None => Ok(collection(CollectionType::Generator, iterate(value)?.into_iter().rev())),
    }
}

pub fn join(value: &Value, arguments: Rest<Value>) -> Result<String> {
    let [separator, attribute] = bind_optional(&arguments, ["d", "attribute"])?;
    let attribute = attribute.unwrap_or(Value::from(()));
    let parts =
        iterate(value)?.iter().map(|item| print::str(&follow(item, &attribute)?)).collect::<Result<Vec<_>>>()?;
    text::join(&parts, &print::str(&separator.unwrap_or_default())?)
}

pub fn sum(state: &State, value: &Value, arguments: Rest<Value>) -> Result<Value> {
    let [attribute, start] = bind(&arguments, ["attribute", "start"])?;
    let mut total = if start.is_none() { Value::from(0) } else { start };
    for item in iterate(value)? {
        // Lists can be summed too, so each addition has to pay.
        total = state.apply_filter("__concatenate", &[total, Value::from("+"), follow(&item, &attribute)?])?;
    }
    Ok(total)
}

pub fn sort(value: &Value, arguments: Rest<Value>) -> Result<Vec<Value>> {
    let [reverse, case_sensitive, attribute] = bind(&arguments, ["reverse", "case_sensitive", "attribute"])?;
    let attributes = match attribute.as_str() {
        Some(list) => collect(list.split(','))?,
        None => vec![attribute],
    };
    let key = |item: &Value| attributes.iter().map(|attribute| sort_key(item, attribute, &case_sensitive)).collect();
    sorted(iterate(value)?, key, reverse.is_true())
}

pub fn dictsort(value: &Value, arguments: Rest<Value>) -> Result<Vec<Value>> {
    let [case_sensitive, by, reverse] = bind(&arguments, ["case_sensitive", "by", "reverse"])?;
    let index = Value::from(usize::from(by.as_str() == Some("value")));
    sorted(iterate(&items(value)?)?, |entry| sort_key(entry, &index, &case_sensitive), reverse.is_true())
}

pub fn groupby(value: &Value, attribute: Option<&str>, options: Kwargs) -> Result<Value> {
    minijinja::filters::groupby(Value::from(iterate(value)?), attribute, options)
}

/// The filter `min` for [`Ordering::Less`], and `max` for [`Ordering::Greater`]. Of equal items the first wins.
pub fn extreme(wanted: Ordering) -> impl Fn(&Value, Rest<Value>) -> Result<Value> {
    move |value, arguments| {
        let [case_sensitive, attribute] = bind(&arguments, ["case_sensitive", "attribute"])?;
        let items = sorted(iterate(value)?, |item| sort_key(item, &attribute, &case_sensitive), wanted.is_gt())?;
        Ok(items.into_iter().next().unwrap_or_default())
    }
}

/// A stable sort, in either direction.
pub fn sorted(items: Vec<Value>, key: impl Fn(&Value) -> Result<Value>, is_descending: bool) -> Result<Vec<Value>> {
    let mut keyed = items.into_iter().map(|item| Ok((key(&item)?, item))).collect::<Result<Vec<_>>>()?;
    keyed.sort_by(|(a, _), (b, _)| if is_descending { b.cmp(a) } else { a.cmp(b) });
    Ok(keyed.into_iter().map(|(_, item)| item).collect())
}

fn sort_key(item: &Value, attribute: &Value, case_sensitive: &Value) -> Result<Value> {
    let key = follow(item, attribute)?;
    Ok(key.as_str().filter(|_| !case_sensitive.is_true()).map(|text| Value::from(text.to_lowercase())).unwrap_or(key))
}

/// Looks up a filter's argument `attribute` in `item`. That is None, an index, or a path such as `tools.0.name`.
fn follow(item: &Value, attribute: &Value) -> Result<Value> {
    match attribute.kind() {
        ValueKind::None => Ok(item.clone()),
        ValueKind::Number => operators::item(item, attribute),
        _ => expect_str(attribute)?.split('.').try_fold(item.clone(), |value, part| {
            operators::item(&value, &part.parse::<usize>().map_or(Value::from(part), Value::from))
        }),
    }
}
