"""Write docs/settings.md from the declarations of the settings, and from the table of llama-server's other flags."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from echodraft.cli.llama_flags import PRESETS, llama_flags
from echodraft.config.engine import EngineConfig
from echodraft.config.request import GenerateOptions
from echodraft.config.retrieval import RetrievalConfig
from echodraft.config.server import HubConfig, ServerConfig
from echodraft.config.settings import Flag, Settings

PAGE = Path(__file__).resolve().parent.parent / "docs/settings.md"
OPENING = """# Settings

`scripts/settings_page.py` writes this page from the code. A request goes before a flag, a flag before a variable, a
variable before llama.cpp's `config.ini`, and that before the model's file. Only `serve` reads `config.ini` and the
variables, in which `…` stands for `LLAMA_ARG_`."""


def code(*words: str) -> str:
    return f"`{' '.join(words).replace('LLAMA_ARG_', '…')}`"


def rows(kind: type[Settings], *, in_python: bool) -> Iterator[str]:
    for name, field in kind.model_fields.items():
        has_plain_default = isinstance(field.default, str | int | float) and field.default != ""
        default = f" Default: {code(str(field.default))}." if has_plain_default else ""
        keyword = f" {code(field.alias or name)} |" if in_python else ""
        flags = [each for each in field.metadata if isinstance(each, Flag)]
        if not flags:
            yield f"| |{keyword} {field.description}{default} |"
        for flag in flags:
            help_text = flag.help.replace("<", "&lt;")
            if flag is flags[0] and "Default" not in flag.help:
                help_text += default
            yield f"| {code(flag.names, *flag.env.split())} |{keyword} {help_text} |"


def other_flag_rows(*, refused: bool) -> Iterator[str]:
    listed = [flag for flag in llama_flags() if bool(flag.refused) == refused]
    for reason, flags in groupby(listed, lambda flag: flag.reason):
        names = [max(flag.off if flag.refused == "off" else flag.on, key=len) for flag in flags]
        yield f"| {reason} | {code(*names)} |"


def page() -> str:
    with_python = "| Flags and variables | Python | |\n|---|---|---|"
    parts = [
        [OPENING],
        ["## The engine\n", with_python, *rows(EngineConfig, in_python=True)],
        ["## A request\n", with_python, *rows(GenerateOptions, in_python=True)],
        [
            "## The server\n\n| Flags and variables | |\n|---|---|",
            *rows(ServerConfig, in_python=False),
            *rows(RetrievalConfig, in_python=False),
            *rows(HubConfig, in_python=False),
        ],
        [
            "## llama-server's other flags\n",
            f"Their other spellings and their variables are treated alike. These presets work: {code(*PRESETS)}.",
        ],
        ["| Accepted and ignored, since | |\n|---|---|", *other_flag_rows(refused=False)],
        ["| Refused | |\n|---|---|", *other_flag_rows(refused=True)],
    ]
    return "\n\n".join(map("\n".join, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
