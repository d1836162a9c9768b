"""The settings that llama.cpp takes as it loads a model: where the weights go, and what is changed about the model."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from echodraft.config.settings import INT32, ONE_OR_MORE, Flag, Settings, commas

Count = Annotated[int, Field(ge=0, le=INT32)]
Frequency = Annotated[float, Field(ge=0, le=1e30)]  # 0 stands for the model's own
MetadataValue = bool | Annotated[int, Field(ge=-(2**63), lt=2**63)] | float | str
_METADATA_TYPES: dict[str, Any] = {
    "int": int,
    "float": float,
    "bool": {"true": True, "false": False}.__getitem__,
    "str": str,
}
_MOST_METADATA_BYTES = 127
ALL_LAYERS = INT32
# llama.cpp's other spellings of on, off and auto.
_SWITCH_WORDS = {"true": "on", "enabled": "on", "1": "on", "false": "off", "disabled": "off", "0": "off", "-1": "auto"}


def _switch_word(given: Any) -> str:
    word = str(given).lower()
    return _SWITCH_WORDS.get(word, word)


FlashAttention = Annotated[
    Literal["on", "off", "auto"],
    BeforeValidator(_switch_word),
    Flag(
        "-fa --flash-attn",
        "Flash attention: on, off or auto. off leaves attention to llama.cpp's kernels, so the output is not exact.",
        env="LLAMA_ARG_FLASH_ATTN",
    ),
]


def _layers_or_all(given: Any) -> Any:
    """llama.cpp takes -1 for as many as fit, and any other negative number for all."""
    if str(given) in ("auto", "-1"):
        return None
    return ALL_LAYERS if re.fullmatch(r"all|-\d+", str(given)) else given


def _numbers(text: str) -> list[str]:
    return commas(text.replace("/", ","))


Layers = Annotated[Count | None, BeforeValidator(_layers_or_all)]


def _none_for_zero(scale: float | None) -> float | None:
    return scale or None


def _check_override(text: str) -> str:
    pattern, equals, _ = text.rpartition("=")
    if not equals:
        raise ValueError(f"it must be PATTERN=BUFFER, as in exps=CPU, not {text!r}.")
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is no regular expression ({error}).") from None
    return text


def _scaled_adapters(text: str) -> list[tuple[str, float]]:
    adapters = []
    for entry in commas(text):
        name, _, scale = entry.rpartition(":")
        adapters.append((name, float(scale)))
    return adapters


def _with_scale(adapter: Any) -> Any:
    return adapter if isinstance(adapter, tuple | list) else (adapter, 1.0)


def _metadata(text: str) -> list[tuple[str, Any]]:
    return [_metadata_entry(entry) for entry in commas(text)]


def _metadata_entry(entry: str) -> tuple[str, Any]:
    if found := re.fullmatch(r"([^=]+)=(\w+):(.*)", entry):
        key, type_name, value = found.groups()
        with suppress(KeyError):  # an unknown type, or a bool that is neither true nor false
            return key, _METADATA_TYPES[type_name](value)
    raise ValueError("it must be KEY=TYPE:VALUE, with a type of int, float, bool or str.")


def _check_metadata(values: dict[str, Any]) -> dict[str, Any]:
    for part in (*values.keys(), *values.values()):
        if not 0 < len(str(part).encode()) <= _MOST_METADATA_BYTES:
            raise ValueError(f"a key or a value must have 1 to {_MOST_METADATA_BYTES} bytes.")
    return values


class Placement(Settings):
    """None of this matters without a GPU."""

    gpu_layers: Annotated[
        Layers,
        Flag(
            "-ngl --n-gpu-layers --gpu-layers",
            "Layers on the GPU, or all. Default: as many as fit.",
            env="LLAMA_ARG_N_GPU_LAYERS",
            usual=True,
        ),
    ] = None
    draft_gpu_layers: Annotated[
        Layers,
        Flag(
            "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl",
            "Layers on the GPU of a draft model, or of a head in its own file. Default: all, if the model uses it.",
            env="LLAMA_ARG_N_GPU_LAYERS_DRAFT",
        ),
    ] = None
    devices: Annotated[
        list[str], ONE_OR_MORE, Flag("-dev --device", "The GPUs to use, or none.", env="LLAMA_ARG_DEVICE", parse=commas)
    ] = []
    split_mode: Annotated[
        Literal["none", "layer", "row", "tensor"],
        Flag("-sm --split-mode", "How GPUs share the model: none, layer, row or tensor.", env="LLAMA_ARG_SPLIT_MODE"),
    ] = "layer"
    tensor_split: Annotated[
        list[Annotated[float, Field(ge=0)]],
        Field(max_length=16),
        Flag("-ts --tensor-split", "Each GPU's share, as in 3,1.", env="LLAMA_ARG_TENSOR_SPLIT", parse=_numbers),
    ] = []
    main_gpu: Annotated[
        int,
        Field(ge=-INT32, le=INT32),
        Flag("-mg --main-gpu", "The GPU to use with -sm none, or -1 for no GPU.", env="LLAMA_ARG_MAIN_GPU"),
    ] = 0
    override_tensor: Annotated[
        list[Annotated[str, AfterValidator(_check_override)]],
        ONE_OR_MORE,
        Flag(
            "-ot --override-tensor",
            "PATTERN=BUFFER puts the matching tensors in that buffer, as in exps=CPU.",
            env="LLAMA_ARG_OVERRIDE_TENSOR",
            parse=commas,
        ),
    ] = []
    cpu_moe: Annotated[bool, Flag("-cmoe --cpu-moe", "Keep all experts on the CPU.", env="LLAMA_ARG_CPU_MOE")] = False
    n_cpu_moe: Annotated[
        Count, Flag("-ncmoe --n-cpu-moe", "Keep the experts of this many layers on the CPU.", env="LLAMA_ARG_N_CPU_MOE")
    ] = 0
    n_cpu_ffn: Annotated[
        Count,
        Flag(
            "-ncffn --n-cpu-ffn",
            "Keep the dense feed-forward weights of this many layers on the CPU.",
            env="LLAMA_ARG_N_CPU_FFN",
        ),
    ] = 0
    kv_offload: Annotated[
        bool,
        Flag("--kv-offload/--no-kv-offload -kvo/-nkvo", "Keep the KV cache on the GPU.", env="LLAMA_ARG_KV_OFFLOAD"),
    ] = True
    op_offload: Annotated[
        bool, Flag("--op-offload/--no-op-offload", "In prefill, send the weights that are on the CPU to the GPU.")
    ] = True
    ubatch_size: Annotated[
        int,
        Field(ge=1, le=65_536),
        Flag("-ub --ubatch-size", "The most tokens in a pass on a GPU.", env="LLAMA_ARG_UBATCH"),
    ] = 512

    @property
    def is_placed(self) -> bool:
        """Tell whether the user has said where weights go."""
        moved = self.override_tensor or self.cpu_moe or self.n_cpu_moe or self.n_cpu_ffn
        return self.gpu_layers is not None or bool(moved)


class Fitting(Settings):
    """How the settings that the user left unset are fitted to a GPU's free memory."""

    fit: Annotated[
        Literal["on", "off"],
        BeforeValidator(_switch_word),
        Flag("-fit --fit", "Whether to fit the context and the layers to the GPU: on or off.", env="LLAMA_ARG_FIT"),
    ] = "on"
    fit_target: Annotated[
        list[Count],
        ONE_OR_MORE,
        Field(min_length=1, max_length=16),
        Flag(
            "-fitt --fit-target",
            "MiB to leave free on each GPU, or a list of them. Default: 1024.",
            env="LLAMA_ARG_FIT_TARGET",
            parse=_numbers,
        ),
    ] = [1024]
    fit_ctx: Annotated[
        Count, Flag("-fitc --fit-ctx", "The shortest context that fitting may choose.", env="LLAMA_ARG_FIT_CTX")
    ] = 4096


