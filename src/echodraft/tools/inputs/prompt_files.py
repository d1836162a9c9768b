"""Making samples of users' prompts and traces, and of the built-in ones."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from echodraft.chat.templates.messages import Message, content_text, plain_messages
from echodraft.tools.inputs.csv_rows import CsvHeader, column_key
from echodraft.tools.inputs.prompt_table import PromptTable
from echodraft.tools.inputs.row_file import CSV_SUFFIXES, JSONL_SUFFIXES, RowFile
from echodraft.tools.inputs.samples import Sample, by_workload
from echodraft.tools.inputs.setting_cells import setting_value
from echodraft.util.errors import EchodraftError, check_text, naming
from echodraft.util.paths import storable_text
from echodraft.util.progress import warn_once

# The fields of a row that give its prompt, name it, or say how a server should send the answer.
_NOT_SETTINGS = frozenset(
    {"messages", "prompt", "prediction", "output", "workload", "id", "custom_id", "model", "stream", "stream_options"}
    | {"run", "finish_reason"}  # in the answers that `cache generate` keeps
)
_TEXT_COLUMNS = ("prompt", "workload", "prediction", "output")
# Each command runs a prompt once in each of its own modes, and reads only the text.
_SET_BY_COMMANDS = frozenset(
    {"n", "n_cmpl", "draft", "cache_prompt", "store", "echo", "lora", "sse_ping_interval"}
    | {"logprobs", "top_logprobs", "n_probs", "post_sampling_probs"}
)


def load_samples(paths: Sequence[Path] | None, limit: int | None = None, template: str | None = None) -> list[Sample]:
    """Return the user's samples or else the built-in ones. Repeats are dropped: a drafter would know them.

    With a `template`, the files are tables whose rows fill it in, as for `batch`.
    """
    found: Iterable[Sample]
    if template:
        found = _filled_in(paths or (), template)
    elif paths:
        found = read_samples(paths)
    else:
        found = built_in()
    distinct: dict[str, Sample] = {}
    for sample in found:
        distinct.setdefault(json.dumps([sample.prompt, sample.options], sort_keys=True), sample)
    samples = []
    for group in by_workload(distinct.values()).values():
        samples += group[:limit]
    return samples


def read_samples(paths: Sequence[Path]) -> list[Sample]:
    """Read JSONL files, JSON arrays, OpenAI batch files, CSV and folders."""
    samples = []
    for path in paths:
        found = list(_read_folder(path) if path.is_dir() else _read_file(path))
        if not found:
            raise EchodraftError(f"{path} holds no prompts.")
        samples += found
    return samples


def built_in(*workloads: str) -> list[Sample]:
    """Return our own small workloads: edit, rewrite, json, chat, and floor, which has nothing to reuse."""
    text = resources.files("echodraft.tools.inputs").joinpath("built_in.jsonl").read_text("utf-8")
    rows = RowFile(Path("built-in prompts"), text=text).json_values()
    samples = (_sample(row, f"built-in prompt {line}", "") for line, row in rows)
    return [sample for sample in samples if not workloads or sample.workload in workloads]


def samples_in(file: RowFile, workload: str) -> Iterator[Sample]:
    """Yield a sample for each row of JSON or CSV, and warn of the fields that are not used."""
    name = storable_text(file.path)
    rows = file.json_values() if file.holds_json else _csv_rows(file)
    unused: dict[str, None] = {}
    for line, row in rows:
        sample = _sample(row, f"{name}, line {line}", storable_text(workload))
        yield sample
        unused |= dict.fromkeys(field for field in _setting_names(_body_of(row)) if field not in sample.options)
    if unused:
        warn_once(f"{name}: not using {', '.join(map(repr, unused)):.300}.")


def _filled_in(paths: Sequence[Path], template: str) -> Iterator[Sample]:
    for path in paths:
        for row in PromptTable(path, template).rows():
            place = f"{storable_text(path)}, line {row.line}"
            if row.fault:
                raise EchodraftError(f"{place}: {row.fault}")
            yield Sample.of_message(place, storable_text(path.stem), row.prompt)


def _read_folder(folder: Path) -> Iterator[Sample]:
    """A folder may hold documents to work on, so JSON, and CSV with no column of prompts, are each one prompt."""
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if is_hidden or not path.is_file():
            continue
        file = RowFile.loaded(path)
        suffix = path.suffix.lower()
        if not file.start:
            warn_once(f"Skipped {storable_text(path)}, which is empty.")
        elif suffix in JSONL_SUFFIXES or (suffix in CSV_SUFFIXES and _prompt_header(file)):
            yield from samples_in(file, path.stem)
        else:
            yield _whole_file(file, folder.resolve().name)


def _read_file(path: Path) -> Iterator[Sample]:
    file = RowFile.loaded(path)
    if not file.start:
        return
    if file.holds_json or path.suffix.lower() in CSV_SUFFIXES:
        yield from samples_in(file, path.stem)
    else:
        yield _whole_file(file, path.stem)


def _whole_file(file: RowFile, workload: str) -> Sample:
    text = file.text()
    if "\0" in text:
        raise EchodraftError(f"{file.path} is not a text file.")
    return Sample.of_message(storable_text(file.path), storable_text(workload), text)


def _prompt_header(file: RowFile) -> CsvHeader | None:
    return file.csv_header(lambda cell: column_key(cell) == "prompt")


def _csv_rows(file: RowFile) -> Iterator[tuple[int, object]]:
    """Yield each row with its line, in the form of a row of JSONL. Its prompt is a user's message."""
    header = _prompt_header(file)
    if not header:
        raise EchodraftError(
            f"{file.path} is a table with no column named prompt. Give that name to the column of prompts, make them "
            "of its columns with bench -p, or rename the file to .txt to use all of it as one prompt."
        )
    columns = list(map(column_key, header.columns))
    for column in (*_TEXT_COLUMNS, *_known_settings()):
        if columns.count(column) > 1:
            raise EchodraftError(f"{file.path}: two columns are named {column}.")
    for line, cells, fault in file.csv_rows(header):
        row = {}
        for column, cell in zip(columns, cells, strict=True):
            if cell.strip():
                row[column] = setting_value(column, cell) if column in _known_settings() else cell
        if fault or "prompt" not in row:
            raise EchodraftError(f"{file.path}, line {line}: {fault or 'its prompt is empty'}.")
        messages = [{"role": "user", "content": row.pop("prompt")}]
        yield line, {"messages": messages, **row}


