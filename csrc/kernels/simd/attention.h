// Attention for the queries that share a few heads of the cache.
//
// Cells are read 32 at a time, once for every query of the group and every row.
// All scores come first and the weighted values after, with no running maximum. A cell that a query does not see adds
// exactly 0, so the result does not depend on where tiles begin or on the other queries. Only the softmax's
// total is gathered in lanes, and there a cell that follows another branch of a tree goes into the lane of its rank.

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

class Attending {
public:
    Attending(const AttentionTask& task, float* scratch)
        : task_(task),
          count_(task.query_count),
          slab_(count_ * kTile),
          tiles_(ceil_div(task.cell_count, kTile)),
          queries_(scratch),
          outputs_(queries_ + slab_ * ceil_div(task.keys.size, kTile)),
          softmax_(outputs_ + slab_ * ceil_div(task.values.size, kTile)),
          scores_(softmax_ + slab_) {
        __builtin_memset(scratch, 0, static_cast<size_t>(scores_ - scratch) * sizeof(float));
    }

    void run() {
        if (tiles_) locate(0);
        for (size_t q = 0; q < count_; ++q) start_query(q);
        for (size_t tile = 0; tile < tiles_; ++tile) score(tile);
        for (size_t q = 0; q < count_; ++q) store(highest(q), splat(largest_of(load<Floats>(highest(q)))));
        for (size_t tile = 0; tile < tiles_; ++tile) gather(tile);
        for (size_t q = 0; q < count_; ++q) finish_query(q);
    }

private:
    float* highest(size_t q) const { return softmax_ + q * kTile; }
    float* total_parts(size_t q) const { return softmax_ + q * kTile + kSumLanes; }
    size_t place(size_t q, size_t number) const { return number / kTile * slab_ + q * kTile + number % kTile; }

    // The steps are the tiles of keys and then those of values. Past the last cell, that one repeats, unseen.
    const uint8_t* const* locate(size_t step) {
        const CacheHead head = step < tiles_ ? task_.keys : task_.values;
        const size_t first = (step < tiles_ ? step : step - tiles_) * kTile, last = task_.cell_count - 1;
        const uint8_t** rows = rows_[step % 2];
        const int32_t* cells = task_.cells;
        const auto row = [&](size_t index) { return head.data + static_cast<size_t>(cells[index]) * head.stride; };
        if (first + kTile <= last) {
            for (size_t i = 0; i < kTile; ++i) rows[i] = row(first + i);
        } else {
            for (size_t i = 0; i < kTile; ++i) rows[i] = row(smaller(first + i, last));
        }
        return rows;
    }

    // While it goes through the heads, the next step's cells are fetched in the order in which they lie in memory.
    template <class Multiply>
    INLINE void for_each_head(size_t step, Multiply&& multiply) {
        const auto head_stride = [&](size_t of) {
            return of < tiles_ ? task_.key_head_stride : task_.value_head_stride;
        };
        const size_t heads = task_.heads, each = count_ / heads, stride = head_stride(step + 1);
        const uint8_t* const* next = locate(step + 1);
        if (heads == 1) return multiply(Cells{rows_[step % 2], next, 0, 0}, 0, each);
        const uint8_t* later[kTile];
        for (size_t head = 0, piece = 0; head < heads; ++head) {
            for (const uint8_t*& address : later) {
                address = *next + piece * stride;
                ++piece;
                if (piece == heads) {
                    piece = 0;
                    ++next;
                }
            }
            multiply(Cells{rows_[step % 2], later, head * head_stride(step), 0}, head * each, each);
        }
    }

    void start_query(size_t q) {
        const Query& query = task_.queries[q];
        for (size_t i = 0; i < task_.keys.size; i += kLanes) {
            store(queries_ + place(q, i), load<Floats>(query.vector + i) * task_.scale);
        }
        store(highest(q), larger(splat(kLowestScore), splat(query.sink)));
        all_see_from_ = query.first > all_see_from_ ? query.first : all_see_from_;
        all_see_until_ = smaller(query.last, all_see_until_);
        if (query.holes) {
            const size_t first_hole = query.last - 64 + static_cast<size_t>(__builtin_clzll(query.holes));
            first_hole_ = smaller(first_hole, first_hole_);
        }
    }

