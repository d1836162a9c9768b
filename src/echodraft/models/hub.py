"""Hugging Face, or its mirror, and the folder of what was downloaded. Everything that uses either comes through here.

llama.cpp's variables MODEL_ENDPOINT and LLAMA_CACHE go before the library's own HF_ENDPOINT and HF_HUB_CACHE.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from echodraft.util.errors import EchodraftError

if TYPE_CHECKING:
    from huggingface_hub import HfApi, HFCacheInfo


def mirror() -> str | None:
    endpoint = os.environ.get("MODEL_ENDPOINT", "").rstrip("/")
    if endpoint and not endpoint.startswith(("http://", "https://")):
        raise EchodraftError("MODEL_ENDPOINT must begin with http:// or https://.")
    return endpoint or None


def downloads_folder() -> Path:
    from huggingface_hub import constants

    return Path(os.environ.get("LLAMA_CACHE") or constants.HF_HUB_CACHE).expanduser()


def client() -> "HfApi":
    from huggingface_hub import HfApi

    return HfApi(endpoint=mirror())


def download(repository: str, patterns: Sequence[str]) -> Path:
    """Fetch the files that match, unless they are here, and return the folder of their snapshot."""
    return Path(client().snapshot_download(repository, allow_patterns=list(patterns), cache_dir=downloads_folder()))


def gguf_repositories_of(repository: str) -> list[str]:
    """Name the most downloaded. A mirror that cannot search has none."""
    try:
        found = client().list_models(filter=["gguf", f"base_model:quantized:{repository}"], sort="downloads", limit=3)
        return [each.id for each in found]
    except Exception:  # as in `download_errors`
        return []


def downloaded() -> "HFCacheInfo | None":
    from huggingface_hub import CacheNotFound, scan_cache_dir

    try:
        return scan_cache_dir(downloads_folder())
    except CacheNotFound:
        return None


def snapshots(repository: str) -> dict[Path, list[str]]:
    """Return the folders of a repository's snapshots on disk, the newest first, each with its files."""
    cache = downloaded()
    repositories = [each for each in cache.repos if each.repo_id == repository] if cache else []
    revisions = [revision for each in repositories for revision in each.revisions]
    return {
        revision.snapshot_path: [
            file.file_path.relative_to(revision.snapshot_path).as_posix() for file in revision.files
        ]
        for revision in sorted(revisions, key=lambda each: each.last_modified, reverse=True)
    }


@contextmanager
def download_errors(repository: str, note: str = "") -> Iterator[None]:
    """`note` tells what is on disk in place of the file that was wanted."""
    try:
        yield
    except EchodraftError:
        raise
    except Exception as error:  # the hub client raises its HTTP library's errors, and that library has changed
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        source = "MODEL_ENDPOINT" if mirror() else "Hugging Face"
        lines = [
            f"{repository} is not a file here, and downloading it from {source} failed: {cause}",
            "Check the name and the network; a gated model needs HF_TOKEN.",
            note,
        ]
        raise EchodraftError("\n".join(filter(None, lines))) from None
