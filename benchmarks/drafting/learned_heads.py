"""What trees and a learned head gain on chat, by the minutes of learning.

The model's answers are recorded once, and replayed for each way of drafting. Only accepted rows are recorded, so replay
has fewer of the model's runners-up than a real run.
"""

import argparse
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness.prompts import prompts_for
from benchmarks.harness.tables import machine, print_table
from benchmarks.inputs.learning import learned_heads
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
FREE = 1e-4  # the cost of a row, where only their number is limited
DESKTOP_ROW = 0.03  # of a pass; from the ninth row on, twice that
COLUMNS = ["Tokens a pass in 4 rows", "Tokens a pass in 8 rows", "Speed over plain on a desktop (simulated)"]


class GivenCosts(CostModel):
    reshaping = 0.0

    def __init__(self, times: Sequence[float], pass_seconds: float) -> None:
        super().__init__()
        self.times, self._pass_seconds = list(times), pass_seconds

    def seconds(self, rows: int, context: int) -> float:
        return self._pass_seconds

    def curve(self, rows: int, longest: int, context: int) -> list[float]:
        return self.times[: longest + 1]


def requests_for(runtime: Runtime, args: argparse.Namespace) -> list[ChatRequest]:
    prompts = [
        each for each in prompts_for(args.data, "chat", runtime.prompter.template) if len(each) <= LONGEST_PROMPT
    ]
    return [
        ChatRequest(prompt, args.tokens, SamplingParams(temperature=args.temperature, seed=seed), draft=False)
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
            recordings = [Recording(runtime, request) for request in requests_for(runtime, args)]
            answers = [answer for recording in recordings if (answer := recording.answer())]
        with patch.object(LookupRequest, "verified", lambda request, chosen, *_: request.extend(chosen)):
            rows = {"Lookup, in chains": replayed_cells(runtime, answers, [], args.temperature, trees=False)}
        rows["Trees and runners-up"] = replayed_cells(runtime, answers, [], args.temperature)
        for minutes, path in heads.items():
            with closing(load_learned_head(path, backend)) as head:
                rows[title_of(minutes)] = replayed_cells(runtime, answers, [head], args.temperature)
    return rows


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
    parser.add_argument("--tokens", type=int, default=256, help="the most in an answer")
    args = parser.parse_args()
    heads = learned_heads(args.model, args.work, args.minutes)
    config = EngineConfig(model=args.model, n_ctx=LONGEST_PROMPT + args.tokens, slots=1, head=False)
    rows = [[name, *cells] for name, cells in replayed_rows(config, args, heads).items()]
    print_table(f"On {machine()}, at temperature {args.temperature:g}:", [args.model.stem, *COLUMNS], rows)


if __name__ == "__main__":
    main()
