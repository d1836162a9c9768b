"""What our kernels do to a model's output: its perplexity beside stock's, and its sameness however it is batched."""

import argparse
import json
import math
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.harness.tables import markdown
from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.opening import open_backend
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.chat.completion import steps_of
from echodraft.chat.request import ChatRequest
from echodraft.chat.templates.chat_template import ChatTemplate
from echodraft.config.engine import EngineConfig
from echodraft.engine.loading import load_runtime

WINDOW = 256  # tokens of text that are scored together
LONGEST_PROMPT = 128
BATCH = 4


def losses(model: Path, kernels: str, tokens: list[int], vocabulary_size: int) -> np.ndarray:
    """Return the negative log-likelihood of each token but a window's first."""
    found = []
    config = EngineConfig(model=model, n_ctx=WINDOW, kernels=kernels)
    with closing(open_backend(config, vocabulary_size).backend) as backend:
        for window in np.reshape(tokens, (-1, WINDOW)):
            backend.truncate(0, 0)
            (logits,) = backend.forward(Batch([BatchEntry(0, window[:-1].tolist(), WINDOW - 1)])).logits
            shifted = logits - logits.max(axis=1, keepdims=True)
            found.append(np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(WINDOW - 1), window[1:]])
    return np.concatenate(found).astype(float)


def sameness(model: Path, prompts: list[list[int]], length: int) -> tuple[int, int]:
    """Count the answers that have the same bits drafted in a full batch as plain and alone, and the accepted drafts."""
    with closing(load_runtime(EngineConfig(model=model, n_ctx=LONGEST_PROMPT + length, slots=BATCH))) as runtime:

        def decode(prompt: list[int], draft: bool) -> list:
            request = ChatRequest(prompt, length, draft=draft, top_logprobs=5, cold=True)
            return steps_of(runtime.submit(request).result())

        with ThreadPoolExecutor(BATCH) as pool:
            together = list(pool.map(decode, prompts, [True] * len(prompts)))
        same = 0
        accepted = 0
        for prompt, steps in zip(prompts, together, strict=True):
            accepted += len([step for step in steps if step.source != "model"])
            if [step._replace(source="model") for step in steps] == decode(prompt, False):
                same += 1
    return same, accepted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with wikitext/wiki.test.raw and spec_bench.jsonl")
    parser.add_argument("model", type=Path, help="a GGUF file")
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
    scored = text[: WINDOW * args.windows]
    ours = losses(args.model, "auto", scored, tokenizer.size)
    stock = losses(args.model, "stock", scored, tokenizer.size)
    gaps = ours - stock
    ratio = f"{math.exp(gaps.mean()):.4f} ± {gaps.std() / math.sqrt(len(gaps)):.4f}"
    same, accepted = sameness(args.model, prompts, args.tokens)
    header = ["Model", "Stock's perplexity", "Ours over it, with the standard error", "Bit-equal", "Drafts accepted"]
    row = [args.model.stem, f"{math.exp(stock.mean()):.2f}", ratio, f"{same} of {len(prompts)}", f"{accepted:,}"]
    print(markdown(header, [row]))


if __name__ == "__main__":
    main()
