"""One line for each request, on standard error and in any --log-file. It never holds any of the request's text."""

import os
import re
import sys
import threading
from contextlib import suppress
from datetime import datetime
from queue import Full, Queue

from fastapi import Request

from echodraft.config.server import ServerConfig
from echodraft.decoding.generation import Stats
from echodraft.protocols.api_error import ApiError
from echodraft.util.errors import EchodraftError

_BACKLOG = 10_000  # lines
_PARAMETER = re.compile(r"[a-z][a-z_]{0,39}")  # a client may send any text as the name of an option


class RequestLog:
    """A thread does the writing, so that a pipe which nobody reads cannot stop the server."""

    def __init__(self, config: ServerConfig) -> None:
        self._hides_drafting, self._disabled = config.hides_drafting, config.log_disable
        try:
            self._file = config.log_file.open("ab", buffering=0) if config.log_file else None
        except OSError as error:
            raise EchodraftError(f"Cannot write the log {config.log_file}: {error.strerror}.") from None
        self._lines: Queue[str | None] = Queue(_BACKLOG)
        self._thread = threading.Thread(target=self._write, name="echodraft-log", daemon=True)
        self._thread.start()

    def answered(self, request: Request, ending: str, stats: Stats) -> None:
        line = f"{ending}, {stats.prompt_tokens:,} prompt tokens, {stats.output_tokens:,} output tokens"
        if not self._hides_drafting:
            line += f", {stats.cached_tokens:,} cached, {stats.accepted:,} of {stats.drafted:,} drafted accepted"
            line += f", first token in {stats.first_token_s:.2f} s, {stats.tokens_per_second:.1f} tokens/s"
        self._add(request, line)

    def encoded(self, request: Request, ending: str, texts: int, tokens: int) -> None:
        self._add(request, f"{ending}, {texts:,} texts, {tokens:,} tokens")

    def refused(self, request: Request, error: ApiError) -> None:
        code = error.code or error.body()["error"]["type"]
        parameter = f", parameter {error.param}" if _PARAMETER.fullmatch(error.param or "") else ""
        self._add(request, f"refused with {error.status}, {code}{parameter}")

    def close(self) -> None:
        with suppress(Full):
            self._lines.put_nowait(None)
        self._thread.join(1)

    def _add(self, request: Request, line: str) -> None:
        """The route is named as the server spells it, since a path is a client's text."""
        if self._disabled:
            return
        time = datetime.now().astimezone().isoformat(timespec="seconds")
        client = request.client.host if request.client else "socket"
        route = request.scope.get("route")
        path = route.path if route else "no route"
        with suppress(Full):
            self._lines.put_nowait(f"{time} {client} {path}: {line}\n")

    def _write(self) -> None:
        for line in iter(self._lines.get, None):
            for file in filter(None, (self._file, sys.stderr)):
                with suppress(OSError, ValueError):
                    os.write(file.fileno(), line.encode())  # holds no lock that an exit would wait for
        if self._file:
            self._file.close()
