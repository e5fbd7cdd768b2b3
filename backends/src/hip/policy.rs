//! How HIP wants its pinned memory cut.

use bytesize::ByteSize;
use hostpin_hal::ChunkPolicy;

use crate::native::wddm_remedy;

/// Memory is allocated, not registered: AMD's queues stall whenever the kernel moves a registered
/// page. `gtt_free_bytes` is a hard stop, because amdgpu grants pins past it and then loses the
/// device at the first copy.
pub(super) fn policy(gtt_free_bytes: Option<u64>) -> ChunkPolicy {
    let mut policy = ChunkPolicy::default();
    if cfg!(windows) {
        policy.reserve = 512 << 20;
    }
    policy.max_total = gtt_free_bytes.and_then(|bytes| bytes.try_into().ok());
    let raise = "raise it with the kernel parameters ttm.pages_limit and amdgpu.gttsize";
    policy.remedy = match (gtt_free_bytes.map(ByteSize), wddm_remedy()) {
        (Some(free), _) => format!("amdgpu's GTT limit leaves {free} to pin; {raise}."),
        (None, Some(remedy)) => remedy.into(),
        (None, None) => format!("amdgpu's GTT limit is half of RAM by default; {raise}."),
    };
    policy
}
