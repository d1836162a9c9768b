"""What a checkpoint of sentence-transformers says about turning a text's states into one vector."""

from pathlib import Path
from typing import Any, NamedTuple

import gguf

from echodraft.models.convert_families import NotConverted, is_cross_encoder
from echodraft.models.convert_vocabulary import read_json, read_json_value
from echodraft.util.errors import EchodraftError

_MODES = {"mean": gguf.PoolingType.MEAN, "cls": gguf.PoolingType.CLS, "lasttoken": gguf.PoolingType.LAST}
_MODE_SWITCHES = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}
_MODULES = ("Transformer", "Pooling", "Normalize")


class Pooling(NamedTuple):
    type: gguf.PoolingType
    longest_text: int | None = None  # in tokens, if it was trained on less than it has positions for


def pooling_of(folder: Path, config: dict[str, Any]) -> Pooling:
    if is_cross_encoder(config):
        return Pooling(gguf.PoolingType.RANK)
    if not (folder / "modules.json").exists():
        return Pooling(gguf.PoolingType.MEAN)
    modules = {each["type"].rpartition(".")[2]: each["path"] for each in read_json_value(folder / "modules.json")}
    if others := [name for name in modules if name not in _MODULES]:
        raise NotConverted(f"{folder} has a {others[0]!r:.40} module, which is not converted. Give a GGUF file.")
    if read_json(folder / "config_sentence_transformers.json", optional=True).get("default_prompt_name"):
        raise NotConverted(f"{folder} puts a prompt before every text, which is not converted. Give a GGUF file.")
    settings = read_json(folder / modules["Pooling"] / "config.json")
    modes = [settings["pooling_mode"]] if "pooling_mode" in settings else _switched_on(settings)
    if len(modes) != 1 or str(modes[0]) not in _MODES:
        raise NotConverted(f"{folder} pools by {modes!r:.60}, and only {', '.join(_MODES)} are converted.")
    longest = read_json(folder / "sentence_bert_config.json", optional=True).get("max_seq_length")
    longest = longest or read_json(folder / "tokenizer_config.json", optional=True).get("model_max_length")
    if longest is not None and not (isinstance(longest, int | float) and longest >= 2):
        raise EchodraftError(f"{folder} gives {longest!r:.40} as the length of its longest text.")
    return Pooling(_MODES[modes[0]], int(min(longest, config["max_position_embeddings"])) if longest else None)


def _switched_on(settings: dict[str, Any]) -> list[str]:
    switches = [name for name, is_on in settings.items() if name.startswith("pooling_mode_") and is_on]
    return [_MODE_SWITCHES.get(name, name.removeprefix("pooling_mode_")) for name in switches]
