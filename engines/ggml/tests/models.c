// Loads a model several times in one process, as a server does, and prints what each copy says.
//
//   models MODEL.gguf
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

static const char *path;

static void quiet(enum ggml_log_level level, const char *text, void *data) {
    (void)level, (void)text, (void)data;
}

static bool cancel_halfway(float progress, void *data) {
    (void)data;
    return progress < 0.5f;
}

static struct llama_model *load(enum llama_load_mode mode, llama_progress_callback progress) {
    struct llama_model_params params = llama_model_default_params();
    params.load_mode = mode;
    params.use_extra_bufts = false;
    params.progress_callback = progress;
    return llama_model_load_from_file(path, params);
}

static void *speak(void *model) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = 64;
    params.n_threads = params.n_threads_batch = 1;
    struct llama_context *context = llama_init_from_model(model, params);
    struct llama_sampler *greedy = llama_sampler_init_greedy();
    if (!context) exit(1);
    llama_token token = 1318;
    printf("says");
    for (int step = 0; step < 4; step++) {
        if (llama_decode(context, llama_batch_get_one(&token, 1))) exit(1);
        token = llama_sampler_sample(greedy, context, -1);
        printf(" %d", token);
    }
    printf("\n");
    llama_sampler_free(greedy);
    llama_free(context);
    return NULL;
}

// The emulated driver's leaks and breaches, and the mappings of the model that are left.
static void print_leftovers(void) {
    char text[4096] = "";
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    ((int (*)(char *, int))dlsym(driver, "emulatedVerdict"))(text, sizeof text);
    printf("left [%s]", text);
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(text, sizeof text, maps)) {
        if (strstr(text, ".gguf")) printf(" a mapping");
    }
    fclose(maps);
    printf("\n");
}

int main(int count, char **arguments) {
    if (count != 2) return 2;
    path = arguments[1];
    llama_log_set(quiet, NULL);
    llama_backend_init();

    if (load(LLAMA_LOAD_MODE_MMAP, cancel_halfway) || load(LLAMA_LOAD_MODE_NONE, cancel_halfway)) return 1;
    print_leftovers();

    struct llama_model *first = load(LLAMA_LOAD_MODE_MMAP, NULL);
    speak(first);
    if (load(LLAMA_LOAD_MODE_NONE, cancel_halfway)) return 1;
    struct llama_model *second = load(LLAMA_LOAD_MODE_NONE, NULL);
    speak(second);
    speak(first);
    llama_model_free(first);

    struct llama_model *third = load(LLAMA_LOAD_MODE_MMAP, NULL);
    pthread_t other;
    pthread_create(&other, NULL, speak, third);
    pthread_join(other, NULL);
    speak(second);
    llama_model_free(second);
    llama_model_free(third);
    print_leftovers();
    return 0;
}
