// The hook between llama.cpp and its CPU back end. It acts only for threads that enable it.
#pragma once

#include <functional>

#include "ggml/control.h"

namespace echodraft::kernels {

// Checks the library behind a dlopen handle, and hooks into it once. Throws std::runtime_error on any mismatch.
void install(void* library);

// Until it is called with null, models and contexts that this thread makes use our kernels. No others ever do.
void enable_for_thread(std::shared_ptr<KernelControl> control);

// A saved sequence comes back in other cells, so their write order must travel with it. Each of these runs `copy`, in
// which this thread has llama.cpp save or restore a sequence of the control's last context. A recurrent state that we
// hold takes the place of llama.cpp's, and must have no pending rows.
std::vector<uint64_t> save_sequence(const KernelControl& control, size_t slot, const std::function<void()>& copy);
bool restore_sequence(const KernelControl& control, size_t slot, std::vector<uint64_t> write_order,
                      const std::function<void()>& copy);

}  // namespace echodraft::kernels
