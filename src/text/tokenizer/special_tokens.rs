//! Collects the added and special tokens, which four files can declare.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use indexmap::IndexMap;
use serde::Deserialize;
use tokenizers::{AddedToken, Tokenizer};

use super::class::TokenizerClass;
use super::config::ConfigFile;
use crate::error::{Result, ensure};
use crate::text::TOKENIZER;

/// In the order in which they get ids, if they have none yet.
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// The limit on the text of all added tokens. The automaton that finds them takes tens of bytes for each of theirs.
const MAX_ADDED_MEBIBYTES: usize = 4;

/// A token as a config spells it.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token: a string, or an object with a `content`")]
enum TokenEntry {
    Text(String),
    Object(TokenObject),
}

/// Python's `AddedToken`.
#[derive(Deserialize)]
struct TokenObject {
    content: String,
    #[serde(default)]
    single_word: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
    normalized: Option<bool>,
    #[serde(default)]
    special: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of tokens, or an object of named tokens")]
enum TokenGroup {
    Unnamed(Vec<TokenEntry>),
    Named(IndexMap<String, TokenEntry>),
}

impl TokenObject {
    fn into_token(self) -> AddedToken {
        let Self { content, single_word, lstrip, rstrip, normalized, special } = self;
        AddedToken { content, single_word, lstrip, rstrip, normalized: normalized.unwrap_or(!special), special }
    }
}

impl TokenEntry {
    fn into_special_token(self) -> AddedToken {
        match self {
            Self::Text(content) => AddedToken::from(content, true),
            Self::Object(object) => TokenObject { special: true, ..object }.into_token(),
        }
    }

    /// A string is special, and an object says whether it is.
    fn into_token(self) -> AddedToken {
        match self {
            Self::Text(_) => self.into_special_token(),
            Self::Object(object) => object.into_token(),
        }
    }
}

/// The special tokens of `tokenizer_config.json` and `special_tokens_map.json`.
#[derive(Default)]
struct SpecialTokens {
    /// A name whose token is `None` was set to null, which turns its default off.
    named: IndexMap<String, Option<AddedToken>>,
    unnamed: Vec<AddedToken>,
}

impl SpecialTokens {
    /// `convert_unnamed` makes a token of each entry of a list.
    fn read(file: &ConfigFile, convert_unnamed: fn(TokenEntry) -> AddedToken) -> Result<Self> {
        let mut tokens = Self::default();
        for (name, value) in file.entries() {
            // Not every key that ends so is a token: `add_bos_token` is a flag.
            let is_custom = name.ends_with("_token") && (value.is_string() || value.get("content").is_some());
            if is_custom || STANDARD_NAMES.contains(&name.as_str()) {
                tokens.named.insert(name.clone(), file.get(name)?.map(TokenEntry::into_special_token));
            }
        }
        // Version 5 renamed the first of these keys to the second, whose list wins.
        for key in ["additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"] {
            match file.get(key)? {
                Some(TokenGroup::Unnamed(entries)) if !entries.is_empty() => {
                    tokens.unnamed = entries.into_iter().map(convert_unnamed).collect();
                }
                Some(TokenGroup::Named(entries)) => {
                    tokens
                        .named
                        .extend(entries.into_iter().map(|(name, entry)| (name, Some(entry.into_special_token()))));
                }
                _ => {}
            }
        }
        Ok(tokens)
    }

    /// The map's standard tokens win over the config's, and its others do not.
    fn merge_special_tokens_map(&mut self, file: &ConfigFile) -> Result<()> {
        let map = Self::read(file, TokenEntry::into_special_token)?;
        for (name, token) in map.named {
            if STANDARD_NAMES.contains(&name.as_str()) || !self.named.contains_key(&name) {
                self.named.insert(name, token);
            }
        }
        if self.unnamed.is_empty() || file.is_set("extra_special_tokens") {
            self.unnamed.extend(map.unnamed);
        }
        Ok(())
    }

    fn add_defaults(&mut self, class: TokenizerClass, tokenizer: &Tokenizer) {
        let padding_token = tokenizer.get_padding().map(|padding| padding.pad_token.as_str());
        for name in STANDARD_NAMES {
            let default = class.default_token(name).or(padding_token.filter(|_| name == "pad_token"));
            self.named.entry(name.to_owned()).or_insert(default.map(|content| AddedToken::from(content, true)));
        }
        let position = |name: &str| STANDARD_NAMES.iter().position(|&standard| standard == name).unwrap_or(usize::MAX);
        self.named.sort_by_cached_key(|name, _| position(name));
    }

    fn iter(&self) -> impl Iterator<Item = &AddedToken> {
        self.named.values().flatten().chain(&self.unnamed)
    }
}

/// The tokens that all of a model's files declare together.
pub struct DeclaredTokens {
    /// Every added token. Those that the vocabulary lacks get the next free ids in this order, whatever ids a config
    /// gives them.
    pub added: Vec<AddedToken>,
    /// The text of `bos_token` and the like.
    pub named: BTreeMap<String, String>,
}

impl DeclaredTokens {
    pub fn read(folder: &Path, config: &ConfigFile, class: TokenizerClass, tokenizer: &Tokenizer) -> Result<Self> {
        let own_by_id: BTreeMap<u32, AddedToken> = tokenizer.get_added_tokens_decoder().into_iter().collect();
        let mut special = SpecialTokens::read(config, TokenEntry::into_token)?;
        let declared_by_id = match config.get::<BTreeMap<u32, TokenObject>>("added_tokens_decoder")? {
            Some(objects) => objects.into_iter().map(|(id, object)| (id, object.into_token())).collect(),
            // That key replaced two older files, which count only in its absence.
            None => {
                special.merge_special_tokens_map(&ConfigFile::read(&folder.join("special_tokens_map.json"))?)?;
                let mut by_id = read_added_tokens_file(folder, &special)?;
                by_id.extend(own_by_id.clone());
                by_id
            }
        };
        special.add_defaults(class, tokenizer);

        let mut added = IndexMap::new();
        for token in own_by_id.values() {
            added.insert(token.content.clone(), token.clone());
        }
        let named: BTreeMap<_, _> =
            special.named.iter().filter_map(|(name, token)| Some((name.clone(), token.clone()?.content))).collect();
        let named_contents: BTreeSet<_> = named.values().collect();
        for mut token in declared_by_id.into_values() {
            if added.get(&token.content) != Some(&token) {
                token.special |= named_contents.contains(&token.content);
                added.insert(token.content.clone(), token);
            }
        }
        for token in special.iter() {
            added.entry(token.content.clone()).or_insert_with(|| token.clone());
        }

        ensure!(
            added.keys().map(String::len).sum::<usize>() <= MAX_ADDED_MEBIBYTES << 20,
            File,
            TOKENIZER,
            "the tokenizer's added tokens are larger than the limit of {MAX_ADDED_MEBIBYTES} MiB"
        );
        Ok(Self { added: added.into_values().collect(), named })
    }
}

/// Reads `added_tokens.json`, which has only an id for each token.
fn read_added_tokens_file(folder: &Path, special: &SpecialTokens) -> Result<BTreeMap<u32, AddedToken>> {
    let file = ConfigFile::read(&folder.join("added_tokens.json"))?;
    let special_contents: BTreeSet<_> = special.iter().map(|token| &token.content).collect();
    let mut by_id = BTreeMap::new();
    for content in file.entries().keys() {
        if let Some(id) = file.get(content)? {
            by_id.insert(id, AddedToken::from(content, special_contents.contains(content)));
        }
    }
    Ok(by_id)
}
