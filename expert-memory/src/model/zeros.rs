//! Tells the zeros that a download has not filled yet from the zeros of a whole model.
//!
//! Pruning and padding make zeros of whole rows or experts, and sparse weights have zeros all over.
//! A download knows nothing of rows. So a long run of zeros is a gap if it begins or ends inside a
//! row of weights that have no other zeros. A gap that fits the rows by chance is known by its place
//! in the file.

use std::{collections::BTreeMap, io, ops::Range, sync::Mutex};

use hostpin_hal::os::DataFile;

use super::checkpoint::Tensor;
use crate::files::refuse;

/// The bytes that one probe reads, from a multiple of as many.
const PROBE: u64 = 512;
/// The shortest gap.
pub(super) const PAGE: u64 = 4096;
/// The pieces of torrents and of aria2 begin at multiples of this.
const PIECE: u64 = 16 << 10;
/// A multiple in the file marks a piece only if at most one row in this many begins at one.
const ROWS_PER_PIECE: u64 = 64;
/// One edge shows that a run this long is a gap. Rows that a quantiser nearly zeroed make shorter runs.
const LONG_RUN: u64 = 64 << 10;
/// Weights that are not sparse never have so many zero bytes together by chance.
const CHANCE_ZEROS: usize = 8;
/// The longest step in the search for the edge of a run, in probes.
const MAX_STEP: i64 = 2048;
/// The most holes of a sparse file that are examined at once.
const MAX_HOLES: usize = 256;

/// A tensor of weights in the file, which may be a stack of matrices.
struct Weights {
    bytes: Range<u64>,
    row_bytes: u64,
    matrix_bytes: u64,
}

/// Finds the gaps of one file.
#[derive(Default)]
pub(super) struct Zeros {
    /// In the file's order.
    weights: Vec<Weights>,
    /// The start and end of each run that is known to be no gap. A forked child may have inherited
    /// the lock, so nobody waits for it.
    accepted: Mutex<BTreeMap<u64, u64>>,
}

impl Zeros {
    pub fn new(tensors: &[&Tensor]) -> Self {
        let weights = |tensor: &&Tensor| {
            let (_, outer) = tensor.shape.split_last().filter(|_| tensor.is_weights())?;
            let rows = outer.iter().try_fold(1u64, |rows, &it| rows.checked_mul(it))?;
            let bytes = tensor.extent.bytes as u64;
            let row_bytes = bytes.checked_div(rows).filter(|&it| it > 0)?;
            let matrix_bytes = bytes / tensor.experts();
            Some(Weights { bytes: tensor.extent.range(), row_bytes, matrix_bytes })
        };
        let mut weights = Vec::from_iter(tensors.iter().filter_map(weights));
        weights.sort_by_key(|it| it.bytes.start);
        Self { weights, accepted: Mutex::default() }
    }

    /// Fails if `bytes`, which were read at `offset`, reach into a gap. Where there are no zeros,
    /// this looks at one word of each page.
    pub fn check_read(&self, file: &DataFile, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let next_page =
            |at: usize| ((offset + at as u64 + 1).next_multiple_of(PAGE) - offset) as usize;
        let mut at = (offset.next_multiple_of(PROBE) - offset) as usize;
        while let Some(probe) = bytes.get(at..at + PROBE as usize) {
            if probe[..CHANCE_ZEROS] != [0; CHANCE_ZEROS] || !is_zero(probe) {
                at = next_page(at);
                continue;
            }
            let (start, end) =
                (at - trailing_zeros(&bytes[..at]), at + leading_zeros(&bytes[at..]));
            let run = offset + start as u64..offset + end as u64;
            let may_go_on = start == 0 || end == bytes.len();
            if may_go_on || self.may_be_gap(&run) {
                self.check_run(file, offset + at as u64)?;
            }
            at = next_page(end - 1);
        }
        Ok(())
    }

    /// Fails if a probe at every `stride` bytes of `range` finds a gap.
    pub fn check_samples(&self, file: &DataFile, range: Range<u64>, stride: u64) -> io::Result<()> {
        for offset in range.step_by(stride as usize) {
            self.check_run(file, offset)?;
        }
        Ok(())
    }

    /// Fails if a hole of a sparse file is a gap. A copy may have made holes of any zeros.
    pub fn check_holes(&self, file: &DataFile) -> io::Result<()> {
        let mut from = 0;
        for _ in 0..MAX_HOLES {
            let Some(hole) = file.next_hole(from) else { break };
            self.check_run(file, hole.start)?;
            from = hole.end;
        }
        Ok(())
    }

