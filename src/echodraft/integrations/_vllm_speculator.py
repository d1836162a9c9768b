"""The speculator that vLLM 0.34 and later load for the method "echodraft"."""

import re
from functools import partial
from typing import Any

import torch
import vllm
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from echodraft.drafting.lookup import LookupRequest
from echodraft.integrations._guard import Guard, require
from echodraft.integrations._vllm_drafters import Drafters

# The ids of the made-up requests that vLLM runs as it starts, such as _warmup_0_ and _context_warmup_0_.
_WARM_UP_ID = re.compile(r"(_\w+)?_warmup")


class Config(SpeculatorConfig):  # type: ignore[misc]
    speculator_class = f"{__name__}.Speculator"

    @classmethod
    def default_model(cls, spec: Any) -> str:
        return "echodraft"


class Speculator(BaseSpeculator):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, device: Any, req_states: Any) -> None:
        require("vllm", vllm.__version__, "0.34")
        self._device = device
        self._states = req_states
        self._guard = Guard()
        self._drafters = Drafters(vllm_config, self._guard)
        # By slot, with the number of tokens that each knows of.
        self._requests: dict[int, tuple[LookupRequest, int]] = {}

    def init_cudagraph_manager(self, cudagraph_mode: object) -> None:
        """Drafting runs on the processor, so there is no graph to capture."""

    def capture(self) -> None:
        pass

    def add_request(self, req_index: int, new_req_data: object) -> None:
        """This fires on resuming too, and is the only news that a slot's last request was preempted."""
        self._requests.pop(req_index, None)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        # Sorted, since a set's order differs between workers and what is learned depends on it.
        for request_id in sorted(finished_req_ids):
            entry = self._requests.pop(self._states.req_id_to_index.get(request_id), None)
            # A finished request may be saved at once, which `reset_state` could not undo.
            if entry and not _WARM_UP_ID.match(request_id):
                self._guard.run(partial(self._drafters.finish, entry[0]))

    def reset_state(self) -> None:
        """From 0.36 on, vLLM calls this after each round of warm-up, if it runs any."""
        self._requests.clear()
        self._guard.run(self._drafters.forget)

    def propose(
        self,
        input_batch: Any,
        attn_metadata: object,
        slot_mappings: object,
        last_hidden_states: object,
        aux_hidden_states: object,
        num_sampled: Any,
        num_rejected: object,
        last_sampled: Any,
        *unused: object,
        dummy_run: bool = False,
        **more_unused: object,
    ) -> Any:
        """Return a full [requests, K] tensor. Every place must hold a real id, so the last token fills the rest."""
        slots = input_batch.idx_mapping[: input_batch.num_reqs].long()
        longest = self._drafters.longest
        fillers = last_sampled.view(-1)[slots]
        drafts = None if dummy_run else self._guard.run(lambda: self._propose(slots, num_sampled))
        if drafts is None:
            return fillers[:, None].repeat(1, longest)
        rows = [
            draft + [filler] * (longest - len(draft)) for draft, filler in zip(drafts, fillers.tolist(), strict=True)
        ]
        return torch.tensor(rows, dtype=torch.int64, device=self._device).view(-1, longest)

    def _propose(self, slots: Any, num_sampled: Any) -> list[list[int]]:
        tokens = self._states.all_token_ids.gpu
        lengths = self._states.total_len.gpu[slots].long()
        # One copy brings every request's newest tokens; only a new request needs another.
        places = lengths[:, None] + torch.arange(-self._drafters.longest - 1, 0, device=lengths.device)
        columns = [
            slots[:, None],
            lengths[:, None],
            num_sampled[: len(slots), None],
            tokens[slots[:, None], places.clamp(0)],
        ]
        drafts: list[list[int]] = []
        for slot, length, sampled, *newest in torch.cat([column.long() for column in columns], 1).tolist():
            if not sampled:  # still in prefill
                drafts.append([])
                continue
            request, known = self._requests.get(slot, (None, 0))
            if request is None or not 0 < length - known <= len(newest):
                history = tokens[slot, :length].tolist()
                known = min(int(self._states.prompt_len.np[slot]), length)
                request = self._drafters.start(history[:known])
                newest = history
            request.extend(newest[len(newest) - (length - known) :])
            self._requests[slot] = (request, length)
            drafts.append(self._drafters.draft(request, length))
        return drafts
