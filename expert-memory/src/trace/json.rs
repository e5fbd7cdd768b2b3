//! Tokens as JSON that does not keep to lines: one array of them, or objects laid out for reading.

use std::{
    cell::Cell,
    fmt,
    io::{self, Read},
};

use serde::{
    Deserialize, Deserializer as _,
    de::{
        self, DeserializeSeed, MapAccess, SeqAccess, Visitor,
        value::{MapAccessDeserializer, SeqAccessDeserializer},
    },
};
use serde_json::Deserializer;

use super::json_lines::{MAX_TOKEN_BYTES, Token};
use crate::files::refuse;

/// Gives `add` each token as it is read, so that the whole text is never in memory.
pub(super) fn read(
    text: impl Read,
    mut add: impl FnMut(Token<f64>) -> io::Result<()>,
) -> io::Result<()> {
    let token_bytes = Cell::new(0);
    let mut json = Deserializer::from_reader(Bounded { text, token_bytes: &token_bytes });
    let mut add = |token| {
        token_bytes.set(0);
        add(token)
    };
    loop {
        json.deserialize_any(Tokens { add: &mut add, is_in_array: false })?;
        match json.end() {
            // Another value follows.
            Err(error) if error.is_syntax() => {}
            end => return Ok(end?),
        }
    }
}

struct Bounded<'a, R> {
    text: R,
    token_bytes: &'a Cell<usize>,
}

impl<R: Read> Read for Bounded<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.token_bytes.get() > MAX_TOKEN_BYTES {
            refuse!("a token is longer than the limit of {} MiB", MAX_TOKEN_BYTES >> 20);
        }
        let bytes = self.text.read(into)?;
        self.token_bytes.set(self.token_bytes.get() + bytes);
        Ok(bytes)
    }
}

/// A token, or an array of them. In an array a token may be just its list of layers.
struct Tokens<'a> {
    add: &'a mut dyn FnMut(Token<f64>) -> io::Result<()>,
    is_in_array: bool,
}

impl<'de> DeserializeSeed<'de> for Tokens<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Tokens<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a token like {"experts": [[1, 5], [0, 2]]}"#)
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<(), A::Error> {
        let token = Token::deserialize(MapAccessDeserializer::new(fields))?;
        (self.add)(token).map_err(de::Error::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        if self.is_in_array {
            let experts = Vec::deserialize(SeqAccessDeserializer::new(items))?;
            return (self.add)(Token { experts, same_pass: false }).map_err(de::Error::custom);
        }
        while items.next_element_seed(Tokens { add: self.add, is_in_array: true })?.is_some() {}
        Ok(())
    }
}
