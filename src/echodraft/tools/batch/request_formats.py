"""OpenAI's and Anthropic's batch files: where a line has its request, and how its result is written."""

import json
from typing import Protocol

from echodraft.protocols.anthropic_reply import error_body
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.wire import encode
from echodraft.tools.inputs.json_rows import JsonRow, cell_text, to_json


class RequestFormat(Protocol):
    body_field: str

    def route(self, row: JsonRow) -> str: ...

    def start(self, row: JsonRow) -> bytes:
        """Return the start of a row's result, which is the same whatever the answer."""

    def succeeded(self, row: JsonRow, response: bytes) -> bytes:
        """`response` is JSON."""

    def failed(self, row: JsonRow, error: ApiError, message: str) -> bytes: ...


class OpenAiFormat:
    body_field = "body"

    def route(self, row: JsonRow) -> str:
        return cell_text(row.fields.get("url", "/v1/chat/completions"))

    def start(self, row: JsonRow) -> bytes:
        return b'{"id":"batch_req_%d","custom_id":%b,' % (row.line, custom_id(row))

    def succeeded(self, row: JsonRow, response: bytes) -> bytes:
        return self._line(row, 200, response, None)

    def failed(self, row: JsonRow, error: ApiError, message: str) -> bytes:
        summary = {"code": error.code or "invalid_request", "message": f"line {row.line}: {message}"}
        return self._line(row, error.status, encode(error.body()), summary)

    def _line(self, row: JsonRow, status: int, body: bytes, error: object) -> bytes:
        response = b'{"status_code":%d,"request_id":"req_%d","body":%b}' % (status, row.line, body)
        return self.start(row) + b'"response":%b,"error":%b}\n' % (response, encode(error))


class AnthropicFormat:
    body_field = "params"

    def route(self, row: JsonRow) -> str:
        return "/v1/messages"

    def start(self, row: JsonRow) -> bytes:
        return b'{"custom_id":%b,' % custom_id(row)

    def succeeded(self, row: JsonRow, response: bytes) -> bytes:
        return self._line(row, b'{"type":"succeeded","message":%b}' % response)

    def failed(self, row: JsonRow, error: ApiError, message: str) -> bytes:
        if row.fields.get("custom_id") is None:  # nothing else would say which request this is
            error = ApiError(error.status, f"line {row.line}: {message}")
        return self._line(row, encode({"type": "errored", "error": error_body(error)}))

    def _line(self, row: JsonRow, result: bytes) -> bytes:
        return self.start(row) + b'"result":%b}\n' % result


_FORMATS: tuple[RequestFormat, ...] = (OpenAiFormat(), AnthropicFormat())


def format_of(row: JsonRow) -> RequestFormat | None:
    return next((each for each in _FORMATS if each.body_field in row.fields), None)


def has_failed(result_line: bytes) -> bool:
    result = json.loads(result_line, parse_int=str)
    return result["result"]["type"] == "errored" if "result" in result else result["error"] is not None


def custom_id(row: JsonRow) -> bytes:
    """Return it as JSON."""
    value = row.fields.get("custom_id")
    return encode(value) if isinstance(value, str) else to_json(value).encode(errors="backslashreplace")
