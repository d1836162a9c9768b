// Getting between llama.cpp and its CPU back end, for the callers that ask.
#pragma once

#include "graph.h"

namespace echodraft::kernels {

// Checks the library behind a dlopen handle, and hooks into it once. Throws std::runtime_error on any mismatch.
void install(void* library);

// Until it is called with null, models and contexts that this thread makes use our kernels. No others ever do.
void ask(std::shared_ptr<Request> request);

}  // namespace echodraft::kernels
