//! The limits on the memory and the time that a template may take.
//!
//! Every operation pays for the size of its arguments and its result. That bounds those whose work is in proportion to
//! their arguments. The others, such as `*` and `replace`, call [`check_size`] before they allocate.

use std::sync::Arc;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::value::{Result, failure};

/// Instructions of MiniJinja. A real template runs a few hundred for each message.
pub const MAX_STEPS: u64 = 2_000_000;
/// The limit on one value, and on the prompt. It is about a million tokens.
const MAX_VALUE_MEBIBYTES: usize = 4;
/// The limit on the sum of what all operations pay.
const MAX_WORK_MEBIBYTES: usize = 64;
/// The limit on the long strings, made by concatenation, that exist at the same time.
const MAX_LIVE_MEBIBYTES: usize = 32;
const MAX_DEPTH: usize = 64;
/// What each item of a list or a dict counts as, apart from its text.
const ITEM_BYTES: usize = 32;
/// Concatenating long strings pays for only one byte in this many, so that a template can append to one in a loop.
const COPY_DISCOUNT: usize = 64;
const LONG_STRING_BYTES: usize = 1024;
/// MiniJinja may copy its list of all macros to define one more, so there must be few.
const DEFINITION_BYTES: usize = 16 << 10;

/// What an operation's time and memory depend on.
#[derive(Clone, Copy, PartialEq)]
pub enum Cost {
    /// It looks into no value, and makes none.
    Constant,
    /// It defines a macro.
    Definition,
    /// It picks or counts the items of its first argument, without looking into them.
    Lookup,
    /// It goes through its arguments, but only copies those that are strings.
    Copy,
    /// It goes through its arguments.
    Linear,
    /// It goes through its other arguments for each item of the first.
    PerItem,
}

/// Fails if a value of `bytes` would be too large.
pub fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_VALUE_MEBIBYTES << 20 {
        return Err(failure(format!("it builds a text or a list larger than the limit of {MAX_VALUE_MEBIBYTES} MiB")));
    }
    Ok(())
}

pub fn check_item_count(count: usize) -> Result<()> {
    check_size(count.saturating_mul(ITEM_BYTES))
}

/// The size of `value`. A part that it holds twice counts twice, as it would when printed or compared.
pub fn size_of(value: &Value) -> Result<usize> {
    let mut bytes = 0;
    add_size(value, 0, &mut bytes)?;
    Ok(bytes)
}

fn add_size(value: &Value, depth: usize, bytes: &mut usize) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(failure(format!("it nests values deeper than the limit of {MAX_DEPTH}")));
    }
    *bytes += ITEM_BYTES + value.as_str().map_or(0, str::len);
    check_size(*bytes)?;
    let Some(object) = value.as_object() else { return Ok(()) };
    if value.kind() == ValueKind::Map {
        for (key, item) in object.try_iter_pairs().into_iter().flatten() {
            add_size(&key, depth + 1, bytes)?;
            add_size(&item, depth + 1, bytes)?;
        }
    } else {
        for item in object.try_iter().into_iter().flatten() {
            add_size(&item, depth + 1, bytes)?;
        }
    }
    Ok(())
}

/// What one rendering has used.
#[derive(Default)]
pub struct Budget {
    spent_bytes: usize,
    /// The strings whose making got the discount. One that has no other owner is no longer in use.
    discounted: Vec<Arc<str>>,
    discounted_bytes: usize,
}

impl Budget {
    pub fn pay_for_arguments(&mut self, cost: Cost, arguments: &[Value]) -> Result<()> {
        let Some((first, others)) = arguments.split_first() else { return Ok(()) };
        let size_of_others = || others.iter().map(size_of).sum::<Result<usize>>();
        // Joining a string to one that is marked as safe escapes it, which is more than a copy.
        let only_copies = cost == Cost::Copy && !arguments.iter().any(Value::is_safe);
        match cost {
            Cost::Constant => Ok(()),
            Cost::Definition => self.pay(DEFINITION_BYTES),
            Cost::Lookup => self.pay(first.as_str().map_or(0, str::len) + size_of_others()?),
            Cost::PerItem => self.pay(size_of(first)? + first.len().unwrap_or(0).max(1) * size_of_others()?),
            Cost::Copy | Cost::Linear => arguments.iter().try_for_each(|argument| {
                let discount = if only_copies && is_long_string(argument) { COPY_DISCOUNT } else { 1 };
                self.pay(size_of(argument)? / discount)
            }),
        }
    }

    pub fn pay_for_result(&mut self, cost: Cost, result: &Value) -> Result<()> {
        match cost {
            Cost::Constant | Cost::Definition | Cost::Lookup => Ok(()),
            Cost::Copy if is_long_string(result) => {
                self.pay(size_of(result)? / COPY_DISCOUNT)?;
                self.track(result.to_str().expect("it is a string"))
            }
            Cost::Copy | Cost::Linear | Cost::PerItem => self.pay(size_of(result)?),
        }
    }

    pub fn pay(&mut self, bytes: usize) -> Result<()> {
        self.spent_bytes = self.spent_bytes.saturating_add(bytes);
        if self.spent_bytes > MAX_WORK_MEBIBYTES << 20 {
            return Err(failure(format!("it works through more than the limit of {MAX_WORK_MEBIBYTES} MiB of values")));
        }
        Ok(())
    }

    fn track(&mut self, text: Arc<str>) -> Result<()> {
        self.discounted_bytes += text.len();
        self.discounted.push(text);
        let max_bytes = MAX_LIVE_MEBIBYTES << 20;
        // Waiting for twice the limit keeps these sweeps rare.
        if self.discounted_bytes > 2 * max_bytes {
            self.discounted.sort_unstable_by_key(|text| text.as_ptr());
            self.discounted.dedup_by_key(|text| text.as_ptr());
            self.discounted.retain(|text| Arc::strong_count(text) > 1);
            self.discounted_bytes = self.discounted.iter().map(|text| text.len()).sum();
            if self.discounted_bytes > max_bytes {
                return Err(failure(format!("it holds more than the limit of {MAX_LIVE_MEBIBYTES} MiB of text")));
            }
        }
        Ok(())
    }
}

fn is_long_string(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.len() >= LONG_STRING_BYTES)
}
