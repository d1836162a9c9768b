"""A model's weights in llama.cpp, apart from the contexts that run them."""

import math
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from echodraft.backends.llama import api
from echodraft.backends.llama.devices import all_devices
from echodraft.backends.llama.header import Header
from echodraft.backends.llama.library import first_cause, load_model, logged_errors, metadata
from echodraft.backends.llama.load_params import load_params, uses_gpu
from echodraft.backends.llama.model_watch import ModelWatch
from echodraft.backends.llama.weight_rows import TokenMatrices, map_token_matrices
from echodraft.config.engine import EngineConfig
from echodraft.util.errors import EchodraftError
from echodraft.util.progress import warn_once


class LlamaModel:
    def __init__(
        self, path: Path, header: Header, config: EngineConfig, *, repack: bool, mtp: bool = False, dry: bool = False
    ) -> None:
        """`mtp` loads the layers of the draft head too. A `dry` model allocates nothing, and cannot run."""
        self.path, self.header, self.on_gpu = path, header, uses_gpu(config)
        self.has_mtp_layers, self.repacked, self.dry = mtp, repack, dry
        self._params, self._overrides = load_params(config, repack=repack, mtp=mtp, dry=dry), config.override_kv
        self.watch = ModelWatch(path)
        earlier, log = self.watch.mappings(), list[str]()
        try:
            self.handle = load_model(path, self._params, log)
        except BaseException:
            self.watch.close()
            raise
        try:
            _check_overrides(config.override_kv, "".join(log))
        except EchodraftError:
            self.close()
            raise
        self.watch.guard_mappings(earlier)
        self.log = log if dry else None  # its contexts add to it
        used = re.findall(r"using device (\S+) ", "".join(log))
        self.devices = [device for name in used for device in all_devices() if device.name == name]
        self._vocabulary = api.llama_model_get_vocab(self.handle)
        self.vocabulary_size: int = api.llama_vocab_n_tokens(self._vocabulary)
        self.mask_token: int = api.llama_vocab_mask(self._vocabulary)
        self.width: int = api.llama_model_n_embd(self.handle)
        self.output_width: int = api.llama_model_n_embd_out(self.handle)
        self.trained_context: int = api.llama_model_n_ctx_train(self.handle)
        self.layers: int = api.llama_model_n_layer(self.handle)
        self.window: int = api.llama_model_n_swa(self.handle)
        self.hybrid: bool = api.llama_model_is_hybrid(self.handle)
        self.recurrent: bool = self.hybrid or api.llama_model_is_recurrent(self.handle)
        count = api.llama_model_target_layer_ids_n(self.handle)
        # A draft head's file names the layers of its target whose inputs it takes.
        self.target_layers: list[int] = api.llama_model_target_layer_ids(self.handle)[:count] if count else []
        self.selector_candidates: int = api.llama_model_dflash_selector_top_k(self.handle)  # of a DFlash 2 head

    def setting(self, key: str) -> str | None:
        """Return a value of the file's metadata. The key leaves out the architecture's prefix."""
        name = f"{self.header.architecture}.{key}"
        return str(self._overrides[name]).lower() if name in self._overrides else metadata(self.handle, name)

    def load_adapter(self, path: Path) -> api.llama_adapter_lora_p:
        """It is freed with the model."""
        with logged_errors() as errors:
            adapter = api.llama_adapter_lora_init(self.handle, bytes(path))
        if not adapter:
            raise EchodraftError(f"The LoRA adapter {path} cannot be used with {self.path} ({first_cause(errors)}).")
        if api.llama_adapter_get_alora_n_invocation_tokens(adapter):
            raise EchodraftError(
                f"{path} is an activated LoRA (aLoRA), which must apply only after its invocation tokens. echodraft "
                "applies an adapter to every token, so it cannot use this one."
            )
        return adapter

    @cached_property
    def token_matrices(self) -> TokenMatrices:
        earlier = self.watch.mappings()
        matrices = map_token_matrices(self.path, self.width)
        self.watch.guard_mappings(earlier)
        return matrices

    def token_text(self, token: int) -> bytes:
        return bytes(api.llama_vocab_get_text(self._vocabulary, token))

    def multiplied_bytes(self) -> int:
        """Count the weights that matrix products read. Embeddings are only looked up, unless they are tied."""
        tensors = self.header.tensors
        tables = ["per_layer_token_embd.weight", *(["token_embd.weight"] if "output.weight" in tensors else [])]
        return int(api.llama_model_size(self.handle)) - sum(tensors.get(name, 0) for name in tables)

    @property
    def short_rope_limit(self) -> float:
        """Phi and its kin have two sets of RoPE factors. llama.cpp takes the second if the KV cache has more cells."""
        original = self.setting("rope.scaling.original_context_length") or self.trained_context
        return int(original) if self.header.has("rope_factors_long.weight") else math.inf

    def close(self) -> None:
        self.watch.close()
        api.llama_model_free(self.handle)


def _check_overrides(keys: Iterable[str], log: str) -> None:
    """llama.cpp goes on with the file's own value where it cannot use an override, and only its log tells."""
    if wrong := re.search(r"Bad metadata override type for key '(.*)', expected (\w+) but got (\w+)", log):
        key, expected, given = wrong.groups()
        raise EchodraftError(f"override_kv (--override-kv): {key} must be of the type {expected}, not {given}.")
    used = re.findall(r"Using metadata override \(.*?\) '(.*?)' = ", log)
    for key in keys:
        if key not in used:
            warn_once(f"llama.cpp reads no key {key} of this model, so its override (--override-kv) changes nothing.")
