//! Parses a template with the settings of `transformers`, and with what its Jinja has that MiniJinja lacks.

use minijinja::machinery::{self, Span, Token, WhitespaceConfig, ast};

use super::value::{Result, failure};

/// The filter that a `generation` block becomes.
pub const GENERATION_FILTER: &str = "__generation";
const WHITESPACE: WhitespaceConfig =
    WhitespaceConfig { keep_trailing_newline: false, lstrip_blocks: true, trim_blocks: true };
/// MiniJinja limits how deep brackets and blocks nest, but also recurses on chains of operators and of `elif`.
const MAX_TOKENS_IN_TAG: usize = 4096;
const MAX_ELIFS: usize = 1024;
/// Looking up a name takes time by its length, but counts as one step.
const MAX_NAME_BYTES: usize = 256;

/// `source` must have been through [`prepare`].
pub fn parse(source: &str) -> Result<ast::Stmt<'_>> {
    machinery::parse(source, "chat template", Default::default(), WHITESPACE)
}

/// Checks the limits on the syntax, and respells what MiniJinja would not read as Jinja does.
pub fn prepare(source: &str) -> Result<String> {
    let mut prepared = String::new();
    let mut copied = 0;
    let mut tokens_in_tag = 0;
    let mut elifs = 0;
    let mut is_keyword = false;
    let is_expression = false;
    // The parser reports any token that is malformed.
    for (token, span) in
        machinery::tokenize(source, is_expression, Default::default(), WHITESPACE).map_while(Result::ok)
    {
        tokens_in_tag = if matches!(token, Token::BlockStart | Token::VariableStart) { 0 } else { tokens_in_tag + 1 };
        check_limit(tokens_in_tag, MAX_TOKENS_IN_TAG, "tokens in one tag")?;
        let Span { start_offset, end_offset, .. } = span;
        let range = start_offset as usize..end_offset as usize;
        let spelled = &source[range.clone()];
        let respelled = match token {
            // This tag marks the assistant's text for training. Apart from that it is only a scope, as a filter's is.
            Token::Ident("generation") if is_keyword => Some(format!("filter {GENERATION_FILTER}")),
            Token::Ident("endgeneration") if is_keyword => Some("endfilter".to_owned()),
            Token::Ident(name) => {
                elifs += usize::from(name == "elif");
                check_limit(elifs, MAX_ELIFS, "elif tags")?;
                check_limit(name.len(), MAX_NAME_BYTES, "characters in a name")?;
                None
            }
            Token::String(_) => Some(respell_escapes(spelled)?),
            // MiniJinja trims the line feed after a `raw` tag, and Jinja does not. Only there does a span hold more
            // than its text.
            Token::TemplateData(text) if text.as_ptr() != spelled.as_ptr() && spelled.starts_with('\n') => {
                Some(format!("\n{spelled}"))
            }
            _ => None,
        };
        if let Some(text) = respelled {
            prepared += &source[copied..range.start];
            prepared += &text;
            copied = range.end;
        }
        is_keyword = matches!(token, Token::BlockStart);
    }
    Ok(prepared + &source[copied..])
}

fn check_limit(count: usize, limit: usize, what: &str) -> Result<()> {
    if count > limit { Err(failure(format!("it has more than the limit of {limit} {what}"))) } else { Ok(()) }
}

/// Turns the escapes that only Python knows into ones that MiniJinja reads the same.
fn respell_escapes(literal: &str) -> Result<String> {
    let mut respelled = String::new();
    let mut characters = literal.chars();
    while let Some(character) = characters.next() {
        if character != '\\' {
            respelled.push(character);
            continue;
        }
        match characters.next().expect("the literal has been lexed") {
            '\n' => {}
            '/' => respelled += r"\\/",
            'a' => respelled += r"\x07",
            'v' => respelled += r"\x0b",
            'N' => return Err(failure(r"the escape \N is not supported")),
            'U' => {
                let digits: String = characters.by_ref().take(8).collect();
                let code = u32::from_str_radix(&digits, 16).ok().and_then(char::from_u32);
                let character = code.ok_or_else(|| failure(format!(r"\U{digits} is no character")))?;
                for unit in character.encode_utf16(&mut [0; 2]) {
                    respelled += &format!(r"\u{unit:04x}");
                }
            }
            other => respelled.extend(['\\', other]),
        }
    }
    Ok(respelled)
}
