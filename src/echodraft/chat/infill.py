"""Fill in the middle: the prompt that asks a code model for what goes between a prefix and a suffix."""

from collections.abc import Sequence
from dataclasses import dataclass

from echodraft.errors import EchodraftError
from echodraft.tokenizer import Tokenizer


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # the name and the text of each nearby file, the most relevant last

    @property
    def texts(self) -> list[str]:
        return [*(text for _, text in self.files), self.suffix, self.prefix]


def encode_infill(infill: Infill, tokenizer: Tokenizer, room: int) -> tuple[list[int], list[list[int]]]:
    """Return the prompt, with as many nearby files as fit in `room` tokens, and the others, for drafting."""
    marks = tokenizer.infill_tokens
    if not marks.keys() >= {"prefix", "suffix", "middle"}:
        raise EchodraftError(
            "This model has no fill-in-the-middle tokens. Use a code model, such as Qwen2.5-Coder.", param="suffix"
        )

    def headed(name: str, text: str) -> list[int]:
        if "separator" in marks:
            return [marks["separator"], *tokenizer.encode(f"{name}\n"), *tokenizer.encode(text)]
        return tokenizer.encode(f"{text}\n\n") if text else []

    opening = tokenizer.encode("", start=True)
    if infill.files and "repository" in marks:
        opening += [marks["repository"], *tokenizer.encode("project\n")]
    middle = headed("current", "") if infill.files else []
    middle += [
        marks["prefix"],
        *tokenizer.encode(infill.prefix),
        marks["suffix"],
        *tokenizer.encode(infill.suffix),
        marks["middle"],
    ]
    files = [headed(name, text) for name, text in infill.files]
    first, size = 0, len(opening) + len(middle) + sum(map(len, files))
    while size > room and first < len(files):
        size, first = size - len(files[first]), first + 1
    return [*opening, *(token for file in files[first:] for token in file), *middle], files[:first]
