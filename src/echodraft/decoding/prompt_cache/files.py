"""Conversations in a folder, so that the prompt cache outlives a restart.

Each is a file HASH.prompt. Format 2 is an uncompressed zip, whose CRCs are checked:

    header.json         version, identity, owner (a slow hash of the API key, or null), prompt_length,
                        checkpoints, tokens
    state.NAME, N.NAME  the back end's buffers for the sequence, and for the checkpoint after N tokens

The buffer `data` is llama.cpp's state, and `ages` is the order in which its cells were written, as 64-bit numbers. A
draft head's begin with `head-` and a hash of its tensors' names and sizes. A file may have the header alone. The
identity has the two dictionaries `model` and `build` of a `StateIdentity`. In format 1 it is a hash, and nothing else
differs.

A file is written as .HASH.prompt.XXXXXXXX.part, under a lock, and then renamed. One that no process has locked was left
by a kill, and is removed.
"""

import hashlib
import json
import os
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from echodraft.backends.base import State, StateIdentity
from echodraft.decoding.prompt_cache.entry import CacheEntry
from echodraft.util.errors import EchodraftError
from echodraft.util.paths import PathLike
from echodraft.util.progress import logger, warn_once
from echodraft.util.writing import remove_abandoned, replacing

VERSION = 2
_PATTERN = "[0-9a-f]" * 24 + ".prompt"
_HEADER = "header.json"


@dataclass(eq=False)
class Stored(CacheEntry):
    """What a file's header says. Its states are read when they are wanted."""

    path: Path = Path()
    nbytes: int = 0
    stored_places: Collection[int] = ()

    @property
    def places(self) -> Collection[int]:
        return self.stored_places


class _Foreign(Exception):
    pass


