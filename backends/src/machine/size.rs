//! Sizes as people type them.

use bytesize::ByteSize;

/// Text that is not a size.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a size; write one like 14GiB, 700 MiB or 1.5G, or a whole number of bytes")]
pub struct SizeError(String);

/// Reads a size in bytes. Letter case and spaces do not matter. `GiB` and `G` are 2³⁰, `GB` is 10⁹,
/// and a bare number is bytes.
///
/// ```
/// # use hostpin_backends::machine::parse_size;
/// assert_eq!(parse_size("14 gib"), Ok(14 << 30));
/// assert_eq!(parse_size("1.5G"), Ok(1536 << 20));
/// assert_eq!(parse_size("2 GB"), Ok(2_000_000_000));
/// ```
pub fn parse_size(text: &str) -> Result<u64, SizeError> {
    let size = text.trim();
    let number = size.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let spelt_out = match &size[number.len()..] {
        "" | "b" | "B" => without_zero_fraction(number.trim_end()).to_owned(),
        // As in dd, systemd and cgroups, where people are used to sizing memory.
        letter if letter.len() == 1 => format!("{size}iB"),
        _ => size.to_owned(),
    };
    match spelt_out.parse() {
        // A size that overflows is parsed as the largest number.
        Ok(ByteSize(bytes)) if bytes < u64::MAX => Ok(bytes),
        _ => Err(SizeError(text.into())),
    }
}

fn without_zero_fraction(number: &str) -> &str {
    match number.split_once('.') {
        Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => whole,
        _ => number,
    }
}
