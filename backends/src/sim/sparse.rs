//! The contents of device memory, which cost RAM only where they are not zero or poison.

use std::collections::BTreeMap;

use super::POISON;

/// Disjoint extents by address. Everything between them is poison.
#[derive(Default)]
pub(super) struct Sparse(BTreeMap<u64, Extent>);

struct Extent {
    len: usize,
    /// Missing where every byte is zero.
    bytes: Option<Vec<u8>>,
}

impl Sparse {
    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        if let Some((&start, Extent { bytes: Some(old), .. })) =
            self.0.range_mut(..=address).next_back()
            && let Some(old) = old.get_mut((address - start) as usize..)
            && bytes.len() < old.len()
        {
            return old[..bytes.len()].copy_from_slice(bytes);
        }
        static ZEROS: [u8; 4096] = [0; 4096];
        let zero = bytes.chunks(ZEROS.len()).all(|page| *page == ZEROS[..page.len()]);
        self.put(address, Extent { len: bytes.len(), bytes: (!zero).then(|| bytes.to_vec()) });
    }

    pub fn zero(&mut self, address: u64, len: usize) {
        self.put(address, Extent { len, bytes: None });
    }

    pub fn poison(&mut self, address: u64, len: usize) {
        let end = address + len as u64;
        self.cut(address);
        self.cut(end);
        while let Some((&start, _)) = self.0.range(address..end).next() {
            self.0.remove(&start);
        }
    }

    pub fn read(&self, address: u64, out: &mut [u8]) {
        out.fill(POISON);
        let end = address + out.len() as u64;
        for (&start, extent) in self.0.range(..end).rev() {
            let (from, to) = (start.max(address), end.min(start + extent.len as u64));
            if to <= from {
                break;
            }
            let out = &mut out[(from - address) as usize..(to - address) as usize];
            match &extent.bytes {
                Some(bytes) => out.copy_from_slice(&bytes[(from - start) as usize..][..out.len()]),
                None => out.fill(0),
            }
        }
    }

    fn put(&mut self, address: u64, extent: Extent) {
        self.poison(address, extent.len);
        self.0.insert(address, extent);
    }

    /// Splits the extent that straddles `at`, if one does.
    fn cut(&mut self, at: u64) {
        let Some((&start, extent)) = self.0.range_mut(..at).next_back() else { return };
        let keep = (at - start) as usize;
        if keep < extent.len {
            let bytes = extent.bytes.as_mut().map(|bytes| bytes.split_off(keep));
            let tail = Extent { len: extent.len - keep, bytes };
            extent.len = keep;
            self.0.insert(at, tail);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sparse_memory_behaves_like_an_array() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut sparse, mut plain) = (Sparse::default(), [POISON; 64]);
        for _ in 0..if cfg!(miri) { 50 } else { 5000 } {
            let start = random.usize(..64);
            let range = &mut plain[start..random.usize(start + 1..=64)];
            match random.u8(..4) {
                0 => (range.fill(0), sparse.zero(start as u64, range.len())),
                1 => (range.fill(POISON), sparse.poison(start as u64, range.len())),
                _ => (random.fill(range), sparse.write(start as u64, range)),
            };
            let start = random.usize(..64);
            let mut read = vec![1; random.usize(1..=64 - start)];
            sparse.read(start as u64, &mut read);
            assert_eq!(read, plain[start..][..read.len()]);
        }
    }
}
