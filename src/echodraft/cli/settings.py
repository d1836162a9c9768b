"""Giving a command the flags of a class of settings.

A parameter such as `engine: Annotated[EngineConfig, Flags()]` becomes one option for each of the class's flags, and the
command gets the settings that were given.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import wraps
from typing import Annotated, Any, get_args, get_origin

from typer import Option

from echodraft.config.settings import Flag, Settings
from echodraft.util.errors import EchodraftError

_TRUE = ("1", "true", "on", "enabled", "yes")
_FALSE = ("0", "false", "off", "disabled", "no")


@dataclass(frozen=True)
class Flags:
    only: str = ""  # fields, with spaces between them; by default, all
    without: str = ""
    defaults: Mapping[str, Any] = field(default_factory=dict)  # in place of the class's own
    shown_defaults: Mapping[str, Any] = field(default_factory=dict)  # those that the command fills in itself
    environment: bool = False  # whether variables stand in for flags that are not given

    def of(self, kind: type[Settings]) -> Iterator[tuple[str, Flag]]:
        for name, flag in kind.flags():
            if name not in self.without.split() and (not self.only or name in self.only.split()):
                yield name, flag


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    groups: dict[str, tuple[type[Settings], Flags]] = {}
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        kind, *marks = get_args(parameter.annotation) or [parameter.annotation]
        if marks and isinstance(marks[0], Flags):
            groups[name] = kind, marks[0]
            parameters += [_parameter(_key(flag), kind, each, flag, marks[0]) for each, flag in marks[0].of(kind)]
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @wraps(command)
    def run(**given: Any) -> None:
        settings = {name: _settings(kind, flags, given) for name, (kind, flags) in groups.items()}
        command(**given, **settings)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def is_on(variable: str, *, negatable: bool = True) -> bool | None:
    """Read a switch from the environment as llama.cpp does, where LLAMA_ARG_NO_X turns LLAMA_ARG_X off."""
    if negatable and variable.replace("LLAMA_ARG_", "LLAMA_ARG_NO_") in os.environ:
        return False
    text = os.environ.get(variable)
    return switch_value(text, variable) if text else None


def switch_value(text: str, source: str) -> bool:
    if text.lower() not in (*_TRUE, *_FALSE):
        raise EchodraftError(f"{source} must be on or off, or 1 or 0, not {text!r:.40}.")
    return text.lower() in _TRUE


def _key(flag: Flag) -> str:
    return "setting_" + max(flag.spellings, key=len).strip("-").replace("-", "_")


def _form(kind: type[Settings], name: str) -> type:
    """Tell how a flag is given: as a switch, once with a value, or any number of times."""
    declared = kind.model_fields[name]
    if declared.annotation in (bool, bool | None):
        return bool
    return list if isinstance(declared.default, list) or get_origin(declared.annotation) is dict else str


def _parameter(key: str, kind: type[Settings], name: str, flag: Flag, flags: Flags) -> inspect.Parameter:
    default = {**flags.shown_defaults, **flags.defaults}.get(name, kind.model_fields[name].default)
    shows_default = isinstance(default, str | int | float) and default != "" and not isinstance(default, bool)
    form = _form(kind, name)
    value_name = "N" if isinstance(default, int | float) else "VALUE"
    option = Option(
        *flag.names.split(),
        help=flag.help + (f" Default: {default}." if shows_default else ""),
        metavar=None if form is bool else value_name,
        hidden=not flag.usual,
        show_default=False,
    )
    annotation = Annotated[{bool: bool | None, list: list[str] | None, str: str | None}[form], option]  # type: ignore[valid-type]
    return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _settings(kind: type[Settings], flags: Flags, arguments: dict[str, Any]) -> Settings:
    """Take the flags' values out of `arguments`. A setting whose flag is given is not read from the environment."""
    given: dict[str, Any] = {}
    for name, flag in flags.of(kind):
        value = arguments.pop(_key(flag))
        is_absent = value in (None, []) or (value is False and not flag.off)
        if not is_absent:
            _add(given, kind, name, flag, value, flag.spellings[0])
    from_environment = _from_environment(kind, flags, given) if flags.environment else {}
    return kind.checked(**{**flags.defaults, **from_environment, **given})


def _from_environment(kind: type[Settings], flags: Flags, given: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, flag in flags.of(kind):
        if name in given:
            continue
        is_switch = _form(kind, name) is bool
        for variable in flag.env.split():
            value = is_on(variable, negatable=bool(flag.off)) if is_switch else os.environ.get(variable)
            # An empty variable is as good as none, unless leaving it out would let anyone in.
            if value is not None and (value != "" or name == "api_keys"):
                _add(values, kind, name, flag, value, variable)
                break
    return values


def _add(values: dict[str, Any], kind: type[Settings], name: str, flag: Flag, given: Any, source: str) -> None:
    for text in given if isinstance(given, list) else [given]:
        try:
            value = flag.parse(text) if flag.parse else text
        except (ValueError, ZeroDivisionError) as error:
            raise EchodraftError(f"{source}: {error}") from None
        if isinstance(value, dict) and _form(kind, name) is list:
            value = values.get(name, {}) | value
        elif _form(kind, name) is list:
            value = [*values.get(name, ()), *(value if isinstance(value, list) else [value])]
        values[name] = value
