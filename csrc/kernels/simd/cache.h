// The KV cache as tiles: 32 numbers of each of 32 cells.
//   values, as they lie:  tile[cell][number]   so that a lane is one number of the output
//   keys, turned:         tile[number][cell]   so that a lane is one score

struct Cells {
    const uint8_t* const* rows;
    const uint8_t* const* later;  // to be prefetched; the cache's strides are too long for the processor to follow
    size_t offset, later_offset;  // bytes
};

template <Type T>
struct ValueTile : Cells {
    static constexpr Type kType = T;
    INLINE const uint8_t* line(size_t k) const { return rows[k] + offset; }
    INLINE void look_ahead(size_t k) const { prefetch<format(T).bytes>(later[k], later_offset); }
};

template <Type T>
struct KeyTile : DenseTile<T> {
    Cells cells;
    INLINE void look_ahead(size_t k) const {
        if (k % 2 == 0) prefetch<format(T).bytes>(cells.later[(kTile + k) / 2], cells.later_offset);
    }
};

// Turns 16-bit numbers before they are widened, which takes under half the shuffles. Each 128 bits of a vector hold
// eight numbers of one cell, and three rounds of zipping eight such vectors leave one number of eight cells there.
void turn_shorts(const Cells cells, uint16_t* tile) {
    // Cells are often a power of two apart, and would push each other out of the first-level cache between rounds.
    alignas(64) uint8_t copies[kTile][2 * kTile];
    const uint8_t* rows[kTile];
    _Pragma("GCC unroll 32") for (size_t cell = 0; cell < kTile; ++cell) {
        UNROLLED for (size_t at = 0; at < 2 * kTile; at += sizeof(Words))
            store(copies[cell] + at, load<Words>(cells.rows[cell] + cells.offset + at));
        rows[cell] = copies[cell];
    }
    for (size_t cell = 0; cell < kTile; cell += 2 * kLanes) {
        for (size_t number = 0; number < kTile; number += 8) {
            // The first half of the later cells is fetched here, and the second while the tile is multiplied.
            constexpr size_t kFetches = kLanes / 4;
            const uint8_t* const* later = cells.later + (cell / (2 * kLanes) * 4 + number / 8) * kFetches;
            UNROLLED for (size_t i = 0; i < kFetches; ++i) prefetch<2 * kTile>(later[i], cells.later_offset);
            Words lines[8], zipped[8];
            UNROLLED for (size_t i = 0; i < 8; ++i) lines[i] = load_every_eighth(rows + cell + i, 2 * number);
            UNROLLED for (size_t round = 0; round < 3; ++round) {
                UNROLLED for (size_t i = 0; i < 4; ++i) zip_shorts(lines[i], lines[i + 4], zipped + 2 * i);
                UNROLLED for (size_t i = 0; i < 8; ++i) lines[i] = zipped[i];
            }
            UNROLLED for (size_t i = 0; i < 8; ++i) store(tile + (number + i) * kTile + cell, lines[i]);
        }
    }
}

// The slower way, for any type, and for a head that ends after `count` numbers. The rest of the tile is zeros.
template <Type T, bool Turned>
void convert(const Cells cells, size_t count, float* tile) {
    for (size_t cell = 0; cell < kTile; cell += kLanes) {
        UNROLLED for (size_t i = 0; i < kLanes; ++i)
            prefetch<format(T).bytes>(cells.later[cell + i], cells.later_offset);
        for (size_t at = 0; at < kTile; at += kLanes) {
            Floats square[kLanes];
            UNROLLED for (size_t i = 0; i < kLanes; ++i) {
                square[i] = at < count ? load_numbers<T>(cells.rows[cell + i] + cells.offset, at) : Floats{};
            }
            if constexpr (Turned) transpose(square);
            UNROLLED for (size_t i = 0; i < kLanes; ++i) {
                store(tile + (Turned ? (at + i) * kTile + cell : (cell + i) * kTile + at), square[i]);
            }
        }
    }
}

// Multiplies by the tile that holds numbers `start` to `start + 31` of a head of `size`.
template <Type T, bool Keys>
void multiply_cells(Cells cells, size_t start, size_t size, const float* inputs, float* sums, size_t rows, bool fresh) {
    cells.offset += cells.later_offset = format(T).row_bytes(start);
    if constexpr (T == Type::F16 || T == Type::BF16) {
        if (start + kTile <= size) {
            if constexpr (Keys) {
                alignas(64) uint16_t turned[kTile * kTile];
                turn_shorts(cells, turned);
                return multiply_tile(inputs, KeyTile<T>{{turned}, cells}, sums, rows, fresh);
            } else {
                return multiply_tile(inputs, ValueTile<T>{cells}, sums, rows, fresh);
            }
        }
    }
    alignas(64) float tile[kTile * kTile];
    convert<T, Keys>(cells, size - start, tile);
    multiply_floats(inputs, tile, sums, rows, fresh);
}

template <bool Keys>
auto cell_multiplier(Type type) {
    return type == Type::F16    ? multiply_cells<Type::F16, Keys>
           : type == Type::BF16 ? multiply_cells<Type::BF16, Keys>
           : type == Type::F32  ? multiply_cells<Type::F32, Keys>
                                : multiply_cells<Type::Q8_0, Keys>;
}
