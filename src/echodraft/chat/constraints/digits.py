"""Bounding the digits of a number under a schema. JSON has no bound, and small models fall into endless zeros."""

import re
import string

from echodraft.chat.constraints.vocabulary import Vocabulary
from echodraft.chat.constraints.wrapper import Mask, Wrapper
from echodraft.decoding.generation import Constraint

MAX_DIGITS = 24  # before the point, and again after it: more than a 64-bit integer or a double has
MAX_EXPONENT_DIGITS = 3
_LAST_DIGITS = re.compile(rb"(?:(?P<exponent>[0-9][eE][+-]?)|(?P<point>\.))?(?P<digits>[0-9]+)\Z")
_ONLY_IN_STRINGS = ("\"'" + re.sub("[eE]", "", string.ascii_letters)).encode()  # none of these can follow a number
_KEPT = 4 * MAX_DIGITS  # bytes


class BoundedDigits(Wrapper):
    """llguidance has no such option, so this narrows its masks."""

    def __init__(self, inner: Constraint, vocabulary: Vocabulary) -> None:
        super().__init__(inner)
        self._vocabulary, self._recent = vocabulary, b""
        self._digits = vocabulary.leading_digits
        self._most_in_a_token = int(self._digits.max())
        self._string_tokens = vocabulary.spelled(_ONLY_IN_STRINGS)

    def allowed(self) -> Mask | None:
        mask = super().allowed()
        if mask is None or not self._recent[-1:].isdigit() or mask[self._string_tokens].any():
            return mask
        last = _LAST_DIGITS.search(self._recent)
        assert last
        room = (MAX_EXPONENT_DIGITS if last["exponent"] else MAX_DIGITS) - len(last["digits"])
        if room >= self._most_in_a_token:
            return mask
        bounded = mask & (self._digits <= max(room, 0))
        if not bounded.any() and last["point"]:  # 0.000... may need another digit to be over its minimum
            bounded = mask & (self._digits == 1)
            bounded[self._vocabulary.single_bytes[self._recent[-1]]] = False
        return bounded if bounded.any() else mask

    def accept(self, token: int) -> None:
        super().accept(token)
        self._recent = (self._recent + self._vocabulary.pieces[token])[-_KEPT:]
