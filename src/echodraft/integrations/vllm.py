"""vLLM's two plug-in points: a `custom_class` proposer for 0.32 and 0.33, and a speculator for 0.34 and later.

Drafts depend on tokens alone, never on a clock, so every worker of a parallel deployment proposes the same ones.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting.lookup import LookupRequest
from echodraft.integrations._guard import Guard, release, require
from echodraft.integrations._vllm_drafters import Drafters

__all__ = ["Proposer", "register"]

_TAIL_BYTES = 256


def register() -> None:
    """The `vllm.general_plugins` entry point. It adds the speculative method "echodraft" where vLLM has that."""
    if release(sys.modules["vllm"].__version__) >= (0, 34):
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

        register_speculative_method("echodraft", "echodraft.integrations._vllm_speculator.Config")


class Proposer:
    """vLLM gives no request ids and moves requests between rows, so each is recognised by its tokens."""

    def __init__(self, vllm_config: Any) -> None:
        if vllm := sys.modules.get("vllm"):
            require("vllm", vllm.__version__, "0.32", "0.34", 'From 0.34 on, use the method "echodraft".')
        self._guard = Guard()
        self._drafters = Drafters(vllm_config, self._guard)
        self._known: dict[tuple[int, bytes], list[tuple[bytes, LookupRequest]]] = {}

    def load_model(self, *args: object, **kwargs: object) -> None:
        """There is no model to load."""

    def propose(
        self,
        sampled_token_ids: Sequence[Sequence[int]],
        num_tokens_no_spec: NDArray[np.int32],
        token_ids_cpu: NDArray[np.int32],
        slot_mappings: object = None,
    ) -> list[list[int]]:
        rows = range(len(sampled_token_ids))
        drafts = self._guard.run(
            lambda: self._propose([token_ids_cpu[row, : num_tokens_no_spec[row]] for row in rows], sampled_token_ids)
        )
        return drafts or [[] for _ in rows]

    def _propose(self, histories: list[NDArray[np.int32]], sampled: Sequence[Sequence[int]]) -> list[list[int]]:
        self._drafters.set_batch_size(len([new for new in sampled if new]))
        earlier, self._known = self._known, {}
        drafts = []
        for tokens, new in zip(histories, sampled, strict=True):
            before = tokens[: len(tokens) - len(new)]
            request = _claim(earlier, before.tobytes())
            if new:  # otherwise the row is still in prefill
                request = request or self._drafters.start(before.tolist())
                request.extend(tokens[len(before) :].tolist())
            if request:
                history = tokens.tobytes()
                self._known.setdefault(_key(history), []).append((history, request))
            drafts.append(self._drafters.draft(request, len(tokens)) if request and new else [])
        # The rest have ended or been preempted. One that resumes is indexed afresh from its tokens.
        for entries in earlier.values():
            for _, request in entries:
                self._drafters.finish(request)
        return drafts


def _key(history: bytes) -> tuple[int, bytes]:
    return len(history), history[-_TAIL_BYTES:]


def _claim(known: dict[tuple[int, bytes], list[tuple[bytes, LookupRequest]]], history: bytes) -> LookupRequest | None:
    entries = known.get(_key(history), [])
    for index, (tokens, _) in enumerate(entries):
        if tokens == history:
            return entries.pop(index)[1]
    return None
