//! The flags that decide a run's losses. A checkpoint stores them, so that a resumed run can tell what has changed.

use anyhow::{Context, Result, bail};
use ottava::checkpoint::{Stored, UserState};
use ottava::comm::Settings;
use serde_json::{Map, Value};

/// What it means if a resumed run has another value than its checkpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnChange {
    /// The run goes on, with a note.
    Note,
    /// Likewise, and losses from before the change are no measure for those after it.
    NewData,
    /// The checkpoint is of another model. Loading alone would not always catch that: the weights' shapes do not
    /// depend on the number of heads, for instance.
    Refuse,
}

struct Setting {
    /// Without its leading `--`.
    flag: String,
    value: Value,
    /// How an earlier release stored the same value.
    released_value: Option<Value>,
    on_change: OnChange,
}

pub struct RunSettings {
    /// The key of the checkpoint's user state.
    key: &'static str,
    settings: Vec<Setting>,
}

/// How a run differs from the checkpoint that it resumes.
#[derive(Default)]
pub struct Changes {
    pub notes: Vec<String>,
    pub has_new_data: bool,
}

impl RunSettings {
    pub fn new(key: &'static str) -> Self {
        Self { key, settings: Vec::new() }
    }

    pub fn with(mut self, flag: &str, value: impl Into<Value>, on_change: OnChange) -> Self {
        self.settings.push(Setting { flag: flag.to_owned(), value: value.into(), released_value: None, on_change });
        self
    }

    /// Adds a flag whose change gets a note.
    pub fn noting(self, flag: &str, value: impl ToString) -> Self {
        self.with(flag, value.to_string(), OnChange::Note)
    }

    /// Lets a checkpoint hold the last setting as `value` instead.
    pub fn or_as_released(mut self, value: impl Into<Value>) -> Self {
        if let Some(setting) = self.settings.last_mut() {
            setting.released_value = Some(value.into());
        }
        self
    }

    /// Adds them to what all processes must agree on.
    pub(super) fn add_to(&self, mut shared: Settings) -> Settings {
        for Setting { flag, value, .. } in &self.settings {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            shared = shared.with(&format!("--{flag}"), text);
        }
        shared
    }

    pub(super) fn store_in(&self, state: UserState) -> UserState {
        let values = self.settings.iter().map(|setting| (setting.flag.clone(), setting.value.clone()));
        state.global(self.key, Value::Object(values.collect()).to_string())
    }

    /// The values under `key`, by flag, if `stored` has any.
    pub fn read(stored: &Stored, key: &str) -> Result<Option<Map<String, Value>>> {
        let parse = |bytes: Vec<u8>| serde_json::from_slice(&bytes).context("its settings are damaged");
        stored.global(key)?.map(parse).transpose()
    }

    pub(super) fn compare_with(&self, stored: &Stored) -> Result<Changes> {
        let saved_values = Self::read(stored, self.key)?.unwrap_or_default();
        let mut changes = Changes::default();
        for Setting { flag, value, released_value, on_change } in &self.settings {
            let Some(saved) = saved_values.get(flag) else { continue };
            if saved == value || Some(saved) == released_value.as_ref() {
                continue;
            }
            if *on_change == OnChange::Refuse {
                bail!("the checkpoint has --{flag} {saved}, but this run has {value}");
            }
            changes.has_new_data |= *on_change == OnChange::NewData;
            changes.notes.push(format!("Note: --{flag} was {saved} in the checkpoint, and is now {value}"));
        }
        Ok(changes)
    }
}
