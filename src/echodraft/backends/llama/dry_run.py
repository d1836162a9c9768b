"""What a model would take of each device's memory, found by loading it with nothing allocated.

llama.cpp's C interface has no call for this, so the figures come from its log.
"""

import re
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from echodraft.backends.llama.context import Context
from echodraft.backends.llama.context_opening import check_causal, context_config, longest_context
from echodraft.backends.llama.heads.opening import HeadChoice, find_head_model, head_context, load_target
from echodraft.backends.llama.kernels import Kernels
from echodraft.backends.llama.model import LlamaModel
from echodraft.config.engine import EngineConfig
from echodraft.util.errors import EchodraftError

HOST = "CPU"
_MIB = 1 << 20
_LAYER_DEVICE = re.compile(r"layer +(\d+) assigned to device (\S+),")
_TENSOR = re.compile(r"create_tensor: loading tensor (\S+)\n(?:tensor \S+ \(.*\) buffer type overridden to (\S+))?")
_CACHE = re.compile(r"layer +\d+: dev = (\S+)|: size = +([\d.]+) MiB \(")
_COMPUTE = re.compile(r"(\S+) compute buffer size = +([\d.]+) MiB")
_INPUT = re.compile(r"(\w+_)?(token|position)_(embd|types)\.")


class DryRun:
    """A model in one placement, with its draft head or draft model."""

    def __init__(self, config: EngineConfig, kernels: Kernels, head: HeadChoice, draft_model: Path | None) -> None:
        self._config, self._kernels = config, replace(kernels, instruction_set=None)
        with ExitStack() as resources:
            self.model = load_target(Path(config.model), head, config, repack=False, dry=True)
            resources.callback(self.model.close)
            check_causal(self.model)
            self.longest = longest_context(self.model, config)
            self._head = self._draft_model = None
            with suppress(EchodraftError):  # the real load will say what is wrong with the head
                self._head = find_head_model(self.model, config, head, resources, repack=False)
            if draft_model:
                self._draft_model = load_target(draft_model, False, config.for_drafter(), repack=False, dry=True)
                resources.callback(self._draft_model.close)
            self._models = {self.model, self._head, self._draft_model} - {None}
            self._weights = sum((_weight_bytes(model) for model in self._models if model), Counter[str]())
            self._resources = resources.pop_all()

    def bytes_needed(self, n_ctx: int, snapshots: int) -> Counter[str]:
        """Count by the name of each device. Of the host's memory, only the caches are counted."""
        logs = [model.log for model in self._models if model and model.log is not None]
        for log in logs:
            log.clear()
        chosen = context_config(self.model, self._config, self._kernels)
        chosen = replace(chosen, n_ctx=n_ctx, slots=self._config.slots or 1)
        with ExitStack() as resources:
            context = Context(self.model, chosen, snapshots=snapshots)
            resources.callback(context.close)
            if self._head:
                with suppress(EchodraftError):
                    resources.callback(head_context(self._head, context).close)
            if self._draft_model:
                unpadded = replace(chosen, kernels=replace(self._kernels, padded=False))
                resources.callback(Context(self._draft_model, unpadded, snapshots=snapshots).close)
            return sum((_context_bytes("".join(log)) for log in logs), self._weights)

    def close(self) -> None:
        self._resources.close()


def _weight_bytes(model: LlamaModel) -> Counter[str]:
    """A tensor lies with its layer unless it was overridden. Embeddings stay on the host, but tied ones are loaded
    a second time as the output matrix.
    """
    log = "".join(model.log or ())
    devices = [device for _, device in _LAYER_DEVICE.findall(log)]  # the last is the output's
    unused = set(re.findall(r"model has unused tensor (\S+)", log))
    sizes, looked_up = Counter[str](), set()
    for name, overridden in _TENSOR.findall(log):
        layer = re.match(r"blk\.(\d+)\.", name)
        if name in unused or (layer and int(layer[1]) >= model.layers and not model.has_mtp_layers):
            continue
        if _INPUT.match(name) and name not in looked_up:
            looked_up.add(name)
            continue
        device = overridden or devices[int(layer[1]) if layer else -1]
        if device != HOST:
            sizes[device] += model.header.tensors.get(name, 0)
    return sizes


def _context_bytes(log: str) -> Counter[str]:
    """Each cache lists the devices of its layers, and then gives its whole size."""
    sizes, layers = Counter[str](), list[str]()
    for device, mebibytes in _CACHE.findall(log):
        if device:
            layers.append(device)
            continue
        for each in layers:
            sizes[each] += int(float(mebibytes) * _MIB / len(layers))
        layers.clear()
    for device, mebibytes in _COMPUTE.findall(log):
        if device != HOST:
            sizes[device] += int(float(mebibytes) * _MIB)
    return sizes
