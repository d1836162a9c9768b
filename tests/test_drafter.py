import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from echodraft import Drafter, _core
from echodraft.drafting.cost import CostModel
from echodraft.drafting.lookup import Lookup
from echodraft.drafting.rules import HISTORY_TOKENS

FLAT = [1 + 0.02 * k for k in range(65)]
CONCAVE = np.interp(range(65), [0, 1, 7, 31, 64], [1, 2, 4.5, 11, 17]).tolist()  # only long drafts are cheap by the row
TEXT = random.Random(0).sample(range(50_000), 400)


def passes(request, output):
    """Return where each pass starts in `output`."""
    starts, at = [], 0
    while at < len(output):
        starts.append(at)
        draft, kept = request.draft(64), 0
        while kept < len(draft) and draft[: kept + 1] == output[at : at + kept + 1]:
            kept += 1
        request.extend(output[at : at + kept + 1])
        at += kept + 1
    return starts


def test_drafts_follow_the_copy_within_both_limits():
    request = Drafter(cost=[1.0, 1.1, 1.2, 1.3]).start(TEXT)
    request.extend(TEXT[:30])
    assert [request.draft(limit) for limit in (0, 2, 64)] == [[], TEXT[30:32], TEXT[30:33]]


@pytest.mark.parametrize(("cost", "length"), [([1], 0), ([1, 2, 3], 0), ([1, 5, 5, 1.2, 9], 3), ([10, 11, 40], 1)])
def test_the_length_follows_the_curve_even_where_it_is_not_a_line(cost, length):
    request = Drafter(cost=cost).start(TEXT)
    request.extend(TEXT[:30])
    assert len(request.draft(64)) == length


@pytest.mark.parametrize("limit", [3, 20, 40])
def test_a_draft_is_not_put_off_for_a_length_that_the_limit_forbids(limit):
    request = Drafter(CONCAVE).start(TEXT)
    request.extend(TEXT[:80])
    assert request.draft(limit) == TEXT[80 : 80 + limit]


@pytest.mark.parametrize("length", [3, 20, 40])
def test_a_sure_run_that_ends_soon_is_worth_one_pass(length):
    savings = Lookup().start([1]).propose(_core.CostCurve(CONCAVE), 64, TEXT[:length]).savings
    gains = np.cumsum(savings) - CONCAVE[1 : length + 1] + CONCAVE[0]
    assert gains.argmax() == length - 1
    assert gains.max() > 0


@pytest.mark.parametrize("as_prediction", [False, True])
@pytest.mark.parametrize(("removed", "added"), [(0, 7), (7, 0), (1, 1), (20, 3)])
def test_drafting_resumes_right_after_an_edit(as_prediction, removed, added):
    # So few distinct tokens that short matches are everywhere, and only the cursor knows the place.
    source = random.Random(1).choices(range(40), k=400)
    output = [*source[:100], *range(100, 100 + added), *source[100 + removed :]]
    drafter = Drafter(FLAT)
    request = drafter.start([99], source) if as_prediction else drafter.start(source)
    resumed = 100 + added
    assert sum(resumed + 3 < start < resumed + 40 for start in passes(request, output)) <= 3


def test_a_prediction_is_drafted_from_its_first_token():
    assert Drafter(FLAT).start([1, 2], prediction=TEXT).draft(1) == TEXT[:1]


def test_a_rename_is_learned():
    source = [7 if at % 20 == 10 else token for at, token in enumerate(TEXT)]
    starts = passes(Drafter(FLAT).start(source), [8 if token == 7 else token for token in source])
    assert sum(start > 200 for start in starts) < 10


def test_what_is_learned_about_a_kind_of_token_carries_over_to_new_ones():
    tokenizer = SimpleNamespace(kinds=bytes(token % 5 == 0 for token in range(50_000)))

    def chance_of(drafter, token):
        source = [*range(49_001, 49_005), token]
        request = drafter.start(source)
        request.extend(source[:-1])
        return request.propose(_core.CostCurve([1, 1]), 1).survival[0]

    choose, drafter = random.Random(2), Lookup(tokenizer=tokenizer, general=False)
    for _ in range(5):  # copies in which every token of one kind is changed
        source = choose.sample(range(40_000), 400)
        drafter.start(source).extend(token if token % 5 else 5 * choose.randrange(8_000) for token in source)
    assert chance_of(drafter, 49_010) < 0.2 < 0.8 < chance_of(drafter, 49_011)


def test_only_finished_requests_are_drawn_on():
    drafter = Drafter(FLAT)
    counts = []
    for finish in (False, True, True):
        request = drafter.start([1, 2, 3])
        counts.append(len(passes(request, TEXT)))
        if finish:
            request.finish()
    assert counts[:2] == [400, 400]
    assert counts[2] < 40


