"""Turning what `-m` names into a GGUF file on disk."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

from echodraft.models import hub
from echodraft.models.convert_version import is_current
from echodraft.models.head_download import download_head
from echodraft.models.head_files import (
    HEAD_FOLDER,
    choose_head,
    is_quant,
    is_side_file,
    is_surely_side_file,
    model_name,
)
from echodraft.models.identity import files_identity
from echodraft.models.quantising import QUANTS
from echodraft.models.splits import name_and_count, parts_of
from echodraft.util.disk_cache import cache_get, cache_put
from echodraft.util.errors import EchodraftError
from echodraft.util.paths import PathLike, cache_folder, storable_text
from echodraft.util.progress import logger

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(:(?P<quant>[\w.-]+))?")
_MORE_TEMPLATES = "additional_chat_templates/*.jinja"
_SETTINGS_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "chat_template.jinja", _MORE_TEMPLATES]
_POOLING_FILES = ["modules.json", "*sentence*.json", "*Pooling/config.json"]
_WEIGHTS = "model*.safetensors"
_PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")
_SOURCE_KIND = "converted-from-1"
_DEEPEST_FOLDER = 3  # as in snapshots/COMMIT/QUANT


def find_gguf(model: PathLike, *, vocabulary_only: bool = False, head: bool = False) -> Path:
    """Return a GGUF file for a path or a Hugging Face name, downloading and converting only the first time.

    Of a split model it is the first part. With `head`, a download brings the model's draft head too, for `find_head`.
    """
    path = Path(model).expanduser()
    if str(model) and path.is_dir():
        return _from_folder(path, vocabulary_only)
    if path.is_file():
        return parts_of(path)[0]
    name = _HUB_NAME.fullmatch(str(model))
    if not name or path.suffix == ".gguf":
        raise EchodraftError(
            f"The model {str(model)!r} does not exist. Give a GGUF file, a model folder or a Hugging Face name."
        )
    path = _from_hub(name["repository"], name["quant"], vocabulary_only)
    if head and not vocabulary_only and not find_head(path):
        return download_head(name["repository"], path)
    return path


def find_head(model: Path) -> Path | None:
    """Return the model's own draft head, from beside the model or its quant's folder, or a folder MTP there."""
    model = model.absolute()  # not resolved, since the files in Hugging Face's cache are links to nameless blobs
    root = model.parent.parent if is_quant(model.parent.name) else model.parent
    folders = {root, model.parent}
    for folder in (root, model.parent):
        folders.update(inner for inner in folder.glob("*") if inner.name.lower() == HEAD_FOLDER)
    files = []
    for folder in folders:
        files += [file for file in folder.glob("*.gguf") if file.is_file()]
    names = [file.relative_to(root).as_posix() for file in files]
    parts = choose_head(model.relative_to(root).as_posix(), names)
    return root / parts[0] if parts else None


def _from_folder(folder: Path, vocabulary_only: bool) -> Path:
    files = sorted(folder.iterdir())
    if not (folder / "config.json").exists() or not any(file.suffix == ".safetensors" for file in files):
        if chosen := _choose_gguf(_gguf_files(folder), None, str(folder)):
            return folder / chosen[0]
        if not (folder / "config.json").exists():
            raise EchodraftError(f"{folder} holds no model: it has neither a .gguf file nor a config.json.")
    files += sorted([*folder.glob(_MORE_TEMPLATES), *folder.glob("*Pooling/config.json")])
    return _converted_folder(folder.resolve(), [file for file in files if file.is_file()], vocabulary_only)


def _converted_folder(folder: Path, files: Sequence[Path], vocabulary_only: bool) -> Path:
    """Name a conversion by its files' sizes and times, and by their content if another model had the same ones."""
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    stem = f"{folder.name}-{hashlib.sha256(repr((folder, stamps)).encode()).hexdigest()[:12]}"
    sources = [file for file in files if file.suffix in (".safetensors", ".json", ".jinja")]
    first = cache_get(_SOURCE_KIND, storable_text(stem))
    if first:
        content = files_identity(sources)
        if content != first:
            stem += f"-{content[:12]}"
    path = _converted_before(stem, vocabulary_only) or _convert(folder, stem, folder.name, vocabulary_only)
    if not first:
        cache_put(_SOURCE_KIND, storable_text(stem), files_identity(sources))
    return path


