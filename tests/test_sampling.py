import numpy as np
import pytest

from echodraft import EchodraftError
from echodraft.decoding.noise import DenseNoise, LazyNoise
from echodraft.decoding.sampling import Sampler, Sampling

CHANCES = np.array([0.4, 0.3, 0.15, 0.1, 0.05])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0.5}, CHANCES**2),
        ({"top_k": 2}, [0.4, 0.3, 0, 0, 0]),
        ({"top_p": 0.8}, [0.4, 0.3, 0.15, 0, 0]),
        ({"top_p": 0}, [1, 0, 0, 0, 0]),
        ({"min_p": 0.2}, [0.4, 0.3, 0.15, 0.1, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0.4, 0.3, 0, 0, 0]),
        ({"logit_bias": {0: -100, 4: np.log(4)}}, [0, 0.3, 0.15, 0.1, 0.2]),
    ],
)
@pytest.mark.parametrize("noise", [DenseNoise, LazyNoise])
def test_distribution(options, weights, noise):
    sampler = Sampler(Sampling(**{"temperature": 1, "seed": 0, **options}), [], noise)
    tokens = [sampler.choose(np.log(CHANCES).astype(np.float32)) for _ in range(4000)]
    assert np.bincount(tokens, minlength=5) / 4000 == pytest.approx(np.divide(weights, sum(weights)), abs=0.025)


def test_penalties():
    sampler = Sampler(Sampling(repetition_penalty=2, frequency_penalty=0.5, presence_penalty=1), prompt=[1, 2])
    logits = np.array([20, 4, -4, 1], np.float32)
    assert [sampler.choose(logits) for _ in range(2)] == [0, 0]
    sampler.choose(logits)
    assert sampler.last_scores().tolist() == [8, 2, -8, 1]


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize(("temperature", "noise"), [(0, DenseNoise), (1, DenseNoise), (1, LazyNoise)])
def test_broken_logits_are_an_error(value, temperature, noise):
    with pytest.raises(EchodraftError, match="no usable logits"):
        Sampler(Sampling(temperature), [], noise).choose(np.full(4, value, np.float32))


@pytest.mark.parametrize("spread", [0, 0.5, 3, 30])
def test_lazy_noise_finds_the_winner_of_all_the_noise(spread):
    random = np.random.default_rng(0)
    for size in (1, 255, 256, 257, 5000) * 30:
        scores = (spread * random.standard_normal(size)).astype(np.float32)
        scores[1:][random.random(size - 1) < 0.3] = -np.inf
        floor, temperature = random.choice([-np.inf, scores[0]]), np.float32(random.choice([0.01, 0.7, 5]))
        (noise := LazyNoise(random)).draw(size)
        everyone = np.where(scores >= floor, noise.added(scores, temperature), -np.inf)
        assert noise.winner(scores, temperature, floor) == everyone.argmax()


def test_lazy_noise_gives_a_long_tail_its_share():
    chances = np.full(3000, 0.5 / 2997)
    chances[[0, 1, 2999]] = 0.25, 0.1, 0.15
    sampler = Sampler(Sampling(1, seed=0), [], LazyNoise)
    counts = np.bincount([sampler.choose(np.log(chances).astype(np.float32)) for _ in range(6000)], minlength=3000)
    edges = [0, 1, 2, 256, 1500, 2816, 2999]
    assert np.add.reduceat(counts, edges) / 6000 == pytest.approx(np.add.reduceat(chances, edges), abs=0.015)
    assert counts[2:2999].var() == pytest.approx(1, abs=0.15)  # as for independent draws, one a token on average


def test_a_seed_keeps_its_meaning_under_stock_kernels():
    sampler = Sampler(Sampling(1, seed=7), [])
    assert [sampler.choose(np.zeros(1000, np.float32)) for _ in range(4)] == [
        798,
        187,
        619,
        298,
    ]  # as released


@pytest.mark.parametrize(("window", "penalised"), [(-1, {1, 2, 3}), (2, {2, 3}), (0, set())])
def test_the_repetition_penalty_looks_back_only_as_far_as_its_window(window, penalised):
    sampler = Sampler(Sampling(repetition_penalty=2, repetition_window=window), [1, 2])
    assert sampler.choose(np.array([0, 0, 0, 1], np.float32)) == 3
    sampler.choose(np.ones(4, np.float32))
    assert set(np.flatnonzero(sampler.last_scores() < 1)) == penalised


def test_a_hopeless_token_is_never_sampled_from_a_large_vocabulary():
    logits = np.full(150_000, -40, np.float32)
    logits[7] = 0
    sampler = Sampler(Sampling(1.0, seed=0), [])
    assert {sampler.choose(logits) for _ in range(400)} == {7}
