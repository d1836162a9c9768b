"""Make a local language model generate faster whenever its output repeats text it has seen."""

from importlib import import_module
from typing import TYPE_CHECKING

from echodraft.util.errors import EchodraftError

if TYPE_CHECKING:
    from echodraft.chat.events import CallArguments, CallEnd, CallStart, Reasoning, Text, ToolCall
    from echodraft.chat.reply import ReplyParser
    from echodraft.chat.results import Chunk, Logprob, Result
    from echodraft.decoding.generation import Stats
    from echodraft.engine.drafter import Drafter, Request
    from echodraft.engine.embedder import Embedder, load_embedder
    from echodraft.engine.interface import Engine, load

__version__ = "0.2.0"
__all__ = [
    "CallArguments",
    "CallEnd",
    "CallStart",
    "Chunk",
    "Drafter",
    "EchodraftError",
    "Embedder",
    "Engine",
    "Logprob",
    "Reasoning",
    "ReplyParser",
    "Request",
    "Result",
    "Stats",
    "Text",
    "ToolCall",
    "load",
    "load_embedder",
]

# Imported on first use, so that the command line starts without numpy.
_HOMES = {
    "CallArguments": "chat.events",
    "CallEnd": "chat.events",
    "CallStart": "chat.events",
    "Chunk": "chat.results",
    "Drafter": "engine.drafter",
    "Embedder": "engine.embedder",
    "Engine": "engine.interface",
    "Logprob": "chat.results",
    "Reasoning": "chat.events",
    "ReplyParser": "chat.reply",
    "Request": "engine.drafter",
    "Result": "chat.results",
    "Stats": "decoding.generation",
    "Text": "chat.events",
    "ToolCall": "chat.events",
    "load": "engine.interface",
    "load_embedder": "engine.embedder",
}

if not TYPE_CHECKING:  # a type checker would take every misspelt name for valid

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'echodraft' has no attribute {name!r}")
        return getattr(import_module(f"echodraft.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