def _gguf_files(folder: Path) -> list[str]:
    """List the GGUF files down to the first level that has a model: repositories give each split model a folder."""
    files: list[str] = []
    for depth in range(_DEEPEST_FOLDER + 1):
        files += [file.relative_to(folder).as_posix() for file in folder.glob("[!.]*/" * depth + "[!.]*.gguf")]
        if models := [file for file in files if not is_side_file(file)]:
            if depth and len(set(map(model_name, models))) > 1:
                places = sorted({file.rpartition("/")[0] for file in models})
                raise EchodraftError(f"{folder} holds several models. Name one of those in: {', '.join(places)}.")
            break
    return files


def _from_hub(repository: str, quant: str | None, vocabulary_only: bool) -> Path:
    stem = repository.replace("/", "--")
    made = (quant or "Q8_0").upper()  # if the repository has no GGUF files
    converts = made in QUANTS
    path = _converted_before(stem, vocabulary_only, made) if converts else None
    path = path or _downloaded_before(repository, quant or _PREFERRED_QUANTS[0])
    if path:
        return path
    note = _on_disk_instead(repository, quant)
    stale = _converted_path(stem, vocabulary_only, made)
    if converts and stale.exists():
        if folder := _checkpoint_on_disk(repository, vocabulary_only):
            return _convert(folder, stem, repository, vocabulary_only, made)
        note = f"{stale} was converted by an earlier release. To run it as it is, give that path to -m."
    with hub.download_errors(repository, note):
        client = hub.client()
        try:
            files = client.list_repo_files(repository)
        except Exception:
            path = None if quant else _downloaded_before(repository, None)
            if not path:
                raise
            logger.warning(f"Hugging Face did not list the files of {repository}, so using {path.name}, which is here.")
            return path
        if chosen := _choose_gguf(files, quant, repository):
            path = _downloaded_before(repository, quant)
            if not path or not path.as_posix().endswith(f"/{chosen[0]}"):
                reason = ", all of it, since the tokenizer is inside" if vocabulary_only else ""
                logger.info(f"Downloading {chosen[0]} from {repository}{reason}...")
            return hub.download(repository, chosen) / chosen[0]
        if not converts:
            raise EchodraftError(f"{repository} has no GGUF files, and can be converted only to {', '.join(QUANTS)}.")
        with _naming_gguf_repositories(repository):
            folder = _download_checkpoint(repository, vocabulary_only)
    with _naming_gguf_repositories(repository):
        return _convert(folder, stem, repository, vocabulary_only, made)


@contextmanager
def _naming_gguf_repositories(repository: str) -> Iterator[None]:
    """They are other people's files, so the user chooses whether to download one."""
    from echodraft.models.convert_families import NotConverted

    try:
        yield
    except NotConverted as error:
        others = hub.gguf_repositories_of(repository)
        if not others:
            raise
        raise EchodraftError(f"{error} Hugging Face lists GGUF files of it in: {', '.join(others)}.") from None


def _download_checkpoint(repository: str, vocabulary_only: bool) -> Path:
    logger.info(f"Downloading {'the tokenizer of ' if vocabulary_only else ''}{repository}...")
    folder = hub.download(repository, _SETTINGS_FILES + _POOLING_FILES)
    if not vocabulary_only:
        from echodraft.models.convert_families import family_of
        from echodraft.models.convert_vocabulary import read_json

        family_of(read_json(folder / "config.json"), repository)
        hub.download(repository, [_WEIGHTS, "model.safetensors.index.json"])
    return folder


def _checkpoint_on_disk(repository: str, vocabulary_only: bool) -> Path | None:
    for folder, files in hub.snapshots(repository).items():
        if {"config.json", "tokenizer.json"} <= set(files) and (vocabulary_only or any(folder.glob(_WEIGHTS))):
            return folder
    return None


