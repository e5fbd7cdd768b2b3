//! Every public item of `expert-memory` 0.1.0.

use std::{
    collections::BTreeSet, fmt::Debug, fmt::Display, hash::Hash, num::NonZeroUsize,
    ops::ControlFlow, ops::Range, panic::RefUnwindSafe, panic::UnwindSafe, path::Path,
    path::PathBuf, sync::Arc,
};

use expert_memory::{
    Catalog, Complement, Config, Error, Expert, ExpertId, ExpertSource, ExpertView, Format, Lease,
    Loan, Location, Model, Part, Profile, Progress, RamReport, Refusal, Report, Stats, Stop, Store,
    SwapPolicy, SyntheticModel, Tally, Tier, Tiers, Trace, VramReport, Warning, WarningKind,
};
use hostpin_hal::{Backend, HostPinAllocator, Route, Timeline};
use serde::Serialize;

use crate::{Complete, Minimal, same};

fn catalog_new(experts: Vec<Expert>) -> expert_memory::Result<Catalog> {
    Catalog::new(experts)
}
fn catalog_experts(it: &Catalog) -> &[Expert] {
    Catalog::experts(it)
}
fn catalog_layers(it: &Catalog) -> impl ExactSizeIterator<Item = &[Expert]> {
    Catalog::layers(it)
}
fn catalog_expert(it: &Catalog, id: ExpertId) -> expert_memory::Result<&Expert> {
    Catalog::expert(it, id)
}
fn catalog_bytes(it: &Catalog) -> u64 {
    Catalog::bytes(it)
}
fn catalog_index_of(it: &Catalog, id: ExpertId) -> expert_memory::Result<usize> {
    Catalog::index_of(it, id)
}
implements!(Catalog: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug);

fn complement_load(
    allocator: Arc<dyn HostPinAllocator>,
    source: Arc<dyn ExpertSource>,
    config: &Config,
) -> expert_memory::Result<Complement> {
    Complement::load(allocator, source, config)
}
fn complement_load_with_progress(
    allocator: Arc<dyn HostPinAllocator>,
    source: Arc<dyn ExpertSource>,
    config: &Config,
    progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> expert_memory::Result<Complement> {
    Complement::load_with_progress(allocator, source, config, progress)
}
fn complement_get(it: &Complement, id: ExpertId) -> expert_memory::Result<ExpertView<'_>> {
    Complement::get(it, id)
}
fn complement_report(it: &Complement) -> &Report {
    Complement::report(it)
}
implements!(Complement: Send, Sync, Unpin, Debug);

fn config_fields(it: &mut Config) {
    let _: &mut Option<Vec<ExpertId>> = &mut it.experts;
    let _: &mut Profile = &mut it.profile;
    let _: &mut Option<u64> = &mut it.ram_budget;
    let _: &mut Option<usize> = &mut it.pin_reserve;
    let _: &mut Option<usize> = &mut it.max_chunk;
    let _: &mut Option<Route> = &mut it.route;
    let _: &mut bool = &mut it.require_pinned;
    let _: &mut bool = &mut it.lock;
    let _: &mut bool = &mut it.huge_pages;
    let _: &mut Option<NonZeroUsize> = &mut it.threads;
    let _: &mut usize = &mut it.tail_padding;
    let _: &mut Option<u64> = &mut it.vram_budget;
    let _: &mut u64 = &mut it.vram_reserve;
    let _: &mut Option<NonZeroUsize> = &mut it.ring_slots;
    let _: &mut u64 = &mut it.lendable_bytes;
    let _: &mut SwapPolicy = &mut it.swaps;
}
implements!(Config: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, Default);

