"""A converted file says what transformers reads from the checkpoint, and an earlier release's file is made again."""

import json
import os

import pytest
import tokenizers
import transformers
from test_models import folder  # noqa: F401

import echodraft
from echodraft import EchodraftError
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.chat.templates.chat_template import ChatTemplate
from echodraft.config.sampling import from_model_file
from echodraft.models import convert, convert_version
from echodraft.models.convert_version import VERSION, is_current
from echodraft.models.finding import find_gguf
from echodraft.models.identity import content_identity
from echodraft.models.metaspace import PREPEND_SCHEME_KEY

# ruff: noqa: F811
NEW = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %} é\n"


def write_json(path, **content):
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("older", ["{{ 'old' }}", None, [{"name": "tool_use", "template": "old tools"}]])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_template_file_comes_before_the_tokenizers_configuration(folder, older, line_end):
    write_json(folder / "tokenizer_config.json", chat_template=older)
    (folder / "chat_template.jinja").write_text(NEW, "utf-8", newline=line_end)
    ours = open_tokenizer(folder)
    assert (ours.chat_template, ours.tool_template) == (NEW, None)
    assert transformers.PreTrainedTokenizerFast.from_pretrained(folder).chat_template == NEW


def test_template_files_need_no_configuration_beside_them(folder):
    (folder / "chat_template.jinja").write_text(NEW, "utf-8")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    ours = open_tokenizer(folder)
    assert (ours.chat_template, ours.tool_template) == (NEW, "tools")


@pytest.mark.parametrize("backend", ["llama.cpp", "transformers"])
@pytest.mark.parametrize(
    ("stated", "advice"),
    [
        ({"eos_token_id": 2}, {}),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": None}, {"temperature": 0.6, "top_p": 0.95}),
        (
            {"do_sample": True, "top_k": 20, "min_p": 0.1, "temperature": 1},
            {"top_k": 20, "min_p": 0.1, "temperature": 1},
        ),
        ({"repetition_penalty": 1.1}, {"repeat_penalty": 1.1, "repeat_last_n": -1}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
    ],
)
def test_the_checkpoints_sampling_is_the_models_advice(folder, backend, stated, advice):
    write_json(folder / "generation_config.json", **stated)
    write_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    assert from_model_file(open_tokenizer(folder, backend).advised_sampling).given() == advice


def test_sampling_that_is_no_number_is_refused(folder):
    write_json(folder / "generation_config.json", temperature="warm")
    with pytest.raises(EchodraftError, match=r"generation_config\.json has 'warm'"):
        find_gguf(folder)


def metaspace(scheme):
    splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return {"normalizer": None, "pre_tokenizer": splitter}


PREPEND = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
SPACINGS = {
    **{scheme: metaspace(scheme) for scheme in ("first", "always", "never")},
    "in a sequence": metaspace("first")
    | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [metaspace("first")["pre_tokenizer"]]}},
    "by a normaliser": {"normalizer": {"type": "Sequence", "normalizers": PREPEND}, "pre_tokenizer": None},
}
TEXTS = [
    "return",
    " return",
    "  total",
    "\ntotal",
    " ",
    "",
    "<s>return</s> total<s></s>\nitem",
    "item<s> <s>price </s>",
]


@pytest.mark.parametrize("spacing", SPACINGS)
def test_spaces_are_put_before_text_where_the_checkpoint_puts_them(folder, spacing):
    path = folder / "tokenizer.json"
    write_json(path, **json.loads(path.read_text()) | SPACINGS[spacing])
    ours, theirs = open_tokenizer(folder), tokenizers.Tokenizer.from_file(str(path))
    for text in TEXTS:
        assert ours.encode(text, control=True) == theirs.encode(text).ids, text
    template = ChatTemplate(ours, NEW)
    rendered = template.render([{"role": "user", "content": "total"}, {"role": "user", "content": "item <z>"}])
    assert rendered.tokens == theirs.encode(rendered.text).ids
    spelled = template.encode([{"role": "user", "content": "total"}, {"role": "user", "content": "item <s>"}])
    assert ours.decode(spelled) == ours.decode(rendered.tokens).replace("<z>", "<s>")