    /// Fails if the probe that holds `offset` is in a gap.
    fn check_run(&self, file: &DataFile, offset: u64) -> io::Result<()> {
        let is_accepted = self.accepted.try_lock().is_ok_and(|runs| {
            runs.range(..=offset).next_back().is_some_and(|(_, &end)| offset < end)
        });
        if is_accepted || !is_zero_at(file, offset)? {
            return Ok(());
        }
        let run = find_edge(file, offset, Edge::Start)?..find_edge(file, offset, Edge::End)?;
        if self.is_gap(file, &run)? {
            let Range { start, end } = run;
            refuse!(
                "bytes {start} to {end} are zeros in place of weights; it may be a partial download"
            );
        }
        if let Ok(mut runs) = self.accepted.try_lock() {
            runs.insert(run.start, run.end);
        }
        Ok(())
    }

    /// Whether [`is_gap`](Self::is_gap) is worth its reads for a run inside the file.
    fn may_be_gap(&self, run: &Range<u64>) -> bool {
        let cuts_row = || self.cuts_row(run, Edge::Start) || self.cuts_row(run, Edge::End);
        run.end - run.start >= PAGE
            && (self.is_pieces(run) || cuts_row() || self.outgrows_matrix(run))
    }

    fn is_gap(&self, file: &DataFile, run: &Range<u64>) -> io::Result<bool> {
        let len = run.end.saturating_sub(run.start);
        if len < PAGE {
            return Ok(false);
        }
        let starts_in_matrix = self.cuts_dense_matrix(file, run, Edge::Start)?;
        let ends_in_matrix = self.cuts_dense_matrix(file, run, Edge::End)?;
        let starts_in_row = starts_in_matrix && self.cuts_row(run, Edge::Start);
        let ends_in_row = ends_in_matrix && self.cuts_row(run, Edge::End);
        if run.end == file.bytes() {
            // Padding would end with its matrix.
            return Ok(starts_in_row || (starts_in_matrix && self.outgrows_matrix(run)));
        }
        let is_long = len >= LONG_RUN;
        Ok((starts_in_row && (ends_in_row || is_long || Edge::Start.is_at_multiple(run, PAGE)))
            || (ends_in_row && (is_long || Edge::End.is_at_multiple(run, PAGE)))
            || (starts_in_matrix
                && ends_in_matrix
                && (self.is_pieces(run) || self.outgrows_matrix(run))))
    }

    /// Whether this edge of `run` is inside a matrix, and the weights beside it are not sparse.
    fn cuts_dense_matrix(&self, file: &DataFile, run: &Range<u64>, edge: Edge) -> io::Result<bool> {
        let weights = self.weights_at(edge.of(run));
        let Some(weights) = weights.filter(|it| edge.cuts(run, it.bytes.start, it.matrix_bytes))
        else {
            return Ok(false);
        };
        // Two rows, so that padding at the end of every row shows.
        let reach = weights.row_bytes.saturating_mul(2).clamp(PAGE, LONG_RUN);
        let beside = match edge {
            Edge::Start => run.start.saturating_sub(reach).max(weights.bytes.start)..run.start,
            Edge::End => run.end..(run.end + reach).min(weights.bytes.end),
        };
        let bytes = read(file, beside)?;
        Ok(bytes.len() > CHANCE_ZEROS && !bytes.windows(CHANCE_ZEROS).any(is_zero))
    }

    /// Whether `run` begins and ends where a downloader's pieces do, and rows seldom do. Every
    /// fourth row of 4 KiB may begin at a multiple of [`PIECE`], so there only larger pieces count.
    fn is_pieces(&self, run: &Range<u64>) -> bool {
        [Edge::Start, Edge::End].into_iter().all(|edge| {
            let row_bytes = self.weights_at(edge.of(run)).map_or(1, |it| it.row_bytes);
            let row_alignment = 1 << row_bytes.trailing_zeros();
            edge.is_at_multiple(run, ROWS_PER_PIECE.saturating_mul(row_alignment).max(PIECE))
        })
    }

    /// Whether `run` is longer than the matrix in which it begins.
    fn outgrows_matrix(&self, run: &Range<u64>) -> bool {
        self.weights_at(run.start).is_some_and(|it| run.end - run.start > it.matrix_bytes)
    }

