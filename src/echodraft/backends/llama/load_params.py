"""Spelling a configuration as llama.cpp's parameters for loading a model."""

import ctypes
from collections.abc import Mapping

from echodraft.backends.llama import api
from echodraft.backends.llama.devices import all_devices, has_gpu
from echodraft.backends.llama.library import logged_errors
from echodraft.config.engine import EngineConfig
from echodraft.config.model import ALL_LAYERS, Placement
from echodraft.util.errors import EchodraftError

_SPLIT_MODES = ("none", "layer", "row", "tensor")
_EXPERTS, _DENSE = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps", r"\.ffn_(up|down|gate)\."
_MOST_LAYERS = 1024
_METADATA_FIELDS = {int: "val_i64", float: "val_f64", bool: "val_bool", str: "val_str"}  # in the order of their tags


class _TensorOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def uses_gpu(placement: Placement) -> bool:
    no_main_gpu = placement.split_mode == "none" and placement.main_gpu < 0
    if no_main_gpu or placement.gpu_layers == 0 or placement.devices == ["none"]:
        return False
    return has_gpu()


def load_params(
    config: EngineConfig, *, repack: bool = True, mtp: bool = False, dry: bool = False
) -> api.llama_model_params:
    """llama.cpp keeps pointers into the result, which must therefore outlive the model."""
    with logged_errors():
        api.llama_backend_init()
    params = api.llama_model_default_params()
    params.use_extra_bufts = repack
    params.load_mtp = mtp
    params.kv_overrides = _metadata(config)
    if dry:
        params.no_alloc, params.load_mode = True, api.LLAMA_LOAD_MODE_NONE
    devices, overrides = _devices(config), _tensor_overrides(config)
    params.arrays = devices, overrides
    params.tensor_buft_overrides = ctypes.addressof(overrides)
    on_gpu = uses_gpu(config)
    if on_gpu:
        params.n_gpu_layers = -1 if config.gpu_layers in (None, ALL_LAYERS) else config.gpu_layers
        params.split_mode, params.main_gpu = _SPLIT_MODES.index(config.split_mode), config.main_gpu
        params.tensor_split = (ctypes.c_float * api.llama_max_devices())(*config.tensor_split)
    if config.devices or not on_gpu:  # with no list, llama.cpp would send large passes to a GPU even at -ngl 0
        params.devices = ctypes.addressof(devices)
    return params


def _named(known: Mapping[str, int], name: str, flag: str) -> int:
    if name not in known:
        raise EchodraftError(f"{flag} names {name!r}, and this build of llama.cpp has only {', '.join(known)}.")
    return known[name]


def _devices(placement: Placement) -> "ctypes.Array[ctypes.c_void_p]":
    known = {device.name: device.handle for device in all_devices()}
    named = [_named(known, name, "--device") for name in placement.devices if name != "none"]
    return (ctypes.c_void_p * (len(named) + 1))(*(named if uses_gpu(placement) else ()))


def _tensor_overrides(placement: Placement) -> "ctypes.Array[_TensorOverride]":
    pairs = [each.rpartition("=")[::2] for each in placement.override_tensor]
    for layers, weights in ((placement.n_cpu_moe, _EXPERTS), (placement.n_cpu_ffn, _DENSE)):
        pairs += [(rf"blk\.{layer}{weights}", "CPU") for layer in range(min(layers, _MOST_LAYERS))]
    if placement.cpu_moe:
        pairs.append((_EXPERTS, "CPU"))
    known = {device.buffer_name: device.buffer_type for device in all_devices()}
    overrides = [_TensorOverride(pattern.encode(), _named(known, name, "--override-tensor")) for pattern, name in pairs]
    return (_TensorOverride * (len(overrides) + 1))(*overrides)


def _metadata(config: EngineConfig) -> "ctypes.Array[api.llama_model_kv_override]":
    entries = (api.llama_model_kv_override * (len(config.override_kv) + 1))()
    for entry, (key, value) in zip(entries, config.override_kv.items(), strict=False):
        entry.tag, entry.key = list(_METADATA_FIELDS).index(type(value)), key.encode()
        setattr(entry.value, _METADATA_FIELDS[type(value)], value.encode() if isinstance(value, str) else value)
    return entries
