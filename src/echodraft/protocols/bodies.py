"""Parsing a request's JSON body within limits, and checking it against a protocol's schema."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from echodraft.protocols.api_error import ApiError
from echodraft.protocols.option_hints import our_spelling

MAX_VALUES = 1 << 18  # beside one for each token of the context
MAX_NESTING = 128
_CONTAINERS = (dict, list)
# pydantic's names for the members of a union, which an error leaves out. A model in a union needs a name of two words.
_FORM = re.compile(r"(constrained-)?(str|int)$|(list|dict|literal|function-before)\[|([A-Z][a-z]+){2}$")

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # listing an error for each item would take seconds


class BodyModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")
    ignored: ClassVar[frozenset[str]] = frozenset()  # options that cannot change the answer
    # Options that we do not have, each with the value that asks for nothing.
    unsupported: ClassVar[Mapping[str, object]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Clients send null for any field that they mean to leave out."""
        if isinstance(given, dict) and None in given.values():
            return {name: value for name, value in given.items() if value is not None}
        return given


S = TypeVar("S", bound=BodyModel)


def parse_body(data: bytes, kind: type[S], n_ctx: int) -> S:
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        _check_values(text, MAX_VALUES + n_ctx)
        raw = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(raw, dict):
        raise ApiError(400, "The body must be a JSON object.")
    _check_nesting(raw)
    for name, value in raw.items():
        is_known = name in kind.model_fields or name in kind.ignored
        if not is_known and value not in (None, kind.unsupported.get(name)):
            raise ApiError(400, _refusal(name[:80], kind), name[:80], "unsupported_parameter")
    try:
        return kind.model_validate(raw)
    except ValidationError as error:
        raise _invalid_field(error) from None


def _invalid_field(error: ValidationError) -> ApiError:
    """Report the first wrong field.

    pydantic gives an error for each form that the field may take. The most telling is that of the form which it has:
    the deepest one, and not one that only says that the type is wrong.
    """
    errors = error.errors(include_url=False, include_context=False, include_input=False)
    of_first_field = [each for each in errors[:16] if each["loc"][:1] == errors[0]["loc"][:1]]
    best = max(of_first_field, key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
    place = [str(part)[:80] for part in best["loc"] if not _FORM.match(str(part))] or ["body"]
    return ApiError(400, f"{'.'.join(place)}: {best['msg']}.", place[0])


def _refusal(name: str, kind: type[BodyModel]) -> str:
    if name in kind.unsupported:
        return f"The option {name!r} other than {json.dumps(kind.unsupported[name])} is not supported."
    ours = our_spelling(name, kind.model_fields)
    return f"The option {name!r} is not supported." + (f" Use {ours}." if ours else "")


def _check_values(text: str, most: int) -> None:
    """Count before parsing, since a value of two bytes takes a hundred once it is parsed."""

    def values(syntax: str) -> int:
        return sum(map(syntax.count, ",[{"))

    if values(text) > most:  # then count again, outside the strings
        parts = text.replace("\\\\", "").replace('\\"', "").split('"', 4 * most)
        if values("".join(parts[::2])) > most:
            raise ApiError(400, f"The body holds more than {most:,} values.")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        items = (item for parent in level for item in (parent.values() if isinstance(parent, dict) else parent))
        level = [item for item in items if type(item) in _CONTAINERS]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> ApiError:
    return ApiError(400, f"The body is nested more than {MAX_NESTING} levels deep.")
