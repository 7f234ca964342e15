//! Python's types, on top of MiniJinja's values.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use indexmap::IndexMap;
use minijinja::value::{Enumerator, Object, ObjectRepr, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::budget::check_item_count;

pub type Result<T, E = Error> = std::result::Result<T, E>;
/// How MiniJinja stores a dict. Its other maps are namespaces, loops and macros.
pub type Dict = IndexMap<Value, Value>;

pub fn failure(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// The collections of Python, other than a list, that a template can tell from one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CollectionType {
    Tuple,
    Range,
    /// What `keys`, `values` and `items` of a dict return, with the type's name.
    View(&'static str),
    /// What `map`, `select` and the like return. It is true even if it is empty, and gives each item only once.
    Generator,
}

#[derive(Debug)]
pub struct Collection {
    kind: CollectionType,
    items: Vec<Value>,
    /// How many of a generator's items it has given.
    consumed: AtomicUsize,
}

impl Object for Collection {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.items.get(key.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.items.len())
    }

    fn is_true(self: &Arc<Self>) -> bool {
        self.kind == CollectionType::Generator || !self.items.is_empty()
    }
}

pub fn collection(kind: CollectionType, items: impl IntoIterator<Item = Value>) -> Value {
    Value::from_object(Collection { kind, items: items.into_iter().collect(), consumed: AtomicUsize::new(0) })
}

pub fn collection_type(value: &Value) -> Option<CollectionType> {
    Some(value.downcast_object_ref::<Collection>()?.kind)
}

/// Whether `value` is a list or a tuple.
pub fn is_sequence(value: &Value) -> bool {
    value.kind() == ValueKind::Seq && matches!(collection_type(value), None | Some(CollectionType::Tuple))
}

/// Whether Python's `len` takes `value`. Jinja's undefined value has a length of zero.
pub fn has_length(value: &Value) -> bool {
    match value.kind() {
        ValueKind::Undefined | ValueKind::String => true,
        ValueKind::Seq | ValueKind::Iterable => collection_type(value) != Some(CollectionType::Generator),
        _ => as_dict(value).is_some(),
    }
}

/// A tuple of `items` if `model` is one, and otherwise a list.
pub fn sequence_like(model: &Value, items: Vec<Value>) -> Value {
    match collection_type(model) {
        Some(CollectionType::Tuple) => collection(CollectionType::Tuple, items),
        _ => Value::from(items),
    }
}

pub fn as_dict(value: &Value) -> Option<&Dict> {
    value.downcast_object_ref()
}

/// The entries of a dict, as tuples.
pub fn dict_items(dict: &Dict) -> impl Iterator<Item = Value> {
    dict.iter().map(|(key, value)| collection(CollectionType::Tuple, [key.clone(), value.clone()]))
}

/// What a `for` loop over `value` would see.
pub fn iterate(value: &Value) -> Result<Vec<Value>> {
    take(value, usize::MAX)
}

/// The first `count` items of `value`.
pub fn take(value: &Value, count: usize) -> Result<Vec<Value>> {
    if let Some(generator) = value.downcast_object_ref::<Collection>()
        && generator.kind == CollectionType::Generator
    {
        let remaining = &generator.items[generator.consumed.load(Ordering::Relaxed)..];
        let items = &remaining[..count.min(remaining.len())];
        generator.consumed.fetch_add(items.len(), Ordering::Relaxed);
        return Ok(items.to_vec());
    }
    match value.try_iter() {
        Ok(items) if !value.is_none() => collect(items.take(count)),
        _ => Err(failure(format!("{} is not iterable", type_name(value)))),
    }
}

/// Stops as soon as there are more items than a list may have.
pub fn collect(items: impl Iterator<Item = impl Into<Value>>) -> Result<Vec<Value>> {
    let mut list = Vec::new();
    for item in items {
        list.push(item.into());
        check_item_count(list.len())?;
    }
    Ok(list)
}

/// An int, or a bool as 0 or 1.
pub fn as_integer(value: &Value) -> Option<i128> {
    let is_integer = value.is_integer() || value.kind() == ValueKind::Bool;
    if is_integer { i128::try_from(value.clone()).ok() } else { None }
}

/// Any number, or a bool as 0 or 1.
pub fn as_float(value: &Value) -> Option<f64> {
    as_integer(value).map(|integer| integer as f64).or_else(|| f64::try_from(value.clone()).ok())
}

pub fn expect_integer(value: &Value) -> Result<i128> {
    as_integer(value).ok_or_else(|| failure(format!("expected an int, not {}", type_name(value))))
}

/// An int that counts something. Python takes a negative one as zero.
pub fn expect_count(value: &Value) -> Result<usize> {
    Ok(expect_integer(value)?.clamp(0, usize::MAX as i128) as usize)
}

pub fn expect_str(value: &Value) -> Result<&str> {
    value.as_str().ok_or_else(|| failure(format!("expected a str, not {}", type_name(value))))
}

pub fn type_name(value: &Value) -> &'static str {
    match (value.kind(), collection_type(value)) {
        (_, Some(CollectionType::Tuple)) => "tuple",
        (_, Some(CollectionType::Range)) => "range",
        (_, Some(CollectionType::View(name))) => name,
        (_, Some(CollectionType::Generator)) => "generator",
        (ValueKind::Undefined, _) => "an undefined value",
        (ValueKind::None, _) => "None",
        (ValueKind::Bool, _) => "bool",
        (ValueKind::Number, _) if value.is_integer() => "int",
        (ValueKind::Number, _) => "float",
        (ValueKind::String, _) => "str",
        (ValueKind::Seq | ValueKind::Iterable, _) => "list",
        (ValueKind::Map, _) if as_dict(value).is_some() => "dict",
        _ => "a namespace, loop or function",
    }
}
