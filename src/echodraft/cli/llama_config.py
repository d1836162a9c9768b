"""llama.cpp's config.ini, which holds flags for all of its programs, and may hold a server's keys."""

import configparser
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from echodraft.util.errors import EchodraftError
from echodraft.util.progress import logger
from echodraft.util.reading import read_text

_USED_SECTIONS = ("*", "default")  # "default" takes precedence, and also has the lines above any header


class ConfigEntry(NamedTuple):
    key: str  # with its section before it, if that is one that llama.cpp does not use
    value: str
    file: Path

    @property
    def place(self) -> str:
        return f"{self.key} in {self.file}"


def config_files() -> list[Path]:
    """Return where llama.cpp looks: the machine's file, and then the user's."""
    if sys.platform == "win32":
        folders = [os.environ.get("PROGRAMDATA"), os.environ.get("APPDATA")]
    else:
        home_config = os.path.expanduser("~/.config")  # noqa: PTH111  # Path's raises for a user who has no home
        folders = ["/etc", os.environ.get("XDG_CONFIG_HOME") or home_config]
    return [Path(folder, "llama.cpp", "config.ini") for folder in folders if folder]


def config_entries() -> Iterator[ConfigEntry]:
    """A later entry replaces an earlier one."""
    for file in filter(os.path.lexists, config_files()):
        logger.info(f"Reading llama.cpp's settings in {file}. --no-llama-config skips them.")
        parser = _parsed(file)
        for section in sorted(parser.sections(), key=lambda name: name != "*"):
            for key, value in parser.items(section):
                if key != "version":
                    yield ConfigEntry(key if section in _USED_SECTIONS else f"[{section}] {key}", value, file)


def _parsed(file: Path) -> configparser.ConfigParser:
    parser = configparser.ConfigParser(delimiters="=", interpolation=None, strict=False, default_section="")
    parser.optionxform = str  # type: ignore[method-assign, assignment]  # -c and -C are different flags
    # To llama.cpp a comment may begin anywhere, and indenting continues no value.
    lines = [re.sub(r"[;#].*", "", line).strip() for line in re.split(r"\r\n?|\n", read_text(file))]
    try:
        parser.read_file(["[default]", *lines])
    except configparser.ParsingError as error:  # its message quotes the line, which may hold a key
        raise EchodraftError(f"{file}, line {error.errors[0][0] - 1}: it must be KEY = VALUE.") from None
    return parser
