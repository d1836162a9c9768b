"""A model's weights in llama.cpp, apart from the contexts that run them."""

import ctypes
from pathlib import Path

from echodraft.backends.model_watch import ModelWatch
from echodraft.models.gguf_header import Header
from echodraft.models.llama_library import api, load_model, uses_gpu


class LlamaModel:
    def __init__(self, path: Path, header: Header, *, gpu_layers: int, repack: bool, mtp: bool = False) -> None:
        """`mtp` loads the layers of the draft head too."""
        self.path, self.header, self.on_gpu = path, header, uses_gpu(gpu_layers)
        self.watch = ModelWatch(path)
        earlier = self.watch.mappings()
        try:
            self.handle = load_model(path, gpu_layers=gpu_layers, repack=repack, mtp=mtp)
        except BaseException:
            self.watch.close()
            raise
        self.watch.guard_mappings(earlier)
        self._vocabulary = api.llama_model_get_vocab(self.handle)
        self.vocabulary_size: int = api.llama_vocab_n_tokens(self._vocabulary)
        self.mask_token: int = api.llama_vocab_mask(self._vocabulary)
        self.width: int = api.llama_model_n_embd(self.handle)
        self.output_width: int = api.llama_model_n_embd_out(self.handle)
        self.layers: int = api.llama_model_n_layer(self.handle)
        self.window: int = api.llama_model_n_swa(self.handle)
        self.hybrid: bool = api.llama_model_is_hybrid(self.handle)
        self.recurrent: bool = self.hybrid or api.llama_model_is_recurrent(self.handle)

    def setting(self, key: str) -> str | None:
        """Return a value of the file's metadata. The key leaves out the architecture's prefix."""
        value, name = ctypes.create_string_buffer(64), f"{self.header.architecture}.{key}".encode()
        found = api.llama_model_meta_val_str(self.handle, name, value, len(value)) >= 0
        return value.value.decode(errors="replace") if found else None

    def token_text(self, token: int) -> bytes:
        return bytes(api.llama_vocab_get_text(self._vocabulary, token))

    def multiplied_bytes(self) -> int:
        """Count the weights that matrix products read. Embeddings are only looked up, unless they are tied."""
        tensors = self.header.tensors
        tables = ["per_layer_token_embd.weight", *(["token_embd.weight"] if "output.weight" in tensors else [])]
        return int(api.llama_model_size(self.handle)) - sum(tensors.get(name, 0) for name in tables)

    def uses_long_rope(self, cells: int) -> bool:
        """Phi and its kin have two sets of RoPE factors, and llama.cpp picks one by the size of the KV cache."""
        original = self.setting("rope.scaling.original_context_length") or self.setting("context_length")
        return self.header.has("rope_factors_long.weight") and cells > int(original or 0)

    def close(self) -> None:
        self.watch.close()
        api.llama_model_free(self.handle)
