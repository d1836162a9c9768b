"""echodraft cache build, generate, merge, info and export"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from echodraft.cli import options as o
from echodraft.cli.command import add_command
from echodraft.cli.output import print_json, print_table, printable
from echodraft.cli.settings import Flags
from echodraft.config.engine import EngineConfig
from echodraft.config.request import RequestParams
from echodraft.util.errors import EchodraftError, check_integer
from echodraft.util.paths import real_path
from echodraft.util.progress import logger, progress
from echodraft.util.writing import check_writable, mode_like

if TYPE_CHECKING:
    from echodraft.drafting.ngram_files.cache import Cache
    from echodraft.models.tokenizer import Tokenizer

app = Typer(help="Build, generate, merge, inspect and export cache files.", no_args_is_help=True, rich_markup_mode=None)
CacheFile = Annotated[Path, Argument(help="A cache file of echodraft or llama.cpp.")]


def build(
    engine: Annotated[EngineConfig, Flags(only="model threads")],
    inputs: Annotated[list[str], Argument(help="Files, folders, globs, or - for standard input; gzip and JSONL too.")],
    output: o.Output,
    ngram_max: Annotated[int, Option(help="The longest context: 2, 4 or 8. Longer drafts better and is larger.")] = 2,
    as_json: o.Json = False,
) -> None:
    """Count a corpus into a static cache. Only the model's tokenizer is needed."""
    from echodraft.backends.llama.bulk_tokenizer import BulkTokenizer, Disagreement
    from echodraft.backends.llama.tokenizer import LlamaTokenizer
    from echodraft.drafting.ngram_files.build import build_cache
    from echodraft.drafting.ngram_files.cache import CORPUS_ORDERS
    from echodraft.drafting.ngram_files.corpus import STANDARD_INPUT, find_files, read_documents
    from echodraft.drafting.ngram_files.storage import save_cache
    from echodraft.models.finding import find_gguf
    from echodraft.util.machine import usable_cores

    if ngram_max not in CORPUS_ORDERS:
        raise EchodraftError(f"--ngram-max must be 2, 4 or 8, not {ngram_max}.")
    check_writable(output)
    if real_path(output) in (real_path(name) for name in inputs):
        raise EchodraftError(f"{output} is both an input and the output. Choose another -o.")
    skipped: list[str] = []

    def skip(reason: str) -> None:
        skipped.append(reason)
        logger.info(f"skipped {printable(reason)}")

    files = find_files(inputs, skip)
    hidden = len(skipped)
    has_pipe = STANDARD_INPUT in files or any(path.is_fifo() for path in files)
    size = None if has_pipe else sum(path.stat().st_size for path in files)
    tokenizer = LlamaTokenizer(find_gguf(engine.model, vocabulary_only=True))
    bulk = BulkTokenizer(tokenizer, size or 0)  # a pipe cannot be read again if the fast way goes wrong

    def count() -> "tuple[Cache, int]":
        del skipped[hidden:]
        with progress("Counting", size) as advance:
            documents = (document for path in files for document in read_documents(path, advance, skip))
            orders = [order for order in CORPUS_ORDERS if order <= ngram_max]
            return build_cache(documents, tokenizer, bulk.encode, orders, engine.threads or usable_cores())

    try:
        cache, tokens = count()
    except Disagreement:
        logger.info("tokie disagreed with the model's tokenizer. Starting again with llama.cpp's, which is slower.")
        cache, tokens = count()
    save_cache(cache, output, mode=mode_like(files))
    _wrote(output, as_json, files=len(files), tokens=tokens, tokenised_by=bulk.library, skipped=skipped)


