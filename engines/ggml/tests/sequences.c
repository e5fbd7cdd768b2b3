// Does with three sequences all that a server does with its KV cache, and writes every answer:
// logits, saved states, and whether each call succeeded.
//
//   sequences MODEL.gguf OUTPUT [unified] [no-flash] [q8] [fill] [guest] [splits] [failed-shift]
//
// With `fill` it fills the context to its end, and then has one short conversation. With `guest` the
// model is not mapped, so it has no store, and one that has is unloaded halfway. With `splits` each node is a
// graph of its own, and the conversation after a fill is shorter still. With `failed-shift` the system
// refuses the plug-in pages during a shift, and the batch is sent again if it fails.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "llama.h"

enum { SEQUENCES = 3, CELLS = 768, BATCH = 128 };

static struct llama_context *context;
static struct llama_batch batch;
static llama_memory_t memory;
static struct llama_model *host;
static FILE *output;
static int words;
static bool refuses_pages, has_splits;

struct state {
    uint8_t *bytes;
    size_t len;
    llama_state_seq_flags flags;
};

static void only_errors(enum ggml_log_level level, const char *text, void *data) {
    (void)data;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
    if (strstr(text, "K-shift") && level == GGML_LOG_LEVEL_ERROR) refuses_pages = false;
}

// The plug-in makes its pages with this call.
void *mmap(void *address, size_t len, int access, int flags, int file, off_t offset) {
    if (refuses_pages && flags == (MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED)) {
        errno = ENOMEM;
        return MAP_FAILED;
    }
    return (void *)syscall(SYS_mmap, address, len, access, flags, file, offset);
}

static bool observe(struct ggml_tensor *node, bool is_asking, void *data) {
    (void)node, (void)is_asking, (void)data;
    return true;
}

// Appends so many tokens to each sequence from `first` to `last`, in one batch.
static void append(int first, int last, int tokens) {
    static unsigned random = 1;
    batch.n_tokens = 0;
    for (int sequence = first; sequence <= last; sequence++) {
        int position = llama_memory_seq_pos_max(memory, sequence) + 1;
        for (int token = 0; token < tokens; token++) {
            int at = batch.n_tokens++;
            batch.token[at] = rand_r(&random) % words;
            batch.pos[at] = position + token;
            batch.n_seq_id[at] = 1;
            batch.seq_id[at][0] = sequence;
            batch.logits[at] = token == tokens - 1;
        }
    }
    bool may_fail = refuses_pages;
    int status = llama_decode(context, batch);
    if (status && may_fail) status = llama_decode(context, batch);
    if (status) exit(1);
    for (int at = tokens - 1; at < batch.n_tokens; at += tokens) {
        fwrite(llama_get_logits_ith(context, at), sizeof(float), words, output);
    }
}

static void decode(int first, int last, int steps) {
    while (steps--) append(first, last, 1);
}

static struct state save(int sequence, llama_state_seq_flags flags) {
    size_t len = llama_state_seq_get_size_ext(context, sequence, flags);
    uint8_t *bytes = calloc(1, len);
    if (!llama_state_seq_get_data_ext(context, bytes, len, sequence, flags)) exit(1);
    fwrite(bytes, 1, len, output);
    return (struct state){bytes, len, flags};
}

static void restore(struct state state, int sequence) {
    if (!llama_state_seq_set_data_ext(context, state.bytes, state.len, sequence, state.flags)) exit(1);
    free(state.bytes);
}

// Recurrent state cannot lose the middle of a sequence.
static void shift(int sequence, int dropped) {
    bool is_done = llama_memory_can_shift(memory) && llama_memory_seq_rm(memory, sequence, 4, 4 + dropped);
    if (is_done) llama_memory_seq_add(memory, sequence, 4 + dropped, -1, -dropped);
    printf("%s\n", is_done ? "shifted" : "not shifted");
}

static void converse(void) {
    append(1, 1, 20);
    append(0, 0, 600);
    decode(0, 1, 3);
    struct state long_one = save(0, 0);
    // The first sequence is idle for so long that its pages leave VRAM, and then goes on.
    decode(1, 1, 70);
    decode(0, 1, 2);

    llama_memory_seq_rm(memory, 0, -1, -1);
    decode(1, 1, 70);
    if (host) llama_model_free(host);
    restore(long_one, 2);
    decode(1, 2, 2);
    llama_memory_seq_cp(memory, 2, 0, -1, -1);
    decode(0, 2, 2);
    llama_memory_seq_rm(memory, 0, -1, -1);
    shift(2, 300);
    decode(1, 2, 2);

    llama_memory_clear(memory, true);
    append(2, 2, 300);
    struct state on_device = save(2, LLAMA_STATE_SEQ_FLAGS_ON_DEVICE);
    llama_memory_clear(memory, true);
    restore(on_device, 2);
    decode(2, 2, 2);
    llama_memory_clear(memory, true);
    decode(0, 0, 4);
}

static void fill(void) {
    for (int sequence = 0; sequence < SEQUENCES; sequence++) append(sequence, sequence, CELLS);
    llama_memory_seq_rm(memory, -1, -1, -1);
    decode(0, 0, has_splits ? 40 : 70);
}

// A shift touches the keys of all cells, and a batch only those that are in use.
static void fail_shift(void) {
    append(0, 0, 40);
    decode(0, 0, 2);
    shift(0, 10);
    refuses_pages = true;
    decode(0, 0, 2);
}

static struct llama_model *load(const char *path, enum llama_load_mode mode) {
    struct llama_model_params params = llama_model_default_params();
    params.load_mode = mode;
    params.use_extra_bufts = false;
    struct llama_model *model = llama_model_load_from_file(path, params);
    if (!model) exit(1);
    return model;
}

int main(int count, char **arguments) {
    if (count < 3) return 2;
    llama_log_set(only_errors, NULL);
    llama_backend_init();

    void (*script)(void) = converse;
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = SEQUENCES * CELLS;
    params.n_ubatch = BATCH;
    params.n_seq_max = SEQUENCES;
    params.n_threads = params.n_threads_batch = 1;
    params.swa_full = false;
    for (int at = 3; at < count; at++) {
        if (!strcmp(arguments[at], "unified")) params.kv_unified = true;
        else if (!strcmp(arguments[at], "no-flash")) params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
        else if (!strcmp(arguments[at], "q8")) params.type_k = params.type_v = GGML_TYPE_Q8_0;
        else if (!strcmp(arguments[at], "fill")) script = fill;
        else if (!strcmp(arguments[at], "guest")) host = load(arguments[1], LLAMA_LOAD_MODE_MMAP);
        else if (!strcmp(arguments[at], "splits")) has_splits = true;
        else if (!strcmp(arguments[at], "failed-shift")) script = fail_shift;
        else return 2;
    }
    if (has_splits) params.cb_eval = observe;
    // A store is loaded with its model's first context.
    if (host) llama_free(llama_init_from_model(host, params));
    struct llama_model *model = load(arguments[1], host ? LLAMA_LOAD_MODE_NONE : LLAMA_LOAD_MODE_MMAP);
    context = llama_init_from_model(model, params);
    output = fopen(arguments[2], "wb");
    if (!context || !output) return 1;
    memory = llama_get_memory(context);
    words = llama_vocab_n_tokens(llama_model_get_vocab(model));
    batch = llama_batch_init(CELLS, 0, 1);

    script();
    llama_batch_free(batch);
    llama_free(context);
    llama_model_free(model);
    return fclose(output) != 0;
}
