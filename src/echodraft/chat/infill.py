"""Fill in the middle: the prompt that asks a code model for what goes between a prefix and a suffix."""

from collections.abc import Sequence
from dataclasses import dataclass

from echodraft.models.tokenizer import Tokenizer
from echodraft.util.errors import EchodraftError

_MARKS = {"prefix", "suffix", "middle"}
# Tokens around the cursor that are kept of a text too long for the context: what llama-server keeps of any text.
# A window as large as the context would move with each keystroke, and have to be prefilled whole each time.
_WINDOW = 2048
_MOST_CHARACTERS_A_TOKEN = 16  # on average; more text than this is not tokenised to learn that it does not fit


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # the name and the text of each nearby file, the most relevant last
    trims: bool = True  # whether a prefix and a suffix that do not fit lose their far ends, or are refused

    @property
    def texts(self) -> list[str]:
        return [*(text for _, text in self.files), self.suffix, self.prefix]


def encode_infill(infill: Infill, tokenizer: Tokenizer, room: int) -> tuple[list[int], list[list[int]]]:
    """Return the prompt, with as much as fits in `room` tokens, and the texts that were left out, for drafting."""
    marks = tokenizer.infill_tokens
    if not marks.keys() >= _MARKS:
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
    heading = headed("current", "") if infill.files else []
    room -= len(opening) + len(heading) + len(_MARKS)
    if infill.trims:
        prefix, suffix, far_ends = _around_the_cursor(infill, tokenizer, room)
    else:
        prefix, suffix, far_ends = tokenizer.encode(infill.prefix), tokenizer.encode(infill.suffix), []
    files = [headed(name, text) for name, text in infill.files]
    first, size = 0, len(prefix) + len(suffix) + sum(map(len, files))
    while size > room and first < len(files):
        size -= len(files[first])
        first += 1
    nearby = [token for file in files[first:] for token in file]
    current = [*heading, marks["prefix"], *prefix, marks["suffix"], *suffix, marks["middle"]]
    return [*opening, *nearby, *current], [*files[:first], *far_ends]


def _around_the_cursor(infill: Infill, tokenizer: Tokenizer, room: int) -> tuple[list[int], list[int], list[list[int]]]:
    """Return the prefix, the suffix, and what was cut from them. If both are long, the suffix gets a quarter."""
    room = max(room, 1)
    most = room * _MOST_CHARACTERS_A_TOKEN
    prefix, suffix = tokenizer.encode(infill.prefix[-most:]), tokenizer.encode(infill.suffix[:most])
    if len(prefix) + len(suffix) <= room:
        return prefix, suffix, []
    window = min(room, _WINDOW)
    suffix_end = min(len(suffix), max(window // 4, window - len(prefix)))
    prefix_start = max(0, len(prefix) - (window - suffix_end))
    far_ends = [end for end in (prefix[:prefix_start], suffix[suffix_end:]) if end]
    return prefix[prefix_start:], suffix[:suffix_end], far_ends
