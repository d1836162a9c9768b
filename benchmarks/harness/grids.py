"""The peers' settings that are screened. Each ladder climbs from plain decoding through ever longer drafts."""

from typing import NamedTuple

from benchmarks.harness.servers import IK, LLAMA_SERVER


class Ladder(NamedTuple):
    program: str
    rungs: list[str]
    first: int  # how many are tried at first; more are while the highest that was tried is the peer's best


def suffix(draft: int, match: int) -> str:
    return f"--spec-type suffix:n_max={draft},n_min=1,suffix_min_match_len={match},suffix_max_depth=64"


def ik_simple(match: int, draft: int) -> str:
    return f"--spec-type ngram-simple:n_max={draft},ngram_size_n={match},ngram_size_m={draft}"


def simple(match: int, draft: int) -> str:
    return f"--spec-type ngram-simple --spec-ngram-simple-size-n {match} --spec-ngram-simple-size-m {draft}"


_SIMPLE = ((3, 3), (4, 7), (6, 15), (8, 31), (12, 48), (16, 96))
LOOKUP = [
    Ladder(IK, ["", *(suffix(*pair) for pair in ((2, 2), (3, 3), (7, 3), (15, 5), (31, 8), (63, 12)))], 5),
    Ladder(IK, [f"{suffix(15, 3)} --spec-autotune"], 1),
    Ladder(IK, [ik_simple(*pair) for pair in _SIMPLE], 3),
    Ladder(LLAMA_SERVER, ["", *(simple(*pair) for pair in _SIMPLE)], 4),
]
_DRAFTS = ((1, 0), (2, 0), (4, 0.5), (8, 0.7), (16, 0.8))  # the length, and the least probability
DRAFT_MODEL = [
    Ladder(IK, [f"-md DRAFT --spec-type draft:n_max={n},p_min={p}" for n, p in _DRAFTS], 3),
    Ladder(
        LLAMA_SERVER,
        [f"-md DRAFT --spec-type draft-simple --spec-draft-n-max {n} --spec-draft-p-min {p}" for n, p in _DRAFTS],
        3,
    ),
]
