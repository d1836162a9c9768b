"""Prompts for a stand-in, whose right answers are known, and timing a server on them."""

import time
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import httpx

from benchmarks.harness.servers import SETTLE_S, complete
from random_models import standin
from random_models.shapes import FIRST_WORD


class TextKind(NamedTuple):
    quoted_share: float  # of the answer, that the prompt holds
    run: int  # tokens that are quoted together
    offset: int  # in the stand-in's text, so that no two kinds ask for the same stretch


class Question(NamedTuple):
    prompt: list[int]
    answer: list[int]


class Throughput(NamedTuple):
    """Tokens a second."""

    decode: float
    prefill: float


KINDS = {"Fresh": TextKind(0, 8, 0), "Mixed": TextKind(0.5, 8, 2500), "Edit": TextKind(0.9, 31, 5000)}
N_CTX = 512
AFTER_SCREENING = 500  # the stand-in's text before this position is for screening
_SHARE_TOLERANCE = 0.15


def questions(kind: str, tokens: int, first: int) -> Iterator[Question]:
    """Yield those whose prompt holds about the stated share of the answer, which a short one may miss by chance."""
    chain = standin.chain()
    share, run, offset = KINDS[kind]
    for start in count(first + offset, tokens + run + 2):
        prompt = standin.prompt(start, share, run, tokens)
        answer = chain[start + 1 : start + 1 + tokens]
        quoted_share = len(set(answer) & set(prompt)) / tokens
        if abs(quoted_share - share) <= _SHARE_TOLERANCE:
            yield Question(prompt, answer)


def ask(server: httpx.Client, question: Question) -> Throughput:
    time.sleep(SETTLE_S)
    result = complete(server, question.prompt, len(question.answer))
    words = result.text.split()
    expected = [f"w{token - FIRST_WORD}" for token in question.answer]
    # A peer that drafts may end a draft's length before the limit.
    if len(words) < len(expected) / 2 or words != expected[: len(words)]:
        raise RuntimeError(f"A server left the stand-in's text: {result.text!r}")
    return Throughput((len(words) - 1) / result.decode_s, len(question.prompt) / result.prefill_s)
