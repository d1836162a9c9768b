"""The settings that restrict access: ours, and those that an environment made for llama-server may hold."""

import csv
import os
from collections.abc import Sequence

from echodraft.errors import EchodraftError
from echodraft.files import PathLike, read_text

TLS_VARIABLES = ("LLAMA_ARG_SSL_KEY_FILE", "LLAMA_ARG_SSL_CERT_FILE")


def accepted_keys(lists: Sequence[str], file: PathLike | None) -> list[str]:
    """Return the keys of the flags, or else of our variable, or else of llama-server's two.

    A source that is given and holds no key is an error, since the server would otherwise answer anyone.
    """
    source = "--api-key"
    if not lists and file is None:
        source = "ECHODRAFT_API_KEY" if "ECHODRAFT_API_KEY" in os.environ else "LLAMA_API_KEY"
        lists = [os.environ[source]] if source in os.environ else []
        file = os.environ.get("LLAMA_ARG_API_KEY_FILE") if source == "LLAMA_API_KEY" else None
    keys = [key for listed in lists for key in _listed_keys(listed, source)]
    return keys if file is None else keys + _file_keys(file)


def refuse_tls_settings() -> None:
    for name in TLS_VARIABLES:
        if os.environ.get(name):
            raise EchodraftError(
                f"{name} asks for TLS, which this server lacks. Put a proxy with TLS before it, and unset {name}."
            )


def _listed_keys(listed: str, source: str) -> list[str]:
    """As in llama-server, a key that holds a comma is put in double quotes."""
    (text,) = _checked([listed], source)
    return _checked(next(csv.reader([text], skipinitialspace=True)), source)


def _file_keys(file: PathLike) -> list[str]:
    if not str(file):
        raise EchodraftError("LLAMA_ARG_API_KEY_FILE is empty. Name a file of keys, or unset it.")
    lines = read_text(file).splitlines()
    return _checked([line for line in lines if not line.startswith("#")], f"The key file {file}")


def _checked(keys: list[str], source: str) -> list[str]:
    keys = [key.strip() for key in keys if key.strip()]
    if not keys:
        raise EchodraftError(f"{source} is empty. Give it a key, or leave it out to answer anyone.")
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise EchodraftError(f"{source} must be printable ASCII.")
    return keys
