"""The engine's configuration: what `load` takes, and every command that runs a model."""

import re
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field, model_validator
from typing_extensions import Self

from echodraft.config.model import Fitting, FlashAttention, ModelChanges, Placement
from echodraft.config.settings import AUTOMATIC, INT32, Flag, Settings, clamped
from echodraft.util.paths import as_utf8

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MOST_CELLS = 2**23  # of context, in all slots together
LONGEST_DRAFT = 64
CACHE_RAM_MIB = 2048
# The most slots that are chosen automatically.
_MOST_SLOTS = 4
_MOST_BATCH_SLOTS = 8
_MOST_LEARNING_SLOTS = 32

KvType = Literal["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"]
KV_TYPE: KvType = "f16"
Threads = Annotated[Annotated[int, Field(ge=1, le=512)] | None, AUTOMATIC]


def _count_or_automatic(text: str) -> str | None:
    return None if re.fullmatch(r"0+|-\d+", text.strip()) else text


class _Engine(Settings):
    model: Annotated[
        str | Path,
        Flag(
            "-m --model -hf -hfr --hf-repo",
            "A GGUF file, a model folder or a Hugging Face name (name:quant for GGUF).",
            env="LLAMA_ARG_HF_REPO LLAMA_ARG_MODEL",
            usual=True,
        ),
    ] = Field(default=MODEL, kw_only=False)
    n_ctx: Annotated[
        Annotated[int, Field(ge=0, le=MOST_CELLS)] | None,
        Flag(
            "-c --ctx-size",
            "The context length of each request. Default: the model's own, cut to what memory holds; 0 does not cut.",
            env="LLAMA_ARG_CTX_SIZE",
            usual=True,
        ),
        Flag(
            "--kv-unified-per-slot",
            "The context length of each request. It overrides -c.",
            env="LLAMA_ARG_KV_UNIFIED_PER_SLOT",
        ),
    ] = Field(default=None, kw_only=False)
    slots: Annotated[
        Annotated[int, Field(ge=1, le=64)] | None,
        AUTOMATIC,
        Flag(
            "-np --parallel",
            f"Requests decoded together. -1 or None is up to {_MOST_SLOTS}, or {_MOST_BATCH_SLOTS} for batch, "
            "where that costs no memory and changes no token.",
            env="LLAMA_ARG_N_PARALLEL",
            parse=clamped(-1),
            usual=True,
        ),
    ] = None
    threads: Annotated[
        Threads,
        Flag(
            "-t --threads",
            "Default, and for 0 or less: one a core, and fewer while some are busy.",
            env="LLAMA_ARG_THREADS",
            parse=_count_or_automatic,
            usual=True,
        ),
    ] = None
    batch_threads: Annotated[
        Threads, Flag("-tb --threads-batch", "Threads for prefill. Default: as for -t.", parse=_count_or_automatic)
    ] = None
    backend: Annotated[Literal["llama.cpp", "transformers"], Flag("--backend", "llama.cpp or transformers.")] = (
        "llama.cpp"
    )
    kernels: Annotated[
        Literal["auto", "stock"], Flag("--kernels", "auto for echodraft's own on the CPU, or stock for llama.cpp's.")
    ] = "auto"
    exact: Annotated[
        bool | None,
        Flag(
            "--exact/--no-exact",
            "On, nothing changes a token, whichever kernels run. Off, a GPU's passes are not padded, so drafting can.",
        ),
    ] = None
    flash_attn: FlashAttention = "auto"
    cache_type_k: Annotated[
        KvType | None,
        Flag(
            "-ctk --cache-type-k",
            "The type of the KV cache's keys, such as q8_0. Default: f16.",
            env="LLAMA_ARG_CACHE_TYPE_K",
        ),
    ] = None
    cache_type_v: Annotated[
        KvType | None,
        Flag("-ctv --cache-type-v", "The type of the KV cache's values. Default: f16.", env="LLAMA_ARG_CACHE_TYPE_V"),
    ] = None
    head: Annotated[bool, Flag("--head/--no-head", "Draft with the model's own or learned head, if it has one.")] = True
    draft_model: Annotated[
        str | Path | None,
        Flag(
            "-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf",
            "A draft head's file, or a small model with the same vocabulary, in place of the model's own head.",
            env="LLAMA_ARG_SPEC_DRAFT_HF_REPO LLAMA_ARG_SPEC_DRAFT_MODEL",
        ),
    ] = None
    rule: Annotated[
        Literal["mixer", "classic"], Flag("--rule", "How to draft: mixer, or classic for llama.cpp's rule.")
    ] = "mixer"
    max_draft: Annotated[
        Annotated[int, Field(ge=0, le=255)] | None,
        Flag(
            "--spec-draft-n-max", "The longest draft. Default: 64, or 8 for classic.", env="LLAMA_ARG_SPEC_DRAFT_N_MAX"
        ),
    ] = None
    general_corpus: Annotated[
        bool, Flag("--general-corpus/--no-general-corpus", "Draft from the corpus that ships with echodraft.")
    ] = True
    static: Annotated[Path | None, Flag("-lcs --lookup-cache-static --static", "A corpus file to draft from.")] = None
    dynamic: Annotated[
        Path | None, Flag("-lcd --lookup-cache-dynamic --dynamic", "A history file, which keeps outputs across runs.")
    ] = None
    cache_ram: Annotated[
        Annotated[int, Field(ge=-1, le=INT32)] | None,
        Flag(
            "-cram --cache-ram",
            f"MiB for the prompt cache; -1 is no limit. Default: {CACHE_RAM_MIB}, or half of what is free.",
            env="LLAMA_ARG_CACHE_RAM",
            parse=clamped(-1),
        ),
    ] = None
    cache_dir: Annotated[Path | None, Flag("--cache-dir", "A folder that keeps the prompt cache across runs.")] = None
    cache_dir_size: Annotated[
        int, Field(ge=1, le=INT32), Flag("--cache-dir-size", "The most MiB to keep in --cache-dir.")
    ] = 8192
    chat_template: Annotated[
        Annotated[str, Field(min_length=1)] | None,
        Flag(
            "--chat-template",
            "A Jinja template, or chatml, in place of the model's own.",
            env="LLAMA_ARG_CHAT_TEMPLATE",
            parse=as_utf8,
        ),
    ] = None
    chat_template_file: Annotated[
        Path | None,
        Flag(
            "--chat-template-file",
            "A file with a chat template, or a tokenizer_config.json.",
            env="LLAMA_ARG_CHAT_TEMPLATE_FILE",
        ),
    ] = None
    chat_format: Annotated[
        str | None,
        Flag(
            "--chat-format", "How the model marks reasoning and calls, such as hermes. Default: as its template shows."
        ),
    ] = None


