"""Engines that run in this process, a pass at a time."""

import ctypes
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import llama_cpp
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from echodraft.chat.request import ChatRequest
from echodraft.config.engine import EngineConfig
from echodraft.decoding.generation import Generation
from echodraft.engine.loading import load_runtime
from echodraft.engine.runtime import Runtime

N_CTX = 4096
Settings = tuple[int, int]  # the lengths of a match and of a draft


def copy_kv(source: object, target: object) -> None:
    """Reading a prompt takes longer than the decoding that is measured, so each is read once and copied."""
    size = llama_cpp.llama_state_seq_get_size(source, 0)
    state = (ctypes.c_uint8 * size)()
    llama_cpp.llama_state_seq_get_data(source, state, size, 0)
    if not llama_cpp.llama_state_seq_set_data(target, state, size, 0):
        raise RuntimeError("The KV cache could not be copied.")


def by_pass(runtime: Runtime, generation: Generation, at_least: int = 1) -> Iterator[list[int]]:
    """Step the loop by hand, since contenders take turns and the scheduler would run ahead.

    After the first token, a turn lasts until it has `at_least` tokens.
    """
    decoder, tokens, wanted = runtime.decoder, [], 1
    decoder.admit(generation)
    try:
        while not generation.done:
            decoder.step([generation])
            tokens += [step.token for step in generation.take_update().steps]
            if len(tokens) >= wanted or (tokens and generation.done):
                yield tokens
                tokens, wanted = [], at_least
    finally:
        decoder.release(generation, finished=generation.done)


class Ours:
    def __init__(self, model: Path, draft: bool, kernels: str = "stock") -> None:
        self.runtime = load_runtime(EngineConfig(model=model, n_ctx=N_CTX, slots=1, kernels=kernels))
        self.context = self.runtime.decoder.backend.context.handle
        self.draft = draft

    def read(self, prompt: list[int]) -> float:
        """Read a prompt, and return the time to its first token."""
        generation = self._generation(ChatRequest(prompt, 2, draft=self.draft))
        next(by_pass(self.runtime, generation))
        return generation.stats.first_token_s

    def take_prompt(self, reader: "Ours", prompt: list[int]) -> None:
        decoder = self.runtime.decoder
        held = decoder.backend.restore(0, reader.runtime.decoder.backend.save(0))
        decoder.prompts.slots[0].tokens = prompt[:held]

    def passes(self, request: ChatRequest) -> Iterator[list[int]]:
        return by_pass(self.runtime, self._generation(replace(request, draft=self.draft)))

    def _generation(self, request: ChatRequest) -> Generation:
        return self.runtime.prepare(request).generation


class Bindings:
    """llama-cpp-python's Llama, through its leanest call."""

    def __init__(self, model: Path, threads: int, draft_model: object = None) -> None:
        self.llama = llama_cpp.Llama(
            str(model),
            n_ctx=N_CTX,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=True,
            draft_model=draft_model,
            logits_all=draft_model is not None,
            verbose=False,
        )

    @classmethod
    def with_lookup(cls, model: Path, threads: int, settings: Settings) -> "Bindings":
        match, draft = settings
        return cls(model, threads, LlamaPromptLookupDecoding(max_ngram_size=match, num_pred_tokens=draft))

    def take_prompt(self, reader: Ours, prompt: list[int]) -> None:
        copy_kv(reader.context, self.llama.ctx)
        self.llama.input_ids[: len(prompt)], self.llama.n_tokens = prompt, len(prompt) - 1

    def passes(self, prompt: list[int], limit: int) -> Iterator[list[int]]:
        for token in islice(self.llama.generate(prompt, temp=0, top_k=1), limit):
            if llama_cpp.llama_vocab_is_eog(self.llama._model.vocab, token):
                return
            yield [token]
