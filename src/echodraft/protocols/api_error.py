"""Errors in OpenAI's shape."""

from typing import Any

from echodraft.backends.base import PassFailed
from echodraft.chat.prompt_limits import ContextOverflow
from echodraft.util.errors import Closed, EchodraftError
from echodraft.util.progress import logger


class ApiError(Exception):
    overflow: ContextOverflow | None = None

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, Closed):
            return cls(503, "The server is shutting down.")
        if isinstance(error, ContextOverflow):
            refusal = cls(400, str(error), error.param, "context_length_exceeded")
            refusal.overflow = error
            return refusal
        if isinstance(error, EchodraftError) and not isinstance(error, PassFailed):
            return cls(400, str(error), error.param)
        # Only the type is logged, since a message could quote the prompt.
        logger.error("A request failed with %s.", type(error).__name__)
        return cls(500, "The server failed on this request.")

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        if self.status == 408:
            return {"Connection": "close"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, usual)
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
