"""Answering a table: the output is the same table, with further columns."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from echodraft.chat.completion import outcome_of, text_of
from echodraft.chat.events import Event
from echodraft.chat.prompt_limits import ContextOverflow
from echodraft.chat.reply import reply_of
from echodraft.chat.request import request_for
from echodraft.chat.results import parsed_answer
from echodraft.config.request import GenerateOptions
from echodraft.engine.handle import Handle
from echodraft.engine.runtime import Runtime
from echodraft.tools.batch.table_output import TableWriter
from echodraft.tools.batch.work import OutputRow, Task, filled_context, kept_task, row_fault
from echodraft.tools.inputs.json_rows import Value, parse_object, parse_value
from echodraft.tools.inputs.prompt_table import PromptRow, PromptTable
from echodraft.util.errors import EchodraftError

_OPEN_ENDED = {"patternProperties", "anyOf", "oneOf", "allOf", "$ref"}


class TableWork:
    def __init__(self, table: PromptTable, options: GenerateOptions, output: Path) -> None:
        self._table = table
        self._options = options.replace(chat=True)
        self._fields = _fields_of(options.answer_schema)
        self._answer_columns = self._fields or ["answer"]
        self._writer = TableWriter(table, [*self._answer_columns, "finish_reason", "error"], output)
        self.new_columns = self._writer.new_columns
        self.count = table.count
        self.encoding = table.encoding
        self.opening = self._writer.opening()

    def tasks(self, runtime: Runtime, done: int, kept: Iterator[OutputRow | None]) -> Iterator[Task]:
        options = runtime.with_model_sampling(self._options)
        request = replace(request_for("Hello.", options), one_off=True)
        if self._fields and request.schema:  # an answer must have no field that has no column
            request = replace(request, schema={**request.schema, "type": "object", "additionalProperties": False})
        runtime.prepare(request)  # a bad option is the run's fault, and not each row's
        for row in islice(self._table.rows(), done, None):
            if earlier := next(kept):
                yield kept_task(earlier)
                continue
            try:
                if row.fault:
                    raise EchodraftError(row.fault)
                handle = runtime.submit(replace(request, prompt=request_for(row.prompt, options).prompt))
                yield Task(partial(self._finish, runtime, row, handle), [handle])
            except EchodraftError as error:
                yield Task(partial(self._failed, row, error, row.unparsed))

    def read_rows(self, lines: Iterable[bytes]) -> Iterator[OutputRow | None]:
        for data, has_no_error in self._writer.read_rows(lines):
            yield OutputRow(data) if has_no_error else None

    def row_starts(self) -> Iterator[bytes]:
        return map(self._writer.start_of, self._table.rows())

    def _finish(self, runtime: Runtime, row: PromptRow, handle: Handle) -> OutputRow:
        try:
            events = handle.result()
        except EchodraftError as error:
            return self._failed(row, error)
        outcome = outcome_of(events)
        try:
            written = OutputRow(self._writer.row(row, [*self._answer_cells(events), outcome.reason, None]), row.line)
        except EchodraftError as error:
            written = self._failed(row, error, text_of(events), outcome.reason)
        return written._replace(cut=outcome.reason == "length", context_full=filled_context(outcome, runtime))

    def _answer_cells(self, events: list[Event]) -> list[Value]:
        text = reply_of(events).content
        schema = self._options.json_schema
        if schema is None:
            return [text]
        parsed_answer(events, schema)  # only as a check, since its floats would round the model's numbers
        if not self._fields:
            return [parse_value(text)]
        answer = parse_object(text)
        return [answer.get(field) for field in self._fields]

    def _failed(
        self, row: PromptRow, error: EchodraftError, text: str = "", finish_reason: str | None = None
    ) -> OutputRow:
        """`text` is what could not be used. It is kept after the message, so that the output loses nothing."""
        cause = row_fault(error)
        message = f"line {row.line}: {cause}"
        if text:
            message = f"{message.removesuffix('.')}. It reads: {text}"
        no_answer = [None] * len(self._answer_columns)
        data = self._writer.row(row, [*no_answer, finish_reason, message])
        return OutputRow(data, row.line, cause, context_full=isinstance(error, ContextOverflow))


def _fields_of(schema: dict[str, Any] | None) -> list[str]:
    """Name the fields of an object that has just those. Any other answer goes whole into one column."""
    if not schema or schema.get("type", "object") != "object" or schema.get("additionalProperties"):
        return []
    properties = schema.get("properties")
    if not isinstance(properties, dict) or schema.keys() & _OPEN_ENDED:
        return []
    return list(properties)