fn error_variants(it: Error) -> Error {
    match it {
        Error::Backend(value) => Error::Backend(same::<hostpin_hal::Error>(value)),
        Error::Io { ref path, ref cause, .. } => {
            let _: (&PathBuf, &std::io::Error) = (path, cause);
            it
        }
        Error::Format { ref path, ref cause, .. } => {
            let _: (&PathBuf, &String) = (path, cause);
            it
        }
        Error::Read { ref expert, ref cause, .. } => {
            let _: (&ExpertId, &std::io::Error) = (expert, cause);
            it
        }
        Error::UnknownExpert(value) => Error::UnknownExpert(same::<ExpertId>(value)),
        Error::Invalid(value) => Error::Invalid(same::<String>(value)),
        Error::NotPinned(value) => Error::NotPinned(same::<String>(value)),
        Error::RingTooSmall { ref misses, ref slots, .. } => {
            let _: (&usize, &usize) = (misses, slots);
            it
        }
        Error::Busy(value) => Error::Busy(same::<&'static str>(value)),
        Error::Cancelled => Error::Cancelled,
        other => other,
    }
}
implements!(Error: Send, Sync, Unpin, Debug, std::error::Error, Display, From<hostpin_hal::Error>);

fn expert_fields(it: &mut Expert) {
    let _: &mut ExpertId = &mut it.id;
    let _: &mut Vec<Part> = &mut it.parts;
}
fn expert_new(id: ExpertId, parts: Vec<Part>) -> Expert {
    Expert::new(id, parts)
}
fn expert_bytes(it: &Expert) -> usize {
    Expert::bytes(it)
}
implements!(Expert: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, PartialEq, Eq, Serialize);

fn expert_id_fields(it: &mut ExpertId) {
    let _: &mut u32 = &mut it.layer;
    let _: &mut u32 = &mut it.expert;
}
const fn expert_id_new(layer: u32, expert: u32) -> ExpertId {
    ExpertId::new(layer, expert)
}
implements!(ExpertId: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Display);

fn expert_source_catalog(it: &dyn ExpertSource) -> &Catalog {
    ExpertSource::catalog(it)
}
fn expert_source_read(
    it: &dyn ExpertSource,
    expert: ExpertId,
    part: usize,
    offset: usize,
    into: &mut [u8],
) -> std::io::Result<()> {
    ExpertSource::read(it, expert, part, offset, into)
}
fn expert_source_read_once(
    it: &dyn ExpertSource,
    expert: ExpertId,
    part: usize,
    offset: usize,
    into: &mut [u8],
) -> std::io::Result<()> {
    ExpertSource::read_once(it, expert, part, offset, into)
}
fn expert_source_implies<T: ExpertSource>() {
    fn is<T: Send + Sync>() {}
    is::<T>();
}
impl ExpertSource for Minimal {
    fn catalog(&self) -> &Catalog {
        unreachable!()
    }
    fn read(&self, _: ExpertId, _: usize, _: usize, _: &mut [u8]) -> std::io::Result<()> {
        unreachable!()
    }
}
impl ExpertSource for Complete {
    fn catalog(&self) -> &Catalog {
        unreachable!()
    }
    fn read(&self, _: ExpertId, _: usize, _: usize, _: &mut [u8]) -> std::io::Result<()> {
        unreachable!()
    }
    fn read_once(&self, _: ExpertId, _: usize, _: usize, _: &mut [u8]) -> std::io::Result<()> {
        unreachable!()
    }
}

fn expert_view_expert<'a>(it: &ExpertView<'a>) -> &'a Expert {
    ExpertView::<'a>::expert(it)
}
fn expert_view_tier<'a>(it: &ExpertView<'a>) -> Tier {
    ExpertView::<'a>::tier(it)
}
fn expert_view_size<'a>(it: &ExpertView<'a>) -> usize {
    ExpertView::<'a>::size(it)
}
fn expert_view_part_ranges<'a>(
    it: &ExpertView<'a>,
) -> impl ExactSizeIterator<Item = Range<usize>> + use<'a> {
    ExpertView::<'a>::part_ranges(it)
}
fn expert_view_device_address<'a>(it: &ExpertView<'a>) -> Option<u64> {
    ExpertView::<'a>::device_address(it)
}
fn expert_view_host_bytes<'a>(it: &ExpertView<'a>) -> Option<&'a [u8]> {
    ExpertView::<'a>::host_bytes(it)
}
fn expert_view_device_alias<'a>(it: &ExpertView<'a>) -> Option<u64> {
    ExpertView::<'a>::device_alias(it)
}
implements!(ExpertView<'static>: Send, Sync, Unpin, Clone, Copy);

fn format_variants(it: Format) -> Format {
    match it {
        Format::Gguf => Format::Gguf,
        Format::Safetensors => Format::Safetensors,
        other => other,
    }
}
const _: () = {
    assert!(Format::Gguf as usize == 0);
    assert!(Format::Safetensors as usize == 1);
};
implements!(Format: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq, Serialize, Display);

fn lease_experts(it: &Lease) -> impl ExactSizeIterator<Item = ExpertView<'_>> {
    Lease::experts(it)
}
fn lease_get(it: &Lease, position: usize) -> Option<ExpertView<'_>> {
    Lease::get(it, position)
}
implements!(Lease: Send, Sync, Unpin, Debug);

