//! Matches a call's arguments to parameters as Python does: each may be given by position or by name.

use minijinja::Value;

use super::value::{Result, failure};

/// Returns the argument for each of `names`. One that is missing is None, which is what most of Python's default to.
pub fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Value; N]> {
    Ok(bind_optional(arguments, names)?.map(|argument| argument.unwrap_or(Value::from(()))))
}

/// Like [`bind`], but tells a missing argument from one that is None.
pub fn bind_optional<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Option<Value>; N]> {
    let (positional, named) = match arguments.split_last() {
        Some((last, positional)) if last.is_kwargs() => (positional, last.as_object()),
        _ => (arguments, None),
    };
    if positional.len() > N {
        return Err(failure(format!("{} arguments were given, but at most {N} are supported", positional.len())));
    }
    let mut bound = std::array::from_fn(|index| positional.get(index).cloned());
    for (name, argument) in named.and_then(|named| named.try_iter_pairs()).into_iter().flatten() {
        let Some(index) = names.iter().position(|&known| name.as_str() == Some(known)) else {
            return Err(failure(format!("the argument {name} is not supported")));
        };
        if Option::replace(&mut bound[index], argument).is_some() {
            return Err(failure(format!("the argument {name} is given twice")));
        }
    }
    Ok(bound)
}

/// Converts an argument, unless it is None.
pub fn optional<'a, T>(argument: &'a Value, convert: impl FnOnce(&'a Value) -> Result<T>) -> Result<Option<T>> {
    if argument.is_none() { Ok(None) } else { convert(argument).map(Some) }
}
