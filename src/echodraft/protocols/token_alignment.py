"""Finding the tokens of each piece of an answer's text, among those of its reasoning, markers and calls."""

from collections import deque
from collections.abc import Iterable, Sequence

from echodraft.decoding.generation import Step


class TokenAlignment:
    """Give it each pass's tokens, and then ask for each piece of text or reasoning in the order of the output."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces
        self._output = bytearray()
        self._found = 0  # bytes of the output, up to the end of the last text
        self._unclaimed: deque[tuple[int, int, Step]] = deque()  # each with where its bytes begin and end

    def add(self, steps: Iterable[Step]) -> None:
        for step in steps:
            begin = len(self._output)
            self._output += self._pieces[step.token]
            self._unclaimed.append((begin, len(self._output), step))

    def claim(self, text: str) -> list[Step]:
        """A token that spans two texts goes with the first. A text that the parser changed takes all that is left."""
        begin, end = self._found, len(self._output)
        for wanted in (text.encode(errors="replace"), text.strip().encode(errors="replace")):
            at = self._output.find(wanted, self._found)
            if at >= 0:
                begin, end = at, at + len(wanted)
                break
        self._found, steps = end, []
        while self._unclaimed and self._unclaimed[0][0] < end:
            _, token_end, step = self._unclaimed.popleft()
            if token_end > begin:
                steps.append(step)
        return steps
