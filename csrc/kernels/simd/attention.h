// Attention for the queries that share a head of the cache.
//
// Cells are taken 32 at a time and converted to floats once, for every query of the group and every row:
//   keys, turned:  tile[number][cell]   so that a lane is one score
//   values:        tile[cell][number]   so that a lane is one number of the output
// All scores come first and the weighted values after, with no running maximum. A cell that a query does not see adds
// exactly 0, so the result does not depend on where tiles begin or on the other queries.

INLINE Floats exponential(Floats x) {
    const Floats shifted = fma(x, splat(kLog2E), splat(kRounder)), rest = fma(shifted - kRounder, splat(-kLn2), x);
    Floats series = splat(kExpSeries[0]);
    UNROLLED for (size_t i = 1; i < sizeof kExpSeries / sizeof(float); ++i) {
        series = fma(series, rest, splat(kExpSeries[i]));
    }
    return x < kExpFloor ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

INLINE Floats soft_capped(Floats scores, float cap) {
    const Floats e = exponential(absolute(scores) * (-2 / cap));
    return (Floats)((Words)((1 - e) / (1 + e)) | ((Words)scores & 0x80000000u)) * cap;
}

// Finds a tile's cells. Past the last cell it repeats that one, which no query sees there.
INLINE void locate(const AttentionTask& task, const CacheHead& head, size_t tile, const uint8_t* (&rows)[kTile]) {
    for (size_t i = 0; i < kTile; ++i) {
        rows[i] =
            head.data + static_cast<size_t>(task.cells[smaller(tile * kTile + i, task.cell_count - 1)]) * head.stride;
    }
}

// Converts numbers `start` to `start + 31` of each cell, or 16 and zeros, and asks for the same of the `next` cells.
template <Type T, bool Turned>
void convert(const uint8_t* const* rows, const uint8_t* const* next, size_t start, size_t size, float* tile) {
    for (size_t cell = 0; cell < kTile; cell += kLanes) {
        UNROLLED for (size_t i = 0; i < kLanes; ++i) {
            prefetch<format(T).bytes>(next[cell + i], format(T).row_bytes(start));
        }
        for (size_t at = 0; at < kTile; at += kLanes) {
            Floats square[kLanes] = {};
            if (start + at < size) {
                UNROLLED for (size_t i = 0; i < kLanes; ++i) square[i] = load_numbers<T>(rows[cell + i], start + at);
                if constexpr (Turned) transpose(square);
            }
            UNROLLED for (size_t i = 0; i < kLanes; ++i) {
                store(tile + (Turned ? (at + i) * kTile + cell : (cell + i) * kTile + at), square[i]);
            }
        }
    }
}

template <bool Turned>
auto converter(Type type) {
    return type == Type::F16    ? convert<Type::F16, Turned>
           : type == Type::BF16 ? convert<Type::BF16, Turned>
           : type == Type::F32  ? convert<Type::F32, Turned>
                                : convert<Type::Q8_0, Turned>;
}

class Attending {
public:
    Attending(const AttentionTask& task, float* scratch)
        : task_(task),
          slab_(task.query_count * kTile),
          tiles_(ceil_div(task.cell_count, kTile)),
          queries_(scratch),
          outputs_(queries_ + slab_ * ceil_div(task.keys.size, kTile)),
          softmax_(outputs_ + slab_ * ceil_div(task.values.size, kTile)),
          scores_(softmax_ + slab_) {
        __builtin_memset(scratch, 0, static_cast<size_t>(scores_ - scratch) * sizeof(float));
    }

    void run() {
        for (size_t q = 0; q < task_.query_count; ++q) start_query(q);
        for (size_t tile = 0; tile < tiles_; ++tile) score(tile);
        for (size_t q = 0; q < task_.query_count; ++q) store(highest(q), splat(largest_of(load<Floats>(highest(q)))));
        for (size_t tile = 0; tile < tiles_; ++tile) gather(tile);
        for (size_t q = 0; q < task_.query_count; ++q) finish_query(q);
    }

private:
    float* highest(size_t q) const { return softmax_ + q * kTile; }
    float* total_parts(size_t q) const { return softmax_ + q * kTile + kSumLanes; }
    size_t place(size_t q, size_t number) const { return number / kTile * slab_ + q * kTile + number % kTile; }

    void start_query(size_t q) {
        const Query& query = task_.queries[q];
        for (size_t i = 0; i < task_.keys.size; i += kLanes) {
            store(queries_ + place(q, i), load<Floats>(query.vector + i) * task_.scale);
        }
        store(highest(q), larger(splat(kLowestScore), splat(query.sink)));
    }

    void score(size_t tile) {
        float* scores = scores_ + tile * slab_;
        __builtin_memset(scores, 0, slab_ * sizeof(float));
        locate(task_, task_.keys, tile, rows_);
        tile + 1 < tiles_ ? locate(task_, task_.keys, tile + 1, next_) : locate(task_, task_.values, 0, next_);
        for (size_t start = 0; start < task_.keys.size; start += kTile) {
            converter<true>(task_.keys.type)(rows_, next_, start, task_.keys.size, tile_);
            multiply_tile(queries_ + place(0, start), tile_, scores, task_.query_count);
        }
        const size_t begin = tile * kTile;
        for (size_t q = 0; q < task_.query_count; ++q, scores += kTile) {
            if (task_.soft_cap != 0) {
                for (size_t i = 0; i < kTile; i += kLanes) {
                    store(scores + i, soft_capped(load<Floats>(scores + i), task_.soft_cap));
                }
            }
            const Query& query = task_.queries[q];
            for (size_t i = 0; i < kTile && begin + i < query.first; ++i) scores[i] = -__builtin_inff();
            for (size_t i = kTile; i > 0 && begin + i > query.last; --i) scores[i - 1] = -__builtin_inff();
            Floats most = load<Floats>(highest(q));
            UNROLLED for (size_t i = 0; i < kTile; i += kLanes) most = larger(most, load<Floats>(scores + i));
            store(highest(q), most);
        }
    }

    void gather(size_t tile) {
        float* shares = scores_ + tile * slab_;
        for (size_t q = 0; q < task_.query_count; ++q) {
            const Floats most = load<Floats>(highest(q));
            UNROLLED for (size_t i = 0; i < kTile; i += kLanes) {
                const Floats share = exponential(load<Floats>(shares + q * kTile + i) - most);
                float* part = total_parts(q) + i % kSumLanes;
                store(shares + q * kTile + i, share);
                store(part, load<Floats>(part) + share);
            }
        }
        locate(task_, task_.values, tile, rows_);
        locate(task_, task_.values, tile + 1, next_);
        for (size_t start = 0; start < task_.values.size; start += kTile) {
            converter<false>(task_.values.type)(rows_, next_, start, task_.values.size, tile_);
            multiply_tile(shares, tile_, outputs_ + place(0, start), task_.query_count);
        }
    }

    void finish_query(size_t q) {
        const Query& query = task_.queries[q];
        float* parts = total_parts(q);
        UNROLLED for (size_t width = kSumLanes / 2; width > 0; width /= 2) {
            UNROLLED for (size_t i = 0; i < width; ++i) parts[i] += parts[i + width];
        }
        const float total = parts[0] + exponential(splat(query.sink - *highest(q)))[0];
        const float inverse = total == 0 ? 0 : 1 / total;
        for (size_t i = 0; i < task_.values.size; i += kLanes) {
            store(query.output + i, load<Floats>(outputs_ + place(q, i)) * inverse);
        }
    }

    const AttentionTask& task_;
    const size_t slab_, tiles_;
    float *const queries_, *const outputs_, *const softmax_, *const scores_;  // each in slabs of [query][32]
    const uint8_t *rows_[kTile], *next_[kTile];
    alignas(64) float tile_[kTile * kTile];
};

void attend(const AttentionTask& task, float* scratch) { Attending(task, scratch).run(); }
