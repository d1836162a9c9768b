// What a drafter's requests share: earlier outputs, the corpora and the mixer.
#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include "blender.h"
#include "count_table.h"
#include "runners_up.h"
#include "text_index.h"

namespace echodraft {

struct GeneralCorpus {
    TextIndex index;
    Mixer mixer;
};

class Memory {
public:
    Memory(std::vector<CountTable> tables, std::vector<Kind> kinds, std::size_t history_limit, unsigned muted,
           std::shared_ptr<const GeneralCorpus> general = {})
        : tables_(std::move(tables)),
          kinds_(std::move(kinds)),
          general_(std::move(general)),
          mixer_(general_ ? general_->mixer : Mixer()),
          history_limit_(history_limit),
          muted_(muted) {
        if (history_limit < 64 || history_limit > kMaxRequestTokens) {
            throw std::invalid_argument("The history limit is out of range.");
        }
        std::stable_sort(tables_.begin(), tables_.end(),
                         [](const auto& a, const auto& b) { return a.order() > b.order(); });
    }

    // Adds a text to the history. Its first `skip` tokens are only context for the rest.
    void remember(Tokens text, std::size_t skip) {
        check_tokens(text);
        if (skip >= text.size()) return;
        const std::size_t most = history_limit_ / 2;
        if (text.size() > most) {
            skip -= std::min(skip, text.size() - most);
            text = text.last(most);
        }
        const std::scoped_lock lock(mutex_);
        if (history_.size() + text.size() > history_limit_) forget_older_half();
        append(text, skip);
    }

    std::size_t history_bytes() {
        const std::scoped_lock lock(mutex_);
        return history_.bytes();
    }

    Mixer mixer() {
        const std::scoped_lock lock(mutex_);
        return mixer_;
    }

private:
    friend class DraftSequence;

    struct Extent {
        std::size_t at, size, skip;
    };

    bool uses(Source source) const { return (muted_ >> static_cast<unsigned>(source) & 1) == 0; }

    Kind kind(Token token) const {
        const auto id = static_cast<std::uint32_t>(token);
        return id < kinds_.size() ? kinds_[id] : 0;
    }

    void append(Tokens text, std::size_t skip) {
        extents_.push_back({history_.size(), text.size(), skip});
        for (const Token token : text.first(skip)) history_.push_unindexed(token);
        history_.append(text.subspan(skip));
        history_.push_unindexed(kNoToken);
    }

    // Cursors of running requests then point at other text; they notice that as they would any wrong guess.
    void forget_older_half() {
        const std::vector<Token> old(history_.data(), history_.end());
        history_ = {};
        for (const Extent& extent : std::exchange(extents_, {})) {
            if (extent.at + history_limit_ / 2 >= old.size())
                append(Tokens(old).subspan(extent.at, extent.size), extent.skip);
        }
    }

    std::mutex mutex_;  // guards this object and all its requests
    std::vector<CountTable> tables_;
    std::vector<Kind> kinds_;
    std::shared_ptr<const GeneralCorpus> general_;  // or null
    TextIndex history_;
    std::deque<Extent> extents_;
    RunnersUp runners_up_;  // of the outputs in the history
    Mixer mixer_;
    Blender blender_;
    std::size_t history_limit_;
    unsigned muted_;
};

}  // namespace echodraft
