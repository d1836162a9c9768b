"""vLLM's warm-up must not be learned. Its two base classes are stood in for, so this runs without vLLM."""

import importlib
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from echodraft.drafting.ngram_files.dynamic import read_dynamic

PROMPT, OUTPUT = (random.Random(seed).sample(range(40_000, 49_000), 60) for seed in (0, 1))
MODULE = "echodraft.integrations._vllm_speculator"


@pytest.fixture
def speculator_class(monkeypatch):
    package = "vllm.v1.worker.gpu.spec_decode"
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.36.0"))
    monkeypatch.setitem(sys.modules, f"{package}.speculator", SimpleNamespace(BaseSpeculator=object))
    monkeypatch.setitem(sys.modules, f"{package}.speculator_config", SimpleNamespace(SpeculatorConfig=object))
    yield importlib.import_module(MODULE).Speculator
    del sys.modules[MODULE]


class Worker:
    """It has one slot."""

    def __init__(self, speculator_class, history):
        config = SimpleNamespace(
            additional_config={"echodraft": {"dynamic": history}},
            device_config=SimpleNamespace(device_type="cpu"),
            speculative_config=SimpleNamespace(num_speculative_tokens=4),
            model_config=SimpleNamespace(tokenizer=None, max_model_len=512, get_vocab_size=lambda: 50_000),
            parallel_config=SimpleNamespace(rank=0, world_size=1, pipeline_parallel_size=1),
        )
        self.states = SimpleNamespace(prompt_len=SimpleNamespace(np=np.array([len(PROMPT)])))
        self.speculator = speculator_class(config, "cpu", self.states)

    def draft(self, request_id, output):
        tokens = torch.tensor([PROMPT + output])
        self.states.req_id_to_index = {request_id: 0}
        self.states.all_token_ids = SimpleNamespace(gpu=tokens)
        self.states.total_len = SimpleNamespace(gpu=torch.tensor([tokens.shape[1]]))
        self.speculator.add_request(0, None)
        batch = SimpleNamespace(num_reqs=1, idx_mapping=torch.tensor([0]))
        sampled = torch.tensor([len(output)])
        return self.speculator.propose(batch, {}, {}, None, None, sampled, None, tokens[:, -1]).tolist()[0]

    def answer(self, request_id):
        self.draft(request_id, OUTPUT)
        self.speculator.on_requests_finished({request_id})

    def knows_the_output(self):
        return self.draft("probe", OUTPUT[:3]) == OUTPUT[3:7]


@pytest.mark.parametrize("request_id", ["_warmup_0_", "_context_warmup_1_", "_v2_mixed_warmup_decode_0_"])
def test_warm_up_reaches_neither_drafts_nor_the_history_file(speculator_class, tmp_path, request_id):
    worker = Worker(speculator_class, history := tmp_path / "history.edc")
    worker.answer(request_id)
    assert not worker.knows_the_output()
    worker.speculator.reset_state()
    worker.answer("chatcmpl-1")
    assert worker.knows_the_output()
    assert len(read_dynamic(history, None).texts) == 1


def test_a_reset_forgets_what_was_learned_but_not_what_the_file_held(speculator_class, tmp_path):
    first = Worker(speculator_class, tmp_path / "history.edc")
    first.answer("chatcmpl-1")
    first.speculator.reset_state()
    assert not first.knows_the_output()
    second = Worker(speculator_class, tmp_path / "history.edc")
    second.speculator.reset_state()
    assert second.knows_the_output()
