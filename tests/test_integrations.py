"""The adapters, against the real engines; vLLM's here only for its logic (tests/vllm_engine has the engine)."""

import gc
import random
import sys
from itertools import islice
from types import SimpleNamespace

import llama_cpp
import numpy as np
import pytest
import torch
import transformers
from helpers import COPY_PROMPT, SMALL_MODEL
from scripted import FixedCosts
from tiny_models import KINDS, torch_model, write_gguf

from echodraft import EchodraftError
from echodraft.drafting.lookup import Lookup
from echodraft.integrations import llama_cpp as llama_adapter
from echodraft.integrations import transformers as adapter
from echodraft.integrations.llama_cpp import DraftModel
from echodraft.integrations.vllm import Proposer

A, B = (random.Random(seed).sample(range(1000), 200) for seed in (0, 1))


def both_ways(model, monkeypatch, **options):
    """Generate plainly, and then twice drafted, so that the drafter knows the answer. Also count the last's passes."""
    monkeypatch.setattr(adapter, "CostModel", lambda *_: FixedCosts(0.02))
    options = {"max_new_tokens": 40, "pad_token_id": 0, "eos_token_id": None, **options}
    results, passes = [], []
    model.register_forward_hook(lambda *_: passes.append(1))
    for method in (None, adapter.generate, adapter.generate):
        torch.manual_seed(1)
        passes.clear()
        results.append(model.generate(**options, custom_generate=method))
    return results, len(passes)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "temperature": 0.6, "repetition_penalty": 1.1}])
def test_transformers_gives_plain_ids_for_padded_batches(kind, sampling, monkeypatch):
    ids = torch.tensor([[0, 0, 0, 5, 6, 7, 5, 6], [9, 8, 7, 9, 8, 7, 9, 8]])
    (plain, *drafted), passes = both_ways(
        torch_model(kind), monkeypatch, input_ids=ids, attention_mask=(ids > 0).long(), **sampling
    )
    assert all(torch.equal(plain, each) for each in drafted)
    assert (passes < 30) == (kind != "recurrent")  # Mamba cannot check a draft, and says so


def test_transformers_honours_ends_processors_and_scores(monkeypatch):
    model, ids = torch_model("attention"), torch.tensor([[5, 6, 7], [9, 8, 7]])
    free = model.generate(ids, max_new_tokens=40, eos_token_id=None, no_repeat_ngram_size=3)
    options = {"eos_token_id": [free[0, 15].item(), free[1, 30].item()], "no_repeat_ngram_size": 3}
    (plain, _, drafted), _ = both_ways(
        model, monkeypatch, input_ids=ids, return_dict_in_generate=True, output_scores=True, **options
    )
    assert torch.equal(plain.sequences, drafted.sequences)
    assert plain.sequences[0, -1] == 0
    assert torch.allclose(torch.stack(plain.scores)[:, 1], torch.stack(drafted.scores)[:, 1], atol=1e-3)


def test_transformers_streams_and_stops():
    seen = []
    streamer = SimpleNamespace(put=lambda ids: seen.extend(ids.flatten().tolist()), end=lambda: seen.append("end"))
    stop = transformers.StoppingCriteriaList([lambda ids, scores, **_: torch.tensor([ids.shape[1] == 17])])
    options = {"max_new_tokens": 40, "eos_token_id": None, "streamer": streamer, "stopping_criteria": stop}
    output = torch_model("attention").generate(torch.tensor([[5, 6, 7]]), custom_generate=adapter.generate, **options)
    assert seen == [*output[0].tolist(), "end"]
    assert len(seen) == 18


def test_transformers_refuses_what_it_cannot_speed_up(monkeypatch):
    model, ids = torch_model("attention"), torch.tensor([[5, 6, 7]])
    with pytest.raises(EchodraftError, match="beam search"):
        model.generate(ids, num_beams=2, max_new_tokens=3, custom_generate=adapter.generate)
    monkeypatch.setattr(adapter.transformers, "__version__", "4.50.0")
    with pytest.raises(EchodraftError, match=r"from 5\.27 to before 6, not 4\.50"):
        model.generate(ids, max_new_tokens=3, custom_generate=adapter.generate)


def test_transformers_survives_a_broken_cache(caplog):
    model, ids = torch_model("attention"), torch.tensor([[5, 6, 7]])
    for _ in range(2):
        output = model.generate(ids, max_new_tokens=9, custom_generate=adapter.generate, static=__file__)
        assert torch.equal(output, model.generate(ids, max_new_tokens=9))
    assert caplog.text.count("stopped drafting") == 1


def test_llama_cpp_python_gives_plain_text_in_fewer_passes(model, monkeypatch):
    def complete(hook):
        llama = llama_cpp.Llama(str(model), draft_model=hook, logits_all=True, verbose=False, n_threads_batch=2)
        return llama(COPY_PROMPT, max_tokens=30, temperature=0)["choices"][0]["text"]

    hook, drafts = DraftModel(), []
    assert complete(lambda ids: drafts.append(hook(ids)) or drafts[-1]) == complete(None)
    assert len(drafts) < 20


