"""Finding a model's draft head, and checking that it fits before llama.cpp, which would abort, is given it."""

from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np

from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.llama.attached_context import AttachedContext
from echodraft.backends.llama.backend import LlamaBackend
from echodraft.backends.llama.context import Context
from echodraft.backends.llama.dry_run import Companion
from echodraft.backends.llama.header import Header, read_header
from echodraft.backends.llama.model import LlamaModel
from echodraft.config.engine import EngineConfig
from echodraft.drafting.heads.base import Head
from echodraft.drafting.heads.dflash import DFlash, DFlash2, DSpark
from echodraft.drafting.heads.likely_tokens import LikelyTokens
from echodraft.drafting.heads.stepping import Assistant, Eagle3, Mtp
from echodraft.drafting.source import HeadChoice, Target
from echodraft.models.finding import find_head
from echodraft.util.errors import EchodraftError
from echodraft.util.progress import warn_once

_KINDS: dict[str, type[Head]] = {"eagle3": Eagle3, "dflash": DFlash, "gemma4-assistant": Assistant}
_MTP_TENSOR = ".nextn.eh_proj.weight"
# Other architectures may carry MTP layers too, but llama.cpp has no graph for them.
_RUNS_MTP = (
    "bailingmoe3 cohere2moe deepseek2 deepseek32 deepseek4 deepseek41 glm-dsa glm4moe glm5-next hy_v3 mellum mimo2 "
    "nemotron_h_moe qwen35 qwen35moe qwen3next qwen4exp step35 xing4_0"
)
_DFLASH_VARIANTS: dict[str, type[Head]] = {"markov_w1.weight": DSpark, "selector_hidden.weight": DFlash2}
_COMPARED_TOKENS = 512
_WARM_UP_STEPS = 3


def is_head(header: Header) -> bool:
    """Tell a head's file from a whole model, which may have a head inside it."""
    has_layers = any(name.startswith("blk.0.") for name in header.tensors)
    return header.architecture in _KINDS or (header.has(_MTP_TENSOR) and not has_layers)


def uses_mtp_layers(path: Path, choice: HeadChoice) -> bool:
    """Tell whether a model must be loaded with the head that is inside it."""
    header = read_header(path)
    if is_head(header):
        raise EchodraftError(f"{path} is a draft head, and cannot run alone. Give it to -md, and its model to -m.")
    return choice is True and _has_mtp(header)


def comes_with_head(path: Path) -> bool:
    return _has_mtp(read_header(path)) or find_head(path) is not None


def open_head_source(target: Target) -> Head | None:
    if not isinstance(target.backend, LlamaBackend):
        return None
    head = open_head(target.backend, target.head)
    if head:
        head.use_short_lists(LikelyTokens(target.tokenizer))
        _warm_up(head, target.backend)
    return head


def open_head(backend: LlamaBackend, choice: HeadChoice) -> Head | None:
    """A head that was named must work. One that was only found is left out, with a message, if it does not.

    It is freed with the back end.
    """
    target = backend.context
    try:
        with ExitStack() as resources:
            model = _load_head(target.model, target.config.engine, choice, resources)
            if not model:
                return None
            context = _head_context(model, target)
            resources.callback(context.close)
            head = _kind(model)(context, target.model)
            _try_out(head, backend)
            backend.resources.push(resources.pop_all())
            return head
    except EchodraftError as error:
        if choice is not True:
            raise
        warn_once(f"{error} Going on without a draft head.")
        return None


def head_companion(
    choice: HeadChoice, target: LlamaModel, config: EngineConfig, resources: ExitStack
) -> Companion | None:
    """Give a dry run the head, so that a GPU is left room for it."""
    with suppress(EchodraftError):  # the real load will say what is wrong with it
        model = _load_head(target, config, choice, resources)
        if model:
            return Companion(model, partial(_head_context, model))
    return None


def _load_head(target: LlamaModel, config: EngineConfig, choice: HeadChoice, resources: ExitStack) -> LlamaModel | None:
    """Return the model that holds the head: the target itself, or another file's, which is then loaded as it was."""
    if choice is True and target.has_mtp_layers:
        return target
    path = find_head(target.path) if choice is True else choice
    if not path:
        return None
    model = LlamaModel(path, read_header(path), config.for_drafter(), repack=target.repacked, mtp=True, dry=target.dry)
    resources.callback(model.close)
    cause = _misfit(model, target)
    if cause:
        raise EchodraftError(f"The draft head {path} cannot be used with {target.path}: {cause}.")
    return model


