"""What a model would take of each device's memory, found by loading it with nothing allocated.

llama.cpp's C interface has no call for this, so the figures come from its log.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from echodraft.backends.llama.context import Context
from echodraft.backends.llama.context_opening import check_causal, context_config, longest_context
from echodraft.backends.llama.header import read_header
from echodraft.backends.llama.kernels import gpu_kernels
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


class Companion(NamedTuple):
    """A model that will run beside the target, loaded dry. It may be the target itself."""

    model: LlamaModel
    make_context: Callable[[Context], Context]  # given the target's


CompanionLoader = Callable[[LlamaModel, EngineConfig, ExitStack], Companion | None]  # given the target and its settings


class DryRun:
    """A model in one placement, with its companions."""

    def __init__(self, config: EngineConfig, mtp: bool = False, companions: Sequence[CompanionLoader] = ()) -> None:
        self._config, self._kernels = config, replace(gpu_kernels(config), instruction_set=None)
        with ExitStack() as resources:
            path = Path(config.model)
            self.model = LlamaModel(path, read_header(path), config, repack=False, mtp=mtp, dry=True)
            resources.callback(self.model.close)
            check_causal(self.model)
            self.longest = longest_context(self.model, config)
            loaded = [load(self.model, config, resources) for load in companions]
            self._companions = [companion for companion in loaded if companion]
            self._models = {self.model, *(companion.model for companion in self._companions)}
            self._weights = sum(map(_weight_bytes, self._models), Counter[str]())
            self._resources = resources.pop_all()

    def bytes_needed(self, n_ctx: int, snapshots: int) -> Counter[str]:
        """Count by the name of each device. Of the host's memory, only the caches are counted."""
        logs = [model.log for model in self._models if model.log is not None]
        for log in logs:
            log.clear()
        smallest = context_config(self.model, self._config, self._kernels)
        with ExitStack() as resources:
            context = Context(
                self.model, replace(smallest, n_ctx=n_ctx, slots=self._config.slots or 1), snapshots=snapshots
            )
            resources.callback(context.close)
            for companion in self._companions:
                with suppress(EchodraftError):  # the real load will say what is wrong with it
                    resources.callback(companion.make_context(context).close)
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
