"""The Python interface: a model, a drafter and the loop between them."""

import codecs
import threading
from collections.abc import Iterable, Iterator, Sequence
from types import TracebackType
from typing import TypedDict

from typing_extensions import Unpack

from echodraft.backends.machine import dismiss_workers
from echodraft.backends.opening import Opened, Setup, open_backend
from echodraft.models.tokenizers import open_tokenizer
from echodraft.decoding.calibration import load_costs, save_costs
from echodraft.decoding.completion import Chunk, Completion, Options, Prompt, Prompter, Result
from echodraft.decoding.generation import Step
from echodraft.decoding.loop import Decoder
from echodraft.decoding.noise import DenseNoise, LazyNoise
from echodraft.decoding.sampling import Sampling
from echodraft.defaults import LONGEST_DRAFT, MODEL, N_CTX, longest_draft
from echodraft.drafting.drafter import Drafter
from echodraft.drafting.planner import Planner
from echodraft.errors import EchodraftError
from echodraft.files import PathLike
from echodraft.progress import say_once
from echodraft.tokenizer import Tokenizer


class SamplingKeywords(TypedDict, total=False):
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float


def load(
    model: PathLike = MODEL,
    n_ctx: int = N_CTX,
    threads: int | None = None,
    exact: bool = False,
    static: PathLike | None = None,
    dynamic: PathLike | None = None,
    *,
    backend: str = "llama.cpp",
    gpu_layers: int = -1,
    kernels: str = "auto",
) -> "Engine":
    """Load a GGUF file, a model folder or a Hugging Face name.

    `kernels` is "auto" for our own on the CPU, under which drafting cannot change a single token, or "stock" for
    llama.cpp's. `exact` finds settings that give the same promise where ours do not. `static` and `dynamic` are cache
    files.
    """
    setup = Setup(model, backend, n_ctx, threads, gpu_layers, exact=exact, kernels=kernels)
    runtime = Runtime.open(setup, static=static, dynamic=dynamic)
    if runtime.opened.backend.uncovered:
        say_once(runtime.opened.summary())
    return Engine(runtime)


class Runtime:
    """A loaded model's parts, for the commands and the server. `Engine` is its public face."""

    def __init__(self, opened: Opened, tokenizer: Tokenizer, drafter: Drafter, longest: int = LONGEST_DRAFT) -> None:
        backend = opened.backend
        planner = Planner(load_costs(backend, tokenizer.size), longest, rewinds=backend.rewinds)
        self.tokenizer = tokenizer
        self.drafter = drafter
        self.opened = opened
        self.decoder = Decoder(backend, planner, tokenizer.size, opened.exact_rows)
        self.prompter = Prompter(tokenizer, backend.n_ctx, LazyNoise if opened.own_kernels else DenseNoise)
        self._lock = threading.RLock()
        self._closed = False
        dismiss_workers()  # here and after each request, since the next may come on another thread

    @classmethod
    def open(
        cls,
        setup: Setup,
        *,
        static: PathLike | None = None,
        dynamic: PathLike | None = None,
        rule: str = "mixer",
        longest: int | None = None,
        saves: bool = True,
    ) -> "Runtime":
        tokenizer = open_tokenizer(setup.model, setup.backend, alone=False)
        drafter = Drafter(static=static, dynamic=dynamic, rule=rule, _tokenizer=tokenizer, _saves=saves)
        return cls(open_backend(setup, tokenizer.size), tokenizer, drafter, longest_draft(rule, longest))

    def run(self, completion: Completion) -> Iterator[tuple[str, list[Step]]]:
        """Decode one completion, and yield what each pass adds."""
        generation = completion.generation
        try:
            while not generation.done:
                with self._lock:
                    if self._closed:
                        raise EchodraftError("This engine is closed. Load the model again.")
                    if generation not in self.decoder.running:
                        for paused in self.decoder.running:  # a stream left half read; it can still resume later
                            self.decoder.release(paused)
                        self.decoder.admit(generation)
                    self.decoder.step()
                    if generation.error:
                        raise generation.error
                    if generation.done:
                        generation.finish_drafting()
                text, steps = completion.take()
                if text or steps:
                    yield text, steps
        finally:
            with self._lock:
                self.decoder.release(generation)
            dismiss_workers()

    def complete(self, completion: Completion) -> Result:
        with self._lock:  # threads take turns by request and not by pass, which would evict each other's KV cache
            for _ in self.run(completion):
                pass
        return completion.result()

    def spans(self, steps: Iterable[Step]) -> Iterator[tuple[str, str]]:
        """Yield each token's text and source. A character that spans tokens goes with the last of them."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return ((decoder.decode(self.tokenizer.pieces[step.token]), step.source) for step in steps)

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                save_costs(self.decoder.planner.costs, self.decoder.backend)
                self.decoder.backend.close()
                self.drafter.save()


class Engine:
    """A loaded model. Get one from `echodraft.load`. Threads may share it, and take turns."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = 256,
        temperature: float = 0.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = (),
        prediction: str | Sequence[int] | None = None,
        draft: bool = True,
        **sampling: Unpack[SamplingKeywords],
    ) -> Result:
        """Complete a string as it is, or answer chat messages through the model's template."""
        options = _options(max_tokens, temperature, seed, stop, prediction, sampling)
        return self._runtime.complete(self._prepare(prompt, options, draft))

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int | None = 256,
        temperature: float = 0.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = (),
        prediction: str | Sequence[int] | None = None,
        draft: bool = True,
        **sampling: Unpack[SamplingKeywords],
    ) -> Iterator[Chunk]:
        """Like `generate`, but yield a chunk for each pass. Bad arguments raise here, before the first is read."""
        options = _options(max_tokens, temperature, seed, stop, prediction, sampling)
        passes = self._runtime.run(self._prepare(prompt, options, draft))
        return (Chunk(text, [step.token for step in steps]) for text, steps in passes)

    def close(self) -> None:
        """Free the model and save the dynamic cache."""
        self._runtime.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def _prepare(self, prompt: Prompt, options: Options, draft: bool) -> Completion:
        return self._runtime.prompter.prepare(prompt, options, self._runtime.drafter if draft else None)


def _options(
    max_tokens: int | None,
    temperature: float,
    seed: int | None,
    stop: str | Sequence[str] | None,
    prediction: str | Sequence[int] | None,
    keywords: SamplingKeywords,
) -> Options:
    if unknown := keywords.keys() - SamplingKeywords.__annotations__.keys():
        raise TypeError(f"Unknown option {min(unknown)!r}.")
    stops = [stop] if isinstance(stop, str) else stop or ()
    return Options(max_tokens, Sampling(temperature, seed, **keywords), stops, prediction)
