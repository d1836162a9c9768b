"""Drafts that branch: how they are made, and that they change nothing. test_schedules.py checks the back end's bits."""

import random
from contextlib import closing

import numpy as np
import pytest
import tiny_families as tiny
from helpers import EDIT_CHAT
from scripted import FixedCosts
from tiny_models import write_gguf

import echodraft
from echodraft import _core
from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.llama.kernels import Kernels, instruction_set
from echodraft.backends.llama.opening import open_llama
from echodraft.config.engine import EngineConfig
from echodraft.decoding.sequences import Sequences
from echodraft.drafting import sources
from echodraft.drafting.draft import NO_DRAFT, Draft
from echodraft.drafting.lookup import Lookup
from echodraft.drafting.source import DraftLogits, DraftSource

CHEAP = _core.CostCurve([1 + 0.01 * drafted for drafted in range(16)])
MODELS = {
    "attention": tiny.llama,
    "sliding": tiny.gemma4,
    "delta rule": tiny.qwen35,
    "convolution and window": tiny.lfm2,
    "Mamba-2": tiny.mamba2,
    "ALiBi": tiny.alibi,
}


def logits_for(shares, size=100):
    logits = np.full(size, -30, np.float32)
    logits[list(shares)] = np.log(list(shares.values()))
    return logits


@pytest.fixture
def cheap_rows(monkeypatch):
    monkeypatch.setattr("echodraft.engine.loading.load_costs", lambda *_: FixedCosts(0.005))
    monkeypatch.setattr("echodraft.engine.runtime.save_costs", lambda *_: None)


@pytest.fixture
def accepted_paths(monkeypatch):
    paths, accept = [], Sequences.accept

    def noting(sequences, slot, rows):
        paths.append(list(rows))
        accept(sequences, slot, rows)

    monkeypatch.setattr(Sequences, "accept", noting)
    return paths


def branches_taken(paths):
    return sum(path[-1] >= len(path) for path in paths)


def bits(result):
    return result.tokens, [(each.logprob, each.top_logprobs) for each in result.logprobs]


def test_two_followers_of_a_context_both_get_a_row_where_rows_are_cheap():
    request = Lookup().start([1, 2, 3, 10, 11, 12, 1, 2, 3, 20, 21, 22] * 2 + [50, 1, 2, 3])
    tree = request.propose(CHEAP, 15, tree_limit=15)
    assert {(10, 11), (20, 21)} <= set(tree.paths())
    assert tree.survival == sorted(tree.survival, reverse=True)
    assert all(parent < index for index, parent in enumerate(tree.parents))
    assert not request.propose(CHEAP, 15).parents
    assert not request.propose(_core.CostCurve([1, 1.9, 2.8]), 2, tree_limit=15).parents


def test_a_tree_keeps_within_both_limits_and_branches_only_after_forced_tokens():
    request = Lookup().start(random.Random(0).choices(range(4), k=200))
    for limit, tree_limit in ((5, 15), (15, 9), (1, 15)):
        tree = request.propose(CHEAP, limit, tree_limit=tree_limit)
        assert len(tree.tokens) <= (min(limit, tree_limit) if tree.parents else limit)
    tree = request.propose(CHEAP, 15, [3, 1], 15)
    assert tree.parents
    assert all(path[:2] == (3, 1)[: len(path)] for path in tree.paths())


def test_leaving_out_a_token_leaves_out_what_follows_it():
    tree = Draft([5, 6, 7, 8, 9], [0.5, 0.4, 0.3, 0.2, 0.1], [1.0] * 5, [0, 1, 2, 3, 4], parents=[-1, -1, 0, 1, 2])
    assert tree.without([0]).paths() == [(6,), (6, 8)]
    assert tree.without([2]).sources == [0, 1, 3]
    assert (tree.child(-1, 6), tree.child(1, 8), tree.child(0, 8)) == (1, 3, None)


def test_a_networks_second_choice_gets_a_row():
    request = Lookup().start([1])
    request.add_draft_logits([], logits_for({7: 0.5, 8: 0.4, 9: 0.1}))
    request.add_draft_logits([8], logits_for({30: 1}))
    assert request.propose(CHEAP, 4, tree_limit=4).paths() == [(7,), (8,), (8, 30), (9,)]


def test_runners_up_are_drafted_and_shared_only_by_a_finished_request_of_the_same_lookup():
    lookup, rejected = Lookup(), NO_DRAFT._replace(tokens=[60])

    def drafts_after(start, request=None):
        request = request or lookup.start([])
        request.extend(start)
        return set(request.propose(CHEAP, 15, tree_limit=15).paths())

    request = lookup.start([3])
    request.verified([40], rejected, np.array([logits_for({40: 0.55, 41: 0.45}), logits_for({61: 1})]))
    assert (41,) in drafts_after([9, 3], request)
    assert (61,) in drafts_after([60], request)  # which only a rejected row has seen
    assert (41,) not in drafts_after([9, 3])
    request.finish()
    assert (41,) in drafts_after([9, 3])
    assert not drafts_after([9, 3], lookup.fork().start([]))


