// The kernels, written once over the operations that each instruction set defines.
// clang-format off
#include "decode.h"
#include "codebook.h"
#include "tile.h"
#include "quantise.h"
#include "matmul.h"
#include "cache.h"
#include "attention.h"
#include "recurrence.h"
#include "row_math.h"
