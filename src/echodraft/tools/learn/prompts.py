"""The prompts that a head is learned from, and those that are held out to measure it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from echodraft.chat.request import ChatRequest
from echodraft.config.request import thinking_variables
from echodraft.models.tokenizer import Tokenizer
from echodraft.tools.batch.corpus_prompts import built_in_prompts
from echodraft.tools.inputs.prompt_files import built_in, load_samples
from echodraft.tools.inputs.samples import Sample
from echodraft.tools.learn.topics import topic_prompts
from echodraft.util.errors import EchodraftError

HELD_OUT_TEMPERATURE = 0.7  # between greedy decoding and the usual sampling
_TEMPERATURE = 0.9  # a head learns from the model's logits, so this only makes the texts more varied
BASE_REQUEST = ChatRequest(max_tokens=256)
_FIXED_PROMPTS, _TOPICS_TO_EACH = 2000, 2
_MOST_HELD_OUT = 10
_HELD_OUT_EVERY = 5
# A model that thinks seldom gets to its answer within the limit, so some runs of prompts tell it not to think. They are
# runs, since that changes the start of the prompt, which neighbours otherwise share.
_RUN, _RUNS_TO_ONE_WITHOUT_THOUGHT = 16, 5


@dataclass(frozen=True)
class Prompts:
    learned_from: Sequence[Sample]
    held_out: Sequence[Sample]
    digest: str | None = None  # of a user's own

    def request(self, number: int, *, held_out: bool) -> ChatRequest:
        """Once all prompts have been answered, they come again with other seeds."""
        samples = self.held_out if held_out else self.learned_from
        request = samples[number % len(samples)].request(BASE_REQUEST)
        is_last_run = number // _RUN % _RUNS_TO_ONE_WITHOUT_THOUGHT == _RUNS_TO_ONE_WITHOUT_THOUGHT - 1
        if is_last_run and not self.digest:
            request = replace(request, variables=thinking_variables(False))
        sampling = request.sampling.replace(temperature=HELD_OUT_TEMPERATURE if held_out else _TEMPERATURE, seed=number)
        return replace(request, sampling=sampling, draft=False, one_off=True, keeps_history=False)


def varied_prompts(tokenizer: Tokenizer) -> Prompts:
    """Those that are held out come from none of the same templates."""
    topics = topic_prompts(tokenizer, _TOPICS_TO_EACH * _FIXED_PROMPTS)
    mixed = []
    for index, fixed in enumerate(built_in_prompts(_FIXED_PROMPTS)):
        mixed += [*topics[_TOPICS_TO_EACH * index : _TOPICS_TO_EACH * (index + 1)], fixed]
    return Prompts(mixed, built_in("chat", "floor"))


def own_prompts(files: Sequence[Path], template: str | None = None) -> Prompts:
    samples = load_samples(files, template=template)
    if len(samples) < 2:
        raise EchodraftError("learn needs at least two different prompts, since it measures the head on one of them.")
    step = max(len(samples) // _MOST_HELD_OUT, _HELD_OUT_EVERY)
    held_out = range(0, len(samples), step)[:_MOST_HELD_OUT]
    text = json.dumps([[sample.prompt, sample.options] for sample in samples], sort_keys=True)
    return Prompts(
        [sample for index, sample in enumerate(samples) if index not in held_out],
        [samples[index] for index in held_out],
        hashlib.sha256(text.encode()).hexdigest(),
    )
