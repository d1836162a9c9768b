"""Passes of a model that embeds or ranks texts. Each pass holds whole texts, and nothing is kept between passes."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.base import PassFailed
from echodraft.backends.llama import api, tuning
from echodraft.backends.llama.context import Context, ContextConfig, cells_for, matrix_at
from echodraft.backends.llama.context_opening import context_config
from echodraft.backends.llama.header import read_header
from echodraft.backends.llama.kernels import Kernels, instruction_set, packed_weights
from echodraft.backends.llama.library import metadata
from echodraft.backends.llama.model import LlamaModel
from echodraft.backends.llama.weight_rows import mapped_rows
from echodraft.config.engine import EngineConfig
from echodraft.config.retrieval import Pooling
from echodraft.models.convert_version import LONGEST_TEXT_KEY
from echodraft.util.errors import EchodraftError

_POOLINGS: tuple[Pooling, ...] = get_args(Pooling)  # in the order of llama.cpp's numbers
_LONGEST_DEFAULT = 8192  # tokens. A pass has a mask of the square of its rows
_MOST_TEXTS = 64  # in a pass
# On a processor, more rows are no faster, and a pass holds up every other request.
_CPU_ROWS, _GPU_ROWS = 256, 4096


class EncoderInput(NamedTuple):
    tokens: Sequence[int]  # with the marks around them
    second_segment: int | None = None  # where a pair's document begins


class _PoolingContext(Context):
    def __init__(self, model: LlamaModel, config: ContextConfig, pooling: Pooling) -> None:
        self._pooling = pooling
        super().__init__(model, config)

    def _adjust(self, params: api.llama_context_params) -> None:
        params.n_ctx = cells_for(self.config.max_rows)  # for all of a pass's texts together
        params.embeddings = True
        params.pooling_type = _POOLINGS.index(self._pooling)


class Encoder:
    """One thread at a time may use it."""

    def __init__(self, config: EngineConfig, pooling: Pooling | None = None, *, repack: bool = True) -> None:
        """`config.model` is a GGUF file. With no `pooling`, the file's own is used."""
        path = Path(config.model)
        own = instruction_set() if config.kernels == "auto" else None
        kernels = Kernels(False if config.flash_attn == "off" else None, config.kv_types, repack, instruction_set=own)
        with ExitStack() as resources:
            self.model = model = LlamaModel(path, read_header(path), config, repack=kernels.repacks_in_llama)
            resources.callback(model.close)
            self.pooling: Pooling = pooling or _own_pooling(model)
            _check_fits(model, self.pooling, is_chosen=pooling is not None)
            self.longest_text = _longest_text(model, config.n_ctx)
            self.usual_rows = _GPU_ROWS if model.on_gpu else _CPU_ROWS  # a longer text has a pass to itself
            self.most_texts = 1 if model.recurrent else _MOST_TEXTS
            self.dimensions = 1 if self.pooling == "rank" else model.output_width
            # llama.cpp's mean is a product over the whole pass, whose rounding depends on the other texts.
            self._in_llama: Pooling = "none" if self.pooling == "mean" else self.pooling
            self._context = _PoolingContext(model, self._context_config(config, kernels), self._in_llama)
            resources.callback(self._context.close)
            self._segments = mapped_rows(path, "token_types.weight", model.width)
            self._slot_ids = np.arange(self.most_texts, dtype=np.int32)
            self.exact = self._prepare_kernels()
            if not self.exact and not model.on_gpu:
                self.most_texts = 1  # so that its neighbours cannot change a text's rounding
            self._resources = resources.pop_all()

    def run(self, inputs: Sequence[EncoderInput]) -> list[NDArray[np.float32]]:
        """Return each input's vector, its score in a vector of one, or with no pooling a row for each token."""
        context, lengths = self._context, [len(each.tokens) for each in inputs]
        bounds = list(pairwise(accumulate(lengths, initial=0)))
        self._decode(inputs, lengths)
        if self._in_llama != "none":
            pooled = (api.llama_get_embeddings_seq(context.handle, slot) for slot in range(len(inputs)))
            return [matrix_at(each, 1, self.dimensions)[0].copy() for each in pooled]
        states = matrix_at(api.llama_get_embeddings(context.handle), sum(lengths), self.dimensions)
        if self.pooling == "mean":
            return [states[start:end].mean(axis=0) for start, end in bounds]
        return [states[start:end].copy() for start, end in bounds]

    def close(self) -> None:
        self._resources.close()

    def _context_config(self, config: EngineConfig, kernels: Kernels) -> ContextConfig:
        model, rows = self.model, max(self.longest_text, self.usual_rows)
        packs = kernels.instruction_set and kernels.repack and not model.on_gpu
        return replace(
            context_config(model, config, kernels, rows),
            n_ctx=self.longest_text,
            slots=self.most_texts,
            max_outputs=rows,
            weights=packed_weights(model.multiplied_bytes()) if packs else None,
            adapters=[(model.load_adapter(path), scale) for path, scale in config.adapters],
        )

    def _prepare_kernels(self) -> bool:
        """Pack the weights, and tell whether every op of a pass is batch-invariant."""
        context = self._context
        self.run([EncoderInput([0, 0])] * min(2, self.most_texts))
        own = context.config.kernels.instruction_set
        if not context.hook or not own or self.model.on_gpu:
            return False
        if best := tuning.cached_tuning(own, context.threads):
            context.hook.tuning = best
        return not context.hook.fallback_ops

    def _decode(self, inputs: Sequence[EncoderInput], lengths: list[int]) -> None:
        context, rows = self._context, sum(lengths)
        tokens = np.fromiter(chain.from_iterable(each.tokens for each in inputs), np.int32, rows)
        slots = np.repeat(np.arange(len(inputs)), lengths)
        positions = (np.arange(rows) - np.repeat(np.cumsum(lengths) - lengths, lengths)).astype(np.int32)
        slot_addresses = (self._slot_ids.ctypes.data + slots * self._slot_ids.itemsize).astype(np.uintp)
        slot_counts, wanted = np.ones(rows, np.int32), np.ones(rows, np.int8)
        embeddings = self._segmented_embeddings(inputs, tokens)
        batch = api.llama_batch()
        batch.n_tokens = rows
        if embeddings is None:
            batch.token = _pointer(tokens, ctypes.c_int32)
        else:
            batch.embd = _pointer(embeddings, ctypes.c_float)
        batch.pos = _pointer(positions, ctypes.c_int32)
        batch.n_seq_id = _pointer(slot_counts, ctypes.c_int32)
        batch.seq_id = _pointer(slot_addresses, ctypes.POINTER(ctypes.c_int32))
        batch.logits = _pointer(wanted, ctypes.c_int8)
        self.model.watch.check()
        status = api.llama_decode(context.handle, batch)
        for slot in range(len(inputs) if context.memory else 0):
            context.keep(slot, 0)
        if status != 0:
            raise PassFailed(f"llama.cpp failed a pass (status {status}); it may be out of memory.")
        self.model.watch.check()

    def _segmented_embeddings(
        self, inputs: Sequence[EncoderInput], tokens: NDArray[np.int32]
    ) -> NDArray[np.float32] | None:
        """BERT tells a query from its document by a vector for each segment, and llama.cpp adds the first to all rows.

        So a pair goes in as embeddings, and its document's get the difference between the two.
        """
        if not self._segments or len(self._segments.data) < 2 or all(each.second_segment is None for each in inputs):
            return None
        first, second = self._segments.take([0, 1]).floats()
        embeddings = self.model.token_matrices.embeddings.take(tokens).floats()
        start = 0
        for each in inputs:
            if each.second_segment is not None:
                embeddings[start + each.second_segment : start + len(each.tokens)] += second - first
            start += len(each.tokens)
        return embeddings


