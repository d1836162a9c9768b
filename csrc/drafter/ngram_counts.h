// Exact follower counts of n-grams, for the classic rule. An n-gram is known by its 64-bit hash.
#pragma once

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "tokens.h"

namespace echodraft {

class NgramCounts {
public:
    struct Follower {
        Token token;
        std::uint32_t count;
    };

    struct Entry {
        std::uint64_t hash;
        std::uint64_t total;  // 0 in a free slot
        Follower top;         // the commonest follower; of equals, the one counted last
        std::uint32_t others_at, others;
    };

    std::size_t size() const { return used_; }
    void prefetch_home(std::uint64_t hash) const { prefetch(&entries_[hash & mask_]); }

    // Returns an entry whose total is 0 if the n-gram is absent.
    const Entry& find(std::uint64_t hash) const { return entries_[slot_of(hash)]; }

    std::span<const Follower> others(const Entry& entry) const {
        return {pool_.data() + entry.others_at, entry.others};
    }

    const Entry& add(std::uint64_t hash, Token token, std::uint32_t count) {
        if (used_ * 3 > mask_) grow();
        Entry& entry = entries_[slot_of(hash)];
        if (entry.total == 0) {
            ++used_;
            entry = {hash, 0, {token, 0}, 0, 0};
        }
        Follower& follower = entry.top.token == token ? entry.top : other(entry, token);
        count = std::min(count, kMaxCount - follower.count);
        follower.count += count;
        entry.total += count;
        if (&follower != &entry.top && follower.count >= entry.top.count) std::swap(follower, entry.top);
        return entry;
    }

    void clear() {
        std::fill(entries_.begin(), entries_.end(), Entry{});
        pool_.clear();
        used_ = 0;
    }

private:
    static constexpr std::uint32_t kMaxCount = 0x7FFFFFFF;

    std::size_t slot_of(std::uint64_t hash) const {
        std::size_t slot = hash & mask_;
        while (entries_[slot].total != 0 && entries_[slot].hash != hash) slot = (slot + 1) & mask_;
        return slot;
    }

    Follower& other(Entry& entry, Token token) {
        Follower* first = pool_.data() + entry.others_at;
        for (Follower* at = first; at != first + entry.others; ++at) {
            if (at->token != token) continue;
            // Common followers drift to the front, which keeps this search short.
            Follower* earlier = first + (at - first) / 2;
            if (earlier->count > at->count) return *at;
            std::swap(*earlier, *at);
            return *earlier;
        }
        if (entry.others == 0 || std::has_single_bit(entry.others)) {  // full: move to a run twice as long
            const std::size_t at = pool_.size();
            pool_.resize(at + std::max(1u, 2 * entry.others));
            std::copy_n(pool_.data() + entry.others_at, entry.others, pool_.data() + at);
            entry.others_at = static_cast<std::uint32_t>(at);
        }
        Follower& added = pool_[entry.others_at + entry.others];
        ++entry.others;
        added = {token, 0};
        return added;
    }

    void grow() {
        const std::vector<Entry> old = std::exchange(entries_, std::vector<Entry>(2 * entries_.size()));
        mask_ = entries_.size() - 1;
        for (const Entry& entry : old) {
            if (entry.total != 0) entries_[slot_of(entry.hash)] = entry;
        }
    }

    std::vector<Entry> entries_ = std::vector<Entry>(1024);
    std::vector<Follower> pool_;
    std::size_t mask_ = 1023, used_ = 0;
};

}  // namespace echodraft
