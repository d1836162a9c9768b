// The only file that knows about Python. src/echodraft/_core.pyi describes what it exports.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "classic.h"
#include "general.h"

namespace nb = nanobind;
using namespace echodraft;

namespace {

template <typename T, typename... Shape>
using Array = nb::ndarray<const T, nb::c_contig, nb::device::cpu, Shape...>;
using Words = Array<std::uint32_t, nb::ndim<1>>;

template <typename T, typename... Shape>
std::span<const T> view(const Array<T, Shape...>& array) {
    return {array.data(), array.size()};
}

// Takes an int32 array or any iterable of integers, and names the item that is not a token id.
std::vector<Token> token_list(nb::handle tokens) {
    const bool is_list = PyList_Check(tokens.ptr()) || PyTuple_Check(tokens.ptr());
    Array<Token, nb::ndim<1>> array;
    if (!is_list && nb::try_cast(tokens, array, false)) {
        return {array.data(), array.data() + array.size()};
    }
    const bool is_text = PyUnicode_Check(tokens.ptr()) || PyBytes_Check(tokens.ptr());
    if (is_text || !(is_list || nb::hasattr(tokens, "__iter__"))) {
        throw std::invalid_argument(std::string("Expected a list of token ids, not ") + nb::inst_name(tokens).c_str() +
                                    ".");
    }
    std::vector<Token> result;
    result.reserve(is_list ? nb::len(tokens) : 0);
    for (const nb::handle item : tokens) {
        const long long id = PyLong_AsLongLong(item.ptr());
        if (id < 0 || id > INT32_MAX) {
            PyErr_Clear();
            throw std::invalid_argument(std::string(nb::repr(item).c_str()).substr(0, 40) +
                                        " is not a token id: ids are whole numbers from 0 to 2,147,483,647.");
        }
        check_tokens({}, result.size() + 1);
        result.push_back(static_cast<Token>(id));
    }
    return result;
}

std::vector<Kind> kind_list(const nb::bytes& kinds) {
    const auto* first = static_cast<const Kind*>(kinds.data());
    return {first, first + kinds.size()};
}

std::size_t length_limit(std::int64_t limit) {
    if (limit < 0) throw std::invalid_argument("limit must be 0 or more, not " + std::to_string(limit) + ".");
    return static_cast<std::size_t>(limit);
}

// Both rules take texts and tokens in the same way.
template <typename Shared>
void remember(Shared& memory, nb::handle text, std::size_t skip) {
    memory.remember(token_list(text), skip);
}

template <typename State>
std::vector<Token> extend(State& sequence, nb::handle tokens) {
    std::vector<Token> checked = token_list(tokens);
    sequence.extend(checked);
    return checked;
}

using Numbers = std::vector<double>;

std::vector<std::size_t> lengths(const std::vector<std::tuple<Numbers, Numbers>>& guesses, const CostCurve& cost,
                                 bool rewinds, double passes_ahead) {
    std::vector<Offer> offers;
    for (const auto& [survival, savings] : guesses) {
        if (survival.size() != savings.size()) throw std::invalid_argument("Each guessed token needs one saving.");
        offers.push_back({survival, savings});
    }
    choose_lengths(offers, cost, rewinds, passes_ahead);
    std::vector<std::size_t> chosen;
    for (const Offer& offer : offers) chosen.push_back(offer.length);
    return chosen;
}

auto candidates(const DraftSequence& sequence) {
    Candidates taken = sequence.candidates();
    std::vector<std::tuple<int, Token, unsigned, float>> votes;
    std::vector<std::tuple<Token, float, int, int>> candidates;
    for (const Candidates::Vote& vote : taken.cast_votes()) {
        votes.emplace_back(vote.predictor, taken.list[vote.candidate].token, vote.bucket, vote.prior);
    }
    for (const Candidates::Candidate& each : taken.listed()) {
        candidates.emplace_back(each.token, each.probability, each.familiarity, each.nearness);
    }
    return std::tuple{votes, candidates, std::tuple{taken.recent_hits, taken.expected, taken.adrift, taken.strength}};
}

void bind_default_rule(nb::module_& module) {
    nb::class_<CostCurve>(module, "CostCurve")
        .def(nb::init<std::vector<double>>())
        .def_prop_ro("longest", &CostCurve::longest)
        .def_prop_ro("times", &CostCurve::times);
    module.def("choose_lengths", lengths);

    nb::class_<GeneralCorpus>(module, "GeneralCorpus", nb::is_weak_referenceable());
    module.def("build_general", [](nb::list pairs, nb::bytes kinds, std::size_t practice_every) {
        std::vector<Answer> answers;
        for (const nb::handle pair : pairs) answers.push_back({token_list(pair[0]), token_list(pair[1])});
        auto token_kinds = kind_list(kinds);
        const nb::gil_scoped_release released;  // the model loads meanwhile
        return build_general(answers, std::move(token_kinds), practice_every);
    });

    nb::class_<Memory>(module, "Memory")
        .def(
            "__init__",
            [](Memory* self, std::vector<CountTable> tables, nb::bytes kinds, std::size_t history_limit, unsigned muted,
               std::shared_ptr<GeneralCorpus> general) {
                new (self) Memory(std::move(tables), kind_list(kinds), history_limit, muted, std::move(general));
            },
            nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::keep_alive<1, 2>())
        .def("remember", remember<Memory>)
        .def("history_bytes", &Memory::history_bytes);

    nb::class_<DraftSequence>(module, "DraftSequence")
        .def("__init__",
             [](DraftSequence* self, std::shared_ptr<Memory> memory, nb::handle prompt, nb::handle prediction,
                nb::list others) {
                 std::vector<std::vector<Token>> references;
                 for (const nb::handle other : others) references.push_back(token_list(other));
                 new (self) DraftSequence(std::move(memory), token_list(prompt), token_list(prediction),
                                          {references.begin(), references.end()});
             })
        .def("draft", [](DraftSequence& sequence, const CostCurve& cost,
                         std::int64_t limit) { return sequence.draft(cost, length_limit(limit)); })
        .def("propose",
             [](DraftSequence& sequence, const CostCurve& cost, std::int64_t limit, nb::handle forced,
                std::size_t tree_limit) {
                 const Draft proposal = sequence.propose(cost, length_limit(limit), token_list(forced), tree_limit);
                 std::vector<int> sources;
                 for (const Source source : proposal.sources) sources.push_back(static_cast<int>(source));
                 return std::tuple{proposal.tokens, proposal.survival,         proposal.savings,
                                   sources,         proposal.next_probability, proposal.parents};
             })
        .def("extend", extend<DraftSequence>, nb::arg().none())
        .def("set_noise",
             [](DraftSequence& sequence, std::uint64_t key, float temperature, std::uint64_t position) {
                 sequence.set_noise({key, temperature, position});
             })
        .def(
            "add_draft_logits",
            [](DraftSequence& sequence, nb::handle guessed, Array<float, nb::ndim<1>> logits,
               std::optional<Array<Token, nb::ndim<1>>> tokens) {
                sequence.add_draft_logits(token_list(guessed), view(logits), tokens ? view(*tokens) : Tokens{});
            },
            nb::arg(), nb::arg(), nb::arg().none())
        .def("add_runners_up",
             [](DraftSequence& sequence, std::size_t behind, nb::handle guessed, Array<float, nb::ndim<1>> logits) {
                 sequence.add_runners_up(behind, token_list(guessed), view(logits));
             })
        .def("share_runners_up", &DraftSequence::share_runners_up)
        .def("replay", [](DraftSequence& sequence, const CostCurve& cost,
                          nb::handle chunk) { return sequence.replay(cost, token_list(chunk)); })
        .def("contexts", &DraftSequence::contexts)
        .def("candidates", candidates)
        .def("index_bytes", &DraftSequence::index_bytes);
}

void bind_classic_rule(nb::module_& module) {
    nb::class_<classic::Memory>(module, "ClassicMemory")
        .def(nb::init<std::optional<CountTable>>(), nb::arg().none(), nb::keep_alive<1, 2>())
        .def("remember", remember<classic::Memory>)
        .def("forget_beyond", &classic::Memory::forget_beyond)
        .def("add_counts", [](classic::Memory& memory, unsigned order, Array<Token, nb::ndim<2>> grams, Words counts) {
            memory.add_counts(order, view(grams), view(counts));
        });

    nb::class_<classic::Sequence>(module, "ClassicSequence")
        .def(nb::init<std::shared_ptr<classic::Memory>>())
        .def("draft",
             [](classic::Sequence& sequence, std::int64_t limit) { return sequence.draft(length_limit(limit)); })
        .def("extend", extend<classic::Sequence>, nb::arg().none())
        .def("replay", [](classic::Sequence& sequence, nb::handle chunk, std::size_t limit) {
            return sequence.replay(token_list(chunk), limit);
        });
}

}  // namespace

NB_MODULE(_core, module) {
    nb::set_leak_warnings(false);  // daemon threads may hold a drafter when the interpreter exits
    nb::class_<CountTable>(module, "CountTable")
        .def(
            "__init__",
            [](CountTable* self, unsigned order, bool narrow, std::size_t homes, Token token_limit, Words slots,
               Words followers, Words large_counts) {
                new (self)
                    CountTable(order, narrow, homes, token_limit, view(slots), view(followers), view(large_counts));
            },
            // A converted copy would not outlive the call.
            nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().noconvert(), nb::arg().noconvert(),
            nb::arg().noconvert(), nb::keep_alive<1, 6>(), nb::keep_alive<1, 7>(), nb::keep_alive<1, 8>());
    nb::class_<ReplayResult>(module, "ReplayResult")
        .def_ro("drafted", &ReplayResult::drafted)
        .def_ro("accepted", &ReplayResult::accepted)
        .def_ro("passes", &ReplayResult::passes)
        .def_ro("seconds", &ReplayResult::seconds);
    module.def("token_list", token_list, nb::arg().none());
    bind_default_rule(module);
    bind_classic_rule(module);
}
