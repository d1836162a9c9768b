"""The sampling parameters, with llama.cpp's names and order."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from echodraft.config.settings import INT32, Flag, Settings
from echodraft.errors import EchodraftError, check_text
from echodraft.files import as_utf8
from echodraft.progress import warn_once

# The default order, with each sampler's letter in --sampler-seq. decoding/samplers/steps.py has a function for each.
SAMPLERS = {
    "penalties": "e",
    "dry": "d",
    "top_n_sigma": "s",
    "top_k": "k",
    "typ_p": "y",
    "top_p": "p",
    "min_p": "m",
    "xtc": "x",
    "temperature": "t",
}
_IGNORED_SAMPLERS = {"infill": "i", "adaptive_p": "a"}  # editors always list the first, and the second is off
_ALIASES = {"nucleus": "top_p", "temp": "temperature", "typ": "typ_p", "typicalp": "typ_p"}
RANDOM_SEEDS = (-1, 2**32 - 1)  # llama.cpp's clients send either
MAX_BIASED_CHARACTERS = 16_384
_BAN = -100.0  # the lowest bias
# GGUF's keys under general.sampling, and our names for them.
FILE_KEYS = {name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")} | {
    "sequence": "samplers",
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
}


def _sampler_names(given: Any) -> Any:
    """Take a list of names, names with semicolons between them, or a string of letters."""
    known = SAMPLERS | _IGNORED_SAMPLERS
    by_name, by_letter = {name.replace("_", ""): name for name in known} | _ALIASES, {v: k for k, v in known.items()}
    if isinstance(given, str):
        as_letters = set(given) <= by_letter.keys() and given not in by_name
        given = [by_letter[letter] for letter in given] if as_letters else given.split(";")
    if not isinstance(given, list | tuple):
        return given
    names = [by_name.get(re.sub(r"[-_\s]", "", str(name).lower()), name) for name in given if name != ""]
    if unknown := [name for name in names if str(name) not in known]:
        raise ValueError(f"there is no sampler {unknown[0]!r:.40}. There are {', '.join(SAMPLERS)}.")
    return [name for name in names if name in SAMPLERS]


def _biases(given: Any) -> Any:
    """Take a mapping, or llama-server's pairs. A key is a token id or a text, and a bias of false bans."""
    if isinstance(given, Mapping):
        given = [(int(key) if re.fullmatch(r"-?\d{1,20}", str(key)) else key, bias) for key, bias in given.items()]
    if not isinstance(given, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 and type(pair[0]) in (int, str) for pair in given
    ):
        raise ValueError("each item must be a token id or a text, and its bias.")
    check_text("it", texts := "".join(key for key, _ in given if isinstance(key, str)))
    if len(texts) > MAX_BIASED_CHARACTERS:
        raise ValueError(f"it has more than {MAX_BIASED_CHARACTERS:,} characters.")
    return {key: _BAN if bias is False else bias for key, bias in given}


def _bias_flag(text: str) -> list[tuple[int, float]]:
    if not (found := re.fullmatch(r"(\d+)([-+].+)", text)):
        raise ValueError("it must be a token id, a sign and a bias, as in 15043+1.")
    return [(int(found[1]), min(max(float(found[2]), _BAN), -_BAN))]


def _breaker_flag(text: str) -> list[str]:
    return [] if text == "none" else [as_utf8(text).replace("\\n", "\n")]


Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-100, le=100)]
Count = Annotated[int, Field(ge=-1, le=INT32)]


