"""A draft: the tokens that are guessed for one pass, as a chain or a tree."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

SOURCES = ("context", "cursor", "history", "corpus", "prediction", "draft-model")  # as in candidates.h


class Draft(NamedTuple):
    """The likeliest token comes first, so the first tokens of a draft are the best draft of that size."""

    tokens: list[int]
    survival: list[float]  # the probability that each token and all that it follows are accepted
    savings: list[float]  # the time that sending each is expected to save, before the cost of its row
    sources: list[int]
    next_probability: float = 0.0  # of the best candidate for the place after a chain
    parents: Sequence[int] = ()  # the token that each follows, or -1 for none. A chain may leave them out

    def parent(self, index: int) -> int:
        return self.parents[index] if self.parents else index - 1

    def paths(self) -> list[tuple[int, ...]]:
        """Return, for each token, those that it follows and then itself."""
        paths: list[tuple[int, ...]] = []
        for index, token in enumerate(self.tokens):
            parent = self.parent(index)
            paths.append((*paths[parent], token) if parent >= 0 else (token,))
        return paths

    def child(self, parent: int, token: int) -> int | None:
        """Find a token among those that follow another, or that follow none for -1."""
        later = range(parent + 1, len(self.tokens))
        return next((index for index in later if self.tokens[index] == token and self.parent(index) == parent), None)

    def first(self, length: int) -> "Draft":
        columns = self.tokens[:length], self.survival[:length], self.savings[:length], self.sources[:length]
        return Draft(*columns, parents=self.parents[:length])

    def without(self, unwanted: Collection[int]) -> "Draft":
        """Leave out the tokens at these indexes, and all that follow them."""
        if not unwanted:
            return self
        places = {-1: -1}  # the new index of each token that stays
        for index in range(len(self.tokens)):
            if index not in unwanted and self.parent(index) in places:
                places[index] = len(places) - 1
        kept = list(places)[1:]
        return Draft(
            [self.tokens[index] for index in kept],
            [self.survival[index] for index in kept],
            [self.savings[index] for index in kept],
            [self.sources[index] for index in kept],
            parents=[places[self.parents[index]] for index in kept] if self.parents else (),
        )


NO_DRAFT = Draft([], [], [], [])
