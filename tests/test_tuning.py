"""Tuning the kernels, on an imitated machine whose best choices are known, and on a real model."""

import random
from contextlib import closing

import pytest

from echodraft.backends.llama import tuning
from echodraft.backends.llama.kernels import Kernels, instruction_set
from echodraft.backends.llama.opening import open_llama
from echodraft.backends.llama.tuning import Prefetch, Tuning
from echodraft.backends.threads import Usage
from echodraft.config.engine import EngineConfig

DEFAULT = Tuning(Prefetch(1, 4096, 1), Prefetch(1, 4096, 1), 384 << 10, 16 << 10)
BEST = Tuning(Prefetch(2, 8192, 2), Prefetch(1, 1536, 0), 192 << 10, 0)


class Machine:
    """It is a request, and a clock. Each wrong choice costs a tenth, and now and then a product is interrupted."""

    def __init__(self, monkeypatch, seconds_a_pass=0.02, cores=2, best=BEST):
        self.tuning, self.best, self.cores, self.now = DEFAULT, best, cores, 0.0
        self.seconds_a_pass, self.random = seconds_a_pass, random.Random(0)
        monkeypatch.setattr(tuning, "usage", lambda: Usage(self.now, self.now * self.cores))

    def start_timing(self, trials):
        self.trials, self.steps = trials, []

    def stop_timing(self):
        return self.steps

    def run_pass(self, rows):
        for layer in range(25):
            for name, share in {"attn_q": 0.2, "attn_output": 0.1, "ffn_up": 0.45, "ffn_down": 0.25}.items():
                trial = self.random.randrange(len(self.trials))
                wrong = sum(ours != best for ours, best in zip(self.trials[trial], self.best, strict=True))
                seconds = self.seconds_a_pass / 25 * share * max(1, rows / 8) * (1 + wrong / 10)
                seconds *= 20 if self.random.random() < 0.003 else self.random.uniform(0.97, 1.03)
                self.steps.append((f"blk.{layer}.{name}.weight:q4_K", 1, trial, seconds))
                self.now += seconds

    def tune(self):
        return tuning.tune(self, "avx2", 2, self.run_pass)


pytestmark = pytest.mark.usefixtures("own_cache_folder")


def test_it_finds_the_best_choices_through_noise_and_remembers_them(monkeypatch):
    assert Machine(monkeypatch, seconds_a_pass=0.01).tune() == BEST
    assert tuning.cached_tuning("avx2", 2) == BEST
    assert tuning.cached_tuning("avx2", 3) is tuning.cached_tuning("avx512", 2) is None


def test_the_defaults_stay_unless_others_are_better(monkeypatch):
    assert Machine(monkeypatch, best=DEFAULT).tune() == DEFAULT


@pytest.mark.parametrize("seconds_a_pass", [0.005, 0.05, 0.3, 2])
def test_it_stops_within_three_seconds_of_the_machines_clock(monkeypatch, seconds_a_pass):
    machine = Machine(monkeypatch, seconds_a_pass)
    machine.tune()
    assert 0 < machine.now <= 3


def test_a_busy_machine_gives_up_early_and_leaves_no_choice(monkeypatch):
    machine = Machine(monkeypatch, cores=1.2)
    assert machine.tune() is tuning.cached_tuning("avx2", 2) is None
    assert machine.now < 1


def test_a_choice_is_made_again_after_a_month(monkeypatch):
    Machine(monkeypatch).tune()
    later = tuning.time.time() + 31 * 24 * 3600
    monkeypatch.setattr(tuning.time, "time", lambda: later)
    assert tuning.cached_tuning("avx2", 2) is None


def test_a_real_model_is_tuned_at_its_first_load_alone(model, monkeypatch, logged):
    monkeypatch.setattr(tuning, "LEAST_MODEL_BYTES", 0)
    monkeypatch.setattr(tuning, "_LEAST_SHARE_OF_CORES", 0)  # other tests run beside this one
    for is_first in (True, False):
        config = EngineConfig(model=model, n_ctx=128, threads=1, slots=1)
        with closing(open_llama(config, Kernels(instruction_set=instruction_set()))) as backend:
            assert ("Tuning" in logged()) == is_first
            assert backend.context.hook.tuning == tuning.cached_tuning(instruction_set(), 1)
            assert backend.context.lengths == [0]
