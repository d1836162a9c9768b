"""Starting and stopping the server."""

import asyncio
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType

import uvicorn

from echodraft.server.connections import Connection
from echodraft.server.gate import Gate, Service
from echodraft.server.routes import create_app

GRACE_S = 10  # for running requests after a signal
LINGER_S = 5  # for clients to read their answers' ends, once everything is saved
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Server(uvicorn.Server):
    def __init__(self, gate: Gate, services: Sequence[Service]) -> None:
        config = gate.config
        self._gate, self.services = gate, services
        super().__init__(
            uvicorn.Config(
                create_app(gate, services),
                http=Connection,
                log_level="error",
                access_log=False,
                proxy_headers=False,
                ssl_keyfile=config.ssl_key_file,
                ssl_certfile=config.ssl_cert_file,
            )
        )

    def serve_on(self, listeners: list[socket.socket]) -> None:
        """Serve until a signal or `should_exit`, and then save the caches."""
        with self._handling_signals(), ExitStack() as at_the_end:
            for service in self.services:
                at_the_end.callback(service.save)
                service.start()
            at_the_end.callback(self._gate.log.close)
            self.run(listeners)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Save as soon as the model is idle. No client can hold that up, by sending slowly or by not reading."""
        self._drain(GRACE_S)
        self._gate.uploads.close()
        closing = asyncio.create_task(super().shutdown(sockets))
        await asyncio.gather(*(service.finish() for service in self.services))
        await asyncio.wait([closing], timeout=LINGER_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again afterwards, which would skip the saving."""
        self._drain(0 if self.should_exit else GRACE_S)
        self.should_exit = True

    def _drain(self, grace_s: float) -> None:
        for service in self.services:
            service.drain(grace_s)

    @contextmanager
    def _handling_signals(self) -> Iterator[None]:
        """uvicorn handles no SIGHUP, and no signal once it has stopped. One that is ignored, as by nohup, stays so."""
        wanted = _SIGNALS if threading.current_thread() is threading.main_thread() else []
        former = {}
        for each in wanted:
            if signal.getsignal(each) != signal.SIG_IGN:
                former[each] = signal.signal(each, self.handle_exit)
        try:
            yield
        finally:
            for each, handler in former.items():
                signal.signal(each, handler)
