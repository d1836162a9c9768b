"""The sampling parameters, with llama.cpp's names and order."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from echodraft.config.settings import INT32, Flag, Settings, clamped
from echodraft.util.errors import EchodraftError, check_text
from echodraft.util.paths import as_utf8
from echodraft.util.progress import warn_once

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
ADAPTIVE_P = "adaptive_p"  # runs only if it is listed, and then last
_IGNORED_SAMPLER = "infill"  # editors always list it
_LETTERS = SAMPLERS | {ADAPTIVE_P: "a", _IGNORED_SAMPLER: "i"}
# llama-server's defaults. A server uses each where neither a flag nor the model's file gives a value.
SERVED_SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
# llama.cpp takes a value past one of these limits to mean the limit.
SOFT_LIMITS: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("top_p", "min_p", "typical_p", "xtc_probability", "xtc_threshold"), (0, 1)),
    **dict.fromkeys(("temperature", "dynatemp_range"), (0, math.inf)),
    "top_k": (0, INT32),
    "adaptive_target": (-1, 1),
}
_ALIASES = {"nucleus": "top_p", "temp": "temperature", "typ": "typ_p", "typicalp": "typ_p"}
RANDOM_SEEDS = (-1, 2**32 - 1)  # llama.cpp's clients send either
DRY_BASE = 1.75
MAX_BIASED_CHARACTERS = 16_384
_BAN = -100.0  # the lowest bias
# GGUF's keys under general.sampling, and our names for them.
FILE_KEYS = {name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")} | {
    "sequence": "samplers",
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    **{name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta")},
}


def _sampler_names(given: Any) -> Any:
    """Take a list of names, names with semicolons between them, or a string of letters."""
    by_name = {name.replace("_", ""): name for name in _LETTERS} | _ALIASES
    by_letter = {letter: name for name, letter in _LETTERS.items()}
    if isinstance(given, str):
        as_letters = set(given) <= by_letter.keys() and given not in by_name
        given = [by_letter[letter] for letter in given] if as_letters else given.split(";")
    if not isinstance(given, list | tuple):
        return given
    names = [by_name.get(re.sub(r"[-_\s]", "", str(name).lower()), name) for name in given if name != ""]
    if unknown := [name for name in names if str(name) not in _LETTERS]:
        raise ValueError(f"there is no sampler {unknown[0]!r:.40}. There are {', '.join([*SAMPLERS, ADAPTIVE_P])}.")
    return [name for name in names if name != _IGNORED_SAMPLER]


def _biases(given: Any) -> Any:
    """Take a mapping, or llama-server's pairs. A key is a token id or a text, and a bias of false bans."""
    if isinstance(given, Mapping):
        given = [(int(key) if re.fullmatch(r"-?\d{1,20}", str(key)) else key, bias) for key, bias in given.items()]
    if not isinstance(given, list | tuple) or not all(map(_is_bias_pair, given)):
        raise ValueError("each item must be a token id or a text, and its bias.")
    texts = "".join(key for key, _ in given if isinstance(key, str))
    check_text("it", texts)
    if len(texts) > MAX_BIASED_CHARACTERS:
        raise ValueError(f"it has more than {MAX_BIASED_CHARACTERS:,} characters.")
    return {key: _BAN if bias is False else bias for key, bias in given}


def _is_bias_pair(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and type(pair[0]) in (int, str)


def _bias_flag(text: str) -> list[tuple[int, float]]:
    found = re.fullmatch(r"(\d+)([-+].+)", text)
    if not found:
        raise ValueError("it must be a token id, a sign and a bias, as in 15043+1.")
    return [(int(found[1]), min(max(float(found[2]), _BAN), -_BAN))]


def _breaker_flag(text: str) -> list[str]:
    return [] if text == "none" else [as_utf8(text)]


def _dry_base_flag(text: str) -> float:
    """llama.cpp keeps its default for a base under 1."""
    base = float(text)
    return DRY_BASE if base < 1 else base


def _within_limits(name: str) -> Callable[[str], Any]:
    return clamped(*SOFT_LIMITS[name])


Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-100, le=100)]
CountOrMinusOne = Annotated[int, Field(ge=-1, le=INT32)]


