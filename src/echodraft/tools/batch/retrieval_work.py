"""Answering a batch file of requests for embeddings or for reranking."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from echodraft.engine.embedder import EncoderRuntime
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.retrieval import RETRIEVING, RetrievalBody
from echodraft.tools.batch.request_file import RequestFile, RequestLine
from echodraft.tools.batch.work import OutputRow, Task, kept_task
from echodraft.util.errors import EchodraftError

if TYPE_CHECKING:
    from echodraft.backends.llama.encoder import EncoderInput

_TOKENS_TOGETHER = 4096  # lines are read this far ahead, so that short texts share passes
_LINES_TOGETHER = 256


class _Prepared(NamedTuple):
    line: RequestLine
    body: RetrievalBody
    inputs: "list[EncoderInput]"


class RetrievalWork:
    opening = b""

    def __init__(self, file: RequestFile, norm: int) -> None:
        self._file, self._norm = file, norm
        self.count, self.encoding = file.count, file.encoding
        self.read_rows, self.row_starts = file.read_rows, file.row_starts
        self.ranks = RETRIEVING[file.route].ranks
        self._routes = {path: kind for path, kind in RETRIEVING.items() if kind.ranks == self.ranks}

    def tasks(self, runtime: EncoderRuntime, done: int, kept: Iterator[OutputRow | None]) -> Iterator[Task]:
        waiting: list[_Prepared | OutputRow] = []
        tokens = 0
        for line in self._file.lines(done):
            waiting.append(next(kept) or self._prepared(runtime, line))
            if isinstance(waiting[-1], _Prepared):
                tokens += _tokens(waiting[-1])
            if tokens >= _TOKENS_TOGETHER or len(waiting) >= _LINES_TOGETHER:
                yield from self._answered(runtime, waiting)
                waiting, tokens = [], 0
        yield from self._answered(runtime, waiting)

    def _prepared(self, runtime: EncoderRuntime, line: RequestLine) -> _Prepared | OutputRow:
        try:
            body = line.body(self._routes, runtime.n_ctx)
            return _Prepared(line, body, body.inputs(runtime))
        except (ApiError, EchodraftError) as error:
            return line.failed(error)

    def _answered(self, runtime: EncoderRuntime, waiting: list[_Prepared | OutputRow]) -> Iterator[Task]:
        results = runtime.run(each for item in waiting if isinstance(item, _Prepared) for each in item.inputs)
        for item in waiting:
            if isinstance(item, OutputRow):
                yield kept_task(item)
                continue
            own = list(islice(results, len(item.inputs)))
            yield Task(partial(item.line.succeeded, item.body.response(runtime.name, own, _tokens(item), self._norm)))


def _tokens(item: _Prepared) -> int:
    return sum(len(each.tokens) for each in item.inputs)
