// llama.cpp's three-tier rule: the context cache, then the dynamic cache, then the static 2-gram.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <optional>

#include "count_table.h"
#include "ngram_counts.h"
#include "replay.h"

namespace echodraft::classic {

inline constexpr unsigned kOrders = 4;
using Hashes = std::array<std::uint64_t, kOrders>;  // of the 1- to 4-grams before a position

inline Hashes hashes_before(const Token* end) {
    Hashes hashes;
    std::uint64_t hash = kHashSeed;
    for (std::uint64_t& each : hashes) {
        hash = hash_step(hash, *--end);
        each = hash;
    }
    return hashes;
}

struct Thresholds {
    std::array<std::uint64_t, kOrders> samples, percent;

    bool pass(unsigned level, std::uint64_t count, std::uint64_t total) const {
        return total >= samples[level] && 100 * count >= percent[level] * total;
    }
};
inline constexpr Thresholds kLax{{2, 2, 1, 1}, {66, 50, 50, 50}};
inline constexpr Thresholds kStrict{{4, 3, 2, 2}, {75, 66, 66, 66}};

// Orders followers as count * (100 * static count, or 1 without one) does, but cannot overflow.
inline std::uint64_t score(std::uint64_t count, std::uint64_t static_count) {
    const std::uint64_t product = count * static_count;
    return static_count == 0 ? count : product + 99 * std::min(product, std::uint64_t{1} << 32);
}

// What a drafter's requests share: the static and dynamic caches.
class Memory {
public:
    explicit Memory(std::optional<CountTable> corpus) : corpus_(corpus) {
        if (corpus_ && corpus_->order() != 2) throw std::invalid_argument("The classic rule needs a 2-gram table.");
    }

    // Counts a text's tokens from `skip` on; those before are only context.
    void remember(Tokens text, std::size_t skip) {
        check_tokens(text);
        std::vector<Token> padded(kOrders, kNoToken);
        padded.insert(padded.end(), text.begin(), text.end());
        const std::scoped_lock lock(mutex_);
        for (std::size_t at = skip; at < text.size(); ++at) {
            const Hashes hashes = hashes_before(padded.data() + kOrders + at);
            for (unsigned level = 0; level < kOrders && level < at; ++level) add(level, hashes[level], text[at], 1);
        }
    }

    // Adds counts; each row of `grams` is `order` tokens and their follower.
    void add_counts(unsigned order, Tokens grams, std::span<const std::uint32_t> counts) {
        if (order < 1 || order > kOrders || grams.size() != counts.size() * (order + 1)) {
            throw std::invalid_argument("The n-grams and their counts do not fit together.");
        }
        const std::scoped_lock lock(mutex_);
        for (std::size_t row = 0; row < counts.size(); ++row) {
            const Tokens gram = grams.subspan(row * (order + 1), order + 1);
            check_tokens(gram);
            std::uint64_t hash = kHashSeed;
            for (unsigned i = order; i-- > 0;) hash = hash_step(hash, gram[i]);
            if (counts[row] != 0) add(order - 1, hash, gram[order], counts[row]);
        }
    }

    void forget_beyond(std::size_t ngrams) {
        const std::scoped_lock lock(mutex_);
        if (dynamic_.size() <= ngrams) return;
        dynamic_.clear();
        std::fill(promising_.begin(), promising_.end(), 0);
    }

private:
    friend class Sequence;
    static constexpr unsigned kFilterBits = 22;

    void add(unsigned level, std::uint64_t hash, Token token, std::uint32_t count) {
        const NgramCounts::Entry& entry = dynamic_.add(hash, token, count);
        const std::uint64_t bit = hash >> (64 - kFilterBits);
        if (kStrict.pass(level, entry.top.count, entry.total)) promising_[bit / 64] |= std::uint64_t{1} << bit % 64;
    }

    bool promising(std::uint64_t hash) const {
        const std::uint64_t bit = hash >> (64 - kFilterBits);
        return promising_[bit / 64] >> bit % 64 & 1;
    }

    std::mutex mutex_;
    std::optional<CountTable> corpus_;
    NgramCounts dynamic_;
    // One bit for each n-gram that ever met the thresholds. Few do, and this stays in cache where the counts cannot.
    std::vector<std::uint64_t> promising_ = std::vector<std::uint64_t>((1 << kFilterBits) / 64);
};

class Sequence {
public:
    explicit Sequence(std::shared_ptr<Memory> memory) : memory_(std::move(memory)) {}

    void extend(Tokens tokens) {
        const std::scoped_lock lock(memory_->mutex_);
        check_tokens(tokens, size());
        for (const Token token : tokens) push(token);
    }

