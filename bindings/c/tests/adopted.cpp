// An engine that owns its context and stream, on the emulated driver of each vendor. Its kernels
// are copies to the host, which that driver runs as late as it may.
#include <deque>
#include <functional>
#include <string>

#include "../examples/engine.hpp"

extern "C" {
int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuDevicePrimaryCtxRelease_v2(int);
int cuCtxPushCurrent_v2(void *), cuCtxPopCurrent_v2(void **);
int cuStreamCreate(void **, unsigned), cuStreamDestroy_v2(void *);
int cuMemcpyDtoHAsync_v2(void *, uint64_t, size_t, void *);
int hipInit(unsigned), hipStreamCreateWithFlags(void **, unsigned), hipStreamDestroy(void *);
int hipMemcpyAsync(void *, uint64_t, size_t, int, void *);
int zeInit(unsigned), zeDriverGet(uint32_t *, void **), zeDeviceGet(void *, uint32_t *, void **);
int zeContextCreate(void *, const void *, void **), zeContextDestroy(void *);
int zeCommandListCreateImmediate(void *, void *, const void *, void **), zeCommandListDestroy(void *);
int zeCommandListAppendMemoryCopy(void *, void *, uint64_t, size_t, void *, uint32_t, void *);
int emulatedVerdict(char *, int);
}

static int releases;
static const HostpinKeepAlive keep_alive = {&releases, [](void *it) { ++*static_cast<int *>(it); }};

static void call(int code) { expect(code == 0, "the driver to succeed"); }

static void serve(HostpinBackend *backend, void *stream,
                  const std::function<int(void *to, uint64_t from, size_t bytes)> &kernel) {
    Model model;
    HostpinSource *source = model.source();
    HostpinConfig config = HOSTPIN_INIT(HostpinConfig);
    config.vram_budget = hostpin_some(1'000'000);
    config.pin_reserve = hostpin_some(0);
    config.ring_slots = 2;
    HostpinStore *store;
    HostpinTimeline *timeline;
    check(hostpin_store_load(backend, source, &config, &store));
    check(hostpin_timeline_adopt(backend, stream, &keep_alive, &timeline));
    hostpin_source_release(source);
    hostpin_backend_release(backend);

    std::deque<std::pair<HostpinExpertId, std::vector<uint8_t>>> seen;
    for (uint32_t i = 0; i < 100; i++) {
        HostpinExpertId id = {i % model.layers, i % 3 == 0 ? 15 : i % 13};
        HostpinLease *lease;
        HostpinView view = HOSTPIN_INIT(HostpinView);
        check(hostpin_store_fetch(store, &id, 1, timeline, &lease));
        check(hostpin_lease_view(lease, 0, 2, &view));
        call(kernel(seen.emplace_back(id, view.bytes).second.data(), view.device_address, view.bytes));
        hostpin_lease_release(lease);
        check(hostpin_store_end_token(store));
    }
    hostpin_timeline_release(timeline);
    hostpin_store_release(store);
    expect(releases == 2, "the context and the stream to be given back");
    for (auto &[id, bytes] : seen) model.compute(id, 2, bytes.data(), bytes.size());
}

int main(int, char **arguments) {
    std::string vendor = arguments[1];
    HostpinBackend *backend;
    void *context, *stream;
    if (vendor == "cuda") {
        call(cuInit(0));
        call(cuDevicePrimaryCtxRetain(&context, 0));
        call(cuCtxPushCurrent_v2(context));
        call(cuStreamCreate(&stream, 1));
        check(hostpin_backend_adopt_cuda(nullptr, &keep_alive, &backend));
        serve(backend, stream, [&](void *to, uint64_t from, size_t bytes) {
            return cuMemcpyDtoHAsync_v2(to, from, bytes, stream);
        });
        call(cuStreamDestroy_v2(stream));
        call(cuCtxPopCurrent_v2(&context));
        call(cuDevicePrimaryCtxRelease_v2(0));
    } else if (vendor == "hip") {
        const int device_to_host = 2;
        call(hipInit(0));
        call(hipStreamCreateWithFlags(&stream, 1));
        check(hostpin_backend_adopt_hip(0, &keep_alive, &backend));
        serve(backend, stream, [&](void *to, uint64_t from, size_t bytes) {
            return hipMemcpyAsync(to, from, bytes, device_to_host, stream);
        });
        call(hipStreamDestroy(stream));
    } else {
        // A ze_context_desc_t, and a ze_command_queue_desc_t for group 1, asynchronous.
        alignas(8) const uint32_t of_context[6] = {0xD}, of_list[10] = {0xE, 0, 0, 0, 1, 0, 0, 2};
        void *driver, *device;
        uint32_t count = 1;
        call(zeInit(0));
        call(zeDriverGet(&count, &driver));
        call(zeDeviceGet(driver, &count, &device));
        call(zeContextCreate(driver, of_context, &context));
        call(zeCommandListCreateImmediate(context, device, of_list, &stream));
        check(hostpin_backend_adopt_level_zero(driver, device, context, &keep_alive, &backend));
        serve(backend, stream, [&](void *to, uint64_t from, size_t bytes) {
            return zeCommandListAppendMemoryCopy(stream, to, from, bytes, nullptr, 0, nullptr);
        });
        call(zeCommandListDestroy(stream));
        call(zeContextDestroy(context));
    }
    char verdict[1024];
    call(emulatedVerdict(verdict, sizeof verdict));
    std::printf("%s: %s\n", vendor.c_str(), *verdict ? verdict : "passed (emulated)");
    return *verdict != 0;
}
