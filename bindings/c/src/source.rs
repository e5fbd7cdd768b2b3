//! A model's experts: from its files, or from the engine's own list and callback.

use std::{
    collections::BTreeMap,
    ffi::{CString, c_char, c_int, c_void},
    io, slice,
    sync::{Arc, OnceLock},
};

use expert_memory::{Catalog, Expert, ExpertId, ExpertSource, Model, Part};
use hostpin_hal::Held;

use crate::{
    HostpinKeepAlive, HostpinStatus,
    arguments::{UserData, array, check_flags, file, null, out_of_range, required, to_usize},
    handle::{create, release},
    sized::{self, Input, SizedStruct},
    status::{Failure, Result, c_string, guard},
};

/// For `hostpin_source_open`: read through the page cache, which is slower from a cold disk and
/// leaves the files cached for the next start.
pub const HOSTPIN_SOURCE_NO_DIRECT_READS: u32 = 1;

/// An expert, by the model's own numbers, which may have gaps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct HostpinExpertId {
    /// The layer.
    pub layer: u32,
    /// The expert within the layer.
    pub expert: u32,
}

impl From<HostpinExpertId> for ExpertId {
    fn from(id: HostpinExpertId) -> Self {
        Self::new(id.layer, id.expert)
    }
}

impl From<ExpertId> for HostpinExpertId {
    fn from(id: ExpertId) -> Self {
        Self { layer: id.layer, expert: id.expert }
    }
}

/// A model's experts and a way to read them. An expert is a few parts, its tensors, that always
/// move together; hostpin never decodes them.
pub struct HostpinSource {
    pub(crate) inner: Arc<dyn ExpertSource>,
    ids: Vec<HostpinExpertId>,
    /// For each expert that was asked about, the name and the type of each part.
    labels: Vec<OnceLock<Vec<[CString; 2]>>>,
}

impl HostpinSource {
    fn new(source: impl ExpertSource + 'static) -> Self {
        let ids: Vec<_> = source.catalog().experts().iter().map(|it| it.id.into()).collect();
        Self { inner: Arc::new(source), labels: vec![OnceLock::new(); ids.len()], ids }
    }

    fn part(&self, id: HostpinExpertId, part: u32) -> Result<&Part> {
        let parts = &self.inner.catalog().expert(id.into())?.parts;
        parts.get(part as usize).ok_or_else(|| out_of_range("part", part as usize, parts.len()))
    }
}

/// One part of one of the engine's own experts.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HostpinPartSpec {
    /// Its expert, whose parts are numbered from 0 in the order in which they are listed.
    pub id: HostpinExpertId,
    /// Its length.
    pub bytes: u64,
}

/// Fills all `bytes` of `into` from a part, starting `offset` bytes into it, and returns 0. Any
/// other number fails the call that needed the bytes, and is quoted in its error.
///
/// Many threads call it at once, and also after the load for experts that are not in RAM.
pub type HostpinReadFn = Option<
    unsafe extern "C-unwind" fn(
        user_data: *mut c_void,
        id: HostpinExpertId,
        part: u32,
        offset: u64,
        into: *mut c_void,
        bytes: usize,
    ) -> c_int,
>;

/// The engine's own experts. A sized struct.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct HostpinSourceInfo {
    /// Set by `HOSTPIN_INIT`.
    pub struct_size: usize,
    /// The length of `parts`.
    pub part_count: usize,
    /// Every part of every expert.
    pub parts: *const HostpinPartSpec,
    /// The first argument of `read`.
    pub user_data: *mut c_void,
    /// Reads the parts.
    pub read: HostpinReadFn,
}

// SAFETY: it is laid out as the trait asks, which `.ci/c` checks.
unsafe impl SizedStruct for HostpinSourceInfo {}
// SAFETY: its fields are integers and pointers that may be null.
unsafe impl Input for HostpinSourceInfo {}

/// One part of an expert, as its file describes it. A sized struct whose pointers live as long as
/// the source's handle.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct HostpinPartInfo {
    /// Set by `HOSTPIN_INIT`.
    pub struct_size: usize,
    /// The tensor's name, or "".
    pub name: *const c_char,
    /// The element type, such as "BF16" or "Q4_K", or "".
    pub dtype: *const c_char,
    /// The length of `shape`.
    pub rank: usize,
    /// The shape of this expert's share of the tensor, outermost dimension first.
    pub shape: *const u64,
    /// The part's length.
    pub bytes: u64,
}

// SAFETY: it is laid out as the trait asks, which `.ci/c` checks.
unsafe impl SizedStruct for HostpinPartInfo {}

struct Engine {
    catalog: Catalog,
    read: unsafe extern "C-unwind" fn(
        *mut c_void,
        HostpinExpertId,
        u32,
        u64,
        *mut c_void,
        usize,
    ) -> c_int,
    user_data: UserData,
    _keep_alive: Option<Held>,
}

impl ExpertSource for Engine {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn read(&self, id: ExpertId, part: usize, offset: usize, into: &mut [u8]) -> io::Result<()> {
        let (start, len) = (into.as_mut_ptr().cast(), into.len());
        // SAFETY: the header's rules, and the buffer is exclusive.
        match unsafe {
            (self.read)(self.user_data.0, id.into(), part as u32, offset as u64, start, len)
        } {
            0 => Ok(()),
            code => Err(io::Error::other(format!("the read callback returned {code}"))),
        }
    }
}

