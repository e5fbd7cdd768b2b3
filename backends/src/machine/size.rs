//! Sizes as people type them.

use bytesize::ByteSize;

/// Text that is not a size.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a size; write one like 14GiB, 700 MiB or 1.5G, or a whole number of bytes")]
pub struct SizeError(String);

/// Reads a size in bytes. Letter case and spaces do not matter; `GiB` is 2³⁰, `G` and `GB` are 10⁹,
/// and a bare number is bytes.
///
/// ```
/// # use hostpin_backends::machine::parse_size;
/// assert_eq!(parse_size("14 gib"), Ok(14 << 30));
/// assert_eq!(parse_size("1.5G"), Ok(1_500_000_000));
/// ```
pub fn parse_size(text: &str) -> Result<u64, SizeError> {
    let size = text.trim();
    let whole = size.split_once('.').filter(|(_, fraction)| fraction.bytes().all(|b| b == b'0'));
    match whole.map_or(size, |(whole, _)| whole).parse() {
        // A size that overflows is parsed as the largest number.
        Ok(ByteSize(bytes)) if bytes < u64::MAX => Ok(bytes),
        _ => Err(SizeError(text.into())),
    }
}
