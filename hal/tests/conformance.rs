//! The conformance suite passes sound backends and catches broken ones.

use std::{ptr::NonNull, sync::Arc};

use hostpin_backends::{host::Host, machine::Machine, sim::Sim};
use hostpin_hal::{
    Backend, ChunkPolicy, CopyQueue, DeviceInfo, Error, Fence, FreeVram, HostPinAllocator, RawCopy,
    Result, Route, Timeline,
    conformance::{Check, Outcome, run},
};

#[test]
fn the_host_and_the_simulator_pass_every_check_but_that_the_host_has_no_pages_or_kernels() {
    let sim = Sim::new();
    for backend in [Host::new() as Arc<dyn Backend>, sim.clone()] {
        let report = run(&backend);
        let others = report.checks.iter().filter(|check| check.outcome != Outcome::Passed);
        let lacks = [&["mapping device pages"; 2][..], &["running kernels"; 3]].concat();
        let lacks = if backend.info().backend == "host" { &lacks[..] } else { &[] };
        let expected = lacks.iter().map(|it| Outcome::Skipped(format!("{it} is not supported")));
        assert!(others.map(|check| check.outcome.clone()).eq(expected), "{report}");
    }
    assert_eq!((sim.live(), sim.violations()), Default::default());
}

#[test]
fn a_missing_feature_is_skipped_with_its_reason() {
    let report = run(&Machine::open("arc-a770").unwrap().lay_over(Sim::new()));
    let skipped = Outcome::Skipped("registering host memory is not supported".into());
    assert_eq!(report.checks.iter().filter(|check| check.outcome == skipped).count(), 4);
    assert!(report.is_ok(), "{report}");
}

#[test]
fn registering_is_skipped_where_even_one_page_is_refused_but_memory_is_allocated() {
    let sim = Sim::new();
    sim.refuse_pins(|pin| pin.route == Route::Register);
    let report = run(&(sim.clone() as _));
    let is_skipped = |check: &&Check| matches!(check.outcome, Outcome::Skipped(_));
    assert_eq!(report.checks.iter().filter(is_skipped).count(), 4, "{report}");
    assert!(report.is_ok(), "{report}");

    sim.refuse_pins(|_| true);
    let report = run(&(sim as _));
    assert!(report.failures().any(|check| check.name.starts_with("registering")), "{report}");
}

#[test]
fn each_flaw_fails_the_check_that_looks_for_it() {
    for (flaw, check) in [
        (Flaw::IgnoresFences, "another queue's fence"),
        (Flaw::IgnoresFences, "a fence of another kind"),
        (Flaw::IgnoresFences, "a write-back"),
        (Flaw::DoneTooEarly, "polling ends"),
        (Flaw::TruncatesBatches, "a large batch"),
        (Flaw::ZeroesWholeWords, "zeroing"),
        (Flaw::MergesCopies, "adjacent registered chunks"),
        (Flaw::WipesRegisteredPages, "registering keeps"),
        (Flaw::OneAlias, "aliases"),
        (Flaw::MistranslatesRefusal, "an impossible allocation"),
    ] {
        let report = run(&(Arc::new(Flawed { inner: Sim::new(), flaw }) as _));
        assert!(report.failures().any(|it| it.name.contains(check)), "{flaw:?}:\n{report}");
        assert!(report.failures().count() <= 3, "{flaw:?}:\n{report}");
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    IgnoresFences,
    DoneTooEarly,
    TruncatesBatches,
    ZeroesWholeWords,
    MergesCopies,
    WipesRegisteredPages,
    OneAlias,
    MistranslatesRefusal,
}

/// A simulator, one of its queues or one of its fences, with one flaw.
struct Flawed<T: ?Sized> {
    inner: Arc<T>,
    flaw: Flaw,
}

// SAFETY: it breaks the contract on purpose, but the simulator frees nothing with work pending.
unsafe impl HostPinAllocator for Flawed<Sim> {
    fn policy(&self) -> ChunkPolicy {
        self.inner.policy()
    }

    fn allocate(&self, len: usize) -> Result<NonNull<u8>> {
        self.inner.allocate(len)
    }

    unsafe fn free(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.free(start, len) }
    }

    unsafe fn register(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.flaw == Flaw::WipesRegisteredPages {
                start.write_bytes(0, len);
            }
            self.inner.register(start, len)
        }
    }

    unsafe fn unregister(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.unregister(start, len) }
    }

    unsafe fn device_alias(&self, start: NonNull<u8>) -> Result<u64> {
        if self.flaw == Flaw::OneAlias {
            return Ok(4096);
        }
        // SAFETY: the caller's promise.
        unsafe { self.inner.device_alias(start) }
    }
}

// SAFETY: as above.
unsafe impl Backend for Flawed<Sim> {
    fn info(&self) -> &DeviceInfo {
        self.inner.info()
    }

    fn allocate_device(&self, len: usize) -> Result<u64> {
        self.inner.allocate_device(len).map_err(|error| match self.flaw {
            Flaw::MistranslatesRefusal => Error::Driver { call: "allocate", code: 2 },
            _ => error,
        })
    }

    unsafe fn free_device(&self, address: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.free_device(address, len) }
    }

    fn free_vram(&self) -> Result<FreeVram> {
        self.inner.free_vram()
    }

    fn create_queue(&self) -> Result<Arc<dyn CopyQueue>> {
        Ok(Arc::new(Flawed { inner: self.inner.create_queue()?, flaw: self.flaw }))
    }
}

// SAFETY: as above.
unsafe impl Timeline for Flawed<dyn CopyQueue> {
    fn record(&self) -> Result<Arc<dyn Fence>> {
        Ok(Arc::new(Flawed { inner: self.inner.record()?, flaw: self.flaw }))
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        if self.flaw == Flaw::IgnoresFences { Ok(()) } else { self.inner.wait_for(fence) }
    }
}

// SAFETY: as above.
unsafe impl CopyQueue for Flawed<dyn CopyQueue> {
    unsafe fn upload(&self, copies: &[RawCopy]) -> Result<()> {
        let copies = match (self.flaw, copies) {
            (Flaw::TruncatesBatches, _) => &copies[..copies.len().min(256)],
            (Flaw::MergesCopies, [a, b]) => &[RawCopy::new(a.host, a.device, a.len + b.len)],
            _ => copies,
        };
        // SAFETY: the caller's promise; the only batch of two is adjacent.
        unsafe { self.inner.upload(copies) }
    }

    unsafe fn download(&self, copies: &[RawCopy]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.download(copies) }
    }

    unsafe fn zero(&self, address: u64, len: usize) -> Result<()> {
        let len = if self.flaw == Flaw::ZeroesWholeWords { len & !3 } else { len };
        // SAFETY: the caller's promise.
        unsafe { self.inner.zero(address, len) }
    }
}

// SAFETY: as above.
unsafe impl Fence for Flawed<dyn Fence> {
    fn is_done(&self) -> Result<bool> {
        if self.flaw == Flaw::DoneTooEarly { Ok(true) } else { self.inner.is_done() }
    }

    fn wait(&self) -> Result<()> {
        self.inner.wait()
    }
}
