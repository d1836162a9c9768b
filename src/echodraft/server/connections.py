"""Closing connections on which no request is being answered, since each holds a file descriptor.

uvicorn's own timer starts only after a response, and any byte stops it. So it would wait for ever for headers that
never finish, and for the rest of a body that has been refused.
"""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

UNANSWERED_S = 30.0


class Connection(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(UNANSWERED_S, self._close_if_unanswered)

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(UNANSWERED_S, self._close_if_unanswered)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _close_if_unanswered(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