fn loan_ranges(it: &Loan) -> &[Range<u64>] {
    Loan::ranges(it)
}
fn loan_bytes(it: &Loan) -> u64 {
    Loan::bytes(it)
}
fn loan_give_back(it: Loan) -> expert_memory::Result<()> {
    Loan::give_back(it)
}
implements!(Loan: Send, Sync, Unpin, Debug);

fn location_fields<'a>(it: &mut Location<'a>) {
    let _: &mut &'a Path = &mut it.file;
    let _: &mut u64 = &mut it.offset;
}
implements!(Location<'static>: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq);

fn model_open(path: impl AsRef<Path>) -> expert_memory::Result<Model> {
    Model::open(path)
}
fn model_direct_reads(it: Model, direct_reads: bool) -> Model {
    Model::direct_reads(it, direct_reads)
}
fn model_catalog(it: &Model) -> &Catalog {
    Model::catalog(it)
}
fn model_format(it: &Model) -> Format {
    Model::format(it)
}
fn model_files(it: &Model) -> impl ExactSizeIterator<Item = &Path> {
    Model::files(it)
}
fn model_expert_tensors(it: &Model) -> BTreeSet<&str> {
    Model::expert_tensors(it)
}
fn model_location(
    it: &Model,
    expert: ExpertId,
    part: usize,
) -> expert_memory::Result<Location<'_>> {
    Model::location(it, expert, part)
}
implements!(Model: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, ExpertSource, Debug);

fn part_fields(it: &mut Part) {
    let _: &mut String = &mut it.name;
    let _: &mut String = &mut it.dtype;
    let _: &mut Vec<u64> = &mut it.shape;
    let _: &mut usize = &mut it.bytes;
}
fn part_new(name: impl Into<String>, bytes: usize) -> Part {
    Part::new(name, bytes)
}
fn part_typed(it: Part, dtype: impl Into<String>, shape: Vec<u64>) -> Part {
    Part::typed(it, dtype, shape)
}
implements!(Part: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, PartialEq, Eq, Serialize);

fn profile_from_counts(
    counts: impl IntoIterator<Item = (ExpertId, f64)>,
) -> expert_memory::Result<Profile> {
    Profile::from_counts(counts)
}
fn profile_open(path: impl AsRef<Path>, catalog: &Catalog) -> expert_memory::Result<Profile> {
    Profile::open(path, catalog)
}
fn profile_save(it: &Profile, path: impl AsRef<Path>) -> expert_memory::Result<()> {
    Profile::save(it, path)
}
fn profile_counts(it: &Profile) -> impl ExactSizeIterator<Item = (ExpertId, f64)> {
    Profile::counts(it)
}
fn profile_rank(it: &Profile, catalog: &Catalog) -> expert_memory::Result<Vec<ExpertId>> {
    Profile::rank(it, catalog)
}
implements!(Profile: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, Default, PartialEq);

fn progress_fields(it: &mut Progress) {
    let _: &mut u64 = &mut it.done_bytes;
    let _: &mut u64 = &mut it.total_bytes;
}
implements!(Progress: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq);

fn ram_report_fields(it: &mut RamReport) {
    let _: &mut u64 = &mut it.budget_bytes;
    let _: &mut u64 = &mut it.complement_bytes;
    let _: &mut u64 = &mut it.duplicate_bytes;
    let _: &mut u64 = &mut it.spare_bytes;
    let _: &mut u64 = &mut it.staging_bytes;
}
implements!(RamReport: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize);

fn refusal_fields(it: &mut Refusal) {
    let _: &mut u64 = &mut it.bytes;
    let _: &mut String = &mut it.answer;
}
implements!(Refusal: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, PartialEq, Eq, Serialize);

fn report_fields(it: &mut Report) {
    let _: &mut usize = &mut it.experts;
    let _: &mut u64 = &mut it.expert_bytes;
    let _: &mut f64 = &mut it.seconds;
    let _: &mut Tiers = &mut it.tiers;
    let _: &mut Route = &mut it.route;
    let _: &mut Vec<Tally> = &mut it.chunks;
    let _: &mut Vec<Refusal> = &mut it.refusals;
    let _: &mut Stop = &mut it.stop;
    let _: &mut RamReport = &mut it.ram;
    let _: &mut Option<VramReport> = &mut it.vram;
    let _: &mut Vec<Warning> = &mut it.warnings;
}
implements!(Report: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, Serialize);