/// Opens a GGUF file, a safetensors file, any shard of either, a safetensors index, or a folder
/// that holds one model. A download that is not over is refused. An expert's parts are in the byte order of
/// their tensors' names. `flags` is 0 or `HOSTPIN_SOURCE_NO_DIRECT_READS`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_source_open(
    path: *const c_char,
    flags: u32,
    out: Option<&mut *mut HostpinSource>,
) -> HostpinStatus {
    create(out, || {
        check_flags(flags, HOSTPIN_SOURCE_NO_DIRECT_READS)?;
        // SAFETY: the header's rules.
        let model = Model::open(unsafe { file(path, "path") }?)?;
        Ok(HostpinSource::new(model.direct_reads(flags & HOSTPIN_SOURCE_NO_DIRECT_READS == 0)))
    })
}

/// Makes a source of the engine's own experts, each of 1 byte to 64 GiB. `keep_alive` covers the
/// callback and its `user_data`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_source_create(
    info: *const HostpinSourceInfo,
    keep_alive: Option<&HostpinKeepAlive>,
    out: Option<&mut *mut HostpinSource>,
) -> HostpinStatus {
    let keep_alive = HostpinKeepAlive::hold(keep_alive);
    create(out, || {
        // SAFETY: the header's rules.
        let info = unsafe { sized::read(info, "info") }?;
        let mut experts = BTreeMap::<ExpertId, Vec<Part>>::new();
        // SAFETY: the header's rules.
        for part in unsafe { array(info.parts, info.part_count, "parts") }? {
            let bytes = to_usize(part.bytes, "bytes")?;
            experts.entry(part.id.into()).or_default().push(Part::new("", bytes));
        }
        let experts = experts.into_iter().map(|(id, parts)| Expert::new(id, parts));
        Ok(HostpinSource::new(Engine {
            read: required(info.read, "read")?,
            catalog: Catalog::new(experts.collect())?,
            user_data: UserData(info.user_data),
            _keep_alive: keep_alive,
        }))
    })
}

/// Lists the experts in (layer, expert) order. The array lives as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_source_experts(
    source: Option<&HostpinSource>,
    out: Option<&mut *const HostpinExpertId>,
    out_count: Option<&mut usize>,
) -> HostpinStatus {
    guard(|| {
        let (out, count) = (required(out, "out")?, required(out_count, "out_count")?);
        let ids = &required(source, "source")?.ids;
        (*out, *count) = (ids.as_ptr(), ids.len());
        Ok(())
    })
}

/// Counts an expert's parts.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_source_part_count(
    source: Option<&HostpinSource>,
    id: HostpinExpertId,
    out: Option<&mut u32>,
) -> HostpinStatus {
    guard(|| {
        let expert = required(source, "source")?.inner.catalog().expert(id.into())?;
        *required(out, "out")? = expert.parts.len() as u32;
        Ok(())
    })
}

/// Describes a part.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_source_part_info(
    source: Option<&HostpinSource>,
    id: HostpinExpertId,
    part: u32,
    out: *mut HostpinPartInfo,
) -> HostpinStatus {
    guard(|| {
        let source = required(source, "source")?;
        let Part { shape, bytes, .. } = source.part(id, part)?;
        let catalog = source.inner.catalog();
        let index = catalog.index_of(id.into())?;
        let labels = source.labels[index].get_or_init(|| {
            let parts = catalog.experts()[index].parts.iter();
            parts.map(|part| [c_string(&part.name), c_string(&part.dtype)]).collect()
        });
        let [name, dtype] = &labels[part as usize];
        let info = HostpinPartInfo {
            struct_size: 0,
            name: name.as_ptr(),
            dtype: dtype.as_ptr(),
            rank: shape.len(),
            shape: shape.as_ptr(),
            bytes: *bytes as u64,
        };
        // SAFETY: the header's rules.
        unsafe { sized::write(out, info) }
    })
}

/// Reads `bytes` of a part from `offset` on, such as for an expert in `HOSTPIN_TIER_FILE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_source_read(
    source: Option<&HostpinSource>,
    id: HostpinExpertId,
    part: u32,
    offset: u64,
    into: *mut c_void,
    bytes: usize,
) -> HostpinStatus {
    guard(|| {
        let source = required(source, "source")?;
        let len = source.part(id, part)?.bytes;
        let name = ExpertId::from(id);
        if offset.checked_add(bytes as u64).is_none_or(|end| end > len as u64) {
            return Err(Failure::invalid(format!(
                "{bytes} bytes at {offset} are outside part {part} of {name}, which has {len}"
            )));
        }
        let into = match into.cast::<u8>() {
            _ if bytes == 0 => return Ok(()),
            start if start.is_null() => return Err(null("into")),
            // SAFETY: the header's rules. A slice must be initialised, and C's buffer may not be.
            start => unsafe {
                start.write_bytes(0, bytes);
                slice::from_raw_parts_mut(start, bytes)
            },
        };
        let read = source.inner.read(name, part as usize, offset as usize, into);
        read.map_err(|cause| Failure(HostpinStatus::Io, format!("reading {name}: {cause}")))
    })
}

/// Releases a source.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_source_release(source: *mut HostpinSource) {
    // SAFETY: the header's rules.
    unsafe { release(source) }
}
