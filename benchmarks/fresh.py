"""Drafted over plain decoding on text with little to copy, and what each source of guesses adds there."""

import argparse
import random
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from prompts import SPEC_BENCH, prompts_for
from tables import print_table, spread

from echodraft.backends.opening import Setup
from echodraft.chat.completion import result_of
from echodraft.chat.request import ChatRequest
from echodraft.chat.templates import ChatTemplate
from echodraft.decoding.sampling import Sampling
from echodraft.drafting.cost import CostModel
from echodraft.drafting.lookup import Lookup
from echodraft.runtime import Runtime

SLOW = 0.97  # of plain
ROW_COST = 0.15  # in the ablations, whose differences are smaller than the clock's noise
FEWEST_TOKENS = 8  # a shorter answer's speed says nothing


class _FixedCosts(CostModel):
    def curve(self, rows: int, longest: int, context: int) -> list[float]:
        return [1 + ROW_COST * drafted for drafted in range(longest + 1)]


def on_the_clock(runtime: Runtime, requests: list[ChatRequest]) -> list[str]:
    """The drafter starts empty. Each prompt is read once, and answered both ways in a random order."""
    lookup, ratios = runtime.lookup.twin(), []
    for request in requests:
        results = {
            draft: result_of(runtime.complete(runtime.prompter.prepare(replace(request, draft=draft), lookup)))
            for draft in random.sample((True, False), 2)
        }
        if results[True].tokens != results[False].tokens:
            raise RuntimeError("Drafting changed an output.")
        if len(results[True].tokens) >= FEWEST_TOKENS:
            ratios.append(results[True].stats.tokens_per_second / results[False].stats.tokens_per_second)
    return [spread(ratios), f"{sum(ratio < SLOW for ratio in ratios)} of {len(ratios)}", f"{ratios[0]:.2f}"]


def ablated(runtime: Runtime, requests: list[ChatRequest], without: str) -> str:
    general = Lookup(tokenizer=runtime.tokenizer, general=without != "the general corpus")
    lookup, tokens, cost = general.twin(without=["runner-up"] * (without == "runner-ups")), 0, 0.0
    for request in requests:
        completion = runtime.prompter.prepare(request, lookup)
        if without == "the noise":
            completion.generation.sampler.known_noise = lambda: None
        stats = result_of(runtime.complete(completion)).stats
        tokens, cost = tokens + stats.passes + stats.accepted - 1, cost + stats.passes - 1 + ROW_COST * stats.drafted
    return f"{tokens / cost:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with traces/chat.jsonl and spec_bench.jsonl")
    parser.add_argument("-m", "--model", type=Path, required=True)
    parser.add_argument("--cells", nargs="+", default=["chat@0", "chat@0.7"], help="WORKLOAD@TEMPERATURE, or spec")
    parser.add_argument("--prompts", type=int, default=20, help="for each cell")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--ablations", action="store_true", help="under a fixed cost curve, in place of the clock")
    args = parser.parse_args()
    names = [
        each for name in args.cells for each in ([f"spec/{c}@0" for c in SPEC_BENCH] if name == "spec" else [name])
    ]
    with closing(Runtime.open(Setup(args.model, n_ctx=2048))) as runtime:
        cells = {}
        for name in names:
            workload, temperature = name.split("@")
            prompts = prompts_for(args.data, workload, args.prompts, ChatTemplate(runtime.tokenizer))
            cells[name] = [
                ChatRequest(prompt, args.tokens, Sampling(float(temperature), seed))
                for seed, prompt in enumerate(prompts)
            ]
        if not args.ablations:
            rows = ([name, *on_the_clock(runtime, requests)] for name, requests in cells.items())
            return print_table(args.model.stem, ["", "Over plain", f"Under {SLOW}", "The first request"], rows)
        runtime.decoder.planner.costs = _FixedCosts()
        rows = (
            [
                without or "nothing",
                *(
                    ablated(runtime, each, without) if without != "the noise" or each[0].sampling.temperature else ""
                    for each in cells.values()
                ),
            ]
            for without in ("", "the general corpus", "runner-ups", "the noise")
        )
        return print_table(args.model.stem, ["Without", *cells], rows)


if __name__ == "__main__":
    main()