def _sample(row: Any, place: str, workload: str) -> Sample:
    with naming(place):
        if not isinstance(row, dict):
            raise EchodraftError('each row must be an object with "messages" or "prompt".')
        body = _body_of(row)
        prompt: str | Sequence[Message]
        if body.get("messages") is not None:
            prompt = plain_messages(body["messages"])
        elif body.get("prompt"):
            prompt = body["prompt"]
            check_text("prompt", prompt)
        else:
            raise EchodraftError('the row has neither "messages" nor "prompt".')
        output = row.get("output")
        prediction = body.get("prediction")
        if isinstance(prediction, dict):
            prediction = prediction.get("content")
        return Sample(
            place,
            storable_text(row.get("workload") or workload),
            prompt,
            output=None if output is None else content_text(output, "output", ""),
            prediction=None if prediction is None else content_text(prediction, "prediction", ""),
            options={name: _whole_number(body[name]) for name in _setting_names(body) if name in _known_settings()},
            labelled=bool(row.get("workload")),
        )


def _body_of(row: Any) -> Any:
    return row["body"] if isinstance(row.get("body"), dict) else row  # an OpenAI batch request


def _setting_names(body: Mapping[str, Any]) -> list[str]:
    """Name the fields that may be settings. A gap is null, or NaN where the rows come from pandas."""
    gaps = {name for name, value in body.items() if value is None or (isinstance(value, float) and math.isnan(value))}
    return sorted(body.keys() - _NOT_SETTINGS - gaps)


def _whole_number(value: object) -> object:
    """Take 7.0 as 7, which is how pandas writes a column of integers that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


@cache
def _known_settings() -> frozenset[str]:
    """Name what a row may set: whatever a request to the server's chat route may."""
    from echodraft.protocols.openai_chat import ChatBody

    return frozenset(ChatBody.model_fields) - _NOT_SETTINGS - _SET_BY_COMMANDS
