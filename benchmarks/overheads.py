"""What our kernels cost at load, and how much of decoding is spent outside llama.cpp."""

import argparse
import random
import sys
import time
from contextlib import closing
from pathlib import Path

from processes import run
from tables import print_table, spread

from echodraft.chat.completion import outcome_of
from echodraft.chat.request import ChatRequest
from echodraft.config.engine import EngineConfig
from echodraft.config.sampling import SamplingParams
from echodraft.measure.workloads import built_in
from echodraft.models.llama_library import api
from echodraft.runtime import Runtime

SAMPLINGS = SamplingParams(), SamplingParams(temperature=0.7, top_k=20, top_p=0.95, seed=0)
PROMPTS = 3
_LOAD = """
import sys, time, echodraft
from echodraft import load
started = time.perf_counter()
engine = load(sys.argv[1], 8192, slots=1, kernels=sys.argv[2])
print(time.perf_counter() - started)
engine.generate(list(range(300, 556)), max_tokens=16)
"""


def load_costs(model: Path, rounds: int) -> list[str]:
    """The first load of each kind measures its cost curve, and is left out."""
    pairs = [[run(sys.executable, "-c", _LOAD, model, kind) for kind in ("auto", "stock")] for _ in range(rounds + 1)]
    size = model.stat().st_size / 1e9
    return [
        spread(ours.peak_mb / stock.peak_mb for ours, stock in pairs[1:]),
        spread((float(ours.output) - float(stock.output)) / size for ours, stock in pairs[1:]),
    ]


def shares_outside(model: Path, tokens: int) -> list[str]:
    decode, passes = api.llama_decode, []

    def timed(*arguments: object) -> int:
        started = time.perf_counter()
        status = decode(*arguments)
        passes.append(time.perf_counter() - started)
        return status

    api.llama_decode = timed
    samples = built_in("edit", "rewrite", "chat", "floor")
    random.Random(0).shuffle(samples)
    cells = []
    with closing(Runtime.open(EngineConfig(model=model, n_ctx=2048, slots=1))) as runtime:
        for sampling, group in zip(SAMPLINGS, (samples[:PROMPTS], samples[PROMPTS : 2 * PROMPTS]), strict=True):
            shares = []
            for sample in group:
                stats = outcome_of(runtime.submit(ChatRequest(sample.prompt, tokens, sampling)).result()).stats
                shares.append(100 * (1 - sum(passes[len(passes) + 1 - stats.passes :]) / stats.decode_s))
            cells.append(spread(shares, 1))
    api.llama_decode = decode
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()
    header = [
        "",
        "Peak memory over stock's",
        "Loading, more seconds a GB",
        "Outside llama.cpp: greedy, %",
        "Sampling, %",
    ]
    loads = [load_costs(model, args.rounds) for model in args.models]  # first: a child's peak counts its parent's
    rows = (
        [model.stem, *cells, *shares_outside(model, args.tokens)]
        for model, cells in zip(args.models, loads, strict=True)
    )
    print_table("Overheads", header, rows)


if __name__ == "__main__":
    main()
