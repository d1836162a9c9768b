"""The settings for models that embed or rank texts."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, model_validator
from typing_extensions import Self

from echodraft.config.settings import Flag, Settings

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
Pooling = Literal["none", "mean", "cls", "last", "rank"]
Norm = Annotated[int, Field(ge=-1, le=64)]
EUCLIDEAN = 2


class PoolingConfig(Settings):
    pooling: Annotated[
        Pooling | None,
        Flag(
            "--pooling",
            "How an embedding model makes one vector of a text: mean, cls, last, none or rank. Default: its own.",
            env="LLAMA_ARG_POOLING",
        ),
    ] = None
    embd_normalize: Annotated[
        Norm, Flag("--embd-normalize", "The p-norm that vectors are divided by. -1 is none, and 0 scales to int16.")
    ] = EUCLIDEAN


class RetrievalConfig(PoolingConfig):
    embedding_model: Annotated[
        str | Path | None, Flag("--embedding-model", "Also serve this model at /v1/embeddings.", usual=True)
    ] = None
    rerank_model: Annotated[
        str | Path | None, Flag("--rerank-model", "Also serve this model at /v1/rerank.", usual=True)
    ] = None
    embedding_ctx: Annotated[
        Annotated[int, Field(ge=8, le=1 << 16)] | None,
        Flag("--embedding-ctx", "The most tokens in a text for those two. Default: each model's own, up to 8,192."),
    ] = None
    only_embeds: Annotated[
        bool, Flag("--embedding --embeddings", "The model of -m embeds texts.", env="LLAMA_ARG_EMBEDDINGS")
    ] = False
    only_ranks: Annotated[
        bool, Flag("--rerank --reranking", "The model of -m ranks texts.", env="LLAMA_ARG_RERANKING")
    ] = False

    @property
    def generates(self) -> bool:
        return not (self.only_embeds or self.only_ranks)

    @property
    def main_model_ranks(self) -> bool:
        return self.only_ranks or (self.only_embeds and self.pooling == "rank")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.main_model_ranks and self.rerank_model:
            raise ValueError("--rerank-model cannot go with --rerank, which makes the model of -m the reranker.")
        if self.only_embeds and not self.main_model_ranks and self.embedding_model:
            raise ValueError("--embedding-model cannot go with --embedding, which makes the model of -m the embedder.")
        return self
