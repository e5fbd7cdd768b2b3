//! Whether an APU works from memory of its own or from the system's RAM.
//!
//! HIP calls both integrated. But firmware can carve out most of a machine's RAM for the GPU, and
//! the system then neither sees nor counts that part.

/// The carved-out bytes that an APU allocates from, unless it shares RAM. `total` is the runtime's
/// figure, `pools` amdgpu's sizes of VRAM and GTT, and `ram` all that the system has.
pub(super) fn own_bytes(total: u64, pools: Option<(u64, Option<u64>)>, ram: u64) -> Option<u64> {
    match pools {
        // The kernel serves the runtime from one pool, by a rule that has changed between versions.
        // The runtime's total shows which.
        Some((vram, gtt)) => {
            let gtt = gtt.unwrap_or(total.saturating_sub(vram));
            (total.abs_diff(vram) <= total.abs_diff(gtt)).then_some(vram.min(total))
        }
        // On Windows the total is the carve-out plus some of RAM, so what exceeds RAM is its own.
        // Less than half of RAM is not worth giving up the shared part for.
        None => total.checked_sub(ram).filter(|&own| own >= ram / 2),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_linux_the_pool_that_the_runtime_reports_decides() {
        assert_eq!(own_bytes(96, Some((96, Some(16))), 32), Some(96));
        assert_eq!(own_bytes(112, Some((96, Some(16))), 32), Some(96));
        assert_eq!(own_bytes(96, Some((96, None)), 32), Some(96));
        assert_eq!(own_bytes(32, Some((32, Some(48))), 96), Some(32));
        assert_eq!(own_bytes(48, Some((32, Some(48))), 96), None);
        assert_eq!(own_bytes(16, Some((96, Some(16))), 32), None);
        assert_eq!(own_bytes(120, Some((1, None)), 127), None);
    }

    #[test]
    fn elsewhere_only_what_cannot_be_ram_is_its_own() {
        assert_eq!(own_bytes(112, None, 32), Some(80));
        assert_eq!(own_bytes(112, None, 64), Some(48));
        assert_eq!(own_bytes(109, None, 96), None);
        assert_eq!(own_bytes(16, None, 32), None);
    }
}
