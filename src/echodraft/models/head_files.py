"""Telling by their names which draft head belongs to a model: mtp-MODEL-Q4_0.gguf goes with MODEL-Q4_K_M.gguf."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from echodraft.models.splits import name_and_count

_MARK = re.compile(r"^mtp[-.]|-mtp(?=-)")
# Such as Q4_K_M, BF16 or MXFP4_MOE, with the tags that publishers put around them.
_QUANT = re.compile(
    r"(^|[-._])((UD|i1|imat|imatrix)[-._])?(I?Q|TQ|B?F|(MX|NV)?FP)(?P<bits>\d+)(_[A-Z0-9]{1,3})*([-.]imat(rix)?)?$",
    re.IGNORECASE,
)
# A head only guesses, so a small one serves as well and runs faster. Below 4 bits its guesses get worse.
_BEST_BITS = 4


def choose_head(model: str, files: Sequence[str]) -> list[str]:
    """Return the parts of the model's head among `files`, or nothing. All paths are relative to one folder."""
    name, place = model_name(model), PurePosixPath(model).parent
    places = [place, place.parent] if is_quant(place.name) else [place]
    near = [path for path in map(PurePosixPath, sorted(files)) if path.suffix == ".gguf" and path.parent in places]
    heads: dict[tuple[str, int], list[PurePosixPath]] = {}
    for path in near:
        if _MARK.search(path.name) and model_name(_MARK.sub("", path.name)) == name:
            heads.setdefault(name_and_count(str(path)), []).append(path)

    def rank(parts: list[PurePosixPath]) -> tuple[int, bool, int]:
        bits = _name_and_bits(parts[0].name)[1]
        return places.index(parts[0].parent), bits < _BEST_BITS, abs(bits - _BEST_BITS)

    whole = [parts for (_, count), parts in heads.items() if len(parts) == count]
    return [str(part) for part in min(whole, key=rank)] if whole else []


def model_name(file: str) -> str:
    """Return what the names of all quantisations of one model have in common."""
    return _name_and_bits(PurePosixPath(file).name)[0]


def is_quant(name: str) -> bool:
    """Tell whether a folder's name ends in a quantisation, as where a repository keeps the parts of a large model."""
    return bool(_QUANT.search(name))


def _name_and_bits(file: str) -> tuple[str, int]:
    stem = name_and_count(file)[0]
    quant = _QUANT.search(stem)
    return (stem[: quant.start()].lower(), int(quant["bits"])) if quant else (stem.lower(), 16)
