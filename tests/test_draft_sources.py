"""A new draft source is one class, and one line in drafting/sources.py."""

import numpy as np
import tiny_families as tiny
from scripted import FixedCosts

import echodraft
from echodraft.drafting import sources
from echodraft.drafting.source import DraftLogits, DraftSource

PROMPT = list(range(3, 30))


class Oracle(DraftSource):
    """Votes for a text that it was told, and looks at the inputs of the model's second layer."""

    name = "an oracle"
    hidden_layers = (1,)

    def __init__(self, text):
        self.text, self.states = text, []

    def vote(self, guesses, pass_seconds):
        for guess in guesses:
            for place in range(min(4, guess.request.limit)):
                if place <= len(guess.chain.tokens):
                    logits = np.zeros(tiny.VOCABULARY, np.float32)
                    logits[self.text[guess.request.length + place]] = 20
                    guess.vote(guess.chain.tokens[:place], DraftLogits(logits))

    def observe(self, entry, start, hidden):
        self.states[start:] = hidden[1]

    def truncate(self, slot, length):
        del self.states[length:]


def test_a_listed_source_votes_and_follows_the_models_passes(tmp_path, monkeypatch):
    monkeypatch.setattr("echodraft.engine.loading.load_costs", lambda *_: FixedCosts(0.05))
    monkeypatch.setattr("echodraft.engine.runtime.save_costs", lambda *_: None)
    path, options = tiny.llama(tmp_path / "model.gguf"), {"temperature": 1.0, "seed": 1, "ignore_eos": True}
    with echodraft.load(path, 256, general_corpus=False) as engine:
        plain = engine.generate(PROMPT, 40, **options)
    oracle = Oracle(PROMPT + plain.tokens)
    monkeypatch.setattr(sources, "OPENERS", [*sources.OPENERS, lambda target: oracle])
    with echodraft.load(path, 256, general_corpus=False) as engine:
        drafted = engine.generate(PROMPT, 40, **options)
        assert engine._runtime.info.draft_sources == ["an oracle"]
    assert drafted.tokens == plain.tokens
    assert drafted.stats.accepted > plain.stats.accepted + 20
    assert np.shape(oracle.states) == (len(PROMPT) + 39, tiny.WIDTH)
