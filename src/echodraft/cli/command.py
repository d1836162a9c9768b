"""Reading a command line that may have been written for llama.cpp."""

import os
import re
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from typer import Typer
from typer.core import TyperCommand

from echodraft.cli.llama_config import ConfigEntry, config_entries
from echodraft.cli.llama_flags import PRESETS, LlamaFlag, llama_flags
from echodraft.cli.settings import is_on, switch_value, with_settings
from echodraft.config.engine import EngineConfig
from echodraft.config.request import GenerateOptions, RequestParams
from echodraft.config.server import HubConfig, ServerConfig
from echodraft.config.settings import Flag, Settings, unescaped
from echodraft.errors import EchodraftError
from echodraft.progress import logger


def _flags_by_setting(*kinds: type[Settings]) -> dict[str, list[Flag]]:
    flags: dict[str, list[Flag]] = {}
    for kind in kinds:
        for setting, flag in kind.flags():
            flags.setdefault(setting, []).append(flag)
    return flags


_SERVED = _flags_by_setting(EngineConfig, RequestParams, ServerConfig, HubConfig)
_OURS = {
    name: flag
    for flags in (*_SERVED.values(), *_flags_by_setting(GenerateOptions).values())
    for flag in flags
    for name in flag.spellings
}
_THEIRS = {name: flag for flag in llama_flags() for name in (*flag.on, *flag.off)}
_LLAMA_NAMES = {*_OURS, *_THEIRS, *PRESETS, "-cnv"}
_SWITCH_VALUES = ("on", "off", "auto", "true", "false", "enabled", "disabled", "0", "1", "-1")
_ON_WITHOUT_VALUE = ("-fa", "--flash-attn")  # a switch in older launch lines
_LONG_FLAG = re.compile(r"--[A-Za-z][\w-]*")
_PROTECTIVE = re.compile("key|ssl|tls|cert|cors|auth", re.IGNORECASE)


class _Argument(NamedTuple):
    """A flag with its value, or any other word."""

    name: str
    value: str | None = None

    def words(self, *, escapes: bool) -> list[str]:
        if self.value is None:
            return [self.name]
        has_escapes = escapes and self.name in _OURS and _OURS[self.name].escapes
        value = unescaped(self.value) if has_escapes else self.value
        return [f"{self.name}={value}"] if self.name.startswith("--") else [self.name, value]


class _Line:
    """The words of a command line that are still to be read."""

    def __init__(self, words: list[str], takes_value: Mapping[str, bool]) -> None:
        self.words = deque(words)
        self.takes_value = takes_value  # for each of the command's own flags

    def next_argument(self) -> _Argument:
        return _split(self.words.popleft())

    def value_of(self, flag: str) -> str:
        """Refuse to take a flag for a value. `--alias $UNSET --api-key=secret` would otherwise start with no key."""
        if not self.words:
            raise EchodraftError(f"{flag} needs a value.")
        following = _split(self.words[0]).name
        is_known = following in self.takes_value or following in _LLAMA_NAMES
        if is_known or _LONG_FLAG.fullmatch(following):
            shown = following if is_known else "what looks like a flag"  # it may be a secret
            long_name = max(_OURS[flag].spellings, key=len) if flag in _OURS and not flag.startswith("--") else flag
            way_out = f"{long_name}=VALUE" if long_name.startswith("--") else "it after the flag's long name and ="
            raise EchodraftError(
                f"{flag} needs a value, and is followed by {shown}. Is a variable unset? "
                f"If that is the value, write {way_out}."
            )
        return self.words.popleft()

    def optional_value(self) -> str | None:
        return self.words.popleft() if self.words and self.words[0] in _SWITCH_VALUES else None


def _split(word: str) -> _Argument:
    if not word.startswith("--"):
        return _Argument(word)
    name, equals, value = word.partition("=")
    return _Argument(name.replace("_", "-"), value if equals else None)


