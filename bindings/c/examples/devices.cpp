// Choosing what to run on: the engine's own stream, several GPUs, or someone else's machine.
#include "engine.hpp"

// For an engine that has CUDA running. This example has not, and only compiles it.
void adopt(void *stream, HostpinBackend *&backend, HostpinTimeline *&timeline) {
    check(hostpin_backend_adopt_cuda(nullptr, nullptr, &backend));  // The current context.
    check(hostpin_timeline_adopt(backend, stream, nullptr, &timeline));
}

static HostpinStore *load_share(HostpinBackend *backend, HostpinSource *source, uint32_t rank,
                                uint32_t ranks, uint64_t ram_bytes) {
    const HostpinExpertId *all;
    size_t count;
    check(hostpin_source_experts(source, &all, &count));
    std::vector<HostpinExpertId> share;
    for (size_t i = 0; i < count; i++)
        if (all[i].layer % ranks == rank) share.push_back(all[i]);

    HostpinConfig config = HOSTPIN_INIT(HostpinConfig);
    config.experts = share.data();
    config.expert_count = share.size();
    config.ram_budget = hostpin_some(ram_bytes / ranks);
    HostpinStore *store;
    check(hostpin_store_load(backend, source, &config, &store));
    return store;
}

// Two simulated cards, of which each takes half of the layers.
static void share_a_model() {
    Model model;
    HostpinSource *source = model.source();
    for (uint32_t rank = 0; rank < 2; rank++) {
        HostpinBackend *backend;
        check(hostpin_backend_open("sim", nullptr, &backend));
        HostpinStore *store = load_share(backend, source, rank, 2, 1 << 30);
        expect(figures_of(store).total.experts == model.layers * model.experts / 2, "half");
        hostpin_backend_release(backend);
        hostpin_store_release(store);
    }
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
