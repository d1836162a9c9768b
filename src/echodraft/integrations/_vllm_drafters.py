"""The options and drafters that both vLLM adapters use."""

from typing import Any

from echodraft import _core
from echodraft.drafting.lookup import LookupRequest
from echodraft.integrations._guard import Guard, known_prefix
from echodraft.integrations._host import host_lookup, host_tokenizer
from echodraft.util.errors import EchodraftError, check_number

_OPTIONS = ("static", "dynamic", "learn", "row_cost")
_ROW_COST = {"cpu": 0.2, "gpu": 0.02}  # of one more row, as a share of a pass of one


class Drafters:
    """Unless learning is asked for, each request gets a drafter of its own, so no user's text speeds up another's."""

    def __init__(self, vllm_config: Any, guard: Guard) -> None:
        options = (vllm_config.additional_config or {}).get("echodraft", {})
        if unknown := options.keys() - set(_OPTIONS):
            raise EchodraftError(f"Unknown echodraft option {min(unknown)!r}; there are {', '.join(_OPTIONS)}.")
        on_cpu = vllm_config.device_config.device_type == "cpu"
        self._row_cost = options.get("row_cost", _ROW_COST["cpu" if on_cpu else "gpu"])
        check_number("row_cost", self._row_cost, 0, 1)
        self.longest: int = min(vllm_config.speculative_config.num_speculative_tokens, 1024)
        self._model_config = vllm_config.model_config
        self._vocabulary_size = vllm_config.model_config.get_vocab_size()
        self._learns = bool(options.get("learn") or options.get("dynamic"))
        # Only the last stage of a pipeline drafts, and all its ranks see the same outputs.
        parallel = vllm_config.parallel_config
        stage_size = parallel.world_size // parallel.pipeline_parallel_size
        writes = parallel.rank == parallel.world_size - stage_size
        self._shared = guard.run(
            lambda: host_lookup(
                host_tokenizer(self._model_config.tokenizer, "transformers"),
                options.get("static"),
                options.get("dynamic"),
                writes,
            )
        )
        self._set_row_cost(0)  # as where every row is checked whether or not it was drafted
        self._batch_size = 0

    def set_batch_size(self, size: int) -> None:
        """In a full batch, each request's share of a pass is small and a row is costly beside it."""
        if size and size != self._batch_size:
            self._batch_size = size
            self._set_row_cost(self._row_cost * size / (1 + self._row_cost * (size - 1)))

    def _set_row_cost(self, row_cost: float) -> None:
        self._curve = _core.CostCurve([1 + row_cost * k for k in range(self.longest + 1)])

    def start(self, prompt: list[int]) -> LookupRequest:
        assert self._shared, "the guard runs nothing after a failure"
        lookup = self._shared if self._learns else self._shared.fork(dynamic=False)
        return lookup.start(prompt)

    def draft(self, request: LookupRequest, length: int) -> list[int]:
        limit = max(0, min(self.longest, self._model_config.max_model_len - length - 1))
        return known_prefix(request.draft(self._curve, limit), self._vocabulary_size)

    def finish(self, request: LookupRequest) -> None:
        if self._learns:
            request.finish()
            request.lookup.save_if_due()

    def forget(self) -> None:
        """Go back to what the files held at the start. They are not read again, since one worker may have written."""
        assert self._shared, "the guard runs nothing after a failure"
        self._shared.rule = self._shared.fork().rule
