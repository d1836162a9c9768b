"""Reading a command line that may have been written for llama.cpp."""

import os
import re
from collections import deque
from collections.abc import Callable
from typing import Any

from typer import Typer
from typer.core import TyperCommand

from echodraft.cli.llama_flags import PRESETS, LlamaFlag, llama_flags
from echodraft.cli.settings import is_on, with_settings
from echodraft.config.engine import EngineConfig
from echodraft.config.request import GenerateOptions
from echodraft.config.server import HubConfig, ServerConfig
from echodraft.errors import EchodraftError
from echodraft.progress import logger

_OURS = [flag for kind in (EngineConfig, GenerateOptions, ServerConfig, HubConfig) for _, flag in kind.flags()]
_THEIRS = {name: flag for flag in llama_flags() for name in (*flag.on, *flag.off)}
_SWITCH_VALUES = ("on", "off", "auto", "true", "false", "enabled", "disabled", "0", "1", "-1")


class Command(TyperCommand):
    """Refuses llama.cpp's flags by their own names. Left alone, `-fa on` would be read as `-f a on`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: list[Any] = self.get_params(ctx)
        takes_value = {
            name: not getattr(each, "is_flag", False) for each in options for name in (*each.opts, *each.secondary_opts)
        }
        left, kept, foreign = deque(args), [], []
        while left and left[0] != "--":
            name, equals, value = word.partition("=") if (word := left.popleft()).startswith("--") else (word, "", "")
            name = name.replace("_", "-") if name.startswith("--") else name
            if name == "--help-all":
                for option in options:
                    option.hidden = False
                kept.append("--help")
            elif name.startswith("-") and name in takes_value:
                kept += [
                    name + equals + value,
                    *([left.popleft()] if takes_value[name] and left and not equals else []),
                ]
            elif name in _THEIRS or name in PRESETS or name == "-cnv" or any(name in f.spellings for f in _OURS):
                left.extendleft([value] * bool(equals))
                foreign += self._take_foreign(ctx, name, left, kept)
            else:
                kept.append(word)
        rest = super().parse_args(ctx, [*kept, *left])
        self._report(foreign)
        return rest

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if any(getattr(option, "hidden", False) for option in self.params):
            formatter.write_paragraph()
            formatter.write_text("--help-all lists every option.")

    def _take_foreign(self, ctx: Any, name: str, left: deque[str], kept: list[str]) -> list[str]:
        raise EchodraftError(f"{ctx.command_path} does not have llama.cpp's option {name}. --help-all lists its own.")

    def _report(self, foreign: list[str]) -> None:
        pass


class ServeCommand(Command):
    """Takes any of llama-server's flags and variables, and passes over or refuses those that are not ours."""

    def _take_foreign(self, ctx: Any, name: str, left: deque[str], kept: list[str]) -> list[str]:
        if name in PRESETS:
            kept[:0] = PRESETS[name].split()  # first, so that any other flag goes before them
            return []
        if not (flag := _THEIRS.get(name)):
            return super()._take_foreign(ctx, name, left, kept)
        values = []
        for form in flag.values:
            if form != "?" and not left:
                raise EchodraftError(f"{name} needs a value.")
            values += [left.popleft()] if form != "?" or (left and left[0] in _SWITCH_VALUES) else []
        if flag.refused and name in flag.on and not _asks_for_nothing(flag, values):
            raise _refusal(name, flag)
        return [name]

    def _report(self, foreign: list[str]) -> None:
        known = {variable for flag in _OURS for variable in flag.env.split()}
        for flag in filter(lambda each: each.variable, llama_flags()):
            known.add(flag.variable)
            if {*flag.on, *flag.off} & set(foreign):
                continue
            asks = os.environ.get(flag.variable) if flag.values else is_on(flag.variable, negatable=bool(flag.off))
            if flag.refused and asks:
                raise _refusal(flag.variable, flag)
            foreign += [flag.variable] * (asks is not None)
        if foreign:
            logger.info(f"Not needed here, and passed over: {' '.join(dict.fromkeys(foreign))}.")
        for name in sorted(os.environ):
            if name.startswith("LLAMA_ARG_") and not {name, name.replace("_NO_", "_", 1)} & known:
                if re.search("KEY|SSL|CORS|AUTH", name):
                    raise EchodraftError(f"{name} is no variable that this server knows, so it would protect nothing.")
                logger.warning(f"{name} is no variable of llama-server or echodraft, so it is not used.")


def _asks_for_nothing(flag: LlamaFlag, values: list[str]) -> bool:
    return bool(values) and bool(flag.values[0]) and values[0].removesuffix(".0") == flag.values[0]


def _refusal(name: str, flag: LlamaFlag) -> EchodraftError:
    return EchodraftError(f"echodraft does not have llama-server's {name}. {flag.reason}.")


def add_command(app: Typer, command: Callable[..., None], kind: type[Command] = Command) -> None:
    """The list of commands shows the whole first line of each docstring."""
    app.command(cls=kind, short_help=(command.__doc__ or "").partition("\n")[0])(with_settings(command))
