//! The functions that `transformers` gives to templates.

use jiff::Zoned;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::Value;
use minijinja::value::Rest;

use super::value::{CollectionType, Dict, Result, as_dict, collection, failure, iterate};

/// The limit of Jinja's sandbox.
const MAX_RANGE: usize = 100_000;
/// Each directive can ask for a width of hundreds.
const MAX_TIME_FORMAT_BYTES: usize = 1024;

/// Takes a dict or a list of pairs, and keyword arguments.
pub fn dict(arguments: Rest<Value>) -> Result<Value> {
    let mut dict = Dict::new();
    for argument in arguments.iter() {
        if argument.is_kwargs() || as_dict(argument).is_some() {
            dict.extend(argument.as_object().and_then(|entries| entries.try_iter_pairs()).into_iter().flatten());
            continue;
        }
        for pair in iterate(argument)? {
            let [key, value] = iterate(&pair)?.try_into().map_err(|_| failure("dict takes pairs"))?;
            dict.insert(key, value);
        }
    }
    Ok(Value::from_object(dict))
}

pub fn namespace(arguments: Rest<Value>) -> Result<Value> {
    minijinja::functions::namespace(Some(dict(arguments)?))
}

pub fn range(first: i64, second: Option<i64>, step: Option<i64>) -> Result<Value> {
    let (start, stop) = second.map_or((0, first), |stop| (first, stop));
    let step = step.unwrap_or(1);
    if step == 0 {
        return Err(failure("the step of a range cannot be zero"));
    }
    let numbers = std::iter::successors(Some(start), |number| number.checked_add(step));
    let numbers = numbers.take_while(|&number| if step > 0 { number < stop } else { number > stop });
    let numbers: Vec<_> = numbers.take(MAX_RANGE + 1).map(Value::from).collect();
    if numbers.len() > MAX_RANGE {
        return Err(failure(format!("a range is longer than the limit of {MAX_RANGE}")));
    }
    Ok(collection(CollectionType::Range, numbers))
}

/// `now`, as Python's `datetime.now().strftime` writes it in the C locale.
pub fn strftime(now: &Zoned, format: &str) -> Result<String> {
    if format.len() > MAX_TIME_FORMAT_BYTES {
        return Err(failure(format!("a time's format is longer than the limit of {MAX_TIME_FORMAT_BYTES} bytes")));
    }
    // That time has microseconds, and no zone.
    let respell = |part: &str| part.replace("%f", "%6f").replace("%z", "").replace("%Z", "");
    let format = format.split("%%").map(respell).collect::<Vec<_>>().join("%%");
    BrokenDownTime::from(now)
        .to_string_with_config(&Config::new().custom(PosixCustom::new()), format)
        .map_err(|cause| failure(format!("strftime_now: {cause}")))
}
