import numpy as np
import pytest

from echodraft import EchodraftError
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
def test_distribution(options, weights):
    sampler = Sampler(Sampling(**{"temperature": 1, "seed": 0, **options}), [])
    tokens = [sampler.choose(np.log(CHANCES).astype(np.float32))[0] for _ in range(4000)]
    assert np.bincount(tokens, minlength=5) / 4000 == pytest.approx(np.divide(weights, sum(weights)), abs=0.025)


def test_penalties():
    sampler = Sampler(Sampling(repetition_penalty=2, frequency_penalty=0.5, presence_penalty=1), prompt=[1, 2])
    logits = np.array([20, 4, -4, 1], np.float32)
    assert [sampler.choose(logits)[0] for _ in range(2)] == [0, 0]
    assert sampler.choose(logits)[1].tolist() == [8, 2, -8, 1]


def test_broken_logits_are_an_error():
    with pytest.raises(EchodraftError, match="no usable logits"):
        Sampler(Sampling(), []).choose(np.full(4, np.nan, np.float32))
