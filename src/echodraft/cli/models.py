"""echodraft models"""

from typing import Annotated

from typer import Option

from echodraft.cli import options as o
from echodraft.cli.output import print_json, print_table
from echodraft.util.errors import EchodraftError
from echodraft.util.progress import logger


def models(
    unwanted: Annotated[str | None, Option("--remove", metavar="NAME", help="Remove the model of this name.")] = None,
    as_json: o.Json = False,
) -> None:
    """List the models that were downloaded or converted, and the learned heads, or remove one."""
    from echodraft.models.on_disk import remove, stored_models

    stored = stored_models()
    if unwanted is not None:
        model = next((each for each in stored if each.name.lower() == unwanted.lower()), None)
        if model is None:
            raise EchodraftError(f"There is no model {unwanted!r} on disk. `echodraft models` lists their names.")
        freed = remove(model)
        kept = " Other downloaded files share the rest." if freed < model.bytes else ""
        logger.info(f"Removed {model.name}, which freed {freed / 1e9:.2f} of its {model.bytes / 1e9:.2f} GB.{kept}")
        stored.remove(model)
    if as_json:
        print_json(
            {"models": [{"name": each.name, "bytes": each.bytes, "path": str(each.files[0])} for each in stored]}
        )
    elif stored:
        print_table("", ("model", "GB"), ([each.name, f"{each.bytes / 1e9:.2f}"] for each in stored))
    else:
        logger.info("There are no models on disk.")
