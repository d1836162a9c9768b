"""Loading with transformers, from the same mirror and into the same folder as any other download."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from echodraft.models import hub
from echodraft.util.errors import EchodraftError
from echodraft.util.paths import PathLike

_SETTINGS_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]


def from_pretrained(
    load: Callable[..., Any], model: PathLike, *, downloads: bool = True, weights: bool = False, **options: Any
) -> Any:
    """Use what is on disk without asking the network, and download only what is missing."""
    if Path(model).is_file():
        raise EchodraftError(f"The transformers back end takes a model folder or a Hugging Face name, not {model}.")
    options["cache_dir"] = hub.downloads_folder()
    with suppress(Exception):
        return load(str(model), local_files_only=True, **options)
    if downloads and hub.mirror() and not Path(model).is_dir():  # transformers cannot be told where to ask
        with hub.download_errors(str(model)):
            hub.download(str(model), [*_SETTINGS_FILES, "model*.safetensors"] if weights else _SETTINGS_FILES)
        downloads = False
    try:
        return load(str(model), local_files_only=not downloads, **options)
    except Exception as error:  # transformers raises many kinds
        raise EchodraftError(f"transformers cannot load {model}: {str(error).strip().splitlines()[0]}") from None
