"""The sampling that a Hugging Face model's generation_config.json advises, under GGUF's names."""

from collections.abc import Mapping
from typing import Any

_NAMES = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
INTEGER_KEYS = ("top_k", "penalty_last_n")


def advised_sampling(generation: Mapping[str, Any]) -> dict[str, float]:
    """Return the values of the keys under general.sampling. What the model does not state is left out."""
    advice = {key: generation[name] for name, key in _NAMES.items() if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        advice["temp"] = 0.0
    if advice.get("penalty_repeat", 1) != 1:
        advice["penalty_last_n"] = -1  # transformers penalises every earlier token
    return advice