fn result<T, E>(it: expert_memory::Result<T, E>) -> Result<T, E> {
    it
}
fn result_default<T>(it: expert_memory::Result<T>) -> Result<T, Error> {
    it
}

fn stats_fields(it: &mut Stats) {
    let _: &mut u64 = &mut it.tokens;
    let _: &mut u64 = &mut it.lookups;
    let _: &mut u64 = &mut it.hits;
    let _: &mut u64 = &mut it.swaps;
    let _: &mut u64 = &mut it.uploaded_bytes;
    let _: &mut u64 = &mut it.staged_bytes;
    let _: &mut u64 = &mut it.downloaded_bytes;
}
implements!(Stats: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize);

fn stop_variants(it: Stop) -> Stop {
    match it {
        Stop::Complete => Stop::Complete,
        Stop::Refused => Stop::Refused,
        Stop::RamBudget => Stop::RamBudget,
        Stop::RamLow => Stop::RamLow,
        other => other,
    }
}
const _: () = {
    assert!(Stop::Complete as usize == 0);
    assert!(Stop::Refused as usize == 1);
    assert!(Stop::RamBudget as usize == 2);
    assert!(Stop::RamLow as usize == 3);
};
implements!(Stop: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq, Serialize);

fn store_load(
    backend: Arc<dyn Backend>,
    source: Arc<dyn ExpertSource>,
    config: &Config,
) -> expert_memory::Result<Store> {
    Store::load(backend, source, config)
}
fn store_load_with_progress(
    backend: Arc<dyn Backend>,
    source: Arc<dyn ExpertSource>,
    config: &Config,
    progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> expert_memory::Result<Store> {
    Store::load_with_progress(backend, source, config, progress)
}
fn store_lease(
    it: &Store,
    experts: &[ExpertId],
    timeline: &Arc<dyn Timeline>,
) -> expert_memory::Result<Lease> {
    Store::lease(it, experts, timeline)
}
fn store_fetch(
    it: &Store,
    experts: &[ExpertId],
    timeline: &Arc<dyn Timeline>,
) -> expert_memory::Result<Lease> {
    Store::fetch(it, experts, timeline)
}
fn store_prefetch(it: &Store, experts: &[ExpertId]) -> expert_memory::Result<()> {
    Store::prefetch(it, experts)
}
fn store_advance(it: &Store) -> expert_memory::Result<()> {
    Store::advance(it)
}
fn store_end_token(it: &Store) -> expert_memory::Result<()> {
    Store::end_token(it)
}
fn store_settle(it: &Store) -> expert_memory::Result<()> {
    Store::settle(it)
}
fn store_lend(it: &Store, bytes: u64, timeline: &Arc<dyn Timeline>) -> expert_memory::Result<Loan> {
    Store::lend(it, bytes, timeline)
}
fn store_catalog(it: &Store) -> &Catalog {
    Store::catalog(it)
}
fn store_report(it: &Store) -> Report {
    Store::report(it)
}
fn store_stats(it: &Store) -> Stats {
    Store::stats(it)
}
fn store_profile(it: &Store) -> expert_memory::Result<Profile> {
    Store::profile(it)
}
implements!(Store: Send, Sync, Unpin, Clone, Debug);

fn swap_policy_fields(it: &mut SwapPolicy) {
    let _: &mut f32 = &mut it.half_life;
    let _: &mut f32 = &mut it.margin;
    let _: &mut usize = &mut it.per_round;
}
implements!(SwapPolicy: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Default);

fn synthetic_model_new(layers: Vec<Vec<usize>>, experts_per_layer: u32) -> SyntheticModel {
    SyntheticModel::new(layers, experts_per_layer)
}
fn synthetic_model_iq2_xs(bytes: u64) -> SyntheticModel {
    SyntheticModel::iq2_xs(bytes)
}
fn synthetic_model_seed(it: SyntheticModel, seed: u64) -> SyntheticModel {
    SyntheticModel::seed(it, seed)
}
fn synthetic_model_bytes(it: &SyntheticModel) -> u64 {
    SyntheticModel::bytes(it)
}
fn synthetic_model_write(
    it: &SyntheticModel,
    path: impl AsRef<Path>,
) -> expert_memory::Result<Model> {
    SyntheticModel::write(it, path)
}
implements!(SyntheticModel: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug);

fn tally_fields(it: &mut Tally) {
    let _: &mut usize = &mut it.experts;
    let _: &mut u64 = &mut it.bytes;
}
implements!(Tally: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize);

fn tier_variants(it: Tier) -> Tier {
    match it {
        Tier::Vram => Tier::Vram,
        Tier::Pinned => Tier::Pinned,
        Tier::Locked => Tier::Locked,
        Tier::Pageable => Tier::Pageable,
        Tier::File => Tier::File,
        other => other,
    }
}
const _: () = {
    assert!(Tier::Vram as usize == 0);
    assert!(Tier::Pinned as usize == 1);
    assert!(Tier::Locked as usize == 2);
    assert!(Tier::Pageable as usize == 3);
    assert!(Tier::File as usize == 4);
};
implements!(Tier: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize);

fn tiers_fields(it: &mut Tiers) {
    let _: &mut Tally = &mut it.vram;
    let _: &mut Tally = &mut it.pinned;
    let _: &mut Tally = &mut it.locked;
    let _: &mut Tally = &mut it.pageable;
    let _: &mut Tally = &mut it.file;
}
implements!(Tiers: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize);

fn trace_synthetic(
    catalog: &Catalog,
    tokens: usize,
    top_k: usize,
    seed: u64,
) -> expert_memory::Result<Trace> {
    Trace::synthetic(catalog, tokens, top_k, seed)
}
fn trace_open(path: impl AsRef<Path>, catalog: &Catalog) -> expert_memory::Result<Trace> {
    Trace::open(path, catalog)
}
fn trace_empty(catalog: &Catalog) -> Trace {
    Trace::empty(catalog)
}
fn trace_push_token(it: &mut Trace, experts: &[ExpertId]) -> expert_memory::Result<()> {
    Trace::push_token(it, experts)
}
fn trace_tokens(
    it: &Trace,
) -> impl ExactSizeIterator<Item = impl ExactSizeIterator<Item = &[ExpertId]>> {
    Trace::tokens(it)
}
fn trace_lookups(it: &Trace) -> usize {
    Trace::lookups(it)
}
fn trace_profile(it: &Trace) -> Profile {
    Trace::profile(it)
}
fn trace_save(it: &Trace, path: impl AsRef<Path>) -> expert_memory::Result<()> {
    Trace::save(it, path)
}
implements!(Trace: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, PartialEq, Eq);

fn vram_report_fields(it: &mut VramReport) {
    let _: &mut u64 = &mut it.runtime_free_bytes;
    let _: &mut Option<u64> = &mut it.card_free_bytes;
    let _: &mut u64 = &mut it.free_after_bytes;
    let _: &mut u64 = &mut it.reserve_bytes;
    let _: &mut u64 = &mut it.cache_bytes;
    let _: &mut usize = &mut it.segments;
    let _: &mut u64 = &mut it.shrunk_bytes;
    let _: &mut u64 = &mut it.ring_bytes;
    let _: &mut usize = &mut it.ring_slots;
}
implements!(VramReport: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize);

fn warning_fields(it: &mut Warning) {
    let _: &mut WarningKind = &mut it.kind;
    let _: &mut String = &mut it.message;
    let _: &mut String = &mut it.remedy;
}
implements!(Warning: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, PartialEq, Eq, Display, Serialize);

fn warning_kind_variants(it: WarningKind) -> WarningKind {
    match it {
        WarningKind::PinRefused => WarningKind::PinRefused,
        WarningKind::LockRefused => WarningKind::LockRefused,
        WarningKind::OnFile => WarningKind::OnFile,
        WarningKind::RouteChanged => WarningKind::RouteChanged,
        WarningKind::StagingPageable => WarningKind::StagingPageable,
        WarningKind::NoSpares => WarningKind::NoSpares,
        WarningKind::VramShort => WarningKind::VramShort,
        WarningKind::CardFigureMissing => WarningKind::CardFigureMissing,
        other => other,
    }
}
const _: () = {
    assert!(WarningKind::PinRefused as usize == 0);
    assert!(WarningKind::LockRefused as usize == 1);
    assert!(WarningKind::OnFile as usize == 2);
    assert!(WarningKind::RouteChanged as usize == 3);
    assert!(WarningKind::StagingPageable as usize == 4);
    assert!(WarningKind::NoSpares as usize == 5);
    assert!(WarningKind::VramShort as usize == 6);
    assert!(WarningKind::CardFigureMissing as usize == 7);
};
implements!(WarningKind: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq, Hash);

fn hal_is_exported(it: expert_memory::hal::Route) -> hostpin_hal::Route {
    it
}
