// A read-only view of one table of a cache file (src/echodraft/drafting/ngram_files/own_format.py).
// The bytes are mapped unverified, so every offset and token id in them is checked where it is used.
#pragma once

#include <algorithm>

#include "tokens.h"

namespace echodraft {

class CountTable {
public:
    using Words = std::span<const std::uint32_t>;
    static constexpr unsigned kMaxOrder = 8;
    static constexpr unsigned kWholeShare = 32;

    struct ContextStats {
        Token top = kNoToken;     // the commonest follower; kNoToken if the context is absent
        unsigned share = 0;       // its share of the total in 32nds, rounded down
        unsigned total_bits = 0;  // the bit length of the total
        Words followers;
    };

    CountTable(unsigned order, bool narrow, std::size_t homes, Token token_limit, Words slots, Words followers,
               Words large_counts)
        : order_(order),
          key_words_(narrow ? (order + 1) / 2 : order),
          count_bits_(narrow ? 16 : 11),
          narrow_(narrow),
          homes_(homes),
          token_limit_(token_limit),
          slots_(slots),
          followers_(followers),
          large_counts_(large_counts) {
        if (order < 1 || order > kMaxOrder || homes >= slots.size() / stride() || slots.size() % stride() != 0 ||
            large_counts.size() % 2 != 0) {
            throw std::invalid_argument("The table's sizes do not fit together.");
        }
    }

    unsigned order() const { return order_; }

    std::uint64_t hash(const Token* end) const {
        std::uint64_t hash = kHashSeed;
        for (unsigned i = 0; i < order_; ++i) hash = hash_step(hash, *--end);
        return hash;
    }

    void prefetch_home(std::uint64_t hash) const { prefetch(home(hash)); }

    // Looks up the `order` tokens before `end`, whose hash is given.
    ContextStats find(const Token* end, std::uint64_t hash) const {
        std::uint32_t key[kMaxOrder];
        if (!pack(end - order_, key)) return {};
        const std::uint32_t* last = slots_.data() + slots_.size() - stride();  // only marks where followers end
        for (const std::uint32_t* slot = home(hash); slot < last; slot += stride()) {
            const std::uint32_t summary = slot[key_words_ + 1];
            if (summary == 0) break;
            if (slot[0] != key[0] || !same_rest(slot, key)) continue;
            const std::size_t begin = slot[key_words_], stop = slot[stride() + key_words_];
            const auto top = static_cast<Token>(summary & 0x1FFFFF);
            if (begin >= stop || stop > followers_.size() || top >= token_limit_) break;
            return {top, std::min((summary >> 21) & 63, kWholeShare), summary >> 27,
                    followers_.subspan(begin, stop - begin)};
        }
        return {};
    }

    std::uint32_t count(const ContextStats& context, Token token) const {
        const auto wanted = static_cast<std::uint32_t>(token);
        const std::uint32_t* at = context.followers.data();
        for (std::size_t size = context.followers.size(); size > 1;) {  // bisection without branches
            const std::size_t half = size / 2;
            at += (at[half] >> count_bits_) <= wanted ? half : 0;
            size -= half;
        }
        if (context.followers.empty() || *at >> count_bits_ != wanted) return 0;
        const std::uint32_t most = (1u << count_bits_) - 1;
        return (*at & most) < most ? *at & most : large_count(static_cast<std::size_t>(at - followers_.data()));
    }

private:
    std::size_t stride() const { return key_words_ + 2; }
    const std::uint32_t* home(std::uint64_t hash) const { return slots_.data() + home_of(hash, homes_) * stride(); }

    bool pack(const Token* tokens, std::uint32_t* key) const {
        std::uint32_t all = 0;
        for (unsigned word = 0; word < key_words_; ++word) {
            const unsigned first = narrow_ ? 2 * word : word;
            const auto low = static_cast<std::uint32_t>(tokens[first]);
            const auto high = narrow_ && first + 1 < order_ ? static_cast<std::uint32_t>(tokens[first + 1]) : 0;
            key[word] = low | high << 16;
            all |= low | high;
        }
        return !narrow_ || all < 0x10000;
    }

    bool same_rest(const std::uint32_t* slot, const std::uint32_t* key) const {
        for (unsigned word = 1; word < key_words_; ++word) {
            if (slot[word] != key[word]) return false;
        }
        return true;
    }

    std::uint32_t large_count(std::size_t follower) const {
        const std::size_t size = large_counts_.size() / 2;
        std::size_t low = 0;
        for (std::size_t high = size; low < high;) {
            const std::size_t middle = (low + high) / 2;
            if (large_counts_[middle] < follower) low = middle + 1;
            else high = middle;
        }
        return low < size ? large_counts_[size + low] & 0x7FFFFFFF : 1;
    }

    unsigned order_, key_words_, count_bits_;
    bool narrow_;
    std::size_t homes_;
    Token token_limit_;
    Words slots_, followers_, large_counts_;
};

}  // namespace echodraft
