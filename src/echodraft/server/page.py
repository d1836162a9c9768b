"""The chat page: a few static files. They hold no secret, so they need no key."""

from collections.abc import Awaitable, Callable
from importlib import resources

from fastapi import Request, Response

_FILES = {
    "/": ("index.html", "text/html"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/chat.css": ("chat.css", "text/css"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes() -> dict[str, Callable[[Request], Awaitable[Response]]]:
    def serving(name: str, kind: str) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            return Response((resources.files("echodraft.server") / "static" / name).read_bytes(), 200, _HEADERS, kind)

        return handle

    return {path: serving(*file) for path, file in _FILES.items()}
