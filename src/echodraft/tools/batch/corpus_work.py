"""The batch behind `cache generate`: a model's answers to many prompts, as traces in JSONL.

Each row has its prompt and names its run. So a later run may ask for more prompts or for others, and keeps these.
"""

import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from echodraft.chat.completion import outcome_of, text_of
from echodraft.chat.request import ChatRequest
from echodraft.engine.handle import Handle
from echodraft.engine.runtime import Runtime
from echodraft.tools.batch.output_file import OutputFile
from echodraft.tools.batch.runner import write_in_order
from echodraft.tools.batch.work import OutputRow, Task
from echodraft.tools.inputs.samples import Sample, check_prompts
from echodraft.util.errors import EchodraftError
from echodraft.util.progress import progress


class CorpusWork:
    """Call `resume` before `answer`."""

    def __init__(self, output: OutputFile, model: str, base: ChatRequest) -> None:
        """`model` is its name, by which most mix-ups are found before it is loaded."""
        self._output = output
        self._model = model
        self._base = base
        self._run = ""
        self._answers: dict[str, str] = {}  # by prompt and settings
        self._earlier_runs: set[str] = set()
        self._without_run: list[Sample] = []  # the rows of release 0.1 have only the model's name
        path = output.path
        try:
            data = path.read_bytes() if path.exists() else b""
            self._earlier_length = data.rfind(b"\n") + 1  # a run that was killed may have left half a row
            for line in data[: self._earlier_length].splitlines():
                if line.strip():
                    self._read_row(line)
        except EchodraftError:
            raise
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise EchodraftError(
                f"Cannot go on from {path} ({error!r:.100}). Remove it, or choose another -o."
            ) from None

    def resume(self, runtime: Runtime, run: str) -> None:
        """Refuse the file unless its answers are those of `run`, a hash of the model's content and the settings."""
        self._run = run
        if not self._is_same_run(runtime):
            raise self._refusal(f"another model named {self._model}, or of other settings")
        self._output.adopt(run, len(self._answers), self._earlier_length)

    def answer(self, runtime: Runtime, samples: Sequence[Sample]) -> list[str]:
        """Return an answer for each sample, and generate those that the file lacks."""
        missing = [sample for sample in samples if _key(sample) not in self._answers]
        check_prompts(runtime, self._base, missing)
        with progress(f"Answering {len(missing):,} of {len(samples):,} prompts", len(missing)) as advance:
            for _ in write_in_order(runtime, self._tasks(runtime, missing), self._output):
                advance(1)
        self._output.finish()
        return [self._answers[_key(sample)] for sample in samples]

    def _read_row(self, line: bytes) -> None:
        row = json.loads(line)
        if row["model"] != self._model:
            raise self._refusal(row["model"])
        sample = Sample("", "", row.get("messages", row.get("prompt")), options=row.get("settings", {}))
        self._answers[_key(sample)] = str(row["output"])
        if "run" in row:
            self._earlier_runs.add(row["run"])
        else:
            self._without_run.append(sample)

    def _is_same_run(self, runtime: Runtime) -> bool:
        if self._earlier_runs:
            return self._earlier_runs == {self._run}
        if not self._without_run:
            return True
        # Each prompt has its own seed, so the same model and settings repeat its answer.
        longest = max(self._without_run, key=lambda sample: len(self._answers[_key(sample)]))
        return text_of(self._submit(runtime, longest).result()) == self._answers[_key(longest)]

    def _tasks(self, runtime: Runtime, samples: Sequence[Sample]) -> Iterator[Task]:
        for sample in samples:
            handle = self._submit(runtime, sample)
            yield Task(partial(self._finish, sample, handle), [handle])

    def _submit(self, runtime: Runtime, sample: Sample) -> Handle:
        seed = zlib.crc32(_key(sample).encode())  # so that a resumed run is the same
        seeded = replace(self._base, sampling=self._base.sampling.replace(seed=seed))
        return runtime.submit(sample.request(seeded))

    def _finish(self, sample: Sample, handle: Handle) -> OutputRow:
        events = handle.result()
        answer = text_of(events)
        self._answers[_key(sample)] = answer
        row: dict[str, object] = {
            "model": self._model,
            "run": self._run,
            sample.prompt_field: sample.prompt,
            "output": answer,
            "finish_reason": outcome_of(events).reason,
        }
        if sample.options:
            row["settings"] = sample.options
        return OutputRow(json.dumps(row).encode() + b"\n")

    def _refusal(self, author: str) -> EchodraftError:
        return EchodraftError(f"{self._output.path} holds the answers of {author}. Remove it, or choose another -o.")


def _key(sample: Sample) -> str:
    return json.dumps([sample.prompt, sample.options] if sample.options else sample.prompt)
