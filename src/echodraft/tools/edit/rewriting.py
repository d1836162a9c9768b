"""Asking for a whole file back, and reading the answer."""

import re
from collections.abc import Iterable
from dataclasses import replace

from echodraft.chat.completion import text_of
from echodraft.chat.events import Event, Finish
from echodraft.chat.request import request_for
from echodraft.config.request import GenerateOptions
from echodraft.decoding.generation import Outcome
from echodraft.engine.runtime import Runtime
from echodraft.tools.edit.code_blocks import file_in, is_past_file
from echodraft.tools.edit.source_file import SourceFile
from echodraft.util.errors import EchodraftError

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
        self._original = file.text
        self._fence = _fence_for(file.text, suffix)
        opening = f"{self._fence}{_LANGUAGES.get(suffix, suffix[1:])}\n"
        task = f"{file.path.name}:\n{opening}{file.text}{self._fence}\n\nRewrite this whole file. {instruction}"
        self.size = len(runtime.tokenizer.encode(file.text))
        self._longest = 2 * self.size + _ROOM_TO_GROW
        self._user_limit = options.max_tokens
        self._thinks = options.reasoning in (True, "on")
        # Unless it is to think first, the model finds the fence open, and so cannot talk in place of editing.
        self._answer_prefix = "" if self._thinks else opening
        messages = [{"role": "user", "content": task}]
        if not self._thinks:
            messages.append({"role": "assistant", "content": opening})
            if options.max_tokens is None:
                options = options.replace(max_tokens=self._longest)
        request = request_for(messages, options.replace(prediction=file.text))
        self.request = replace(request, continues=not self._thinks, parsed=self._thinks)
        needed = len(runtime.prompter.counter.encode(self.request).tokens) + self.size
        if needed > runtime.info.n_ctx:
            raise EchodraftError(
                f"with the answer it would take {needed:,} tokens, and the context has {runtime.info.n_ctx:,}."
            )

    def text_in(self, passes: Iterable[list[Event]]) -> str:
        """Read the answer as far as is needed, and return the file that it holds."""
        answer = self._answer_prefix
        outcome = None
        for events in passes:
            if events and isinstance(events[-1], Finish):
                outcome = events[-1].outcome
            # A line at a time, so that the result does not depend on how many tokens a pass gave.
            for piece in text_of(events).splitlines(keepends=True):
                answer += piece
                if piece == "\n" and not self._thinks and is_past_file(answer, self._fence, self._original):
                    return self._file_in(answer, None)
        return self._file_in(answer if answer.endswith("\n") else f"{answer}\n", outcome)

    def _file_in(self, answer: str, outcome: Outcome | None) -> str:
        block = file_in(answer, self._fence, self._original)
        if block and block.closed:
            if not block.text.strip():
                raise EchodraftError("the answer is an empty file.")
            if block.nested and self._thinks:  # it chose its own first fence, which may be a snippet's
                raise EchodraftError("the answer has several code blocks, and it is unclear which is the file.")
            return block.text
        if not outcome or outcome.reason != "length":
            raise EchodraftError("the answer ended before its code block did, so it may not be the whole file.")
        count = outcome.stats.output_tokens
        if count >= self._longest and not self._thinks:
            raise EchodraftError(
                f"the model ran on for {count:,} tokens without ending the file, which has {self.size:,}. "
                "Try another instruction or a larger model. If the file should grow that much, -n allows it."
            )
        limit = "-n" if count == self._user_limit else "-c"
        raise EchodraftError(f"the answer was cut off at {count:,} tokens. Raise {limit}.")


def _fence_for(text: str, suffix: str) -> str:
    """Return a fence that nothing in the file looks like. Markdown may gain code blocks of its own."""
    shortest = 4 if suffix == ".md" else 3
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
