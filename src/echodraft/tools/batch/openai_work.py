"""Answering a batch file like OpenAI's, in which each line is a request to one of the server's routes."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from echodraft.chat.completion import outcome_of
from echodraft.config.request import RequestParams
from echodraft.engine.handle import Handle
from echodraft.engine.runtime import Runtime
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.bodies import parse_body
from echodraft.protocols.responder import GENERATING, Answer, Responder, served_defaults, whole_response
from echodraft.protocols.wire import Body
from echodraft.tools.batch.request_formats import RequestFormat, custom_id, format_of, has_failed
from echodraft.tools.batch.work import OutputRow, Task, filled_context, kept_task, row_fault
from echodraft.tools.inputs.json_rows import JsonRow, to_json
from echodraft.tools.inputs.row_file import RowFile
from echodraft.util.errors import EchodraftError


class OpenAiWork:
    opening = b""

    def __init__(self, path: Path, defaults: RequestParams, encoding: str | None = None) -> None:
        self._file = RowFile.streamed(path, encoding)
        self._defaults = defaults
        self.encoding = self._file.encoding
        self.count = 0
        first_format = None
        for row in self._file.json_rows():
            self.count += 1
            first_format = first_format or format_of(row)
        if not first_format:
            raise EchodraftError(
                f"{path} has no request: a line of JSON with a custom_id, and a body as in OpenAI's batch files or "
                "params as in Anthropic's. For a table, give a prompt with -p, as in -p 'Summarise: {text}'."
            )
        self._usual_format = first_format  # for the lines that are too broken to show their own

    def tasks(self, runtime: Runtime, done: int, kept: Iterator[OutputRow | None]) -> Iterator[Task]:
        responder = Responder(runtime, runtime.config.model_name, served_defaults(runtime, self._defaults))
        responder.check_defaults()
        seen: set[bytes] = set()
        for index, row in enumerate(self._file.json_rows()):
            key = hashlib.blake2b(custom_id(row), digest_size=12).digest()
            repeated = key in seen
            seen.add(key)
            if index < done:
                continue
            if earlier := next(kept):
                yield kept_task(earlier)
                continue
            format = format_of(row) or self._usual_format
            try:
                body = _body(row, format, repeated, runtime.info.n_ctx)
                answers = responder.prepare(body, one_off=True)
                handles = [runtime.submit(answer.completion) for answer in answers]
                yield Task(partial(_finish, runtime, row, format, body, answers, handles), handles)
            except (ApiError, EchodraftError) as error:
                yield Task(partial(_failed, row, format, error))

    def read_rows(self, lines: Iterable[bytes]) -> Iterator[OutputRow | None]:
        for line in lines:
            yield None if has_failed(line) else OutputRow(line)

    def row_starts(self) -> Iterator[bytes]:
        return ((format_of(row) or self._usual_format).start(row) for row in self._file.json_rows())


def _body(row: JsonRow, format: RequestFormat, repeated: bool, n_ctx: int) -> Body:
    if row.fault:
        raise ApiError(400, f"The line is {row.fault}.", code="invalid_json_line")
    for required in ("custom_id", format.body_field):
        if row.fields.get(required) is None:
            raise ApiError(400, f"It has no {required}.", required, "missing_required_parameter")
    if repeated:
        raise ApiError(400, "An earlier request has the same custom_id.", "custom_id", "duplicate_custom_id")
    route = format.route(row)
    if route not in GENERATING:
        raise ApiError(404, f"url must be one of {', '.join(GENERATING)}, not {route!r:.80}.", "url", "invalid_url")
    data = to_json(row.fields[format.body_field]).encode(errors="backslashreplace")
    return parse_body(data, GENERATING[route], n_ctx)


def _finish(
    runtime: Runtime, row: JsonRow, format: RequestFormat, body: Body, answers: list[Answer], handles: list[Handle]
) -> OutputRow:
    try:
        replies = [answer.filter(handle.result()) for answer, handle in zip(answers, handles, strict=True)]
    except EchodraftError as error:
        return _failed(row, format, error)
    outcomes = [outcome_of(events) for events in replies]
    return OutputRow(
        format.succeeded(row, whole_response(body, answers, replies)),
        row.line,
        cut=any(outcome.reason == "length" for outcome in outcomes),
        context_full=any(filled_context(outcome, runtime) for outcome in outcomes),
        fixed_start=format.start(row),
    )


def _failed(row: JsonRow, format: RequestFormat, error: ApiError | EchodraftError) -> OutputRow:
    message = row_fault(error) if isinstance(error, EchodraftError) else str(error)
    refusal = ApiError.of(error)
    return OutputRow(format.failed(row, refusal, message), row.line, message, context_full=refusal.overflow is not None)
