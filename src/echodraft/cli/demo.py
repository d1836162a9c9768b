"""echodraft demo"""

from pathlib import Path
from typing import Annotated

from typer import Option

from echodraft import defaults
from echodraft.cli import options as o
from echodraft.cli.output import print_json, printable
from echodraft.files import read_text


def demo(
    model: o.Model = defaults.MODEL,
    file: Annotated[Path | None, Option("-f", "--file", help="The file to edit. Default: one of our own.")] = None,
    instruction: Annotated[str | None, Option("-p", "--prompt", help="The edit to make. Default: a small one.")] = None,
    max_tokens: o.MaxTokens = 1024,
    exact: o.Exact = False,
    n_ctx: o.Context = defaults.N_CTX,
    threads: o.Threads = None,
    gpu_layers: o.GpuLayers = -1,
    backend: o.Backend = "llama.cpp",
    as_json: o.Json = False,
) -> None:
    """Edit a source file plain and drafted, and show both speeds. The file itself is not changed."""
    from contextlib import closing
    from dataclasses import asdict

    from rich.console import Console
    from rich.text import Text

    from echodraft import remembered
    from echodraft.backends.opening import Setup
    from echodraft.decoding.completion import Options, Result
    from echodraft.engine import Runtime

    path = file or Path(remembered.__file__)
    instruction = instruction or ("Fix any spelling mistakes." if file else "Use sha512 instead of sha256.")
    what, language = ("Python code", "python") if path.suffix == ".py" else ("file", path.suffix[1:])
    request = f"Rewrite this {what}. {instruction}\n\n```{language}\n{read_text(path)}```"
    options = Options(max_tokens, stop=[] if file else ["\n```\n"])  # the default model goes on to explain itself
    console = Console(stderr=as_json, highlight=False, soft_wrap=True)

    def edit(runtime: Runtime, drafted: bool) -> Result:
        console.rule("Drafted (accepted guesses in green)" if drafted else Text(f"Plain: {printable(path.name)}"))
        runtime.decoder.forget_prompts()
        drafter = runtime.drafter if drafted else None
        completion = runtime.prompter.prepare([{"role": "user", "content": request}], options, drafter)
        for text, source in runtime.spans(step for _, steps in runtime.run(completion) for step in steps):
            console.print(Text(printable(text), "" if source == "model" else "green"), end="")
        console.print()
        return completion.result()

    with closing(Runtime.open(Setup(model, backend, n_ctx, threads, gpu_layers, exact=exact))) as runtime:
        plain, drafted = edit(runtime, False), edit(runtime, True)
    slow, fast = plain.stats.tokens_per_second, drafted.stats.tokens_per_second
    speedup, same = fast / slow if slow else 1.0, plain.text == drafted.text
    console.rule()
    console.print(f"plain    {slow:6.1f} tokens/s")
    console.print(
        f"drafted  {fast:6.1f} tokens/s: {speedup:.2f} times as fast "
        f"({drafted.stats.accepted} of {drafted.stats.drafted} drafted tokens accepted)"
    )
    console.print("The texts match." if same else "The texts differ: batched passes round differently. Try --exact.")
    if as_json:
        runs = {"plain": plain, "drafted": drafted}
        report = {name: asdict(r.stats) | {"tokens_per_second": r.stats.tokens_per_second} for name, r in runs.items()}
        print_json(report | {"speedup": speedup, "same_text": same})
