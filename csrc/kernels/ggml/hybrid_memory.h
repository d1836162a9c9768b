// A hybrid model's memory is a KV cache and a recurrent state, and llama.cpp's C interface gives only the whole.
#pragma once

namespace echodraft::kernels {

struct MemoryParts {
    void* attention = nullptr;
    void* recurrent = nullptr;
};

// `library` is libllama's dlopen handle. Both parts are null if the memory is of another class, or if this platform's
// build does not export its classes, as on Windows.
MemoryParts parts_of_hybrid_memory(void* library, void* memory);

}  // namespace echodraft::kernels
