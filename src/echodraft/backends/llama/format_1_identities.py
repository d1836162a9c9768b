"""Recognising a model's prompt files of format 1, which hold only a hash of a text that names the model and the build.

So this spells the text for this model under every build that is likely to have written it.
"""

from collections.abc import Iterator
from itertools import product

from echodraft.backends.llama import api
from echodraft.backends.llama.context import Context
from echodraft.config.model import ModelChanges, Placement
from echodraft.models.convert_version import predecessor_of
from echodraft.models.identity import content_identity, file_stamp, files_identity
from echodraft.models.splits import parts_of

_LLAMA_CPP = "0.3.38"
_ARITHMETIC = 3
_INSTRUCTION_SETS = (None, "scalar", "avx2", "avx-vnni", "avx512", "avx512-vnni", "neon", "neon-i8mm")
_AVX2, _AVX_VNNI = "AVX AVX2 F16C FMA BMI2", "AVX AVX_VNNI AVX2 F16C FMA BMI2"
# What llama.cpp finds in the generations of x86 processors since Haswell. The first is the portable wheel's too.
_X86_FEATURES = (
    _AVX2,
    _AVX_VNNI,
    f"{_AVX2} AVX512",
    f"{_AVX2} AVX512 AVX512_VNNI",
    f"{_AVX2} AVX512 AVX512_VBMI AVX512_VNNI",
    f"{_AVX2} AVX512 AVX512_VBMI AVX512_VNNI AVX512_BF16",
    f"{_AVX_VNNI} AVX512 AVX512_VBMI AVX512_VNNI AVX512_BF16",
    f"{_AVX_VNNI} AVX512 AVX512_VBMI AVX512_VNNI AVX512_BF16 AMX_INT8",
)
_ONCE_IGNORED = {"draft_gpu_layers", "op_offload", "ubatch_size"}


def format_1_texts(context: Context) -> list[str]:
    return [*_of_first_release(context), *_of_second_release(context)]


def _of_first_release(context: Context) -> Iterator[str]:
    """It knew a model by its path, size and time."""
    path, gpu_layers = context.model.path, context.config.engine.gpu_layers
    stamp = file_stamp(path)
    if predecessor := predecessor_of(files_identity(parts_of(path))):
        stamp = stamp[0], predecessor.size, predecessor.mtime_ns
    switch = (False, True)
    for layers, kernels, insists, packs, snapshots in product(
        {gpu_layers, None}, _kernels(context), switch, switch, (0, 7)
    ):
        model = f"{stamp}, {_LLAMA_CPP!r}, {-1 if layers is None else layers}"
        yield f"({model}, Kernels({kernels}, insists={insists}), {packs}, {snapshots})"


def _of_second_release(context: Context) -> Iterator[str]:
    engine, content = context.config.engine, content_identity(context.model.path)
    adapters = [(files_identity([path]), scale) for path, scale in engine.adapters]
    changes = ModelChanges.of(engine).replace(lora=[]).changed(), adapters
    placement = Placement.of(engine).replace(**Placement().model_dump(include=_ONCE_IGNORED))
    placements = {repr(each) for each in (False, {}, placement.changed(), placement.replace(gpu_layers=None).changed())}
    rollbacks = ("Replay", "Snapshots") if context.model.recurrent else ("Rollback",)
    for features, placed, kernels, rollback in product(_builds(), placements, _kernels(context), rollbacks):
        running = f"Kernels({kernels}), {_ARITHMETIC}, {context.uses_long_rope}, {rollback!r}"
        yield f"({content!r}, {_LLAMA_CPP!r}, {features!r}, {changes!r}, {placed}, ({running}))"


def _builds() -> set[bytes]:
    builds = {api.llama_print_system_info()}
    for features in _X86_FEATURES:
        listed = "".join(f"{name} = 1 | " for name in f"SSE3 SSSE3 {features} LLAMAFILE OPENMP REPACK".split())
        builds.add(f"CPU : {listed}".encode())
    return builds


def _kernels(context: Context) -> list[str]:
    """Those releases ignored -fa, so only --exact changed `flash` and `repack`."""
    now = context.config.kernels
    settings = {(None, True), (now.flash, now.repack)}
    return [
        f"flash={flash}, kv_types={now.kv_types}, repack={repack}, shared_kv={shared}, instruction_set={chosen!r}"
        for (flash, repack), shared, chosen in product(settings, (True, False), _INSTRUCTION_SETS)
    ]
