"""The adapters inside their engines, beside plain decoding and each engine's own prompt lookup."""

import argparse
import random
import time
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.drafting.peer_grid import best_settings
from benchmarks.harness.contenders import Bindings, Ours
from benchmarks.harness.prompts import prompts_for
from benchmarks.harness.tables import print_table, spread
from benchmarks.harness.turns import race
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.chat.templates.chat_template import ChatTemplate
from echodraft.config.engine import MODEL
from echodraft.models.finding import find_gguf
from echodraft.util.machine import default_threads

WORKLOADS = ("code_edit", "rewrite", "chat")
LONGEST_PROMPT = 400

Measure = Callable[[list[int]], dict[str, float]]


class Stopwatch:
    """A streamer: the first call brings the prompt, and each later one the tokens of a pass."""

    def __init__(self) -> None:
        self.marks = []

    def put(self, tokens) -> None:
        self.marks.append((time.perf_counter(), tokens.flatten().tolist()))

    def end(self) -> None:
        pass

    def speed(self) -> float:
        return sum(len(tokens) for _, tokens in self.marks[2:]) / (self.marks[-1][0] - self.marks[1][0])


def in_transformers(limit: int, lengths: list[int]) -> Measure:
    import torch
    from transformers import AutoModelForCausalLM

    from echodraft.integrations.transformers import generate

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ways = {"plain": {}, "echodraft": {"custom_generate": generate}}
    ways |= {f"lookup {length}": {"prompt_lookup_num_tokens": length} for length in lengths}

    def measure(prompt: list[int]) -> dict[str, float]:
        speeds, outputs = {}, {}
        for name in random.sample(list(ways), len(ways)):
            watch = Stopwatch()
            outputs[name] = model.generate(torch.tensor([prompt]), max_new_tokens=limit, streamer=watch, **ways[name])
            speeds[name] = watch.speed()
        if not torch.equal(outputs["plain"], outputs["echodraft"]):
            print("The ids differ from plain generate's.")
        return speeds

    return measure


def in_llama_cpp_python(limit: int, data: Path) -> Measure:
    from echodraft.integrations.llama_cpp import DraftModel

    model, threads = find_gguf(MODEL), default_threads()
    reader = Ours(model, draft=False)
    entrants = {
        "plain": Bindings(model, threads),
        "echodraft": Bindings(model, threads, DraftModel()),
        "built-in lookup, tuned": Bindings.with_lookup(model, threads, best_settings(data, reader.runtime)),
    }

    def measure(prompt: list[int]) -> dict[str, float]:
        reader.read(prompt)
        speeds = {}
        for name in random.sample(list(entrants), len(entrants)):  # alone, since the hook times the gaps between calls
            entrants[name].take_prompt(reader, prompt)
            speeds[name] = race({name: entrants[name].passes(prompt, limit)})[name].speed
        return speeds

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with traces/WORKLOAD.jsonl")
    parser.add_argument("engine", choices=("transformers", "llama-cpp-python"))
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--lookup-lengths", type=int, nargs="+", default=[2, 10])
    args = parser.parse_args()
    if args.engine == "transformers":
        measure = in_transformers(args.tokens, args.lookup_lengths)
    else:
        measure = in_llama_cpp_python(args.tokens, args.data)
    template = ChatTemplate(open_tokenizer(MODEL))
    results = []
    for workload in WORKLOADS:
        prompts = [
            prompt for prompt in prompts_for(args.data, workload, None, template) if len(prompt) <= LONGEST_PROMPT
        ]
        results.append([measure(prompt) for prompt in prompts[: args.prompts]])
    rows = []
    for name in sorted(results[0][0].keys() - {"plain"}):
        ratios = [[speeds[name] / speeds["plain"] for speeds in group] for group in results]
        rows.append([name, *map(spread, ratios), f"{geometric_mean(map(median, ratios)):.2f}"])
    print_table(f"Decode speed over plain {args.engine}", ["", *WORKLOADS, "geometric mean"], rows)


if __name__ == "__main__":
    main()
