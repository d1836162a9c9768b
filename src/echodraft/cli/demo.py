"""echodraft demo"""

from pathlib import Path
from typing import Annotated

from typer import Option

from echodraft.cli import options as o
from echodraft.cli.output import print_json, printable
from echodraft.cli.settings import Flags
from echodraft.config.request import RequestParams
from echodraft.util.paths import as_utf8
from echodraft.util.reading import read_nonempty


def demo(
    engine: o.OneAtATime,
    params: Annotated[RequestParams, Flags(only="max_tokens", defaults={"max_tokens": 1024})],
    file: Annotated[Path | None, Option("-f", "--file", help="The file to edit. Default: one of our own.")] = None,
    instruction: Annotated[str | None, Option("-p", "--prompt", help="The edit to make. Default: a small one.")] = None,
    as_json: o.Json = False,
) -> None:
    """Edit a source file plain, drafted and on llama.cpp's kernels, and show the speeds. The file is not changed."""
    from collections.abc import Iterator
    from dataclasses import asdict, replace

    from rich.console import Console
    from rich.text import Text

    from echodraft.chat.completion import steps_of
    from echodraft.chat.events import Event
    from echodraft.chat.request import ChatRequest
    from echodraft.chat.results import Result, result_of
    from echodraft.chat.text_stream import StopRules
    from echodraft.decoding.generation import Step
    from echodraft.engine.handle import Delivery
    from echodraft.engine.runtime import Runtime
    from echodraft.tools.measure.cores import CoreTime, CoreWatch, had_cores, threads_for_timing

    path = file or Path("remembered.py")
    original = read_nonempty(file or Path(__file__).with_name("demo_sample.txt"))  # one that the default model can edit
    instruction = instruction or ("Fix any spelling mistakes." if file else "Use sha512 instead of sha256.")
    what, language = ("Python code", "python") if path.suffix == ".py" else ("file", path.suffix[1:])
    task = f"Rewrite this {what}. {as_utf8(instruction)}\n\n```{language}\n{original}```"
    stop = [] if file else ["\n```\n"]  # the default model goes on to explain itself
    request = ChatRequest([{"role": "user", "content": task}], params.max_tokens, stops=StopRules(stop))
    console = Console(stderr=as_json, highlight=False, soft_wrap=True)
    threads = engine.threads or threads_for_timing()
    engine = engine.replace(threads=threads)
    times: list[CoreTime] = []

    def edit(runtime: Runtime, title: str, drafted: bool = False) -> Result:
        console.rule(Text(f"{title}: {printable(path.name)}"))
        events: list[Event] = []

        def steps() -> Iterator[Step]:
            for new in runtime.submit(replace(request, draft=drafted, cold=True), delivery=Delivery(stream=True)):
                events.extend(new)
                yield from steps_of(new)

        watch = CoreWatch(threads)
        for text, source in runtime.spans(steps()):
            console.print(Text(printable(text), "" if source == "model" else "green"), end="")
        times.append(watch.stop())
        console.print()
        return result_of(events, runtime.tokenizer)

    with o.running(engine) as runtime:
        runs = {"plain": edit(runtime, "Plain"), "drafted": edit(runtime, "Drafted (accepted guesses in green)", True)}
        opened = runtime.info
    if opened.own_kernels:
        with o.running(engine.replace(kernels="stock", exact=False), saves=False) as runtime:
            runs = {"stock": edit(runtime, "Plain, on llama.cpp's kernels")} | runs
    speeds = {name: run.stats.tokens_per_second for name, run in runs.items()}
    baseline = next(iter(speeds.values()))
    stats = runs["drafted"].stats
    same = runs["plain"].text == runs["drafted"].text
    comparable = all(had_cores([time]) for time in times)
    console.rule()
    labels = {"stock": "stock plain", "plain": "our plain" if opened.own_kernels else "plain", "drafted": "drafted"}
    for index, (name, speed) in enumerate(speeds.items()):
        gain = f": {speed / baseline:.2f} times as fast" if index > 0 and baseline and comparable else ""
        console.print(f"{labels[name]:12}{speed:6.1f} tokens/s{gain}")
    if not comparable:
        console.print("Other programs took cores from these runs, so their speeds cannot be compared.")
    verdict = "matches our plain text" if same else "differs from plain, since batched passes round differently"
    console.print(f"{stats.accepted} of {stats.drafted} drafted tokens were accepted, and the text {verdict}.")
    if as_json:
        report = {name: asdict(run.stats) | {"tokens_per_second": speeds[name]} for name, run in runs.items()}
        speedup = speeds["drafted"] / speeds["plain"] if comparable and speeds["plain"] else None
        print_json(report | {"speedup": speedup, "same_text": same} | opened.report())
