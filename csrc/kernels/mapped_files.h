// Reading a mapped file past its end raises SIGBUS, and `cp` empties a file before it writes to it.
//
// Within guarded ranges such a read gives zeros instead. The caller must then notice that the file has changed, and
// throw the results away. Any other SIGBUS goes to whoever handled it before.
#pragma once

#include <cstdint>

namespace echodraft::kernels {

void guard_mapping(uintptr_t begin, uintptr_t end);
void release_mapping(uintptr_t begin);

}  // namespace echodraft::kernels
