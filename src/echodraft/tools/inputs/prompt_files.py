"""Reading users' prompts and traces."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from echodraft.chat.request import ChatRequest, request_for
from echodraft.chat.templates.messages import Message, content_text, plain_messages
from echodraft.config.request import GenerateOptions, RequestParams
from echodraft.tools.inputs.csv_rows import is_table
from echodraft.tools.inputs.prompt_table import PromptTable
from echodraft.tools.inputs.setting_cells import prompt_header, table_rows
from echodraft.util.errors import EchodraftError, check_text, naming
from echodraft.util.paths import storable_text
from echodraft.util.progress import warn_once
from echodraft.util.reading import file_encoding, read_lines, read_text

# The fields of a row that give its prompt, name it, or say how a server should send the answer.
_NOT_SETTINGS = frozenset(
    {"messages", "prompt", "prediction", "output", "workload", "id", "custom_id", "model", "stream", "stream_options"}
    | {"run", "finish_reason"}  # in the answers that `cache generate` keeps
)
# Each command runs a prompt once in each of its own modes, and reads only the text.
_SET_BY_COMMANDS = frozenset(
    {"n", "n_cmpl", "draft", "cache_prompt", "store", "echo", "lora", "sse_ping_interval"}
    | {"logprobs", "top_logprobs", "n_probs", "post_sampling_probs"}
)


class _OfWorkload(Protocol):
    @property
    def workload(self) -> str: ...


W = TypeVar("W", bound=_OfWorkload)


@dataclass(frozen=True)
class Sample:
    place: str  # the file and line, for messages
    workload: str
    prompt: str | list[dict[str, Any]]
    output: str | None = None
    prediction: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # its own settings, as OpenAI spells them
    labelled: bool = False  # whether the row names its workload, which otherwise has the name of a file

    def request(self, asked: ChatRequest) -> ChatRequest:
        """The row's own settings go before the limit and the sampling that the command `asked` for."""
        if self.options:
            from echodraft.protocols.api_error import ApiError
            from echodraft.protocols.bodies import parse_body
            from echodraft.protocols.openai_chat import ChatBody

            body = {"messages": [{}], "max_tokens": asked.max_tokens, **self.options}
            try:
                asked = replace(
                    parse_body(json.dumps(body).encode(), ChatBody, 0).request(RequestParams.of(asked.sampling)),
                    parsed=False,
                )
            except ApiError as error:
                raise EchodraftError(str(error)) from None
        return replace(asked, prompt=self.prompt, prediction=self.prediction)

    def instructed(self, options: GenerateOptions) -> "Sample":
        """Add a command's system message and schema, as `batch` would."""
        if not options.system and options.json_schema is None:
            return self
        request = request_for(self.prompt, options)
        shape = {
            "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": request.schema}}
        }
        return replace(
            self,
            prompt=plain_messages(cast(Any, request.prompt)),
            options={**(shape if request.schema else {}), **self.options},
        )

    @property
    def texts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else [message["content"] for message in self.prompt]


def load_samples(paths: Sequence[Path] | None, limit: int | None = None, template: str | None = None) -> list[Sample]:
    """Return the user's samples or else the built-in ones. Repeats go: a drafter would know their answers.

    With a `template`, the files are tables whose rows fill it in, as for `batch`.
    """
    found = _filled_in(paths or (), template) if template else read_samples(paths) if paths else built_in()
    distinct: dict[str, Sample] = {}
    for sample in found:
        distinct.setdefault(json.dumps([sample.prompt, sample.options], sort_keys=True), sample)
    return [sample for group in by_workload(distinct.values()).values() for sample in group[:limit]]


def by_workload(items: Iterable[W]) -> dict[str, list[W]]:
    groups: dict[str, list[W]] = {}
    for item in items:
        groups.setdefault(item.workload, []).append(item)
    return groups


def read_samples(paths: Sequence[Path]) -> list[Sample]:
    """Read JSONL files, JSON arrays, OpenAI batch files, CSV and folders."""
    samples = []
    for path in paths:
        found = list(_read_folder(path) if path.is_dir() else _read_file(path, path.stem))
        if not found:
            raise EchodraftError(f"{path} holds no prompts.")
        samples += found
    return samples


def built_in(*workloads: str) -> list[Sample]:
    """Return our own small workloads: edit, rewrite, json, chat, and floor, which has nothing to reuse."""
    text = resources.files("echodraft.tools.inputs").joinpath("built_in.jsonl").read_text("utf-8")
    samples = (_sample(row, f"built-in prompt {line}", "") for line, row in _rows(text, "built-in prompts"))
    return [sample for sample in samples if not workloads or sample.workload in workloads]


