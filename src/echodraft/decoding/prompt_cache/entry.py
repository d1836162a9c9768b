"""A sequence that the model has run, and how much of it a new prompt can use."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

from echodraft.backends.base import State
from echodraft.decoding.generation import CachePolicy, Generation

WORTH_KEEPING = 32  # tokens; fewer are prefilled again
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
    saved_length: int = 0  # when it last went to a file
    policy: CachePolicy = CachePolicy.KEEP  # of its last request
    requested: bool = True  # False if its tokens came from an old file, and no request has used them since

    @property
    def places(self) -> Collection[int]:
        """The lengths of its checkpoints."""
        return self.checkpoints.keys()

    @property
    def worth_keeping(self) -> bool:
        return len(self.tokens) >= WORTH_KEEPING and self.policy is CachePolicy.KEEP

    def assign_to(self, generation: Generation) -> None:
        self.owner, self.policy = generation.owner, generation.cache
        self.prompt_length = generation.stats.prompt_tokens
        self.saved_length = 0
        self.requested = generation.cache is not CachePolicy.REBUILD

    def cut(self, length: int) -> None:
        del self.tokens[length:]
        if self.checkpoints and max(self.checkpoints) > length:
            self.checkpoints = {place: state for place, state in self.checkpoints.items() if place <= length}

    def may_serve(self, generation: Generation) -> bool:
        return self.owner == generation.owner and CachePolicy.BYPASS not in (self.policy, generation.cache)

    def shared_with(self, generation: Generation) -> int:
        """Count the first tokens that it has in common with a generation, if it may serve that."""
        return common_prefix(self.tokens, generation.tokens) if self.may_serve(generation) else 0

    def is_obsoleted_by(self, later: "CacheEntry") -> bool:
        return self.owner == later.owner and self.is_continued(common_prefix(self.tokens, later.tokens))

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
    if generation.checkpoints is not None:
        return {place for place in generation.checkpoints if place > len(cached.tokens)}
    end = generation.stats.prompt_tokens
    boundaries: list[int] = []
    for place in generation.boundaries:
        if place >= (boundaries[-1] if boundaries else 0) + WORTH_KEEPING:
            boundaries.append(place)
    wanted = [divergence, *boundaries[:1], *(end - back for back in _BEFORE_THE_END), *boundaries[-_LAST_BOUNDARIES:]]
    chosen: set[int] = set()
    if generation.cache is CachePolicy.TRANSIENT:  # only its start can serve another
        wanted = wanted[:2]
    for place in (each - each % step for each in wanted):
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
