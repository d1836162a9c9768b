"""Asking for a whole file back, and taking it out of its code fence."""

import re
from collections.abc import Iterable
from dataclasses import replace

from echodraft.chat.completion import outcome_of, text_of
from echodraft.chat.events import Event
from echodraft.chat.request import request_for
from echodraft.config.request import GenerateOptions
from echodraft.editing.source_file import SourceFile
from echodraft.errors import EchodraftError
from echodraft.runtime import Runtime

_LANGUAGES = {
    ".py": "python",
    ".js": "javascript",
    ".ts": "typescript",
    ".md": "markdown",
    ".rs": "rust",
    ".txt": "text",
}
_ROOM_TO_GROW = 1024  # tokens, beyond twice the file's


class Rewrite:
    """The file comes first in the prompt, so that the prompt cache has it for a second instruction."""

    def __init__(self, runtime: Runtime, file: SourceFile, instruction: str, options: GenerateOptions) -> None:
        suffix = file.path.suffix.lower()
        # Markdown may gain code blocks of its own, which must not look like the end.
        self._fence = "`" * max([3 + (suffix == ".md"), *(len(run) + 1 for run in re.findall("`+", file.text))])
        opening = f"{self._fence}{_LANGUAGES.get(suffix, suffix[1:])}\n"
        task = f"{file.path.name}:\n{opening}{file.text}{self._fence}\n\nRewrite this whole file. {instruction}"
        self.size = len(runtime.tokenizer.encode(file.text))
        thinks = options.reasoning in (True, "on")
        limit = options.max_tokens or (None if thinks else 2 * self.size + _ROOM_TO_GROW)
        # Unless it is to think first, the model finds the fence open, and so cannot talk in place of editing.
        self._begun = "" if thinks else opening
        messages = [{"role": "user", "content": task}, *[{"role": "assistant", "content": opening}] * (not thinks)]
        request = request_for(messages, options.but(max_tokens=limit, prediction=file.text))
        self.request = replace(request, continues=not thinks, parsed=thinks)
        self._has_fences = "```" in file.text
        prompt, n_ctx = len(runtime.prompter.counter.encode(self.request).tokens), runtime.prompter.n_ctx
        if prompt + self.size > n_ctx:
            raise EchodraftError(
                f"with the answer it would take {prompt + self.size:,} tokens, and the context has {n_ctx:,}."
            )

    def text_in(self, passes: Iterable[list[Event]]) -> str:
        """Read the answer up to its closing fence. Small models go on to explain themselves."""
        answer, events = self._begun, list[Event]()
        for events in passes:
            answer += (piece := text_of(events))
            if "\n" in piece and (text := self._fenced(answer[: answer.rfind("\n") + 1])) is not None:
                return _filled(text)
        if (text := self._fenced(answer + "\n")) is not None:
            return _filled(text)
        if (outcome := outcome_of(events)).reason == "length":
            raise EchodraftError(f"the answer was cut off at {outcome.stats.output_tokens:,} tokens. Raise -n or -c.")
        if not self._has_fences and answer.rstrip().endswith("\n```"):  # shorter than the one that opened
            return _filled(self._fenced(answer.rstrip().removesuffix("```") + self._fence + "\n") or "")
        raise EchodraftError("the answer ended before its code block did, so it may not be the whole file.")

    def _fenced(self, answer: str) -> str | None:
        """Return the first code block, if it is closed. A fence that names a language opens another within it."""
        depth, start = 0, 0
        for fence in re.finditer(rf"^{self._fence}(.*)\n", answer, re.MULTILINE):
            start = start or fence.end()
            depth += 1 if fence[1].strip() or not depth else -1
            if not depth:
                return answer[start : fence.start()]
        return None


def _filled(text: str) -> str:
    if not text.strip():
        raise EchodraftError("the answer is an empty file.")
    return text
