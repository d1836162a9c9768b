"""A decoding method for transformers: `model.generate(**inputs, custom_generate=generate)`."""

import sys
import time
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers.generation import GenerateDecoderOnlyOutput

from echodraft.backends.transformers.backend import probe_cache
from echodraft.config.engine import LONGEST_DRAFT
from echodraft.drafting.cost import CostModel
from echodraft.drafting.lookup import Lookup
from echodraft.drafting.planner import Planner
from echodraft.integrations._guard import Guard, require
from echodraft.integrations._host import host_lookup, host_tokenizer
from echodraft.integrations._lockstep import Lockstep
from echodraft.util.errors import EchodraftError
from echodraft.util.paths import PathLike

__all__ = ["generate"]


@dataclass
class _ModelState:
    """What is kept for a model between calls."""

    guard: Guard = field(default_factory=Guard)
    lookup: Lookup | None = None
    planners: dict[int, Planner] = field(default_factory=dict)  # by batch size


_STATES: weakref.WeakKeyDictionary[Any, dict[object, _ModelState]] = weakref.WeakKeyDictionary()


def generate(
    model: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    static: PathLike | None = None,
    dynamic: PathLike | None = None,
    **model_kwargs: Any,
) -> Any:
    """Decode as plain `generate` does, token for token and random number for random number, in fewer passes."""
    require("transformers", transformers.__version__, "5.27", "6")
    _check_supported(model, generation_config, model_kwargs)
    # generate() gives the streamer the prompt, and then does not pass it on to a custom method.
    streamer = model_kwargs.pop("streamer", None) or sys._getframe(1).f_locals.get("streamer")
    output = _Output(input_ids, logits_processor, stopping_criteria, generation_config, streamer)
    state = _STATES.setdefault(model, {}).setdefault((static, dynamic), _ModelState())
    planner = state.planners.setdefault(len(input_ids), Planner(CostModel(), LONGEST_DRAFT))

    def start() -> Lockstep:
        if not cache.is_croppable or not (state.lookup or probe_cache(model).rewinds):
            raise EchodraftError("this model's cache cannot check several tokens and drop the rejected ones.")
        state.lookup = state.lookup or host_lookup(host_tokenizer(model.name_or_path, "transformers"), static, dynamic)
        mask: Any = model_kwargs.get("attention_mask")
        padded = mask is not None and mask.shape == input_ids.shape
        prompts = [(row[mask[i].bool()] if padded else row).tolist() for i, row in enumerate(input_ids)]
        return Lockstep(state.lookup, planner, prompts, model.config.get_text_config().vocab_size)

    last_pass = model._prefill(input_ids, generation_config, model_kwargs)
    cache = last_pass.cache
    output.add(last_pass.logits[:, -1])
    drafting = state.guard.run(start)
    accepted = 0
    while True:
        model_kwargs = model._update_model_kwargs_for_generation(last_pass, model_kwargs, num_new_tokens=accepted + 1)
        if drafting:
            state.guard.run(lambda: drafting.extend(output.take_steps()))
        if not output.unfinished.any():
            return output.finish(cache)
        length = output.ids.shape[1]
        limit = max(0, min(LONGEST_DRAFT, generation_config.max_length - length - 1))
        rows = state.guard.run(lambda: drafting.draft(limit, length)) if drafting else None  # noqa: B023
        draft = input_ids.new_tensor(rows) if rows else input_ids[:, :0]
        started = time.perf_counter()
        last_pass = _verification_pass(model, last_pass, model_kwargs, output.ids, draft)
        last_pass.logits[0, 0, 0].item()  # waits for a GPU
        planner.costs.observe(1 + draft.shape[1], length, time.perf_counter() - started)
        accepted = output.verify(last_pass.logits[:, -1 - draft.shape[1] :], draft)
        if cache.is_croppable:
            cache.crop(accepted - draft.shape[1])


