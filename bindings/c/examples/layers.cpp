// A prompt that goes by whole layers, and a batch that brings only the experts that it routes to.
// It runs on the host backend, whose device addresses are pointers, and checks every byte.
#include "engine.hpp"

static const Model model;

static void check_expert(HostpinExpertId id, uint32_t part, const HostpinLayerView &weights) {
    uint64_t address = weights.device_address + id.expert * weights.stride;
    model.compute(id, part, reinterpret_cast<void *>(address), weights.bytes);
}

static void launch(uint32_t layer, uint32_t part, const HostpinLayerView &weights) {
    for (uint32_t expert = 0; expert < model.experts; expert++) {
        check_expert({layer, expert}, part, weights);
    }
}

static std::vector<HostpinExpertId> routing_of_last_tokens() {
    std::vector<HostpinExpertId> ids;
    for (uint32_t layer = 0; layer < model.layers; layer++) ids.push_back({layer, model.experts - 1});
    return ids;
}

static void prompt(HostpinStore *store, HostpinTimeline *timeline) {
    HostpinLayerStream *stream;
    check(hostpin_store_stream_layers(store, timeline, &stream));
    for (uint32_t layer = 0; layer < model.layers; layer++) {
        HostpinLayerRequest request = HOSTPIN_INIT(HostpinLayerRequest);
        request.layer = layer;
        check(hostpin_layer_stream_load(stream, &request));
        for (uint32_t part = 0; part < model.part_bytes.size(); part++) {
            HostpinLayerView weights = HOSTPIN_INIT(HostpinLayerView);
            check(hostpin_layer_stream_view(stream, part, &weights));
            launch(layer, part, weights);  // Reads device_address + expert * stride.
        }
    }
    std::vector<HostpinExpertId> used = routing_of_last_tokens();
    check(hostpin_store_count_uses(store, used.data(), used.size()));
    hostpin_layer_stream_release(stream);  // The kernels are enqueued, and need not have run.
}

// One part at a time, which works however little VRAM the stream has.
static void batch(HostpinStore *store, HostpinTimeline *timeline) {
    HostpinLayerStream *stream;
    check(hostpin_store_stream_layers(store, timeline, &stream));
    for (uint32_t layer = 0; layer < model.layers; layer++) {
        std::vector<uint32_t> routed = {9, layer, 14, 9};
        for (uint32_t part = 0; part < model.part_bytes.size(); part++) {
            HostpinLayerRequest request = HOSTPIN_INIT(HostpinLayerRequest);
            request.layer = layer;
            request.experts = routed.data();
            request.expert_count = routed.size();
            request.part = hostpin_some(part);
            check(hostpin_layer_stream_load(stream, &request));
            HostpinLayerView weights = HOSTPIN_INIT(HostpinLayerView);
            check(hostpin_layer_stream_view(stream, part, &weights));
            for (uint32_t expert : routed) check_expert({layer, expert}, part, weights);
        }
    }
    hostpin_layer_stream_release(stream);
}

int main() {
    check(hostpin_set_log_callback(HOSTPIN_LOG_LEVEL_WARNING, print_message, nullptr));
    HostpinBackend *backend;
    HostpinTimeline *timeline;
    check(hostpin_backend_open("host", nullptr, &backend));
    check(hostpin_timeline_host(&timeline));
    HostpinSource *source = model.source();

    HostpinConfig config = HOSTPIN_INIT(HostpinConfig);
    config.flags = HOSTPIN_CONFIG_WHOLE_LAYERS | HOSTPIN_CONFIG_BANK_BY_PART;
    config.vram_budget = hostpin_some(2'000'000);
    HostpinStore *store;
    check(hostpin_store_load(backend, source, &config, &store));

    batch(store, timeline);
    check(hostpin_store_settle(store));
    prompt(store, timeline);
    check(hostpin_store_settle(store));
    for (HostpinExpertId id : routing_of_last_tokens()) {
        HostpinLease *lease;
        HostpinView view = HOSTPIN_INIT(HostpinView);
        check(hostpin_store_lease(store, &id, 1, timeline, &lease));
        check(hostpin_lease_view(lease, 0, 0, &view));
        expect(view.tier == HOSTPIN_TIER_VRAM, "the prompt's last experts in the cache");
        hostpin_lease_release(lease);
    }
    std::printf("every byte is right\n");

    hostpin_store_release(store);
    hostpin_source_release(source);
    hostpin_timeline_release(timeline);
    hostpin_backend_release(backend);
}
