"""Embedding and ranking texts."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from echodraft.config.engine import EngineConfig
from echodraft.config.retrieval import EMBEDDING_MODEL, EUCLIDEAN, Pooling, PoolingConfig
from echodraft.util.errors import Closed, EchodraftError
from echodraft.util.paths import PathLike

if TYPE_CHECKING:
    from echodraft.backends.llama.encoder import EncoderInput

Vectors = NDArray[np.float32]
_INT16_RANGE = 32760  # llama-server's
_TRIAL_CONTEXT = 16


def load_embedder(model: PathLike = EMBEDDING_MODEL, *, pooling: Pooling | None = None, **settings: Any) -> "Embedder":
    """Load a model that embeds texts, or one that ranks them. Of `load`'s settings, it uses those such as `threads`.

    >>> vectors = echodraft.load_embedder("sentence-transformers/all-MiniLM-L6-v2").embed(["Hello"])
    """
    config = EngineConfig.checked(model=model, **settings)
    return Embedder(EncoderRuntime(config, PoolingConfig.checked(pooling=pooling).pooling))


class EncoderRuntime:
    """A loaded encoder, as the Python interface, the server and `batch` all use it. Threads may share it."""

    def __init__(self, config: EngineConfig, pooling: Pooling | None = None) -> None:
        # These load llama.cpp.
        from echodraft.backends.llama.encoder import Encoder
        from echodraft.backends.llama.encoder_tokenizer import EncoderTokenizer
        from echodraft.engine.encoder_inputs import EncoderInputs
        from echodraft.models.finding import find_gguf

        if config.backend != "llama.cpp":
            raise EchodraftError("Embedding and ranking need the llama.cpp back end.")
        self.config, self.name = config, config.model_name
        on_disk = config.replace(model=find_gguf(config.model))
        _try_encoder(on_disk, pooling)
        self.tokenizer = EncoderTokenizer(Path(on_disk.model), config.override_kv)
        self._encoder = encoder = Encoder(on_disk, pooling)
        self.pooling, self.dimensions, self.n_ctx = encoder.pooling, encoder.dimensions, encoder.longest_text
        self.inputs = EncoderInputs(self.tokenizer, self.n_ctx)
        self._lock = threading.Lock()
        self._closed = False

    def summary(self) -> str:
        work = "Ranking with" if self.pooling == "rank" else f"Embedding in {self.dimensions:,} dimensions with"
        promise = " On a GPU, its batch can change a text's rounding." if self._encoder.model.on_gpu else ""
        return f"{work} {self.name}, up to {self.n_ctx:,} tokens a text.{promise}"

    def check_can_embed(self) -> None:
        if self.pooling == "rank":
            raise EchodraftError(f"{self.name} is a reranker: it scores a query with a document, and makes no vectors.")

    def check_can_rank(self) -> None:
        if self.pooling != "rank":
            raise EchodraftError(f"{self.name} makes vectors, and cannot rank. Give a reranker (a cross-encoder).")

    def passes(self, inputs: "Iterable[EncoderInput]") -> "Iterator[list[EncoderInput]]":
        """Group the inputs, in their order."""
        group: list[EncoderInput] = []
        rows = 0
        for each in inputs:
            is_full = len(group) == self._encoder.most_texts or rows + len(each.tokens) > self._encoder.usual_rows
            if group and is_full:
                yield group
                group, rows = [], 0
            group.append(each)
            rows += len(each.tokens)
        if group:
            yield group

    def run_pass(self, inputs: "Sequence[EncoderInput]") -> list[Vectors]:
        with self._lock:
            if self._closed:
                raise Closed
            return self._encoder.run(inputs)

    def run(self, inputs: "Iterable[EncoderInput]") -> Iterator[Vectors]:
        for group in self.passes(inputs):
            yield from self.run_pass(group)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._encoder.close()


class Embedder:
    """A model that embeds or ranks texts. Get one from `echodraft.load_embedder`. Threads may share it."""

    def __init__(self, runtime: EncoderRuntime) -> None:
        self._runtime = runtime

    @property
    def dimensions(self) -> int:
        return self._runtime.dimensions

    @property
    def n_ctx(self) -> int:
        """The most tokens in a text, or in a query and a document together."""
        return self._runtime.n_ctx

    def embed(self, texts: str | Iterable[str], *, truncate: bool = False, normalize: bool = True) -> Vectors:
        """Return a row for each text, or one vector for a string. `truncate` cuts a text that is too long.

        >>> vectors = embedder.embed(["A cat sat.", "A kitten rested."])
        """
        runtime, cut_to = self._runtime, self.n_ctx if truncate else None
        runtime.check_can_embed()
        if runtime.pooling == "none":
            raise EchodraftError("With no pooling there is no one vector for a text. Choose mean, cls or last.")
        inputs = [runtime.inputs.of_text(name, text, cut_to) for name, text in _named("texts", texts)]
        vectors = np.empty((len(inputs), self.dimensions), np.float32)
        for row, vector in enumerate(runtime.run(inputs)):
            vectors[row] = normalised(vector) if normalize else vector
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> Vectors:
        """Return a score for each document, in their order. The higher, the better it answers the query.

        >>> best = reranker.rerank("Where do cats sit?", ["On mats.", "It rains."]).argmax()
        """
        runtime = self._runtime
        runtime.check_can_rank()
        inputs = runtime.inputs.of_pairs(query, _named("documents", documents), self.n_ctx if truncate else None)
        return np.array([score[0] for score in runtime.run(inputs)], np.float32)

    def close(self) -> None:
        """Free the model."""
        self._runtime.close()

    def __enter__(self) -> "Embedder":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close()


def normalised(vector: Vectors, norm: int = EUCLIDEAN) -> Vectors:
    """`norm` is as for --embd-normalize."""
    if norm < 0:
        return vector
    sizes = np.abs(vector, dtype=np.float64)
    length = float(sizes.max() / _INT16_RANGE if norm == 0 else (sizes**norm).sum() ** (1 / norm))
    return vector / np.float32(length) if length else vector


def _named(name: str, texts: str | Iterable[str]) -> list[tuple[str, str]]:
    if isinstance(texts, str):
        return [("The text", texts)]
    if not isinstance(texts, Iterable):
        raise EchodraftError(f"{name} must be a list of strings, not {type(texts).__name__}.")
    return [(f"{name}[{index}]", text) for index, text in enumerate(texts)]


def _try_encoder(config: EngineConfig, pooling: Pooling | None) -> None:
    """Raise an error if llama.cpp would end the process on this file."""
    from echodraft.backends.llama import trial
    from echodraft.backends.llama.setup import describe_setup

    small = config.replace(n_ctx=_TRIAL_CONTEXT, threads=1, gpu_layers=0, kernels="stock")
    identity = describe_setup(small, "encoder", pooling, small.kv_types, small.flash_attn)
    trial.check(Path(config.model), partial(_open_and_close, small, pooling), identity, lambda: trial.DAMAGED)


def _open_and_close(config: EngineConfig, pooling: Pooling | None) -> None:
    from echodraft.backends.llama.encoder import Encoder
    from echodraft.backends.llama.encoder_tokenizer import EncoderTokenizer

    EncoderTokenizer(Path(config.model), config.override_kv).encode("Hello there", control=True)
    with closing(Encoder(config, pooling, repack=False)):
        pass
