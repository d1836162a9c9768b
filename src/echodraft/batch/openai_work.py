"""Answering OpenAI's batch file, in which each line is a request to one of the server's routes."""

import hashlib
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from echodraft.batch.json_rows import JsonRow, json_rows
from echodraft.batch.work import Task, Written, row_fault
from echodraft.chat.completion import outcome_of
from echodraft.config.request import RequestParams
from echodraft.errors import EchodraftError
from echodraft.files import file_encoding
from echodraft.handle import Handle
from echodraft.protocols.bodies import parse_body
from echodraft.protocols.errors import ApiError
from echodraft.protocols.responder import GENERATING, Answer, Responder, served_defaults, whole_response
from echodraft.protocols.wire import Body, encode
from echodraft.runtime import Runtime


class OpenAiWork:
    opening = b""

    def __init__(self, path: Path, defaults: RequestParams) -> None:
        self._path, self._encoding, self._defaults = path, file_encoding(path), defaults
        self.count = requests = 0
        for row in json_rows(path, self._encoding):
            self.count, requests = self.count + 1, requests + ("body" in row.fields)
        if not requests:
            raise EchodraftError(
                f"{path} has no request in the form of OpenAI's batch files, with a custom_id and a body. "
                "For a table, give a prompt with -p, as in -p 'Summarise: {text}'."
            )

    def tasks(self, runtime: Runtime, done: int) -> Iterator[Task]:
        responder = Responder(runtime, runtime.config.model_name, served_defaults(runtime, self._defaults))
        responder.check_defaults()
        seen = set[bytes]()
        for index, row in enumerate(json_rows(self._path, self._encoding)):
            key = hashlib.blake2b(encode(row.fields.get("custom_id")), digest_size=12).digest()
            repeated = key in seen
            seen.add(key)
            if index >= done:
                try:
                    body = _body(row, repeated, runtime.prompter.n_ctx)
                    answers = responder.prepare(body, runtime.lookup, one_off=True)
                    handles = [runtime.submit(answer.completion) for answer in answers]
                    yield Task(partial(_finish, row, body, answers, handles), handles)
                except (ApiError, EchodraftError) as error:
                    yield Task(partial(_failed, row, error))


def _body(row: JsonRow, repeated: bool, n_ctx: int) -> Body:
    fields = row.fields
    if row.fault:
        raise ApiError(400, f"The line is {row.fault}.", code="invalid_json_line")
    if fields.get("custom_id") is None:
        raise ApiError(400, "It has no custom_id.", "custom_id", "missing_required_parameter")
    if repeated:
        raise ApiError(400, "An earlier request has the same custom_id.", "custom_id", "duplicate_custom_id")
    if (url := str(fields.get("url", "/v1/chat/completions"))) not in GENERATING:
        raise ApiError(404, f"url must be one of {', '.join(GENERATING)}, not {url!r:.80}.", "url", "invalid_url")
    return parse_body(json.dumps(fields.get("body")).encode(), GENERATING[url], n_ctx)


def _finish(row: JsonRow, body: Body, answers: list[Answer], handles: list[Handle]) -> Written:
    try:
        said = [answer.filter(handle.result()) for answer, handle in zip(answers, handles, strict=True)]
    except EchodraftError as error:
        return _failed(row, error)
    cut = any(outcome_of(events).reason == "length" for events in said)
    return Written(_line(row, 200, whole_response(body, answers, said), None), row.line, "", cut)


def _failed(row: JsonRow, error: ApiError | EchodraftError) -> Written:
    message = row_fault(error) if isinstance(error, EchodraftError) else str(error)
    refusal = ApiError.of(error)
    summary = {"code": refusal.code or "invalid_request", "message": f"line {row.line}: {message}"}
    return Written(_line(row, refusal.status, refusal.body(), summary), row.line, message)


def _line(row: JsonRow, status: int, body: object, error: object) -> bytes:
    response = {"status_code": status, "request_id": f"req_{row.line}", "body": body}
    fields = {"id": f"batch_req_{row.line}", "custom_id": row.fields.get("custom_id")}
    return encode(fields | {"response": response, "error": error}) + b"\n"
