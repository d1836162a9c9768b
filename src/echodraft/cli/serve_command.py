"""Reading what was written for llama-server: its flags, its variables and its config.ini."""

import os
import re
from collections.abc import Mapping
from typing import Any

from echodraft.cli.arguments import FOREIGN_FLAGS, OWN_FLAGS, SERVE_FLAGS, Argument, CommandLine, last_of, with_value
from echodraft.cli.command import Command
from echodraft.cli.llama_config import ConfigEntry, config_entries
from echodraft.cli.llama_flags import PRESETS, LlamaFlag, llama_flags
from echodraft.cli.settings import is_on, switch_value
from echodraft.config.settings import Flag
from echodraft.util.errors import EchodraftError
from echodraft.util.progress import logger

_PROTECTIVE = re.compile("key|ssl|tls|cert|cors|auth", re.IGNORECASE)


class ServeCommand(Command):
    """Takes llama-server's flags, variables and config.ini, and ignores or refuses those that we do not support."""

    def _take_foreign(self, ctx: Any, argument: Argument, line: CommandLine, ignored: list[str]) -> list[Argument]:
        name = argument.name
        if name in PRESETS:
            return _preset(name, line.takes_value)
        if name not in FOREIGN_FLAGS:
            return super()._take_foreign(ctx, argument, line, ignored)
        flag = FOREIGN_FLAGS[name]
        given = 0 if argument.value is None else 1
        for form in flag.values[given:]:
            if form == "?":
                line.optional_value()
            else:
                line.value_of(name)
        _check_supported(flag, name, turns_on=name in flag.on)
        ignored.append(name)
        return []

    def _check_unknown(self, word: str, line: CommandLine) -> None:
        """A value may be joined to its flag only if it is a number, as in `-c512`. Any other such word is a mistake."""
        super()._check_unknown(word, line)
        if re.match(r"-[A-Za-z]", word) and not re.fullmatch(r"-[A-Za-z]-?\d+", word):
            raise EchodraftError(f"There is no option {word.partition('=')[0]!r:.24}. Put a space before a value.")

    def _config_file_arguments(
        self, given: list[Argument], takes_value: Mapping[str, bool], ignored: list[str]
    ) -> list[Argument]:
        if last_of(given, "--no-llama-config", "--help", "-h", "--version"):
            return []
        names = {argument.name for argument in given} | set(ignored)
        by_setting: dict[str, dict[Flag, list[Argument]]] = {}
        presets: list[Argument] = []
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
        configured = presets
        for flags in by_setting.values():
            for arguments in flags.values():
                configured += arguments
        return configured

    def _after_parsing(self, ignored: list[str]) -> None:
        _check_foreign_variables(ignored)
        if ignored:
            logger.info(f"Not needed here, and ignored: {' '.join(dict.fromkeys(ignored))}.")
        _check_unknown_variables()


def _check_foreign_variables(ignored: list[str]) -> None:
    """Refuse llama-server's variables that we do not support, and add the harmless ones to `ignored`."""
    for flag in llama_flags():
        given_as_flag = {*flag.on, *flag.off} & set(ignored)
        if not flag.variable or given_as_flag:
            continue
        value = os.environ.get(flag.variable) if flag.values else is_on(flag.variable, negatable=bool(flag.off))
        if value is not None:
            _check_supported(flag, flag.variable, turns_on=bool(value))
            ignored.append(flag.variable)


def _check_unknown_variables() -> None:
    known = {flag.variable for flag in llama_flags()}
    for own in OWN_FLAGS.values():
        known.update(own.env.split())
    for name in sorted(os.environ):
        if not name.startswith("LLAMA_ARG_") or name in known or name.replace("_NO_", "_", 1) in known:
            continue
        if _PROTECTIVE.search(name):
            raise EchodraftError(f"{name} is no variable that this server knows, so it would protect nothing.")
        logger.warning(f"{name} is no variable of llama-server or echodraft, so it is not used.")


def _preset(name: str, takes_value: Mapping[str, bool]) -> list[Argument]:
    line = CommandLine(PRESETS[name].split(), takes_value)
    arguments = []
    while line.words:
        arguments.append(with_value(line.next_argument(), line))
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
    for setting, flags in SERVE_FLAGS.items():
        for flag in flags:
            if spelling := _spelling_of(key, flag.on, flag.off, flag.env.split()):
                return setting, flag, spelling
    return None


def _is_set(setting: str, given: set[str]) -> bool:
    """Tell whether a flag or a variable sets it, since both take precedence over config.ini."""
    for flag in SERVE_FLAGS[setting]:
        if given & set(flag.spellings):
            return True
        for variable in flag.env.split():
            negated = variable.replace("LLAMA_ARG_", "LLAMA_ARG_NO_")
            if os.environ.get(variable) or (flag.off and negated in os.environ):
                return True
    return False


def _as_arguments(entry: ConfigEntry, flag: Flag, spelling: str, takes_value: Mapping[str, bool]) -> list[Argument]:
    if takes_value[spelling]:
        return [Argument(spelling, entry.value)]
    turns_on = switch_value(entry.value, entry.place) == (spelling in flag.on)
    spellings = flag.on if turns_on else flag.off
    return [Argument(spellings[0])] if spellings else []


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
