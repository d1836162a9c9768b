"""Conversations in a folder, so that the prompt cache outlives a restart. docs/cache-format.md has the format."""

import hashlib
import json
import os
import threading
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile

from echodraft.decoding.backend import State
from echodraft.decoding.conversation import Conversation
from echodraft.errors import EchodraftError
from echodraft.files import PathLike, replacing
from echodraft.progress import say, say_once

VERSION = 1
_PATTERN = "[0-9a-f]" * 24 + ".prompt"
_HEADER = "header.json"


@dataclass(eq=False)
class Stored(Conversation):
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
    def __init__(self, folder: PathLike, limit: int, identity: str) -> None:
        self._folder, self._limit = Path(folder), limit
        self._identity = hashlib.sha256(identity.encode(errors="replace")).hexdigest()
        self._writer: threading.Thread | None = None
        self._lock = threading.Lock()
        self.stored: list[Stored] = []  # replaced and never changed, since two threads use it
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise EchodraftError(f"Cannot keep prompts in {folder}: {error.strerror}.") from None
        if not os.access(folder, os.R_OK | os.W_OK):
            raise EchodraftError(f"Cannot keep prompts in {folder}: it is read-only.")
        self._make_room(0)
        foreign = 0
        for path in self._folder.glob(_PATTERN):
            try:
                self.stored.append(self._header(path))
            except _Foreign:
                foreign += 1
            except Exception:  # zipfile raises many kinds
                _say_damaged(path)
        if foreign:
            say(f"Ignoring {foreign} saved prompts in {folder}: they are of another model, kernels or version.")

    @property
    def busy(self) -> bool:
        return bool(self._writer and self._writer.is_alive())

    def start_writing(self, conversation: Conversation) -> None:
        self._writer = threading.Thread(target=self.write, args=[conversation], name="echodraft-prompts")
        self._writer.start()

    def wait(self) -> None:
        if self._writer:
            self._writer.join()

    def read(self, stored: Stored) -> Conversation | None:
        def state(name: str, length: int) -> State:
            entries = [entry for entry in archive.namelist() if entry.startswith(f"{name}.")]
            buffers = {entry.removeprefix(f"{name}."): archive.read(entry) for entry in entries}
            return State(length, sum(map(len, buffers.values())), buffers, checkpoint=name != "state")

        try:
            with ZipFile(stored.path) as archive:
                checkpoints = {place: state(str(place), place) for place in stored.places}
                whole = state("state", len(stored.tokens))
            with suppress(OSError):
                os.utime(stored.path)
            return Conversation(list(stored.tokens), stored.owner, stored.prompt_length, checkpoints, whole)
        except FileNotFoundError:
            pass
        except Exception:
            _say_damaged(stored.path)
        self._forget([stored.path])
        return None

    def write(self, conversation: Conversation) -> None:
        assert conversation.state
        states = {"state": conversation.state} | {str(at): state for at, state in conversation.checkpoints.items()}
        header = json.dumps(
            {
                "version": VERSION,
                "identity": self._identity,
                "owner": conversation.owner,
                "prompt_length": conversation.prompt_length,
                "checkpoints": sorted(conversation.checkpoints),
                "tokens": conversation.tokens,
            }
        )
        path = self._folder / f"{hashlib.sha256(header.encode()).hexdigest()[:24]}.prompt"
        size = len(header) + sum(len(buffer) + 512 for state in states.values() for buffer in state.data.values())
        if size > self._limit:
            return say_once("A prompt was too large for the cache's folder. Raise --cache-dir-size to keep such ones.")
        tokens, owner = conversation.tokens, conversation.owner
        obsolete = [each.path for each in self.stored if each.is_continued(each.shared_with(tokens, owner))]
        try:
            self._make_room(size, first=obsolete)
            with replacing(path, 0o600) as scratch, ZipFile(scratch, "w") as archive:
                archive.writestr(_HEADER, header)
                for name, state in states.items():
                    for kind, buffer in state.data.items():
                        archive.writestr(f"{name}.{kind}", memoryview(buffer))
            self._remove([each for each in obsolete if each != path])
            written = self._header(path)
        except (OSError, EchodraftError) as error:
            return say_once(f"warning: Prompts are not being saved in {self._folder}: {_cause(error)}")
        with self._lock:
            self.stored = [*(each for each in self.stored if each.path != path), written]
        return None

    def _header(self, path: Path) -> Stored:
        with ZipFile(path) as archive:
            header = json.loads(archive.read(_HEADER))
        if (header["version"], header.get("identity")) != (VERSION, self._identity):
            raise _Foreign
        tokens, places = (list(map(int, header[name])) for name in ("tokens", "checkpoints"))
        length, size = int(header["prompt_length"]), path.stat().st_size
        return Stored(tokens, header["owner"], length, path=path, nbytes=size, stored_places=places)

    def _make_room(self, size: int, first: Collection[Path] = ()) -> None:
        """Remove the files that have gone longest unused, of whichever model."""
        files = []
        for path in self._folder.glob(_PATTERN):
            with suppress(OSError):  # another process may share the folder
                stat = path.stat()
                files.append((path not in first, stat.st_mtime, stat.st_size, path))
        excess = sum(file[2] for file in files) + size - self._limit
        for _, _, freed, path in sorted(files):
            if excess > 0:
                self._remove([path])
                excess -= freed

    def _remove(self, paths: Collection[Path]) -> None:
        self._forget(paths)
        for path in paths:
            with suppress(OSError):
                path.unlink()

    def _forget(self, paths: Collection[Path]) -> None:
        with self._lock:
            self.stored = [each for each in self.stored if each.path not in paths]


def _cause(error: Exception) -> str:
    """Leave out the file's name, so that one fault gives one warning."""
    return str(getattr(error, "strerror", None) or error).rpartition(": ")[2]


def _say_damaged(path: Path) -> None:
    say(f"Ignoring the saved prompt {path}: it is damaged or cut off.")
