"""echodraft batch"""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from echodraft.cli import options as o
from echodraft.cli.output import print_json
from echodraft.cli.settings import Flags
from echodraft.config.engine import BatchConfig
from echodraft.config.request import GenerateOptions, RequestParams
from echodraft.config.retrieval import PoolingConfig
from echodraft.util.errors import EchodraftError
from echodraft.util.paths import as_utf8, real_path
from echodraft.util.progress import logger
from echodraft.util.writing import check_writable, mode_like

if TYPE_CHECKING:
    from echodraft.engine.embedder import EncoderRuntime
    from echodraft.engine.runtime import Runtime
    from echodraft.tools.batch.typed_output import TypedOutput
    from echodraft.tools.batch.work import Work

ROW_LIMIT = 4096  # tokens, so that one answer that never ends cannot hold up the run


def batch(
    source: Annotated[
        Path,
        Option(
            "-i", "--input", help="OpenAI's or Anthropic's batch JSONL or, with -p, a table: CSV, JSON, xlsx, Parquet."
        ),
    ],
    output: o.Output,
    engine: Annotated[BatchConfig, Flags()],
    options: Annotated[GenerateOptions, Flags(without="prediction", defaults={"max_tokens": ROW_LIMIT})],
    pooling: Annotated[PoolingConfig, Flags()],
    template: o.Template = None,
    encoding: o.Encoding = None,
    limit: Annotated[int | None, Option("--limit", help="Answer only the first rows, to try a prompt.", min=1)] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again, in place of what the output holds.")] = False,
    retry: Annotated[bool, Option("--retry-errors", help="Answer again only the rows that failed.")] = False,
    as_json: o.Json = False,
) -> None:
    """Answer a file of requests, or each row of a table. If it is stopped, the same command goes on."""
    from echodraft.chat.templates.template_files import given_template
    from echodraft.tools.batch.output_file import writing
    from echodraft.tools.batch.retrying import check_can_retry, retry_errors
    from echodraft.tools.batch.run_hash import version_1_identity
    from echodraft.tools.batch.runner import run_batch, run_identity
    from echodraft.tools.batch.typed_output import rows_file_of

    _check_paths(source, output)
    if retry and (limit or overwrite):
        raise EchodraftError(f"--retry-errors cannot go with {'--limit' if limit else '--overwrite'}.")
    template = None if template is None else as_utf8(template)
    work, typed_output = _work_for(source, output, template, encoding, options, pooling)
    rows_file = rows_file_of(output) if typed_output else output
    _check_paths(source, rows_file)
    with writing(rows_file, mode_like([source]), overwrite=overwrite) as file:
        resolved = engine.replace(chat_template=given_template(engine.chat_template, engine.chat_template_file))
        # It is called later, since it may need the model's download.
        identity = partial(run_identity, resolved, work, source, template, options, *pooling.changed().items())
        version_1_run = partial(version_1_identity, resolved, options, source, template)
        if typed_output:
            file.check_may_export(output)
        if retry:
            check_can_retry(work, file)
        else:
            file.check(identity, work.count, version_1_run)
        with _model_for(work, engine, pooling) as runtime:
            if overwrite and typed_output and output.exists():
                os.truncate(output, 0)  # now, so that this run can be resumed without --overwrite
            if retry:
                done = retry_errors(runtime, work, file, identity(), source)
            else:
                done = run_batch(runtime, work, file, identity(), source, version_1_run, limit=limit)
        if typed_output:
            file.export(output, typed_output.write)
    if as_json:
        print_json({"path": str(output), **done.model_dump(include={"rows", "failed", "cut"})})
    rest = f" Without --limit, it goes on to all {work.count:,}." if done.rows < work.count else ""
    logger.info(f"Wrote {done.rows:,} rows to {output}.{rest}")
    if done.cut:
        limits = "-n or the context (-c)" if done.context_full else "-n"
        logger.warning(f"{done.cut:,} of the answers were cut off, and are marked so. Raise {limits}.")
    if done.failed:
        logger.error(
            f"{done.failed:,} of the rows failed, each with its error in the output. --retry-errors answers them again."
        )
        raise Exit(1)


def _check_paths(source: Path, output: Path) -> None:
    check_writable(output)
    if real_path(output) == real_path(source) or (output.exists() and source.exists() and output.samefile(source)):
        raise EchodraftError(f"{output} is both the input and the output. Choose another -o.")
    if source.exists() and not source.is_file():
        raise EchodraftError(f"{source} is not a regular file. It is read several times, so a pipe will not do.")


@contextmanager
def _model_for(work: "Work[Any]", engine: BatchConfig, pooling: PoolingConfig) -> "Iterator[Runtime | EncoderRuntime]":
    from echodraft.engine.embedder import EncoderRuntime
    from echodraft.tools.batch.retrieval_work import RetrievalWork

    if not isinstance(work, RetrievalWork):
        with o.running(engine) as runtime:
            yield runtime
        return
    if "model" not in engine.given():
        raise EchodraftError(f"Give -m a model that {'ranks' if work.ranks else 'embeds'} texts, as this file asks.")
    with closing(EncoderRuntime(engine, "rank" if work.ranks else pooling.pooling)) as encoder:
        if not work.ranks:
            encoder.check_can_embed()
        logger.info(encoder.summary())
        yield encoder


def _work_for(
    source: Path,
    output: Path,
    template: str | None,
    encoding: str | None,
    options: GenerateOptions,
    pooling: PoolingConfig,
) -> "tuple[Work[Any], TypedOutput | None]":
    from echodraft.protocols.retrieval import RETRIEVING
    from echodraft.tools.batch.openai_work import OpenAiWork
    from echodraft.tools.batch.output_file import check_output_suffix
    from echodraft.tools.batch.request_file import RequestFile
    from echodraft.tools.batch.retrieval_work import RetrievalWork
    from echodraft.tools.batch.table_work import TableWork
    from echodraft.tools.batch.typed_output import TYPED_SUFFIXES, TypedOutput, rows_file_of
    from echodraft.tools.inputs.prompt_table import PromptTable
    from echodraft.tools.inputs.row_file import CSV_SUFFIXES, JSONL_SUFFIXES

    if template is None:
        if options.system:
            raise EchodraftError("--system is for a table with -p. In a batch file, each request has its own messages.")
        requests = RequestFile(source, encoding)
        check_output_suffix(output, JSONL_SUFFIXES)
        if requests.route in RETRIEVING:
            return RetrievalWork(requests, pooling.embd_normalize), None
        return OpenAiWork(requests, RequestParams.of(options)), None
    table = PromptTable(source, template, encoding)
    check_output_suffix(output, (*CSV_SUFFIXES, *JSONL_SUFFIXES, *TYPED_SUFFIXES))
    if output.suffix.lower() not in TYPED_SUFFIXES:
        return TableWork(table, options, output), None
    work = TableWork(table, options, rows_file_of(output))
    return work, TypedOutput(output, table, work.new_columns)
