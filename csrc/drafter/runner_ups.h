// What the model itself expected after each short context, from every row that it has computed.
//
// A text shows one follower of a context, where a row of logits shows several, and the rows of rejected guesses show
// contexts that no text has yet. An entry is a running mean of such rows. A new context takes the place of an old one.
#pragma once

#include <vector>

#include "leaders.h"
#include "text_index.h"

namespace echodraft {

class RunnerUps {
public:
    static constexpr unsigned kOrders = 3;  // the first levels of ContextHashes

    struct Entry {
        std::uint32_t hash = 0, rows = 0;
        std::array<Leader, 3> leaders;
    };

    const Entry* find(std::uint32_t hash) const {
        if (entries_.empty()) return nullptr;
        const Entry& entry = entries_[hash % kEntries];
        return entry.rows != 0 && entry.hash == hash ? &entry : nullptr;
    }

    void add(const ContextHashes& hashes, const Leaders& row) {
        if (row[0].token == kNoToken) return;
        entries_.resize(kEntries);
        for (const std::uint32_t hash : std::span(hashes).first(kOrders)) {
            Entry& entry = entries_[hash % kEntries];
            if (entry.hash != hash) entry = {hash, 0, {}};
            entry.rows = std::min(entry.rows + 1, kMostRows);
            merge(entry, row);
        }
    }

private:
    static constexpr std::size_t kEntries = 1 << 17;
    static constexpr std::uint32_t kMostRows = 8;  // in a mean; older ones fade

    static void merge(Entry& entry, const Leaders& row) {
        const float weight = 1 / static_cast<float>(entry.rows);
        std::array<Leader, std::tuple_size_v<Leaders> + 3> all;
        auto end = std::ranges::copy(row, all.begin()).out;
        for (Leader& each : std::span(all.begin(), end)) each.score *= weight;
        for (const Leader& old : entry.leaders) {
            if (old.token == kNoToken) break;
            const auto same = std::ranges::find(all.begin(), end, old.token, &Leader::token);
            if (same == end) *end++ = {old.token, 0};
            same->score += old.score * (1 - weight);
        }
        std::ranges::partial_sort_copy(std::span(all.begin(), end), entry.leaders, std::greater{}, &Leader::score,
                                       &Leader::score);
    }

    std::vector<Entry> entries_;  // empty until logits come, which they never do in an adapter
};

}  // namespace echodraft
