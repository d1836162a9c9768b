"""vLLM 0.35's real classes, on processor tensors: its engine itself needs a GPU. Run by `make test-vllm`."""

import json
import random
import re
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, SMALL_MODEL
from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.worker.gpu import buffer_utils
from vllm.v1.worker.gpu.spec_decode import init_speculator
from vllm.v1.worker.gpu.states import RequestState

# Rare tokens, about which the general corpus has no opinion.
A, B = (random.Random(seed).sample(range(40_000, 49_000), 100) for seed in (0, 1))
C = 49_100
CPU = torch.device("cpu")


class Worker:
    def __init__(self, **options):
        load_general_plugins()
        documented = json.loads(
            re.findall(r"--speculative-config '(.*?)'", (ROOT / "docs/vllm.md").read_text("utf-8"))[1]
        )
        model, parallel = ModelConfig(SMALL_MODEL, max_model_len=512), ParallelConfig()
        speculative = SpeculativeConfig(target_model_config=model, target_parallel_config=parallel, **documented)
        config = SimpleNamespace(
            speculative_config=speculative,
            model_config=model,
            parallel_config=parallel,
            device_config=SimpleNamespace(device_type="cuda"),
            additional_config={"echodraft": options},
        )
        self.states = RequestState(2, 512, 512, 4, model.get_vocab_size(), CPU, use_dense_all_token_ids=True)
        self.speculator = init_speculator(config, CPU, self.states)

    def add(self, name, prompt, output=()):
        self.states.add_request(name, len(prompt), [*prompt, *output], 0, 100)
        self.speculator.add_request(self.states.req_id_to_index[name], None)
        self._write(name, [*prompt, *output], 0)

    def step(self, **sampled):
        for name, tokens in sampled.items():
            self._write(name, tokens, self.states.total_len.gpu[self.states.req_id_to_index[name]])
        slots = torch.tensor([self.states.req_id_to_index[name] for name in sampled], dtype=torch.int32)
        batch = SimpleNamespace(num_reqs=len(slots), idx_mapping=slots)
        counts = torch.tensor([len(tokens) for tokens in sampled.values()])
        arguments = (batch, {}, {}, None, None, counts, None, self.states.last_sampled_tokens, None, None, None)
        return self.speculator.propose(*arguments, num_speculative_tokens=4).tolist()

    def _write(self, name, tokens, at):
        """What vLLM's GPU kernels would do."""
        slot = self.states.req_id_to_index[name]
        self.states.all_token_ids.gpu[slot, at : at + len(tokens)] = torch.tensor(tokens, dtype=torch.int32)
        self.states.total_len.gpu[slot] = at + len(tokens)
        self.states.last_sampled_tokens[slot] = self.states.all_token_ids.gpu[slot, self.states.total_len.gpu[slot] - 1]


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    monkeypatch.setattr(buffer_utils, "is_uva_available", lambda: False)
    monkeypatch.setattr(buffer_utils, "is_pin_memory_available", lambda: False)
    monkeypatch.setattr(current_platform, "device_type", "cpu")


def test_drafts_are_full_and_survive_preemption():
    worker = Worker()
    worker.add("a", A)
    worker.add("b", B)
    assert worker.step(a=A[:3], b=[]) == [A[3:7], [B[-1]] * 4]
    assert worker.step(b=[C], a=A[3:8]) == [[C] * 4, A[8:12]]
    for name in "ab":
        worker.states.remove_request(name)
    worker.add("a", A, A[:8])
    worker.add("c", B[::-1])
    assert worker.step(a=A[8:9], c=B[:-4:-1]) == [A[9:13], B[-4:-8:-1]]


@pytest.mark.parametrize("learn", [False, True])
def test_learning_is_opt_in(learn):
    worker = Worker(learn=learn)
    worker.add("a", B)
    worker.step(a=A)
    worker.speculator.on_requests_finished({"a", "never started"})
    worker.states.remove_request("a")
    worker.add("b", B)
    assert (worker.step(b=A[:1]) == [A[1:5]]) == learn


def test_a_broken_cache_drafts_nothing():
    worker = Worker(static=__file__)
    worker.add("a", A)
    assert worker.step(a=A[:3]) == [[A[2]] * 4]
