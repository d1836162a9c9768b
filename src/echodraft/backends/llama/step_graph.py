"""A learned head's step as a small graph of ggml's, which our kernels run on the model's threads."""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.base import Logits, PassFailed
from echodraft.backends.llama import ggml
from echodraft.backends.llama.context import Context
from echodraft.backends.llama.kernels import enabled_for_thread
from echodraft.backends.llama.weight_rows import WeightRows

Floats = NDArray[np.float32]
_MOST_TENSORS = 32  # in an arena
_WEIGHTS_USAGE = 1


class StepWeights(NamedTuple):
    """state  = linear x + bias + down (silu(gate x) * up x)
    logits = output (state * scale + shift)
    """

    linear: WeightRows
    gate: WeightRows
    up: WeightRows
    down: WeightRows
    output: WeightRows
    bias: WeightRows  # these have one row
    scale: WeightRows
    shift: WeightRows


class _Graph(NamedTuple):
    handle: int
    inputs: int  # tensors
    states: int
    logits: int


class StepGraph:
    """It runs on the CPU, wherever the model does. The model's context must have our kernels."""

    def __init__(self, weights: StepWeights, model_context: Context) -> None:
        self._model_context = model_context
        self._state_width, self._columns = len(weights.linear.data), len(weights.output.data)
        self._input_width = weights.linear.width
        self._graphs: dict[int, _Graph] = {}  # by rows
        instruction_set = model_context.config.kernels.instruction_set
        assert instruction_set and model_context.hook
        with ExitStack() as self._resources:
            with enabled_for_thread(instruction_set, keeps_packed=True) as hook:
                self._backend = ggml.dev_init(ggml.dev_by_type(ggml.CPU_DEVICE), None)
            self._resources.callback(ggml.backend_free, self._backend)
            hook.tuning = model_context.hook.tuning
            arena = self._new_arena()
            self._weights = [ggml.new_tensor_2d(arena, each.type, each.width, len(each.data)) for each in weights]
            ggml.buffer_set_usage(self._allocate(arena), _WEIGHTS_USAGE)
            for tensor, each in zip(self._weights, weights, strict=True):
                data = np.ascontiguousarray(each.data)
                ggml.tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
            self._resources = self._resources.pop_all()

    def run(self, inputs: Floats) -> tuple[Floats, Logits]:
        """Return the next states and their logits, a row for each row of inputs."""
        rows = len(inputs)
        if rows not in self._graphs:
            self._graphs[rows] = self._build(rows)
        graph = self._graphs[rows]
        inputs = np.ascontiguousarray(inputs, np.float32).reshape(rows, self._input_width)
        ggml.tensor_set(graph.inputs, inputs.ctypes.data, 0, inputs.nbytes)
        ggml.cpu_set_threads(self._backend, self._model_context.threads)
        if ggml.graph_compute(self._backend, graph.handle) != 0:
            raise PassFailed("A step of the learned head failed; memory may have run out.")
        return _read(graph.states, rows, self._state_width), _read(graph.logits, rows, self._columns)

    def close(self) -> None:
        self._resources.close()

    def _build(self, rows: int) -> _Graph:
        arena = self._new_arena()
        linear, gate, up, down, output, bias, scale, shift = self._weights
        inputs = ggml.new_tensor_2d(arena, ggml.F32, self._input_width, rows)
        direct = ggml.mul_mat(arena, linear, inputs)
        gated = ggml.swiglu_split(arena, ggml.mul_mat(arena, gate, inputs), ggml.mul_mat(arena, up, inputs))
        graph = ggml.new_graph(arena, _MOST_TENSORS, False)
        for first in (direct, gated):  # products of one input that are neighbours become one job
            ggml.build_forward(graph, first)
        states = ggml.add(arena, ggml.add(arena, ggml.mul_mat(arena, down, gated), direct), bias)
        logits = ggml.mul_mat(arena, output, ggml.add(arena, ggml.mul(arena, states, scale), shift))
        for result in (states, logits):
            ggml.set_output(result)
        ggml.build_forward(graph, logits)
        self._allocate(arena)
        return _Graph(graph, inputs, states, logits)

    def _new_arena(self) -> int:
        size = _MOST_TENSORS * ggml.tensor_overhead() + ggml.graph_overhead(_MOST_TENSORS, False)
        arena = ggml.init(ggml.InitParams(size, None, True))
        self._resources.callback(ggml.free, arena)
        return arena

    def _allocate(self, arena: int) -> int:
        buffer = ggml.alloc_tensors(arena, self._backend)
        if not buffer:
            raise MemoryError
        self._resources.callback(ggml.buffer_free, buffer)
        return buffer


def _read(tensor: int, rows: int, width: int) -> Floats:
    values = np.empty((rows, width), np.float32)
    ggml.tensor_get(tensor, values.ctypes.data, 0, values.nbytes)
    return values
