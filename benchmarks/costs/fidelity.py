"""What our kernels do to a model's output: its perplexity beside stock's, and its sameness however it is batched."""

import argparse
import json
import math
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.harness.tables import print_table
from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.opening import open_backend
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.chat.completion import steps_of
from echodraft.chat.request import ChatRequest
from echodraft.chat.templates.chat_template import ChatTemplate
from echodraft.config.engine import EngineConfig
from echodraft.engine.loading import load_runtime
from random_models.shapes import requantise

WINDOW = 256  # tokens of text that are scored together
LONGEST_PROMPT = 128
BATCH = 4


def losses(model: Path, kernels: str, tokens: list[int], vocabulary_size: int) -> np.ndarray:
    found = []
    with closing(
        open_backend(EngineConfig(model=model, n_ctx=WINDOW, kernels=kernels), vocabulary_size).backend
    ) as backend:
        for window in np.reshape(tokens, (-1, WINDOW)):
            backend.truncate(0, 0)
            (logits,) = backend.forward(Batch([BatchEntry(0, window[:-1].tolist(), WINDOW - 1)])).logits
            shifted = logits - logits.max(axis=1, keepdims=True)
            found.append(np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(WINDOW - 1), window[1:]])
    return np.concatenate(found).astype(float)


def sameness(model: Path, prompts: list[list[int]], length: int) -> tuple[int, int]:
    """Count the prompts whose tokens and logprobs are bit-equal, plain and alone or drafted in a full batch."""
    with closing(load_runtime(EngineConfig(model=model, n_ctx=LONGEST_PROMPT + length, slots=BATCH))) as runtime:

        def decode(prompt: list[int], draft: bool) -> list:
            return steps_of(
                runtime.submit(ChatRequest(prompt, length, draft=draft, top_logprobs=5, cold=True)).result()
            )

        with ThreadPoolExecutor(BATCH) as pool:
            together = list(pool.map(decode, prompts, [True] * len(prompts)))
        same = sum(
            [step._replace(source="model") for step in steps] == decode(prompt, False)
            for prompt, steps in zip(prompts, together, strict=True)
        )
    return same, sum(step.source != "model" for steps in together for step in steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with wikitext/wiki.test.raw and spec_bench.jsonl")
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("types", nargs="+", help="file types to requantise it to, such as Q4_K_M, or 'same'")
    parser.add_argument("--windows", type=int, default=32, help=f"of {WINDOW} tokens of WikiText")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32, help="of each answer")
    args = parser.parse_args()
    tokenizer = open_tokenizer(args.model)
    text = tokenizer.encode((args.data / "wikitext/wiki.test.raw").read_text()[: 8 * WINDOW * args.windows])
    questions = [json.loads(line)["turns"][0] for line in (args.data / "spec_bench.jsonl").read_text().splitlines()]
    template = ChatTemplate(tokenizer)
    encoded = (template.encode([{"role": "user", "content": question}]) for question in questions)
    prompts = random.Random(0).sample([each for each in encoded if len(each) <= LONGEST_PROMPT], args.prompts)

    def row(file_type: str) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            path = args.model if file_type == "same" else requantise(args.model, Path(folder, "model.gguf"), file_type)
            ours, stock = (
                losses(path, kernels, text[: WINDOW * args.windows], tokenizer.size) for kernels in ("auto", "stock")
            )
            same, accepted = sameness(path, prompts, args.tokens) if prompts else (0, 0)
        gaps = ours - stock
        ratio = f"{math.exp(gaps.mean()):.4f} ± {gaps.std() / math.sqrt(len(gaps)):.4f}"
        name = "The file's" if file_type == "same" else file_type
        return [name, f"{math.exp(stock.mean()):.2f}", ratio, f"{same} of {len(prompts)}", f"{accepted:,}"]

    header = ["Type", "Stock's perplexity", "Ours over it, with the standard error", "Bit-equal", "Drafts accepted"]
    print_table(args.model.stem, header, map(row, args.types))


if __name__ == "__main__":
    main()
