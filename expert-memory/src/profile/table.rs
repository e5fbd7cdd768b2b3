//! A table with the columns `layer`, `expert` and `count`, as a program or a spreadsheet saves it.

use std::io::{self, Read, Write};

use csv::{ReaderBuilder, StringRecord, Trim};

use super::Profile;
use crate::{
    Catalog, ExpertId,
    files::{fault, refuse},
    input::{self, on_line},
};

const MAX_BYTES: usize = 32 << 20;
/// How far down the header may be, in rows that are not empty.
const MAX_TITLE_ROWS: usize = 100;
const COLUMNS: [&str; 3] = ["layer", "expert", "count"];

pub(super) fn write(profile: &Profile, mut to: impl Write) -> io::Result<()> {
    writeln!(to, "{}", COLUMNS.join(","))?;
    for (id, count) in profile.counts() {
        // Both forms have the fewest digits that read back as the same number. Counts that have
        // decayed for long would take hundreds in the first.
        match count {
            0.0 | 1e-4..1e16 => writeln!(to, "{},{},{count}", id.layer, id.expert)?,
            _ => writeln!(to, "{},{},{count:e}", id.layer, id.expert)?,
        }
    }
    Ok(())
}

/// Whether `text` is such a table, of any model, with no title, comment, formula or other column.
pub(super) fn is_bare_table(text: impl Read) -> io::Result<bool> {
    let text = whole_text(text)?;
    let Ok((separator, _, columns)) = find_header(&text) else { return Ok(false) };
    let is_number = |cell: &str| number(cell, '.', ',').or(number(cell, ',', '.')).is_some();
    Ok(records(&text, separator).all(|row| {
        let is_header = positions(&row) == Some(columns);
        let is_ours = |column, cell| columns.contains(&column) && (is_header || is_number(cell));
        let mut cells = row.iter().map(unquoted).enumerate();
        cells.all(|(column, cell)| cell.is_empty() || is_ours(column, cell))
    }))
}

fn whole_text(text: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    text.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_BYTES {
        refuse!("the table is longer than the limit of {} MiB", MAX_BYTES >> 20);
    }
    Ok(String::from_utf8_lossy(&bytes).replace("\r\n", "\n").replace('\r', "\n"))
}

pub(super) fn read(text: impl Read, catalog: &Catalog) -> io::Result<Vec<(ExpertId, f64)>> {
    let text = whole_text(text)?;
    let (separator, header, columns) = find_header(&text)?;

    let mut counts = Vec::new();
    // The first line that rules out each decimal mark, and the first that depends on which it is.
    let (mut not_point, mut not_comma, mut depends) = (None, None, None);
    for (line, row) in rows(&text, separator).filter(|(line, _)| *line > header.0) {
        if positions(&row) == Some(columns) {
            continue; // The header again, where two files were joined.
        }
        let (id, count) =
            entry(&row, header.1.len(), columns, catalog).map_err(|it| on_line(line, it))?;
        let (point, comma) = (number(count, '.', ','), number(count, ',', '.'));
        match (point, comma) {
            (None, None) => refuse!("line {line}: \"{count}\" is not a count"),
            (None, _) => _ = not_point.get_or_insert(line),
            (_, None) => _ = not_comma.get_or_insert(line),
            _ if point != comma => _ = depends.get_or_insert_with(|| (line, count.to_owned())),
            _ => {}
        }
        counts.push((id, point, comma));
    }
    let decimal_comma = match (not_point, not_comma, depends) {
        (Some(comma), Some(point), _) => {
            refuse!("line {comma} has a decimal comma, but line {point} has a decimal point")
        }
        // Where commas separate the columns, the decimal mark is a point.
        (None, None, Some((line, count))) if separator != b',' => refuse!(
            "line {line}: \"{count}\" may have decimals or thousands; \
             write counts without thousands separators, and columns with commas"
        ),
        _ => not_point.is_some(),
    };
    let chosen = |(id, point, comma)| Some((id, if decimal_comma { comma } else { point }?));
    Ok(counts.into_iter().filter_map(chosen).collect())
}

/// A row and the line on which it begins.
type Row = (usize, StringRecord);

