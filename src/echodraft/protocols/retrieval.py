"""Requests for embeddings, in OpenAI's form and llama-server's, and for reranking, in Jina's and TEI's."""

import base64
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator
from pydantic_core import to_json

from echodraft.config.retrieval import EUCLIDEAN, Norm
from echodraft.engine.embedder import EncoderRuntime, Vectors, normalised
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.bodies import BodyModel, Items
from echodraft.protocols.wire import Json, encode

if TYPE_CHECKING:
    from echodraft.backends.llama.encoder import EncoderInput

MOST_INPUTS = 2048  # OpenAI's limit
_MOST_NUMBERS = 1 << 24  # in one response


class RetrievalBody(BodyModel):
    ranks: ClassVar[bool] = False
    ignored = frozenset({"model", "user"})

    truncate: bool = False
    truncate_prompt_tokens: int | None = None  # vLLM's, where -1 is the model's limit

    def inputs(self, runtime: EncoderRuntime) -> "list[EncoderInput]":
        raise NotImplementedError

    def response(self, model: str, results: Sequence[Vectors], tokens: int, norm: int = EUCLIDEAN) -> bytes:
        """`norm` is the server's default."""
        raise NotImplementedError

    def _cut_to(self, runtime: EncoderRuntime) -> int | None:
        if self.truncate_prompt_tokens not in (None, -1):
            return self.truncate_prompt_tokens
        return runtime.n_ctx if self.truncate or self.truncate_prompt_tokens else None


class EmbeddingsBody(RetrievalBody):
    input: str | Items[int] | Items[str | Items[int]] | None = None
    content: str | Items[int] | Items[str | Items[int]] | None = None  # llama-server's name for it
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    embd_normalize: Norm | None = None

    @property
    def is_native(self) -> bool:
        return self.content is not None

    def inputs(self, runtime: EncoderRuntime) -> "list[EncoderInput]":
        if (self.input is None) == (self.content is None):
            raise ApiError(400, "Give the texts in input, and only there.", "input")
        if runtime.pooling == "none" and not self.is_native:
            raise ApiError(400, "With --pooling none there is a vector for each token, which only /embedding gives.")
        if (self.dimensions or 0) > runtime.dimensions:
            raise ApiError(400, f"This model's vectors have only {runtime.dimensions:,} dimensions.", "dimensions")
        inputs, cut_to = [], self._cut_to(runtime)
        for name, item in self._items():
            if isinstance(item, str):
                inputs.append(runtime.inputs.of_text(name, item, cut_to))
            else:
                inputs.append(runtime.inputs.of_tokens(name, item, cut_to))
        vectors = sum(len(each.tokens) for each in inputs) if runtime.pooling == "none" else len(inputs)
        if vectors * runtime.dimensions > _MOST_NUMBERS:
            raise ApiError(400, f"The response would have over {_MOST_NUMBERS:,} numbers. Send fewer texts.", "input")
        return inputs

    def response(self, model: str, results: Sequence[Vectors], tokens: int, norm: int = EUCLIDEAN) -> bytes:
        norm = norm if self.embd_normalize is None else self.embd_normalize
        shortened = [result[..., : self.dimensions] for result in results]
        if self.is_native:
            rows = [each if each.ndim > 1 else normalised(each, norm)[None] for each in shortened]
            return _numbers_as_json([{"index": index, "embedding": each.tolist()} for index, each in enumerate(rows)])
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(normalised(vector, norm))}
            for index, vector in enumerate(shortened)
        ]
        rest = encode({"object": "list", "model": model, "usage": _usage(tokens)})
        return b'{"data":%b,%b' % (_numbers_as_json(data), rest.removeprefix(b"{"))

    def _items(self) -> list[tuple[str, str | list[int]]]:
        name = "input" if self.content is None else "content"
        given = getattr(self, name)
        if isinstance(given, str) or not given or isinstance(given[0], int):
            return [(name, given)]
        _check_count(name, len(given))
        return [(f"{name}[{index}]", item) for index, item in enumerate(given)]

    def _encoded(self, vector: Vectors) -> Any:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class NativeEmbeddingsBody(EmbeddingsBody):
    @property
    def is_native(self) -> bool:
        return True


class TextDocument(BodyModel):
    text: str

    @model_validator(mode="after")
    def _has_only_text(self) -> "TextDocument":
        if {"image", "video"} & set(self.model_extra or ()):
            raise ValueError("only text is ranked")
        return self


class RerankBody(RetrievalBody):
    ranks = True

    query: str
    documents: Items[str | TextDocument] | None = None
    texts: Items[str] | None = None  # TEI's name for them, which asks for its form of response
    top_n: Annotated[int, Field(ge=0)] | None = None  # 0 is all, as in vLLM
    return_documents: bool = False
    return_text: bool = False
    raw_scores: Literal[True] = True

    def inputs(self, runtime: EncoderRuntime) -> "list[EncoderInput]":
        if bool(self.documents) == bool(self.texts):
            raise ApiError(400, "Give at least one text in documents, and only there.", "documents")
        name, texts = "texts" if self.texts else "documents", self._texts()
        _check_count(name, len(texts))
        named = [(f"{name}[{index}]", text) for index, text in enumerate(texts)]
        return runtime.inputs.of_pairs(self.query, named, self._cut_to(runtime))

    def response(self, model: str, results: Sequence[Vectors], tokens: int, norm: int = EUCLIDEAN) -> bytes:
        scores, texts = [float(result[0]) for result in results], self._texts()
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n or None]
        ranked = []
        for index in best_first:
            result: Json = {"index": index, "score" if self.texts else "relevance_score": scores[index]}
            if self.return_documents or self.return_text:
                result |= {"text": texts[index]} if self.texts else {"document": {"text": texts[index]}}
            ranked.append(result)
        if self.texts:
            return encode(ranked)
        return encode({"object": "list", "model": model, "usage": _usage(tokens), "results": ranked})

    def _texts(self) -> list[str]:
        return self.texts or [each if isinstance(each, str) else each.text for each in self.documents or ()]


RETRIEVING: dict[str, type[RetrievalBody]] = {
    "/v1/embeddings": EmbeddingsBody,
    "/embedding": NativeEmbeddingsBody,
    "/embeddings": NativeEmbeddingsBody,
    **dict.fromkeys(("/v1/rerank", "/rerank", "/v1/reranking", "/reranking"), RerankBody),
}


def _check_count(name: str, count: int) -> None:
    if count > MOST_INPUTS:
        raise ApiError(400, f"{name} has {count:,} items, and a request may have {MOST_INPUTS:,}.", name)


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def _numbers_as_json(value: object) -> bytes:
    """For floats this is ten times as fast as the standard library, which would take as long as a short text's pass."""
    return to_json(value, inf_nan_mode="null")