def _downloaded_before(repository: str, quant: str | None) -> Path | None:
    for folder, files in hub.snapshots(repository).items():
        with suppress(EchodraftError):  # this snapshot lacks the quantisation, or some of its parts
            chosen = _choose_gguf(files, quant, repository)
            # A snapshot that has only a head does not show that the repository has no model.
            if chosen and (_is_named(chosen[0], quant) or not is_surely_side_file(chosen[0])):
                return folder / chosen[0]
    return None


def _on_disk_instead(repository: str, quant: str | None) -> str:
    files = [file for files in hub.snapshots(repository).values() for file in files if file.endswith(".gguf")]
    names = sorted({name_and_count(file)[0] for file in files if not is_surely_side_file(file)})
    if not (quant and names):
        return ""
    return f"It has no {quant} file on disk, but only {', '.join(names)}."


def _is_named(file: str, quant: str | None) -> bool:
    """In place of a quantisation, a user may give a file's whole name. That is the way to ask for a head."""
    return quant is not None and name_and_count(file.rpartition("/")[2])[0].lower() == quant.lower()


def _choose_gguf(files: Sequence[str], quant: str | None, place: str) -> list[str]:
    """Return the parts of the wanted quantisation, first part first; nothing if there is no GGUF model at all."""
    found = sorted(file for file in files if file.endswith(".gguf") and "mmproj" not in file.lower())
    likeliest = (
        [file for file in found if _is_named(file, quant)]
        or [file for file in found if not is_side_file(file)]
        or [file for file in found if not is_surely_side_file(file)]
        or found  # a repository of heads, for -md
    )
    models: dict[tuple[str, int], list[str]] = {}  # by name, and by how many parts there should be
    for file in likeliest:
        models.setdefault(name_and_count(file), []).append(file)
    if not models:
        return []
    wanted = [quant] if quant else _PREFERRED_QUANTS
    names = list(dict.fromkeys(name for name, _ in models))
    name = _name_with_quant(names, wanted)
    if name is None:
        if quant or len(names) > 1:
            raise EchodraftError(f"{place} has no {' or '.join(wanted)} file. Name one of: {', '.join(names)}.")
        name = names[0]
    # A model may be there both whole and split. Prefer a form that has all its parts, and then the fewest.
    counts = [count for each, count in models if each == name]
    count = min(counts, key=lambda count: (count != len(models[name, count]), count))
    parts = models[name, count]
    if count != len(parts):
        raise EchodraftError(f"{place} has only {len(parts)} of the {count} parts of {parts[0]}.")
    return parts


def _name_with_quant(names: Sequence[str], quants: Sequence[str]) -> str | None:
    """Take the quantisations in order, and prefer a name that ends in one to a name that has it in the middle."""
    for quant, ending in product(quants, ("$", "[-.]")):
        for name in names:
            if re.search(rf"(^|[-._/]){re.escape(quant)}{ending}", name, re.IGNORECASE):
                return name
    return None


def _converted_path(stem: str, vocabulary_only: bool, quant: str = "Q8_0") -> Path:
    return cache_folder() / "models" / f"{stem}-{'vocabulary' if vocabulary_only else quant}.gguf"


def _converted_before(stem: str, vocabulary_only: bool, quant: str = "Q8_0") -> Path | None:
    paths = (_converted_path(stem, False, quant), _converted_path(stem, vocabulary_only, quant))
    return next((path for path in paths if path.exists() and is_current(path)), None)


def _convert(folder: Path, stem: str, name: str, vocabulary_only: bool, quant: str = "Q8_0") -> Path:
    from echodraft.models.convert import convert

    output = _converted_path(stem, vocabulary_only, quant)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise EchodraftError(
            f"Cannot create {output.parent}: {error.strerror}. Set ECHODRAFT_CACHE to a folder you can write."
        ) from None
    convert(folder, output, name, quant, vocabulary_only=vocabulary_only)
    return output
