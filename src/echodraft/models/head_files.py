"""Telling by their names which draft head belongs to a model: mtp-MODEL-Q4_0.gguf goes with MODEL-Q4_K_M.gguf."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from echodraft.models.splits import name_and_count

HEAD_FOLDER = "mtp"  # in any case
# Elsewhere in a name, and at its end, "MTP" marks a whole model that has its head inside.
_MARK = re.compile(r"^(?i:mtp)[-._]|-mtp(?=-)")
_MARK_IN_HEAD_FOLDER = re.compile(r"^mtp[-._]|[-._]mtp(?=[-._])", re.IGNORECASE)
# Calibration data, vision projectors, and draft heads of every kind.
_SIDE_NAME = re.compile(r"imatrix|mtp-|(?i:^mtp[-._]|mmproj|(^|[-._])(dflash|dspark|eagle-?3)[-._])")
_SIDE_FOLDERS = (HEAD_FOLDER, "dflash", "dspark", "eagle3")
# Training for quantisation changes the weights too little for a head to mind.
_QAT = re.compile(r"[-._]qat(?=$|[-._])")
# Such as Q4_K_M, BF16 or MXFP4_MOE, with the tags that publishers put around them.
_QUANT = re.compile(
    r"(^|[-._])((UD|i1|imat|imatrix)[-._])?(I?Q|TQ|B?F|(MX|NV)?FP)(?P<bits>\d+)(_[A-Z0-9]{1,3})*([-.]imat(rix)?)?$",
    re.IGNORECASE,
)
# A head only guesses, so a small one serves as well and runs faster. Below 4 bits its guesses get worse.
_BEST_BITS = 4


def choose_head(model: str, files: Sequence[str]) -> list[str]:
    """Return the parts of the model's head among `files`, or nothing. All paths are relative to one folder."""
    name = model_name(model)
    place = PurePosixPath(model).parent
    places = [place, place.parent] if is_quant(place.name) else [place]
    heads: dict[tuple[str, int], list[PurePosixPath]] = {}
    for path in map(PurePosixPath, sorted(files)):
        made_for = _made_for(path)
        if made_for and _QAT.sub("", made_for) == _QAT.sub("", name) and _place_of(path) in places:
            heads.setdefault(name_and_count(str(path)), []).append(path)

    def rank(parts: list[PurePosixPath]) -> tuple[bool, int, bool, int]:
        """Prefer the exact name, then the nearest folder, then the fewest bits from _BEST_BITS up."""
        first = parts[0]
        bits = _name_and_bits(_without_mark(first))[1]
        return _made_for(first) != name, places.index(_place_of(first)), bits < _BEST_BITS, abs(bits - _BEST_BITS)

    whole = [parts for (_, count), parts in heads.items() if len(parts) == count and model not in map(str, parts)]
    return [str(part) for part in min(whole, key=rank)] if whole else []


def is_side_file(file: str) -> bool:
    """Tell whether a file's name, or its folder's, suggests that it only goes with a model."""
    path = PurePosixPath(file)
    return path.parent.name.lower() in _SIDE_FOLDERS or bool(_SIDE_NAME.search(path.name))


def is_surely_side_file(file: str) -> bool:
    """Some whole models have such a word in the middle of their names. None begins with it, or lies in its folder."""
    path = PurePosixPath(file)
    return path.parent.name.lower() in _SIDE_FOLDERS or bool(_SIDE_NAME.match(path.name))


def _in_head_folder(path: PurePosixPath) -> bool:
    return path.parent.name.lower() == HEAD_FOLDER


def _place_of(head: PurePosixPath) -> PurePosixPath:
    return head.parent.parent if _in_head_folder(head) else head.parent


def _without_mark(head: PurePosixPath) -> str:
    mark = _MARK_IN_HEAD_FOLDER if _in_head_folder(head) else _MARK
    return mark.sub("", head.name)


def _made_for(path: PurePosixPath) -> str | None:
    """Return the name of the model whose head a file is, or None if it is no head."""
    if path.suffix == ".gguf" and (_in_head_folder(path) or _MARK.search(path.name)):
        return model_name(_without_mark(path))
    return None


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
