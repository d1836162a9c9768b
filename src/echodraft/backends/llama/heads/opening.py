"""Finding a model's draft head, and checking that it fits before llama.cpp, which would abort, is given it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from echodraft.backends.base import BatchEntry
from echodraft.backends.llama.context import Context
from echodraft.backends.llama.header import Header, read_header
from echodraft.backends.llama.heads.base import LlamaHead
from echodraft.backends.llama.heads.dflash import DFlash
from echodraft.backends.llama.heads.stepping import Assistant, Eagle3, Mtp
from echodraft.backends.llama.library import api
from echodraft.backends.llama.model import LlamaModel
from echodraft.backends.llama.rollback import Rollback
from echodraft.config.engine import EngineConfig
from echodraft.models.finding import find_head
from echodraft.util.errors import EchodraftError
from echodraft.util.progress import warn_once

HeadChoice = Path | bool  # a head's file, or whether to use the head that comes with the model

_KINDS: dict[str, type[LlamaHead]] = {"eagle3": Eagle3, "dflash": DFlash, "gemma4-assistant": Assistant}
_MTP_TENSOR = ".nextn.eh_proj.weight"
# Other architectures may carry MTP layers too, but llama.cpp has no graph for them.
_RUNS_MTP = (
    "bailingmoe3 cohere2moe deepseek2 deepseek32 deepseek4 deepseek41 glm-dsa glm4moe glm5-next hy_v3 mellum mimo2 "
    "nemotron_h_moe qwen35 qwen35moe qwen3next qwen4exp step35 xing4_0"
)
_DFLASH_VARIANTS = {"markov_w1.weight": "DSpark", "selector_hidden.weight": "DFlash 2"}
_COMPARED_TOKENS = 512


def is_head(header: Header) -> bool:
    """Tell a head's file from a whole model, which may have a head inside it."""
    has_layers = any(name.startswith("blk.0.") for name in header.tensors)
    return header.architecture in _KINDS or (header.has(_MTP_TENSOR) and not has_layers)


def load_target(path: Path, choice: HeadChoice, config: EngineConfig, *, repack: bool, dry: bool = False) -> LlamaModel:
    """Load a model, with the head inside it if that is wanted."""
    header = read_header(path)
    if is_head(header):
        raise EchodraftError(f"{path} is a draft head, and cannot run alone. Give it to -md, and its model to -m.")
    return LlamaModel(path, header, config, repack=repack, mtp=choice is True and _has_mtp(header), dry=dry)


def open_head(target: Rollback, choice: HeadChoice, resources: ExitStack, *, repack: bool) -> LlamaHead | None:
    """A head that was named must work. One that was only found is left out, with a message, if it does not."""
    try:
        with ExitStack() as own:
            model = find_head_model(target.context.model, target.context.config.engine, choice, own, repack=repack)
            if not model:
                return None
            context = head_context(model, target.context)
            own.callback(context.close)
            head = _kind(model)(context, target.context, _target_layers(model))
            own.callback(head.close)
            _try_out(head, target, model.path)
            resources.push(own.pop_all())
            return head
    except EchodraftError as error:
        if choice is not True:
            raise
        warn_once(f"{error} Going on without a draft head.")
        return None


def find_head_model(
    target: LlamaModel, config: EngineConfig, choice: HeadChoice, resources: ExitStack, *, repack: bool
) -> LlamaModel | None:
    """Return the model that holds the head: the target itself, or another file's, which is then loaded as it was."""
    if choice is True and _has_mtp(target.header):
        return target
    path = find_head(target.path) if choice is True else choice
    if not path:
        return None
    dry = target.log is not None
    model = LlamaModel(path, read_header(path), config.for_drafter(), repack=repack, mtp=True, dry=dry)
    resources.callback(model.close)
    if cause := _misfit(model, _kind(model), _target_layers(model), target):
        raise EchodraftError(f"The draft head {path} cannot be used with {target.path}: {cause}.")
    return model


def head_context(model: LlamaModel, target: Context) -> Context:
    kind, config = _kind(model), target.config
    if kind is Eagle3:  # it has an output for each row that it encodes
        config = replace(config, max_outputs=config.max_rows)
    return Context(model, config, target=target, mtp=issubclass(kind, Mtp) and not _target_layers(model))


def _kind(head: LlamaModel) -> type[LlamaHead]:
    return _KINDS.get(head.header.architecture, Mtp)


def _has_mtp(header: Header) -> bool:
    return header.architecture in _RUNS_MTP.split() and header.has(_MTP_TENSOR)


def _target_layers(head: LlamaModel) -> list[int]:
    count = api.llama_model_target_layer_ids_n(head.handle)
    return list(api.llama_model_target_layer_ids(head.handle)[:count]) if count else []


def _misfit(head: LlamaModel, kind: type[LlamaHead], layers: Sequence[int], target: LlamaModel) -> str | None:
    size, architecture = target.vocabulary_size, target.header.architecture
    if head.vocabulary_size != size:
        return f"it has {head.vocabulary_size:,} tokens, and the model {size:,}"
    # Heads rename some unused tokens for their own purposes, such as a mask.
    compared = range(0, size, max(size // _COMPARED_TOKENS, 1))
    if sum(head.token_text(token) != target.token_text(token) for token in compared) > len(compared) // 10:
        return "it has another vocabulary"
    if kind is Mtp and not _has_mtp(head.header):
        return "llama.cpp finds no head in it that it can run"
    made_for = head.header.architecture if kind is Mtp else "gemma4" if kind is Assistant else architecture
    if made_for != architecture:
        return f"it was made for a {made_for} model, and this one is {architecture}"
    widths = [(head.output_width, target.output_width)] if kind is not Eagle3 else []
    if kind is Eagle3:
        widths.append((int(head.setting("target_hidden_size") or 0), target.width))
        if not {"token_embd.weight", "output.weight"} <= head.header.tensors.keys():  # it then uses the model's
            widths.append((head.width, target.width))
    for expected, found in widths:
        if expected != found:
            return f"it was made for hidden states of {expected:,} numbers, and the model's have {found:,}"
    if not all(0 <= layer < target.layers + (kind is Eagle3) for layer in layers):
        return f"it reads layers {layers}, and the model has {target.layers}"
    if kind is DFlash:
        variant = "LiliCorr" if head.setting("lilicorr.hidden_size") else None
        if variant := next((name for tensor, name in _DFLASH_VARIANTS.items() if head.header.has(tensor)), variant):
            return f"it is of the kind {variant}, which echodraft does not run"
        if head.mask_token < 0 or head.setting("block_size") in ("0", "1"):
            return "it lacks a mask token or a block to fill"
    return None


def _try_out(head: LlamaHead, target: Rollback, path: Path) -> None:
    """Guess a token, which packs the head's weights and shows whether they are sound."""
    batch = [BatchEntry(0, [0], 1)]
    try:
        head.observe(batch, target.run(batch))
        if target.context.config.n_ctx > 2:
            logits = head.step({0: (0, 0)})[0].logits
            if np.isnan(logits).any() or not np.isfinite(logits.max()):
                raise EchodraftError(f"The draft head in {path} is damaged: its logits are not numbers.")
    except EchodraftError:
        head.detach()
        raise
    finally:
        target.rewind(0, 0)
        head.truncate(0, 0)