def _head_context(model: LlamaModel, target: Context) -> AttachedContext:
    mtp = issubclass(_kind(model), Mtp) and not model.target_layers
    return AttachedContext(model, target, mtp=mtp, encoder=_kind(model) is Eagle3)


def _kind(head: LlamaModel) -> type[Head]:
    kind = _KINDS.get(head.header.architecture, Mtp)
    variants = [variant for tensor, variant in _DFLASH_VARIANTS.items() if head.header.has(tensor)]
    return variants[0] if kind is DFlash and variants else kind


def _has_mtp(header: Header) -> bool:
    return header.architecture in _RUNS_MTP.split() and header.has(_MTP_TENSOR)


def _misfit(head: LlamaModel, target: LlamaModel) -> str | None:
    """Say why a head cannot draft for this model, if it cannot."""
    kind, size, architecture = _kind(head), target.vocabulary_size, target.header.architecture
    if head.vocabulary_size != size:
        return f"it has {head.vocabulary_size:,} tokens, and the model {size:,}"
    # Heads rename some unused tokens for their own purposes, such as a mask.
    compared = range(0, size, max(size // _COMPARED_TOKENS, 1))
    renamed = [token for token in compared if head.token_text(token) != target.token_text(token)]
    if len(renamed) > len(compared) // 10:
        return "it has another vocabulary"
    if kind is Mtp and not _has_mtp(head.header):
        return "llama.cpp finds no head in it that it can run"
    made_for = architecture  # the other kinds take any
    if kind is Mtp:
        made_for = head.header.architecture
    elif kind is Assistant:
        made_for = "gemma4"
    if made_for != architecture:
        return f"it was made for a {made_for} model, and this one is {architecture}"
    for expected, found in _widths(head, target):
        if expected != found:
            return f"it was made for hidden states of {expected:,} numbers, and the model's have {found:,}"
    last_layer = target.layers if kind is Eagle3 else target.layers - 1  # only EAGLE-3 can take the final state
    if not all(0 <= layer <= last_layer for layer in head.target_layers):
        return f"it reads layers {head.target_layers}, and the model has {target.layers}"
    return _unsupported_dflash(head) if issubclass(kind, DFlash) else None


def _widths(head: LlamaModel, target: LlamaModel) -> list[tuple[int, int]]:
    """List the widths that the head expects, each with what the model has."""
    if _kind(head) is not Eagle3:
        return [(head.output_width, target.output_width)]
    widths = [(int(head.setting("target_hidden_size") or 0), target.width)]
    has_own_matrices = {"token_embd.weight", "output.weight"} <= head.header.tensors.keys()
    if not has_own_matrices:
        widths.append((head.width, target.width))
    return widths


def _unsupported_dflash(head: LlamaModel) -> str | None:
    if head.setting("lilicorr.hidden_size"):
        return "it is of the kind LiliCorr, which echodraft does not run"
    if head.mask_token < 0 or head.setting("block_size") in ("0", "1"):
        return "it lacks a mask token or a block to fill"
    return None


def _try_out(head: Head, backend: LlamaBackend) -> None:
    """Guess a token, which packs the head's weights and shows whether they are sound."""
    backend.expose_hidden_states(head.hidden_layers)
    try:
        _run_one_token(head, backend)
        if backend.n_ctx > 2:
            logits = head.step({0: (0, 0)})[0].logits
            if np.isnan(logits).any() or not np.isfinite(logits.max()):
                raise EchodraftError(
                    f"The draft head in {head.context.model.path} is damaged: its logits are not numbers."
                )
    except EchodraftError:
        backend.expose_hidden_states([])
        raise
    finally:
        head.truncate(0, backend.truncate(0, 0))


def _warm_up(head: Head, backend: LlamaBackend) -> None:
    """Take a few steps, so that the short list is packed and a step's time is known."""
    if backend.n_ctx <= _WARM_UP_STEPS + 1:
        return
    _run_one_token(head, backend)
    head.step({0: (0, 0)})
    head.step_times.clear()
    for place in range(min(_WARM_UP_STEPS, head.depth)):
        head.step({0: (place, 0)})
    head.truncate(0, backend.truncate(0, 0))


def _run_one_token(head: Head, backend: LlamaBackend) -> None:
    entry = BatchEntry(0, [0], 1)
    head.observe(entry, 0, backend.forward(Batch([entry])).hidden[0])