def generate(
    engine: Annotated[EngineConfig, Flags(defaults={"slots": 16, "n_ctx": 1024})],
    params: Annotated[
        RequestParams, Flags(only="max_tokens temperature", defaults={"max_tokens": 256, "temperature": 0.5})
    ],
    output: o.Output,
    files: o.Prompts = None,
    limit: Annotated[
        int | None, Option(help="Use only this many prompts. Default: 1,000 built-in ones.", min=1)
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Have the model answer prompts, and count its answers into a static cache. Run it again to go on."""
    import numpy as np

    from echodraft.drafting.ngram_files.build import build_cache
    from echodraft.drafting.ngram_files.cache import CORPUS_ORDERS
    from echodraft.drafting.ngram_files.storage import save_cache
    from echodraft.tools.batch.corpus_prompts import MOST_PROMPTS, built_in_prompts, follow_ups
    from echodraft.tools.batch.corpus_work import CorpusWork
    from echodraft.tools.batch.output_file import writing
    from echodraft.tools.batch.run_hash import answers_identity
    from echodraft.tools.inputs.prompt_files import load_samples

    check_writable(output)
    if real_path(output) in (real_path(file) for file in files or ()):
        raise EchodraftError(f"{output} is both an input and the output. Choose another -o.")
    if params.max_tokens == 0:
        raise EchodraftError("-n 0 would leave no answers to count.")
    if files:
        samples = load_samples(files)[:limit]
    else:
        limit = limit or 1000
        check_integer("--limit, for the built-in prompts,", limit, 1, MOST_PROMPTS)
        samples = built_in_prompts(limit)
    kept = output.with_name(f"{output.name}.answers.jsonl")
    with writing(kept, 0o600, needs_progress_file=False) as answers_file:
        work = CorpusWork(answers_file, Path(engine.model).name, o.promptless(params))
        with o.running(engine) as runtime:
            work.resume(runtime, answers_identity(runtime.config, params, runtime.info.n_ctx))
            texts = work.answer(runtime, samples)
            if not files:
                texts += work.answer(runtime, follow_ups(texts))
    tokenizer = runtime.tokenizer
    documents = ([text] for text in texts)
    cache, tokens = build_cache(
        documents, tokenizer, lambda text: np.array(tokenizer.encode(text), np.int32), CORPUS_ORDERS, 1
    )
    save_cache(cache, output, mode=0o600 if files else 0o666)
    _wrote(output, as_json, answers=len(texts), answers_path=str(kept), tokens=tokens)


def merge(
    inputs: Annotated[list[Path], Argument(help="Cache files of echodraft or llama.cpp.")],
    output: o.Output,
    model: o.OptionalModel = None,
    as_json: o.Json = False,
) -> None:
    """Add caches together."""
    from echodraft.drafting.ngram_files.storage import merge_caches, save_cache

    check_writable(output)
    cache = merge_caches(inputs, _tokenizer(model))
    save_cache(cache, output, mode=0o600 if cache.texts else mode_like(inputs))
    _wrote(output, as_json, files=len(inputs))


def info(
    file: CacheFile,
    model: o.OptionalModel = None,
    top: Annotated[int, Option(help="How many of the commonest n-grams to show.", min=0)] = 10,
    as_json: o.Json = False,
) -> None:
    """Check a cache file in full, and show its sizes and commonest n-grams."""
    from echodraft.drafting.ngram_files.summary import summarise

    summary = summarise(file, _tokenizer(model), top)
    if as_json:
        print_json(summary)
        return
    print(printable(f"{file}: {summary['format']}, {summary['bytes']:,} bytes, integrity {summary['integrity']}"))
    if identity := summary["tokenizer"]:
        print(printable(f"tokenizer {identity['fingerprint']} of {identity['size']:,} tokens"))
    if summary["outputs"]:
        print(f"{summary['outputs']:,} earlier outputs of {summary['output_tokens']:,} tokens")
    columns = ("order", "contexts", "followers", "total")
    print_table("", columns, ([f"{row[name]:,}" for name in columns] for row in summary["ngrams"]))
    print_table("", ("commonest", "count"), ([repr(row["text"]), f"{row['count']:,}"] for row in summary["commonest"]))


def export(file: CacheFile, output: o.Output, as_json: o.Json = False) -> None:
    """Write a cache in llama.cpp's format."""
    from echodraft.drafting.ngram_files.storage import export_cache, open_cache

    check_writable(output)
    if real_path(output) == real_path(file):
        raise EchodraftError(f"Exporting would replace {file}, and llama.cpp's format holds less. Choose another -o.")
    cache = open_cache(file, thorough=True)
    export_cache(cache, output, mode=0o600 if cache.texts else mode_like([file]))
    _wrote(output, as_json)


def _tokenizer(model: str | None) -> "Tokenizer | None":
    from echodraft.backends.tokenizers import open_tokenizer

    return open_tokenizer(model) if model else None


def _wrote(path: Path, as_json: bool, **facts: object) -> None:
    size = path.stat().st_size
    source = f", from {facts['tokens']:,} tokens" if "tokens" in facts else ""
    logger.info(printable(f"Wrote {path} ({size:,} bytes{source})"))
    if as_json:
        print_json({"path": str(path), "bytes": size, **facts})


for command in (build, generate, merge, info, export):
    add_command(app, command)