    fn cuts_row(&self, run: &Range<u64>, edge: Edge) -> bool {
        self.weights_at(edge.of(run)).is_some_and(|it| edge.cuts(run, it.bytes.start, it.row_bytes))
    }

    fn weights_at(&self, offset: u64) -> Option<&Weights> {
        let after = self.weights.partition_point(|it| it.bytes.start <= offset);
        self.weights[..after].last().filter(|it| it.bytes.contains(&offset))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Edge {
    Start,
    End,
}

impl Edge {
    fn of(self, run: &Range<u64>) -> u64 {
        match self {
            Self::Start => run.start,
            Self::End => run.end,
        }
    }

    /// Whether `run` takes more than chance would of the `unit` at this edge, but not all of it.
    /// Units lie end to end from `origin` on.
    fn cuts(self, run: &Range<u64>, origin: u64, unit: u64) -> bool {
        let before = (self.of(run) - origin) % unit;
        let zeros = if self == Self::Start { unit - before } else { before };
        before > 0 && zeros >= CHANCE_ZEROS as u64
    }

    /// Whether this edge of `run` is at a multiple of `unit`, but for zeros that chance adds.
    fn is_at_multiple(self, run: &Range<u64>, unit: u64) -> bool {
        !self.cuts(run, 0, unit)
    }
}

/// An edge of the zeros around the probe that holds `offset`. The search takes growing steps, so it
/// may pass over short stretches of other bytes.
fn find_edge(file: &DataFile, offset: u64, edge: Edge) -> io::Result<u64> {
    let is_zero =
        |probe: i64| u64::try_from(probe).map_or(Ok(false), |it| is_zero_at(file, it * PROBE));
    let (mut probe, mut step) = ((offset / PROBE) as i64, if edge == Edge::Start { -1 } else { 1 });
    while is_zero(probe + step)? {
        probe += step;
        step = (2 * step).clamp(-MAX_STEP, MAX_STEP);
    }
    while step.abs() > 1 {
        step /= 2;
        if is_zero(probe + step)? {
            probe += step;
        }
    }
    let start = probe as u64 * PROBE;
    Ok(match edge {
        Edge::Start => {
            start - trailing_zeros(&read(file, start.saturating_sub(PROBE)..start)?) as u64
        }
        Edge::End => start + leading_zeros(&read(file, start..start + 2 * PROBE)?) as u64,
    })
}

/// Whether the probe that holds `offset` is in the file and all zeros.
pub(super) fn is_zero_at(file: &DataFile, offset: u64) -> io::Result<bool> {
    let start = offset / PROBE * PROBE;
    Ok(start < file.bytes() && is_zero(&read(file, start..start + PROBE)?))
}

/// The offset of the first probe's worth of zeros in `range`, or its start if it is shorter than
/// that and all zeros. This reads every byte.
pub(super) fn find_any(file: &DataFile, range: Range<u64>) -> io::Result<Option<u64>> {
    const STEP: u64 = 1 << 20;
    for start in range.clone().step_by(STEP as usize) {
        let bytes = read(file, start..range.end.min(start + STEP))?;
        let mut probes = bytes.chunks_exact(bytes.len().clamp(1, PROBE as usize));
        let found = probes
            .position(is_zero)
            .filter(|_| start == range.start || bytes.len() as u64 >= PROBE);
        if let Some(position) = found {
            return Ok(Some(start + position as u64 * PROBE));
        }
    }
    Ok(None)
}

/// As much of `range` as is in the file.
pub(super) fn read(file: &DataFile, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; range.end.min(file.bytes()).saturating_sub(range.start) as usize];
    file.read(range.start, &mut bytes)?;
    Ok(bytes)
}

pub(super) fn is_zero(bytes: &[u8]) -> bool {
    static ZEROS: [u8; PROBE as usize] = [0; PROBE as usize];
    bytes.chunks(ZEROS.len()).all(|chunk| *chunk == ZEROS[..chunk.len()])
}

fn leading_zeros(bytes: &[u8]) -> usize {
    let whole: usize =
        bytes.chunks(PROBE as usize).take_while(|it| is_zero(it)).map(<[_]>::len).sum();
    whole + bytes[whole..].iter().take_while(|&&byte| byte == 0).count()
}

fn trailing_zeros(bytes: &[u8]) -> usize {
    bytes.iter().rev().take_while(|&&byte| byte == 0).count()
}
