//! The pages of an elastic range.

use std::{mem, ops::Range, sync::Arc};

use hostpin_hal::{
    self as hal, Backend, CopyOp, DeviceBuffer, HostBuffer, Queue, SparseSpace, Transfer,
};

use crate::{Error, Result};

/// The smallest page of a range that is an ordinary allocation, where a page only says what is zeroed.
const UNMAPPED_PAGE: usize = 64 << 10;

pub(in crate::store) struct RangePages {
    /// Missing if the driver maps no pages. Every page then has its memory all the time.
    space: Option<SparseSpace>,
    pages: Vec<Page>,
    page_bytes: usize,
    address: u64,
    queue: Queue,
}

#[derive(Default)]
struct Page {
    memory: Option<Transfer<DeviceBuffer>>,
    contents: Contents,
}

#[derive(Default)]
enum Contents {
    #[default]
    Zero,
    Committed,
    Offloaded(Arc<HostBuffer>),
}

/// The memory that pages have.
#[derive(Clone, Copy, Default)]
pub(in crate::store) struct Footprint {
    pub vram_bytes: u64,
    /// Of offloaded pages.
    pub ram_bytes: u64,
}

/// The length of a range, and of each of its pages.
#[derive(Clone, Copy)]
pub(in crate::store) struct RangeSize {
    pub bytes: u64,
    page_bytes: usize,
    pub is_mapped: bool,
}

impl RangeSize {
    /// Rounds both lengths up to what the driver can map.
    pub fn new(backend: &dyn Backend, bytes: u64, page_bytes: u64) -> Result<Self> {
        let (unit, is_mapped) = match backend.device_page_size() {
            Err(hal::Error::Unsupported(_)) => (UNMAPPED_PAGE, false),
            page => (page?, true),
        };
        if bytes == 0 || bytes.max(page_bytes) > isize::MAX as u64 / 2 {
            let cause = format!("a range cannot have {bytes} bytes in pages of {page_bytes}");
            return Err(Error::Invalid(cause));
        }
        let page_bytes = (page_bytes as usize).max(1).next_multiple_of(unit);
        Ok(Self { bytes: bytes.next_multiple_of(page_bytes as u64), page_bytes, is_mapped })
    }
}

