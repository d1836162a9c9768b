"""Where `echodraft learn` keeps its work: a folder for each model, and for each set of a user's own prompts."""

from collections.abc import Iterator
from pathlib import Path

from echodraft.models.identity import content_identity
from echodraft.util.paths import cache_folder
from echodraft.util.writing import write_text

HEAD_FILE = "head.safetensors"
_NAME_FILE = "name.txt"
_IDENTITY_DIGITS, _PROMPTS_DIGITS = 16, 8


def installed_head(model: Path, weight_bytes: int) -> Path | None:
    """A folder's name begins with the size of the weights, so that a model with no head need not be hashed."""
    if not any(_heads_folder().glob(f"{weight_bytes}-{'?' * _IDENTITY_DIGITS}/{HEAD_FILE}")):
        return None
    path = _folder(model, weight_bytes) / HEAD_FILE
    return path if path.is_file() else None


def make_work_folder(model: Path, weight_bytes: int, model_name: str, prompts_digest: str | None) -> Path:
    """Only its owner can enter it, since it may hold answers to their own prompts."""
    folder, name = _folder(model, weight_bytes), f"head:{model_name}"
    if prompts_digest:
        folder = folder.with_name(f"{folder.name}-{prompts_digest[:_PROMPTS_DIGITS]}")
        name += f":{prompts_digest[:_PROMPTS_DIGITS]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    if not (folder / _NAME_FILE).exists():
        taken = {each for each, _ in work_folders()}
        identity = folder.name.split("-")[1][:_PROMPTS_DIGITS]
        write_text(folder / _NAME_FILE, f"{name}@{identity}" if name in taken else name)
    return folder


def work_folders() -> Iterator[tuple[str, Path]]:
    """Yield each with the name by which `echodraft models` knows it."""
    for name_file in _heads_folder().glob(f"*/{_NAME_FILE}"):
        yield name_file.read_text("utf-8", "replace"), name_file.parent


def _folder(model: Path, weight_bytes: int) -> Path:
    return _heads_folder() / f"{weight_bytes}-{content_identity(model)[:_IDENTITY_DIGITS]}"


def _heads_folder() -> Path:
    return cache_folder() / "heads"