class Command(TyperCommand):
    """Refuses llama.cpp's flags by their own names. Left alone, `-fa on` would be read as `-f a on`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: list[Any] = self.get_params(ctx)
        takes_value = {
            name: not getattr(option, "is_flag", False)
            for option in options
            for name in (*option.opts, *option.secondary_opts)
            if name.startswith("-")
        }
        line = _Line(args, takes_value)
        arguments: list[_Argument] = []
        ignored: list[str] = []
        while line.words and line.words[0] != "--":
            word = line.words[0]
            argument = line.next_argument()
            if argument.name == "--help-all":
                for option in options:
                    option.hidden = False
                arguments.append(_Argument("--help"))
            elif argument.name in takes_value:
                arguments.append(_with_value(argument, line))
            elif argument.name in _LLAMA_NAMES:
                arguments[:0] = self._take_foreign(ctx, argument, line, ignored)
            else:
                self._check_unknown(word, line)
                arguments.append(_Argument(word))
        arguments[:0] = self._configured(arguments, takes_value, ignored)
        escapes = _last_of(arguments, "-e", "--escape", "--no-escape") != "--no-escape"
        words = [word for argument in arguments for word in argument.words(escapes=escapes)]
        rest = super().parse_args(ctx, [*words, *line.words])
        self._report(ignored)
        return rest

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if any(getattr(option, "hidden", False) for option in self.params):
            formatter.write_paragraph()
            formatter.write_text("--help-all lists every option.")

    def _take_foreign(self, ctx: Any, argument: _Argument, line: _Line, ignored: list[str]) -> list[_Argument]:
        """Return what a flag of llama.cpp stands for. Any flag that is given takes precedence over that."""
        raise EchodraftError(
            f"{ctx.command_path} does not have llama.cpp's option {argument.name}. --help-all lists its own."
        )

    def _check_unknown(self, word: str, line: _Line) -> None:
        """The parser reads `-api-key=secret` as `-a pi-key=secret`."""
        name = _split(f"-{word}").name
        if word.startswith("-") and name in line.takes_value:
            raise EchodraftError(f"{name} begins with two dashes.")

    def _configured(
        self, given: list[_Argument], takes_value: Mapping[str, bool], ignored: list[str]
    ) -> list[_Argument]:
        """Return the arguments that files of settings add to those that are given."""
        return []

    def _report(self, ignored: list[str]) -> None:
        pass


def _with_value(argument: _Argument, line: _Line) -> _Argument:
    if argument.value is not None or not line.takes_value[argument.name]:
        return argument
    if argument.name in _ON_WITHOUT_VALUE:
        return _Argument(argument.name, line.optional_value() or "on")
    return _Argument(argument.name, line.value_of(argument.name))


def _last_of(arguments: list[_Argument], *names: str) -> str | None:
    return next((argument.name for argument in reversed(arguments) if argument.name in names), None)


class ServeCommand(Command):
    """Takes llama-server's flags, variables and config.ini, and ignores or refuses what is no setting of ours."""

    def _take_foreign(self, ctx: Any, argument: _Argument, line: _Line, ignored: list[str]) -> list[_Argument]:
        name = argument.name
        if name in PRESETS:
            return _preset(name, line.takes_value)
        if name not in _THEIRS:
            return super()._take_foreign(ctx, argument, line, ignored)
        flag = _THEIRS[name]
        given = 0 if argument.value is None else 1
        for form in flag.values[given:]:
            if form == "?":
                line.optional_value()
            else:
                line.value_of(name)
        _check_supported(flag, name, turns_on=name in flag.on)
        ignored.append(name)
        return []

    def _check_unknown(self, word: str, line: _Line) -> None:
        """A value may be joined to its flag only if it is a number, as in `-c512`. Any other such word is a mistake."""
        super()._check_unknown(word, line)
        if re.match(r"-[A-Za-z]", word) and not re.fullmatch(r"-[A-Za-z]-?\d+", word):
            raise EchodraftError(f"There is no option {word.partition('=')[0]!r:.24}. Put a space before a value.")

    def _configured(
        self, given: list[_Argument], takes_value: Mapping[str, bool], ignored: list[str]
    ) -> list[_Argument]:
        if _last_of(given, "--no-llama-config", "--help", "-h", "--version"):
            return []
        names = {argument.name for argument in given} | set(ignored)
        by_setting: dict[str, dict[Flag, list[_Argument]]] = {}
        presets: list[_Argument] = []
        for entry in config_entries():
            if found := _our_flag(entry.key):
                setting, flag, spelling = found
                if not _is_set(setting, names):
                    by_setting.setdefault(setting, {})[flag] = _as_arguments(entry, flag, spelling, takes_value)
            elif f"--{entry.key}" in PRESETS:
                if switch_value(entry.value, entry.place):
                    presets += _preset(f"--{entry.key}", takes_value)
            elif _check_foreign_entry(entry, names):
                ignored.append(entry.key)
        return presets + [each for flags in by_setting.values() for arguments in flags.values() for each in arguments]

    def _report(self, ignored: list[str]) -> None:
        known = {variable for flag in _OURS.values() for variable in flag.env.split()}
        for flag in filter(lambda each: each.variable, llama_flags()):
            known.add(flag.variable)
            if {*flag.on, *flag.off} & set(ignored):
                continue
            value = os.environ.get(flag.variable) if flag.values else is_on(flag.variable, negatable=bool(flag.off))
            if value is not None:
                _check_supported(flag, flag.variable, turns_on=bool(value))
                ignored.append(flag.variable)
        if ignored:
            logger.info(f"Not needed here, and passed over: {' '.join(dict.fromkeys(ignored))}.")
        for name in sorted(os.environ):
            if name.startswith("LLAMA_ARG_") and not {name, name.replace("_NO_", "_", 1)} & known:
                if _PROTECTIVE.search(name):
                    raise EchodraftError(f"{name} is no variable that this server knows, so it would protect nothing.")
                logger.warning(f"{name} is no variable of llama-server or echodraft, so it is not used.")


