//! The expert memory of a Mixture-of-Experts inference engine.
//!
//! Hot experts sit in a cache on the device. The rest, the *complement*, sit in host RAM and cross
//! the link when a token needs them: at link speed if that RAM is pinned, and several times slower
//! if not. Drivers refuse large pins in ways that no query predicts, so this crate pins in chunks,
//! hottest experts first, steps down at each refusal, and [reports](Report) what it got.
//!
//! | To | Use |
//! |---|---|
//! | read a GGUF or safetensors model | [`Model`], or your own [`ExpertSource`] |
//! | pin an engine's own blocks or file mappings | [`Pins`] |
//! | replace one big pinned allocation | [`Complement`] |
//! | have each layer's experts on the device | [`Store`] |
//! | do that inside a captured graph | [`Store::resolve`] |
//! | use several GPUs | [`StoreGroup`] |
//! | know what a load would do, from the start of a download | [`Outline`] and [`Rehearsal`] |
//! | start with the right experts cached | [`Profile`] |
//!
//! The crate knows no vendor and has no `unsafe`: it works through the traits of [`hal`], and
//! `hostpin-backends` has the implementations.
//!
//! ```
//! use std::sync::Arc;
//! use expert_memory::{Config, ExpertId, Store, SyntheticModel, hal::HostTimeline};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.gguf");
//! # SyntheticModel::new(vec![vec![4096]; 2], 8).write(&path)?;
//! let model = Arc::new(expert_memory::Model::open(path)?);
//! let store = Store::load(hostpin_backends::host::Host::new(), model, &Config::default())?;
//! let stream = HostTimeline::shared();
//!
//! for layer in 0..2 {
//!     let routed = [ExpertId::new(layer, 0), ExpertId::new(layer, 5)];
//!     let lease = store.fetch(&routed, &stream)?;
//!     // Enqueue the layer's kernels on these addresses.
//!     assert!(lease.experts().all(|expert| expert.device_address().is_some()));
//!     drop(lease);
//!     store.advance()?;
//! }
//! store.end_token()?;
//! assert_eq!((store.stats().lookups, store.stats().hits), (4, 2));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Testing an engine
//!
//! The simulator checks an engine's ordering, here under the limits of another machine. Its device
//! addresses are not pointers, so a kernel on its stream reads them.
//!
//! ```
//! use std::sync::{Arc, mpsc};
//!
//! use expert_memory::{Config, ExpertId, ExpertSource, Store, SyntheticModel, hal::Timeline};
//! use hostpin_backends::{machine::Machine, sim::Sim};
//!
//! let folder = tempfile::tempdir()?;
//! let model = SyntheticModel::new(vec![vec![4096]; 2], 8).write(folder.path().join("model"))?;
//! let (id, mut expected) = (ExpertId::new(1, 7), vec![0; 4096]);
//! model.read(id, 0, 0, &mut expected)?;
//!
//! let sim = Sim::new();
//! let backend = Machine::open("windows-dual-gpu")?.lay_over(sim.clone());
//! let mut config = Config::default();
//! config.vram_budget = Some(4 * 4096);
//! let store = Store::load(backend, Arc::new(model), &config)?;
//!
//! let (stream, (send, seen)) = (sim.stream(), mpsc::channel());
//! let lease = store.fetch(&[id], &(stream.clone() as Arc<dyn Timeline>))?;
//! let address = lease.get(0).and_then(|view| view.device_address()).ok_or("not in VRAM")?;
//! stream.read(address, 4096, move |bytes| drop(send.send(bytes.to_vec())))?;
//! drop((lease, store));
//!
//! assert_eq!(seen.try_recv()?, expected);
//! assert!(sim.violations().is_empty() && sim.live().is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod catalog;
mod complement;
mod config;
mod error;
mod files;
#[doc(hidden)]
pub mod ggml;
mod input;
mod inventory;
mod ladder;
mod model;
mod outline;
mod pins;
mod profile;
mod progress;
mod rehearsal;
mod replay;
mod report;
mod save;
mod source;
mod store;
mod synthetic;
mod trace;
mod view;
mod warning;

pub use catalog::{Catalog, Expert, ExpertId, Part};
pub use complement::Complement;
pub use config::{BankLayout, Config, SwapPolicy};
pub use error::{Busy, Error, Result};
pub use hostpin_hal as hal;
pub use hostpin_hal::resolve::{IdWidth, Routing};
pub use model::{CacheType, ContextSettings, Format, Location, Model, OtherTensor, Reason};
pub use outline::Outline;
pub use pins::{Block, Pins};
pub use profile::Profile;
pub use progress::Progress;
pub use rehearsal::Rehearsal;
pub use replay::Replay;
pub use report::{RamReport, Refusal, Report, Stop, Tally, Tiers, VramReport};
pub use source::ExpertSource;
pub use store::{
    Bank, BankPart, DeviceReport, ElasticRange, GroupReport, LayerRequest, LayerStream, Lease,
    Loan, Member, Stats, Step, Store, StoreGroup, Waits,
};
pub use synthetic::SyntheticModel;
pub use trace::Trace;
pub use view::{ExpertView, Tier};
pub use warning::{Warning, WarningKind};
