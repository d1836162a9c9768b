// A growing text, and what followed each of its contexts of several lengths. Work per token is constant.
//
// A context is indexed only once the next shorter one has occurred twice: until then, the shorter one's single
// position says everything about it. Text that never repeats therefore costs about one slot a token.
#pragma once

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "tokens.h"

namespace echodraft {

inline constexpr std::array<unsigned, 6> kContextOrders{1, 2, 3, 5, 8, 16};
inline constexpr unsigned kLevels = kContextOrders.size();
inline constexpr unsigned kLongestMatch = 32;  // matches are measured up to this, and texts are padded by it

using ContextHashes = std::array<std::uint32_t, kLevels>;

// A context's hash is a sum with a term for each of its tokens, since the terms need not wait for each other.
inline constexpr auto kHashFactors = [] {
    std::array<std::uint64_t, kContextOrders.back()> factors{};
    std::uint64_t factor = kHashSeed;
    for (std::uint64_t& each : factors) {
        factor = hash_step(factor, 1);
        each = factor | 1;
    }
    return factors;
}();

inline ContextHashes context_hashes(const Token* end) {
    ContextHashes hashes;
    std::uint64_t sum = 0;
    for (unsigned level = 0, length = 0; level < kLevels; ++level) {
        sum += kHashSeed;  // or a token 0 would add nothing
        for (; length < kContextOrders[level]; ++length)
            sum += static_cast<std::uint32_t>(*--end) * kHashFactors[length];
        hashes[level] = static_cast<std::uint32_t>(sum >> 32);
    }
    return hashes;
}

class TextIndex {
public:
    struct Follower {
        Token token = kNoToken;
        unsigned count = 0;
    };

    struct ContextStats {
        unsigned level;
        std::uint32_t position;  // of its latest follower
        unsigned total;
        Follower first, second;  // the two commonest followers
    };

    const Token* data() const { return text_.data(); }
    const Token* end() const { return text_.data() + text_.size(); }
    std::uint32_t size() const { return static_cast<std::uint32_t>(text_.size()); }
    Token at(std::size_t position) const { return position < text_.size() ? text_[position] : kNoToken; }

    std::size_t bytes() const {
        return text_.capacity() * sizeof(Token) + slots_.capacity() * sizeof(Slot) + forks_.capacity() * sizeof(Fork);
    }

    // Adds or removes tokens that serve as context and can be copied, but are not counted as followers.
    void push_unindexed(Token token) { text_.push_back(token); }
    void pop_unindexed(std::size_t count) { text_.resize(text_.size() - count); }

    // Adds a token; `hashes` are those of the text so far.
    void push(Token token, const ContextHashes& hashes) {
        text_.push_back(token);
        index(size() - 1, hashes);
    }

    void append(Tokens tokens) {
        std::uint32_t position = size();
        text_.insert(text_.end(), tokens.begin(), tokens.end());
        const std::size_t likely = used_ + 3 * tokens.size();
        if (2 * likely > slots_.size()) {
            rehash(std::max(2 * likely, 3 * slots_.size() / 2));
        }
        // Hash a block ahead, so that its cache misses overlap.
        std::array<ContextHashes, 8> block;
        while (position < size()) {
            const auto count = std::min<std::uint32_t>(block.size(), size() - position);
            for (std::uint32_t i = 0; i < count; ++i) {
                block[i] = context_hashes(data() + position + i);
                prefetch_homes(block[i]);
            }
            for (std::uint32_t i = 0; i < count; ++i) index(position++, block[i]);
        }
    }

    void prefetch_homes(const ContextHashes& hashes) const {
        for (const std::uint32_t hash : hashes) prefetch(&slots_[home(hash)]);
    }

    // Fills `found` with the longest known contexts, longest first, leaving out any that adds no occurrence to the
    // one before. Returns how many it filled.
    unsigned lookup(const ContextHashes& hashes, std::span<ContextStats> found) const {
        std::array<const Slot*, kLevels> chain;
        unsigned levels = 0;
        while (levels < kLevels) {
            const Slot& slot = slots_[slot_of(hashes[levels])];
            if (slot.seen == 0) break;
            chain[levels++] = &slot;
            if (slot.seen == 1) break;
        }
        unsigned count = 0;
        while (levels-- > 0 && count < found.size()) {
            if (count > 0 && chain[levels]->seen == chain[levels + 1]->seen) continue;
            found[count] = describe(*chain[levels], levels);
            if (count == 0 || found[count].total != found[count - 1].total) ++count;
        }
        return count;
    }

    struct Occurrences {
        unsigned count;
        std::uint32_t after_latest;  // the position that follows the latest one
    };

