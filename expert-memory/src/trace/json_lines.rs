//! A token a line: `{"experts": [[ids in the first layer with experts], [ids in the next], ...]}`.
//! One that went through the model together with the one before also has `"same_pass": true`.

use std::{
    io::{self, BufRead, Read, Write},
    ops::Not,
};

use serde::{Deserialize, Serialize};
use serde_json::{Deserializer, Error, Value};

use super::Trace;
use crate::{
    Catalog, ExpertId,
    files::{fault, refuse},
    input::{self, on_line},
};

pub(super) const MAX_TOKEN_BYTES: usize = 16 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct Token<Number> {
    #[serde(alias = "Experts", alias = "EXPERTS")]
    pub experts: Vec<Vec<Number>>,
    #[serde(default, deserialize_with = "is_true", skip_serializing_if = "Not::not")]
    pub same_pass: bool,
}

/// Any other value is some other program's field of the same name, which a trace may have.
fn is_true<'de, D: serde::Deserializer<'de>>(field: D) -> Result<bool, D::Error> {
    Ok(Value::deserialize(field)? == true)
}

/// Gives `add` each token as it is read.
pub(super) fn read(
    mut text: impl BufRead,
    mut add: impl FnMut(Token<f64>) -> io::Result<()>,
) -> io::Result<()> {
    let (mut line, mut has_begun) = (Vec::new(), false);
    for number in 1.. {
        line.clear();
        if text.by_ref().take(MAX_TOKEN_BYTES as u64 + 1).read_until(b'\n', &mut line)? == 0 {
            break;
        } else if line.len() > MAX_TOKEN_BYTES {
            refuse!("line {number}: it is longer than the limit of {} MiB", MAX_TOKEN_BYTES >> 20);
        }
        let is_title = !has_begun && !line.iter().any(|byte| b"{}[]".contains(byte));
        if is_title || line.starts_with(b"#") {
            continue;
        }
        has_begun = true;
        // A blank line has no token, and files that were joined can have two on one.
        for token in Deserializer::from_slice(line.trim_ascii_end()).into_iter() {
            let at_column = |error: Error| fault!("{}", error.to_string().replace(" line 1 ", " "));
            token.map_err(at_column).and_then(&mut add).map_err(|error| on_line(number, error))?;
        }
    }
    Ok(())
}

pub(super) fn add_token(
    trace: &mut Trace,
    Token { mut experts, same_pass }: Token<f64>,
    catalog: &Catalog,
) -> io::Result<()> {
    if !catalog.layer_counts().contains(&experts.len()) {
        return Err(input::mismatch(format_args!("it has {} layers", experts.len()), catalog));
    }
    experts.resize(trace.layers.len(), Vec::new());
    let mut ids = Vec::new();
    for (numbers, layer) in experts.into_iter().zip(input::layer_numbers(catalog)) {
        ids.clear();
        for number in numbers {
            let expert = input::whole(number).ok_or_else(|| fault!("{number} is no expert"))?;
            ids.push(input::known(ExpertId::new(layer, expert), catalog)?);
        }
        trace.push(&ids)?;
    }
    if same_pass {
        trace.join_pass();
    }
    Ok(())
}

pub(super) fn write(trace: &Trace, mut to: impl Write) -> io::Result<()> {
    if trace.tokens().len() == 0 {
        // An empty file would be refused, as a failed download.
        return to.write_all(b"[]\n");
    }
    for (number, token) in trace.tokens().enumerate() {
        let experts = token.map(|layer| layer.iter().map(|id| id.expert).collect()).collect();
        serde_json::to_writer(
            &mut to,
            &Token::<u32> { experts, same_pass: trace.is_joined(number) },
        )?;
        to.write_all(b"\n")?;
    }
    Ok(())
}

/// Whether `text` has no word that [`write()`] could not write, as a comment or another key would be.
pub(super) fn has_only_our_words(text: impl BufRead) -> io::Result<bool> {
    const WORDS: [&[u8]; 5] = [b"", b"experts", b"same_pass", b"true", b"false"];
    let mut word = Vec::new();
    for byte in text.bytes().chain([Ok(b' ')]) {
        let byte = byte?;
        if byte.is_ascii_digit() || byte.is_ascii_whitespace() || b"{}[],:.\"".contains(&byte) {
            if !WORDS.contains(&&word[..]) {
                return Ok(false);
            }
            word.clear();
        } else {
            word.push(byte.to_ascii_lowercase());
            if !WORDS.iter().any(|it| it.starts_with(&word)) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
