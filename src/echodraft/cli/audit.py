"""echodraft audit"""

from typing import Annotated

from typer import Option

from echodraft.cli import options as o
from echodraft.cli.output import print_json, print_table
from echodraft.cli.settings import Flags
from echodraft.config.engine import EngineConfig
from echodraft.util.errors import EchodraftError
from echodraft.util.progress import progress


def audit(
    engine: Annotated[EngineConfig, Flags(only="model backend kernels threads gpu_layers")],
    files: o.Prompts = None,
    pairs: Annotated[int, Option(help="Pairs of one copied and one fresh response, for each setting.", min=4)] = 20,
    max_tokens: Annotated[
        int, Option("-n", "--n-predict", "--max-tokens", help="The most for a response.", min=4, max=2048)
    ] = 128,
    same_length: Annotated[
        bool, Option("--same-length", help="Give every response that many, in place of ending it with its paragraph.")
    ] = False,
    settings: Annotated[
        str, Option(help="Which of the settings to audit.")
    ] = "off,on,remote,remote-whole,paced,strict",
    as_json: o.Json = False,
) -> None:
    """Measure how well timing and sizes on the wire tell copied output from fresh output."""
    from echodraft.backends.tokenizers import open_tokenizer
    from echodraft.tools.inputs.prompt_files import load_samples
    from echodraft.tools.measure.audit import SETTINGS, audit_setting, make_questions, with_verdicts

    names = [name.strip() for name in settings.split(",")]
    if not set(names) <= SETTINGS.keys():
        raise EchodraftError(f"--settings must list some of {', '.join(SETTINGS)}, not {settings!r}.")
    samples = load_samples(files)
    tokenizer = open_tokenizer(engine.model, engine.backend, alone=False)
    questions = make_questions(samples, tokenizer, pairs, max_tokens, same_length=same_length)
    responses = 2 * len(questions.pairs)
    given = engine.replace(n_ctx=2 * max_tokens + 64).given()
    flags = {name: flag.spellings[0] for name, flag in reversed([*engine.flags()])}  # the first flag of each setting
    serving = []
    for name, value in given.items():
        if value is not None:
            serving += [flags[name], str(value)]
    results = {}
    for name in names:
        with progress(f"Listening with the setting {name!r}", responses) as advance:
            results[name] = audit_setting(SETTINGS[name], serving, questions, advance)
    results = with_verdicts(results)
    if as_json:
        print_json({"chance": 0.5, "tokens": max_tokens, "same_length": same_length, "settings": results})
        return
    rows = (
        [
            name,
            f"{result['accuracy']:.0%} ({result['low']:.0%}-{result['high']:.0%})",
            "leaks" if result["leaks"] else "none found",
            f"{result['copied_seconds']:.2f}",
            f"{result['fresh_seconds']:.2f}",
            f"{result['mean_bytes']:,.0f}",
        ]
        for name, result in results.items()
    )
    title = f"Telling copied from fresh output, over {responses} responses a setting; chance is 50%"
    print_table(
        title, ("setting", "accuracy (95% interval)", "leak", "seconds, copied", "seconds, fresh", "bytes"), rows
    )