@pytest.mark.parametrize(("version", "current"), [(None, False), (VERSION - 1, False), (VERSION + 1, True)])
def test_only_an_earlier_version_is_stale(folder, monkeypatch, version, current):
    assert is_current(find_gguf(folder))
    if version is None:
        monkeypatch.setattr(convert, "VERSION_KEY", "general.unrelated")
    monkeypatch.setattr(convert, "VERSION", version)
    convert.convert(folder, folder / "other.gguf", "tiny")
    assert is_current(folder / "other.gguf") == current


def test_every_end_token_of_the_checkpoint_ends_an_answer(folder):
    write_json(folder / "generation_config.json", eos_token_id=[2, 280, 281, 282, 283])
    assert open_tokenizer(folder).end_tokens == {2, 280, 281, 282, 283}


def converted_without_a_version(folder, monkeypatch):
    """Convert as the first converter did: with no version, no sampling, and the template of the configuration."""
    write_json(folder / "tokenizer_config.json", chat_template="{{ 'old' }}")
    write_json(folder / "generation_config.json", do_sample=True, temperature=0.6)
    (folder / "chat_template.jinja").write_text(NEW, "utf-8")
    with monkeypatch.context() as patch:
        patch.setattr(convert, "VERSION_KEY", "general.unrelated")
        patch.setattr(convert, "advised_sampling", lambda _: {})
        patch.setattr("echodraft.models.convert_vocabulary._templates_in_files", lambda _: [])
        path = find_gguf(folder)
    assert open_tokenizer(path).chat_template == "{{ 'old' }}"
    return path


def test_a_stale_file_is_made_again_once_and_its_saved_prompts_still_serve(folder, monkeypatch, tmp_path):
    path = converted_without_a_version(folder, monkeypatch)
    identity, prompt = content_identity(path), list(range(100, 250)) * 2
    settings = {"n_ctx": 512, "threads": 1, "cache_dir": tmp_path / "prompts"}
    with echodraft.load(path, **settings) as engine:
        before = engine.generate(prompt, max_tokens=4)
    with echodraft.load(folder, **settings) as engine:
        after = engine.generate(prompt, max_tokens=4)
    assert (open_tokenizer(path).chat_template, content_identity(path)) == (NEW, identity)
    assert (after.tokens, after.stats.cached_tokens) == (before.tokens, len(prompt) - 1)
    status = path.stat()
    assert os.path.samestat(find_gguf(folder).stat(), status)


@pytest.mark.parametrize("changed", ["weights", "a hyperparameter"])
def test_a_file_that_computes_otherwise_inherits_no_identity(folder, monkeypatch, changed):
    path = converted_without_a_version(folder, monkeypatch)
    identity = content_identity(path)
    if changed == "weights":
        shard = max(folder.glob("*.safetensors"))
        shard.write_bytes(shard.read_bytes()[:-64] + bytes(64))
    else:
        config = json.loads((folder / "config.json").read_text())
        write_json(folder / "config.json", **config | {"rms_norm_eps": 0.1})
    convert.convert(folder, path, "tiny")
    assert content_identity(path) != identity


def test_the_keys_in_converted_files_keep_their_spelling():
    """They look like names of modules, which a rename would rewrite, but files on users' disks hold them."""
    keys = (convert_version.VERSION_KEY, convert_version.END_TOKENS_KEY, PREPEND_SCHEME_KEY)
    assert [key.split(".") for key in keys] == [
        ["echodraft", "conversion", "version"],
        ["echodraft", "tokenizer", "end_tokens"],
        ["echodraft", "tokenizer", "prepend_scheme"],
    ]
