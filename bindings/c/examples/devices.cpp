// Choosing what to run on: the engine's own stream, several GPUs, or someone else's machine.
#include "engine.hpp"

// For an engine that has CUDA running. This example has not, and only compiles it.
void adopt(void *stream, HostpinBackend *&backend, HostpinTimeline *&timeline) {
    check(hostpin_backend_adopt_cuda(nullptr, nullptr, &backend));  // The current context.
    check(hostpin_timeline_adopt(backend, stream, nullptr, &timeline));
}

// Two simulated cards, of which the first takes three quarters of the layers.
static void share_a_model() {
    Model model;
    HostpinSource *source = model.source();
    HostpinBackend *cards[2];
    for (HostpinBackend *&card : cards) check(hostpin_backend_open("sim", nullptr, &card));

    HostpinMember members[2] = {HOSTPIN_INIT(HostpinMember), HOSTPIN_INIT(HostpinMember)};
    members[0].backend = cards[0], members[0].weight = 3;  // Without weights, by free VRAM.
    members[1].backend = cards[1], members[1].weight = 1;
    HostpinGroup *group;
    check(hostpin_group_load(members, 2, source, nullptr, &group));

    size_t position;
    HostpinStore *store;
    check(hostpin_group_position(group, model.layers - 1, &position));
    check(hostpin_group_store(group, position, &store));  // It serves that layer as any store does.
    expect(position == 1, "the last layer on the second card");
    expect(figures_of(store).total.experts == model.layers * model.experts / 4, "a quarter");

    hostpin_group_release(group);
    hostpin_store_release(store);
    for (HostpinBackend *card : cards) hostpin_backend_release(card);
    hostpin_source_release(source);
}

// The Arc A770's driver cannot register memory, so asking for that route gets a warning.
static void visit_another_machine() {
    HostpinBackend *host, *backend;
    check(hostpin_backend_open("host", nullptr, &host));
    check(hostpin_backend_limit(host, "arc-a770", &backend));
    hostpin_backend_release(host);

    HostpinSource *source = Model().source();
    HostpinConfig config = HOSTPIN_INIT(HostpinConfig);
    config.route = HOSTPIN_ROUTE_REGISTER;
    HostpinComplement *complement;
    check(hostpin_complement_load(backend, source, &config, &complement));

    HostpinReport *report;
    HostpinWarning warning = HOSTPIN_INIT(HostpinWarning);
    check(hostpin_complement_report(complement, &report));
    check(hostpin_report_warning(report, 0, &warning));
    expect(warning.kind == HOSTPIN_WARNING_KIND_ROUTE_CHANGED, "a warning about the route");
    std::printf("%s %s\n", warning.message, warning.remedy);

    hostpin_report_release(report);
    hostpin_backend_release(backend);
    hostpin_source_release(source);
    hostpin_complement_release(complement);
}

static void list_devices() {
    for (const char *vendor : {"cuda", "hip", "level-zero", "host"}) {
        size_t count;
        if (hostpin_device_count(vendor, &count) != HOSTPIN_STATUS_OK) {
            std::puts(hostpin_last_error());
        }
        for (size_t index = 0; index < count; index++) {
            HostpinDeviceInfo info = HOSTPIN_INIT(HostpinDeviceInfo);
            check(hostpin_device_info(vendor, index, &info));
            std::printf("%s %u: %s %s\n", info.backend, info.index, info.name, info.pci);
        }
    }
}

int main() {
    list_devices();
    share_a_model();
    visit_another_machine();
}
