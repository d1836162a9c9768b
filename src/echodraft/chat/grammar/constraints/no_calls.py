"""Keeping the model from beginning a call, for `tool_choice: "none"`."""

import re

import numpy as np

from echodraft.chat.formats.definition import Format
from echodraft.chat.grammar.constraints.wrapper import Mask, Wrapper
from echodraft.chat.grammar.vocabulary import Vocabulary


class CallOpenings:
    """Knows which tokens would complete one of the texts with which a format's calls begin."""

    def __init__(self, vocabulary: Vocabulary, format: Format) -> None:
        texts: set[str] = set()
        for syntax in format.calls:
            texts.update((syntax.opener, syntax.section[0].strip(), *syntax.early_signs))
        self.pieces = vocabulary.pieces
        openings = [text.encode() for text in texts if text]
        self.longest = max(map(len, openings))
        splits = [(opening[:at], opening[at:]) for opening in openings for at in range(1, len(opening))]
        whole = re.compile(b"|".join(map(re.escape, openings)))
        ending = re.compile(b"|".join(re.escape(rest) for _, rest in splits))
        self._free = np.array([not whole.search(piece) for piece in self.pieces])
        candidates = [(token, piece) for token, piece in enumerate(self.pieces) if ending.match(piece)]
        self._completions = [
            (begun, [token for token, piece in candidates if piece.startswith(rest)]) for begun, rest in splits
        ]

    def allowed_after(self, text: bytes) -> Mask:
        mask = self._free.copy()
        for begun, tokens in self._completions:
            if text.endswith(begun):
                mask[tokens] = False
        return mask


class NoCalls(Wrapper):
    def __init__(self, openings: CallOpenings) -> None:
        super().__init__(None)
        self._openings, self._recent = openings, b""

    def allowed(self) -> Mask:
        return self._openings.allowed_after(self._recent)

    def accept(self, token: int) -> None:
        self._recent = (self._recent + self._openings.pieces[token])[-self._openings.longest :]
