"""Answering prompts in batches, into a file of traces that a later run can go on with."""

import json
import os
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from echodraft.chat.completion import outcome_of, text_of
from echodraft.chat.events import Event
from echodraft.chat.request import ChatRequest
from echodraft.engine.handle import Handle
from echodraft.engine.runtime import Runtime
from echodraft.tools.inputs.samples import Sample, check_prompts
from echodraft.util.errors import EchodraftError
from echodraft.util.progress import progress


class AnswerFile:
    """JSONL with a row for each answer, written as soon as it is whole. Call `claim` before `answer`."""

    def __init__(self, path: Path, model: str) -> None:
        """`model` is its name, by which most mix-ups are found before it is loaded."""
        self._path, self._model = path, model
        self._run = ""
        self._outputs: dict[str, str] = {}  # by prompt and settings
        self._earlier_runs: set[str] = set()
        self._without_run: list[Sample] = []  # the rows of release 0.1 have only the model's name
        try:
            data = path.read_bytes() if path.exists() else b""
            whole = data[: data.rfind(b"\n") + 1]  # a run that was killed may have left half a row
            for row in map(json.loads, filter(bytes.strip, whole.splitlines())):
                if row["model"] != model:
                    raise EchodraftError(
                        f"{path} holds the answers of {row['model']}. Remove it, or choose another -o."
                    )
                answered = Sample("", "", row.get("messages", row.get("prompt")), options=row.get("settings", {}))
                self._outputs[_key(answered)] = str(row["output"])
                if "run" in row:
                    self._earlier_runs.add(row["run"])
                else:
                    self._without_run.append(answered)
            if whole != data:
                os.truncate(path, len(whole))
        except EchodraftError:
            raise
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise EchodraftError(
                f"Cannot go on from {path} ({error!r:.100}). Remove it, or choose another -o."
            ) from None

    def claim(self, run: str, runtime: Runtime, asked: ChatRequest) -> None:
        """Refuse the file unless its answers are those of `run`, a hash of the model's content and the settings."""
        self._run = run
        if self._earlier_runs:
            is_same = self._earlier_runs == {run}
        elif self._without_run:  # each prompt has its own seed, so the same model and settings repeat its answer
            longest = max(self._without_run, key=lambda sample: len(self._outputs[_key(sample)]))
            is_same = text_of(_submit(runtime, longest, asked).result()) == self._outputs[_key(longest)]
        else:
            is_same = True
        if not is_same:
            raise EchodraftError(
                f"{self._path} holds the answers of another model named {self._model}, or of other settings. "
                "Remove it, or choose another -o."
            )

    def answer(self, runtime: Runtime, samples: Sequence[Sample], asked: ChatRequest) -> list[str]:
        """Return an output for each sample, and generate those that the file lacks."""
        missing = [sample for sample in samples if _key(sample) not in self._outputs]
        check_prompts(runtime, asked, missing)

        def submit(sample: Sample) -> tuple[tuple[Sample, Handle], list[Handle]]:
            handle = _submit(runtime, sample, asked)
            return (sample, handle), [handle]

        with progress(f"Answering {len(missing):,} of {len(samples):,} prompts", len(missing)) as advance:
            for sample, handle in runtime.in_order(map(submit, missing)):
                self._append(sample, handle.result())
                advance(1)
        return [self._outputs[_key(sample)] for sample in samples]

    def _append(self, sample: Sample, events: list[Event]) -> None:
        output = self._outputs[_key(sample)] = text_of(events)
        row = {
            "model": self._model,
            "run": self._run,
            "prompt" if isinstance(sample.prompt, str) else "messages": sample.prompt,
            "output": output,
            "finish_reason": outcome_of(events).reason,
            **({"settings": sample.options} if sample.options else {}),
        }
        try:
            self._path.touch(0o600)
            with self._path.open("a", encoding="utf-8") as file:
                print(json.dumps(row), file=file)
        except OSError as error:
            raise EchodraftError(f"Cannot write {self._path}: {error.strerror}. The answers so far are kept.") from None


def _submit(runtime: Runtime, sample: Sample, asked: ChatRequest) -> Handle:
    sampling = asked.sampling.replace(seed=zlib.crc32(_key(sample).encode()))  # so a resumed run is the same
    return runtime.submit(sample.request(replace(asked, sampling=sampling)))


def _key(sample: Sample) -> str:
    return json.dumps([sample.prompt, sample.options] if sample.options else sample.prompt)
