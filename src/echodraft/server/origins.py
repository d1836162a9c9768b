"""Keeping web pages away from a server that has no key.

Any page can post a form to a port on its visitor's machine, and can point its own name there to read the answers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fastapi import Request

from echodraft.protocols.api_error import ApiError
from echodraft.server.peers import host_name, ip_address, is_local_name, is_loopback


@dataclass(eq=False)
class OriginCheck:
    allowed: Sequence[str]
    page: str  # the chat page's path, to which any site may link

    async def __call__(self, request: Request) -> None:
        if "*" in self.allowed:
            return
        origin = request.headers.get("origin")
        host = request.headers.get("host", "localhost")
        name = host_name(f"//{host}")
        is_local = bool(ip_address(name)) or is_local_name(name)  # no other site can point such a name here
        if origin is not None:
            is_own_page = is_local and origin == f"{request.url.scheme}://{host}"
            if origin not in self.allowed and not is_own_page:
                raise _refusal(f"pages from {origin[:200]!r}")
        elif request.headers.get("sec-fetch-site") == "cross-site":
            opens_page = request.url.path == self.page and request.headers.get("sec-fetch-mode") == "navigate"
            if not opens_page:
                raise _refusal("links from other sites", "--allow-origin '*'")
        arrived_at = (request.scope.get("server") or [""])[0]
        if is_loopback(arrived_at) and not is_local and name not in map(host_name, self.allowed):
            raise _refusal(f"the name {'http://' + host[:200]!r}")


def _refusal(what: str, flag: str = "--allow-origin") -> ApiError:
    return ApiError(
        403, f"This server has no key, so it does not answer to {what}. Allow that with {flag}, or set --api-key."
    )
