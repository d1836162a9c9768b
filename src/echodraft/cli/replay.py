"""echodraft replay"""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from echodraft.cli import options as o
from echodraft.cli.output import print_json, print_table
from echodraft.cli.settings import Flags
from echodraft.config.engine import EngineConfig
from echodraft.util.reading import read_nonempty


def replay(
    engine: Annotated[EngineConfig, Flags(only="model rule max_draft general_corpus static dynamic threads")],
    file: Annotated[Path, Option("-f", "--file", help='Text, or JSONL traces with "messages" and "output".')],
    cost: Annotated[
        str, Option(help="The cost curve: steep (1 + 0.4 k), flat (1 + 0.02 k), a slope, or times such as 1,1.4,1.8.")
    ] = "steep",
    n_ctx: Annotated[int, Option("-c", "--ctx-size", help="Tokens in a chunk of text.", min=2, max=2**23)] = 4096,
    as_json: o.Json = False,
) -> None:
    """Score a drafter on recorded text or traces, without running the model."""
    import numpy as np

    from echodraft.backends.tokenizers import open_tokenizer
    from echodraft.drafting.lookup import Lookup
    from echodraft.drafting.ngram_files.build import tokenise
    from echodraft.drafting.ngram_files.counts import Tokens
    from echodraft.engine.drafter import checked_curve
    from echodraft.tools.inputs.prompt_files import samples_in
    from echodraft.tools.inputs.row_file import RowFile
    from echodraft.tools.measure import replay as replaying

    text = read_nonempty(file)
    curve = checked_curve(replaying.cost_curve(cost, engine.longest_draft))
    tokenizer = open_tokenizer(engine.model)
    _ = tokenizer.fingerprint, tokenizer.kinds  # part of loading the model, not the caches
    started = time.perf_counter()
    lookup = Lookup(
        engine.static, engine.dynamic, rule=engine.rule, tokenizer=tokenizer, general=engine.general_corpus, saves=False
    )
    load_ms = 1000 * (time.perf_counter() - started)
    source = RowFile(file, text=text)
    if source.holds_json:
        traces = replaying.encode_traces(samples_in(source, ""), tokenizer)
        score = replaying.replay_traces(lookup, curve, traces)
    else:
        text = text.replace("\r\n", "\n").removesuffix("\n")  # llama.cpp's tools drop the last newline too
        blocks = (text[at : at + 2**18] for at in range(0, len(text), 2**18))

        def encode(block: str) -> Tokens:
            return np.array(tokenizer.encode(block, control=True), np.int32)

        parts = tokenise([blocks], tokenizer, encode, engine.threads or 2)
        tokens = np.concatenate([np.array(tokenizer.encode("", start=True), np.int32), *(part for part, _ in parts)])
        score = replaying.replay_text(lookup, curve, tokens, n_ctx)
    report = {"rule": engine.rule, **score.report(curve.times), "load_ms": load_ms}
    if as_json:
        print_json(report)
    else:
        rows = ([name, f"{value:,.3f}" if isinstance(value, float) else str(value)] for name, value in report.items())
        print_table(f"{file} under the cost curve {cost!r}", ("", "value"), rows)
