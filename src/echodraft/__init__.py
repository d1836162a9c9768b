"""Make a local language model generate faster whenever its output repeats text it has seen."""

from importlib import import_module
from typing import TYPE_CHECKING

from echodraft.errors import EchodraftError

if TYPE_CHECKING:
    from echodraft.chat.reply import ReplyParser
    from echodraft.chat.results import Chunk, Result
    from echodraft.decoding.generation import Stats
    from echodraft.drafter import Drafter, Request
    from echodraft.engine import Engine, load

__version__ = "0.1.0"
__all__ = ["Chunk", "Drafter", "EchodraftError", "Engine", "ReplyParser", "Request", "Result", "Stats", "load"]

# Imported on first use, so that the command line starts without numpy.
_HOMES = {
    "Chunk": "chat.results",
    "Drafter": "drafter",
    "Engine": "engine",
    "ReplyParser": "chat.reply",
    "Request": "drafter",
    "Result": "chat.results",
    "Stats": "decoding.generation",
    "load": "engine",
}

if not TYPE_CHECKING:  # a type checker would take every misspelt name for valid

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'echodraft' has no attribute {name!r}")
        return getattr(import_module(f"echodraft.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