    void score(size_t tile) {
        float *scores = scores_ + tile * slab_, *most = highest(0);
        for_each_head(tile, [&](const Cells& keys, size_t first, size_t count) {
            for (size_t start = 0; start < task_.keys.size; start += kTile) {
                cell_multiplier<true>(task_.keys.type)(keys, start, task_.keys.size, queries_ + place(first, start),
                                                       scores + first * kTile, count, start == 0);
            }
        });
        if (const float cap = task_.soft_cap; cap != 0) {
            for (float* at = scores; at < scores + slab_; at += kLanes) store(at, soft_capped(load<Floats>(at), cap));
        }
        if (task_.queries[0].slope != 0) add_alibi(scores, tile * kTile);
        if (tile * kTile < all_see_from_ || (tile + 1) * kTile > all_see_until_) hide_unseen(scores, tile * kTile);
        if (may_have_holes(tile)) hide_holes(scores, tile * kTile);
        for (const float* end = scores + slab_; scores < end; scores += kTile, most += kTile) {
            Floats found = load<Floats>(most);
            UNROLLED for (size_t i = 0; i < kTile; i += kLanes) found = larger(found, load<Floats>(scores + i));
            store(most, found);
        }
    }

    void add_alibi(float* scores, size_t begin) const {
        for (size_t q = 0; q < count_; ++q, scores += kTile) {
            const Query query = task_.queries[q];
            if (query.holes) {
                for (size_t i = 0; i < kTile && begin + i < query.last; ++i) {
                    scores[i] -= query.slope * static_cast<float>(query.rank(query.last - 1) - query.rank(begin + i));
                }
                continue;
            }
            const int distance = static_cast<int>(query.last) - 1 - static_cast<int>(begin);
            for (int i = 0; i < int{kTile}; ++i) scores[i] -= query.slope * static_cast<float>(distance - i);
        }
    }

    void hide_unseen(float* scores, size_t begin) const {
        for (size_t q = 0; q < count_; ++q, scores += kTile) {
            const Query query = task_.queries[q];
            for (size_t i = 0; i < kTile && begin + i < query.first; ++i) scores[i] = -__builtin_inff();
            for (size_t i = kTile; i > 0 && begin + i > query.last; --i) scores[i - 1] = -__builtin_inff();
        }
    }

    bool may_have_holes(size_t tile) const { return (tile + 1) * kTile > first_hole_; }

    void hide_holes(float* scores, size_t begin) const {
        for (size_t q = 0; q < count_; ++q, scores += kTile) {
            const Query& query = task_.queries[q];
            for (uint64_t holes = query.holes; holes; holes &= holes - 1) {
                const size_t index = query.last - 1 - static_cast<size_t>(__builtin_ctzll(holes));
                if (index >= begin && index < begin + kTile) scores[index - begin] = -__builtin_inff();
            }
        }
    }

    // Turns a query's scores into shares, and adds them to the parts of its total.
    INLINE void add_shares(float* scores, float* softmax) const {
        const Floats most = load<Floats>(softmax);
        UNROLLED for (size_t i = 0; i < kTile; i += kLanes) {
            const Floats share = exponential(load<Floats>(scores + i) - most);
            float* part = softmax + kSumLanes + i % kSumLanes;
            store(scores + i, share);
            store(part, load<Floats>(part) + share);
        }
    }

    void add_shares_by_rank(float* scores, float* softmax, const Query& query, size_t begin) const {
        const Floats most = load<Floats>(softmax);
        for (size_t i = 0; i < kTile; i += kLanes) store(scores + i, exponential(load<Floats>(scores + i) - most));
        for (size_t i = 0; i < kTile && begin + i < query.last; ++i) {
            softmax[kSumLanes + query.rank(begin + i) % kSumLanes] += scores[i];
        }
    }

    void gather(size_t tile) {
        float* const shares = scores_ + tile * slab_;
        const bool has_holes = may_have_holes(tile);
        for (size_t q = 0; q < count_; ++q) {
            if (has_holes && task_.queries[q].holes) {
                add_shares_by_rank(shares + q * kTile, highest(q), task_.queries[q], tile * kTile);
            } else {
                add_shares(shares + q * kTile, highest(q));
            }
        }
        for_each_head(tiles_ + tile, [&](const Cells& values, size_t first, size_t count) {
            for (size_t start = 0; start < task_.values.size; start += kTile) {
                cell_multiplier<false>(task_.values.type)(values, start, task_.values.size, shares + first * kTile,
                                                          outputs_ + place(first, start), count, false);
            }
        });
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
    const size_t count_, slab_, tiles_;
    float *const queries_, *const outputs_, *const softmax_, *const scores_;  // each in slabs of [query][32]
    size_t all_see_from_ = 0, all_see_until_ = SIZE_MAX, first_hole_ = SIZE_MAX;
    const uint8_t* rows_[2][kTile];
};

void attend(const AttentionTask& task, float* scratch) { Attending(task, scratch).run(); }
