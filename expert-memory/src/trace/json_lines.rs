//! A token a line: `{"experts": [[ids in the first layer with experts], [ids in the next], ...]}`.

use std::io::{self, BufRead, Read, Write};

use serde::{Deserialize, Serialize};
use serde_json::{Deserializer, Error};

use super::Trace;
use crate::{
    Catalog, ExpertId,
    files::{fault, refuse},
    input::{self, on_line},
};

const MAX_LINE_BYTES: usize = 16 << 20;

#[derive(Serialize, Deserialize)]
struct Token<Number> {
    #[serde(alias = "Experts", alias = "EXPERTS")]
    experts: Vec<Vec<Number>>,
}

pub(super) fn read(mut text: impl BufRead, catalog: &Catalog) -> io::Result<Trace> {
    let (mut trace, mut line) = (Trace::empty(catalog), Vec::new());
    for number in 1.. {
        line.clear();
        if text.by_ref().take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        add_line(&mut trace, &line, catalog).map_err(|error| on_line(number, error))?;
    }
    Ok(trace)
}

fn add_line(trace: &mut Trace, line: &[u8], catalog: &Catalog) -> io::Result<()> {
    if line.len() > MAX_LINE_BYTES {
        refuse!("it is longer than the limit of {} MiB", MAX_LINE_BYTES >> 20);
    }
    let is_title = trace.tokens().len() == 0 && !line.iter().any(|byte| b"{}[]".contains(byte));
    if is_title || line.starts_with(b"#") {
        return Ok(());
    }
    // A blank line has no token, and files that were joined can have two on one.
    for token in Deserializer::from_slice(line.trim_ascii_end()).into_iter() {
        let at_column = |error: Error| fault!("{}", error.to_string().replace(" line 1 ", " "));
        add_token(trace, token.map_err(at_column)?, catalog)?;
    }
    Ok(())
}

fn add_token(
    trace: &mut Trace,
    Token { experts }: Token<f64>,
    catalog: &Catalog,
) -> io::Result<()> {
    if experts.len() != trace.layers.len() {
        return Err(input::mismatch(format_args!("it has {} layers", experts.len()), catalog));
    }
    let mut ids = Vec::new();
    for (numbers, layer) in experts.into_iter().zip(input::layer_numbers(catalog)) {
        ids.clear();
        for number in numbers {
            let expert = input::whole(number).ok_or_else(|| fault!("{number} is no expert"))?;
            ids.push(input::known(ExpertId::new(layer, expert), catalog)?);
        }
        trace.push(&ids)?;
    }
    Ok(())
}

pub(super) fn write(trace: &Trace, mut to: impl Write) -> io::Result<()> {
    for token in trace.tokens() {
        let experts = token.map(|layer| layer.iter().map(|id| id.expert).collect()).collect();
        serde_json::to_writer(&mut to, &Token::<u32> { experts })?;
        to.write_all(b"\n")?;
    }
    Ok(())
}