def holds_rows(path: Path, text: str) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json") or bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def samples_in(text: str, path: Path, workload: str) -> Iterator[Sample]:
    as_table = is_table(path) and not holds_rows(path, text)
    unused: dict[str, None] = {}
    for line, row in table_rows(text, str(path), _settings()) if as_table else _rows(text, str(path)):
        yield (sample := _sample(row, f"{storable_text(path)}, line {line}", storable_text(workload)))
        unused |= dict.fromkeys(name for name in _given(_body_of(row)) if name not in sample.options)
    if unused:
        warn_once(f"{storable_text(path)}: not using {', '.join(map(repr, unused)):.300}.")


def _filled_in(paths: Sequence[Path], template: str) -> Iterator[Sample]:
    for path in paths:
        for row in PromptTable(path, template).rows():
            with naming(place := f"{storable_text(path)}, line {row.line}"):
                if row.fault:
                    raise EchodraftError(row.fault)
            yield Sample(place, storable_text(path.stem), [{"role": "user", "content": row.prompt}])


def _read_folder(folder: Path) -> Iterator[Sample]:
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(folder).parts):
            if not (text := read_text(path)).strip():
                warn_once(f"Skipped {storable_text(path)}, which is empty.")
            elif path.suffix.lower() in (".jsonl", ".ndjson") or (is_table(path) and prompt_header(text)):
                yield from samples_in(text, path, path.stem)
            else:
                yield from _whole(text, path, folder.resolve().name)


def _read_file(path: Path, workload: str) -> Iterator[Sample]:
    text = "".join(read_lines(path, file_encoding(path))) if is_table(path) else read_text(path)
    listed = holds_rows(path, text) or (is_table(path) and text.strip())
    return samples_in(text, path, workload) if listed else _whole(text, path, workload)


def _whole(text: str, path: Path, workload: str) -> Iterator[Sample]:
    if "\0" in text:
        raise EchodraftError(f"{path} is not a text file.")
    if text.strip():
        yield Sample(
            storable_text(path), storable_text(workload), [{"role": "user", "content": re.sub(r"\r\n?", "\n", text)}]
        )


def _rows(text: str, name: str) -> Iterator[tuple[int, object]]:
    """Yield each JSON value with its line, whether they stand one a line, indented, or in one array."""
    text = re.sub(r"\r\n?", "\n", text)
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,\ufeff]*")
    opening = re.match(r"\s*\[", text)
    at, line, counted = opening.end() if opening else 0, 1, 0
    while (at := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]  # it matches even nothing
        line, counted = line + text.count("\n", counted, at), at
        if opening and text[at] == "]" and not text[at + 1 :].strip():
            return
        try:
            row, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too deeply nested, or a number is too long")
            raise EchodraftError(f"{name}, line {line}: not valid JSON ({cause}).") from None
        yield line, row
    if opening:
        raise EchodraftError(f"{name} is cut off: its array is never closed.")


def _sample(row: Any, place: str, workload: str) -> Sample:
    with naming(place):
        if not isinstance(row, dict):
            raise EchodraftError('each row must be an object with "messages" or "prompt".')
        body = _body_of(row)
        prompt: str | Sequence[Message]
        if body.get("messages") is not None:
            prompt = plain_messages(body["messages"])
        elif prompt := body.get("prompt", ""):
            check_text("prompt", prompt)
        else:
            raise EchodraftError('the row has neither "messages" nor "prompt".')
        output, prediction = row.get("output"), body.get("prediction")
        if isinstance(prediction, dict):
            prediction = prediction.get("content")
        return Sample(
            place,
            storable_text(row.get("workload") or workload),
            prompt,
            None if output is None else content_text(output, "output", ""),
            None if prediction is None else content_text(prediction, "prediction", ""),
            {name: _plain(body[name]) for name in _given(body) if name in _settings()},
            bool(row.get("workload")),
        )


def _body_of(row: Any) -> Any:
    return row["body"] if isinstance(row.get("body"), dict) else row  # an OpenAI batch request


def _given(body: Mapping[str, Any]) -> list[str]:
    """Name the fields that may be settings. A gap is null, or NaN where the rows come from pandas."""
    gaps = {name for name, value in body.items() if value is None or (isinstance(value, float) and math.isnan(value))}
    return sorted(body.keys() - _NOT_SETTINGS - gaps)


def _plain(value: object) -> object:
    """Take 7.0 as 7, which is how pandas writes a column of integers that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


@cache
def _settings() -> frozenset[str]:
    """Name what a row may set: whatever a request to the server's chat route may."""
    from echodraft.protocols.openai_chat import ChatBody

    return frozenset(ChatBody.model_fields) - _NOT_SETTINGS - _SET_BY_COMMANDS
