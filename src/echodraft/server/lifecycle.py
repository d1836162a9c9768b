"""Starting and stopping the server."""

import asyncio
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import uvicorn

from echodraft.protocols.responder import Responder
from echodraft.server.connections import Connection
from echodraft.server.metrics import Metrics
from echodraft.server.pacing import Pace
from echodraft.server.request_log import RequestLog
from echodraft.server.routes import create_app
from echodraft.server.service import Service
from echodraft.server.tenants import Tenants

GRACE_S = 10  # for running requests after a signal
LINGER_S = 5  # for clients to read their answers' ends, once everything is saved
_POLL_S = 0.02
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_STRICT_SHARE = 0.5  # of plain speed with every slot busy, leaving room for long contexts and noise


class Server(uvicorn.Server):
    def __init__(self, responder: Responder, tenants: Tenants) -> None:
        runtime, config, hides_drafting = responder.runtime, responder.config, responder.hides_drafting
        self._tenants, self._runtime, self._scheduler = tenants, runtime, runtime.scheduler
        self._log = RequestLog(config, hides_drafting=hides_drafting)
        rate = _STRICT_SHARE / runtime.plain_pass_seconds() if config.pace_rate == "strict" else config.pace_rate
        self.pace = Pace(rate) if hides_drafting else None
        self._service = Service(
            responder, tenants, Metrics(self._scheduler, shows_drafts=not hides_drafting), self._log, self.pace
        )
        super().__init__(
            uvicorn.Config(
                create_app(self._service),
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
        with self._handling_signals():
            try:
                self._scheduler.start_idle_work()
                self.run(listeners)
            finally:
                self._log.close()
                self._save()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Save as soon as the model is idle. No client can hold that up, by sending slowly or by not reading."""
        self._scheduler.drain(GRACE_S)
        self._service.uploads.close()
        closing = asyncio.create_task(super().shutdown(sockets))
        with suppress(Exception):  # `serve_on` saves again, and reports what fails
            if self._scheduler.running:  # the process may be killed before their time is up
                await asyncio.to_thread(self._save_dynamic_caches)
        while self._scheduler.running:
            await asyncio.sleep(_POLL_S)
        with suppress(Exception):
            await asyncio.to_thread(self._save)
        await asyncio.wait([closing], timeout=LINGER_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again afterwards, which would skip the saving."""
        self._scheduler.drain(0 if self.should_exit else GRACE_S)
        self.should_exit = True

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

    def _save(self) -> None:
        self._scheduler.close(0)
        try:
            self._save_dynamic_caches()
        finally:
            self._runtime.save_prompts()

    def _save_dynamic_caches(self) -> None:
        for tenant in self._tenants.all:
            tenant.lookup.save()
