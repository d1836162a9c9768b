"""How much of its time a run has used. It is kept on disk, so that an interrupted run goes on."""

import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from echodraft.util.writing import write_text

_SAVED_EVERY_S = 10


class _Saved(BaseModel):
    spent: float = 0
    fitting_from: float | None = None


class Clock:
    def __init__(self, folder: Path, seconds: float) -> None:
        self.seconds, self._path = seconds, folder / "clock.json"
        saved = _Saved()
        with suppress(OSError, ValidationError):
            saved = _Saved.model_validate_json(self._path.read_bytes())
        if saved.spent >= seconds:  # it was a longer run
            saved = _Saved()
        self.fitting_from = saved.fitting_from  # the time at which answering ended, if it has
        self.resumed_at = self._saved_at = saved.spent
        self._started = time.monotonic() - saved.spent

    @property
    def spent(self) -> float:
        return time.monotonic() - self._started

    def save(self) -> None:
        self._saved_at = self.spent
        write_text(self._path, _Saved(spent=self._saved_at, fitting_from=self.fitting_from).model_dump_json())

    def save_if_due(self) -> None:
        if self.spent > self._saved_at + _SAVED_EVERY_S:
            self.save()

    def end(self) -> None:
        """The next run has all its time again."""
        self._path.unlink(missing_ok=True)
