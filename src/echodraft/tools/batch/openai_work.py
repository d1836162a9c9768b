"""Answering a batch file of requests to generate."""

from collections.abc import Iterator
from functools import partial

from echodraft.chat.completion import outcome_of
from echodraft.config.request import RequestParams
from echodraft.engine.handle import Handle
from echodraft.engine.runtime import Runtime
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.responder import GENERATING, Answer, Responder, served_defaults, whole_response
from echodraft.protocols.wire import Body, encode
from echodraft.tools.batch.request_file import RequestFile, RequestLine
from echodraft.tools.batch.work import OutputRow, Task, filled_context, kept_task
from echodraft.util.errors import EchodraftError


class OpenAiWork:
    opening = b""

    def __init__(self, file: RequestFile, defaults: RequestParams) -> None:
        self._file, self._defaults = file, defaults
        self.count, self.encoding = file.count, file.encoding
        self.read_rows, self.row_starts = file.read_rows, file.row_starts

    def tasks(self, runtime: Runtime, done: int, kept: Iterator[OutputRow | None]) -> Iterator[Task]:
        responder = Responder(runtime, runtime.config.model_name, served_defaults(runtime, self._defaults))
        responder.check_defaults()
        for line in self._file.lines(done):
            if earlier := next(kept):
                yield kept_task(earlier)
                continue
            try:
                body = line.body(GENERATING, runtime.info.n_ctx)
                answers = responder.prepare(body, one_off=True)
                handles = [runtime.submit(answer.completion) for answer in answers]
                yield Task(partial(_finish, runtime, line, body, answers, handles), handles)
            except (ApiError, EchodraftError) as error:
                yield Task(partial(line.failed, error))


def _finish(runtime: Runtime, line: RequestLine, body: Body, answers: list[Answer], handles: list[Handle]) -> OutputRow:
    try:
        replies = [answer.filter(handle.result()) for answer, handle in zip(answers, handles, strict=True)]
    except EchodraftError as error:
        return line.failed(error)
    outcomes = [outcome_of(events) for events in replies]
    return line.succeeded(encode(whole_response(body, answers, replies)))._replace(
        cut=any(outcome.reason == "length" for outcome in outcomes),
        context_full=any(filled_context(outcome, runtime) for outcome in outcomes),
    )
