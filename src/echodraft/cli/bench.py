"""echodraft bench"""

import signal
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from echodraft.cli import options as o
from echodraft.cli.output import print_json, print_table, printable
from echodraft.cli.settings import Flags
from echodraft.config.request import GenerateOptions
from echodraft.util.errors import EchodraftError, check_positive
from echodraft.util.paths import as_utf8, storable_text
from echodraft.util.progress import logger, progress
from echodraft.util.writing import check_writable, write_text

if TYPE_CHECKING:
    from echodraft.engine.runtime import Runtime


def bench(
    engine: o.OneAtATime,
    params: Annotated[
        GenerateOptions,
        Flags(only="max_tokens temperature seed json_schema system", defaults={"max_tokens": 128, "seed": 0}),
    ],
    files: o.Prompts = None,
    template: o.Template = None,
    url: Annotated[
        str | None, Option(help="Measure this OpenAI-compatible server. -m then names a model there.")
    ] = None,
    api_key: Annotated[str | None, Option(help="The key for --url.")] = None,
    limit: o.Limit = None,
    mix: Annotated[str | None, Option(help="Shares of requests to predict capacity for: edit=0.3,chat=0.7.")] = None,
    price: Annotated[float | None, Option("--price", "--price-per-hour", help="The machine's price per hour.")] = None,
    page: Annotated[Path | None, Option("--report", help="Write a self-contained web page too.")] = None,
    quotes: Annotated[
        bool, Option("--report-text", help="Let the page quote one answer, and name the prompts' files and the server.")
    ] = False,
    as_json: o.Json = False,
) -> None:
    """Time your own prompts on llama.cpp's kernels, on ours, and with drafts."""
    from echodraft.tools.inputs.prompt_files import built_in, load_samples
    from echodraft.tools.inputs.samples import by_workload, check_has_output
    from echodraft.tools.measure import bench as timing
    from echodraft.tools.measure.bench_page import render_report
    from echodraft.tools.measure.bench_tables import bench_tables, setting, verdict
    from echodraft.tools.measure.capacity import capacity, parse_mix
    from echodraft.tools.measure.cores import threads_for_timing
    from echodraft.tools.measure.subjects import LocalModel, RemoteModel, Subject
    from echodraft.util.machine import describe_machine

    if template is not None and not files:
        raise EchodraftError("-p makes prompts of the rows of a table. Give one with -f.")
    if template:
        template = as_utf8(template)
    samples = [sample.with_system_and_schema(params) for sample in load_samples(files, limit, template)]
    counts = {name: len(group) for name, group in by_workload(samples).items()}
    if timing.FLOOR not in counts:
        samples += built_in(timing.FLOOR)[:limit]
    shares = parse_mix(as_utf8(mix), by_workload(samples)) if mix is not None else None
    if price is not None:
        check_positive("--price", price)
        shares = shares or {name: count / sum(counts.values()) for name, count in counts.items()}
    if page:
        check_writable(page)
    elif quotes:
        raise EchodraftError("--report-text is for the page that --report writes. Give that too.")
    local = sorted(engine.given().keys() - {"model", "slots", "n_ctx", "threads", "gpu_layers"})
    if url and local:
        raise EchodraftError(
            f"{engine.label(local[0])} is one of the settings of the server, so it cannot go with --url."
        )
    base_request = o.promptless(params)
    check_has_output(base_request)

    rows: list[timing.Measured] = []
    stopped: BaseException | None = None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        subject: Subject
        if url:
            remote = RemoteModel(url, engine.given().get("model"), api_key, base_request)
            subject = remote
            model = remote.name
            logger.warning("A server may remember answers. If it has met these prompts, it will look too fast.")
        else:
            # Left open, the number would follow the free cores under our kernels, and not under llama.cpp's.
            engine = engine.replace(threads=engine.threads or threads_for_timing())
            model = str(engine.model)
            runtime = stack.enter_context(o.running(engine, saves=False))
            subject = LocalModel(runtime, base_request, samples, _stock_beside(runtime, stack))
        try:
            with progress(f"Timing {len(samples)} prompts", len(samples)) as advance:
                for row in timing.measure(subject, samples):
                    rows.append(row)
                    advance(1)
        except (KeyboardInterrupt, EchodraftError) as error:
            stopped = error
            logger.info(f"Stopped after {len(rows)} of {len(samples)} prompts.")

    if rows:
        report: dict[str, Any] = {
            "model": model,
            "url": url,
            "max_tokens": params.max_tokens,
            "temperature": params.temperature,
            "complete": not stopped,
        }
        if not url:
            report |= runtime.info.report() | {"machine": describe_machine(engine.threads)}
        report |= timing.summarise(rows)
        if shares and shares.keys() <= report["workloads"].keys():
            report["capacity"] = capacity(report["workloads"], shares, price)
        try:
            if page:  # first, since printing ends the command if its reader has gone, as `head` does
                write_text(page, storable_text(render_report(report, rows, quotes=quotes)))
        finally:
            if as_json:
                print_json(report)
            else:
                print(printable(setting(report)))
                for table in bench_tables(report):
                    print_table(*table)
                print(verdict(report))
    if stopped:
        raise stopped


def _stock_beside(runtime: "Runtime", stack: ExitStack) -> "Runtime | None":
    """Load the baseline too, so that the two can take turns."""
    from echodraft.models.finding import find_gguf
    from echodraft.models.splits import parts_of
    from echodraft.util.machine import free_memory

    if not runtime.info.own_kernels:
        return None
    if sum(part.stat().st_size for part in parts_of(find_gguf(runtime.config.model))) > free_memory():
        logger.warning("A second copy of the model does not fit. For the baseline, run again with --kernels stock.")
        return None
    plain = {"head": False, "draft_model": None, "static": None, "dynamic": None, "cache_dir": None, "cache_ram": 0}
    return stack.enter_context(o.running(runtime.config.replace(kernels="stock", exact=False, **plain)))
