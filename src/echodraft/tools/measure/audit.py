"""Measuring what a listener on the wire can learn from the timing and sizes of our own server's responses."""

import math
import os
import random
import re
import secrets
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple

import httpx
import numpy as np
from numpy.typing import NDArray

from echodraft.models.tokenizer import Tokenizer
from echodraft.tools.inputs.samples import Sample
from echodraft.util.errors import EchodraftError


class AuditedSetting(NamedTuple):
    flags: list[str]
    proxied: bool = False  # whether requests say that they came through a proxy
    streamed: bool = True


SETTINGS = {
    "off": AuditedSetting(["--no-draft"]),
    "on": AuditedSetting([]),
    "remote": AuditedSetting([], proxied=True),
    "remote-whole": AuditedSetting([], proxied=True, streamed=False),
    "paced": AuditedSetting(["--pace"]),
    "strict": AuditedSetting(["--pace-rate", "strict"]),
}
FEWEST_PAIRS = 4
_CUE_TOKENS = 8
_SHORTEST_PARAGRAPH = 24  # tokens
_TEMPERATURE = 0.7
_COPIED, _FRESH = 0, 1  # the prompts of a pair

Capture = list[tuple[float, int]]  # when each piece of a response arrived, and its size


class Questions(NamedTuple):
    pairs: list[tuple[list[int], list[int]]]  # prompts of one length: the first invites a copy, the second fresh text
    options: dict[str, Any]  # that decide where an answer ends


def make_questions(
    samples: Sequence[Sample], tokenizer: Tokenizer, count: int, length: int, *, same_length: bool
) -> Questions:
    """Each prompt is a passage and then a cue: the passage's own opening, or another's. No passage is copied twice.

    An answer has `length` tokens if all are to have the `same_length`. Otherwise it ends with its paragraph.
    """
    texts = [text for sample in samples for text in sample.texts]
    size = length + _CUE_TOKENS
    options: dict[str, Any] = {"max_tokens": length}
    if same_length:
        tokens = tokenizer.encode("\n\n".join(texts))
        passages = [tokens[at : at + size] for at in range(0, len(tokens) - size + 1, size)]
        options["logit_bias"] = dict.fromkeys(map(str, tokenizer.end_tokens), -100)
    else:
        passages = _paragraphs(texts, tokenizer, size)
        options["stop"] = ["\n"]
    if len(passages) < FEWEST_PAIRS:
        raise EchodraftError(f"The prompts hold {len(passages)} passages to copy, and the audit needs {FEWEST_PAIRS}.")
    passages = random.Random(0).sample(passages, min(count, len(passages)))
    opening = tokenizer.encode("", start=True)
    gap = tokenizer.encode("\n\n")
    pairs = [
        (opening + passage + gap + passage[:_CUE_TOKENS], opening + passage + gap + other[:_CUE_TOKENS])
        for passage, other in zip(passages, passages[1:] + passages[:1], strict=True)
    ]
    return Questions(pairs, options)


def _paragraphs(texts: Sequence[str], tokenizer: Tokenizer, longest: int) -> list[list[int]]:
    """Return the lines that are long enough to be worth copying, and have openings of their own."""
    by_cue = {}
    for line in dict.fromkeys(line.strip() for text in texts for line in text.splitlines()):
        tokens = tokenizer.encode(line)[:longest]
        if len(tokens) >= min(_SHORTEST_PARAGRAPH, longest):
            by_cue[tuple(tokens[:_CUE_TOKENS])] = tokens
    return list(by_cue.values())


