"""Drafted over plain decoding on text with little to copy, and what each source of guesses adds there."""

import argparse
from pathlib import Path

from benchmarks.harness.contenders import Ours
from benchmarks.harness.prompts import SPEC_BENCH, prompts_for
from benchmarks.harness.tables import print_table, spread
from benchmarks.harness.turns import race
from echodraft.chat.completion import outcome_of
from echodraft.chat.request import ChatRequest
from echodraft.chat.templates.chat_template import ChatTemplate
from echodraft.config.sampling import SamplingParams
from echodraft.drafting.cost import CostModel
from echodraft.drafting.lookup import Lookup
from echodraft.engine.runtime import Runtime

SLOW = 0.97  # of plain
ROW_COST = 0.15  # in the ablations, whose differences are smaller than the clock's noise
FEWEST_TOKENS = 8  # a shorter answer's speed says nothing
ABLATIONS = ("nothing", "the general corpus", "the noise", "earlier requests")


class _FixedCosts(CostModel):
    reshaping = 0.0

    def curve(self, rows: int, longest: int, context: int) -> list[float]:
        return [1 + ROW_COST * drafted for drafted in range(longest + 1)]


def on_the_clock(plain: Ours, drafted: Ours, requests: list[ChatRequest]) -> list[str]:
    """The drafter starts empty. Each prompt is read once, and then both ways take turns, pass by pass."""
    drafted.runtime.lookup, ratios = drafted.runtime.lookup.fork(), []
    for request in requests:
        plain.read(request.prompt)
        drafted.take_prompt(plain, request.prompt)
        laps = race({"plain": plain.passes(request), "drafted": drafted.passes(request)})
        if laps["plain"].tokens != laps["drafted"].tokens:
            raise RuntimeError("Drafting changed an output.")
        if len(laps["plain"].tokens) >= FEWEST_TOKENS:
            ratios.append(laps["drafted"].speed / laps["plain"].speed)
    return [spread(ratios), f"{min(ratios):.2f}", f"{sum(ratio < SLOW for ratio in ratios)} of {len(ratios)}"]


def ablated(runtime: Runtime, requests: list[ChatRequest], without: str) -> str:
    if without == "the noise" and not requests[0].sampling.temperature:
        return ""
    lookup, tokens, cost = Lookup(tokenizer=runtime.tokenizer, general=without != "the general corpus"), 0, 0.0
    for request in requests:
        completion = runtime.prompter.prepare(request, lookup.fork() if without == "earlier requests" else lookup)
        if without == "the noise":
            completion.generation.sampler.known_noise = lambda: None
        stats = outcome_of(runtime.submit(completion).result()).stats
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
    drafted, cells = Ours(args.model, True, "auto"), {}
    for name in names:
        workload, temperature = name.split("@")
        prompts = prompts_for(args.data, workload, args.prompts, ChatTemplate(drafted.runtime.tokenizer))
        cells[name] = [
            ChatRequest(prompt, args.tokens, SamplingParams(temperature=float(temperature), seed=seed))
            for seed, prompt in enumerate(prompts)
        ]
    if args.ablations:
        drafted.runtime.decoder.planner.costs = _FixedCosts()
        rows = ([gone, *(ablated(drafted.runtime, each, gone) for each in cells.values())] for gone in ABLATIONS)
        print_table(args.model.stem, ["Without", *cells], rows)
    else:
        plain = Ours(args.model, False, "auto")
        rows = ([name, *on_the_clock(plain, drafted, requests)] for name, requests in cells.items())
        print_table(args.model.stem, ["", "Over plain", "The slowest", f"Under {SLOW}"], rows)


if __name__ == "__main__":
    main()