def _preset(name: str, takes_value: Mapping[str, bool]) -> list[_Argument]:
    line, arguments = _Line(PRESETS[name].split(), takes_value), []
    while line.words:
        arguments.append(_with_value(line.next_argument(), line))
    return arguments


def _check_supported(flag: LlamaFlag, source: str, *, turns_on: bool) -> None:
    if flag.refused == ("on" if turns_on else "off"):
        raise EchodraftError(f"echodraft does not have llama-server's {source}. {flag.reason}.")


def _spelling_of(key: str, on: list[str], off: list[str], variables: list[str]) -> str | None:
    """A key of config.ini is a flag without its dashes, or the flag's variable."""
    if key in variables:
        return on[0]
    if off and key.replace("_NO_", "_", 1) in variables:
        return off[0]
    return next((name for name in (*on, *off) if name.lstrip("-") == key.replace("_", "-")), None)


def _our_flag(key: str) -> tuple[str, Flag, str] | None:
    for setting, flags in _SERVED.items():
        for flag in flags:
            if spelling := _spelling_of(key, flag.on, flag.off, flag.env.split()):
                return setting, flag, spelling
    return None


def _is_set(setting: str, given: set[str]) -> bool:
    """Tell whether a flag or a variable sets it, since both take precedence over config.ini."""
    for flag in _SERVED[setting]:
        if given & set(flag.spellings):
            return True
        for variable in flag.env.split():
            negated = variable.replace("LLAMA_ARG_", "LLAMA_ARG_NO_")
            if os.environ.get(variable) or (flag.off and negated in os.environ):
                return True
    return False


def _as_arguments(entry: ConfigEntry, flag: Flag, spelling: str, takes_value: Mapping[str, bool]) -> list[_Argument]:
    if takes_value[spelling]:
        return [_Argument(spelling, entry.value)]
    turns_on = switch_value(entry.value, entry.place) == (spelling in flag.on)
    return [_Argument(name) for name in (flag.on if turns_on else flag.off)[:1]]


def _check_foreign_entry(entry: ConfigEntry, given: set[str]) -> bool:
    """Refuse a key that asks for what we lack. Returns whether it is a key of llama-server."""
    for flag in llama_flags():
        if spelling := _spelling_of(entry.key, flag.on, flag.off, [flag.variable]):
            if not given & {*flag.on, *flag.off}:
                turns_on = bool(flag.values) or switch_value(entry.value, entry.place) == (spelling in flag.on)
                _check_supported(flag, entry.place, turns_on=turns_on)
            return True
    if _PROTECTIVE.search(entry.key):
        raise EchodraftError(f"{entry.place} is no setting that this server reads, so it would protect nothing.")
    logger.warning(f"{entry.place} is no setting that this server reads.")  # all of llama.cpp's programs share the file
    return False


def add_command(app: Typer, command: Callable[..., None], kind: type[Command] = Command) -> None:
    """The list of commands shows the whole first line of each docstring."""
    app.command(cls=kind, short_help=(command.__doc__ or "").partition("\n")[0])(with_settings(command))
