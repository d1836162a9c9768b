"""Receiving request bodies, within bounds on the size and the time of each, and on the memory of them all."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio
from fastapi import Request
from starlette.requests import ClientDisconnect

from echodraft.protocols.api_error import ApiError
from echodraft.util.errors import Closed

MAX_BODY_BYTES = 16 << 20
MAX_BUFFERED_BYTES = 64 << 20  # of all bodies that are arriving, or waiting to be parsed
PATIENCE_S = 30.0  # how far a body may fall behind the slowest speed
_SLOWEST_SPEED = 4096  # bytes a second


@dataclass(eq=False)
class _Upload:
    scope: anyio.CancelScope
    parts: list[bytes] = field(default_factory=list)
    size: int = 0
    whole: bool = False
    refusal: ApiError | None = None


class Uploads:
    """Only the event loop's thread may use this."""

    def __init__(self) -> None:
        self._uploads: set[_Upload] = set()
        self._buffered = 0
        self._closed = False

    @asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytes]:
        """The body counts towards the bound on memory until the block ends."""
        if self._closed:
            raise Closed
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise _too_large()
        upload = _Upload(anyio.CancelScope(deadline=anyio.current_time() + PATIENCE_S))
        self._uploads.add(upload)
        try:
            with upload.scope:
                await self._receive(request, upload)
            if upload.refusal:
                raise upload.refusal
            if not upload.whole:
                raise ApiError(408, "The body stopped coming, or came too slowly.")
            upload.parts = [b"".join(upload.parts)]
            yield upload.parts[0]
        finally:
            self._free(upload)
            self._uploads.remove(upload)

    def close(self) -> None:
        """Refuse the bodies that are still arriving, and any later ones."""
        self._closed = True
        for upload in self._unfinished():
            self._refuse(upload, ApiError.of(Closed()))

    async def _receive(self, request: Request, upload: _Upload) -> None:
        try:
            async for part in request.stream():
                if upload.refusal:
                    return
                upload.parts.append(part)
                upload.size += len(part)
                self._buffered += len(part)
                if upload.size > MAX_BODY_BYTES:
                    raise _too_large()
                earned = upload.scope.deadline + len(part) / _SLOWEST_SPEED
                upload.scope.deadline = min(earned, anyio.current_time() + PATIENCE_S)
                if self._buffered > MAX_BUFFERED_BYTES:  # the largest goes, so that ordinary requests still get in
                    largest = max(self._unfinished(), key=lambda each: each.size)
                    self._refuse(largest, ApiError(429, "Too many large bodies are arriving. Try again shortly."))
        except ClientDisconnect:
            raise ApiError(400, "The body was cut off.") from None
        upload.whole = True

    def _unfinished(self) -> list[_Upload]:
        return [upload for upload in self._uploads if not upload.whole]

    def _refuse(self, upload: _Upload, refusal: ApiError) -> None:
        upload.refusal = refusal
        upload.scope.cancel()
        self._free(upload)

    def _free(self, upload: _Upload) -> None:
        self._buffered -= upload.size
        upload.parts, upload.size = [], 0


def _too_large() -> ApiError:
    return ApiError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")