def audit_setting(
    setting: AuditedSetting, serve_arguments: Sequence[str], questions: Questions, advance: Callable[[int], None]
) -> dict[str, Any]:
    pairs = questions.pairs
    body = questions.options | {"temperature": _TEMPERATURE, "stream": setting.streamed}
    # Each passage opens two prompts, and the second to be asked would start sooner, whichever kind it is.
    body["cache_prompt"] = False
    order = [(pair, kind) for pair in range(len(pairs)) for kind in (_COPIED, _FRESH)]
    random.Random(1).shuffle(order)
    captures: dict[tuple[int, int], Capture] = {}
    with _own_server([*serve_arguments, *setting.flags]) as client:
        if setting.proxied:
            client.headers["Via"] = "1.1 audit"
        for seed, (pair, kind) in enumerate(order):
            captures[pair, kind] = _listen(client, body | {"prompt": pairs[pair][kind], "seed": seed})
            advance(1)
    features = np.array([[_features(captures[pair, kind]) for kind in (_COPIED, _FRESH)] for pair in range(len(pairs))])
    right = cross_validate(features)
    low, high = wilson_interval(right, len(order))
    return {
        "accuracy": right / len(order),
        "low": low,
        "high": high,
        "responses": len(order),
        "mean_seconds": float(np.mean([capture[-1][0] for capture in captures.values()])),
        "copied_seconds": float(np.mean([captures[pair, _COPIED][-1][0] for pair in range(len(pairs))])),
        "fresh_seconds": float(np.mean([captures[pair, _FRESH][-1][0] for pair in range(len(pairs))])),
        "mean_bytes": float(np.mean([sum(size for _, size in capture) for capture in captures.values()])),
    }


def with_verdicts(results: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """A setting leaks if it is surely above chance and above plain decoding, which shows each answer's length."""
    baseline = max(0.5, results["off"]["accuracy"]) if "off" in results else 0.5
    return {name: result | {"leaks": result["low"] > baseline} for name, result in results.items()}


def cross_validate(features: NDArray[np.float64]) -> int:
    """Count the right answers of a ridge classifier on each pair in turn, trained on the others."""
    right = 0
    for held_out in range(len(features)):
        training = np.delete(features, held_out, axis=0).reshape(-1, features.shape[2])
        centre = training.mean(axis=0)
        scale = training.std(axis=0) + 1e-9
        scaled = (training - centre) / scale
        labels = np.tile([1.0, -1.0], len(features) - 1)
        weights = np.linalg.solve(scaled.T @ scaled + 4 * np.eye(scaled.shape[1]), scaled.T @ labels)
        copied, fresh = (features[held_out] - centre) / scale @ weights
        if copied > 0:
            right += 1
        if fresh <= 0:
            right += 1
    return right


def wilson_interval(right: int, total: int, z: float = 1.96) -> tuple[float, float]:
    centre = (right + z * z / 2) / (total + z * z)
    half = z * math.sqrt(right * (total - right) / total + z * z / 4) / (total + z * z)
    return centre - half, centre + half


def _features(capture: Capture) -> list[float]:
    times, sizes = np.array(capture).T
    gaps = np.diff(times, prepend=0)
    return [times[-1], len(times), sizes.sum(), sizes.max(), sizes.std(), np.median(gaps), gaps.std(), gaps.max()]


def _listen(client: httpx.Client, body: dict[str, Any]) -> Capture:
    started = perf_counter()
    try:
        with client.stream("POST", "/v1/completions", json=body) as response:
            return [(perf_counter() - started, len(piece)) for piece in response.raise_for_status().iter_raw()]
    except httpx.HTTPError as error:
        raise EchodraftError(f"The audit's own server failed: {error}") from None


@contextmanager
def _own_server(arguments: Sequence[str]) -> Iterator[httpx.Client]:
    key = secrets.token_hex(16)
    command = [sys.executable, "-m", "echodraft", "serve", "--no-llama-config", "--host", "127.0.0.1", "--port", "0"]
    command += ["--log-disable", *arguments]  # nobody reads its log, and a full pipe would stop it
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    environment["ECHODRAFT_API_KEY"] = key
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace", env=environment) as process:
        try:
            log = []
            for line in process.stderr or ():
                log.append(line)
                if address := re.match(r"Serving at (http://[\d.:]+)", line):
                    break
            else:
                raise EchodraftError("".join(log).rpartition("error: ")[2].strip() or "The server did not start.")
            headers = {"Authorization": f"Bearer {key}"}
            with httpx.Client(base_url=address[1], headers=headers, timeout=600, trust_env=False) as client:
                client.get("/health")
                yield client
        finally:
            process.terminate()
