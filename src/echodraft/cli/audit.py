"""echodraft audit"""

from typing import Annotated

from typer import Option

from echodraft import defaults
from echodraft.cli import options as o
from echodraft.cli.output import print_json, print_table
from echodraft.errors import EchodraftError
from echodraft.progress import progress


def audit(
    files: o.Prompts = None,
    model: o.Model = defaults.MODEL,
    pairs: Annotated[int, Option(help="Pairs of one copied and one fresh response, for each setting.", min=4)] = 20,
    max_tokens: Annotated[
        int, Option("-n", "--n-predict", "--max-tokens", help="Of each response.", min=4, max=2048)
    ] = 32,
    settings: Annotated[str, Option(help="Which of the settings to audit.")] = "off,on,remote,paced,strict",
    kernels: o.Kernels = "auto",
    threads: o.Threads = None,
    gpu_layers: o.GpuLayers = -1,
    backend: o.Backend = "llama.cpp",
    as_json: o.Json = False,
) -> None:
    """Measure how well timing and sizes on the wire tell copied output from fresh output."""
    from echodraft.backends.opening import Setup
    from echodraft.measure.audit import SETTINGS, audit_setting, make_pairs
    from echodraft.measure.workloads import load_samples
    from echodraft.models.tokenizers import open_tokenizer

    names = [name.strip() for name in settings.split(",")]
    if not set(names) <= SETTINGS.keys():
        raise EchodraftError(f"--settings must list some of {', '.join(SETTINGS)}, not {settings!r}.")
    setup = Setup(model, backend, 2 * max_tokens + 64, threads, gpu_layers, kernels=kernels)
    samples = load_samples(files)
    tokenizer = open_tokenizer(model, backend, alone=False)
    prompts = make_pairs(samples, tokenizer, pairs, max_tokens)
    serving = ["-m", model, "--backend", backend, "--kernels", kernels, "-c", str(setup.n_ctx), "-ngl", str(gpu_layers)]
    serving += ["-t", str(threads)] if threads else []
    results = {}
    for name in names:
        with progress(f"Listening with the setting {name!r}", 2 * len(prompts)) as advance:
            results[name] = audit_setting(SETTINGS[name], serving, prompts, max_tokens, tokenizer, advance)
    if as_json:
        print_json({"chance": 0.5, "tokens": max_tokens, "settings": results})
        return
    rows = (
        [
            name,
            f"{result['accuracy']:.0%} ({result['low']:.0%}-{result['high']:.0%})",
            "leaks" if result["leaks"] else "none found",
            f"{result['mean_seconds']:.2f}",
            f"{result['mean_bytes']:,.0f}",
        ]
        for name, result in results.items()
    )
    title = f"Telling copied from fresh output, over {2 * len(prompts)} responses a setting; chance is 50%"
    print_table(title, ("setting", "accuracy (95% interval)", "leak", "seconds", "bytes"), rows)
