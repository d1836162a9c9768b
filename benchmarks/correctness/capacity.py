"""Whether bench's capacity prediction holds: predict a mix from some prompts, and then serve it from others."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import echodraft
from benchmarks.harness.processes import ECHODRAFT, run
from echodraft.config.engine import MODEL
from echodraft.tools.measure.workloads import read_samples

MIX = {"rewrite": 6, "chat": 14}  # prompts on each side
TOKENS = 48


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that prepare_data.py made")
    parser.add_argument("-m", "--model", default=MODEL)
    args = parser.parse_args()
    choose, known, others = random.Random(0), [], []
    for name, count in MIX.items():
        samples = choose.sample(read_samples([args.data / "traces" / f"{name}.jsonl"]), 2 * count)
        known += [{"workload": name, "messages": sample.prompt} for sample in samples[:count]]
        others += samples[count:]
    choose.shuffle(others)
    with tempfile.TemporaryDirectory() as folder:
        (prompts := Path(folder, "mix.json")).write_text(json.dumps(known))
        mix = ",".join(f"{name}={count}" for name, count in MIX.items())
        done = run(*ECHODRAFT, "bench", "-m", args.model, "-f", prompts, "-n", TOKENS, "--mix", mix, "--json")
    predicted = json.loads(done.output)["capacity"]["modes"]["drafted"]["tokens_per_second"]
    with echodraft.load(args.model) as engine:
        started = time.perf_counter()
        tokens = sum(engine.generate(sample.prompt, TOKENS).stats.output_tokens for sample in others)
        real = tokens / (time.perf_counter() - started)
    print(f"Predicted {predicted:.1f} tokens/s, and served {real:.1f}: {predicted / real:.2f} times as many.")


if __name__ == "__main__":
    main()
