"""Writing a Hugging Face tokenizer into a GGUF file."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from echodraft.models.convert_families import NotConverted
from echodraft.models.convert_version import END_TOKENS_KEY
from echodraft.models.metaspace import PREPEND_SCHEME_KEY
from echodraft.models.splitters import SPLITTER_NAMES, compiled, tokenizer_json
from echodraft.models.tokenizer import PROBE_TEXT
from echodraft.models.wordpiece import LOWERCASE_KEY, STRIP_ACCENTS_KEY, gguf_spelling
from echodraft.util.errors import EchodraftError
from echodraft.util.reading import read_text

_END_ROLES = ("eos", "eot", "eom")  # GGUF's three places for a model's end tokens


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise EchodraftError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise EchodraftError(f"{path} is not valid JSON: {error}.") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    content = read_json_value(path)
    if not isinstance(content, dict):
        raise EchodraftError(f"{path} does not hold a JSON object.")
    return content


def write_vocabulary(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    description = read_json(folder / "tokenizer.json")
    model = description["model"]
    kind = model.get("type", "WordPiece" if "max_input_chars_per_word" in model else "BPE")
    if kind not in ("BPE", "WordPiece"):
        raise NotConverted(f"{folder} has a {kind} tokenizer; only BPE and WordPiece are converted. Give a GGUF file.")
    ids: dict[str, int] = model["vocab"] | {new["content"]: new["id"] for new in description.get("added_tokens", [])}
    spelled = {token: name for name, token in ids.items()}
    size = max(config["vocab_size"], max(spelled) + 1)
    names = [spelled.get(token, f"[PAD{token}]") for token in range(size)]

    kinds = [gguf.TokenType.NORMAL if token in spelled else gguf.TokenType.UNUSED for token in range(size)]
    for added in description.get("added_tokens", []):
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    if kind == "WordPiece":
        _write_wordpiece(writer, folder, description, names, kinds)
        return
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    if model.get("byte_fallback"):
        # llama.cpp runs these as SentencePiece, which merges by score: the earlier the merge, the higher.
        rank = {left + right: index for index, (left, right) in reversed(list(enumerate(merges)))}
        for token, name in enumerate(names):
            if re.fullmatch(r"<0x[0-9A-F]{2}>", name):
                kinds[token] = gguf.TokenType.BYTE
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(rank.get(name, len(merges))) for name in names])
        _write_space_prefix(writer, description, names)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitter_name(description, folder))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(names)
    writer.add_token_types(kinds)
    _write_roles(writer, folder, config, len(names))


def _write_wordpiece(
    writer: gguf.GGUFWriter, folder: Path, description: dict[str, Any], names: list[str], kinds: list[gguf.TokenType]
) -> None:
    normaliser, splitter = description.get("normalizer") or {}, description.get("pre_tokenizer") or {}
    is_usual = normaliser.get("type") == "BertNormalizer" and splitter.get("type") == "BertPreTokenizer"
    if not (is_usual and normaliser["clean_text"] and normaliser["handle_chinese_chars"]):
        raise NotConverted(f"The tokenizer of {folder} splits text in a way that is not converted. Give a GGUF file.")
    # Where the two files disagree, transformers follows the second.
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    lowercase = bool(settings.get("do_lower_case", normaliser["lowercase"]))
    strip_accents = settings.get("strip_accents", normaliser.get("strip_accents"))
    writer.add_tokenizer_model("bert")
    writer.add_bool(LOWERCASE_KEY, lowercase)
    writer.add_bool(STRIP_ACCENTS_KEY, lowercase if strip_accents is None else bool(strip_accents))
    spelled = zip(names, kinds, strict=True)
    writer.add_token_list([name if kind == gguf.TokenType.CONTROL else gguf_spelling(name) for name, kind in spelled])
    writer.add_token_types(kinds)
    ids = {name: token for token, name in enumerate(names)}
    writer.add_unk_token_id(ids[description["model"]["unk_token"]])
    writer.add_bos_token_id(ids["[CLS]"])
    writer.add_eos_token_id(ids["[SEP]"])
    writer.add_sep_token_id(ids["[SEP]"])
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)


def _write_space_prefix(writer: gguf.GGUFWriter, description: dict[str, Any], names: list[str]) -> None:
    """llama.cpp's prefix is SentencePiece's: a space before every run of text, even one that begins with a space."""
    splitter = description.get("pre_tokenizer") or {}
    metaspaces = [each for each in splitter.get("pretokenizers", [splitter]) if each.get("type") == "Metaspace"]
    prefixed = names[_encode(description, "a")[0]].startswith("▁")
    by_metaspace = prefixed and bool(metaspaces) and _encode(description, " a") == _encode(description, "a")
    writer.add_add_space_prefix(prefixed and not by_metaspace)
    if by_metaspace:
        writer.add_string(PREPEND_SCHEME_KEY, metaspaces[0].get("prepend_scheme", "always"))


def _encode(description: dict[str, Any], text: str) -> list[int]:
    return list(compiled(description).encode(text, add_special_tokens=False).ids)


def _splitter_name(description: dict[str, Any], folder: Path) -> str:
    """Recognise the splitter by what it does: one splitter has many spellings."""

    def cuts(splitter: dict[str, Any]) -> list[int]:
        # A token for each byte, and another for it at the end of a piece, so that the ids show every cut.
        letters = [letter + end for letter in gguf.vocab.bytes_to_unicode().values() for end in ("", "</w>")]
        marking = tokenizer_json("gpt-2", {letter: token for token, letter in enumerate(letters)}, [])
        marking["model"]["end_of_word_suffix"] = "</w>"
        return _encode(marking | {"pre_tokenizer": splitter["pre_tokenizer"]}, PROBE_TEXT)

    wanted = description.get("pre_tokenizer") and cuts(description)
    for name in SPLITTER_NAMES:
        if cuts(tokenizer_json(name, {}, [])) == wanted:
            return name
    raise NotConverted(f"The tokenizer of {folder} splits text in a way that is not converted. Give a GGUF file.")


def _write_roles(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any], size: int) -> None:
    """Write the chat template and the special tokens."""
    special = gguf.SpecialVocab(folder, special_token_types=("bos", "eos"), n_vocab=size)
    generation = read_json(folder / "generation_config.json", optional=True)
    listed = (special.special_token_ids.get("eos"), generation.get("eos_token_id"), config.get("eos_token_id"))
    ends: list[int] = []
    for ids in listed:  # each is one id, a list of them, or missing
        if ids is not None:
            ends += np.ravel(ids).tolist()
    ends = list(dict.fromkeys(ends))
    special.special_token_ids |= dict(zip(_END_ROLES, ends, strict=False))
    if others := [token for token in ends[len(_END_ROLES) :] if 0 <= token < size]:
        writer.add_string(END_TOKENS_KEY, " ".join(map(str, others)))
    special.add_special_token = {"bos": special.add_special_token.get("bos", False)}
    special.chat_template = _templates_in_files(folder) or special.chat_template
    special.add_to_gguf(writer, quiet=True)


def _templates_in_files(folder: Path) -> list[dict[str, str]]:
    """transformers prefers these to anything that tokenizer_config.json says of templates."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    default = folder / "chat_template.jinja"
    if default.is_file():
        files["default"] = default
    return [{"name": name, "template": read_text(path).replace("\r\n", "\n")} for name, path in files.items()]
