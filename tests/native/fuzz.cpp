// Drives the native core with random calls and damaged tables, from several threads, for the sanitizers to watch.
// Usage: fuzz SECONDS SEED THREADS
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>

#include "classic.h"
#include "general.h"

using namespace echodraft;

namespace {

constexpr Token kTokenLimit = 40;

struct Dice {
    std::mt19937 engine;
    unsigned below(unsigned bound) { return static_cast<unsigned>(engine() % bound); }

    // Few symbols and repeated stretches, so that matches, forks and cursors all come into play.
    std::vector<Token> text(unsigned longest) {
        std::vector<Token> tokens;
        const unsigned symbols = 1 + below(kTokenLimit);
        for (unsigned size = below(longest); tokens.size() < size;) {
            const bool repeats = tokens.size() > 20 && below(8) != 0;
            tokens.push_back(repeats ? tokens[tokens.size() - 20] : static_cast<Token>(below(symbols)));
        }
        if (!tokens.empty() && below(200) == 0) tokens.back() = -static_cast<Token>(below(3));
        return tokens;
    }

    // Mostly small numbers, which pass for keys and offsets, and some of any size.
    std::vector<std::uint32_t> words(std::size_t count) {
        std::vector<std::uint32_t> result(count);
        for (std::uint32_t& word : result) {
            const std::uint32_t kinds[] = {below(3) | below(3) << 16, below(64), below(64) | below(2048) << 21,
                                           below(4) << 16 | 0xFFFF, static_cast<std::uint32_t>(engine())};
            word = kinds[below(5)];
        }
        return result;
    }
};

// Rows of logits, some of them not numbers.
std::vector<float> random_logits(Dice& dice, std::size_t count) {
    const float odd[] = {NAN, INFINITY, -INFINITY, 3e38f, -3e38f};
    std::vector<float> logits(count);
    const unsigned one_in = 1 + dice.below(60);
    for (float& logit : logits)
        logit = dice.below(one_in) == 0 ? odd[dice.below(5)] : static_cast<float>(dice.below(99)) / 9;
    return logits;
}

std::shared_ptr<GeneralCorpus> random_general(Dice& dice, const std::vector<Kind>& kinds) {
    std::vector<Answer> answers(dice.below(12));
    for (Answer& answer : answers) answer = {dice.text(30), dice.text(80)};
    try {
        return build_general(answers, kinds, 1 + dice.below(4));
    } catch (const std::invalid_argument&) {
        return {};
    }
}

struct DamagedTable {
    DamagedTable(Dice& dice, unsigned order) {
        const bool narrow = dice.below(2) != 0;
        const unsigned rows = 1 + dice.below(200);
        slots = dice.words(rows * ((narrow ? (order + 1) / 2 : order) + 2));
        followers = dice.words(dice.below(80));
        large = dice.words(2 * dice.below(4));
        table.emplace(order, narrow, dice.below(rows), kTokenLimit, slots, followers, large);
    }
    std::vector<std::uint32_t> slots, followers, large;
    std::optional<CountTable> table;
};

void check(const std::vector<Token>& draft, std::size_t limit) {
    const auto valid = [](Token token) { return token >= 0 && token < kTokenLimit; };
    if (draft.size() > limit || !std::all_of(draft.begin(), draft.end(), valid)) std::abort();
}

void check_tree(const Draft& draft, std::size_t limit) {
    check(draft.tokens, limit);
    if (draft.savings.size() != draft.tokens.size() || !std::ranges::is_sorted(draft.survival, std::greater{})) {
        std::abort();
    }
    for (std::size_t index = 0; index < draft.parents.size(); ++index) {
        if (draft.parents[index] < -1 || draft.parents[index] >= static_cast<int>(index)) std::abort();
    }
}

void run_request(Dice& dice, const std::shared_ptr<Memory>& memory, const std::shared_ptr<classic::Memory>& counts) {
    std::vector<double> times(1 + dice.below(70));
    for (double& time : times)
        time = dice.below(50) == 0 ? std::pow(10, dice.below(600) - 300.0) : 1 + dice.below(9) / 50.0;
    const CostCurve cost(times);
    const std::vector<Token> reference = dice.text(50);
    DraftSequence sequence(memory, dice.text(400), dice.text(60), {reference});
    sequence.set_noise({dice.engine(), static_cast<float>(dice.below(4)) / 2, dice.below(9)});
    classic::Sequence plain(counts);
    for (unsigned step = dice.below(60); step-- > 0;) {
        const std::size_t limit = dice.below(80);
        const std::vector<Token> guessed = sequence.propose(cost, limit, dice.text(3), dice.below(2) * 63).tokens;
        check(guessed, std::min(limit, cost.longest()));
        const Tokens path = Tokens(guessed).first(dice.below(static_cast<unsigned>(guessed.size()) + 1));
        sequence.add_draft_logits(path, random_logits(dice, dice.below(kTokenLimit)));
        check_tree(sequence.propose(cost, limit, {}, dice.below(64)), limit);
        check(plain.draft(limit), limit);
        const std::vector<Token> produced = dice.below(2) != 0 ? guessed : dice.text(12);
        sequence.extend(produced);
        sequence.add_runners_up(produced.size(), path, random_logits(dice, dice.below(kTokenLimit)));
        plain.extend(produced);
    }
    sequence.share_runners_up();
    sequence.replay(cost, dice.text(40));
    plain.replay(dice.text(100), 8);
    memory->remember(dice.text(300), dice.below(40));
    counts->remember(dice.text(100), dice.below(40));
    counts->forget_beyond(2000);
}

}  // namespace

int main(int argc, char** argv) {
    if (argc != 4) return 2;
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(std::atoi(argv[1]));
    Dice dice{std::mt19937(static_cast<unsigned>(std::atoi(argv[2])))};
    std::atomic<long> requests = 0;
    do {
        const DamagedTable pairs(dice, 2), other(dice, 1 + dice.below(8));
        std::vector<Kind> kinds(dice.below(2 * kTokenLimit));
        for (Kind& kind : kinds) kind = static_cast<Kind>(dice.below(256));
        const auto memory = std::make_shared<Memory>(std::vector{*pairs.table, *other.table}, kinds,
                                                     64 + dice.below(2000), 0, random_general(dice, kinds));
        const auto counts = std::make_shared<classic::Memory>(pairs.table);
        std::vector<std::thread> threads;
        for (int index = std::atoi(argv[3]); index-- > 0;) {
            threads.emplace_back([&, own = Dice{std::mt19937(dice.engine())}]() mutable {
                for (int turn = 0; turn < 20; ++turn) {
                    try {
                        run_request(own, memory, counts);
                        ++requests;
                    } catch (const std::invalid_argument&) {  // a negative id, rightly refused
                    }
                }
            });
        }
        for (std::thread& thread : threads) thread.join();
    } while (std::chrono::steady_clock::now() < deadline);
    std::printf("%ld requests\n", requests.load());
    return requests == 0;
}
