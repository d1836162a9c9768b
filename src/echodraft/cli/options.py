"""Options that several commands share, and opening the engine that they describe."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from echodraft import __version__
from echodraft.cli.settings import Flags
from echodraft.config.engine import EngineConfig
from echodraft.config.request import RequestParams
from echodraft.util.errors import EchodraftError
from echodraft.util.progress import logger

if TYPE_CHECKING:
    from echodraft.chat.request import ChatRequest
    from echodraft.engine.runtime import Runtime


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"echodraft {__version__}")
        raise Exit


OneAtATime = Annotated[EngineConfig, Flags(without="slots", defaults={"slots": 1})]
Measured = Annotated[RequestParams, Flags(only="max_tokens temperature seed", defaults={"max_tokens": 128, "seed": 0})]
OptionalModel = Annotated[str | None, Option("-m", "--model", help="A model, to check the tokenizer against.")]
Prompts = Annotated[
    list[Path] | None,
    Option("-f", "--file", help="Your prompts: JSONL, an OpenAI batch file or a folder. Default: built-in ones."),
]
Template = Annotated[
    str | None, Option("-p", "--prompt", help="The prompt for each row of a table, with {Column name} for its cells.")
]
Encoding = Annotated[
    str | None, Option("--encoding", help="The input's encoding, such as cp1251 or gbk. Default: found from its bytes.")
]
Limit = Annotated[int | None, Option(help="Use only this many prompts of each workload.", min=1)]
Output = Annotated[Path, Option("-o", "--output", help="The file to write.")]
Version = Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]


@contextmanager
def running(config: EngineConfig, *, saves: bool = True) -> Iterator["Runtime"]:
    """Load the model, and say how it runs."""
    from echodraft.engine.loading import load_runtime

    if config.exact:  # llama.cpp's tiled products round one way for few rows, and another for many
        os.environ.setdefault("GGML_CPU_TILED_MM", "0")
    with closing(load_runtime(config, saves=saves)) as runtime:
        logger.info(runtime.info.summary())
        if runtime.info.could_learn:
            logger.info("This model has no draft head. `echodraft learn` makes one, so that fresh text comes faster.")
        yield runtime


def promptless(params: RequestParams) -> "ChatRequest":
    """Return a request with the limit and the sampling that a command was given, for its prompts to fill in."""
    from echodraft.chat.request import ChatRequest
    from echodraft.config.sampling import SamplingParams

    if params.max_tokens == 0:
        raise EchodraftError("-n 0 leaves no output to measure.")
    return ChatRequest(max_tokens=params.max_tokens, sampling=SamplingParams.of(params))
