"""What all adapters share: keeping our failures from the host, and knowing which hosts we support."""

from collections.abc import Callable
from importlib import metadata
from itertools import takewhile
from typing import TypeVar

from packaging.version import Version

from echodraft.util.errors import EchodraftError
from echodraft.util.progress import logger

T = TypeVar("T")


class Guard:
    """After one failure it logs, and runs nothing more: the host then decodes as if we were not there."""

    def __init__(self) -> None:
        self.failed = False

    def run(self, work: Callable[[], T]) -> T | None:
        if not self.failed:
            try:
                return work()
            except Exception as error:
                self.failed = True
                logger.warning("echodraft has stopped drafting: %s", error)
        return None


def release(version: str) -> tuple[int, ...]:
    """Return a version's numbers alone, so that a release's development builds count as that release."""
    return Version(version).release


def require(engine: str, version: str | None, lowest: str, below: str | None = None, advice: str = "") -> None:
    """Refuse an engine outside [lowest, below). Without a version, the installed package's is used."""
    try:
        version = version or metadata.version(engine)
    except metadata.PackageNotFoundError:
        raise EchodraftError(f"This adapter needs {engine} {lowest} or later, which is not installed.") from None
    if release(version) < release(lowest) or (below and release(version) >= release(below)):
        supported = f"from {lowest} to before {below}" if below else f"{lowest} and later"
        raise EchodraftError(f"This adapter supports {engine} {supported}, not {version}. {advice}".strip())


def known_prefix(tokens: list[int], limit: int) -> list[int]:
    """Cut a draft at the first id that the model lacks, as one from another tokenizer's cache might be."""
    return list(takewhile(lambda token: token < limit, tokens))
