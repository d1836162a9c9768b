"""Compare each kind of draft head's guesses with llama-server's, on the same tiny files.

llama-server logs its batches, drafts included. Its answer is then followed through our back end, with a draft at each
of the same places.
"""

import os
import random
import re
import subprocess
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

import httpx
import pytest
from helpers import wait_until
from tiny_families import HEADS, with_head

from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.llama.kernels import Kernels, instruction_set
from echodraft.backends.llama.opening import open_llama
from echodraft.config.engine import EngineConfig
from echodraft.decoding.sequences import Sequences
from echodraft.drafting.heads.opening import open_head, uses_mtp_layers

DEPTH = 3
TOKENS = 200
LEAST_AGREEMENT = 0.99  # the two round differently, which can decide a near tie
TYPES = {"EAGLE-3": "draft-eagle3", "DFlash": "draft-dflash", "DFlash 2": "draft-dflash2"}
TYPES |= dict.fromkeys(["DSpark", "DSpark after an anchor"], "draft-dspark")
DRAFT = re.compile(r"generate_draft: id=\d+, .*#draft=(\d+), pos_next=(\d+)")
ROW = re.compile(r": id = +(\d+) \(")


@pytest.fixture
def llama_server():
    if not os.environ.get("LLAMA_SERVER"):
        pytest.skip("set LLAMA_SERVER to a llama-server built from the llama.cpp that echodraft pins")
    return Path(os.environ["LLAMA_SERVER"])


@contextmanager
def running(command: list[object], log: Path):
    """Start llama-server on a free port of loopback, and yield its address. Its log is complete afterwards."""

    def address():
        assert process.poll() is None, log.read_text(errors="replace")[-2000:]
        return re.search(r"listening on (http://\S+)", log.read_text(errors="replace"))

    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", "0", "--verbose"]
    environment = os.environ | {"LLAMA_BATCH_DEBUG": "2"}
    with (
        log.open("wb") as output,
        subprocess.Popen(arguments, stdout=output, stderr=output, env=environment) as process,
    ):
        try:
            wait_until(address)
            url = address()[1]
            wait_until(lambda: httpx.get(f"{url}/health", trust_env=False).is_success)
            yield url
        finally:
            process.terminate()


def their_drafts(server: Path, kind: str, model: Path, head: Path | bool, prompt: list[int]) -> tuple[list[int], dict]:
    """Return the prompt with its answer, and each draft by the position of the token before it."""
    log = model.with_suffix(".log")
    command = [server, "-m", model, "-t", 1, "-np", 1, "-c", 512]
    command += ["--spec-type", TYPES.get(kind, "draft-mtp"), "--spec-draft-n-max", DEPTH, "--spec-draft-p-min", 0]
    request = {"prompt": prompt, "n_predict": TOKENS, "seed": 1, "ignore_eos": True, "return_tokens": True}
    request["logit_bias"] = [[token, False] for token in range(131, 259)]  # half a character fails the request
    if head is not True:
        command += ["-md", head]
    with running(command, log) as url:
        reply = httpx.post(f"{url}/completion", json=request, timeout=600, trust_env=False)
    text = prompt + reply.raise_for_status().json()["tokens"]
    drafts = {}
    logged = log.read_text(errors="replace")
    for found in DRAFT.finditer(logged):
        rows = islice(ROW.finditer(logged, found.end()), 1, 1 + int(found[1]))
        drafts[int(found[2])] = [int(row[1]) for row in rows]
    return text, drafts


def count_agreement(sequences: Sequences, text: list[int], drafts: dict[int, list[int]]) -> tuple[int, int]:
    same = []
    held = 0
    for position, draft in drafts.items():
        sequences.forward(Batch([BatchEntry(0, text[held:position], 1)]))
        held = position
        for place, (before, theirs) in enumerate(zip([text[position], *draft], draft, strict=False)):
            logits, tokens = sequences.sources[0].step({0: (place, before)})[0]
            same.append((logits.argmax() if tokens is None else tokens[logits.argmax()]) == theirs)
    return sum(same), len(same)


@pytest.mark.parametrize("kind", HEADS)
def test_a_head_drafts_what_llama_server_drafts(kind, llama_server, tmp_path):
    model, head = with_head(tmp_path, kind)
    prompt = random.Random(0).choices(range(3, 131), k=40)
    text, drafts = their_drafts(llama_server, kind, model, head, prompt)
    config = EngineConfig(model=model, n_ctx=512, threads=1)
    kernels = Kernels(instruction_set=instruction_set())
    with closing(open_llama(config, kernels, mtp=uses_mtp_layers(model, head))) as backend:
        same, compared = count_agreement(Sequences(backend, [open_head(backend, head)]), text, drafts)
    assert compared > TOKENS
    assert same >= LEAST_AGREEMENT * compared
