"""Ending a number that runs on under a schema. JSON has no bound, and small models fall into endless digits.

A number that is cut short would be another number. So it is ended only where that keeps its value, or it is an error.
"""

import math
import re
import string

from echodraft.chat.grammar.constraints.wrapper import Mask, Wrapper
from echodraft.chat.grammar.vocabulary import Vocabulary
from echodraft.decoding.generation import Constraint
from echodraft.util.errors import EchodraftError

MAX_DIGITS = 640  # an integer of 2,048 bits has 617
_IDLE_ZEROS = 24  # in a fraction, after which no digit could change a double
_IDLE_ZEROS_OF_ZERO = 324  # the same if there are only zeros before them, since the smallest double is 5e-324
_NUMERALS = b"0123456789.eE+-"
_NUMBER = re.compile(rb"(?P<whole>[0-9]+)(?:\.(?P<fraction>[0-9]+))?(?:[eE][+-]?(?P<exponent>[0-9]+))?\Z")
_ONLY_IN_STRINGS = ("\"'" + re.sub("[eE]", "", string.ascii_letters)).encode()  # none of these can follow a number


class BoundedDigits(Wrapper):
    """llguidance has no such option, so this narrows its masks."""

    def __init__(self, inner: Constraint, vocabulary: Vocabulary) -> None:
        super().__init__(inner)
        self._vocabulary = vocabulary
        self._numerals = b""  # the characters at the end of the output that a number can have
        self._string_tokens = vocabulary.spelled(_ONLY_IN_STRINGS)

    def allowed(self) -> Mask | None:
        mask = super().allowed()
        if mask is None or not self._numerals[-1:].isdigit():
            return mask
        if mask[self._string_tokens].any():  # the digits are within a string
            return mask
        number = _NUMBER.search(self._numerals)
        assert number
        _check_size(number)
        if not _has_idle_zeros(number):
            return mask
        ended = mask.copy()
        for numeral in "0123456789eE":
            ended[self._vocabulary.beginning_with(numeral.encode())] = False
        return ended if ended.any() else mask  # 0.000... may need another digit to be over its minimum

    def accept(self, token: int) -> None:
        super().accept(token)
        text = self._numerals + self._vocabulary.pieces[token]
        trailing = text[len(text.rstrip(_NUMERALS)) :]
        self._numerals = trailing[-2 * MAX_DIGITS :]


def _check_size(number: re.Match[bytes]) -> None:
    beginning = number[0][:20].decode()
    if sum(len(digits) for digits in number.groups(b"")) > MAX_DIGITS:
        raise EchodraftError(
            f"The model wrote a number of more than {MAX_DIGITS} digits ({beginning}...), and may never have ended it. "
            "Give it a maximum or a multipleOf in the schema, or make it a string."
        )
    if number["exponent"] and math.isinf(float(number[0])):
        raise EchodraftError(
            f"The model wrote a number that clients would read as infinity ({beginning}). Give it a maximum in the "
            "schema, or make it a string."
        )


def _has_idle_zeros(number: re.Match[bytes]) -> bool:
    if number["exponent"]:
        return number["exponent"].startswith(b"0" * _IDLE_ZEROS)
    is_zero = not number[0].strip(b"0.")
    return (number["fraction"] or b"").endswith(b"0" * (_IDLE_ZEROS_OF_ZERO if is_zero else _IDLE_ZEROS))
