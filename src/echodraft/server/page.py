"""The chat page: a few static files, which hold no secret and so need no key, and a route that renders its Markdown."""

from functools import cache
from importlib import resources
from typing import TYPE_CHECKING

from fastapi import Request, Response
from pydantic import Field

from echodraft.protocols.bodies import BodyModel
from echodraft.protocols.wire import Json
from echodraft.server.gate import Gate, Handler, Routes

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_FILES = {
    "/": ("index.html", "text/html"),
    "/chat.css": ("chat.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("chat", "server", "turn")},
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class MarkdownBody(BodyModel):
    text: str = Field(max_length=1 << 17)  # the page shows a longer answer as plain text

    def answer(self) -> Json:
        markdown = _markdown()
        tokens = markdown.parse(self.text)
        for token in tokens:  # the page's policy allows no style attributes, and only a table's cells have one
            if style := token.attrs.pop("style", None):
                token.attrs["align"] = str(style).removeprefix("text-align:")
        return {"html": markdown.renderer.render(tokens, markdown.options, {})}


def page_routes(gate: Gate) -> Routes:
    def serving(name: str, kind: str) -> Handler:
        async def handle(request: Request) -> Response:
            return Response((resources.files("echodraft.server") / "static" / name).read_bytes(), 200, _HEADERS, kind)

        return handle

    routes: Routes = {("GET", path): serving(*file) for path, file in _FILES.items()}
    return routes | {("POST", "/markdown"): gate.answering(MarkdownBody, MarkdownBody.answer, 0)}


@cache
def _markdown() -> "MarkdownIt":
    """With HTML off, and no images, since fetching one could carry the chat to another server."""
    from markdown_it import MarkdownIt

    return MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image")