class Rope(Settings):
    """These have the names of llama.cpp's context parameters. The model's own value stands for one that is None."""

    rope_scaling_type: Annotated[
        Literal["none", "linear", "yarn"] | None,
        Flag("--rope-scaling", "none, linear or yarn.", env="LLAMA_ARG_ROPE_SCALING_TYPE"),
    ] = None
    rope_freq_base: Annotated[
        Frequency | None,
        Flag("--rope-freq-base", "RoPE's base frequency.", env="LLAMA_ARG_ROPE_FREQ_BASE"),
    ] = None
    rope_freq_scale: Annotated[
        Frequency | None,
        AfterValidator(_none_for_zero),
        Flag("--rope-freq-scale", "The factor for RoPE's frequencies.", env="LLAMA_ARG_ROPE_FREQ_SCALE"),
        Flag(
            "--rope-scale",
            "The inverse of --rope-freq-scale.",
            env="LLAMA_ARG_ROPE_SCALE",
            parse=lambda text: 1 / float(text),
        ),
    ] = None
    yarn_orig_ctx: Annotated[
        Count | None, Flag("--yarn-orig-ctx", "The context before YaRN.", env="LLAMA_ARG_YARN_ORIG_CTX")
    ] = None
    yarn_ext_factor: Annotated[
        float | None, Flag("--yarn-ext-factor", "YaRN's share of extrapolation.", env="LLAMA_ARG_YARN_EXT_FACTOR")
    ] = None
    yarn_attn_factor: Annotated[
        float | None, Flag("--yarn-attn-factor", "YaRN's scale of attention.", env="LLAMA_ARG_YARN_ATTN_FACTOR")
    ] = None
    yarn_beta_slow: Annotated[
        float | None, Flag("--yarn-beta-slow", "YaRN's high correction.", env="LLAMA_ARG_YARN_BETA_SLOW")
    ] = None
    yarn_beta_fast: Annotated[
        float | None, Flag("--yarn-beta-fast", "YaRN's low correction.", env="LLAMA_ARG_YARN_BETA_FAST")
    ] = None


class ModelChanges(Rope):
    """Saved prompts are keyed by all of these, and none applies to a draft model."""

    lora: Annotated[
        list[Annotated[tuple[Path, float] | Path, BeforeValidator(_with_scale)]],
        ONE_OR_MORE,
        Flag("--lora", "LoRA adapters. In Python, each is a path, or a path and a scale.", parse=commas),
        Flag("--lora-scaled", "Adapters with scales, as in style.gguf:0.5.", parse=_scaled_adapters),
    ] = []
    override_kv: Annotated[
        dict[str, MetadataValue],
        BeforeValidator(lambda given: dict(given) if isinstance(given, list) else given),
        AfterValidator(_check_metadata),
        Flag("--override-kv", "Values in place of the file's metadata. As a flag: KEY=TYPE:VALUE.", parse=_metadata),
    ] = {}

    @property
    def adapters(self) -> list[tuple[Path, float]]:
        return list(map(_with_scale, self.lora))
