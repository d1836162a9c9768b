"""The engines that `clock.py` races. Each decodes from the same prompt tokens with the same kernels."""

import ctypes
import os
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import httpx
import llama_cpp
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from echodraft.backends.machine import default_threads
from echodraft.backends.opening import Setup
from echodraft.chat.request import ChatRequest
from echodraft.decoding.generation import Generation
from echodraft.decoding.sampling import Sampler, Sampling
from echodraft.drafting.proposer import Sources
from echodraft.drafting.rules import Guess
from echodraft.runtime import Runtime

N_CTX = 4096
SERVER_MODES = {
    "ngram-simple": "--spec-ngram-simple-size-n {match} --spec-ngram-simple-size-m {draft}",
    "ngram-map-k": "--spec-ngram-map-k-size-n {match} --spec-ngram-map-k-size-m {draft}",
    "ngram-map-k4v": "--spec-ngram-map-k4v-size-n {match} --spec-ngram-map-k4v-size-m {draft}",
    "ngram-mod": "--spec-ngram-mod-n-match {match} --spec-ngram-mod-n-min 3 --spec-ngram-mod-n-max {draft}",
    "ngram-cache": "",
}


Settings = dict[str, tuple[int, int]]  # each peer's match and draft lengths


def copy_kv(source: object, target: object) -> None:
    """Reading a prompt takes longer than the decoding that is measured, so each is read once and copied."""
    size = llama_cpp.llama_state_seq_get_size(source, 0)
    state = (ctypes.c_uint8 * size)()
    llama_cpp.llama_state_seq_get_data(source, state, size, 0)
    if not llama_cpp.llama_state_seq_set_data(target, state, size, 0):
        raise RuntimeError("The KV cache could not be copied.")


class Ours:
    def __init__(self, model: Path, draft: bool) -> None:
        self.runtime = Runtime.open(Setup(model, n_ctx=N_CTX, kernels="stock"))
        self.context = self.runtime.decoder.backend._context
        self.draft = draft

    def read(self, prompt: list[int]) -> float:
        """Read a prompt, and return the time to its first token."""
        generation = self._generation(ChatRequest(prompt, 2, draft=self.draft))
        next(self._by_pass(generation))
        return generation.stats.first_token_s

    def take_prompt(self, reader: "Ours", prompt: list[int]) -> None:
        copy_kv(reader.context, self.context)
        self.runtime.decoder._slots[0].held = list(prompt)
        self.runtime.decoder.backend._lengths[0] = len(prompt)

    def save_prompt(self, prompt: list[int], path: Path) -> None:
        """Write a slot file for llama-server. If it read the prompt itself, rounding could change its answer."""
        tokens = (llama_cpp.llama_token * len(prompt))(*prompt)
        if not llama_cpp.llama_state_seq_save_file(self.context, bytes(path), 0, tokens, len(prompt)):
            raise RuntimeError(f"The KV cache could not be written to {path}.")

    def passes(self, prompt: list[int], limit: int, temperature: float = 0.0) -> Iterator[list[int]]:
        return self._by_pass(
            self._generation(ChatRequest(prompt, limit, Sampling(temperature, seed=0), draft=self.draft))
        )

    def passes_knowing(self, prompt: list[int], answer: list[int]) -> Iterator[list[int]]:
        """The ceiling: the same loop with a drafter that knows the answer."""
        generation, oracle = self._generation(ChatRequest(prompt, len(answer))), _Oracle(answer)
        generation.sampler, generation.sources = oracle, Sources(oracle)
        return self._by_pass(generation)

    def _generation(self, request: ChatRequest) -> Generation:
        return self.runtime.prepare(request).generation

    def _by_pass(self, generation: Generation) -> Iterator[list[int]]:
        """Step the loop by hand, since contenders take turns and the scheduler would run ahead."""
        decoder = self.runtime.decoder
        decoder.admit(generation)
        try:
            while not generation.done:
                decoder.step([generation])
                if steps := generation.take_update().steps:
                    yield [step.token for step in steps]
        finally:
            decoder.release(generation, finished=generation.done and not isinstance(generation.sampler, _Oracle))


class _Oracle(Sampler):
    """It samples too, so that a rounding difference cannot lead the output away from the answer."""

    def __init__(self, answer: list[int]) -> None:
        super().__init__(Sampling(), [])
        self.rest = answer

    def choose(self, logits, allowed=None):
        super().choose(logits, allowed)
        token, *self.rest = self.rest
        return token

    def start(self, *texts):
        return self

    def guess(self, curve, limit, forced):
        tokens = self.rest[: min(limit, curve.longest)]
        token_time = min(time / rows for rows, time in enumerate(curve.times[: len(tokens) + 1], 1))
        return Guess(tokens, [1.0] * len(tokens), [token_time] * len(tokens), [0] * len(tokens))

    def verified(self, tokens, logits):
        pass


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
        match, draft = settings["llama-cpp-python"]
        return cls(model, threads, LlamaPromptLookupDecoding(max_ngram_size=match, num_pred_tokens=draft))

    def take_prompt(self, reader: Ours, prompt: list[int]) -> None:
        copy_kv(reader.context, self.llama.ctx)
        self.llama.input_ids[: len(prompt)], self.llama.n_tokens = prompt, len(prompt) - 1

    def passes(self, prompt: list[int], limit: int) -> Iterator[list[int]]:
        for token in islice(self.llama.generate(prompt, temp=0, top_k=1), limit):
            if llama_cpp.llama_vocab_is_eog(self.llama._model.vocab, token):
                return
            yield [token]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command: Sequence[object], variables: dict[str, str] | None = None) -> Iterator[httpx.Client]:
    """Start a server on loopback, and yield a client once it is healthy."""
    port = free_port()
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | (variables or {})
    process = subprocess.Popen(arguments, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=900, trust_env=False) as client:
            client.pid = process.pid
            while not _healthy(client):
                if process.poll() is not None:
                    raise RuntimeError(f"This did not start: {' '.join(arguments)}")
                time.sleep(0.1)
            yield client
    finally:
        process.terminate()
        process.wait()


def _healthy(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def llama_server(program: Path, model: Path, settings: Settings, mode: str, *extra: object) -> list[object]:
    match, draft = settings.get(mode, settings["ngram-simple"])  # the map modes refine that rule
    drafting = ["--spec-type", mode, *SERVER_MODES.get(mode, "").format(match=match, draft=draft).split()]
    return [program, "-m", model, "-t", default_threads(), "--cache-ram", 0, *drafting, *extra]


def server_complete(client: httpx.Client, prompt: list[int], limit: int) -> dict:
    """Return the answer's `tokens`, and its timings."""
    request = {"prompt": prompt, "n_predict": limit, "temperature": 0, "top_k": 1, "return_tokens": True}
    answer = client.post("/completion", json=request).raise_for_status().json()
    return answer["timings"] | {"tokens": answer["tokens"]}
