"""A sequence that the model has read, and how much of it a new prompt can use."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

from echodraft.backends.base import State
from echodraft.decoding.generation import Cold, Generation

WORTH_KEEPING = 32  # tokens; fewer are read again
_REWRITTEN = 4  # of a prompt's last tokens, by templates that open the model's thinking there
# The next turn parts from a prompt at its last few tokens, and a new question on one document some way before.
_BEFORE_THE_END = (_REWRITTEN + 2, 48, 128, 384)
_LAST_BOUNDARIES = 2
_LEAST_GAP = 16


@dataclass(eq=False)
class CacheEntry:
    tokens: list[int] = field(default_factory=list)
    owner: Hashable = None
    prompt_length: int = 0  # of its last request
    checkpoints: dict[int, State] = field(default_factory=dict)  # by length
    state: State | None = None  # if it is not in a slot
    stored: int = 0  # its length when it last went to a file
    prompted: bool = True  # False if its tokens came from a file, and no request has used it since
    one_off: bool = False
    unfinished: bool = False  # whether more of that file's tokens are still to be read

    @property
    def places(self) -> Collection[int]:
        """The lengths of its checkpoints."""
        return self.checkpoints.keys()

    @property
    def worth_keeping(self) -> bool:
        return len(self.tokens) >= WORTH_KEEPING and not (
            self.unfinished or self.one_off or isinstance(self.owner, Cold)
        )

    def shared_with(self, tokens: list[int], owner: Hashable) -> int:
        return common_prefix(self.tokens, tokens) if owner == self.owner else 0

    def is_continued(self, shared: int) -> bool:
        """Tell whether what shares this much is its next turn, and so makes it obsolete."""
        return shared > 0 and shared >= min(self.prompt_length, len(self.tokens)) - _REWRITTEN

    def reach(self, shared: int, window: int) -> int:
        """Return how many of its first `shared` tokens the back end can go back to."""
        if shared == len(self.tokens) or len(self.tokens) <= window:
            return shared
        return max((place for place in self.places if place <= shared), default=0)

    def aligned(self, shared: int, prompt_length: int, step: int) -> int:
        """Return how many of its first `shared` tokens went through the passes that a prompt of this length would.

        Those are its whole passes of prefill, `step` tokens each, unless it had the very same prompt.
        """
        prefilled = self.prompt_length - 1
        if self.prompt_length == prompt_length and shared >= prefilled:
            return shared
        return max(min(shared, prefilled, prompt_length - 1), 0) // step * step

    def drop_a_checkpoint(self) -> None:
        """Drop the one that saves least, so that gaps grow with the distance from the end. The first goes last."""
        places = sorted(self.checkpoints)
        gaps = zip(places[1:], places, strict=False)
        worth = {place: (place - before) / (len(self.tokens) - place + _LEAST_GAP) for place, before in gaps}
        del self.checkpoints[min(worth, key=worth.__getitem__, default=places[0])]


def plan_checkpoints(generation: Generation, cached: CacheEntry, divergence: int, step: int = 1) -> set[int]:
    """Choose where in a prompt later ones may part from it. `divergence` is where it parts from an earlier one.

    Each place is a multiple of `step`.
    """
    end = generation.stats.prompt_tokens
    boundaries: list[int] = []
    for place in generation.boundaries:
        if place >= (boundaries[-1] if boundaries else 0) + WORTH_KEEPING:
            boundaries.append(place)
    wanted = [divergence, *boundaries[:1], *(end - back for back in _BEFORE_THE_END), *boundaries[-_LAST_BOUNDARIES:]]
    chosen: set[int] = set()
    for place in (each // step * step for each in (wanted[:2] if generation.one_off else wanted)):
        served = any(0 <= place - other < _LEAST_GAP for other in (0, *cached.places, *chosen))
        if len(cached.tokens) <= place < end and not served:
            chosen.add(place)
    return chosen


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    most, at = min(len(first), len(second)), 0
    for step in (256, 16, 1):
        while at + step <= most and first[at : at + step] == second[at : at + step]:
            at += step
    return at