class EngineConfig(Fitting, Placement, ModelChanges, _Engine):
    most_slots: ClassVar[int] = _MOST_SLOTS

    @model_validator(mode="after")
    def _check(self) -> Self:
        slots = self.slots or 1
        if self.n_ctx == 1 or (self.n_ctx or 0) * slots > MOST_CELLS:
            raise ValueError(f"The context length (-c, n_ctx) must be from 2 to {MOST_CELLS // slots:,}.")
        if self.backend != "llama.cpp":
            for_llama = ("cache_type_k", "cache_type_v", *ModelChanges.model_fields)
            unsupported = [name for name in for_llama if getattr(self, name)]
            if self.flash_attn == "off":
                unsupported.append("flash_attn")
            if unsupported:
                raise ValueError(f"{self.label(unsupported[0])} is for the llama.cpp back end only.")
        if self.draft_model is not None and self.rule != "mixer":
            raise ValueError("A draft model (-md) votes in the mixer, so it cannot go with the classic rule.")
        return self

    def for_drafter(self) -> Self:
        """Return the settings of a draft model or a head's file. Its rounding cannot change the output."""
        on_cpu = self.gpu_layers == 0 and self.draft_gpu_layers is None
        no_overrides = Placement().model_dump(include={"override_tensor", "cpu_moe", "n_cpu_moe", "n_cpu_ffn"})
        layers = 0 if on_cpu else self.draft_gpu_layers
        return self.replace(exact=False, fit="off", gpu_layers=layers, **no_overrides, **dict(ModelChanges()))

    def for_encoder(self, model: str | Path, n_ctx: int | None) -> "EngineConfig":
        """Return the settings of a model that embeds or ranks beside this one: it shares only the hardware."""
        shared = self.model_dump(include={"threads", "kernels", "devices", "split_mode", "main_gpu"})
        return EngineConfig(model=model, n_ctx=n_ctx, gpu_layers=0 if self.gpu_layers == 0 else None, **shared)

    @property
    def kv_types(self) -> tuple[str, str]:
        return self.cache_type_k or KV_TYPE, self.cache_type_v or KV_TYPE

    @property
    def model_name(self) -> str:
        """What responses call the model: never a whole path."""
        return Path(self.model).name if Path(self.model).exists() else str(self.model)

    @property
    def longest_draft(self) -> int:
        """The classic rule does not weigh costs, so its drafts are kept short."""
        if self.max_draft is not None:
            return self.max_draft
        return 8 if self.rule == "classic" else LONGEST_DRAFT


class BatchConfig(EngineConfig):
    """A batch may use more slots, since it has rows to fill them and only its total time matters."""

    most_slots = _MOST_BATCH_SLOTS


class LearningConfig(EngineConfig):
    """`learn` wants only many tokens, and its answers are short."""

    most_slots = _MOST_LEARNING_SLOTS
