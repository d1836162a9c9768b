// Writes to standard output the logits that a model gives for some tokens, on our kernels and with no Python, so that
// an emulated processor can run it. Usage: logits MODEL TOKEN...
#include <dlfcn.h>
#include <llama.h>

#include <cstdio>

#include "ggml/hook.h"

// It calls the same functions as backends/llama/context.py.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

using namespace echodraft::kernels;

int main(int count, char** arguments) {
    llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
    llama_backend_init();
    install(dlopen(nullptr, RTLD_NOW));
    const std::shared_ptr<KernelControl> control(new KernelControl{*supported_kernels().back(), true});
    enable_for_thread(control);
    llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = 256;
    settings.n_threads = settings.n_threads_batch = 1;
    llama_context* context = model ? llama_init_from_model(model, settings) : nullptr;
    if (!context) return 1;

    const auto rows = static_cast<size_t>(count - 2);
    llama_batch batch = llama_batch_init(count - 2, 0, 1);
    batch.n_tokens = count - 2;
    for (int32_t row = 0; row < batch.n_tokens; ++row) {
        batch.token[row] = std::stoi(arguments[2 + row]);
        batch.pos[row] = row;
        batch.n_seq_id[row] = 1;
        batch.seq_id[row][0] = 0;
        batch.logits[row] = true;
    }
    control->pass.entries = {{.slot = 0, .rows = rows, .drafted = 0, .pending = 0, .fresh = true}};
    if (llama_decode(context, batch) != 0) return 1;
    const auto vocabulary = static_cast<size_t>(llama_vocab_n_tokens(llama_model_get_vocab(model)));
    std::fwrite(llama_get_logits(context), sizeof(float), rows * vocabulary, stdout);
    std::fputs(control->kernels.name, stderr);
}
