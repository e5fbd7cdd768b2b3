//! The slots that the misses of one step may be copied to.

use super::layout::Sections;
use crate::{
    DeviceBuffer, Error, Held, Hold, Result, Transfer,
    kernel::abi::{self, Bank, Span, Target, values_in},
};

/// A slot of a bank.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    /// The slot's memory.
    pub memory: &'a Transfer<DeviceBuffer>,
    /// Where in that buffer an expert of this bank starts.
    pub offset: usize,
    /// What the kernel calls the slot to the engine.
    pub number: u32,
}

pub(super) struct Targets {
    banks: Vec<BankTargets>,
    /// A target's `spans` is an index in this list until the table is written.
    spans: Vec<Span>,
    /// What keeps the slots allocated.
    allocations: Vec<Held>,
    /// The copies that may still be using the slots.
    copies: Vec<Hold>,
}

struct BankTargets {
    expert_bytes: usize,
    ring: Vec<Target>,
    victims: Vec<Target>,
}

impl Targets {
    /// For banks whose largest experts have these sizes.
    pub fn new(expert_bytes: &[usize]) -> Self {
        let bank = |&expert_bytes| BankTargets { expert_bytes, ring: vec![], victims: vec![] };
        let banks = expert_bytes.iter().map(bank).collect();
        Self { banks, spans: Vec::new(), allocations: Vec::new(), copies: Vec::new() }
    }

    pub fn add_ring_slot(&mut self, bank: usize, slot: Slot) -> Result<()> {
        if self.banks.get(bank).is_none_or(|bank| bank.ring.len() < abi::MAX_MISSES) {
            let target = self.target(bank, slot)?;
            self.banks[bank].ring.push(target);
        }
        Ok(())
    }

    pub fn add_victim(&mut self, bank: usize, slot: Slot, row: u32, threshold: f32) -> Result<()> {
        let target = Target { victim: row, threshold, ..self.target(bank, slot)? };
        self.banks[bank].victims.push(target);
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.banks.iter().map(|bank| bank.ring.len() + bank.victims.len()).sum()
    }

    pub fn copies(&self) -> &[Hold] {
        &self.copies
    }

    /// Writes the banks, the targets and the spans into the `image` of a table that will be at
    /// `address`. Returns where they end.
    pub fn write(&self, image: &mut [u8], sections: &Sections, address: u64) -> Result<usize> {
        let spans_start = sections.targets.start + self.len() * size_of::<Target>();
        let spans_end = spans_start + size_of_val(&self.spans[..]);
        if spans_end > sections.targets.end {
            return Err(Error::Invalid("a slot is a target twice, or has too many ranges".into()));
        }
        values_in(&mut image[spans_start..spans_end]).copy_from_slice(&self.spans);

        let mut all = Vec::with_capacity(self.len());
        for (number, BankTargets { ring, victims, .. }) in self.banks.iter().enumerate() {
            let first = all.len() as u32;
            let leading = ring.iter().chain(victims).map(|target| self.leading_bytes(target));
            all.extend(ring.iter().chain(victims).map(|target| {
                let offset = spans_start + target.spans as usize * size_of::<Span>();
                Target { spans: address + offset as u64, ..*target }
            }));
            values_in(&mut image[sections.banks.clone()])[number] = Bank {
                leading_bytes: leading.min().unwrap_or(0),
                ring: first,
                ring_len: ring.len() as u32,
                next_victim: first + ring.len() as u32,
                victims_end: all.len() as u32,
                ..Bank::default()
            };
        }
        values_in(&mut image[sections.targets.start..spans_start]).copy_from_slice(&all);
        Ok(spans_end.next_multiple_of(abi::VECTOR))
    }

    pub fn clear(&mut self) {
        for bank in &mut self.banks {
            bank.ring.clear();
            bank.victims.clear();
        }
        self.spans.clear();
        self.copies.clear();
        self.allocations.clear();
    }

    fn target(&mut self, bank: usize, Slot { memory, offset, number }: Slot) -> Result<Target> {
        let buffer = memory.in_flight();
        let image = self.banks.get(bank).map(|bank| offset..offset + bank.expert_bytes);
        let image = image.filter(|image| image.end <= buffer.len());
        let Some(image) = image.filter(|image| buffer.ranges(image.clone()).next().is_some())
        else {
            return Err(Error::Invalid(format!("slot {number} is unfit for bank {bank}")));
        };
        let first = self.spans.len();
        for (offset, address, len) in buffer.ranges(image.clone()) {
            self.spans.push(Span { address, offset: offset as u64, len: len as u64 });
        }
        self.allocations.extend(buffer.allocations(image));
        self.copies.extend(memory.last_write().filter(|copy| !copy.is_released()).cloned());
        Ok(Target {
            spans: first as u64,
            span_count: (self.spans.len() - first) as u32,
            number,
            admitted: abi::NOT_TAKEN,
            ..Target::default()
        })
    }

    fn leading_bytes(&self, target: &Target) -> u64 {
        let vector = abi::VECTOR as u64;
        match self.spans[target.spans as usize] {
            Span { address, offset: 0, len } if address % vector == 0 => len - len % vector,
            _ => 0,
        }
    }
}
