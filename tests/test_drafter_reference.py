"""The drafter's native parts, each beside a plain reference that says the same slowly."""

import math
import random
from collections import Counter, defaultdict
from itertools import accumulate
from operator import mul

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from echodraft import Drafter, _core
from echodraft.drafting.lookup import Lookup


def reference_contexts(text):
    """The index's plain reference: the two longest contexts that have occurred, with the followers of each."""
    found = []
    for order in (16, 8, 5, 3, 2, 1):
        padded = [-1] * 16 + text
        followers = [padded[at] for at in range(16, len(padded)) if padded[at - order : at] == padded[-order:]]
        if followers and (not found or len(followers) != found[-1][0]):
            found.append((len(followers), sorted(Counter(followers).values(), reverse=True)[0], followers[-1]))
    return found[:2]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.integers(1, 4), st.integers(0, 200))
def test_the_index_agrees_with_its_reference(unit, times, split):
    text = unit * times
    request = Drafter().start(text[:split])
    request.extend(text[split:])
    assert request._request._state.contexts() == reference_contexts(text)


def reference_lengths(offers, times, rewinds, passes_ahead):
    """The length choice's reference: score each number of rows from scratch."""
    likeliest = sorted(
        ((owner, each) for owner, (survival, _) in enumerate(offers) for each in survival), key=lambda pair: -pair[1]
    )

    def lengths(rows):
        return [sum(owner == index for owner, _ in likeliest[:rows]) for index in range(len(offers))]

    def gain(rows):
        price = times[rows] - times[0]
        total = -price
        for (survival, savings), length in zip(offers, lengths(rows), strict=True):
            total += sum(savings[:length])
            reached = [1, *survival[:length], 0]
            for kept in range(length + 1):
                probability = reached[kept] - reached[kept + 1]
                if not rewinds and kept < length:
                    total -= probability * (times[kept + 1] - times[0])
                if kept < length:
                    total -= 0.5 * probability * max(0, min(price - max(passes_ahead, 0), length) - kept)
        return total

    return lengths(max(range(min(len(likeliest), len(times) - 1) + 1), key=gain))


@pytest.mark.parametrize("rewinds", [True, False])
@pytest.mark.parametrize(("requests", "passes_ahead"), [(1, 0), (1, 0.7), (1, math.inf), (4, math.inf)])
def test_the_length_choice_agrees_with_its_reference(rewinds, requests, passes_ahead):
    choose, totals = random.Random(0), set()
    for _ in range(300):
        survivals = [
            list(accumulate((choose.random() ** 0.3 for _ in range(choose.randrange(9))), mul)) for _ in range(requests)
        ]
        offers = [(survival, [each * choose.uniform(0.3, 1) for each in survival]) for survival in survivals]
        times = list(accumulate([1, *(choose.uniform(0.01, 0.4) for _ in range(choose.randrange(14)))]))
        lengths = _core.choose_lengths(offers, _core.CostCurve(times), rewinds, passes_ahead)
        assert lengths == reference_lengths(offers, times, rewinds, passes_ahead)
        totals.add(sum(lengths))
    assert totals >= {0, 1, 2, 3, 4}


