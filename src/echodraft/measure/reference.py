"""Reference files: the outputs of one day's engine, to hold a later one to."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from echodraft.errors import EchodraftError
from echodraft.files import read_text, write_text

VERSION = 2


class Case(BaseModel):
    place: str
    prompt: str | list[dict[str, Any]]
    prediction: str | None
    tokens: list[NonNegativeInt]
    options: dict[str, Any] = {}  # format 1 has none


class Reference(BaseModel):
    model_config = ConfigDict(strict=True)

    echodraft_reference: int = VERSION
    tokenizer: str
    exact: bool
    max_tokens: int
    temperature: float
    seed: int
    cases: list[Case]
    # Format 1 lacks these, and was saved under their defaults.
    kernels: Literal["auto", "stock"] = "stock"
    cache_type_k: str | None = None
    cache_type_v: str | None = None

    def save(self, path: Path) -> None:
        write_text(path, self.model_dump_json())

    @classmethod
    def load(cls, path: Path) -> "Reference":
        text = read_text(path)
        try:
            raw = json.loads(text)
            if (version := raw["echodraft_reference"]) > VERSION:
                raise EchodraftError(f"{path} is from a newer version of echodraft (format {version}). Upgrade it.")
            reference = cls.model_validate(raw)
        except (json.JSONDecodeError, ValidationError, LookupError, TypeError, RecursionError):
            raise EchodraftError(f"{path} is cut off, or is not a reference saved by verify --save.") from None
        if not reference.cases or not all(case.tokens for case in reference.cases):
            raise EchodraftError(f"{path} holds no outputs to check against.")
        return reference
