"""echodraft chat"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from echodraft.cli import options as o
from echodraft.cli.output import printable
from echodraft.cli.settings import Flags
from echodraft.config.request import GenerateOptions
from echodraft.util.errors import EchodraftError
from echodraft.util.progress import logger

if TYPE_CHECKING:
    from rich.console import Console

    from echodraft.engine.runtime import Runtime

_COLOURS = {"context": "green", "history": "blue", "corpus": "yellow", "draft-model": "cyan"}


def chat(
    engine: o.OneAtATime,
    options: Annotated[
        GenerateOptions, Flags(without="prediction", shown_defaults={"temperature": "the model's, or 0"})
    ],
) -> None:
    """Chat in the terminal, with each token coloured by where its guess came from."""
    from rich.console import Console

    console = Console(highlight=False, soft_wrap=True, emoji=False)
    messages: list[dict[str, Any]] = []
    with o.running(engine) as runtime:
        if console.is_terminal:
            console.print(
                "Guessed from [green]this chat[/], [blue]earlier answers[/], [yellow]a corpus[/] or "
                "[cyan]the draft head[/]. Ctrl-C stops an answer, /clear starts again, and Ctrl-D ends."
            )
        for line in filter(str.strip, _questions()):
            if line.strip() in ("/exit", "/quit"):
                break
            if line.strip() == "/clear":
                messages = []
                continue
            with_question = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*with_question, _answer(runtime, with_question, options, console)]
            except EchodraftError as error:
                if not sys.stdin.isatty():
                    raise
                logger.error(f"{error} /clear starts again.")


def _questions() -> Iterator[str]:
    if not sys.stdin.isatty():
        # The locale says nothing of a pipe. A line that is not UTF-8 is refused when its request is made.
        for line in sys.stdin.buffer:
            yield line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
        return
    from prompt_toolkit import PromptSession

    session = PromptSession[str]("> ")
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield session.prompt()


def _answer(runtime: "Runtime", messages: list[Any], options: GenerateOptions, console: "Console") -> dict[str, Any]:
    """Print the answer as it comes, and return as much as was printed, as a message."""
    from rich.console import Console
    from rich.text import Text as Styled

    from echodraft.chat.completion import outcome_of, steps_of
    from echodraft.chat.events import Event, Reasoning, Text
    from echodraft.chat.reply import reply_of
    from echodraft.chat.request import request_for
    from echodraft.engine.handle import Delivery

    # Reasoning is no part of an answer that goes to a file or a pipe.
    reasoning_console = (
        console if console.is_terminal else Console(stderr=True, highlight=False, soft_wrap=True, emoji=False)
    )
    received: list[Event] = []
    handle = None
    in_reasoning = False
    try:
        request = request_for(messages, options.with_defaults(GenerateOptions.of(runtime.model_sampling)))
        handle = runtime.submit(request, delivery=Delivery(stream=True, by_token=True))
        for events in handle:
            received += events
            colour = next((_COLOURS.get(step.source, "") for step in steps_of(events)), "")
            for event in events:
                if isinstance(event, Reasoning):
                    in_reasoning = True
                    reasoning_console.print(Styled(printable(event.text), f"dim {colour}".strip()), end="")
                elif isinstance(event, Text):
                    if in_reasoning:
                        reasoning_console.print("\n")
                    in_reasoning = False
                    console.print(Styled(printable(event.text), colour), end="")
        outcome = outcome_of(received)
        stats = outcome.stats
        cut = ", cut short" if outcome.reason == "length" else ""
        ending = f"{stats.output_tokens} tokens{cut}, {stats.tokens_per_second:.1f} tokens/s, {stats.accepted} guessed"
    except KeyboardInterrupt:
        ending = "Stopped"
    finally:
        if handle:
            handle.cancel()
    console.print()
    logger.info(f"[{ending}]")
    reply = reply_of(received)
    return {"role": "assistant", "content": reply.content, "reasoning_content": reply.reasoning or None}
