// A decode step that is captured once in a CUDA graph, and launched for every token. The expert ids
// are read on the device, so the host does nothing between layers. It checks every byte.
#include <cuda_runtime.h>

#include <numeric>
#include <random>

#include "engine.hpp"

static const Model model = {4, 16, {200'000, 200'000, 100'001}};
static const uint32_t top_k = 3, tokens = 24;
static const uint64_t expert_bytes =
    std::accumulate(model.part_bytes.begin(), model.part_bytes.end(), uint64_t{0});

static void check(cudaError_t error) {
    if (error != cudaSuccess) {
        std::fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
        std::exit(EXIT_FAILURE);
    }
}

// Stands in for a fused kernel: each block copies one routed expert's part to its row of `out`.
__global__ void gather(HostpinBankView weights, const int32_t *slots, uint8_t *out, uint64_t row) {
    int32_t slot = slots[blockIdx.x];
    if (slot < 0) return;  // Padding.
    uint64_t address = weights.device_address + static_cast<uint64_t>(slot) * weights.stride;
    for (uint64_t at = threadIdx.x; at < weights.bytes; at += blockDim.x)
        out[blockIdx.x * row + at] = reinterpret_cast<const uint8_t *>(address)[at];
}

struct Engine {
    cudaStream_t stream;
    HostpinTimeline *timeline;
    HostpinStore *store;
    std::vector<HostpinBank *> banks;  // Kept for as long as the graph, which has their addresses.
    int32_t *ids, *slots;              // On the device: top_k ids for each layer, and top_k slots.
    uint8_t *out;                      // On the device: a row for each id.

    void launch_experts(uint32_t layer) {
        uint8_t *to = out + layer * top_k * expert_bytes;
        for (uint32_t part = 0; part < model.part_bytes.size(); part++) {
            HostpinBankView weights = HOSTPIN_INIT(HostpinBankView);
            check(hostpin_bank_view(banks[layer], part, &weights));
            gather<<<top_k, 256, 0, stream>>>(weights, slots, to, expert_bytes);
            check(cudaGetLastError());
            to += weights.bytes;
        }
    }

    void enqueue_layers() {
        for (uint32_t layer = 0; layer < model.layers; layer++) {
            const int32_t *routed = ids + layer * top_k;  // Where the router's kernel writes.
            check(hostpin_store_resolve_i32(store, layer, routed, slots, top_k, timeline));
            launch_experts(layer);  // Reads device_address + slot * stride.
        }
    }

    cudaGraphExec_t capture() {
        uint32_t can_capture;
        check(hostpin_store_can_capture(store, &can_capture));
        if (!can_capture) return nullptr;

        cudaGraph_t graph;
        cudaGraphExec_t executable;
        check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        enqueue_layers();
        check(cudaStreamEndCapture(stream, &graph));
        check(cudaGraphInstantiateWithFlags(&executable, graph, 0));
        check(cudaGraphDestroy(graph));
        return executable;
    }

    void decode(cudaGraphExec_t graph) {
        HostpinStep *step;
        check(hostpin_store_begin_step(store, timeline, &step));
        if (graph) {
            check(cudaGraphLaunch(graph, stream));
        } else {
            enqueue_layers();
        }
        check(hostpin_step_finish(step));  // Only now is the token known to be right.
        hostpin_step_release(step);
    }
};

// Mostly the last experts of each layer, which a cold cache does not hold.
static std::vector<int32_t> route(uint32_t token) {
    std::mt19937 random(token);
    std::vector<int32_t> ids(model.layers * top_k);
    for (size_t i = 0; i < ids.size(); i++) {
        uint32_t among = i % top_k == 0 ? model.experts : 3;
        ids[i] = static_cast<int32_t>(model.experts - 1 - random() % among);
    }
    return ids;
}

static void verify(const std::vector<int32_t> &ids, const uint8_t *out) {
    for (uint32_t i = 0; i < ids.size(); i++) {
        HostpinExpertId id = {i / top_k, static_cast<uint32_t>(ids[i])};
        for (uint32_t part = 0; part < model.part_bytes.size(); part++) {
            model.compute(id, part, out, model.part_bytes[part]);
            out += model.part_bytes[part];
        }
    }
}

int main() {
    int devices;
    if (cudaError_t error = cudaGetDeviceCount(&devices)) {
        std::printf("skipped: %s\n", cudaGetErrorString(error));
        return 77;
    }

    // What the engine has anyway.
    Engine engine;
    const size_t id_bytes = model.layers * top_k * sizeof(int32_t);
    std::vector<uint8_t> out(model.layers * top_k * expert_bytes);
    check(cudaSetDevice(0));
    check(cudaStreamCreateWithFlags(&engine.stream, cudaStreamNonBlocking));
    check(cudaMalloc(&engine.ids, id_bytes));
    check(cudaMalloc(&engine.slots, top_k * sizeof(int32_t)));
    check(cudaMalloc(&engine.out, out.size()));

    // What it adds: a store in its context, with a quarter of the experts cached.
    HostpinBackend *backend;
    HostpinSource *source = model.source();
    HostpinConfig config = HOSTPIN_INIT(HostpinConfig);
    config.flags = HOSTPIN_CONFIG_RESOLVE;
    config.vram_budget = hostpin_some(model.layers * model.experts * expert_bytes / 4);
    check(hostpin_set_log_callback(HOSTPIN_LOG_LEVEL_WARNING, print_message, nullptr));
    check(hostpin_backend_adopt_cuda(nullptr, nullptr, &backend));
    check(hostpin_timeline_adopt(backend, engine.stream, nullptr, &engine.timeline));
    check(hostpin_store_load(backend, source, &config, &engine.store));
    hostpin_source_release(source);
    hostpin_backend_release(backend);
    engine.banks.resize(model.layers);
    for (uint32_t layer = 0; layer < model.layers; layer++)
        check(hostpin_store_bank(engine.store, layer, &engine.banks[layer]));

    cudaGraphExec_t graph = engine.capture();
    for (uint32_t token = 0; token < tokens; token++) {
        std::vector<int32_t> ids = route(token);
        check(cudaMemcpyAsync(engine.ids, ids.data(), id_bytes, cudaMemcpyDefault, engine.stream));
        engine.decode(graph);
        check(cudaMemcpy(out.data(), engine.out, out.size(), cudaMemcpyDefault));
        verify(ids, out.data());
    }

    HostpinStats stats = HOSTPIN_INIT(HostpinStats);
    check(hostpin_store_stats(engine.store, &stats));
    std::printf("every byte is right, %s a graph; %llu swaps\n", graph ? "with" : "without",
                static_cast<unsigned long long>(stats.swaps));
    expect(stats.hits > 0 && stats.swaps > 0, "hits and swaps");

    if (graph) check(cudaGraphExecDestroy(graph));
    for (HostpinBank *bank : engine.banks) hostpin_bank_release(bank);
    hostpin_store_release(engine.store);
    hostpin_timeline_release(engine.timeline);
    check(cudaFree(engine.out));
    check(cudaFree(engine.slots));
    check(cudaFree(engine.ids));
    check(cudaStreamDestroy(engine.stream));
}
