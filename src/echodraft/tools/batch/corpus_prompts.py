"""Built-in prompts for a general corpus: prose, explanations, code, maths, JSON and reasoning."""

import json
import random
import re
from collections.abc import Sequence
from functools import cache
from importlib import resources
from itertools import cycle
from typing import Any

from echodraft.tools.inputs.samples import Sample

MOST_PROMPTS = 10_000
_FOLLOW_EVERY = 6  # answers


def built_in_prompts(count: int) -> list[Sample]:
    """Fill the templates in turn. A longer list begins with the shorter one, so a run can be extended."""
    rng = random.Random(0)
    texts: dict[str, None] = {}  # in order, with no repeats
    templates = cycle(_parts()["templates"])
    while len(texts) < count:
        text = re.sub(r"\{(\w+)\}", lambda slot: rng.choice(_parts()["slots"][slot[1]]), next(templates))
        texts[text] = None
    return [Sample.of_message(f"built-in prompt {number}", "", text) for number, text in enumerate(texts, 1)]


def follow_ups(answers: Sequence[str]) -> list[Sample]:
    """Ask for some of the answers to be reworked, so that the corpus shows how the model copies too."""
    rng = random.Random(0)
    samples: list[Sample] = []
    for answer in answers[::_FOLLOW_EVERY]:
        code = re.search(r"```.*?```", answer, re.DOTALL)
        instruction = rng.choice(_parts()["follow_ups"]["code" if code else "prose"])
        text = f"{instruction}\n\n{code[0] if code else answer}"
        samples.append(Sample.of_message(f"follow-up {len(samples) + 1}", "", text))
    return samples


@cache
def _parts() -> Any:
    return json.loads(resources.files("echodraft.tools.batch").joinpath("corpus_prompts.json").read_bytes())
