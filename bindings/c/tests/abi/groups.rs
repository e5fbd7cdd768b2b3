//! Several devices, and the route that only a store takes.

use std::ptr;

use expert_memory::SyntheticModel;
use hostpin_c::*;

use crate::rig::*;

fn load(
    rig: &Rig,
    members: *const HostpinMember,
    count: usize,
) -> Result<Handle<HostpinGroup>, Failure> {
    Handle::make(hostpin_group_release, |out| unsafe {
        hostpin_group_load(members, count, rig.source.get(), &config(), out)
    })
}

#[test]
fn a_group_serves_each_layer_from_its_members_store_and_reports_on_all() {
    /// A member as a later header has it.
    #[repr(C)]
    struct Longer(HostpinMember, u64);

    let (rigs, layers) = ([Rig::new(), Rig::new()], [1, 0]);
    let members = [0, 1].map(|at| {
        let (struct_size, backend) = (size_of::<Longer>(), &rigs[at].backend);
        Longer(
            HostpinMember { struct_size, backend, layer_count: 1, layers: &layers[at], ..init() },
            0,
        )
    });
    let group = load(&rigs[0], members.as_ptr().cast(), 2).unwrap();
    for layer in [0, 1] {
        let mut position = 9;
        ok(hostpin_group_position(group.get(), layer, Some(&mut position)));
        assert_eq!(position, 1 - layer as usize);
        let store = Handle::make(hostpin_store_release, |out| {
            hostpin_group_store(group.get(), position, out)
        });
        let lease = rigs[position].fetch(&store.unwrap(), &[id(layer, 7)]).unwrap();
        rigs[position].sim.run_all();
        let found = rigs[position].sim.peek(view(&lease, 0, 1).device_address, PARTS[1]).unwrap();
        assert_eq!(found, weights(id(layer, 7), 1));
    }
    ok(hostpin_group_end_token(group.get()));
    let stats = get(|out| unsafe { hostpin_group_stats(group.get(), out) });
    assert_eq!((stats.tokens, stats.lookups), (1, 2));
    Handle::make(hostpin_profile_release, |out| hostpin_group_profile(group.get(), out)).unwrap();

    let report =
        Handle::make(hostpin_report_release, |out| hostpin_group_report(group.get(), out)).unwrap();
    let (figures, mut json) =
        (get(|out| unsafe { hostpin_report_figures(report.get(), out) }), ptr::null());
    ok(hostpin_report_json(report.get(), Some(&mut json)));
    assert_eq!((figures.total.experts, figures.vram.experts), (16, 8));
    assert!(text(json).contains(r#""layers":[1]"#));
    let beyond =
        Handle::make(hostpin_store_release, |out| hostpin_group_store(group.get(), 2, out));
    fails(beyond, HostpinStatus::Invalid, "`position` is 2");
    drop(group);
    rigs.iter().for_each(Rig::assert_clean);
}

#[test]
fn bad_members_are_refused_by_name() {
    let (rig, invalid) = (Rig::new(), HostpinStatus::Invalid);
    let member = HostpinMember { backend: &rig.backend, ..init() };
    fails(load(&rig, ptr::null(), 1), invalid, "`members[0]` is null");
    fails(load(&rig, ptr::null(), 0), invalid, "not 0");
    fails(load(&rig, &member, usize::MAX), invalid, "`members` has");
    fails(load(&rig, &init(), 1), invalid, "`backend` is null");
    fails(load(&rig, &HostpinMember { layer_count: 1, ..member }, 1), invalid, "`layers` is null");
    fails(load(&rig, &HostpinMember { weight: -1.0, ..member }, 1), invalid, "positive");
}

#[test]
fn a_models_file_is_pinned_in_place_and_an_engines_source_is_not() {
    let (mut rig, folder) = (Rig::new(), tempfile::tempdir().unwrap());
    let config = HostpinConfig { route: HostpinRoute::InPlace as u32, ..config() };
    let figures_now = |rig: &Rig| figures(&rig.store(&config).unwrap());
    assert_eq!(
        (figures_now(&rig).route, figures_now(&rig).warning_count),
        (HostpinRoute::Register, 1)
    );

    let path = folder.path().join("model.safetensors");
    SyntheticModel::new(vec![PARTS.into(); 2], EXPERTS).write(&path).unwrap();
    let open = |out: Option<&mut _>| unsafe { hostpin_source_open(c_path(&path).as_ptr(), 0, out) };
    rig.source = Handle::make(hostpin_source_release, open).unwrap();
    assert_eq!(
        (figures_now(&rig).route, figures_now(&rig).warning_count),
        (HostpinRoute::InPlace, 0)
    );
}
