"""The one error type for bad input, and the checks that several layers share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import cast


class EchodraftError(ValueError):
    """Bad input. The message names the thing, the cause and, where there is one, the way out."""

    def __init__(self, *args: object, param: str | None = None) -> None:
        super().__init__(*args)
        self.param = param  # the request's field that is at fault, if that is known


class Closed(EchodraftError):
    def __init__(self, message: str = "This engine is closed. Load the model again.") -> None:
        super().__init__(message)


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Say in an error which of several inputs it is about."""
    try:
        yield
    except EchodraftError as error:
        raise EchodraftError(f"{place}: {error}") from None


def check_integer(name: str, value: object, low: int, high: int = 2**31 - 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise EchodraftError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r:.40}.")


def check_number(name: str, value: object, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= cast(float, value) <= high:
        raise EchodraftError(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.40}.")


def check_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise EchodraftError(f"{name} must be a number above 0, not {value!r}.")


def check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise EchodraftError(f"{name} must be a string, not {type(value).__name__}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise EchodraftError(f"{name} is not valid UTF-8 text (character {error.start:,}).") from None
