"""The peers' settings that are screened. Each ladder climbs from plain decoding through ever longer drafts."""

from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.servers import IK, LLAMA_SERVER


class Ladder(NamedTuple):
    program: str
    rungs: list[str]  # flags
    always_tried: int  # the rungs above these are tried only while the highest so far is the peer's best


def ik_suffix(draft: int, match: int) -> str:
    return f"--spec-type suffix:n_max={draft},n_min=1,suffix_min_match_len={match},suffix_max_depth=64"


def ik_simple(match: int, draft: int) -> str:
    return f"--spec-type ngram-simple:n_max={draft},ngram_size_n={match},ngram_size_m={draft}"


def llama_simple(match: int, draft: int) -> str:
    return f"--spec-type ngram-simple --spec-ngram-simple-size-n {match} --spec-ngram-simple-size-m {draft}"


def with_draft_model(peer: str, model: Path) -> str:
    """Two cores make rows dear, so the drafts are short, and end where the draft model is unsure."""
    if peer == IK:
        return f"-md {model} --spec-type draft:n_max=3,p_min=0.6"
    return f"-md {model} --spec-type draft-simple --spec-draft-n-max 3 --spec-draft-p-min 0.6"


_SIMPLE = ((3, 3), (4, 7), (6, 15), (8, 31), (12, 48), (16, 96))  # the lengths of a match and of a draft
_SUFFIX = ((2, 2), (3, 3), (7, 3), (15, 5), (31, 8), (63, 12))  # the lengths of a draft and of a match
LADDERS = [
    Ladder(IK, ["", *(ik_suffix(*pair) for pair in _SUFFIX)], 5),
    Ladder(IK, [f"{ik_suffix(15, 3)} --spec-autotune"], 1),
    Ladder(IK, [ik_simple(*pair) for pair in _SIMPLE], 3),
    Ladder(LLAMA_SERVER, ["", *(llama_simple(*pair) for pair in _SIMPLE)], 4),
]

# The screening's small model copies badly, so it can rank this too low for a model that copies well.
IK_LONG_DRAFTS = ik_simple(6, 15)
