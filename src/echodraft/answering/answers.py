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
from echodraft.errors import EchodraftError
from echodraft.handle import Handle
from echodraft.measure.subjects import check_prompts
from echodraft.measure.workloads import Sample
from echodraft.progress import progress
from echodraft.runtime import Runtime


class AnswerFile:
    """JSONL with a row for each answer, written as soon as it is whole. `model` keeps two models' answers apart."""

    def __init__(self, path: Path, model: str) -> None:
        self._path, self._model = path, model
        self._outputs: dict[str, str] = {}  # by prompt and settings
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
            if whole != data:
                os.truncate(path, len(whole))
        except EchodraftError:
            raise
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise EchodraftError(
                f"Cannot go on from {path} ({error!r:.100}). Remove it, or choose another -o."
            ) from None

    def answer(self, runtime: Runtime, samples: Sequence[Sample], asked: ChatRequest) -> list[str]:
        """Return an output for each sample, and generate those that the file lacks."""
        missing = [sample for sample in samples if _key(sample) not in self._outputs]
        check_prompts(runtime, asked, missing)

        def submit(sample: Sample) -> tuple[tuple[Sample, Handle], list[Handle]]:
            sampling = asked.sampling.but(seed=zlib.crc32(_key(sample).encode()))  # so a resumed run is the same
            handle = runtime.submit(sample.request(replace(asked, sampling=sampling)))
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


def _key(sample: Sample) -> str:
    return json.dumps([sample.prompt, sample.options] if sample.options else sample.prompt)
