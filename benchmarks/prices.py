"""What drafting and exactness cost, and whether bench's capacity prediction holds."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from clock import prompts_for
from contenders import N_CTX, Ours
from processes import ECHODRAFT, run
from tables import spread
from turns import race

import echodraft
from echodraft import defaults
from echodraft.backends.opening import Setup
from echodraft.chat.templates import ChatTemplate
from echodraft.measure.workloads import built_in
from echodraft.models.finding import find_gguf
from echodraft.runtime import Runtime


def first_token_ratios(ours: Ours, prompts: list[list[int]]) -> list[float]:
    ratios = []
    for prompt in prompts:
        times = {True: 0.0, False: 0.0}
        for ours.draft in (True, False, False, True):
            ours.runtime.decoder.prompts.truncate(0, 0)
            times[ours.draft] += ours.read(prompt)
        ratios.append(times[True] / times[False])
    return ratios


def capacity_ratio(model: Path) -> float:
    """Predict a mix from one run of bench, and then serve that mix for real with a new engine."""
    edits, chats = built_in("edit")[:3], built_in("chat", "floor")[:7]
    with tempfile.TemporaryDirectory() as folder:
        rows = (
            {"workload": name, "messages": s.prompt}
            for name, group in (("edit", edits), ("chat", chats))
            for s in group
        )
        (prompts := Path(folder, "mix.json")).write_text(json.dumps(list(rows)))
        done = run(*ECHODRAFT, "bench", "-m", model, "-f", prompts, "-n", 40, "--mix", "edit=0.3,chat=0.7", "--json")
    with echodraft.load(model) as engine:
        started = time.perf_counter()
        tokens = sum(
            engine.generate(s.prompt, 40).stats.output_tokens for s in random.Random(0).sample(edits + chats, 10)
        )
        real = tokens / (time.perf_counter() - started)
    return json.loads(done.output)["capacity"]["modes"]["drafted"]["tokens_per_second"] / real


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with traces/WORKLOAD.jsonl")
    data, model = parser.parse_args().data, find_gguf(defaults.MODEL)
    plain, exact = Ours(model, draft=False), Ours(model, draft=True)
    template = ChatTemplate(plain.runtime.tokenizer)
    print(f"First token over plain: {spread(first_token_ratios(plain, prompts_for(data, 'chat', 12, template)), 3)}")
    plain.draft, exact.runtime = False, Runtime.open(Setup(model, n_ctx=N_CTX, exact=True, kernels="stock"))
    speeds, reads = [], []
    for prompt in prompts_for(data, "code_edit", 4, template):
        reads.append(exact.read(prompt) / plain.read(prompt))
        laps = race({"plain": plain.passes(prompt, 96), "exact": exact.passes(prompt, 96)})
        speeds.append(laps["exact"].speed / laps["plain"].speed)
    print(f"Exact ({exact.runtime.opened.kernels}) over plain on edits: {spread(speeds)}; first token {spread(reads)}")
    print(f"Capacity, predicted over real: {capacity_ratio(model):.3f}")


if __name__ == "__main__":
    main()