    // Counts a token wherever something has followed it.
    Occurrences occurrences(Token token) const {
        const std::uint64_t sum = kHashSeed + static_cast<std::uint32_t>(token) * kHashFactors[0];
        const Slot& slot = slots_[slot_of(static_cast<std::uint32_t>(sum >> 32))];
        return {slot.seen < kForked ? slot.seen : forks_[slot.seen - kForked].total, slot.position};
    }

private:
    static constexpr std::uint32_t kForked = 1u << 31;
    static constexpr unsigned kCountLimit = 1000;  // counts halve here, so old habits fade

    struct Slot {
        std::uint32_t hash;
        std::uint32_t position;
        std::uint32_t seen;  // 0 if free; the count while one follower is known; then kForked | an index of forks_
    };

    // The commonest followers of a context that has several, by the Space-Saving algorithm: a newcomer takes over
    // the last one's rank, so a common follower always rises, while `count` stays what was really seen.
    struct Fork {
        struct Ranked {
            Token token = kNoToken;
            std::uint16_t rank = 0, count = 0;
        };
        unsigned total = 0;
        std::array<Ranked, 7> followers;

        void add(Token token) {
            std::size_t i = 0;
            while (i + 1 < followers.size() && followers[i].token != token && followers[i].rank != 0) ++i;
            if (followers[i].token != token) followers[i] = {token, followers[i].rank, 0};
            ++followers[i].rank;
            ++followers[i].count;
            for (; i > 0 && followers[i].rank >= followers[i - 1].rank; --i) std::swap(followers[i], followers[i - 1]);
            ++total;
            if (total < kCountLimit) return;
            total /= 2;
            for (Ranked& follower : followers) {
                follower.rank /= 2;
                follower.count /= 2;
            }
        }
    };

    std::size_t home(std::uint32_t hash) const { return home_of(std::uint64_t{hash} << 32, slots_.size()); }

    std::size_t slot_of(std::uint32_t hash) const {
        std::size_t slot = home(hash);
        while (slots_[slot].seen != 0 && slots_[slot].hash != hash) slot = slot + 1 == slots_.size() ? 0 : slot + 1;
        return slot;
    }

    ContextStats describe(const Slot& slot, unsigned level) const {
        if (slot.seen < kForked) return {level, slot.position, slot.seen, {text_[slot.position], slot.seen}, {}};
        const Fork& fork = forks_[slot.seen - kForked];
        Follower first, second;
        for (const Fork::Ranked& follower : fork.followers) {
            if (follower.count > first.count) second = std::exchange(first, {follower.token, follower.count});
            else if (follower.count > second.count) second = {follower.token, follower.count};
        }
        return {level, slot.position, fork.total, first, second};
    }

    // Returns the context's slot if it was known, and otherwise records its first occurrence.
    Slot* find_or_record(std::uint32_t hash, std::uint32_t position) {
        Slot& slot = slots_[slot_of(hash)];
        if (slot.seen != 0) return &slot;
        slot = {hash, position, 1};
        ++used_;
        return nullptr;
    }

    void index(std::uint32_t position, const ContextHashes& hashes) {
        if (2 * (used_ + 2 * kLevels) > slots_.size()) rehash(3 * slots_.size() / 2);
        std::uint32_t hashed = 0;
        ContextHashes earlier{};
        for (unsigned level = 0; level < kLevels; ++level) {
            Slot* slot = find_or_record(hashes[level], position);
            if (!slot) return;
            if (slot->seen == 1 && level + 1 < kLevels) {
                if (hashed != slot->position) {
                    hashed = slot->position;
                    earlier = context_hashes(data() + hashed);
                }
                find_or_record(earlier[level + 1], slot->position);
            }
            count_follower(*slot, text_[position]);
            slot->position = position;
        }
    }

    void count_follower(Slot& slot, Token token) {
        if (slot.seen < kForked) {
            if (text_[slot.position] == token) {
                if (slot.seen < kCountLimit / 2) ++slot.seen;
                return;
            }
            const auto seen = static_cast<std::uint16_t>(slot.seen);
            slot.seen = kForked | static_cast<std::uint32_t>(forks_.size());
            Fork& fork = forks_.emplace_back();
            fork.total = seen;
            fork.followers[0] = {text_[slot.position], seen, seen};
        }
        forks_[slot.seen - kForked].add(token);
    }

    void rehash(std::size_t size) {
        for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(size))) {
            if (slot.seen != 0) slots_[slot_of(slot.hash)] = slot;
        }
    }

    std::vector<Token> text_ = std::vector<Token>(kLongestMatch, kNoToken);
    std::vector<Slot> slots_ = std::vector<Slot>(64);  // at most half full: most lookups miss, and probe to a gap
    std::vector<Fork> forks_;
    std::size_t used_ = 0;
};

}  // namespace echodraft
