//! Jinja's filters on text and numbers.

use minijinja::Value;
use minijinja::value::Rest;

use super::arguments::{bind, bind_optional, optional};
use super::budget::check_size;
use super::operators::integer;
use super::value::{Result, as_float, as_integer, expect_count, expect_integer, expect_str, failure};
use super::{print, text};

pub fn center(value: &Value, arguments: Rest<Value>) -> Result<Value> {
    let [width] = bind_optional(&arguments, ["width"])?;
    text::call(&print::str(value)?, "center", &[width.unwrap_or(Value::from(80))])
}

pub fn escape(value: &Value) -> Result<Value> {
    if value.is_safe() {
        return Ok(value.clone());
    }
    let mut text = print::str(value)?;
    for (character, entity) in [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")] {
        text = text.replace(character, entity);
    }
    Ok(Value::from_safe_string(text))
}

fn to_float(value: &Value) -> Result<Option<f64>> {
    if value.is_undefined() {
        return Err(failure("an undefined value is no number"));
    }
    Ok(value.as_str().map_or_else(|| as_float(value), |text| text.trim().replace('_', "").parse().ok()))
}

pub fn float(value: &Value, arguments: Rest<Value>) -> Result<Value> {
    let [default] = bind_optional(&arguments, ["default"])?;
    Ok(to_float(value)?.map(Value::from).or(default).unwrap_or(Value::from(0.0)))
}

pub fn int(value: &Value, arguments: Rest<Value>) -> Result<Value> {
    let [default, base] = bind_optional(&arguments, ["default", "base"])?;
    let (base, prefix) = match base.as_ref().map(expect_integer).transpose()? {
        None | Some(10) => (10, ""),
        Some(2) => (2, "0b"),
        Some(8) => (8, "0o"),
        Some(16) => (16, "0x"),
        Some(other) => return Err(failure(format!("the base {other} is not supported"))),
    };
    let parse = |text: &str| i128::from_str_radix(&text.trim().to_lowercase().replacen(prefix, "", 1), base).ok();
    let truncated = to_float(value)?.filter(|float| float.is_finite()).map(|float| float as i128);
    let exact = value.as_str().map_or_else(|| as_integer(value), parse);
    Ok(exact.or(truncated).map(integer).or(default).unwrap_or(Value::from(0)))
}

pub fn round(value: &Value, arguments: Rest<Value>) -> Result<Value> {
    let [precision, method] = bind(&arguments, ["precision", "method"])?;
    let precision = optional(&precision, expect_integer)?.unwrap_or(0);
    let Ok(decimals) = u8::try_from(precision) else {
        return Err(failure(format!("rounding to a precision of {precision} is not supported")));
    };
    let number = as_float(value).ok_or_else(|| failure("round takes a number"))?;
    let scale = 10f64.powi(decimals.into());
    Ok(match optional(&method, expect_str)?.unwrap_or("common") {
        "common" if value.is_integer() => value.clone(),
        // Printing rounds the exact value, and ties to even, as Python does.
        "common" => Value::from(format!("{number:.*}", usize::from(decimals)).parse().unwrap_or(number)),
        "ceil" => Value::from((number * scale).ceil() / scale),
        "floor" => Value::from((number * scale).floor() / scale),
        other => return Err(failure(format!("round has no method {other}"))),
    })
}

pub fn indent(value: &Value, arguments: Rest<Value>) -> Result<String> {
    let [width, indents_first, indents_blank] = bind(&arguments, ["width", "first", "blank"])?;
    let indentation = optional(&width, print::indentation)?.unwrap_or(" ".repeat(4));
    // The extra line feed makes a final one count as the start of an empty line.
    let text = expect_str(value)?.to_owned() + "\n";
    let mut indented = String::new();
    for (index, line) in text::split_lines(&text, false)?.into_iter().enumerate() {
        let is_indented =
            if index == 0 { indents_first.is_true() } else { indents_blank.is_true() || !line.is_empty() };
        if index > 0 {
            indented.push('\n');
        }
        if is_indented {
            indented += &indentation;
        }
        indented += line;
        check_size(indented.len())?;
    }
    Ok(indented)
}

pub fn replace(value: &Value, arguments: Rest<Value>) -> Result<String> {
    let [old, new, count] = bind(&arguments, ["old", "new", "count"])?;
    text::replace(&print::str(value)?, &print::str(&old)?, &print::str(&new)?, &count)
}

pub fn string(value: &Value) -> Result<Value> {
    if value.is_safe() { Ok(value.clone()) } else { print::str(value).map(Value::from) }
}

/// Unlike the method, the filter starts no word after an apostrophe or a digit.
pub fn title(value: &Value) -> Result<String> {
    let ends_word = |character: char| text::is_space(character) || "-({[<".contains(character);
    Ok(print::str(value)?.split_inclusive(ends_word).map(text::capitalize).collect())
}

pub fn trim(value: &Value, arguments: Rest<Value>) -> Result<Value> {
    text::call(&print::str(value)?, "strip", &arguments)
}

pub fn truncate(value: &Value, arguments: Rest<Value>) -> Result<String> {
    let [length, cuts_words, ending, leeway] = bind(&arguments, ["length", "killwords", "end", "leeway"])?;
    let length = optional(&length, expect_count)?.unwrap_or(255);
    let ending = optional(&ending, expect_str)?.unwrap_or("...");
    let leeway = optional(&leeway, expect_count)?.unwrap_or(5);
    let kept =
        length.checked_sub(ending.chars().count()).ok_or_else(|| failure("truncate: the length is too small"))?;
    let text = expect_str(value)?;
    if text.chars().count() <= length.saturating_add(leeway) {
        return Ok(text.to_owned());
    }
    let start: String = text.chars().take(kept).collect();
    let whole_words = start.rsplit_once(' ').map(|(words, _)| words).filter(|_| !cuts_words.is_true());
    Ok(whole_words.unwrap_or(&start).to_owned() + ending)
}

pub fn wordcount(value: &Value) -> Result<usize> {
    let is_between_words = |character: char| !character.is_alphanumeric() && character != '_';
    Ok(print::str(value)?.split(is_between_words).filter(|word| !word.is_empty()).count())
}
