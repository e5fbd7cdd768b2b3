// Prints what llama.cpp allocates on a GPU for each model, under llama-server's defaults and with
// the experts in RAM: a line with the bytes of the weights and of the context.
// The GPU is the CPU's device under another name. With "keys", llama.cpp makes up the tensors.
//
//   [CACHE_TYPE=GGML_NUMBER] sizes files|keys CONTEXT UBATCH MODEL.gguf...
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "ggml-backend-impl.h"
#include "gguf.h"
#include "llama-ext.h"

static ggml_backend_dev_t cpu;
static ggml_backend_device gpu;
static ggml_backend_buffer_type vram;

static void make_gpu() {
    cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    vram = *ggml_backend_cpu_buffer_type();
    vram.device = &gpu;
    vram.iface.get_name = [](auto) { return "GPU"; };
    vram.iface.is_host = nullptr;
    gpu = *cpu;
    gpu.iface.get_name = [](auto) { return "GPU"; };
    gpu.iface.get_type = [](auto) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    gpu.iface.get_buffer_type = [](auto) { return &vram; };
    gpu.iface.supports_op = [](auto, auto) { return true; };
    gpu.iface.supports_buft = [](auto, auto type) { return type == &vram; };
    gpu.iface.offload_op = [](auto, auto) { return true; };
    gpu.iface.init_backend = [](auto, auto params) {
        ggml_backend_t backend = ggml_backend_dev_init(cpu, params);
        backend->device = &gpu;
        return backend;
    };
}

static void only_errors(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int count, char **arguments) {
    if (count < 5) return 2;
    llama_log_set(only_errors, nullptr);
    llama_backend_init();
    make_gpu();

    ggml_backend_dev_t devices[] = {&gpu, nullptr};
    llama_model_tensor_buft_override overrides[] = {{"ffn_.*exps", ggml_backend_cpu_buffer_type()}, {}};
    llama_model_params loading = llama_model_default_params();
    loading.devices = devices;
    loading.tensor_buft_overrides = overrides;
    loading.load_mode = LLAMA_LOAD_MODE_NONE;
    loading.use_extra_bufts = false;
    loading.no_alloc = true;
    llama_context_params params = llama_context_default_params();
    params.n_ctx = atoi(arguments[2]);
    params.n_batch = params.n_ubatch = atoi(arguments[3]);
    params.n_seq_max = params.n_outputs_max = 4;
    params.kv_unified = true;
    params.swa_full = false;
    if (const char *type = getenv("CACHE_TYPE")) params.type_k = params.type_v = (ggml_type)atoi(type);
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_AUTO;

    for (int argument = 4; argument < count; argument++) {
        const char *path = arguments[argument];
        llama_model *model = strcmp(arguments[1], "keys")
            ? llama_model_load_from_file(path, loading)
            : llama_model_init_from_user(gguf_init_from_file(path, {true, nullptr}), [](auto, auto) {}, nullptr, loading);
        llama_context *context = model ? llama_init_from_model(model, params) : nullptr;
        if (!context) return fprintf(stderr, "%s does not load\n", path), 1;
        llama_memory_breakdown_data bytes = llama_get_memory_breakdown(context)[&vram];
        printf("%zu %zu\n", bytes.model, bytes.context);
        llama_free(context);
        llama_model_free(model);
    }
}
