"""The models that `-m` has downloaded or converted, and the heads that were learned."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from echodraft.models import hub
from echodraft.models.head_files import is_quant
from echodraft.models.learned_heads import HEAD_FILE, work_folders
from echodraft.models.quantising import QUANTS
from echodraft.models.splits import name_and_count
from echodraft.util.paths import cache_folder

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRepoInfo


class StoredModel(NamedTuple):
    name: str
    bytes: int
    files: list[Path]  # its parts in every snapshot, which may be links


def stored_models() -> list[StoredModel]:
    return sorted([*_converted(), *_downloaded(), *_learned()])


def remove(model: StoredModel) -> int:
    """Return the bytes that were freed. Content that another downloaded file shares is kept for that one."""
    cache = hub.downloaded()
    downloaded = []
    for repository in cache.repos if cache else ():
        downloaded += [file for file in _files_of(repository) if file.file_path in model.files]
    if cache and downloaded:
        deletion = cache.delete_files(*downloaded)
        deletion.execute()
        return deletion.expected_freed_size
    for file in model.files:
        file.unlink(missing_ok=True)
    return model.bytes


def _files_of(repository: "CachedRepoInfo") -> "Iterator[CachedFileInfo]":
    for revision in repository.revisions:
        yield from revision.files


def _converted() -> Iterator[StoredModel]:
    for path in (cache_folder() / "models").glob("*.gguf"):
        stem, _, ending = path.stem.rpartition("-")
        name = f"{stem}:{ending}" if ending in QUANTS else path.stem
        yield StoredModel(name.removesuffix(":Q8_0").replace("--", "/", 1), path.stat().st_size, [path])


def _learned() -> Iterator[StoredModel]:
    """A head is listed with the answers that it was learned from, and so is the work of a run that installed none."""
    for name, folder in work_folders():
        files = sorted(folder.iterdir(), key=lambda file: file.name != HEAD_FILE)
        yield StoredModel(name, sum(file.stat().st_size for file in files), files)


def _downloaded() -> Iterator[StoredModel]:
    cache = hub.downloaded()
    for repository in cache.repos if cache else ():
        by_stem: dict[str, list[Path]] = {}
        for file in _files_of(repository):
            if file.file_name.endswith(".gguf"):
                by_stem.setdefault(name_and_count(file.file_path.name)[0], []).append(file.file_path)
        endings = [stem.replace(".", "-").rpartition("-")[2] for stem in by_stem]
        for (stem, files), ending in zip(by_stem.items(), endings, strict=True):
            quant = ending if is_quant(ending) and endings.count(ending) == 1 else stem
            size = sum(blob.stat().st_size for blob in {file.resolve() for file in files})
            yield StoredModel(f"{repository.repo_id}:{quant}", size, sorted(files))
