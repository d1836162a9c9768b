"""echodraft learn"""

import math
import shlex
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from echodraft.cli import options as o
from echodraft.cli.output import print_json, printable
from echodraft.cli.settings import Flags
from echodraft.config.engine import LearningConfig
from echodraft.util.errors import EchodraftError
from echodraft.util.paths import as_utf8, real_path
from echodraft.util.writing import check_writable

if TYPE_CHECKING:
    from echodraft.tools.learn.run import Outcome

_UNUSED = "backend kernels exact head draft_model rule max_draft static dynamic cache_ram cache_dir cache_dir_size"
_CONTEXT, _CONTEXT_FOR_OWN_PROMPTS = 1024, 4096
_SLOTS_UP_FRONT = 16  # where a KV cache takes all its memory at once, so that slots are not added unasked


def learn(
    engine: Annotated[LearningConfig, Flags(without=_UNUSED)],
    minutes: Annotated[float, Option("--minutes", help="How long to learn for.")] = 20,
    files: o.Prompts = None,
    template: o.Template = None,
    output: Annotated[
        Path | None, Option("-o", "--output", help="Write the head to this file, for -md, and do not install it.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Make a draft head for a model, so that fresh text comes faster. If it is stopped, the same command goes on."""
    from echodraft.backends.llama.load_params import uses_gpu
    from echodraft.drafting.heads.opening import comes_with_head
    from echodraft.engine.loading import load_runtime
    from echodraft.models.finding import find_gguf
    from echodraft.tools.learn.prompts import own_prompts, varied_prompts
    from echodraft.tools.learn.run import learn_head

    if not 0 < minutes < math.inf:
        raise EchodraftError(f"--minutes must be a number above 0, not {minutes:g}.")
    if template and not files:
        raise EchodraftError("-p is filled in from the rows of a table, so it needs -f.")
    if output:
        _check_output(output, files or [])
    own = own_prompts(files, template and as_utf8(template)) if files else None
    if not output and not own and comes_with_head(find_gguf(engine.model)):
        raise EchodraftError(f"{engine.model_name} comes with a draft head. To learn another for -md, give -o.")
    n_ctx = engine.n_ctx or (_CONTEXT_FOR_OWN_PROMPTS if own else _CONTEXT)
    engine = engine.replace(n_ctx=n_ctx, head=False, exact=False, cache_ram=0)
    if not engine.slots and (uses_gpu(engine) or sys.platform != "linux"):
        engine = engine.replace(slots=max(_SLOTS_UP_FRONT * _CONTEXT // max(n_ctx, _CONTEXT), 1))
    with closing(load_runtime(engine, saves=False)) as runtime:
        outcome = learn_head(runtime, own or varied_prompts(runtime.tokenizer), 60 * minutes, output)
    if as_json:
        print_json(
            {
                "path": outcome.path and str(outcome.path),
                "learned_tokens": outcome.learned_tokens,
                "held_out_tokens": outcome.plain.tokens,
                "tokens_a_pass": outcome.with_head.tokens_a_pass,
                "tokens_a_pass_without": outcome.plain.tokens_a_pass,
                "gain": outcome.gain,
            }
        )
    else:
        print(printable(_sentence(outcome, must_be_named=bool(output or own))))


def _check_output(output: Path, inputs: list[Path]) -> None:
    """Only a learned head is ever replaced, so that a slip of -o cannot cost a model or a file of prompts."""
    from echodraft.drafting.learned.head_file import read_label

    check_writable(output)
    if real_path(output) in map(real_path, inputs):
        raise EchodraftError(f"{output} is both an input and the output. Choose another -o.")
    if output.exists() and output.stat().st_size:
        try:
            read_label(output)
        except EchodraftError:
            raise EchodraftError(f"{output} exists, and is not a learned head. Choose another -o.") from None


def _sentence(outcome: "Outcome", *, must_be_named: bool) -> str:
    count = outcome.held_out_answers
    head = "the earlier head, which did better," if outcome.is_earlier else "the head"
    measured = (
        f"On {count} answer{'s' if count > 1 else ''} that it did not learn from, {head} takes a pass from "
        f"{outcome.plain.tokens_a_pass:.2f} tokens to {outcome.with_head.tokens_a_pass:.2f}, which at this machine's "
        f"costs is {outcome.gain:.2f} times the speed"
    )
    if not outcome.path:
        return f"{measured}, so it is not installed; run this again to learn more."
    if must_be_named:
        return f"{measured}; to use it, give -md {shlex.quote(str(outcome.path))}"
    return f"{measured}, and every load of this model will use it."