def _pointer(array: NDArray[Any], kind: Any) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(kind))


def _has_classifier(model: LlamaModel) -> bool:
    return not {"cls.weight", "cls.output.weight"}.isdisjoint(model.header.tensors)


def _own_pooling(model: LlamaModel) -> Pooling:
    number = model.setting("pooling_type") or ""
    if number.isdecimal() and int(number) < len(_POOLINGS):
        return _POOLINGS[int(number)]
    return "rank" if _has_classifier(model) else "none"


def _check_fits(model: LlamaModel, pooling: Pooling, *, is_chosen: bool) -> None:
    if api.llama_model_is_diffusion(model.handle) or model.header.architecture == "t5":
        raise EchodraftError(f"{model.path} is a {model.header.architecture} model, which neither embeds nor ranks.")
    if pooling == "rank" and not _has_classifier(model):
        raise EchodraftError(f"{model.path} has no classifier, so it cannot rank. Give a reranker (a cross-encoder).")
    if pooling == "none" and not is_chosen and model.setting("pooling_type") is None:
        raise EchodraftError(
            f"{model.path} does not say how it pools a text's tokens, so it may be no embedding model. "
            "If it is one, give the pooling that its card names: --pooling mean, cls or last."
        )


def _longest_text(model: LlamaModel, wanted: int | None) -> int:
    advised = metadata(model.handle, LONGEST_TEXT_KEY) or ""
    if wanted is None and advised.isdecimal():
        wanted = min(int(advised), _LONGEST_DEFAULT)
    longest = wanted or min(model.trained_context, _LONGEST_DEFAULT)
    # llama.cpp ends the process on a position past the table. In its server's launch lines, -c is often larger.
    return min(longest, model.trained_context) if model.header.has("position_embd.weight") else longest
