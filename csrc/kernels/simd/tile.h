// The one float kernel, for attention and for float weights: sums[row][32] += inputs[row][32] times tile[32][32].
// Each sum takes its products in order, in its own lane.

constexpr size_t kTileVectors = kTile / kLanes;

template <size_t Rows>
INLINE void multiply_tile_rows(const float* inputs, const float* tile, float* sums) {
    Floats held[Rows][kTileVectors];
    UNROLLED for (size_t r = 0; r < Rows; ++r) {
        UNROLLED for (size_t v = 0; v < kTileVectors; ++v) held[r][v] = load<Floats>(sums + r * kTile + v * kLanes);
    }
    _Pragma("GCC unroll 2") for (size_t k = 0; k < kTile; ++k) {
        // Whichever of the two is fewer stays in registers.
        if constexpr (Rows > kTileVectors) {
            Floats columns[kTileVectors];
            UNROLLED for (size_t v = 0; v < kTileVectors; ++v) columns[v] = load<Floats>(tile + k * kTile + v * kLanes);
            UNROLLED for (size_t r = 0; r < Rows; ++r) {
                const Floats input = splat(inputs[r * kTile + k]);
                UNROLLED for (size_t v = 0; v < kTileVectors; ++v) held[r][v] = fma(input, columns[v], held[r][v]);
            }
        } else {
            Floats input[Rows];
            UNROLLED for (size_t r = 0; r < Rows; ++r) input[r] = splat(inputs[r * kTile + k]);
            UNROLLED for (size_t v = 0; v < kTileVectors; ++v) {
                Floats column = load<Floats>(tile + k * kTile + v * kLanes);
                pin(column);
                UNROLLED for (size_t r = 0; r < Rows; ++r) held[r][v] = fma(input[r], column, held[r][v]);
            }
        }
    }
    UNROLLED for (size_t r = 0; r < Rows; ++r) {
        UNROLLED for (size_t v = 0; v < kTileVectors; ++v) store(sums + r * kTile + v * kLanes, held[r][v]);
    }
}

template <size_t Most = kFloatRows>
INLINE void multiply_tile_rest(const float* inputs, const float* tile, float* sums, size_t rows) {
    if (rows == Most) return multiply_tile_rows<Most>(inputs, tile, sums);
    if constexpr (Most > 1) multiply_tile_rest<Most - 1>(inputs, tile, sums, rows);
}

[[gnu::noinline]] void multiply_tile(const float* inputs, const float* tile, float* sums, size_t rows) {
    while (rows > 0) {
        // Two middling steps in place of a full one and a short one, which would wait on its own sums.
        const size_t step = rows <= kFloatRows ? rows : smaller(kFloatRows, (rows + 1) / 2);
        multiply_tile_rest(inputs, tile, sums, step);
        inputs += step * kTile, sums += step * kTile, rows -= step;
    }
}
