"""Reference files: saved outputs, against which a later engine is checked."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from echodraft.backends.llama import kernels as own_kernels
from echodraft.config.engine import EngineConfig, KvType
from echodraft.config.request import RequestParams
from echodraft.util.errors import EchodraftError
from echodraft.util.reading import read_text
from echodraft.util.writing import write_text

VERSION = 3
_EARLIER_SAMPLERS = ["penalties", "temperature", "top_k", "top_p", "min_p"]  # their order in formats 1 and 2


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
    max_tokens: int | None
    temperature: float
    seed: int | None
    cases: list[Case]
    # Format 1 lacks these, and was saved under their defaults.
    kernels: Literal["auto", "stock"] = "stock"
    cache_type_k: KvType | None = None
    cache_type_v: KvType | None = None
    arithmetic: int = 1  # of our kernels; formats 1 and 2 lack it
    flash_attn: Literal["on", "off", "auto"] = "auto"

    def request_params(self) -> RequestParams:
        params = RequestParams.checked(max_tokens=self.max_tokens, temperature=self.temperature, seed=self.seed)
        return params.replace(samplers=_EARLIER_SAMPLERS) if self.echodraft_reference < 3 else params

    def engine_config(self, given: EngineConfig) -> EngineConfig:
        rounding = self.model_dump(include={"kernels", "cache_type_k", "cache_type_v", "flash_attn"})
        return given.replace(exact=self.exact or given.exact, **rounding)

    def excuse(self, case: Case, config: EngineConfig) -> str | None:
        """Say why a case's output may have changed with no fault."""
        if self.kernels == "stock":
            temperature = case.options.get("temperature", self.temperature)
            if temperature and self.echodraft_reference < 3:
                return "release 0.1 drew other random numbers under llama.cpp's kernels"
            return None
        if config.backend != "llama.cpp" or self.arithmetic == own_kernels.ARITHMETIC:
            return None
        return "this release's kernels round this model differently from those that saved it"

    def save(self, path: Path) -> None:
        write_text(path, self.model_dump_json())

    @classmethod
    def load(cls, path: Path) -> "Reference":
        text = read_text(path)
        try:
            raw = json.loads(text)
            version = raw["echodraft_reference"]
            if version > VERSION:
                raise EchodraftError(f"{path} is from a newer version of echodraft (format {version}). Upgrade it.")
            reference = cls.model_validate(raw)
        except json.JSONDecodeError as error:
            raise EchodraftError(f"{path} is cut off, or is not valid JSON ({error}).") from None
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise EchodraftError(f"{path} is not a reference as verify saves it ({field}: {first['msg']}).") from None
        except (LookupError, TypeError, RecursionError):
            raise EchodraftError(f"{path} is not a reference saved by verify --save.") from None
        if not reference.cases or not all(case.tokens for case in reference.cases):
            raise EchodraftError(f"{path} holds no outputs to check against.")
        return reference
