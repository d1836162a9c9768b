"""What trees and a learned head gain on chat, by the minutes of learning.

The model's answers are recorded once, and replayed for each way of drafting. Only accepted rows are recorded, so replay
has fewer of the model's runners-up than a real run. The last column is timed on real runs, which take turns.
"""

import argparse
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness.in_process import decode_speeds, turns_of
from benchmarks.harness.processes import ECHODRAFT
from benchmarks.harness.prompts import prompts_for
from benchmarks.harness.tables import machine, print_table, ratios
from echodraft.backends.base import OUTPUT_STATES
from echodraft.chat.request import ChatRequest
from echodraft.config.engine import EngineConfig
from echodraft.config.sampling import SamplingParams
from echodraft.drafting.cost import CostModel
from echodraft.drafting.learned.opening import load_learned_head
from echodraft.drafting.lookup import LookupRequest
from echodraft.drafting.planner import Planner
from echodraft.drafting.source import DraftSource
from echodraft.engine.loading import load_runtime
from echodraft.engine.runtime import Runtime
from echodraft.tools.learn.answering import Recording
from echodraft.tools.learn.answers import Answer
from echodraft.tools.learn.scoring import Replay, Score

LONGEST_PROMPT = 500
TURN_TOKENS = 8
FREE = 1e-4  # the cost of a row, where only their number is limited
DESKTOP_ROW = 0.03  # of a pass; from the ninth row on, twice that
PLAIN, NO_HEAD = "Plain", "Trees and runners-up"
COLUMNS = ["Tokens a pass in 4 rows", "In 8 rows", "Over plain on a desktop (simulated)", "Over plain here (timed)"]


class GivenCosts(CostModel):
    reshaping = 0.0

    def __init__(self, times: Sequence[float], pass_seconds: float) -> None:
        super().__init__()
        self.times, self._pass_seconds = list(times), pass_seconds

    def seconds(self, rows: int, context: int) -> float:
        return self._pass_seconds

    def curve(self, rows: int, longest: int, context: int) -> list[float]:
        return self.times[: longest + 1]


def learned_heads(model: Path, work: Path, minutes: Sequence[float]) -> dict[float, Path]:
    """Each run goes on from the last one's answers, in a cache folder of their own."""
    heads = {}
    environment = os.environ | {"ECHODRAFT_CACHE": str(work / "learning")}
    for before, total in pairwise([0, *minutes]):
        heads[total] = work / f"{model.stem}-{total:g}.safetensors"
        if not heads[total].exists():
            command = [*ECHODRAFT, "learn", "-m", model, "--minutes", total - before, "-o", heads[total]]
            subprocess.run(list(map(str, command)), env=environment, stdout=subprocess.DEVNULL, check=True)
    return heads


def requests_for(runtime: Runtime, args: argparse.Namespace, *, draft: bool) -> list[ChatRequest]:
    prompts = [
        each for each in prompts_for(args.data, "chat", runtime.prompter.template) if len(each) <= LONGEST_PROMPT
    ]
    return [
        ChatRequest(prompt, args.tokens, SamplingParams(temperature=args.temperature, seed=seed), draft=draft)
        for seed, prompt in enumerate(prompts[: args.prompts])
    ]


def replayed_cells(
    runtime: Runtime, answers: list[Answer], sources: list[DraftSource], temperature: float, *, trees: bool = True
) -> list[str]:
    backend = runtime.decoder.backend

    def score(times: list[float], pass_seconds: float) -> Score:
        planner = Planner(GivenCosts(times, pass_seconds), len(times) - 1)
        tree_limit = backend.max_tree_rows - 1 if trees else 0
        return Replay(planner, runtime.lookup, backend.vocabulary_size, tree_limit, temperature).score(answers, sources)

    cells = [f"{score([1 + FREE * k for k in range(rows)], 1 / FREE).tokens_a_pass:.2f}" for rows in (4, 8)]
    # The head's steps keep the share of a pass that they have here.
    times = [1 + DESKTOP_ROW * (k + max(k - 7, 0)) for k in range(32)]
    desktop = score(times, runtime.decoder.planner.costs.seconds(1, LONGEST_PROMPT // 2))
    return [*cells, f"{desktop.tokens / desktop.time:.2f}"]


def replayed_rows(config: EngineConfig, args: argparse.Namespace, heads: dict[float, Path]) -> dict[str, list[str]]:
    with closing(load_runtime(config.replace(slots=args.prompts), saves=False)) as runtime:
        backend = runtime.decoder.backend
        backend.expose_hidden_states([OUTPUT_STATES])
        with patch.object(runtime.decoder.planner.costs, "observe"):  # shared passes would bend a lone request's curve
            recordings = [Recording(runtime, request) for request in requests_for(runtime, args, draft=False)]
            answers = [answer for recording in recordings if (answer := recording.answer())]
        with patch.object(LookupRequest, "verified", lambda request, chosen, *_: request.extend(chosen)):
            rows = {"Lookup, in chains": replayed_cells(runtime, answers, [], args.temperature, trees=False)}
        rows[NO_HEAD] = replayed_cells(runtime, answers, [], args.temperature)
        for minutes, path in heads.items():
            with closing(load_learned_head(path, backend)) as head:
                rows[title_of(minutes)] = replayed_cells(runtime, answers, [head], args.temperature)
    return rows


def timed_cells(config: EngineConfig, args: argparse.Namespace, minutes: float, head: Path) -> dict[str, str]:
    configs = {PLAIN: config, NO_HEAD: config, title_of(minutes): config.replace(draft_model=head)}
    speeds = []
    with ExitStack() as stack:
        runtimes = {name: stack.enter_context(closing(load_runtime(each))) for name, each in configs.items()}
        requests = {name: requests_for(runtime, args, draft=name != PLAIN) for name, runtime in runtimes.items()}

        def turns(name: str, index: int) -> Iterator[int]:
            return turns_of(runtimes[name], runtimes[name].prepare(requests[name][index]).generation, TURN_TOKENS)

        for index in range(args.timed_prompts):
            speeds.append(decode_speeds({name: turns(name, index) for name in runtimes}))
    return {name: ratios([each[name] for each in speeds], [each[PLAIN] for each in speeds]) for name in configs}


def title_of(minutes: float) -> str:
    return f"And a head of {minutes:g} minutes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that prepare_data.py made")
    parser.add_argument("work", type=Path, help="a folder for the heads; those that are there are not learned again")
    parser.add_argument("-m", "--model", type=Path, required=True, help="a GGUF file")
    parser.add_argument("--minutes", type=float, nargs="+", default=[5, 10, 20], help="of learning, in all")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--timed-prompts", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=256, help="the most in an answer")
    args = parser.parse_args()
    heads = learned_heads(args.model, args.work, args.minutes)
    config = EngineConfig(model=args.model, n_ctx=LONGEST_PROMPT + args.tokens, slots=1, head=False)
    timed = timed_cells(config, args, args.minutes[-1], heads[args.minutes[-1]])
    rows = [[name, *cells, timed.get(name, "")] for name, cells in replayed_rows(config, args, heads).items()]
    print_table(f"On {machine()}, at temperature {args.temperature:g}:", [args.model.stem, *COLUMNS], rows)


if __name__ == "__main__":
    main()
