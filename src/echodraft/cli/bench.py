"""echodraft bench"""

import signal
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from echodraft import defaults
from echodraft.cli import options as o
from echodraft.cli.output import print_json, print_table, printable
from echodraft.errors import EchodraftError, check_positive
from echodraft.files import as_text, as_utf8, check_writable, write_text
from echodraft.progress import logger, progress


def bench(
    files: o.Prompts = None,
    model: Annotated[str | None, Option("-m", "--model", "-hf", help="The model; with --url, its name there.")] = None,
    url: Annotated[str | None, Option(help="Measure this OpenAI-compatible server in place of a local model.")] = None,
    api_key: Annotated[str | None, Option(help="The key for --url.")] = None,
    limit: o.Limit = None,
    max_tokens: o.MaxTokens = 128,
    temperature: o.Temperature = 0.0,
    seed: o.Seed = 0,
    mix: Annotated[str | None, Option(help="Shares of requests to predict capacity for: edit=0.3,chat=0.7.")] = None,
    price: Annotated[float | None, Option("--price", "--price-per-hour", help="The machine's price per hour.")] = None,
    page: Annotated[Path | None, Option("--report", help="Write a self-contained web page too.")] = None,
    quotes: Annotated[
        bool, Option("--report-text", help="Let the page quote one answer, and name the prompts' files and the server.")
    ] = False,
    exact: o.Exact = False,
    kernels: o.Kernels = "auto",
    cache_type_k: o.CacheTypeK = None,
    cache_type_v: o.CacheTypeV = None,
    draft_model: o.DraftModel = None,
    head: o.Head = True,
    general: o.General = True,
    static: o.Static = None,
    dynamic: o.ReadOnlyDynamic = None,
    n_ctx: o.Context = None,
    threads: o.Threads = None,
    gpu_layers: o.GpuLayers = -1,
    backend: o.Backend = "llama.cpp",
    as_json: o.Json = False,
) -> None:
    """Time your own prompts plain and drafted, beside prompts with nothing to reuse."""
    from contextlib import ExitStack

    from echodraft.backends.machine import describe_machine
    from echodraft.backends.opening import Setup
    from echodraft.chat.request import ChatRequest
    from echodraft.config.sampling import SamplingParams
    from echodraft.measure import bench as timing
    from echodraft.measure.capacity import capacity, parse_mix
    from echodraft.measure.report import render_report
    from echodraft.measure.subjects import LocalModel, RemoteModel, Subject
    from echodraft.measure.tables import bench_tables, setting
    from echodraft.measure.workloads import built_in, by_workload, load_samples
    from echodraft.runtime import Runtime

    samples = load_samples(files, limit)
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
    changes_drafts = static or dynamic or draft_model or not head or not general
    if url and (exact or kernels != "auto" or cache_type_k or cache_type_v or changes_drafts):
        raise EchodraftError(
            "--exact, --kernels, -ctk, -ctv, -md, -lcs, -lcd, --no-head and --no-general-corpus are settings of the "
            "server, so they cannot go with --url."
        )
    asked = ChatRequest(max_tokens=max_tokens, sampling=SamplingParams.checked(temperature=temperature, seed=seed))

    rows: list[timing.Measured] = []
    stopped: BaseException | None = None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        subject: Subject
        if url:
            subject = remote = RemoteModel(url, model, api_key, asked)
            model = remote.name
            logger.warning("A server may remember answers. If it has met these prompts, it will look too fast.")
        else:
            model = model or defaults.MODEL
            setup = Setup(
                model, backend, n_ctx, threads, gpu_layers, 1, exact, kernels, cache_type_k, cache_type_v, head
            )
            runtime = Runtime.open(
                setup, static=static, dynamic=dynamic, general=general, draft_model=draft_model, saves=False
            )
            stack.callback(runtime.close)
            logger.info(runtime.opened.summary())
            subject = LocalModel(runtime, asked, samples)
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
            "max_tokens": max_tokens,
            "temperature": temperature,
            "complete": not stopped,
        }
        report |= {} if url else runtime.opened.report() | {"machine": describe_machine(threads)}
        report |= timing.summarise(rows)
        if shares and shares.keys() <= report["workloads"].keys():
            report["capacity"] = capacity(report["workloads"], shares, price)
        try:
            if page:  # first, since printing ends the command if its reader has gone, as `head` does
                write_text(page, as_text(render_report(report, rows, quotes=quotes)))
        finally:
            if as_json:
                print_json(report)
            else:
                print(printable(setting(report)))
                for table in bench_tables(report):
                    print_table(*table)
    if stopped:
        raise stopped