class SamplingParams(Settings):
    temperature: Annotated[
        float,
        Field(ge=0, le=100),
        Flag(
            "--temp --temperature",
            "0 is greedy.",
            parse=_within_limits("temperature"),
            env="LLAMA_ARG_TEMPERATURE",
            usual=True,
        ),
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
    top_k: Annotated[
        CountOrMinusOne,
        Flag(
            "--top-k",
            "Keep this many tokens; 0 is off.",
            parse=_within_limits("top_k"),
            env="LLAMA_ARG_TOP_K",
            usual=True,
        ),
    ] = 0
    top_p: Annotated[
        Share,
        Flag(
            "--top-p",
            "Keep this much of the probability.",
            parse=_within_limits("top_p"),
            env="LLAMA_ARG_TOP_P",
            usual=True,
        ),
    ] = 1.0
    min_p: Annotated[
        Share,
        Flag(
            "--min-p",
            "Keep tokens this likely, relative to the best.",
            parse=_within_limits("min_p"),
            env="LLAMA_ARG_MIN_P",
            usual=True,
        ),
    ] = 0.0
    typical_p: Annotated[
        Share, Flag("--typical --typical-p", "Locally typical sampling; 1 is off.", parse=_within_limits("typical_p"))
    ] = 1.0
    top_n_sigma: Annotated[
        float, Flag("--top-nsigma --top-n-sigma", "Keep logits within this many deviations of the best; -1 is off.")
    ] = -1.0
    xtc_probability: Annotated[
        Share,
        Flag("--xtc-probability", "How often XTC removes the top choices.", parse=_within_limits("xtc_probability")),
    ] = 0.0
    xtc_threshold: Annotated[
        Share,
        Flag("--xtc-threshold", "The probability that makes a top choice.", parse=_within_limits("xtc_threshold")),
    ] = 0.1
    min_keep: Annotated[
        CountOrMinusOne, Flag("--min-keep", "The fewest tokens that top-p, min-p, typical and XTC leave.")
    ] = 0
    dynatemp_range: Annotated[
        float,
        Field(ge=0, le=100),
        Flag(
            "--dynatemp-range",
            "How far the temperature moves with the entropy.",
            parse=_within_limits("dynatemp_range"),
        ),
    ] = 0.0
    dynatemp_exponent: Annotated[
        float, Field(ge=0, le=100), Flag("--dynatemp-exp", "The power of the entropy in the dynamic temperature.")
    ] = 1.0
    repeat_penalty: Annotated[
        float,
        Field(ge=0.01, le=100),
        Flag(
            "--repeat-penalty",
            "A penalty on the last tokens of prompt and output; 1 is off.",
            env="LLAMA_ARG_REPEAT_PENALTY",
        ),
    ] = 1.0
    repeat_last_n: Annotated[
        CountOrMinusOne, Flag("--repeat-last-n", "How many tokens --repeat-penalty covers; -1 for all.")
    ] = 64
    repetition_penalty: Annotated[
        Annotated[float, Field(ge=0.01, le=100)] | None,
        Flag("--repetition-penalty", "A repeat penalty on all the text, as in vLLM. It replaces repeat_penalty."),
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
    dry_base: Annotated[
        float,
        Field(ge=0, le=100),
        Flag("--dry-base", "The growth of DRY's penalty with each further token.", parse=_dry_base_flag),
    ] = DRY_BASE
    dry_allowed_length: Annotated[
        int, Field(ge=0, le=INT32), Flag("--dry-allowed-length", "The length of repeat at which DRY starts.")
    ] = 2
    dry_penalty_last_n: Annotated[
        CountOrMinusOne, Flag("--dry-penalty-last-n", "How far DRY looks back; -1 for all.")
    ] = 64
    dry_sequence_breakers: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=40)]],
        Field(max_length=32, fail_fast=True),
        Flag(
            "--dry-sequence-breaker",
            "Texts that end a repeat; none for no such text.",
            parse=_breaker_flag,
            escapes=True,
        ),
    ] = ["\n", ":", '"', "*"]
    mirostat: Annotated[
        int, Field(ge=0, le=2), Flag("--mirostat", "Mirostat 1 or 2, in place of every sampler but the temperature.")
    ] = 0
    mirostat_tau: Annotated[Penalty, Flag("--mirostat-ent", "The surprise that Mirostat aims for, in bits.")] = 5.0
    mirostat_eta: Annotated[Penalty, Flag("--mirostat-lr", "Mirostat's learning rate.")] = 0.1
    adaptive_target: Annotated[
        float,
        Field(le=1),
        Flag(
            "--adaptive-target",
            "If the samplers list adaptive_p, prefer tokens of about this probability; under 0 is off.",
            parse=_within_limits("adaptive_target"),
        ),
    ] = -1.0
    adaptive_decay: Annotated[
        float, Field(ge=0, le=0.99), Flag("--adaptive-decay", "How slowly adaptive_p forgets its earlier choices.")
    ] = 0.9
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
    """Return the defaults that a GGUF file advises, given its values by their keys. A bad one gets a warning."""
    given: dict[str, Any] = {}
    for key, value in values.items():
        try:
            given |= SamplingParams.checked(**{FILE_KEYS[key]: value}).given()
        except EchodraftError as error:
            warn_once(f"Not using the model's general.sampling.{key}. {error}")
    return SamplingParams(**given)
