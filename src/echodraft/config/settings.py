"""How a setting is declared: as a field with a type, a range, a default and a `Flag`."""

import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from typing_extensions import Self

from echodraft.util.errors import EchodraftError
from echodraft.util.paths import as_utf8
from echodraft.util.reading import read_nonempty

INT32 = 2**31 - 1  # llama.cpp takes most numbers in 32 bits
_ESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"'": b"'", b'"': b'"', b"\\": b"\\"}


@dataclass(frozen=True)
class Flag:
    """One way to give a setting to a command. A field may have several, and the first has the setting's own help."""

    names: str  # with spaces between them; a switch has those that turn it off after a slash
    help: str
    _: KW_ONLY
    env: str = ""  # the variables that `serve` reads for it, of which the first that is set counts
    parse: Callable[[str], Any] | None = None  # for text that pydantic cannot convert by itself
    usual: bool = False  # whether --help lists it, and not only --help-all
    escapes: bool = False  # whether \n and the like in its value stand for characters, as in llama.cpp

    @property
    def spellings(self) -> list[str]:
        return self.names.replace("/", " ").split()

    @property
    def on(self) -> list[str]:
        return [pair.partition("/")[0] for pair in self.names.split()]

    @property
    def off(self) -> list[str]:
        return [pair.partition("/")[2] for pair in self.names.split() if "/" in pair]


class Settings(BaseModel):
    """A field that was not given is unset. It reads as its default, and `with_defaults` may fill it in."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False, populate_by_name=True)

    @classmethod
    def checked(cls, **values: Any) -> Self:
        """Make settings of a user's values."""
        try:
            return cls(**values)
        except ValidationError as error:
            first = error.errors()[0]
        if not first["loc"]:
            raise EchodraftError(str(first["ctx"]["error"]))
        name = str(first["loc"][0])
        if first["type"] == "extra_forbidden":
            raise TypeError(f"Unknown option {name!r}.")
        label = cls.label(name)
        if first["type"] == "value_error":
            raise EchodraftError(f"{label}: {first['ctx']['error']}", param=name)
        rule = first["msg"].split(", unable")[0].replace("Input should", "it must")
        raise EchodraftError(f"{label}: {rule}, not {first['input']!r:.60}.", param=name)

    @classmethod
    def of(cls, other: "Settings") -> Self:
        """Take the fields that this class has from settings that have more."""
        return cls().replace(**{name: value for name, value in other.given().items() if name in cls.model_fields})

    @classmethod
    def flags(cls) -> Iterator[tuple[str, Flag]]:
        for name, field in cls.model_fields.items():
            yield from ((name, flag) for flag in field.metadata if isinstance(flag, Flag))

    @classmethod
    def label(cls, name: str) -> str:
        return next((f"{name} ({flag.spellings[0]})" for field, flag in cls.flags() if field == name), name)

    def given(self) -> dict[str, Any]:
        """Return the fields that were set, even to their defaults."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def changed(self) -> dict[str, Any]:
        """Return what differs from the defaults. An identity that is made of this survives new settings."""
        return {name: value for name, value in self if value != type(self).model_fields[name].default}

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields set. The new values are not validated."""
        return self.model_copy(update=changes)

    def with_defaults(self, defaults: Self) -> Self:
        """Fill the fields that are unset here with those that are set in `defaults`."""
        return self.replace(**defaults.given() | self.given())


def _listed(value: Any) -> Any:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _automatic(value: Any) -> Any:
    return None if str(value) in ("auto", "-1") else value


ONE_OR_MORE = BeforeValidator(_listed)
AUTOMATIC = BeforeValidator(_automatic)  # llama.cpp's ways to leave a number to the program


def commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def clamped(lowest: float, highest: float = math.inf) -> Callable[[str], Any]:
    """Make the parser of a flag for which llama.cpp takes a number past a limit to mean that limit."""

    def parse(text: str) -> Any:
        try:
            number = float(text)
        except ValueError:
            return text  # the field's own check words the error
        if number < lowest:
            return lowest
        return highest if number > highest else text

    return parse


def unescaped(text: str) -> str:
    r"""Read \n, \r, \t, \', \", \\ and the bytes \xNN. Any other backslash stays, as in llama.cpp."""

    def character(found: re.Match[bytes]) -> bytes:
        return bytes([int(found["byte"], 16)]) if found["byte"] else _ESCAPES.get(found["letter"], found[0])

    data = text.encode("utf-8", "surrogateescape")
    return re.sub(rb"\\(?:x(?P<byte>[0-9A-Fa-f]{2})|(?P<letter>.))", character, data).decode("utf-8", "surrogateescape")


def json_object(text: str) -> Any:
    """Parse JSON that is given whole, or in a file."""
    whole = text.lstrip().startswith("{")
    try:
        return json.loads(as_utf8(text) if whole else read_nonempty(text))
    except (json.JSONDecodeError, RecursionError) as error:
        raise EchodraftError(f"{'it' if whole else text} is not valid JSON ({error}).") from None
