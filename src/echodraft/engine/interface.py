"""The Python interface."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import replace
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, TypeVar

from echodraft.chat.completion import Completion
from echodraft.chat.events import Event
from echodraft.chat.request import ChatRequest, Prompt, request_for
from echodraft.chat.results import Chunk, Chunker, Result, parsed_answer, result_of
from echodraft.config.engine import MODEL, EngineConfig
from echodraft.config.request import GenerateOptions
from echodraft.decoding.generation import Stats
from echodraft.engine.handle import Delivery, Handle
from echodraft.engine.runtime import Runtime
from echodraft.util.errors import EchodraftError, naming
from echodraft.util.paths import PathLike
from echodraft.util.progress import warn_once

P = ParamSpec("P")
R = TypeVar("R")
First = TypeVar("First")
_POSITIONAL = ("max_tokens", "temperature", "seed", "stop", "prediction", "draft")  # options after the prompt


def _show_keywords(function: Any, settings: Any) -> None:
    """Make `help`, and completion in notebooks, list each setting in place of `**options`."""
    own = inspect.signature(function)
    first = {name: each for name, each in own.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD}
    rest = [
        inspect.Parameter(
            field.alias or name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.annotation
        )
        for name, field in settings.model_fields.items()
        if name not in first
    ]
    function.__signature__ = own.replace(parameters=[*first.values(), *rest])


def _takes(settings: Callable[P, object]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """Give a function the arguments of a class of settings, for editors and type checkers."""

    def decorate(function: Callable[..., R]) -> Callable[P, R]:
        _show_keywords(function, settings)
        return function

    return decorate


def _then_takes(
    settings: Callable[P, object],
) -> "Callable[[Callable[Concatenate[Engine, First, ...], R]], Callable[Concatenate[Engine, First, P], R]]":
    """The same for a method, after its first argument."""
    decorate: Any = _takes(settings)
    return decorate  # type: ignore[no-any-return]


@_takes(EngineConfig)
def load(model: PathLike = MODEL, n_ctx: int | None = None, **settings: Any) -> "Engine":
    """Load a GGUF file, a model folder or a Hugging Face name. The settings are those of `echodraft serve`.

    >>> engine = echodraft.load("HuggingFaceTB/SmolLM2-360M-Instruct", n_ctx=2048, slots=4)
    """
    from echodraft.engine.loading import load_runtime  # which loads llama.cpp

    runtime = load_runtime(EngineConfig.checked(model=model, n_ctx=n_ctx, **settings))
    if runtime.info.fallback_ops:
        warn_once(runtime.info.summary())
    return Engine(runtime)


class Engine:
    """A loaded model. Get one from `echodraft.load`. Threads and tasks may share it, and then share its passes."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def n_ctx(self) -> int:
        """The most tokens in a prompt and its answer together.

        >>> room = engine.n_ctx - engine.count_tokens("Hello", chat=True)
        """
        return self._runtime.info.n_ctx

    @_then_takes(GenerateOptions)
    def count_tokens(self, prompt: Prompt, **options: Any) -> int:
        """Count the tokens that `generate` would give the model. They need not fit the context.

        >>> engine.count_tokens("Hello", system="Be brief.")
        """
        return len(self._runtime.prompter.counter.encode(request_for(prompt, self._options((), options))).tokens)

    @_then_takes(GenerateOptions)
    def generate(self, prompt: Prompt, *ordered: Any, **options: Any) -> Result:
        """Answer chat messages, or complete a string as it is. With `chat=True`, a string is a user's message.

        >>> engine.generate("What is the capital of France?", chat=True, max_tokens=20).text
        """
        chosen = self._options(ordered, options)
        request = request_for(prompt, chosen)
        return self._result(self._runtime.submit(request).result(), request, chosen)

    @_then_takes(GenerateOptions)
    def stream(self, prompt: Prompt, *ordered: Any, **options: Any) -> Iterator[Chunk]:
        """Like `generate`, but yield a chunk for each pass. Bad arguments raise here, before the first is read.

        >>> for chunk in engine.stream("Count to five.", chat=True, max_tokens=20):
        ...     print(chunk.text, end="")
        """
        chosen = self._options(ordered, options)
        request = request_for(prompt, chosen)

        def chunks(completion: Completion, chunker: Chunker) -> Iterator[Chunk]:
            events: list[Event] = []
            for new_events in self._runtime.submit(completion, delivery=Delivery(stream=True)):
                if chosen.json_schema is not None:
                    events += new_events
                chunk = chunker(new_events)
                if _says_something(chunk):
                    yield chunk
            if chosen.json_schema is not None:
                parsed_answer(events, chosen.json_schema)
            self._explain_silence(request, completion.generation.stats.output_tokens)

        return chunks(self._runtime.prepare(request), Chunker(self._runtime.tokenizer))

    @_then_takes(GenerateOptions)
    def generate_many(self, prompts: Iterable[Prompt], **options: Any) -> list[Result]:
        """Answer prompts in shared passes, and return their results in order.

        A bad prompt raises before any work. One that fails later has its `error`, and the others keep their answers.

        >>> results = engine.generate_many(["Name a rose.", "Name a tree."], chat=True, max_tokens=20)
        """
        if isinstance(prompts, str):
            raise EchodraftError("generate_many takes a list of prompts, and this is one string. Use generate.")
        chosen = self._options((), options)
        requests = []
        for index, prompt in enumerate(prompts):
            with naming(f"prompts[{index}]"):
                request = replace(request_for(prompt, chosen), one_off=True)
                self._runtime.prepare(replace(request, draft=False))
            requests.append(request)
        submitted = (self._submit_one_of_many(request, chosen) for request in requests)
        return [finish() for finish in self._runtime.in_order(submitted)]

    @_then_takes(GenerateOptions)
    async def agenerate(self, prompt: Prompt, **options: Any) -> Result:
        """Like `generate`, for asyncio. Cancelling the task frees its slot.

        >>> result = asyncio.run(engine.agenerate("Name a rose.", chat=True, max_tokens=20))
        """
        chosen = self._options((), options)
        request = request_for(prompt, chosen)
        completion = await asyncio.to_thread(self._runtime.prepare, request)
        return self._result(await self._runtime.submit(completion), request, chosen)

    @_then_takes(GenerateOptions)
    async def astream(self, prompt: Prompt, **options: Any) -> AsyncIterator[Chunk]:
        """Like `stream`, for asyncio. Cancelling the task, or leaving the loop, frees its slot.

        >>> async def show():
        ...     async for chunk in engine.astream("Name a rose.", chat=True, max_tokens=20):
        ...         print(chunk.text, end="")
        >>> asyncio.run(show())
        """
        chosen = self._options((), options)
        request = request_for(prompt, chosen)
        chunker = Chunker(self._runtime.tokenizer)
        completion = await asyncio.to_thread(self._runtime.prepare, request)
        handle = self._runtime.submit(completion, delivery=Delivery(stream=True))
        events: list[Event] = []
        try:
            async for new_events in handle:
                if chosen.json_schema is not None:
                    events += new_events
                chunk = chunker(new_events)
                if _says_something(chunk):
                    yield chunk
        finally:
            handle.cancel()
        if chosen.json_schema is not None:
            parsed_answer(events, chosen.json_schema)
        self._explain_silence(request, completion.generation.stats.output_tokens)

    def close(self) -> None:
        """Free the model, and save the history file and the prompt cache. A `with` block does so at its end.

        >>> engine.close()
        """
        self._runtime.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def _options(self, ordered: tuple[Any, ...], options: dict[str, Any]) -> GenerateOptions:
        named = dict(zip(_POSITIONAL[: len(ordered)], ordered, strict=True))
        return self._runtime.with_model_sampling(GenerateOptions.checked(**named, **options))

    def _result(self, events: list[Event], request: ChatRequest, options: GenerateOptions) -> Result:
        result = result_of(events, self._runtime.tokenizer, options.json_schema)
        self._explain_silence(request, len(result.tokens))
        return result

    def _submit_one_of_many(
        self, request: ChatRequest, options: GenerateOptions
    ) -> tuple[Callable[[], Result], list[Handle]]:
        """Return a function that gives the result, and the handles to wait for first.

        Any exception becomes the result's error, since a caller's validator may raise whatever it likes.
        """
        try:
            handle = self._runtime.submit(request)
        except Exception as error:
            failed = _with_error(Result("", [], "stop", Stats()), error)
            return lambda: failed, []

        def finish() -> Result:
            events = None
            try:
                events = handle.result()
                return self._result(events, request, options)
            except Exception as error:
                if events is None:
                    return _with_error(Result("", [], "stop", handle.ended.result().stats), error)
                return _with_error(result_of(events, self._runtime.tokenizer), error)

        return finish, [handle]

    def _explain_silence(self, request: ChatRequest, output_tokens: int) -> None:
        if not output_tokens and isinstance(request.prompt, str) and self._runtime.tokenizer.chat_template:
            warn_once("The answer is empty, since a string is completed as it is. To ask a question, add chat=True.")


def _with_error(result: Result, error: Exception) -> Result:
    cause = str(error) if isinstance(error, EchodraftError) else f"{type(error).__name__}: {error}"
    return replace(result, error=cause)


def _says_something(chunk: Chunk) -> bool:
    return bool(chunk.text or chunk.tokens or chunk.reasoning or chunk.tool_calls)
