import ctypes

import llama_cpp
import numpy as np
import pytest

from echodraft import EchodraftError
from echodraft.chat.dry_breakers import breaker_tokens
from echodraft.config.sampling import SAMPLERS, SamplingParams
from echodraft.decoding.samplers.noise import GumbelNoise
from echodraft.decoding.samplers.sampler import Sampler

CHANCES = np.array([0.4, 0.3, 0.15, 0.1, 0.05])
LOGITS = np.log(CHANCES).astype(np.float32)


def frequencies(sampler, logits, count):
    return np.bincount([sampler.choose(logits).token for _ in range(count)], minlength=len(logits)) / count


def probabilities(logits):
    weights = np.exp(logits.astype(float) - logits.max())
    return weights / weights.sum()


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0.5}, CHANCES**2),
        ({"top_p": 0}, [1, 0, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0.4, 0.3, 0, 0, 0]),
        ({"xtc_probability": 0.5, "xtc_threshold": 0.2}, CHANCES + np.array([0, 0.3, 0.15, 0.1, 0.05]) / 0.6),
        ({"temperature": 0, "samplers": ["top_k"]}, [1, 0, 0, 0, 0]),
        ({"temperature": 0, "xtc_probability": 1, "xtc_threshold": 0.2}, [0, 1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(options, weights):
    sampler = Sampler(SamplingParams(**{"temperature": 1, "seed": 0, **options}), [])
    assert frequencies(sampler, LOGITS, 3000) == pytest.approx(np.divide(weights, sum(weights)), abs=0.025)


def llama_logits(params, prompt, logits, vocabulary=None):
    """Run llama.cpp's own samplers."""
    p, breakers = params, [text.encode() for text in params.dry_sequence_breakers] if vocabulary else []
    dry = p.dry_multiplier, p.dry_base, p.dry_allowed_length, p.dry_penalty_last_n
    arguments = {
        "penalties": ("penalties", len(logits), p.repeat_last_n, p.repeat_penalty, 0, 0),
        "dry": ("dry", vocabulary, *dry, (ctypes.c_char_p * len(breakers))(*breakers), len(breakers)),
        "top_n_sigma": ("top_n_sigma", p.top_n_sigma),
        "top_k": ("top_k", p.top_k),
        "typ_p": ("typical", p.typical_p, p.min_keep),
        "top_p": ("top_p", p.top_p, p.min_keep),
        "min_p": ("min_p", p.min_p, p.min_keep),
        "xtc": ("xtc", p.xtc_probability, p.xtc_threshold, p.min_keep, 0),
        "temperature": ("temp_ext", p.temperature, p.dynatemp_range, p.dynatemp_exponent),
    }
    rows = np.rec.fromarrays([np.arange(len(logits)), logits, 0 * logits], "i4,f4,f4").view(np.ndarray)
    array = llama_cpp.llama_token_data_array(rows.ctypes.data_as(llama_cpp.llama_token_data_p), len(rows), -1, False)
    for kind, *given in map(arguments.get, p.samplers):
        sampler = getattr(llama_cpp, f"llama_sampler_init_{kind}")(*given)
        for token in prompt:
            llama_cpp.llama_sampler_accept(sampler, token)
        llama_cpp.llama_sampler_apply(sampler, ctypes.byref(array))
        llama_cpp.llama_sampler_free(sampler)
    left = np.frombuffer(ctypes.string_at(array.data, 12 * array.size), rows.dtype)
    result = np.full(len(logits), -np.inf)
    result[left["f0"]] = left["f1"]
    return result


ON = [
    {"repeat_penalty": 1.4, "repeat_last_n": 20},
    {"dry_multiplier": 0.8, "dry_base": 1.5, "dry_allowed_length": 1, "dry_penalty_last_n": 50},
    {"top_k": 12},
    {"typical_p": 0.7},
    {"top_p": 0.9},
    {"min_p": 0.02},
    {"xtc_probability": 1, "xtc_threshold": 0.06},
    {"temperature": 0.6},
    {"dynatemp_range": 0.6, "dynatemp_exponent": 1.5},
    {"min_keep": 9, "min_p": 0.5, "top_p": 0.3},
]


def test_each_sampler_and_any_chain_gives_llama_cpps_probabilities():
    random = np.random.default_rng(0)
    chains = [{k: v for each in ON if random.random() < 0.4 for k, v in each.items()} for _ in range(150)]
    chains = [chain | {"samplers": random.permutation(list(SAMPLERS)).tolist()} for chain in chains[:100]] + chains[
        100:
    ]
    for options in [*ON, {"top_n_sigma": 1.5}, {"dry_multiplier": 1, "dry_allowed_length": 0}] * 4 + chains:
        params, prompt = SamplingParams(**{"temperature": 1, **options}), random.integers(0, 3, 70).tolist()
        logits = (random.choice([1, 3]) * random.standard_normal(random.choice([40, 5000]))).astype(np.float32)
        logits[:3] += 5
        ours = probabilities(Sampler(params, prompt).choose(logits).candidates.dense())
        # Rounding may put one rare token on the other side of a cut.
        assert np.abs(ours - probabilities(llama_logits(params, prompt, logits))).sum() < 5e-3, options


@pytest.mark.parametrize(
    ("options", "kind", "arguments"),
    [
        ({"mirostat": 1, "mirostat_tau": 3, "top_k": 1}, "mirostat", (500, 0, 3.0, 0.1, 100)),
        ({"mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 0.3, "top_k": 1}, "mirostat_v2", (0, 3.0, 0.3)),
        ({"adaptive_target": 0.3, "samplers": ["adaptive_p"]}, "adaptive_p", (0.3, 0.9, 0)),
    ],
)
def test_samplers_with_feedback_follow_llama_cpps_over_a_whole_answer(monkeypatch, options, kind, arguments):
    """Ours is made to choose what theirs chose, so that both steer from the same history."""
    random, ours = np.random.default_rng(0), Sampler(SamplingParams(temperature=1, **options), [])
    theirs, spreads = getattr(llama_cpp, f"llama_sampler_init_{kind}")(*arguments), set()
    for _ in range(40):
        logits = (3 * random.standard_normal(500)).astype(np.float32)
        rows = np.rec.fromarrays([np.arange(500), logits, 0 * logits], "i4,f4,f4").view(np.ndarray)
        array = llama_cpp.llama_token_data_array(rows.ctypes.data_as(llama_cpp.llama_token_data_p), 500, -1, False)
        llama_cpp.llama_sampler_apply(theirs, ctypes.byref(array))
        chosen, expected = int(rows["f0"][array.selected]), np.zeros(500)
        expected[rows["f0"][: array.size]] = rows["f2"][: array.size]
        llama_cpp.llama_sampler_accept(theirs, chosen)

        def winner(self, position, logits, tokens, chosen=chosen):
            return chosen if tokens is None else tokens.tolist().index(chosen)

        monkeypatch.setattr(GumbelNoise, "winner", winner)
        assert probabilities(ours.choose(logits).candidates.dense()) == pytest.approx(expected, abs=1e-4)
        spreads.add(round(float(expected.max()), 3))
    llama_cpp.llama_sampler_free(theirs)
    assert len(spreads) > 10


def test_dry_stops_at_breakers_as_llama_cpps_does(tokenizer):
    random, breakers = np.random.default_rng(0), ["\n", ":", "sow, ho", "é!"]
    params = SamplingParams(temperature=1, dry_multiplier=1, dry_sequence_breakers=breakers)
    spelled, logits, lowered = breaker_tokens(tokenizer, tuple(breakers)), np.zeros(tokenizer.size, np.float32), 0
    for _ in range(12):
        phrase = "".join(random.choice([" dig", " and", " sow,", " hoe", ":", "\n", " café!", " weed"], 7))
        prompt = tokenizer.encode(phrase * 3)[: -random.integers(1, 6)]
        ours = Sampler(params, prompt, {}, spelled).choose(logits).candidates.dense()
        assert ours == pytest.approx(llama_logits(params, prompt, logits, tokenizer._vocab), rel=1e-4)
        lowered += ours.any()
    assert 0 < lowered < 12


def test_frequency_and_presence_count_the_output_alone():
    params = SamplingParams(repetition_penalty=2, repeat_last_n=0, frequency_penalty=0.5, presence_penalty=1)
    sampler, logits = Sampler(params, [1, 2], {3: 0.5}), np.array([20, 4, -4, 1], np.float32)
    assert [sampler.choose(logits).token for _ in range(2)] == [0, 0]
    assert sampler.scores(logits).tolist() == [8, 2, -8, 1.5]


@pytest.mark.parametrize("given", ["top_k;temp", "kt", ["Top-K", "infill", "temperature"]])
def test_samplers_are_named_in_any_of_llama_cpps_ways(given):
    assert SamplingParams.checked(samplers=given).samplers == ["top_k", "temperature"]
    with pytest.raises(EchodraftError, match="no sampler 'magic'"):
        SamplingParams.checked(samplers="top_k;magic")


@pytest.mark.parametrize("value", [np.nan, -np.inf, np.inf])
@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5}])
def test_broken_logits_are_an_error(value, options):
    with pytest.raises(EchodraftError, match="no usable logits"):
        Sampler(SamplingParams(**options), []).choose(np.full(4, value, np.float32))


@pytest.mark.parametrize("spread", [0, 0.5, 3, 30])
def test_the_winner_is_that_of_all_the_noise(spread):
    random = np.random.default_rng(0)
    for position, size in enumerate((1, 255, 256, 257, 5000) * 30):
        logits, noise = (spread * random.standard_normal(size)).astype(np.float32), GumbelNoise(position)
        logits[1:][random.random(size - 1) < 0.3] = -np.inf
        assert noise.winner(position, logits) == (logits + noise.at(position, np.arange(size))).argmax()


def test_a_long_tail_gets_its_share():
    chances = np.full(3000, 0.5 / 2997)
    chances[[0, 1, 2999]] = 0.25, 0.1, 0.15
    found = frequencies(Sampler(SamplingParams(temperature=1, seed=0), []), np.log(chances).astype(np.float32), 6000)
    edges = [0, 1, 2, 256, 1500, 2816, 2999]
    assert np.add.reduceat(found, edges) == pytest.approx(np.add.reduceat(chances, edges), abs=0.015)
    assert (6000 * found[2:2999]).var() == pytest.approx(1, abs=0.15)  # as for independent draws, one a token


def test_a_seed_gives_the_tokens_that_it_gave_in_release_0_1():
    sampler = Sampler(SamplingParams(temperature=0.8, seed=7), [])
    assert [sampler.choose(np.zeros(1000, np.float32)).token for _ in range(4)] == [49, 511, 607, 371]
