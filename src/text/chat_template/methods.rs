//! Calls a method of a value. Those that would change a list or a dict do not exist, as in Jinja's sandbox.

use minijinja::value::{Rest, ValueKind};
use minijinja::{State, Value};

use super::arguments::bind;
use super::text;
use super::value::{CollectionType, Dict, Result, as_dict, collection, dict_items, failure, iterate, type_name};

pub const DICT_METHODS: [&str; 5] = ["copy", "get", "items", "keys", "values"];

pub fn call(state: &State, value: &Value, name: &str, arguments: Rest<Value>) -> Result<Value> {
    match (value.kind(), as_dict(value)) {
        (ValueKind::String, _) => text::call(value.as_str().expect("it is a string"), name, &arguments),
        (_, Some(dict)) if DICT_METHODS.contains(&name) => call_on_dict(dict, name, &arguments),
        (ValueKind::Seq, _) => call_on_list(value, name, &arguments),
        // This covers `loop.cycle`, and a macro that is stored under `name`.
        (ValueKind::Map, dict) if dict.is_none_or(|dict| dict.contains_key(&Value::from(name))) => {
            value.call_method(state, name, &arguments)
        }
        _ => Err(unsupported(type_name(value), name)),
    }
}

pub fn unsupported(type_name: &str, method: &str) -> minijinja::Error {
    failure(format!("the method {method} of {type_name} is not supported"))
}

fn call_on_dict(dict: &Dict, name: &str, arguments: &[Value]) -> Result<Value> {
    if name == "get" {
        let [key, default] = bind(arguments, ["key", "default"])?;
        return Ok(dict.get(&key).cloned().unwrap_or(default));
    }
    let [] = bind(arguments, [])?;
    Ok(match name {
        "items" => collection(CollectionType::View("dict_items"), dict_items(dict)),
        "keys" => collection(CollectionType::View("dict_keys"), dict.keys().cloned()),
        "values" => collection(CollectionType::View("dict_values"), dict.values().cloned()),
        _ => Value::from_object(dict.clone()),
    })
}

fn call_on_list(list: &Value, name: &str, arguments: &[Value]) -> Result<Value> {
    match name {
        "copy" => Ok(list.clone()),
        "count" => {
            let [wanted] = bind(arguments, ["value"])?;
            Ok(Value::from(iterate(list)?.iter().filter(|&item| *item == wanted).count()))
        }
        "index" => {
            let [wanted] = bind(arguments, ["value"])?;
            let index = iterate(list)?.iter().position(|item| *item == wanted);
            index.map(Value::from).ok_or_else(|| failure("index: the value is not in the list"))
        }
        _ => Err(unsupported(type_name(list), name)),
    }
}