def test_the_draft_model_follows_requests_without_indexing_again(monkeypatch, tmp_path):
    starts, start = [], Lookup.start
    monkeypatch.setattr(Lookup, "start", lambda self, prompt: starts.append(len(prompt)) or start(self, prompt))
    monkeypatch.setattr(llama_adapter, "CostModel", lambda *_: FixedCosts(0.1))
    hook = DraftModel(dynamic=tmp_path / "d.edc")
    for text in (A, B):
        history = text + text[:20]
        for _ in range(3):
            draft = hook(np.array(history, np.intc)).tolist()
            assert draft == text[len(history) - 200 :][: max(len(draft), 2)]
            history = (text + text)[: len(history) + 2]
    assert starts == [219, 219]
    assert (tmp_path / "d.edc").exists()


def test_the_draft_model_survives_a_broken_cache(caplog):
    hook = DraftModel(static=__file__)
    assert [len(hook(np.array(A + A[:count], np.intc))) for count in (20, 21)] == [0, 0]
    assert caplog.text.count("stopped drafting") == 1


def proposer(tokenizer=None, size=1000, rank=0, stages=1, **options):
    config = SimpleNamespace(
        additional_config={"echodraft": options},
        device_config=SimpleNamespace(device_type="cuda"),
        speculative_config=SimpleNamespace(num_speculative_tokens=4),
        model_config=SimpleNamespace(max_model_len=300, get_vocab_size=lambda: size, tokenizer=tokenizer),
        parallel_config=SimpleNamespace(rank=rank, world_size=2 * stages, pipeline_parallel_size=stages),
    )
    return Proposer(config)


def propose(made, *rows):
    """Each row is a history, and how many of its tokens are new."""
    table = np.zeros((len(rows), 300), np.int32)
    for index, (history, _) in enumerate(rows):
        table[index, : len(history)] = history
    return made.propose([h[len(h) - new :] for h, new in rows], np.array([len(h) for h, _ in rows]), table)


def test_vllm_requests_keep_their_state_across_rows_and_preemption(monkeypatch):
    starts, start = [], Lookup.start
    monkeypatch.setattr(Lookup, "start", lambda self, prompt: starts.append(len(prompt)) or start(self, prompt))
    made = proposer()
    assert propose(made, (A + A[:9], 1), (B + B[:9], 1), (B[:50], 0)) == [A[9:13], B[9:13], []]
    assert propose(made, (B + B[:12], 3), (A + A[:9], 0)) == [B[12:16], []]
    assert propose(made, (A + A[:10], 1)) == [A[10:14]]
    assert starts == [208, 208]
    assert propose(made, (B + B[:97], 1), (B + B[:97], 1)) == [B[97:99]] * 2  # resumed, twice over, near the limit


@pytest.mark.parametrize(("options", "draft"), [({}, []), ({"learn": True}, A[9:13])])
def test_vllm_learns_across_requests_only_if_asked(options, draft):
    made = proposer(**options)
    propose(made, ([1, 2, *A], 200))
    propose(made, ([3], 1))
    assert propose(made, ([1, 2, *A[:9]], 1)) == [draft]


def test_adapters_find_their_hosts_tokenizer_and_with_it_the_general_corpus(model, tokenizer, monkeypatch):
    monkeypatch.setattr(llama_adapter, "CostModel", lambda *_: FixedCosts(0.02))
    history, following = tokenizer.encode("On the other"), tokenizer.encode(" hand")
    llama = llama_cpp.Llama(str(model), draft_model=(hook := DraftModel()), logits_all=True, verbose=False)
    llama("Hi", max_tokens=2)
    assert hook(np.array(history, np.intc)).tolist()[:1] == following
    assert propose(proposer(SMALL_MODEL, tokenizer.size), (history, 1))[0][:1] == following
    assert propose(proposer("no/such-model", tokenizer.size), (history, 1)) == [[]]


def test_vllm_failures_and_versions(caplog, monkeypatch):
    made = proposer(static=__file__)
    assert [propose(made, (A + A[:count], 1)) for count in (9, 10)] == [[[]], [[]]]
    assert caplog.text.count("stopped drafting") == 1
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.31.2"))
    with pytest.raises(EchodraftError, match=r"from 0\.32 to before 0\.34"):
        proposer()


@pytest.mark.parametrize(("rank", "stages", "saves"), [(0, 1, True), (1, 1, False), (2, 2, True), (3, 2, False)])
def test_one_rank_of_the_stage_that_drafts_saves(tmp_path, rank, stages, saves):
    made = proposer(rank=rank, stages=stages, dynamic=str(tmp_path / "d.edc"))
    propose(made, ([1, 2, *A], 200))
    propose(made, ([3], 1))
    del made
    gc.collect()
    assert (tmp_path / "d.edc").exists() == saves


@pytest.mark.parametrize("kind", ["hybrid", "recurrent"])
def test_the_draft_model_stands_aside_where_llama_cannot_rewind(tmp_path, kind, caplog):
    path, prompt = str(write_gguf(tmp_path / "tiny.gguf", kind)), [5, 6, 7, 8] * 8
    outputs = [
        list(
            islice(llama_cpp.Llama(path, draft_model=hook, logits_all=True, verbose=False).generate(prompt, temp=0), 30)
        )
        for hook in (None, DraftModel())
    ]
    assert outputs[0] == outputs[1]
    assert caplog.text.count("hybrid or recurrent") == 1
