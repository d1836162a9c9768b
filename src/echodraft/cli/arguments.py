"""The words of a command line, read as flags and their values."""

import re
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from echodraft.cli.llama_flags import PRESETS, llama_flags
from echodraft.config.engine import EngineConfig
from echodraft.config.request import GenerateOptions, RequestParams
from echodraft.config.retrieval import RetrievalConfig
from echodraft.config.server import HubConfig, ServerConfig
from echodraft.config.settings import Flag, Settings, unescaped
from echodraft.util.errors import EchodraftError


def _flags_by_setting(*kinds: type[Settings]) -> dict[str, list[Flag]]:
    flags: dict[str, list[Flag]] = {}
    for kind in kinds:
        for setting, flag in kind.flags():
            flags.setdefault(setting, []).append(flag)
    return flags


def _own_flags() -> dict[str, Flag]:
    by_spelling: dict[str, Flag] = {}
    for flags in (*SERVE_FLAGS.values(), *_flags_by_setting(GenerateOptions).values()):
        for flag in flags:
            by_spelling |= dict.fromkeys(flag.spellings, flag)
    return by_spelling


SERVE_FLAGS = _flags_by_setting(EngineConfig, RequestParams, ServerConfig, RetrievalConfig, HubConfig)
OWN_FLAGS = _own_flags()
FOREIGN_FLAGS = {
    name: flag for flag in llama_flags() for name in (*flag.on, *flag.off)
}  # llama-server's, which we lack
LLAMA_NAMES = {*OWN_FLAGS, *FOREIGN_FLAGS, *PRESETS, "-cnv"}
_SWITCH_VALUES = ("on", "off", "auto", "true", "false", "enabled", "disabled", "0", "1", "-1")
_ON_WITHOUT_VALUE = ("-fa", "--flash-attn")  # a switch in older launch lines
_LONG_FLAG = re.compile(r"--[A-Za-z][\w-]*")


class Argument(NamedTuple):
    """A flag with its value, or any other word."""

    name: str
    value: str | None = None

    def words(self, *, escapes: bool) -> list[str]:
        if self.value is None:
            return [self.name]
        has_escapes = escapes and self.name in OWN_FLAGS and OWN_FLAGS[self.name].escapes
        value = unescaped(self.value) if has_escapes else self.value
        return [f"{self.name}={value}"] if self.name.startswith("--") else [self.name, value]


class CommandLine:
    """The words of a command line that are still to be read."""

    def __init__(self, words: list[str], takes_value: Mapping[str, bool]) -> None:
        self.words = deque(words)
        self.takes_value = takes_value  # for each of the command's own flags

    def next_argument(self) -> Argument:
        return split_word(self.words.popleft())

    def value_of(self, flag: str) -> str:
        """Refuse to take a flag for a value. `--alias $UNSET --api-key=secret` would otherwise start with no key."""
        if not self.words:
            raise EchodraftError(f"{flag} needs a value.")
        following = split_word(self.words[0]).name
        is_known = following in self.takes_value or following in LLAMA_NAMES
        if not is_known and not _LONG_FLAG.fullmatch(following):
            return self.words.popleft()
        shown = following if is_known else "what looks like a flag"  # it may be a secret
        long_name = flag
        if flag in OWN_FLAGS and not flag.startswith("--"):
            long_name = max(OWN_FLAGS[flag].spellings, key=len)
        way_out = f"{long_name}=VALUE" if long_name.startswith("--") else "it after the flag's long name and ="
        raise EchodraftError(
            f"{flag} needs a value, and is followed by {shown}. Is a variable unset? "
            f"If that is the value, write {way_out}."
        )

    def optional_value(self) -> str | None:
        return self.words.popleft() if self.words and self.words[0] in _SWITCH_VALUES else None


def split_word(word: str) -> Argument:
    if not word.startswith("--"):
        return Argument(word)
    name, equals, value = word.partition("=")
    return Argument(name.replace("_", "-"), value if equals else None)


def with_value(argument: Argument, line: CommandLine) -> Argument:
    if argument.value is not None or not line.takes_value[argument.name]:
        return argument
    if argument.name in _ON_WITHOUT_VALUE:
        return Argument(argument.name, line.optional_value() or "on")
    return Argument(argument.name, line.value_of(argument.name))


def last_of(arguments: list[Argument], *names: str) -> str | None:
    """Return whichever of the flags is given last."""
    return next((argument.name for argument in reversed(arguments) if argument.name in names), None)
