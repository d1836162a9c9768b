"""The Python interface."""

from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import TypedDict

from typing_extensions import Unpack

from echodraft.backends.opening import Setup
from echodraft.chat.completion import Chunk, Result, chunk_of, result_of
from echodraft.chat.request import ChatRequest, Prompt
from echodraft.config.sampling import SamplingParams
from echodraft.decoding.prompt_cache import CacheSettings
from echodraft.defaults import CACHE_DIR_MIB, MODEL
from echodraft.files import PathLike
from echodraft.progress import warn_once
from echodraft.runtime import Runtime


class SamplingKeywords(TypedDict, total=False):
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float


def load(
    model: PathLike = MODEL,
    n_ctx: int | None = None,
    threads: int | None = None,
    exact: bool = False,
    static: PathLike | None = None,
    dynamic: PathLike | None = None,
    *,
    backend: str = "llama.cpp",
    gpu_layers: int = -1,
    kernels: str = "auto",
    draft_model: PathLike | None = None,
    head: bool = True,
    general_corpus: bool = True,
    cache_ram: int | None = None,
    cache_dir: PathLike | None = None,
    cache_dir_size: int = CACHE_DIR_MIB,
) -> "Engine":
    """Load a GGUF file, a model folder or a Hugging Face name.

    `n_ctx` is 8,192 tokens unless the model was trained for fewer; 0 is all that it was trained for.
    `kernels` is "auto" for our own on the CPU, under which drafting cannot change a single token, or "stock" for
    llama.cpp's. `exact` finds settings that give the same promise where ours do not. `static` and `dynamic` are cache
    files. The model's own draft `head` guesses where lookup cannot. `draft_model` takes its place: a head's file, or a
    small model with the same vocabulary. Prompts that were read are kept in up to `cache_ram` MiB and, if there is a
    `cache_dir`, in `cache_dir_size` MiB there for later runs.
    """
    setup = Setup(model, backend, n_ctx, threads, gpu_layers, exact=exact, kernels=kernels, head=bool(head))
    cache = CacheSettings(cache_ram, cache_dir, cache_dir_size)
    runtime = Runtime.open(
        setup, static=static, dynamic=dynamic, general=general_corpus, draft_model=draft_model, cache=cache
    )
    if runtime.opened.backend.uncovered:
        warn_once(runtime.opened.summary())
    return Engine(runtime)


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
        request = _request(prompt, max_tokens, temperature, seed, stop, prediction, draft, sampling)
        return result_of(self._runtime.complete(self._runtime.prepare(request)))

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
        request = _request(prompt, max_tokens, temperature, seed, stop, prediction, draft, sampling)
        passes = self._runtime.stream(self._runtime.prepare(request))
        return (chunk for chunk in map(chunk_of, passes) if chunk.text or chunk.tokens)

    def close(self) -> None:
        """Free the model and save the dynamic cache and any prompts."""
        self._runtime.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self.close()


def _request(
    prompt: Prompt,
    max_tokens: int | None,
    temperature: float,
    seed: int | None,
    stop: str | Sequence[str] | None,
    prediction: str | Sequence[int] | None,
    draft: bool,
    keywords: SamplingKeywords,
) -> ChatRequest:
    if unknown := keywords.keys() - SamplingKeywords.__annotations__.keys():
        raise TypeError(f"Unknown option {min(unknown)!r}.")
    stops = [stop] if isinstance(stop, str) else stop or ()
    return ChatRequest(
        prompt,
        max_tokens,
        SamplingParams.checked(temperature=temperature, seed=seed, **keywords),
        stops,
        prediction,
        draft,
    )