impl RangePages {
    /// A range that is not mapped takes all of its VRAM now.
    pub fn new(backend: &Arc<dyn Backend>, queue: Queue, size: RangeSize) -> Result<Self> {
        let (bytes, page_bytes) = (size.bytes as usize, size.page_bytes);
        let mut pages = Vec::from_iter((0..bytes / page_bytes).map(|_| Page::default()));
        if size.is_mapped {
            let space = SparseSpace::reserve(backend, bytes)?;
            return Ok(Self {
                address: space.address(),
                space: Some(space),
                pages,
                page_bytes,
                queue,
            });
        }
        let mut memory = queue.allocate_zeroed(bytes)?;
        let address = memory.address();
        for page in &mut pages {
            page.memory = Some(Transfer::new(memory.split_front(page_bytes)?));
        }
        Ok(Self { space: None, pages, page_bytes, address, queue })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> u64 {
        (self.pages.len() * self.page_bytes) as u64
    }

    pub fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    pub fn is_mapped(&self) -> bool {
        self.space.is_some()
    }

    pub fn footprint(&self) -> Footprint {
        let bytes = |has: fn(&&Page) -> bool| {
            (self.pages.iter().filter(has).count() * self.page_bytes) as u64
        };
        Footprint {
            vram_bytes: bytes(|page| page.memory.is_some()),
            ram_bytes: bytes(|page| matches!(page.contents, Contents::Offloaded(_))),
        }
    }

    /// The VRAM that committing these pages takes.
    pub fn vram_for(&self, numbers: &[usize]) -> u64 {
        let without = numbers.iter().filter(|&&number| self.pages[number].memory.is_none());
        (without.count() * self.page_bytes) as u64
    }

    pub fn is_committed(&self, number: usize) -> bool {
        matches!(self.pages[number].contents, Contents::Committed)
    }

    /// Whether the page is committed or offloaded.
    pub fn has_contents(&self, number: usize) -> bool {
        !matches!(self.pages[number].contents, Contents::Zero)
    }

    /// The numbers of the pages that have a byte of `parts`, in order.
    pub fn under(&self, parts: impl IntoIterator<Item = Range<u64>>) -> Result<Vec<usize>> {
        let page = self.page_bytes as u64;
        self.numbers(parts, |part| part.start / page..part.end.div_ceil(page))
    }

    /// The numbers of the pages that lie wholly inside one of `parts`, in order.
    pub fn within(&self, parts: impl IntoIterator<Item = Range<u64>>) -> Result<Vec<usize>> {
        let page = self.page_bytes as u64;
        self.numbers(parts, |part| part.start.div_ceil(page)..part.end / page)
    }

    /// Gives pages that are not committed their memory and their contents, and waits for that. After
    /// an error some of them have memory, and none has lost its contents.
    pub fn commit(&mut self, numbers: &[usize]) -> Result<()> {
        for &number in numbers {
            let (page, start) = (&mut self.pages[number], number * self.page_bytes);
            if let (None, Some(space)) = (&page.memory, &self.space) {
                page.memory = Some(Transfer::new(space.map(start..start + self.page_bytes)?));
            }
            let memory = page.memory.as_mut().expect("the page was just mapped");
            match &page.contents {
                Contents::Offloaded(copy) => self.queue.upload([CopyOp::new(copy, memory)])?,
                _ => self.queue.zero(memory)?,
            };
        }
        // The last one's wait covers the others.
        for &number in numbers.iter().rev() {
            let page = &mut self.pages[number];
            page.memory.as_mut().map(Transfer::wait).transpose()?;
            page.contents = Contents::Committed;
        }
        Ok(())
    }

    /// Unmaps those of the pages that a failed commit has left with memory.
    pub fn undo_commit(&mut self, numbers: &[usize]) {
        for &number in numbers {
            if self.is_mapped() && !self.is_committed(number) {
                self.pages[number].memory = None;
            }
        }
    }

    /// Forgets the contents of pages that no work uses.
    pub fn release(&mut self, numbers: &[usize]) {
        for &number in numbers {
            self.unmap(number, Contents::Zero);
        }
    }

    /// Moves a committed page that no work uses to `copy`. False if it is all zeros, and so keeps no RAM.
    pub fn offload(&mut self, number: usize, copy: HostBuffer) -> Result<bool> {
        let memory = self.pages[number].memory.as_mut().expect("a committed page has memory");
        let mut copy = Transfer::new(copy);
        self.queue.write_back([(memory, &mut copy, self.page_bytes)])?;
        let copy = copy.finish()?;
        let is_zero = copy.chunks(4096).all(|chunk| chunk.iter().fold(0, |all, it| all | it) == 0);
        self.unmap(number, if is_zero { Contents::Zero } else { Contents::Offloaded(copy.into()) });
        Ok(!is_zero)
    }

    /// All of the memory, for whoever waits until no work uses it.
    pub fn take_all(&mut self) -> impl Send + Sync + use<> {
        (mem::take(&mut self.pages), self.space.take())
    }

    fn unmap(&mut self, number: usize, contents: Contents) {
        self.pages[number].contents = contents;
        if self.is_mapped() {
            self.pages[number].memory = None;
        }
    }

    fn numbers(
        &self,
        parts: impl IntoIterator<Item = Range<u64>>,
        pages_of: impl Fn(Range<u64>) -> Range<u64>,
    ) -> Result<Vec<usize>> {
        let mut runs = Vec::new();
        for part in parts {
            if part.start > part.end || part.end > self.bytes() {
                let cause = format!("bytes {part:?} are not in a range of {}", self.bytes());
                return Err(Error::Invalid(cause));
            } else if !part.is_empty() {
                runs.push(pages_of(part));
            }
        }
        runs.sort_unstable_by_key(|run| run.start);
        let mut numbers: Vec<usize> = Vec::new();
        for run in runs {
            let next = numbers.last().map_or(0, |last| last + 1);
            numbers.extend(next.max(run.start as usize)..run.end as usize);
        }
        Ok(numbers)
    }
}
