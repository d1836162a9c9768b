"""The transformers back end, for any causal model that llama.cpp cannot run."""

import copy
import platform
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers

from echodraft.backends.base import Backend, Batch, BatchEntry, Logits, Output, State
from echodraft.backends.sizing import requested_length
from echodraft.config.engine import EngineConfig
from echodraft.models.pretrained import from_pretrained
from echodraft.util.machine import processor_name
from echodraft.util.paths import PathLike
from echodraft.util.progress import warn_once


def load_model(model: PathLike, threads: int | None, *, on_gpu: bool) -> Any:
    if threads:
        torch.set_num_threads(threads)
    device = torch.accelerator.current_accelerator() if on_gpu and torch.accelerator.is_available() else None
    # Most processors are far slower in 16 bits.
    dtype = "auto" if device else torch.float32
    loaded = from_pretrained(transformers.AutoModelForCausalLM.from_pretrained, model, weights=True, dtype=dtype)
    return loaded.to(device).eval()


def describe(model: Any) -> str:
    """Name everything that could change a pass's speed or its rounding."""
    device = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else processor_name()
    versions = (torch.__version__, transformers.__version__, torch.get_num_threads())
    return repr(
        (model.name_or_path, model.num_parameters(), model.dtype, model.device, device, platform.node(), versions)
    )


class CacheSupport(NamedTuple):
    keeps_all: bool  # it forgets nothing, so it can go back any distance
    continues: bool  # it can take several tokens at once after some are cached
    rewinds: bool  # it can then drop the last of them


def probe_cache(model: Any) -> CacheSupport:
    """Try the model's cache out. Some, such as Mamba's, silently start afresh when given several tokens."""
    tokens = torch.arange(3, 9, device=model.device)[None]
    cache = model(input_ids=tokens[:, :3], use_cache=True).cache
    if all(type(layer) is transformers.DynamicLayer for layer in cache.layers):
        return CacheSupport(keeps_all=True, continues=True, rewinds=True)
    whole = model(input_ids=tokens, use_cache=False).logits[:, 3:].float()
    continued = model(input_ids=tokens[:, 3:], cache=cache, use_cache=True).logits.float()
    continues = bool((continued - whole).abs().mean() < 0.03 * whole.std())
    return CacheSupport(keeps_all=False, continues=continues, rewinds=continues and cache.is_croppable)


def _bytes_in(value: object) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    return int(value.nbytes) if isinstance(value, torch.Tensor) else 0


@dataclass
class _Slot:
    cache: Any = None
    length: int = 0
    recorded: int = 0  # how many of the last tokens a cache that forgets can still drop
    snapshot: "_Slot | None" = None


class TransformersBackend(Backend):
    """Each slot has a cache of its own, and the sequences of a pass run one after another."""

    threads = 0  # PyTorch chooses

    def __init__(self, model: Any, config: EngineConfig, max_rows: int = 512) -> None:
        super().__init__()
        self._model = model
        n_ctx, slots = config.n_ctx, config.slots or 1
        self._slots = [_Slot() for _ in range(slots)]
        self.vocabulary_size: int = model.config.get_text_config().vocab_size
        self.slots = slots
        trained = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
        if n_ctx and n_ctx > trained > 0:
            warn_once(f"The context is cut to the {trained:,} tokens that this model was trained for.")
            n_ctx = trained
        self.n_ctx = requested_length(config.replace(n_ctx=n_ctx), trained)
        self.max_rows = self.max_outputs = self.max_draft = max_rows
        self.identity = describe(model)
        with torch.inference_mode():
            self._support = probe_cache(model)
        self.rewinds = self._support.rewinds
        self.window: int = self.n_ctx if self._support.keeps_all else 0

    def length(self, slot: int) -> int:
        return self._slots[slot].length

    def truncate(self, slot: int, length: int) -> int:
        state = self._slots[slot]
        surplus = state.length - length
        if surplus <= 0:
            return state.length
        if (
            self.rewinds
            and length
            and state.cache is not None
            and (self._support.keeps_all or surplus <= state.recorded)
        ):
            with torch.inference_mode():
                state.cache.crop(-surplus)
            state.length, state.recorded = length, 0
        else:
            self._slots[slot] = state.snapshot if state.snapshot and state.snapshot.length <= length else _Slot()
        return self._slots[slot].length

    def state_bytes(self, slot: int, *, checkpoint: bool = False) -> int:
        cache = self._slots[slot].cache
        return _bytes_in([vars(layer) for layer in cache.layers]) if cache is not None else 0

    def save(self, slot: int, *, checkpoint: bool = False) -> State:
        cached = self._slots[slot]
        with torch.inference_mode():
            return State(cached.length, self.state_bytes(slot), copy.deepcopy(cached.cache), checkpoint)

    def restore(self, slot: int, state: State) -> int:
        with torch.inference_mode():
            self._slots[slot] = _Slot(copy.deepcopy(state.data), state.length)
        return state.length

    def close(self) -> None:
        self._slots = [_Slot() for _ in self._slots]

    def _run(self, batch: Batch) -> Output:
        with torch.inference_mode():
            logits = [self._run_sequence(self._slots[entry.slot], entry) for entry in batch.entries]
        return Output(logits, [{} for _ in batch.entries])

    def _run_sequence(self, state: _Slot, entry: BatchEntry) -> Logits:
        drafted = max(entry.outputs - 1, 0)
        cache, state.cache = state.cache, None  # if the pass is interrupted, some layers hold more than others
        if cache is not None and self.rewinds:
            cache.activate_past_recording(recurrent_states_to_keep=drafted)
            cache.crop(0)  # drops what the last pass recorded
        elif drafted:
            state.snapshot = _Slot(copy.deepcopy(cache), state.length)
        state.recorded = drafted if cache is not None else 0
        state.length += len(entry.tokens)
        tokens = torch.tensor([entry.tokens], device=self._model.device)
        kept = {"logits_to_keep": max(entry.outputs, 1)} if self._model._supports_logits_to_keep() else {}
        rows = []
        for part in [tokens] if cache is None or self._support.continues else tokens.split(1, dim=1):
            output = self._model(input_ids=part, cache=cache, use_cache=True, **kept)
            cache = output.cache
            rows += output.logits[0, -max(entry.outputs, 1) :]
        state.cache = cache
        logits: Logits = torch.stack(rows)[len(rows) - entry.outputs :].float().cpu().numpy()
        return logits
