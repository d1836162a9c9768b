"""Answering a table: the output is the same table, with further columns."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

from echodraft.batch.table_input import Row, Table, cell_text
from echodraft.batch.work import Task, Written, row_fault
from echodraft.chat.request import request_for
from echodraft.chat.results import Result, result_of
from echodraft.config.request import GenerateOptions
from echodraft.errors import EchodraftError
from echodraft.handle import Handle
from echodraft.progress import logger
from echodraft.runtime import Runtime

_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")
_OPEN_ENDED = {"patternProperties", "anyOf", "oneOf", "allOf", "$ref"}
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*%?")


class TableWork:
    def __init__(self, table: Table, options: GenerateOptions, output: Path) -> None:
        self._table, self._options, self.count = table, options.but(chat=True), table.count
        self._fields = _fields_of(options.answer_schema)
        wanted = [*(self._fields or ["answer"]), "finish_reason", "error"]
        self._added = _unique([*table.columns, *wanted])[len(table.columns) :]
        for name in (new for old, new in zip(wanted, self._added, strict=True) if new != old):
            logger.info(f"A new column is named {name}, since {name.rpartition('_')[0]} is taken.")
        own = table.header.separator if table.header else None
        by_suffix = {".csv": own if own and own != "\t" else ",", ".tsv": "\t", ".jsonl": None, ".ndjson": None}
        self._separator = by_suffix.get(output.suffix.lower(), own)
        # Excel needs the mark to know UTF-8, and some programs trip over it. So it follows the input.
        mark = b"" if table.encoding == "utf-8" else "\ufeff".encode()
        self.opening = mark + self._csv([*table.columns, *self._added]) if self._separator else b""

    def tasks(self, runtime: Runtime, done: int) -> Iterator[Task]:
        options = runtime.with_model_sampling(self._options)
        request = replace(request_for("Hello.", options), one_off=True)
        if self._fields and request.schema:  # an answer must have no field that has no column
            request = replace(request, schema={**request.schema, "type": "object", "additionalProperties": False})
        runtime.prepare(request)  # a bad option is the run's fault, and not each row's
        for row in islice(self._table.rows(), done, None):
            try:
                if row.fault:
                    raise EchodraftError(row.fault)
                handle = runtime.submit(replace(request, prompt=request_for(row.prompt, options).prompt))
                yield Task(partial(self._finish, runtime, row, handle), [handle])
            except EchodraftError as error:
                yield Task(partial(self._written, row, None, row_fault(error)))

    def _finish(self, runtime: Runtime, row: Row, handle: Handle) -> Written:
        try:
            result = result_of(handle.result(), runtime.tokenizer)
        except EchodraftError as error:
            return self._written(row, None, row_fault(error))
        if self._options.json_schema is None:
            return self._written(row, result, "", [result.text])
        try:
            parsed = json.loads(result.text)
        except ValueError:
            return self._written(row, result, f"the answer was cut off at {len(result.tokens):,} tokens: {result.text}")
        return self._written(row, result, "", [parsed.get(field) for field in self._fields] or [parsed])

    def _written(self, row: Row, result: Result | None, error: str, values: Iterable[Any] = ()) -> Written:
        values = list(values) or [None] * (len(self._added) - 2)
        added = [*values, result and result.finish_reason, f"line {row.line}: {error}" if error else None]
        cells = [value for _, value in row.cells]
        if not self._separator:
            names = [*_unique(column for column, _ in row.cells), *self._added]
            data = (json.dumps(dict(zip(names, [*cells, *added], strict=True)), ensure_ascii=False) + "\n").encode(
                errors="backslashreplace"
            )
        else:
            data = self._csv(
                [*(cells if self._table.header else map(dict(row.cells).get, self._table.columns)), *added]
            )
        return Written(data, row.line, error, bool(result and result.finish_reason == "length"))

    def _csv(self, values: Iterable[Any]) -> bytes:
        """A spreadsheet would run a cell that looks like a formula. An apostrophe makes it text."""
        cells = (
            "'" * bool(_FORMULA.match(text) and not _NUMBER.fullmatch(text)) + text for text in map(cell_text, values)
        )
        csv.writer(line := io.StringIO(), delimiter=self._separator or ",").writerow(cells)
        return line.getvalue().encode(errors="backslashreplace")


def _fields_of(schema: dict[str, Any] | None) -> list[str]:
    """Name the fields of an object that has just those. Any other answer goes whole into one column."""
    if not schema or schema.get("type", "object") != "object" or schema.get("additionalProperties"):
        return []
    properties = schema.get("properties")
    return list(properties) if isinstance(properties, dict) and not schema.keys() & _OPEN_ENDED else []


def _unique(names: Iterable[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        taken[next(each for n in count(1) if (each := name if n == 1 else f"{name}_{n}") not in taken)] = None
    return list(taken)
