"""Starting and stopping the server."""

import os
import socket
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

import uvicorn

from echodraft.backends.machine import dismiss_workers
from echodraft.decoding.backend import Backend, Feed
from echodraft.decoding.sampling import Sampling
from echodraft.errors import EchodraftError
from echodraft.runtime import Runtime
from echodraft.server.log import RequestLog
from echodraft.server.metrics import Metrics
from echodraft.server.pacing import Pace
from echodraft.server.routes import create_app
from echodraft.server.service import Service
from echodraft.server.tenants import Tenants

GRACE_S = 10  # for running requests after SIGTERM
_STRICT_SHARE = 0.5  # of plain speed with every slot busy, leaving room for long contexts and noise


@dataclass(frozen=True)
class Policy:
    keys: Sequence[str] = ()
    static: Path | None = None
    dynamic: Path | None = None
    queue_limit: int = 64
    draft: bool = True
    pace: Pace | None = None
    general: bool = True
    sampling: Sampling = field(default_factory=lambda: Sampling(temperature=1.0))
    origins: Sequence[str] = ()
    reasoning: str = "auto"


class Server(uvicorn.Server):
    def __init__(self, runtime: Runtime, name: str, policy: Policy) -> None:
        self._tenants = Tenants(policy.keys, runtime.tokenizer, policy.static, policy.dynamic, policy.general)
        self._scheduler = scheduler = runtime.scheduler
        self._log = RequestLog(discreet=bool(policy.pace))
        metrics = Metrics(scheduler, shows_drafts=not policy.pace)
        service = Service(
            name,
            runtime.prompter,
            scheduler,
            self._tenants,
            metrics,
            self._log,
            policy.sampling,
            policy.queue_limit,
            policy.draft,
            policy.pace,
            policy.reasoning,
        )
        config = uvicorn.Config(
            create_app(service, policy.origins),
            log_level="error",
            access_log=False,
            timeout_graceful_shutdown=2 * GRACE_S,
        )
        super().__init__(config)

    def serve_on(self, listener: socket.socket) -> None:
        """Serve until a signal or `should_exit`, and then save the dynamic caches."""
        try:
            self.run([listener])
        finally:
            self._scheduler.close(0)
            self._log.close()
            for tenant in self._tenants.all:
                tenant.lookup.save()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again afterwards, which would skip the saving."""
        self._scheduler.drain(0 if self.should_exit else GRACE_S)
        self.should_exit = True


def listen(host: str, port: int) -> socket.socket:
    """Take the port before the model is loaded, so that a clash shows at once. Connections are refused until then."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise EchodraftError(f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port.") from None
    return listener


def strict_rate(backend: Backend) -> float:
    """Return a speed that even output with nothing to reuse should beat. Call it before any request."""
    times = []
    for _ in range(min(9, backend.n_ctx)):
        started = time.perf_counter()
        backend.forward([Feed(slot, [0], 1) for slot in range(backend.slots)])
        times.append(time.perf_counter() - started)
    for slot in range(backend.slots):
        backend.truncate(slot, 0)
    dismiss_workers()
    return _STRICT_SHARE / statistics.median(times)
