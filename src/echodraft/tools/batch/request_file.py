"""Reading a batch file like OpenAI's, in which each line is a request to one of the server's routes."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from echodraft.protocols.api_error import ApiError
from echodraft.protocols.bodies import S, parse_body
from echodraft.tools.batch.request_formats import RequestFormat, custom_id, format_of, has_failed
from echodraft.tools.batch.work import OutputRow, row_fault
from echodraft.tools.inputs.json_rows import JsonRow, to_json
from echodraft.tools.inputs.row_file import RowFile
from echodraft.util.errors import EchodraftError


class RequestLine(NamedTuple):
    row: JsonRow
    format: RequestFormat
    repeated: bool  # whether an earlier line has its custom_id

    def body(self, routes: Mapping[str, type[S]], n_ctx: int) -> S:
        row, format = self.row, self.format
        if row.fault:
            raise ApiError(400, f"The line is {row.fault}.", code="invalid_json_line")
        for required in ("custom_id", format.body_field):
            if row.fields.get(required) is None:
                raise ApiError(400, f"It has no {required}.", required, "missing_required_parameter")
        if self.repeated:
            raise ApiError(400, "An earlier request has the same custom_id.", "custom_id", "duplicate_custom_id")
        route = format.route(row)
        if route not in routes:
            cause = (
                f"url must be one of {', '.join(routes)}, not {route!r:.80}, since one model answers the whole file."
            )
            raise ApiError(404, cause, "url", "invalid_url")
        data = to_json(row.fields[format.body_field]).encode(errors="backslashreplace")
        return parse_body(data, routes[route], n_ctx)

    def succeeded(self, response: bytes) -> OutputRow:
        data = self.format.succeeded(self.row, response)
        return OutputRow(data, self.row.line, fixed_start=self.format.start(self.row))

    def failed(self, error: ApiError | EchodraftError) -> OutputRow:
        message = row_fault(error) if isinstance(error, EchodraftError) else str(error)
        refusal = ApiError.of(error)
        data = self.format.failed(self.row, refusal, message)
        return OutputRow(data, self.row.line, message, context_full=refusal.overflow is not None)


class RequestFile:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self._file = RowFile.streamed(path, encoding)
        self.encoding = self._file.encoding
        self.count = 0
        first_format = None
        for row in self._file.json_rows():
            self.count += 1
            if not first_format and (first_format := format_of(row)):
                self.route = first_format.route(row)  # the first request's, which tells what kind of model is needed
        if not first_format:
            raise EchodraftError(
                f"{path} has no request: a line of JSON with a custom_id, and a body as in OpenAI's batch files or "
                "params as in Anthropic's. For a table, give a prompt with -p, as in -p 'Summarise: {text}'."
            )
        self._usual_format = first_format  # for the lines that are too broken to show their own

    def lines(self, skipped: int) -> Iterator[RequestLine]:
        seen: set[bytes] = set()
        for index, row in enumerate(self._file.json_rows()):
            key = hashlib.blake2b(custom_id(row), digest_size=12).digest()
            if index >= skipped:
                yield RequestLine(row, format_of(row) or self._usual_format, repeated=key in seen)
            seen.add(key)

    def read_rows(self, lines: Iterable[bytes]) -> Iterator[OutputRow | None]:
        for line in lines:
            yield None if has_failed(line) else OutputRow(line)

    def row_starts(self) -> Iterator[bytes]:
        return ((format_of(row) or self._usual_format).start(row) for row in self._file.json_rows())