class SecondBest(DraftSource):
    """Knows each request's text, and ranks its tokens first, second or third at random."""

    name = "a doubting oracle"

    def __init__(self, texts):
        self.texts, self.followed, self.choose = texts, {}, random.Random(0)

    def start(self, slot, tokens, inputs):
        self.followed[slot] = next(text for text in self.texts if text[: len(tokens)] == tokens)

    def vote(self, guesses, pass_seconds):
        for guess in guesses:
            coming = self.followed[guess.request.slot][guess.request.length :][:3]
            for place, token in enumerate(coming):
                ranked = self.choose.sample([token, token - 1, token - 2], 3)
                shares = dict(zip(ranked, (0.7, 0.2, 0.1), strict=True))
                guess.vote(coming[:place], DraftLogits(logits_for(shares, tiny.VOCABULARY)))


@pytest.mark.parametrize("name", MODELS)
def test_trees_change_no_bit_with_sampling_a_grammar_several_slots_and_the_prompt_cache(
    tmp_path, monkeypatch, cheap_rows, accepted_paths, name
):
    path, choose = MODELS[name](tmp_path / "model.gguf"), random.Random(0)
    shared = choose.choices(range(3, 259), k=50)
    prompts = [[*shared, *choose.choices(range(3, 259), k=5 + index)] for index in range(5)]
    settings = {"temperature": 0.2, "seed": 1, "logprobs": 2}
    kinds = [{"ignore_eos": True}, {"grammar": "root ::= [a-m]{90}"}]
    with echodraft.load(path, 256, slots=1, general_corpus=False) as engine:
        plain = [engine.generate(each, 30, draft=False, **settings, **kind) for kind in kinds for each in prompts]
    for kind, expected in zip(kinds, (plain[:5], plain[5:]), strict=True):
        oracle = SecondBest([prompt + result.tokens for prompt, result in zip(prompts, expected, strict=True)])
        monkeypatch.setattr(sources, "OPENERS", [lambda target, oracle=oracle: oracle])
        accepted_paths.clear()
        with echodraft.load(path, 256, slots=3, general_corpus=False) as engine:
            drafted = list(engine.generate_many(prompts, max_tokens=30, **settings, **kind))
            engine._runtime.decoder.prompts.check_integrity()
            next_turn = [*prompts[-1], *drafted[-1].tokens, 5]
            oracle.texts.append(next_turn)
            warm, cold = (engine.generate(next_turn, 2, logprobs=2, cache_prompt=each) for each in (True, False))
        assert list(map(bits, drafted)) == list(map(bits, expected))
        assert branches_taken(accepted_paths) > 2
        assert bits(warm) == bits(cold)
        assert warm.stats.cached_tokens > len(prompts[-1])


@pytest.mark.parametrize("kind", tiny.HEADS)
def test_a_shipped_head_follows_the_accepted_path(tmp_path, kind):
    from test_heads import TOKENS, cold_guesses, guesses, open_model

    with open_model(*tiny.with_head(tmp_path, kind)) as sequences:
        expected = cold_guesses(sequences, 24)
        sequences.truncate(0, 0)
        sequences.forward(Batch([BatchEntry(0, TOKENS[:20], 1)]))
        rows = [TOKENS[20], 7, TOKENS[21], 8, TOKENS[22]]
        sequences.forward(Batch([BatchEntry(0, rows, 5, parents=[-1, 0, 0, 2, 2])]))
        sequences.accept(0, [0, 2, 4])
        assert sequences.slots[0].tokens == TOKENS[:23]
        assert np.array_equal(guesses(sequences, 0, 24), expected)


def test_a_real_model_takes_branches_and_says_the_same(model, cheap_rows, accepted_paths):
    with echodraft.load(model, 512) as engine:
        for prompt in (EDIT_CHAT, [{"role": "user", "content": "Tell me about rivers."}]):
            plain, drafted = (engine.generate(prompt, 50, logprobs=2, draft=on) for on in (False, True))
            assert bits(drafted) == bits(plain)
    assert branches_taken(accepted_paths) > 2


def test_where_the_probe_fails_or_the_kernels_are_stock_drafts_are_chains(tmp_path, own_cache_folder, monkeypatch):
    config = EngineConfig(model=write_gguf(tmp_path / "model.gguf", "attention"), n_ctx=256, threads=1)
    with closing(open_llama(config)) as backend:
        assert backend.max_tree_rows == 0
    monkeypatch.setattr("echodraft.backends.llama.backend.LlamaBackend._move_path_to_front", lambda *_: None)
    with closing(open_llama(config, Kernels(instruction_set=instruction_set()))) as backend:
        assert backend.exact
        assert backend.max_tree_rows == 0