class ReferenceMixer:
    """The mixer's reference: a softmax over named features, trained by AdaGrad. With no tokenizer, it has no kinds."""

    FAMILIES = ({0, 1, 2}, {3, 4, 5}, {6}, {7})  # of predictors: context, history, and the cursor in each

    def __init__(self):
        self.tallies, self.energies, self.request_bias = defaultdict(lambda: (0, 0)), Counter(), Counter()
        self.weights = Counter({"best": 0.65, "base": -3.4} | {("scale", predictor): 0.03 for predictor in range(32)})

    def evidence(self, predictor, bucket, prior):
        right, wrong = self.tallies[predictor, bucket]
        return max(math.log((right + 12 * prior + 1e-3) / (wrong + 12 * (1 - prior) + 1e-3)) + 4, 0)

    def features(self, token, familiarity, nearness, votes, previous, expected, adrift, strength):
        own = [(predictor, self.evidence(predictor, *rest)) for predictor, choice, *rest in votes if choice == token]
        voters = frozenset(predictor for predictor, _ in own)
        families = tuple(bool(voters & family) for family in self.FAMILIES)
        tokens = [("token", token, familiarity > 0), ("pair", token, previous), ("edit", token, expected)]
        traits = [("drift", nearness, adrift, families), ("familiar", familiarity), ("near", nearness, strength)]
        return own, [*tokens, *traits, voters, ("kinds", families), "kinds", "no runners-up"]

    def weigh(self, votes, candidates, previous, recent_hits, *cursor):
        self.shared = ["base", ("previous", previous), ("hits", recent_hits & 15)]
        self.candidates = {
            token: self.features(token, *traits, votes, previous, *cursor) for token, _, *traits in candidates
        }
        odds = {}
        for token, (own, named) in self.candidates.items():
            score = sum(self.weights[name] for name in self.shared + named)
            score += sum(self.weights["scale", voter] * value + self.request_bias[voter] for voter, value in own)
            odds[token] = math.exp(score + self.weights["best"] * max(value for _, value in own))
        return {token: each / (1 + sum(odds.values())) for token, each in odds.items()}

    def learn(self, votes, probabilities, actual):
        errors = {token: (token == actual) - probability for token, probability in probabilities.items()}
        values = [self.evidence(predictor, *rest) for predictor, _, *rest in votes]
        for (predictor, token, bucket, _), value in zip(votes, values, strict=True):
            right, wrong = self.tallies[predictor, bucket]
            self.tallies[predictor, bucket] = (0.998 * right + (token == actual), 0.998 * wrong + (token != actual))
            self.step(("scale", predictor), errors[token] * value, 0.015)
            self.request_bias[predictor] = 0.99 * self.request_bias[predictor] + 0.03 * errors[token]
        for token, (_, named) in self.candidates.items():
            for name in named:
                self.step(name, errors[token], 0.22)
        for name in self.shared:
            self.step(name, sum(errors.values()), 0.05 if name == "base" else 0.22)
        self.step("best", sum(errors[t] * max(v for _, v in own) for t, (own, _) in self.candidates.items()), 0.015)

    def step(self, name, gradient, rate):
        self.energies[name] = 0.9999 * self.energies[name] + gradient**2
        self.weights[name] += rate * gradient / math.sqrt(self.energies[name] + 1)


def test_the_mixer_agrees_with_its_reference():
    choose, lookup, reference, gaps = random.Random(1), Lookup(), ReferenceMixer(), []
    for _ in range(3):
        source = choose.choices(range(12), k=150)
        request, previous = lookup.start(source), source[-1]
        reference.request_bias.clear()
        for token in source:
            actual = token if choose.random() < 0.85 else choose.randrange(12)
            votes, candidates, state = request._state.candidates()
            assert {token for token, *_ in candidates} == {token for _, token, _, _ in votes}
            expected = reference.weigh(votes, candidates, previous, *state)
            gaps += [abs(probability - expected[candidate]) for candidate, probability, *_ in candidates]
            reference.learn(votes, expected, actual)
            request.extend([previous := actual])
        request.finish()
    # The native logarithm and exponential are good to 1%, and its features share a hash table.
    assert len(gaps) > 1000
    assert sum(gaps) / len(gaps) < 0.002
    assert max(gaps) < 0.05


def test_a_candidate_is_known_by_how_often_it_came_and_how_soon_it_comes_in_the_source():
    request = Lookup().start([7, 30, 7, 30, 7, 30, *range(100, 140), 1, 2, 3, 4, 5, 6, 7, 20])
    request.extend([1, 2, 3, 4, 5, 6, 7])
    traits = {token: (familiarity, nearness) for token, _, familiarity, nearness in request._state.candidates()[1]}
    assert traits == {20: (1, 2), 30: (3, 1)}  # once and next; three times and nowhere ahead
