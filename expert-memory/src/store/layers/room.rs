//! The VRAM behind the layer buffers: borrowed from the cache, or else allocated in its place.

use std::{ops::Range, sync::Arc};

use hostpin_hal::{DeviceBuffer, DevicePool, Hold, Shape, Timeline, Transfer};

use crate::{
    Busy, Error, Result,
    store::{
        cache::Cache,
        memory::regions,
        placement::{Passed, Place},
        transfer::Engine,
        upkeep::{Lent, Upkeep},
    },
};

pub(super) struct Room {
    /// All of the memory that holds no layer.
    pub pool: Transfer<DevicePool>,
    /// By buffer: the address of each region.
    pub regions: Vec<Vec<u64>>,
    origin: Origin,
}

enum Origin {
    /// With the shape of each slot.
    Lent(Arc<Lent>, Vec<Shape>),
    /// With the bytes by which the cache shrank for it.
    Allocated(u64),
}

impl Room {
    /// Room for two layers, for one, or at the least for the longest array of one.
    pub fn take(cache: &Cache, timeline: &Arc<dyn Timeline>) -> Result<Self> {
        let lengths = regions::lengths(&cache.engine.classes);
        let mut upkeep = cache.upkeep_between_steps()?;
        let (bytes, spare) = (lengths.iter().sum::<u64>(), upkeep.spare_bytes()?);
        // VRAM for which the cache has no expert spares it a loan, and the refill after that.
        if upkeep.cache_bytes() == cache.engine.classes.max_bytes()
            && 2 * bytes <= spare.min(upkeep.allowance().saturating_sub(upkeep.cache_bytes()))
            && let Ok(room) = Self::allocate(&cache.engine, &mut upkeep, &lengths, 2)
        {
            return Ok(room);
        }
        let place = |ranges: &[Range<u64>]| {
            regions::place(&lengths, 2, ranges).or_else(|| regions::place(&lengths, 1, ranges))
        };
        if let Some(regions) = place(&upkeep.lendable_ranges()) {
            let bytes = upkeep.lendable_bytes();
            match upkeep.lend(bytes) {
                Ok(lent) => return Self::borrow(&cache.engine, lent, regions, timeline),
                Err(Error::Busy(Busy::SlotsLeased | Busy::Loan)) => {}
                Err(error) => return Err(error),
            }
        }
        if bytes <= spare + upkeep.cache_bytes() {
            match Self::allocate(&cache.engine, &mut upkeep, &lengths, 1) {
                Err(Error::Backend(error)) if error.is_refusal() => {}
                room => return room,
            }
        }
        Self::allocate(&cache.engine, &mut upkeep, &lengths[..1], 1)
    }

    fn borrow(
        engine: &Engine,
        lent: Arc<Lent>,
        regions: Vec<Vec<u64>>,
        timeline: &Arc<dyn Timeline>,
    ) -> Result<Self> {
        let mut state = engine.state();
        let mut slots = Vec::from_iter(lent.slots.iter().map(|&slot| state.take_slot(slot)));
        drop(state);
        if let Err(error) = slots.iter_mut().try_for_each(|slot| slot.wait().map(drop)) {
            end_loan(engine, &lent, slots, timeline);
            return Err(error.into());
        }
        let (mut pool, mut shapes) = (DevicePool::default(), Vec::new());
        for slot in slots {
            let buffer = slot.finish()?;
            shapes.push(buffer.shape());
            pool.put(buffer);
        }
        Ok(Self { pool: Transfer::new(pool), regions, origin: Origin::Lent(lent, shapes) })
    }

    /// So many buffers, for which the cache shrinks if it must.
    fn allocate(
        engine: &Engine,
        upkeep: &mut Upkeep,
        lengths: &[u64],
        count: usize,
    ) -> Result<Self> {
        let (regions_per_buffer, lengths) = (lengths.len(), lengths.repeat(count));
        let missing = lengths.iter().sum::<u64>().saturating_sub(upkeep.spare_bytes()?);
        let before = upkeep.cache_bytes();
        let must_shrink = before > 0 && missing > 0;
        let resized =
            if must_shrink { upkeep.resize_to(before.saturating_sub(missing)) } else { Ok(()) };
        let shrunk = before.saturating_sub(upkeep.cache_bytes());
        resized.inspect_err(|_| regrow(upkeep, shrunk))?;
        let allocate = |&length: &u64| DeviceBuffer::allocate(&engine.backend, length as usize);
        let buffers = lengths.iter().map(allocate).collect::<Result<Vec<_>, _>>();
        let buffers = buffers.inspect_err(|_| regrow(upkeep, shrunk))?;
        let addresses =
            |regions: &[DeviceBuffer]| regions.iter().map(DeviceBuffer::address).collect();
        let regions = buffers.chunks(regions_per_buffer).map(addresses).collect();
        let mut pool = DevicePool::default();
        for buffer in buffers {
            pool.put(buffer);
        }
        Ok(Self { pool: Transfer::new(pool), regions, origin: Origin::Allocated(shrunk) })
    }

    /// Gives the memory back, after the work on `timeline`. The pool has all of it again.
    pub fn give_back(mut self, cache: &Cache, timeline: &Arc<dyn Timeline>) -> Result<()> {
        // One failed wait says little about the work behind it, so ask twice.
        let _ = self.pool.wait();
        let mut pool = self.pool.finish()?;
        match self.origin {
            Origin::Lent(lent, shapes) => {
                let slots = shapes.iter().map(|shape| pool.take(shape).map(Transfer::new));
                end_loan(&cache.engine, &lent, slots.collect::<Result<_, _>>()?, timeline);
            }
            Origin::Allocated(shrunk) => {
                free(cache, Hold::new(timeline.clone(), vec![Arc::new(pool)]), shrunk);
            }
        }
        Ok(())
    }
}

fn end_loan(
    engine: &Engine,
    lent: &Lent,
    buffers: Vec<Transfer<DeviceBuffer>>,
    timeline: &Arc<dyn Timeline>,
) {
    let mut state = engine.state();
    for (&slot, buffer) in lent.slots.iter().zip(buffers) {
        state.put_slot(slot, buffer);
    }
    state.placement_mut().vacate(&lent.slots);
    drop(state);
    let passed = lent.slots.iter().map(|&slot| Passed::Left(Place::Slot(slot))).collect();
    engine.fences.push(Hold::new(timeline.clone(), Vec::new()), passed);
}

/// Frees allocated `buffers` and grows the cache by `shrunk`: now, or else at the end of a token.
fn free(cache: &Cache, buffers: Hold, shrunk: u64) {
    if let Err(error) = buffers.wait() {
        tracing::debug!(%error, "a stream's buffers are freed later");
        cache.lock_upkeep().regrow_later(buffers, shrunk);
    } else if shrunk > 0 {
        match cache.upkeep_between_steps() {
            Ok(mut upkeep) => regrow(&mut upkeep, shrunk),
            Err(_) => cache.lock_upkeep().regrow_later(buffers, shrunk),
        }
    }
}

/// Grows the cache from its present size, since ranges may have taken or returned pages meanwhile.
fn regrow(upkeep: &mut Upkeep, shrunk: u64) {
    let bytes = (upkeep.cache_bytes() + shrunk).min(upkeep.allowance());
    if shrunk > 0
        && let Err(error) = upkeep.resize_to(bytes)
    {
        tracing::warn!("The cache did not grow back after a prompt: {error}.");
    }
}