def _verification_pass(model: Any, last_pass: Any, model_kwargs: dict[str, Any], ids: Any, draft: Any) -> Any:
    drafted = draft.shape[1]
    if last_pass.cache.is_croppable:
        last_pass.cache.activate_past_recording(recurrent_states_to_keep=drafted)
    if drafted:
        model_kwargs = model._update_model_kwargs_for_generation(last_pass, dict(model_kwargs), num_new_tokens=drafted)
        if "logits_to_keep" in model_kwargs:
            model_kwargs["logits_to_keep"] = 1 + drafted
    inputs = model.prepare_inputs_for_generation(
        torch.cat([ids, draft], 1), next_sequence_length=1 + drafted, **model_kwargs
    )
    return model(**inputs, return_dict=True)


class _Output:
    """The tokens so far. Each is chosen just as transformers' own loop would choose it."""

    def __init__(self, ids: Any, processors: Any, criteria: Any, config: Any, streamer: Any) -> None:
        self.ids = ids
        self.unfinished = torch.ones(len(ids), dtype=torch.bool, device=ids.device)
        self._processors = processors
        self._criteria = criteria
        self._config = config
        self._streamer = streamer
        self._pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        detailed = config.return_dict_in_generate
        self._scores: tuple[Any, ...] | None = () if detailed and config.output_scores else None
        self._logits: tuple[Any, ...] | None = () if detailed and config.output_logits else None
        self._steps: list[tuple[list[int], list[bool]]] = []

    def verify(self, logits: Any, draft: Any) -> int:
        """Add tokens while every unfinished row agrees with its draft, and return how many were accepted."""
        for at in range(draft.shape[1] + 1):
            tokens = self.add(logits[:, at])
            # Without an end token, rows that have stopped go on being decoded, so their drafts must hold too.
            live = self.unfinished if self._pads else slice(None)
            if at == draft.shape[1] or not self.unfinished.any() or not (tokens == draft[:, at])[live].all():
                break
        return at

    def add(self, logits: Any) -> Any:
        logits = logits.to(copy=True, dtype=torch.float32, device=self.ids.device)
        scores = self._processors(self.ids, logits)
        if self._scores is not None:
            self._scores += (scores,)
        if self._logits is not None:
            self._logits += (logits,)
        tokens = torch.multinomial(scores.softmax(-1), 1).squeeze(1) if self._config.do_sample else scores.argmax(-1)
        if self._pads:
            tokens = torch.where(self.unfinished, tokens, self._config._pad_token_tensor.to(tokens.device))
        self.ids = torch.cat([self.ids, tokens[:, None]], 1)
        if self._streamer:
            self._streamer.put(tokens.cpu())
        self.unfinished &= ~self._criteria(self.ids, self._scores)
        self._steps.append((tokens.tolist(), self.unfinished.tolist()))
        return tokens

    def take_steps(self) -> list[tuple[list[int], list[bool]]]:
        steps, self._steps = self._steps, []
        return steps

    def finish(self, cache: Any) -> Any:
        for layer in cache.layers:  # or a later call with this cache would record for ever
            if getattr(layer, "record_past", False):
                layer.record_past = False
        if self._streamer:
            self._streamer.end()
        if self._config.return_dict_in_generate:
            return GenerateDecoderOnlyOutput(sequences=self.ids, scores=self._scores, logits=self._logits, cache=cache)
        return self.ids


def _check_supported(model: Any, config: Any, model_kwargs: dict[str, Any]) -> None:
    mode = config.get_generation_mode().value
    obstacles = {
        mode.replace("_", " "): mode not in ("greedy_search", "sample"),
        "encoder-decoder models": model.config.is_encoder_decoder,
        "use_cache=False": not model_kwargs.get("use_cache", True),
        "output_attentions or output_hidden_states": config.output_attentions or config.output_hidden_states,
    }
    for name, present in obstacles.items():
        if present:
            raise EchodraftError(f"echodraft cannot speed up {name}. Call generate without custom_generate.")