    std::vector<Token> draft(std::size_t limit) {
        const std::scoped_lock lock(memory_->mutex_);
        std::vector<Token> drafted;
        draft_into(drafted, limit);
        return drafted;
    }

    // Starts afresh, keeping only the tables' memory, and replays a chunk.
    ReplayResult replay(Tokens chunk, std::size_t limit) {
        check_tokens(chunk);
        const std::scoped_lock lock(memory_->mutex_);
        context_.clear();
        text_.resize(kOrders);
        std::vector<Token> drafted;
        const auto draft = [&]() -> Tokens {
            draft_into(drafted, limit);
            return drafted;
        };
        return echodraft::replay(chunk, draft, [&](Tokens kept) {
            for (const Token token : kept) push(token);
        });
    }

private:
    // The static 2-gram before a position, looked up only if some tier needs it.
    class StaticContext {
    public:
        StaticContext(const CountTable* table, const Token* end, std::uint64_t hash)
            : table_(table), end_(end), hash_(hash) {}

        const CountTable::ContextStats& get() {
            if (table_ && !looked_up_) {
                context_ = table_->find(end_, hash_);
                looked_up_ = true;
            }
            return context_;
        }
        std::uint64_t score_of(NgramCounts::Follower follower) {
            return score(follower.count, table_->count(get(), follower.token));
        }

    private:
        const CountTable* table_;
        const Token* end_;
        std::uint64_t hash_;
        bool looked_up_ = false;
        CountTable::ContextStats context_;
    };

    std::size_t size() const { return text_.size() - kOrders; }
    const Token* end() const { return text_.data() + text_.size(); }

    void push(Token token) {
        const Hashes counted = hashes_;
        const std::size_t levels = std::min<std::size_t>(kOrders, size());
        text_.push_back(token);
        hashes_ = hashes_before(end());
        for (const std::uint64_t hash : hashes_) context_.prefetch_home(hash);
        if (memory_->corpus_) memory_->corpus_->prefetch_home(hashes_[1]);
        for (std::size_t level = 0; level < levels; ++level) context_.add(counted[level], token, 1);
    }

    void draft_into(std::vector<Token>& drafted, std::size_t limit) {
        drafted.clear();
        if (size() < 2) return;
        limit = std::min(limit, kLongestDraft);
        std::array<Token, kOrders> last;
        std::copy(end() - kOrders, end(), last.begin());
        for (Hashes hashes = hashes_; drafted.size() < limit; hashes = hashes_before(last.data() + kOrders)) {
            const Token token = next(last.data() + kOrders, hashes);
            if (token == kNoToken) break;
            drafted.push_back(token);
            last = {last[1], last[2], last[3], token};
        }
    }

    Token next(const Token* end, const Hashes& hashes) const {
        const Memory& memory = *memory_;
        StaticContext corpus(memory.corpus_ ? &*memory.corpus_ : nullptr, end, hashes[1]);
        if (memory.corpus_) memory.corpus_->prefetch_home(hashes[1]);
        for (unsigned level = kOrders; level-- > 0;) {
            const Token token = choose(context_, hashes[level], level, kLax, corpus);
            if (token != kNoToken) return token;
        }
        for (unsigned level = kOrders; level-- > 0;) {
            if (!memory.promising(hashes[level])) continue;
            const Token token = choose(memory.dynamic_, hashes[level], level, kStrict, corpus);
            if (token != kNoToken) return token;
        }
        const CountTable::ContextStats& found = corpus.get();
        return found.total_bits >= 2 && 2 * found.share >= CountTable::kWholeShare ? found.top : kNoToken;
    }

    static Token choose(const NgramCounts& counts, std::uint64_t hash, unsigned level, const Thresholds& thresholds,
                        StaticContext& corpus) {
        const NgramCounts::Entry& entry = counts.find(hash);
        // If the commonest follower fails a threshold, all do.
        if (!thresholds.pass(level, entry.top.count, entry.total)) return kNoToken;
        if (entry.others == 0 || corpus.get().top == kNoToken || corpus.get().top == entry.top.token) {
            return entry.top.token;
        }
        const std::uint64_t top_score = corpus.score_of(entry.top);
        for (const NgramCounts::Follower follower : counts.others(entry)) {
            // Every threshold is at least half, so a follower that passes one has no rival but the top.
            if (corpus.score_of(follower) > top_score) {
                return thresholds.pass(level, follower.count, entry.total) ? follower.token : kNoToken;
            }
        }
        return entry.top.token;
    }

    std::shared_ptr<Memory> memory_;
    NgramCounts context_;
    std::vector<Token> text_ = std::vector<Token>(kOrders, kNoToken);
    Hashes hashes_{};
};

}  // namespace echodraft::classic
