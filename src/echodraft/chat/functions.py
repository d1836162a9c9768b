"""Describing a typed Python function as a tool."""

import inspect
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from echodraft.util.errors import EchodraftError

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def described(function: Any) -> dict[str, Any]:
    """Its docstring is the description. `Annotated[str, Field(description=...)]` describes a parameter."""
    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        raise EchodraftError(f"A tool needs a name, and {function!r:.60} has none. Give a function made with def.")
    try:
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind not in _NAMED:
                raise EchodraftError(f"A model gives arguments by name, so the tool {name} cannot take {parameter}.")
        parameters = TypeAdapter(function).json_schema()
    except (PydanticUserError, NameError) as error:
        cause = str(error).partition("\n")[0]
        raise EchodraftError(f"The parameters of the tool {name} have no JSON schema: {cause}") from None
    for each in parameters.get("properties", {}).values():
        each.pop("title", None)  # it only repeats the name, and would lengthen the prompt
    return {"name": name, "description": inspect.getdoc(function) or "", "parameters": parameters}
