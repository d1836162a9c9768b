// The general corpus: an index of a model's answers, and a mixer that has practised on some of them.
// It never changes once it is built, so all drafters with one tokenizer share it.
#pragma once

#include "sequence.h"

namespace echodraft {

struct Answer {
    std::vector<Token> prompt, output;
};

// Every `practice_every`th answer is drafted through before it is indexed, so that the mixer meets it as new text.
inline std::shared_ptr<GeneralCorpus> build_general(std::span<const Answer> answers, std::vector<Kind> kinds,
                                                    std::size_t practice_every) {
    constexpr std::size_t kHistoryAnswers = 8;  // a process starts with little history, so practice has little too
    if (practice_every == 0) throw std::invalid_argument("practice_every must be 1 or more.");
    const auto general = std::make_shared<GeneralCorpus>();
    const auto index = [&](const Answer& answer) {
        check_tokens(answer.output, general->index.size() + 1);
        general->index.append(answer.output);
        general->index.push_unindexed(kNoToken);
    };
    std::vector<const Answer*> practice;
    for (std::size_t at = 0; at < answers.size(); ++at) {
        if (at % practice_every == 0) {
            practice.push_back(&answers[at]);
        } else {
            index(answers[at]);
        }
    }
    std::shared_ptr<Memory> memory;
    for (std::size_t at = 0; at < practice.size(); ++at) {
        if (at % kHistoryAnswers == 0)
            memory = std::make_shared<Memory>(std::vector<CountTable>{}, kinds, 1 << 20, 0, general);
        DraftSequence(memory, practice[at]->prompt, {}, {}).extend(practice[at]->output);
        memory->remember(practice[at]->output, 0);
        if ((at + 1) % kHistoryAnswers == 0 || at + 1 == practice.size()) general->mixer = memory->mixer();
    }
    general->mixer.end_practice();
    for (const Answer* answer : practice) index(*answer);
    return general;
}

}  // namespace echodraft
