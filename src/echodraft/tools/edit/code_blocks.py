"""Finding the file in an answer.

A fence with no language may close the file's block or open one within it, and an answer may have other blocks before
and after the file. So every possible end of a block is tried, and the block most like the original is taken.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rapidfuzz.distance import Indel

_SHORTEST_FENCE = "```"
_WHOLE = 0.8  # a block with less than this share of the original's length may be only a snippet


class Block(NamedTuple):
    text: str
    closed: bool
    end: int  # where the answer goes on after it
    nested: bool = False  # whether it holds fences that could have been its end


def file_in(answer: str, fence: str, original: str) -> Block | None:
    """Return the block that is the file. `fence` is what the prompt put around it, and `answer` ends with a newline."""
    if len(re.findall(f"^{fence}", answer, re.MULTILINE)) < 2:
        fence = _SHORTEST_FENCE  # models often close a long fence with the usual one
    blocks: list[Block] = []
    start = 0
    while candidates := list(_candidate_blocks(answer, fence, start)):
        blocks.append(_most_like(original, candidates))
        start = blocks[-1].end
    if not blocks:
        return None
    # What follows a whole file only explains it, however much of the original it quotes.
    if answer.startswith(fence) and len(blocks[0].text) >= _WHOLE * len(original):
        return blocks[0]
    return _most_like(original, blocks)


def is_past_file(answer: str, fence: str, original: str) -> bool:
    """Tell whether the file has plainly ended, as the original does. Small models go on to explain themselves."""
    if not answer.endswith(f"\n{fence}\n\n"):
        return False
    block = file_in(answer, fence, original)
    if not block or block.end != len(answer) - 1 or len(block.text) < _WHOLE * len(original):
        return False
    return block.text.rstrip().endswith(original.rstrip().rpartition("\n")[2])


def _candidate_blocks(answer: str, fence: str, start: int) -> Iterator[Block]:
    """Yield the next block once for each place at which it may end."""
    fences = list(re.compile(rf"^{fence}`*(.*)\n", re.MULTILINE).finditer(answer, start))
    if not fences:
        return
    opening, *rest = fences
    depth = 0  # of blocks within the file
    nested = False
    guessed = None  # the fence that opened the inner block, if it may instead have closed the file
    for index, found in enumerate(rest):
        if found[1].strip():  # it names a language, so it opens a block
            if guessed:
                return
            depth += 1
        elif depth:
            if guessed and _introduces(answer[guessed.end() : found.start()]):
                return
            depth -= 1
            guessed = None
        else:
            text = answer[opening.end() : found.start()]
            if not _opens_a_block(text, rest[index + 1 :]):
                yield Block(text, True, found.end(), nested)
            depth = 1
            guessed = found
            nested = True
    if not guessed:
        yield Block(answer[opening.end() :], False, len(answer))


def _opens_a_block(before: str, later: list[re.Match[str]]) -> bool:
    """Tell a fence that begins an example at the file's end, where likeness to the original says nothing."""
    if len(later) < 2 or later[0][1].strip():
        return False
    first, second = later[:2]
    answer = first.string
    closes_twice = not answer[first.end() : second.start()].strip() and not second[1].strip()
    return closes_twice or (_introduces(before) and not _introduces(answer[: first.start()]))


def _introduces(text: str) -> bool:
    return text.rstrip().endswith(":")


def _most_like(original: str, blocks: list[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    return max(blocks, key=lambda block: Indel.normalized_similarity(original, block.text))
