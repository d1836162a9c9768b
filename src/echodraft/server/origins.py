"""Keeping web pages away from a server that has no key.

Any page can post a form to a port on its visitor's machine, and can point its own name there to read the answers.
"""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import Request

from echodraft.server.errors import ApiError

_LOCAL_NAMES = (".localhost", ".internal")  # neither can be registered; containers reach their host by the second


@dataclass(eq=False)
class OriginCheck:
    allowed: Sequence[str]

    async def __call__(self, request: Request) -> None:
        origin, host = request.headers.get("origin"), request.headers.get("host", "localhost")
        if "*" in self.allowed:
            return
        name = _name(f"//{host}")
        local = _address(name) or f".{name}".endswith(_LOCAL_NAMES)
        if origin is not None and origin not in self.allowed and not (local and origin == f"http://{host}"):
            raise _refusal(f"pages from {origin[:200]!r}")
        if origin is None and request.headers.get("sec-fetch-site") == "cross-site":  # an image's or a script's address
            raise _refusal("links from other sites", "--allow-origin '*'")
        arrived_at = _address((request.scope.get("server") or [""])[0])
        if arrived_at and arrived_at.is_loopback and not local and name not in map(_name, self.allowed):
            raise _refusal(f"the name {'http://' + host[:200]!r}")


def _name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _refusal(what: str, flag: str = "--allow-origin") -> ApiError:
    return ApiError(
        403, f"This server has no key, so it does not answer to {what}. Allow that with {flag}, or set --api-key."
    )
