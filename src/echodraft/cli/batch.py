"""echodraft batch"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from echodraft.cli import options as o
from echodraft.cli.output import print_json
from echodraft.cli.settings import Flags
from echodraft.config.engine import BatchConfig
from echodraft.config.request import GenerateOptions, RequestParams
from echodraft.util.errors import EchodraftError
from echodraft.util.paths import as_utf8, real_path
from echodraft.util.progress import logger
from echodraft.util.writing import check_writable, mode_like

ROW_LIMIT = 4096  # tokens, so that one answer that never ends cannot hold up the run


def batch(
    source: Annotated[
        Path, Option("-i", "--input", help="OpenAI's or Anthropic's batch JSONL or, with -p, a CSV or JSONL table.")
    ],
    output: o.Output,
    engine: Annotated[BatchConfig, Flags()],
    options: Annotated[GenerateOptions, Flags(without="prediction", defaults={"max_tokens": ROW_LIMIT})],
    template: o.Template = None,
    encoding: o.Encoding = None,
    as_json: o.Json = False,
) -> None:
    """Answer a file of requests, or each row of a table. If it is stopped, the same command goes on."""
    from echodraft.tools.batch.openai_work import OpenAiWork
    from echodraft.tools.batch.output_file import check_output_suffix, writing
    from echodraft.tools.batch.run_hash import version_1_identity
    from echodraft.tools.batch.runner import run_batch, run_identity
    from echodraft.tools.batch.table_work import TableWork
    from echodraft.tools.batch.work import Work
    from echodraft.tools.inputs.prompt_table import PromptTable
    from echodraft.tools.inputs.row_file import JSONL_SUFFIXES

    check_writable(output)
    if real_path(output) == real_path(source):
        raise EchodraftError(f"{output} is both the input and the output. Choose another -o.")
    if source.exists() and not source.is_file():
        raise EchodraftError(f"{source} is not a regular file. It is read several times, so a pipe will not do.")
    work: Work
    if template is not None:
        template = as_utf8(template)
        work = TableWork(PromptTable(source, template, encoding), options, output)
    elif options.system:
        raise EchodraftError("--system is for a table with -p. In a batch file, each request has its own messages.")
    else:
        work = OpenAiWork(source, RequestParams.of(options), encoding)
        check_output_suffix(output, JSONL_SUFFIXES)
    with writing(output, mode_like([source])) as file, o.running(engine) as runtime:
        identity = run_identity(runtime, work, source, template, options)
        version_1_run = partial(version_1_identity, runtime.config, options, source, template)
        done = run_batch(runtime, work, file, identity, source, version_1_run)
    if as_json:
        print_json({"path": str(output), **done.model_dump(include={"rows", "failed", "cut"})})
    logger.info(f"Wrote {done.rows:,} rows to {output}.")
    if done.cut:
        limits = "-n or the context (-c)" if done.context_full else "-n"
        logger.warning(f"{done.cut:,} of the answers were cut off, and are marked so. Raise {limits}.")
    if done.failed:
        logger.error(f"{done.failed:,} of the rows failed. Each has its error in the output.")
        raise Exit(1)
