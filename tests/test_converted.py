"""Models as users get them: written by transformers, and converted by llama.cpp or by us."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import convert_checkpoints
import gguf
import numpy as np
import pytest
import transformers
from helpers import CODE, ROOT
from llama_sources import llama_sources
from test_schedules import open_model

from echodraft import EchodraftError, load_embedder
from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.llama.rollback import Replay
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.config.retrieval import EMBEDDING_MODEL
from echodraft.models import hub
from echodraft.models.finding import find_gguf
from echodraft.models.on_disk import stored_models
from echodraft.models.splitters import tokenizer_json
from echodraft.models.tokenizer import PROBE_TEXT

DRAFTS = 9  # more than llama.cpp can take back


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    for path, text in llama_sources(r"(conversion|gguf-py/gguf)/.*\.py").items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(text)
    # The converter needs a newer `gguf` than the one in this process.
    paths = os.pathsep.join(map(str, [folder, folder / "gguf-py", ROOT]))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    bert = hub.download(EMBEDDING_MODEL, ["*.json", "model.safetensors"])
    subprocess.run([sys.executable, convert_checkpoints.__file__, folder, bert], env=environment, check=True)
    return folder


@pytest.fixture(scope="module", params=convert_checkpoints.FAMILIES)
def converted(request, folder):
    with np.load(folder / f"{request.param}.npz") as saved:
        tokens, logits = saved["tokens"].tolist(), saved["logits"]
    with open_model(folder / f"{request.param}.gguf", "own") as backend:
        plain = np.concatenate(
            [backend.forward(Batch([BatchEntry(0, [token], 1)])).logits[0].copy() for token in tokens]
        )
        yield backend, tokens, plain, logits


def test_logits_agree_with_transformers(converted):
    _, _, plain, expected = converted
    assert np.abs(plain - expected).max() < 0.01 * expected.std()  # the KV cache has 16 bits


def test_our_kernels_hold_the_state_and_are_exact(converted):
    backend = converted[0]
    assert backend.exact, backend.fallback_ops
    assert isinstance(backend._rollback, Replay)


def test_drafted_rows_equal_plain_ones_with_a_rejection_at_every_position(converted):
    backend, tokens, plain, _ = converted
    start = backend.truncate(0, 0)
    for accepted in range(DRAFTS + 1):
        end = start + 1 + accepted
        wrong = [token - 1 for token in tokens[end : start + 1 + DRAFTS]]
        (logits,) = backend.forward(Batch([BatchEntry(0, tokens[start:end] + wrong, 1 + DRAFTS)])).logits
        assert np.array_equal(logits[: 1 + accepted], plain[start:end])
        assert backend.truncate(0, end) == end
        start = end
    (logits,) = backend.forward(Batch([BatchEntry(0, tokens[start:], 1)])).logits
    assert np.array_equal(logits[0], plain[-1])


def with_tokenizer(checkpoint):
    letters = {letter: token for token, letter in enumerate(gguf.vocab.bytes_to_unicode().values())}
    merged = letters | {"ab": len(letters)}
    (checkpoint / "tokenizer.json").write_text(json.dumps(tokenizer_json("gpt-2", merged, ["a b"])))
    return checkpoint


def logits_of(path, tokens):
    with open_model(path, "own") as backend:
        return backend.forward(Batch([BatchEntry(0, tokens, len(tokens))])).logits[0].copy()


def tensors_of(path):
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: (each.tensor_type, each.shape.tolist(), each.data.tobytes()) for each in tensors}


def test_our_bert_has_llama_cpps_tensors_but_for_its_finer_values(folder, retrieval_models):
    paths = retrieval_models[0], folder / "BERT.gguf"
    ours, theirs = map(tensors_of, paths)
    assert ours.keys() == theirs.keys()
    assert {name for name in ours if ours[name] != theirs[name]} == {f"blk.{n}.attn_v.weight" for n in range(6)}
    with load_embedder(paths[0]) as our_model, load_embedder(paths[1]) as their_model:
        assert our_model.embed(CODE) @ their_model.embed(CODE) > 0.999


@pytest.mark.parametrize("family", convert_checkpoints.OURS)
def test_our_conversion_has_llama_cpps_tensors_and_logits(folder, own_cache_folder, family):
    paths = find_gguf(with_tokenizer(folder / family)), folder / f"{family}.gguf"
    ours, theirs = map(tensors_of, paths)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name] != theirs[name]] == []
    with np.load(folder / f"{family}.npz") as saved:
        tokens, expected = saved["tokens"].tolist(), saved["logits"]
    found = logits_of(paths[0], tokens)
    assert np.array_equal(found, logits_of(paths[1], tokens))
    assert np.median(np.abs(found - expected)) < 0.05 * expected.std()


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_a_real_tokenizer_gives_the_tokens_of_transformers(name):
    text = PROBE_TEXT + CODE
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    assert open_tokenizer(name).encode(text) == reference.encode(text, add_special_tokens=False)


@pytest.fixture
def published(folder, own_cache_folder, tmp_path, monkeypatch):
    """Takes a checkpoint, and makes it that of any name on Hugging Face."""

    def publish(checkpoint):
        monkeypatch.setenv("LLAMA_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.HfApi.list_repo_files", lambda *_: ["config.json"])
        monkeypatch.setattr("huggingface_hub.HfApi.snapshot_download", lambda *_, **__: checkpoint)

    return publish


def test_a_quantisation_after_a_name_is_made_once_and_leaves_nothing_else(folder, published, own_cache_folder):
    published(with_tokenizer(folder / "Granite's experts"))
    path = find_gguf("some/model:q4_0")
    types = {each.name: each.tensor_type.name for each in gguf.GGUFReader(path).tensors}
    assert (types["blk.1.ffn_up_exps.weight"], types["blk.1.ffn_gate_inp.weight"]) == ("Q4_0", "F32")
    with np.load(folder / "Granite's experts.npz") as saved:
        assert np.corrcoef(logits_of(path, saved["tokens"].tolist()).ravel(), saved["logits"].ravel())[0, 1] > 0.9
    made_at = path.stat().st_mtime_ns
    assert find_gguf("some/model:Q4_0").stat().st_mtime_ns == made_at
    assert list((own_cache_folder / "models").iterdir()) == [path]
    assert [model.name for model in stored_models()] == ["some/model:Q4_0"]
    with pytest.raises(EchodraftError, match="only to Q2_K"):
        find_gguf("some/model:IQ1_S")


def test_another_architectures_error_names_its_gguf_repositories_and_downloads_none(folder, published, monkeypatch):
    published(folder / "LFM2")
    asked = []

    def list_models(_, **query):
        asked.append(query["filter"])
        return [SimpleNamespace(id="someone/model-GGUF")]

    monkeypatch.setattr("huggingface_hub.HfApi.list_models", list_models)
    with pytest.raises(EchodraftError, match=r"'lfm2' model.* GGUF files of it in: someone/model-GGUF"):
        find_gguf("some/model")
    assert asked == [["gguf", "base_model:quantized:some/model"]]
