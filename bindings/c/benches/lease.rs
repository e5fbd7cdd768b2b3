//! What the C interface adds to leasing a layer's experts: `cargo bench -p hostpin-c`.

use std::{error::Error, hint::black_box, ptr, sync::Arc, time::Instant};

use expert_memory::{Config, ExpertId, Store, SyntheticModel};
use hostpin_backends::host::Host;
use hostpin_c::*;
use hostpin_hal::HostTimeline;

const ROUTED: usize = 8;

/// Nanoseconds for one call, over a short round.
fn round(call: impl Fn()) -> f64 {
    let started = Instant::now();
    (0..256).for_each(|_| call());
    started.elapsed().as_secs_f64() * 1e9 / 256.0
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let model = SyntheticModel::new(vec![vec![256; 3]; 48], 128).write(folder.path().join("m"))?;
    let store = HostpinStore(Store::load(Host::new(), Arc::new(model), &Config::default())?);
    let timeline = HostpinTimeline(HostTimeline::shared());
    let ids: [_; ROUTED] = std::array::from_fn(|at| ExpertId::new(20, 13 * at as u32));
    let c_ids = ids.map(HostpinExpertId::from);

    let rust = || {
        for view in store.0.lease(black_box(&ids), &timeline.0).expect("a lease").experts() {
            black_box((
                view.size(),
                view.tier(),
                view.device_address(),
                view.host_bytes(),
                view.device_alias(),
            ));
        }
    };
    // SAFETY: the calls follow the header's rules, and all zeros are a view.
    let c = || unsafe {
        let (mut lease, ids) = (ptr::null_mut(), black_box(c_ids.as_ptr()));
        let status =
            hostpin_store_lease(Some(&store), ids, ROUTED, Some(&timeline), Some(&mut lease));
        assert_eq!(status, HostpinStatus::Ok);
        for position in 0..ROUTED {
            let mut view =
                HostpinView { struct_size: size_of::<HostpinView>(), ..std::mem::zeroed() };
            let status = hostpin_lease_view(lease.as_ref(), position, HOSTPIN_WHOLE, &mut view);
            assert_eq!(status, HostpinStatus::Ok);
            black_box(view);
        }
        hostpin_lease_release(lease);
    };
    // In turns, so that both meet the same machine, and the fastest round of each.
    let rounds = (0..2000).map(|_| (round(rust), round(c)));
    let (rust, c) = rounds.fold((f64::MAX, f64::MAX), |a, b| (a.0.min(b.0), a.1.min(b.1)));
    println!(
        "lease {ROUTED} experts, view each, release: {rust:.0} ns in Rust, {c:.0} ns through C"
    );
    Ok(())
}
