// The one float kernel, for attention and for float weights: sums[row][32] += inputs[row][32] times a tile of 32 by 32.
// Each sum takes its products in order, in its own lane.

constexpr size_t kTileVectors = kTile / kLanes;

// Past the end of an array this is still allowed, since it is no pointer and never faults.
template <size_t Bytes, CacheLevel Level = CacheLevel::kFirst>
INLINE void prefetch(const uint8_t* from, size_t ahead) {
    constexpr int kLocality = Level == CacheLevel::kFirst ? 3 : Level == CacheLevel::kSecond ? 2 : 0;
    _Pragma("GCC unroll 32") for (size_t at = 0; at < Bytes; at += 64) {
        const uintptr_t address = reinterpret_cast<uintptr_t>(from) + ahead + at;
        __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
    }
}

// A tile whose lines follow each other.
template <Type T>
struct DenseTile {
    static constexpr Type kType = T;
    const void* data;
    INLINE const uint8_t* line(size_t k) const {
        return static_cast<const uint8_t*>(data) + k * format(T).row_bytes(kTile);
    }
    INLINE void look_ahead(size_t) const {}
};

template <size_t Rows, class Tile>
INLINE void multiply_tile_rows(const float* inputs, const Tile& tile, float* sums, bool fresh) {
    Floats held[Rows][kTileVectors];
    UNROLLED for (size_t r = 0; r < Rows; ++r) {
        UNROLLED for (size_t v = 0; v < kTileVectors; ++v) held[r][v] = Floats{};
    }
    if (!fresh) {
        UNROLLED for (size_t r = 0; r < Rows; ++r) {
            UNROLLED for (size_t v = 0; v < kTileVectors; ++v) held[r][v] = load<Floats>(sums + r * kTile + v * kLanes);
        }
    }
    _Pragma("GCC unroll 2") for (size_t k = 0; k < kTile; ++k) {
        const uint8_t* line = tile.line(k);
        tile.look_ahead(k);
        // Whichever of the two is fewer stays in registers.
        if constexpr (Rows > kTileVectors) {
            Floats columns[kTileVectors];
            UNROLLED for (size_t v = 0; v < kTileVectors; ++v) columns[v] = load_numbers<Tile::kType>(line, v * kLanes);
            UNROLLED for (size_t r = 0; r < Rows; ++r) {
                const Floats input = splat(inputs[r * kTile + k]);
                UNROLLED for (size_t v = 0; v < kTileVectors; ++v) held[r][v] = fma(input, columns[v], held[r][v]);
            }
        } else {
            Floats input[Rows];
            UNROLLED for (size_t r = 0; r < Rows; ++r) input[r] = splat(inputs[r * kTile + k]);
            UNROLLED for (size_t v = 0; v < kTileVectors; ++v) {
                Floats column = load_numbers<Tile::kType>(line, v * kLanes);
                pin(column);
                UNROLLED for (size_t r = 0; r < Rows; ++r) held[r][v] = fma(input[r], column, held[r][v]);
            }
        }
    }
    UNROLLED for (size_t r = 0; r < Rows; ++r) {
        UNROLLED for (size_t v = 0; v < kTileVectors; ++v) store(sums + r * kTile + v * kLanes, held[r][v]);
    }
}

template <size_t Most = kFloatRows, class Tile>
INLINE void multiply_few_rows(const float* inputs, const Tile& tile, float* sums, size_t rows, bool fresh) {
    if (rows == Most) return multiply_tile_rows<Most>(inputs, tile, sums, fresh);
    if constexpr (Most > 1) multiply_few_rows<Most - 1>(inputs, tile, sums, rows, fresh);
}

[[gnu::noinline]] void multiply_floats(const float* inputs, const float* tile, float* sums, size_t rows, bool fresh) {
    while (rows > 0) {
        // Two middling steps in place of a full one and a short one, which would wait on its own sums.
        const size_t step = rows <= kFloatRows ? rows : smaller(kFloatRows, (rows + 1) / 2);
        multiply_few_rows(inputs, DenseTile<Type::F32>{tile}, sums, step, fresh);
        inputs += step * kTile;
        sums += step * kTile;
        rows -= step;
    }
}

// A few rows convert the tile as they go, which spreads its reading under their arithmetic. Many convert it once.
// If the sums are `fresh`, they start from 0.
template <class Tile>
[[gnu::noinline]] void multiply_tile(const float* inputs, const Tile tile, float* sums, size_t rows, bool fresh) {
    if constexpr (Tile::kType == Type::F16 || Tile::kType == Type::BF16) {
        if (rows <= kFloatRows) return multiply_few_rows(inputs, tile, sums, rows, fresh);
    }
    alignas(64) float floats[kTile * kTile];
    _Pragma("GCC unroll 2") for (size_t k = 0; k < kTile; ++k) {
        const uint8_t* line = tile.line(k);
        tile.look_ahead(k);
        UNROLLED for (size_t i = 0; i < kTile; i += kLanes)
            store(floats + k * kTile + i, load_numbers<Tile::kType>(line, i));
    }
    multiply_floats(inputs, floats, sums, rows, fresh);
}