def test_probabilities_are_calibrated():
    choose = random.Random(3)
    drafter, curve = Lookup(), _core.CostCurve([1, 1])
    chances, hits = [], []
    for _ in range(30):  # copies of new texts, with a fifth of the tokens replaced
        request = drafter.start(source := choose.sample(range(50_000), 400))
        for token in source:
            actual = token if choose.random() < 0.8 else choose.randrange(60_000, 10**6)
            if (guess := request.propose(curve, 1)).tokens:
                chances.append(guess.survival[0])
                hits.append(guess.tokens[0] == actual)
            request.extend([actual])
    bins = (np.array(chances) * 10).astype(int)
    # Looser than on real text: here the misses follow no pattern, so all that is learned about tokens is noise.
    assert np.abs(np.bincount(bins, np.subtract(hits, chances))).sum() / len(hits) < 0.06


@pytest.mark.parametrize("kind", ["distinct", "twice", "four symbols", "one token"])
def test_the_index_stays_under_200_bytes_a_token(kind):
    half = random.Random(4).choices(range(50_000), k=50_000)
    prompt = {
        "distinct": list(range(100_000)),
        "twice": half + half,
        "four symbols": [token % 4 for token in half] * 2,
        "one token": [5] * 100_000,
    }[kind]
    assert Drafter().start(prompt)._request._state.index_bytes() < 200 * len(prompt)


def test_history_is_bounded_and_keeps_the_latest():
    drafter = Drafter(FLAT)
    for index in range(10_000):
        drafter._lookup.rule._memory.remember(np.arange(300 * index, 300 * index + 300, dtype=np.int32), 0)
    assert drafter._lookup.rule._memory.history_bytes() < 64 * HISTORY_TOKENS
    assert drafter.start(range(2_999_900, 2_999_920)).draft(2) == [2_999_920, 2_999_921]
    assert drafter.start(range(20)).draft(2) == []


@pytest.mark.parametrize("rule", ["mixer", "classic"])
@pytest.mark.parametrize(
    "tokens", [[-1], [2**31], [2**70], [1.5], ["a"], [None], "text", b"ab", 5, None, np.array([-3], np.int32)]
)
def test_bad_tokens_are_refused_and_change_nothing(rule, tokens):
    request = Drafter(rule=rule).start(TEXT + TEXT[:30])
    with pytest.raises(ValueError, match="token id"):
        request.extend(tokens)
    with pytest.raises(ValueError, match="token id"):
        Drafter(rule=rule).start(tokens)
    assert request.draft(2) == TEXT[30:32]


@pytest.mark.parametrize("cost", [[], [0], [1, -1], [1, float("nan")], [1, float("inf")], "fast", None, [1] * 1026])
def test_bad_costs_are_refused(cost):
    with pytest.raises(ValueError, match="cost"):
        Drafter(cost=cost)


def test_misuse_is_named():
    request = Drafter().start(np.array(TEXT))
    with pytest.raises(ValueError, match="limit"):
        request.draft(-1)
    request.finish()
    request.finish()
    with pytest.raises(ValueError, match="finished"):
        request.draft(1)


def test_threads_share_a_drafter():
    drafter, counts = Drafter(FLAT), []

    def work(offset):
        for turn in range(20):
            text = [token + offset + turn for token in TEXT]
            request = drafter.start(text)
            counts.append(len(passes(request, text)))
            request.finish()

    threads = [threading.Thread(target=work, args=(10**5 * index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(counts) == 80
    assert max(counts) < 40


@pytest.mark.parametrize("truth", [lambda r: 1 + 0.02 * (r - 1), lambda r: 0.6 + 0.4 * r + 0.5 * (r == 3)])
def test_the_cost_model_finds_the_curve_through_noise_and_drift(truth):
    choose, costs = random.Random(5), CostModel()
    for index in range(600):
        rows = choose.choice([1, 1, 2, 3, 4, 8, 16])
        busy = (1.5 if index > 300 else 1) * (20 if index % 97 == 50 else 1)
        costs.observe(rows, 500, 0.02 * truth(rows) * busy * choose.lognormvariate(0, 0.05))
    curve = CostModel.restore(costs.state()).curve(1, 15, 500)
    assert [curve[rows - 1] for rows in (2, 3, 4, 8, 16)] == pytest.approx(
        [truth(r) for r in (2, 3, 4, 8, 16)], rel=0.08
    )


@pytest.mark.parametrize("state", [None, [], {}, {"mean": [1], "covariance": "x", "observed": 1}])
def test_a_damaged_cost_file_is_measured_again(state):
    assert CostModel.restore(state).observed == 0
