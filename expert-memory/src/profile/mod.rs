//! Which experts are hot.

mod imatrix;
mod strata;
mod table;

use std::{
    collections::BTreeMap,
    io::{self, BufWriter},
    path::Path,
};

use crate::{
    Catalog, Error, ExpertId, Result, Trace,
    files::{self, At, fault, refuse},
    input::{self, Form},
};

/// How much each expert is used. Only the proportions matter.
///
/// The default profile knows nothing, and ranks across layers in turn, so that every layer gets
/// the same share of each tier.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    counts: BTreeMap<ExpertId, f64>,
}

impl Profile {
    /// Sums the counts given for each expert. A count is finite and not negative.
    pub fn from_counts(counts: impl IntoIterator<Item = (ExpertId, f64)>) -> Result<Self> {
        let mut profile = Self::default();
        for (id, count) in counts {
            let sum = profile.counts.entry(id).or_default();
            *sum += count;
            if count < 0.0 || !sum.is_finite() {
                return Err(Error::Invalid(format!("{count} is no count of uses for {id}")));
            }
        }
        Ok(profile)
    }

    /// Reads a table of `layer,expert,count`, llama.cpp's importance matrix, Strata's profile, or
    /// any [`Trace`], which is counted. The content tells which, and it may be gzipped. A profile
    /// of a model with other layers or experts than `catalog` is refused.
    pub fn open(path: impl AsRef<Path>, catalog: &Catalog) -> Result<Self> {
        Self::read(path.as_ref(), catalog).at(path.as_ref())
    }

    /// Writes a table from which [`open`](Self::open) reads exactly this profile. The file is
    /// replaced in one step, so a crash leaves the old profile or the new.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        files::replace(path.as_ref(), |file| {
            table::write(self, BufWriter::new(file.as_file()))?;
            file.as_file().sync_all()
        })
    }

    fn read(path: &Path, catalog: &Catalog) -> io::Result<Self> {
        let (form, mut bytes) = input::open(path)?;
        let counts = match form {
            Form::Table => table::read(&mut bytes, catalog)?,
            Form::Gguf => imatrix::read(&mut bytes, catalog)?,
            Form::StrataProfile => strata::read(&mut bytes, catalog)?,
            Form::JsonLines | Form::StrataDump => {
                return Ok(Trace::read(form, bytes, catalog)?.profile());
            }
            Form::OldImatrix => refuse!(
                "this importance matrix is in the old .dat form, which has no counts for each \
                 expert; run llama-imatrix again with GGUF output"
            ),
        };
        // gzip keeps its checksum at the end.
        io::copy(&mut bytes, &mut io::sink())?;
        Self::from_counts(counts).map_err(|error| fault!("{error}"))
    }

    pub(crate) fn from_uses(uses: &[ExpertId]) -> Self {
        let mut counts = BTreeMap::new();
        for &id in uses {
            *counts.entry(id).or_default() += 1.0;
        }
        Self { counts }
    }

    /// The experts that the profile names and their counts, in (layer, expert) order.
    pub fn counts(&self) -> impl ExactSizeIterator<Item = (ExpertId, f64)> {
        self.counts.iter().map(|(&id, &count)| (id, count))
    }

    /// All of `catalog`, hottest first. Experts that the profile leaves out come last, and equals
    /// are taken from each layer in turn.
    pub fn rank(&self, catalog: &Catalog) -> Result<Vec<ExpertId>> {
        for &id in self.counts.keys() {
            catalog.index_of(id)?;
        }
        let mut ranked = Vec::with_capacity(catalog.experts().len());
        for layer in catalog.layers() {
            let count = |id| self.counts.get(&id).copied().unwrap_or(-1.0);
            let mut layer: Vec<_> = layer.iter().map(|it| (count(it.id), it.id)).collect();
            layer.sort_by(|a, b| b.0.total_cmp(&a.0));
            ranked
                .extend(layer.into_iter().enumerate().map(|(turn, (count, id))| (count, turn, id)));
        }
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0).then((a.1, a.2).cmp(&(b.1, b.2))));
        Ok(ranked.into_iter().map(|(_, _, id)| id).collect())
    }
}
