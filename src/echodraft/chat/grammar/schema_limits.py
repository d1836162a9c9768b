"""Refusing the schemas on which llguidance would stall every pass, or never stop.

It works through all of an object's keys, and through all the text that a schema forces, however long that is.
"""

import math
import re
from collections.abc import Mapping
from decimal import Decimal

from echodraft.chat.prompt_limits import values_in
from echodraft.chat.schemas import choices_of
from echodraft.util.errors import EchodraftError

MAX_PROPERTIES = 2048
MAX_FORCED = 4096  # characters
MAX_DIVISOR = 10**8  # above this its remainders overflow, and it forces digits for ever
_REPEAT = re.compile(r"([)}]?)\??\{\s*(\d{1,12})")


def check_limits(schema: object, subject: str) -> None:
    parts = [each for each in values_in(schema) if isinstance(each, Mapping)]
    divisor = 1
    patterned = any(isinstance(part.get("pattern"), str) for part in parts)
    for part in parts:
        keys = [each for each in (part.get("properties"), part.get("required")) if isinstance(each, Mapping | list)]
        if any(len(each) > MAX_PROPERTIES for each in keys):
            raise EchodraftError(f"{subject} has an object with more than {MAX_PROPERTIES:,} properties.")
        literals = [*(choices_of(part) or ()), *(key for each in keys for key in each)]
        lengths = [_shortest_match(part.get("pattern")), *(len(str(each)) for each in literals)]
        least_length = _number(part.get("minLength")) if patterned else 0  # a pattern may force each of its characters
        if max(*lengths, least_length) > MAX_FORCED:
            raise EchodraftError(f"{subject} has a constant, a key or a pattern of over {MAX_FORCED:,} characters.")
        divisor = math.lcm(divisor, _without_point(_number(part.get("multipleOf")) or 1))
        if divisor > MAX_DIVISOR:
            raise EchodraftError(f"{subject} has multipleOf values whose common multiple is over {MAX_DIVISOR:,}.")


def _without_point(number: float) -> int:
    """Return its digits as an integer: 25 for 0.25."""
    digits = Decimal(str(number)).normalize()
    decimals = max(-int(digits.as_tuple().exponent), 0)
    return int(digits.scaleb(decimals))


def _number(value: object) -> float:
    return min(abs(value), 1e18) if isinstance(value, int | float) and not isinstance(value, bool) else 0


def _shortest_match(pattern: object) -> int:
    """Estimate it from above, as if every repeated group held the next."""
    repeats = _REPEAT.findall(pattern) if isinstance(pattern, str) else []
    nested = [max(int(count), 1) for closer, count in repeats if closer]
    single = [int(count) for closer, count in repeats if not closer]
    return math.prod(sorted(nested)[-16:]) * max([1, *single])