class PromptFiles:
    """`stored` has the files whose state can be restored, and `stateless` those of which only the tokens can be used.

    Both lists are replaced and never changed, since two threads use them.
    """

    def __init__(self, folder: PathLike, limit: int, identity: StateIdentity) -> None:
        self._folder, self._limit = Path(folder).absolute(), limit
        self._identity = {"model": identity.model, "build": identity.build}
        self._format_1_identities = set(map(_digest, identity.format_1_texts))
        self._writer: threading.Thread | None = None
        self._lock = threading.Lock()
        self._failed: list[CacheEntry] = []
        self.stored: list[Stored] = []
        self.stateless: list[Stored] = []  # the last used first
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise EchodraftError(f"Cannot keep prompts in {folder}: {error.strerror}.") from None
        if not os.access(folder, os.R_OK | os.W_OK):
            raise EchodraftError(f"Cannot keep prompts in {folder}: it is read-only.")
        self._make_room(0)
        foreign = 0
        for _, _, path in sorted(self._listing(), reverse=True):
            try:
                self._add(path)
            except _Foreign:
                foreign += 1
            except FileNotFoundError:  # another process may share the folder
                pass
            except Exception:  # zipfile raises many kinds
                _say_damaged(path)
        if foreign:
            logger.warning(
                f"Ignoring {foreign} saved prompts in {folder}: they are of another model, settings or version."
            )
        if self.stateless:
            logger.info(
                f"{len(self.stateless)} saved prompts in {folder} will be prefilled again, when asked for or when idle."
            )

    def summary(self) -> str:
        return f"{len(self.stored) + len(self.stateless)} saved prompts in {self._folder}"

    @property
    def busy(self) -> bool:
        return bool(self._writer and self._writer.is_alive())

    def start_writing(self, cache_entry: CacheEntry) -> None:
        self._writer = threading.Thread(target=self.write, args=[cache_entry], name="echodraft-prompts")
        self._writer.start()

    def wait(self) -> None:
        if self._writer:
            self._writer.join()

    def read(self, stored: Stored) -> CacheEntry | None:
        def state(name: str, length: int) -> State:
            buffers = {entry.partition(".")[2]: data for entry, data in members.items() if entry.startswith(f"{name}.")}
            return State(length, sum(map(len, buffers.values())), buffers, checkpoint=name != "state")

        try:
            with ZipFile(stored.path) as archive:
                members = {entry: archive.read(entry) for entry in archive.namelist()}
            checkpoints = {place: state(str(place), place) for place in stored.places}
            whole = state("state", len(stored.tokens))
            with suppress(OSError):
                os.utime(stored.path)
            return CacheEntry(list(stored.tokens), stored.owner, stored.prompt_length, checkpoints, whole)
        except FileNotFoundError:
            pass
        except Exception:
            _say_damaged(stored.path)
        self.forget([stored.path])
        return None

    def write(self, cache_entry: CacheEntry) -> None:
        assert cache_entry.state
        states = {"state": cache_entry.state} | {str(at): state for at, state in cache_entry.checkpoints.items()}
        header = self._header(cache_entry)
        path = self._folder / f"{_digest(header)[:24]}.prompt"
        size = len(header) + sum(len(buffer) + 512 for state in states.values() for buffer in state.data.values())
        if size > self._limit:
            warn_once("A prompt was too large for the cache's folder. Raise --cache-dir-size to keep such ones.")
            return
        obsolete = [each.path for each in (*self.stored, *self.stateless) if each.is_obsoleted_by(cache_entry)]
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)  # it may have been removed
            self._make_room(size, first=obsolete)
            _write_archive(path, header, states)
            self._remove([each for each in obsolete if each != path])
            self._add(path)
        except (OSError, EchodraftError, MemoryError) as error:
            warn_once(f"Cannot save prompts in {self._folder}, and will keep trying: {_cause(error)}")
            with self._lock:
                self._failed.append(CacheEntry(cache_entry.tokens, cache_entry.owner))

    def drop_state(self, stored: Stored) -> None:
        """Keep only the tokens of a file whose state was refused, so that no later run tries it either."""
        logger.warning(
            f"The state in the saved prompt {stored.path} does not fit this model. Its tokens will be prefilled again."
        )
        self.forget([stored.path])
        with suppress(OSError, EchodraftError):
            _write_archive(stored.path, self._header(stored), {})
            self._add(stored.path)

    def forget(self, paths: Collection[Path]) -> None:
        with self._lock:
            self.stored = [each for each in self.stored if each.path not in paths]
            self.stateless = [each for each in self.stateless if each.path not in paths]

    def take_lost(self) -> list[CacheEntry]:
        """Forget and return the conversations whose write failed, or whose file something else has removed."""
        removed = [each for each in (*self.stored, *self.stateless) if not os.path.lexists(each.path)]
        self.forget({each.path for each in removed})
        with self._lock:
            failed, self._failed = self._failed, []
        return [*removed, *failed]

    def _header(self, cache_entry: CacheEntry) -> str:
        return json.dumps(
            {
                "version": VERSION,
                "identity": self._identity,
                "owner": cache_entry.owner,
                "prompt_length": cache_entry.prompt_length,
                "checkpoints": sorted(cache_entry.places),
                "tokens": cache_entry.tokens,
            }
        )

    def _add(self, path: Path) -> None:
        with ZipFile(path) as archive:
            header, has_state = json.loads(archive.read(_HEADER)), len(archive.namelist()) > 1
        if not self._is_of_this_model(header):
            raise _Foreign
        tokens, places = (list(map(int, header[name])) for name in ("tokens", "checkpoints"))
        length, size = int(header["prompt_length"]), path.stat().st_size
        file = Stored(tokens, header["owner"], length, path=path, nbytes=size, stored_places=places)
        self.forget([path])
        with self._lock:
            if has_state and header["identity"] == self._identity:
                self.stored = [*self.stored, file]
            else:
                self.stateless = [*self.stateless, file]

    def _is_of_this_model(self, header: Mapping[str, Any]) -> bool:
        if header["version"] == 1:
            return header.get("identity") in self._format_1_identities
        return bool(header["version"] == VERSION and header["identity"]["model"] == self._identity["model"])

    def _listing(self) -> list[tuple[float, int, Path]]:
        """Return when each file was last used, its size and its path."""
        files = []
        for path in self._folder.glob(_PATTERN):
            with suppress(OSError):  # another process may share the folder
                stat = path.stat()
                files.append((stat.st_mtime, stat.st_size, path))
        return files

    def _make_room(self, size: int, first: Collection[Path] = ()) -> None:
        """Remove the files that have gone longest unused, of whichever model."""
        files, being_written = self._listing(), remove_abandoned(self._folder, _PATTERN)
        excess = sum(file[1] for file in files) + being_written + size - self._limit
        for _, freed, path in sorted(files, key=lambda file: (file[2] not in first, file)):
            if excess > 0:
                self._remove([path])
                excess -= freed

    def _remove(self, paths: Collection[Path]) -> None:
        self.forget(paths)
        for path in paths:
            with suppress(OSError):
                path.unlink()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _write_archive(path: Path, header: str, states: Mapping[str, State]) -> None:
    with replacing(path, 0o600) as scratch, ZipFile(scratch, "w") as archive:
        archive.writestr(_HEADER, header)
        for name, state in states.items():
            for kind, buffer in state.data.items():
                archive.writestr(f"{name}.{kind}", memoryview(buffer))


def _cause(error: Exception) -> str:
    """Leave out the file's name, so that one fault gives one warning."""
    return str(getattr(error, "strerror", None) or error).rpartition(": ")[2]


def _say_damaged(path: Path) -> None:
    logger.warning(f"Ignoring the saved prompt {path}: it is damaged or cut off.")
