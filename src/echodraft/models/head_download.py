"""Downloading a model's draft head from Hugging Face. A model runs without one, so nothing here fails."""

import threading
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from echodraft.models import hub
from echodraft.models.head_files import choose_head
from echodraft.models.splits import parts_of
from echodraft.util.disk_cache import cache_get, cache_put
from echodraft.util.progress import logger

_KIND = "headless-2"
_ASK_AGAIN_AFTER_S = 24 * 3600  # about a model that had no head
_TIMEOUT_S = 3


def download_head(repository: str, model: Path) -> Path:
    """Put the model's head beside it, if it has one. Returns the model's path, which may be in a newer snapshot."""
    snapshot = next((folder for folder in model.parents if folder.parent.name == "snapshots"), None)
    found_headless_at = cache_get(_KIND, str(model)) or 0
    if not snapshot or time.time() - found_headless_at < _ASK_AGAIN_AFTER_S:
        return model
    parts = {part.relative_to(snapshot).as_posix(): part for part in parts_of(model)}
    try:
        listing = _listing(repository, None)
        if listing.sha != snapshot.name and not _has_same_files(listing, parts):
            listing = _listing(repository, snapshot.name)  # a newer head may be for the newer weights
    except Exception:  # offline; the hub client raises its HTTP library's errors
        return model
    first = next(iter(parts))
    head = choose_head(first, [file.rfilename for file in listing.siblings])
    if not head:
        cache_put(_KIND, str(model), time.time())
        return model
    try:
        if not all((snapshot.with_name(listing.sha) / file).exists() for file in head):
            logger.info(f"Downloading the draft head {head[0]} from {repository} (--no-head goes without)...")
        for file in (*head, *parts):  # the parts are here already, and only get links in that snapshot
            hub.client().hf_hub_download(repository, file, revision=listing.sha, cache_dir=hub.downloads_folder())
    except Exception as error:
        logger.warning(f"Going on without the draft head, since its download failed ({type(error).__name__}).")
        return model
    return snapshot.with_name(listing.sha) / first


def _listing(repository: str, revision: str | None) -> Any:
    """Ask on a thread that can be left behind, since no timeout of the client covers looking up the host's name."""
    answer: Future[Any] = Future()

    def fetch() -> None:
        try:
            listing = hub.client().model_info(repository, revision=revision, files_metadata=True, timeout=_TIMEOUT_S)
            answer.set_result(listing)
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=fetch, name="echodraft-hub", daemon=True).start()
    return answer.result(_TIMEOUT_S)


def _has_same_files(listing: Any, parts: dict[str, Path]) -> bool:
    """A file in the hub's cache is a link to a blob that is named by its hash."""
    hashes = {file.rfilename: file.lfs.sha256 if file.lfs else file.blob_id for file in listing.siblings}
    return all(part.is_symlink() and hashes.get(name) == part.readlink().name for name, part in parts.items())
