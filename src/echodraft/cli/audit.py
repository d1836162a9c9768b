"""echodraft audit"""

from typing import Annotated

from typer import Option

from echodraft.cli import options as o
from echodraft.cli.output import print_json, print_table
from echodraft.cli.settings import Flags
from echodraft.config.engine import EngineConfig
from echodraft.errors import EchodraftError
from echodraft.progress import progress


def audit(
    engine: Annotated[EngineConfig, Flags(only="model backend kernels threads gpu_layers")],
    files: o.Prompts = None,
    pairs: Annotated[int, Option(help="Pairs of one copied and one fresh response, for each setting.", min=4)] = 20,
    max_tokens: Annotated[
        int, Option("-n", "--n-predict", "--max-tokens", help="Of each response.", min=4, max=2048)
    ] = 32,
    settings: Annotated[str, Option(help="Which of the settings to audit.")] = "off,on,remote,paced,strict",
    as_json: o.Json = False,
) -> None:
    """Measure how well timing and sizes on the wire tell copied output from fresh output."""
    from echodraft.measure.audit import SETTINGS, audit_setting, make_pairs
    from echodraft.measure.workloads import load_samples
    from echodraft.models.tokenizers import open_tokenizer

    names = [name.strip() for name in settings.split(",")]
    if not set(names) <= SETTINGS.keys():
        raise EchodraftError(f"--settings must list some of {', '.join(SETTINGS)}, not {settings!r}.")
    samples = load_samples(files)
    tokenizer = open_tokenizer(engine.model, engine.backend, alone=False)
    prompts = make_pairs(samples, tokenizer, pairs, max_tokens)
    given = engine.but(n_ctx=2 * max_tokens + 64).given()
    flags = {name: flag.spellings[0] for name, flag in reversed([*engine.flags()])}
    serving = [word for name, value in given.items() if value is not None for word in (flags[name], str(value))]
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
