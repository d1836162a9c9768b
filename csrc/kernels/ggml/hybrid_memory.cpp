#include "ggml/hybrid_memory.h"

#ifndef _WIN32
#include <dlfcn.h>
#endif

#include <string>

namespace echodraft::kernels {

#ifdef _WIN32
MemoryParts parts_of_hybrid_memory(void*, void*) { return {}; }
#else
// The names and the layout are those of the Itanium C++ ABI, which Linux and macOS share.
MemoryParts parts_of_hybrid_memory(void* library, void* memory) {
    using Getter = void* (*)(const void*);
    constexpr size_t kBeforeFirstFunction = 2;  // a virtual table starts with an offset and its type's description
    for (const std::string name : {"19llama_memory_hybrid", "24llama_memory_hybrid_iswa"}) {
        void** table = static_cast<void**>(dlsym(library, ("_ZTV" + name).c_str()));
        void* attention = dlsym(library, ("_ZNK" + name + "12get_mem_attnEv").c_str());
        void* recurrent = dlsym(library, ("_ZNK" + name + "12get_mem_recrEv").c_str());
        if (table && attention && recurrent && *static_cast<void***>(memory) == table + kBeforeFirstFunction) {
            return {reinterpret_cast<Getter>(attention)(memory), reinterpret_cast<Getter>(recurrent)(memory)};
        }
    }
    return {};
}
#endif

}  // namespace echodraft::kernels
