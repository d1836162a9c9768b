"""One line on standard error for each request. It never holds any of the request's text."""

import os
import sys
import threading
from contextlib import suppress
from queue import Full, Queue

from echodraft.decoding.generation import Stats

_BACKLOG = 10_000  # lines


class RequestLog:
    """A thread does the writing, so that a pipe which nobody reads cannot stop the server."""

    def __init__(self, *, discreet: bool) -> None:
        self._discreet = discreet
        self._lines: Queue[str | None] = Queue(_BACKLOG)
        self._thread = threading.Thread(target=self._write, name="echodraft-log", daemon=True)
        self._thread.start()

    def record(self, route: str, ending: str, stats: Stats) -> None:
        line = f"{route}: {ending}, {stats.prompt_tokens:,} prompt tokens, {stats.output_tokens:,} output tokens"
        if not self._discreet:
            line += f", {stats.cached_tokens:,} cached, {stats.accepted:,} of {stats.drafted:,} drafted accepted"
            line += f", first token in {stats.first_token_s:.2f} s, {stats.tokens_per_second:.1f} tokens/s"
        self.say(line)

    def say(self, line: str | None) -> None:
        with suppress(Full):
            self._lines.put_nowait(line)

    def close(self) -> None:
        self.say(None)
        self._thread.join(1)

    def _write(self) -> None:
        with suppress(OSError, ValueError):
            for line in iter(self._lines.get, None):
                os.write(sys.stderr.fileno(), f"{line}\n".encode())  # holds no lock that an exit would wait for
