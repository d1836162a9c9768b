"""Prompts and forced text on a SentencePiece vocabulary, which puts a space before a text and may strip others."""

import gguf
import pytest

from echodraft.backends.llama.tokenizer import LlamaTokenizer
from echodraft.chat.prompter import Prompter
from echodraft.chat.request import ChatRequest, ReasoningBudget
from echodraft.drafting.lookup import Lookup

CONTROLS = ("<s>", "</s>", "<|endoftext|>", "<|user|>", "<|end|>", "[MASK]")
WORDS = ("▁customer", "customer", "name", "▁hello", "hello", '{"', '":', "▁", "_", "</", "think")
TEMPLATE = "{% for each in messages %}<|user|>\n{{ each.content }} [MASK] <|end|>\n{% endfor %}<think>"


def tokenizer_named(folder, name):
    """llama.cpp decides by the model's name which control tokens swallow the white space beside them."""
    pieces = sorted({word[:end] for word in WORDS for end in range(1, len(word) + 1)} | set("".join(WORDS)))
    writer, kinds = gguf.GGUFWriter(path := folder / "vocabulary.gguf", "llama"), gguf.TokenType
    writer.add_name(name)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", *CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces])
    writer.add_token_types(
        [kinds.UNKNOWN, *[kinds.CONTROL] * len(CONTROLS), *[kinds.BYTE] * 256, *[kinds.NORMAL] * len(pieces)]
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return LlamaTokenizer(path)


@pytest.mark.parametrize(("name", "stripped"), [("plain", ""), ("phi-3", "<|user|>\n"), ("modern-bert", " [MASK]")])
def test_a_message_that_spells_a_control_token_changes_no_other_token(tmp_path, name, stripped):
    tokenizer = tokenizer_named(tmp_path, name)
    assert tokenizer.encode(stripped, control=True) == tokenizer.encode(stripped.strip(), control=True)
    template = Prompter(tokenizer, 512, TEMPLATE).template
    spelled, other = (
        template.encode([{"role": "user", "content": text} for text in (" hello\n", f"hello {tag} ", "hello")])
        for tag in ("<s>", "<z>")
    )
    ids = tokenizer.names.index
    assert spelled == [ids("s") if token == ids("<0x7A>") else token for token in other]


def constraint_for(tokenizer, prompt, **options):
    prompter = Prompter(tokenizer, 512, TEMPLATE)
    return prompter.prepare(ChatRequest(prompt, **options), Lookup()).generation.constraint


def test_a_key_is_forced_in_the_models_own_tokens(tmp_path):
    tokenizer = tokenizer_named(tmp_path, "plain")
    schema = {"properties": {"customer_name": {"type": "string"}}, "required": ["customer_name"], "type": "object"}
    constraint = constraint_for(tokenizer, "hello", schema=schema)
    constraint.accept(tokenizer.names.index('{"'))
    assert [tokenizer.names[token] for token in constraint.forced()] == ["customer", "_", "name"]


def test_thinking_is_closed_in_the_models_own_tokens(tmp_path):
    tokenizer = tokenizer_named(tmp_path, "plain")
    constraint = constraint_for(tokenizer, [{"role": "user", "content": "hello"}], budget=ReasoningBudget(0))
    assert [tokenizer.names[token] for token in constraint.forced()] == ["</", "think", "<0x3E>"]
