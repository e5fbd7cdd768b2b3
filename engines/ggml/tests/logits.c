// Decodes one batch of each size, and writes the logits of every token as floats.
//
//   logits MODEL.gguf OUTPUT SIZE...
#include <stdio.h>
#include <stdlib.h>

#include "llama.h"

enum { CONTEXT = 512 };

static void only_errors(enum ggml_log_level level, const char *text, void *data) {
    (void)data;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int count, char **arguments) {
    if (count < 4) return 2;
    llama_log_set(only_errors, NULL);
    llama_backend_init();

    struct llama_model_params loading = llama_model_default_params();
    loading.load_mode = LLAMA_LOAD_MODE_MMAP;
    loading.use_extra_bufts = false;
    struct llama_model *model = llama_model_load_from_file(arguments[1], loading);
    if (!model) return 1;
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = CONTEXT;
    params.n_threads = params.n_threads_batch = 1;
    struct llama_context *context = llama_init_from_model(model, params);
    FILE *output = fopen(arguments[2], "wb");
    if (!context || !output) return 1;

    int words = llama_vocab_n_tokens(llama_model_get_vocab(model)), position = 0;
    struct llama_batch batch = llama_batch_init(CONTEXT, 0, 1);
    unsigned random = 1;
    for (int argument = 3; argument < count; argument++) {
        batch.n_tokens = atoi(arguments[argument]);
        if (position + batch.n_tokens > CONTEXT) return 2;
        for (int at = 0; at < batch.n_tokens; at++) {
            batch.token[at] = rand_r(&random) % words;
            batch.pos[at] = position++;
            batch.n_seq_id[at] = 1;
            batch.seq_id[at][0] = 0;
            batch.logits[at] = true;
        }
        if (llama_decode(context, batch)) return 1;
        for (int at = 0; at < batch.n_tokens; at++) {
            const float *logits = llama_get_logits_ith(context, at);
            if (!logits) return 1;
            fwrite(logits, sizeof *logits, words, output);
        }
    }
    llama_batch_free(batch);
    llama_free(context);
    llama_model_free(model);
    return fclose(output) != 0;
}
