"""Compare each kind of draft head's guesses with llama-server's, on the same tiny files.

llama-server logs its drafts. Its answer is then followed through our back end, with a draft at each of the same places.
"""

import argparse
import random
import re
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.harness.servers import serving
from benchmarks.harness.tables import print_table
from echodraft.backends.base import BatchEntry
from echodraft.backends.llama.backend import LlamaBackend
from echodraft.backends.llama.kernels import Kernels, instruction_set
from echodraft.config.engine import EngineConfig

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from tiny_families import HEADS, with_head

DEPTH, TOKENS = 3, 200
TYPES = {"EAGLE-3": "draft-eagle3", "DFlash": "draft-dflash"}
LOGGED = re.compile(r"draft candidate +0, pos +\d+: +(\d+)|generate_draft: id=\d+, .*pos_next=(\d+)")


def their_drafts(server: Path, kind: str, model: Path, head: Path | bool, prompt: list[int]) -> tuple[list[int], dict]:
    """Return the prompt with its answer, and each draft by the position of the token before it."""
    log = model.with_suffix(".log")
    command = [server, "-m", model, "-t", 1, "-np", 1, "-c", 512, "--verbose", "--log-file", log]
    command += ["--spec-type", TYPES.get(kind, "draft-mtp"), "--spec-draft-n-max", DEPTH, "--spec-draft-p-min", 0]
    request = {"prompt": prompt, "n_predict": TOKENS, "seed": 1, "ignore_eos": True, "return_tokens": True}
    request["logit_bias"] = [[token, False] for token in range(131, 259)]  # half a character fails the request
    with serving(command + ([] if head is True else ["-md", head])) as client:
        text = prompt + client.post("/completion", json=request).raise_for_status().json()["tokens"]
    drafts, draft = {}, []
    for token, position in LOGGED.findall(log.read_text(errors="replace")):
        if token:
            draft.append(int(token))
        else:
            drafts[int(position)], draft = draft, []
    return text, drafts


def count_agreement(backend: LlamaBackend, text: list[int], drafts: dict[int, list[int]]) -> tuple[int, int]:
    same, held = [], 0
    for position, draft in drafts.items():
        backend.forward([BatchEntry(0, text[held:position], 1)])
        held = position
        for place, (before, theirs) in enumerate(zip([text[position], *draft], draft, strict=False)):
            same.append(backend.head.step({0: (place, before)})[0].logits.argmax() == theirs)
    return sum(same), len(same)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", type=Path, help="built from the llama.cpp that echodraft pins")
    server, rows = parser.parse_args().llama_server, []
    prompt, kernels = random.Random(0).choices(range(3, 131), k=40), Kernels(instruction_set=instruction_set())
    for kind in HEADS:
        with tempfile.TemporaryDirectory() as folder:
            model, head = with_head(Path(folder), kind)
            text, drafts = their_drafts(server, kind, model, head, prompt)
            with closing(
                LlamaBackend(EngineConfig(model=model, n_ctx=512, threads=1), kernels=kernels, head=head)
            ) as backend:
                rows.append((kind, *count_agreement(backend, text, drafts)))
    print_table("Guesses that are llama-server's", ["Head", "Same", "Of"], rows)


if __name__ == "__main__":
    main()