/// The separator, the header, and the positions of [`COLUMNS`] in it.
fn find_header(text: &str) -> io::Result<(u8, Row, [usize; 3])> {
    for separator in *b",;\t| " {
        let found = |row: Row| Some((positions(&row.1)?, row));
        if let Some((columns, row)) = rows(text, separator).take(MAX_TITLE_ROWS).find_map(found) {
            let named = |cell: &&str| COLUMNS.iter().any(|name| is_named(cell, name));
            if row.1.iter().filter(named).count() > COLUMNS.len() {
                refuse!("line {}: the header names a column twice", row.0);
            }
            return Ok((separator, row, columns));
        }
    }
    refuse!("this is not a profile: no row names the columns layer, expert and count")
}

fn positions(row: &StringRecord) -> Option<[usize; 3]> {
    let position = |name| row.iter().position(|cell| is_named(cell, name));
    Some([position(COLUMNS[0])?, position(COLUMNS[1])?, position(COLUMNS[2])?])
}

/// NumPy writes the header as a comment.
fn is_named(cell: &str, name: &str) -> bool {
    unquoted(cell.trim_start_matches(['#', ' '])).eq_ignore_ascii_case(name)
}

/// The CSV reader keeps the quotes of a cell that begins with a space.
fn unquoted(cell: &str) -> &str {
    cell.trim_matches('"')
}

fn records(text: &str, separator: u8) -> impl Iterator<Item = StringRecord> {
    let mut reader = ReaderBuilder::new();
    reader.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All);
    // Reading valid UTF-8 from memory, in rows of any length, cannot fail.
    reader.from_reader(text.as_bytes()).into_records().flatten()
}

/// The rows that are neither empty nor comments.
fn rows(text: &str, separator: u8) -> impl Iterator<Item = Row> {
    records(text, separator).filter_map(move |row| {
        // A row's position is that of the blank lines before it.
        let start = row.position()?;
        let blank = text.bytes().skip(start.byte() as usize).take_while(|&it| it == b'\n').count();
        let line = start.line() as usize + blank;
        let mut cells = row.iter().filter(|cell| !cell.is_empty());
        let (first, alone) = (cells.next()?, cells.next().is_none());
        // A spreadsheet's `#N/A` in the first column is a fault and not a comment.
        let is_comment = first.starts_with("# ") || (first.starts_with('#') && alone);
        (!is_comment || positions(&row).is_some()).then_some((line, row))
    })
}

/// The expert of a row, and its count as written.
fn entry<'a>(
    row: &'a StringRecord,
    width: usize,
    [layer, expert, count]: [usize; 3],
    catalog: &Catalog,
) -> io::Result<(ExpertId, &'a str)> {
    // An unquoted 1,234 would otherwise count as 1.
    if row.iter().skip(width).any(|cell| !cell.is_empty()) {
        refuse!("it has more cells than the header");
    }
    let cell = |column| unquoted(row.get(column).unwrap_or_default());
    let whole = |column, what| {
        let number = cell(column).replace(',', ".").parse().ok().and_then(input::whole);
        // Nor is 1,000 the number 1.
        let number = number.filter(|_| !cell(column).ends_with(",000"));
        number.ok_or_else(|| fault!("\"{}\" is not the number of {what}", cell(column)))
    };
    let id = ExpertId::new(whole(layer, "a layer")?, whole(expert, "an expert")?);
    Ok((input::known(id, catalog)?, cell(count)))
}

/// Reads a count that has the decimal mark `mark`, and perhaps `group` or spaces in its thousands.
fn number(text: &str, mark: char, group: char) -> Option<f64> {
    let (whole, fraction) = text.split_once(mark).unwrap_or((text, ""));
    let groups: Vec<_> = whole.split([group, ' ', '\u{a0}', '\u{202f}', '\'', '’']).collect();
    if let [first, rest @ ..] = groups.as_slice()
        && !rest.is_empty()
    {
        let digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
        let leads = (1..=3).contains(&first.len()) && !first.starts_with('0');
        if !leads || !rest.iter().all(|group| group.len() == 3 && digits(group)) {
            return None;
        }
    }
    let point = if text.contains(mark) { "." } else { "" };
    let count: f64 = format!("{}{point}{fraction}", groups.concat()).parse().ok()?;
    (count.is_finite() && count >= 0.0).then_some(count)
}