class SamplingParams(Settings):
    temperature: Annotated[
        float,
        Field(ge=0, le=100),
        Flag("--temp --temperature", "0 is greedy.", env="LLAMA_ARG_TEMPERATURE", usual=True),
    ] = 0.0
    seed: Annotated[
        Annotated[int, Field(ge=-(2**63), lt=2**64)] | None,
        Flag(
            "-s --seed",
            "Makes sampling repeatable.",
            parse=lambda text: None if int(text) in RANDOM_SEEDS else text,
            usual=True,
        ),
    ] = None
    top_k: Annotated[Count, Flag("--top-k", "Keep this many tokens; 0 is off.", env="LLAMA_ARG_TOP_K", usual=True)] = 0
    top_p: Annotated[
        Share, Flag("--top-p", "Keep this much of the probability.", env="LLAMA_ARG_TOP_P", usual=True)
    ] = 1.0
    min_p: Annotated[
        Share, Flag("--min-p", "Keep tokens this likely, relative to the best.", env="LLAMA_ARG_MIN_P", usual=True)
    ] = 0.0
    typical_p: Annotated[Share, Flag("--typical --typical-p", "Locally typical sampling; 1 is off.")] = 1.0
    top_n_sigma: Annotated[
        float, Flag("--top-nsigma --top-n-sigma", "Keep logits within this many deviations of the best; -1 is off.")
    ] = -1.0
    xtc_probability: Annotated[Share, Flag("--xtc-probability", "How often XTC removes the top choices.")] = 0.0
    xtc_threshold: Annotated[Share, Flag("--xtc-threshold", "The probability that makes a top choice.")] = 0.1
    min_keep: Annotated[Count, Flag("--min-keep", "The fewest tokens that top-p, min-p, typical and XTC leave.")] = 0
    dynatemp_range: Annotated[
        float, Field(ge=0, le=100), Flag("--dynatemp-range", "How far the temperature moves with the entropy.")
    ] = 0.0
    dynatemp_exponent: Annotated[
        float, Field(ge=0, le=100), Flag("--dynatemp-exp", "The power of the entropy in that.")
    ] = 1.0
    repeat_penalty: Annotated[
        float,
        Field(ge=0.01, le=100),
        Flag("--repeat-penalty", "On the last tokens of prompt and output; 1 is off.", env="LLAMA_ARG_REPEAT_PENALTY"),
    ] = 1.0
    repeat_last_n: Annotated[Count, Flag("--repeat-last-n", "How many tokens that is; -1 for all.")] = 64
    repetition_penalty: Annotated[
        Annotated[float, Field(ge=0.01, le=100)] | None,
        Flag("--repetition-penalty", "The same on all the text, as in vLLM. It replaces repeat_penalty."),
    ] = None
    frequency_penalty: Annotated[
        Penalty,
        Flag("--frequency-penalty", "For each time that a token is in the output.", env="LLAMA_ARG_FREQUENCY_PENALTY"),
    ] = 0.0
    presence_penalty: Annotated[
        Penalty, Flag("--presence-penalty", "For a token that is in the output.", env="LLAMA_ARG_PRESENCE_PENALTY")
    ] = 0.0
    dry_multiplier: Annotated[
        Penalty, Flag("--dry-multiplier", "DRY's penalty for a token that would extend a repeat; 0 is off.")
    ] = 0.0
    dry_base: Annotated[float, Field(ge=0, le=100), Flag("--dry-base", "Its growth with each further token.")] = 1.75
    dry_allowed_length: Annotated[
        int, Field(ge=0, le=INT32), Flag("--dry-allowed-length", "The length of repeat at which it starts.")
    ] = 2
    dry_penalty_last_n: Annotated[Count, Flag("--dry-penalty-last-n", "How far it looks back; -1 for all.")] = 64
    dry_sequence_breakers: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=40)]],
        Field(max_length=32, fail_fast=True),
        Flag("--dry-sequence-breaker", "Texts that end a repeat; none for no such text.", parse=_breaker_flag),
    ] = ["\n", ":", '"', "*"]
    logit_bias: Annotated[
        dict[int | str, Penalty],
        BeforeValidator(_biases),
        Flag("-l --logit-bias", "Added to the logits of tokens. As a flag: 15043+1.", parse=_bias_flag),
    ] = {}
    samplers: Annotated[
        list[str],
        Field(max_length=32),
        BeforeValidator(_sampler_names),
        Flag("--samplers --sampler-seq --sampling-seq", "Which samplers run, and in what order.", parse=_sampler_names),
    ] = list(SAMPLERS)


def from_model_file(values: Mapping[str, str]) -> SamplingParams:
    """Return the defaults that a GGUF file advises, given its values by their keys. A bad one is only named."""
    given: dict[str, Any] = {}
    for key, value in values.items():
        try:
            given |= SamplingParams.checked(**{FILE_KEYS[key]: value}).given()
        except EchodraftError as error:
            warn_once(f"Not using the model's general.sampling.{key}. {error}")
    return SamplingParams(**given)
