"""What the tests on a GPU share. `make test-gpu` runs them."""

import random

import pytest
import tiny_families as tiny
from gguf import GGMLQuantizationType as Type
from tiny_models import write_gguf

import echodraft
from echodraft.backends import pass_width
from echodraft.backends.llama.devices import has_gpu
from random_models import shapes

WIDTH = 4
# The software driver takes half a minute to compile the shaders of each quantised type.
FLOATS = (Type.F32, Type.F32)
EXPERTS = shapes.TransformerShape("qwen3moe", 4, 64, 64, 2, 1, 32, 512, experts=8, experts_used=2, types=FLOATS)
MODELS = {
    "attention": tiny.llama,
    "sliding": tiny.gemma4,
    "delta rule": tiny.qwen35,
    "convolution and window": tiny.lfm2,
    "experts": lambda path: shapes.write_model(path, EXPERTS),
    "Mamba": lambda path: write_gguf(path, "recurrent"),
}


@pytest.fixture(autouse=True)
def device(monkeypatch, own_cache_folder):
    """On a software driver every row costs the same, so the costs here are those of a GPU that pays up to WIDTH."""
    assert has_gpu(), "This llama.cpp has no GPU. Run `make test-gpu`."
    monkeypatch.setattr(pass_width, "measure_widths", lambda _: {1: 1.0, 2: 1.0, WIDTH: 1.0})
    monkeypatch.setattr(pass_width, "_DEEP", 300)
    monkeypatch.setattr("echodraft.drafting.calibration._SIZES", (1, 2, 3, 4, 1))
    monkeypatch.setattr("echodraft.backends.llama.gpu_padding.CHEAP_PREFILL_S", 0)


def load(model, **settings):
    return echodraft.load(model, **{"n_ctx": 512, "threads": 1, "general_corpus": False} | settings)


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 259), k=count)


def answer(engine, prompt, limit=24, **options):
    return engine.generate(prompt, max_tokens=limit, temperature=1.0, seed=1, ignore_eos=True, logprobs=3, **options)


def bits(result):
    return result.tokens, result.logprobs


def spoiled(result, seed=0):
    """Return a prediction of this answer with some wrong tokens, so that drafts are accepted to every depth."""
    choose = random.Random(seed)
    return [7 if choose.random() < 0.15 else token for token in result.tokens]
