"""Writing a Hugging Face tokenizer into a GGUF file."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
import tokenizers

from echodraft.backends.splitters import SPLITTER_NAMES, tokenizer_json
from echodraft.errors import EchodraftError
from echodraft.tokenizer import PROBE_TEXT


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise EchodraftError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise EchodraftError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise EchodraftError(f"{path} does not hold a JSON object.")
    return content


def write_vocabulary(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    description = read_json(folder / "tokenizer.json")
    model = description["model"]
    if model.get("type", "BPE") != "BPE":
        raise EchodraftError(f"{folder} has a {model['type']} tokenizer; only BPE is converted. Give a GGUF file.")
    reference = tokenizers.Tokenizer.from_str(json.dumps(description))
    ids: dict[str, int] = reference.get_vocab()
    spelled = {token: name for name, token in ids.items()}
    names = [spelled.get(t, f"[PAD{t}]") for t in range(max(config["vocab_size"], max(spelled) + 1))]
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]

    kinds = [gguf.TokenType.NORMAL if t in spelled else gguf.TokenType.UNUSED for t in range(len(names))]
    for added in description.get("added_tokens", []):
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    if model.get("byte_fallback"):
        # llama.cpp runs these as SentencePiece, which merges by score: the earlier the merge, the higher.
        rank = {left + right: index for index, (left, right) in reversed(list(enumerate(merges)))}
        for token, name in enumerate(names):
            if re.fullmatch(r"<0x[0-9A-F]{2}>", name):
                kinds[token] = gguf.TokenType.BYTE
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(rank.get(name, len(merges))) for name in names])
        writer.add_add_space_prefix(reference.encode("a", add_special_tokens=False).tokens[0].startswith("▁"))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitter_name(reference, folder))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(names)
    writer.add_token_types(kinds)
    _write_roles(writer, folder, config, ids, reference.encode("").ids)


def _splitter_name(reference: tokenizers.Tokenizer, folder: Path) -> str:
    """Recognise the splitter by what it does: one splitter has many spellings."""
    wanted = reference.pre_tokenizer and reference.pre_tokenizer.pre_tokenize_str(PROBE_TEXT)
    for name in SPLITTER_NAMES:
        known = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json(name, {}, [])))
        if known.pre_tokenizer.pre_tokenize_str(PROBE_TEXT) == wanted:
            return name
    raise EchodraftError(f"The tokenizer of {folder} splits text in a way that is not converted. Give a GGUF file.")


def _write_roles(
    writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any], ids: dict[str, int], opening: list[int]
) -> None:
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    generation = read_json(folder / "generation_config.json", optional=True)

    def candidates(role: str) -> list[int]:
        named = settings.get(f"{role}_token")
        name = named.get("content") if isinstance(named, dict) else named
        found = [ids[name]] if name in ids else []
        for listed in (generation.get(f"{role}_token_id"), config.get(f"{role}_token_id")):
            found += listed if isinstance(listed, list) else [] if listed is None else [listed]
        return list(dict.fromkeys(found))

    bos = candidates("bos")[:1]
    if bos:
        writer.add_bos_token_id(bos[0])
    writer.add_add_bos_token(bool(bos) and opening[:1] == bos)
    end_writers = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(end_writers, candidates("eos"), strict=False):
        add(token)
    template_file = folder / "chat_template.jinja"
    template = template_file.read_text("utf-8") if template_file.exists() else settings.get("chat_template")
    if template:
        writer.add_chat_template(template)
