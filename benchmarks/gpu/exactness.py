"""How many drafted answers equal plain decoding's, in every token and logprob, with and without padding."""

import random
from contextlib import closing
from dataclasses import replace

from benchmarks.gpu.bench import HYBRIDS, OTHERS, Bench
from echodraft.chat.completion import outcome_of, steps_of
from echodraft.chat.request import ChatRequest
from echodraft.config.engine import EngineConfig
from echodraft.config.sampling import SamplingParams
from echodraft.engine.loading import load_runtime

TITLE = "Drafted answers whose tokens and logprobs all equal plain decoding's"
PLACEMENTS = {"": {}, ", experts on the CPU": {"cpu_moe": True}}
MODELS = (*HYBRIDS, *OTHERS, "35B-A3B-fifth, experts on the CPU")
# The answers cross a step of the KV cache. The last prompt is longer than any that the probe at load tries.
PROMPT_TOKENS = (20, 200, 470, 1230, 2500, 6100)
WRONG_SHARE = 0.1  # of the predicted tokens


def equal_answers(config: EngineConfig, lengths: tuple[int, ...], tokens: int) -> dict:
    """The plain answer, with some tokens changed, is the prediction, so that drafts are both accepted and rejected."""
    equal = accepted = 0
    with closing(load_runtime(config)) as runtime:
        for length in lengths:
            choose = random.Random(length)
            sampling = SamplingParams(temperature=1.0, seed=length)
            request = ChatRequest(
                choose.choices(range(300, 1000), k=length), tokens, sampling, ignores_end=True, top_logprobs=5
            )
            plain = steps_of(runtime.submit(replace(request, draft=False)).result())
            prediction = [7 if choose.random() < WRONG_SHARE else step.token for step in plain]
            events = runtime.submit(replace(request, prediction=prediction)).result()
            drafted = steps_of(events)
            equal += [(each.token, each.logprobs) for each in plain] == [
                (each.token, each.logprobs) for each in drafted
            ]
            accepted += outcome_of(events).stats.accepted
        return {"equal": equal, "of": len(lengths), "accepted": accepted, "line": runtime.info.summary()}


def measure(bench: Bench, model: str) -> dict:
    name = model.partition(",")[0]
    lengths, tokens = (PROMPT_TOKENS[:2], 70) if bench.rehearses else (PROMPT_TOKENS, 96)
    config = EngineConfig(model=bench.model(name), n_ctx=lengths[-1] + 256, general_corpus=False)
    config = config.replace(**PLACEMENTS[model.removeprefix(name)])
    return {
        "default": equal_answers(config, lengths, tokens),
        "unpadded": equal_answers(config.replace(exact=False), lengths, tokens),
    }


def table(results: dict) -> tuple[list[str], list[list[object]]]:
    rows = [
        [model, *(f"{each['equal']} of {each['of']}" for each in result.values()), result["default"]["accepted"]]
        for model, result in results.items()
    ]
    return ["Stand-in", "By default", "With `--no-exact`", "Drafted tokens accepted, by default"], rows
