"""Finding and converting models."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from helpers import CODE, EDIT_CHAT, SMALL_MODEL, refusal, run
from huggingface_hub import hf_hub_download

from echodraft import EchodraftError
from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.llama.opening import open_llama
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.chat.templates.chat_template import ChatTemplate
from echodraft.config.engine import EngineConfig
from echodraft.models.finding import _choose_gguf, find_gguf
from echodraft.models.tokenizer import PROBE_TEXT


def logits_of(path, reference, tokens):
    ours = open_llama(EngineConfig(model=path, n_ctx=512, threads=1))
    with torch.inference_mode():
        theirs = reference(torch.tensor([tokens])).logits[0].numpy()
    return ours.forward(Batch([BatchEntry(0, tokens, len(tokens))])).logits[0].copy(), theirs


def test_the_conversion_matches_transformers(model, tokenizer):
    # Not AutoTokenizer, which builds a GPT-2 tokenizer anew and loses the way that tokenizer.json splits digits.
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(SMALL_MODEL)
    assert tokenizer.encode(PROBE_TEXT + CODE) == reference.encode(PROBE_TEXT + CODE)
    tokens = ChatTemplate(tokenizer).encode(EDIT_CHAT)
    assert tokens == reference.apply_chat_template(EDIT_CHAT, add_generation_prompt=True)["input_ids"]
    weights = transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    ours, theirs = (torch.tensor(logits).log_softmax(-1) for logits in logits_of(model, weights, tokens))
    assert (theirs.exp() * (theirs - ours)).sum(-1).mean() < 0.02
    assert (ours.argmax(-1) == theirs.argmax(-1)).float().mean() > 0.9


def test_both_back_ends_see_one_tokenizer(model, tokenizer):
    other = open_tokenizer(SMALL_MODEL, "transformers")
    assert other.fingerprint == tokenizer.fingerprint
    assert list(other.pieces) == list(tokenizer.pieces)
    for control in (False, True):
        assert other.encode("a<|im_end|>", control=control) == tokenizer.encode("a<|im_end|>", control=control)


@pytest.fixture
def folder(tmp_path, own_cache_folder):
    """A tiny model with what SmolLM2 lacks: SentencePiece, biases, shards, its own head and Llama 3's RoPE."""
    words = tokenizers.SentencePieceBPETokenizer()
    words.train_from_iterator(
        [CODE], 200, special_tokens=["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256))]
    )
    description = json.loads(words.to_str())
    description["model"]["byte_fallback"] = True
    description["added_tokens"] = description["added_tokens"][:3]
    rope = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    config = transformers.LlamaConfig(
        vocab_size=len(description["model"]["vocab"]) + 5,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_bias=True,
        initializer_range=0.15,
        rope_parameters={"rope_type": "llama3", "rope_theta": 1e4, **rope},
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "tiny", max_shard_size="100KB")
    (tmp_path / "tiny/tokenizer.json").write_text(json.dumps(description))
    return tmp_path / "tiny"


def test_a_folder_is_converted_once_and_without_torch(folder):
    code = "import sys, echodraft.models.finding as m; m.find_gguf(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, folder], check=True)
    converted_at = (path := find_gguf(folder)).stat().st_mtime_ns
    assert find_gguf(folder).stat().st_mtime_ns == converted_at
    text = "return total * item.price é"
    assert (
        open_tokenizer(path).encode(text) == tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids
    )
    ours, theirs = logits_of(path, transformers.LlamaForCausalLM.from_pretrained(folder), list(range(100, 200)))
    assert np.abs(ours - theirs).mean() < 0.05 * theirs.std()


def test_other_weights_of_the_same_size_and_time_are_converted_anew(folder):
    shard, first = max(folder.glob("*.safetensors")), find_gguf(folder).read_bytes()
    status, weights = shard.stat(), shard.read_bytes()
    for data in (weights[:-64] + bytes(64), weights):
        shard.write_bytes(data)
        os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert (find_gguf(folder).read_bytes() == first) == (data == weights)


def test_a_failed_conversion_leaves_nothing(folder, own_cache_folder):
    shard = max(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(EchodraftError, match="cut off"):
        find_gguf(folder)
    assert not [path for path in own_cache_folder.rglob("*") if path.is_file()]


def test_the_index_says_which_shards_count(folder):
    places = json.loads((index := folder / "model.safetensors.index.json").read_text())["weight_map"]
    clean, head = find_gguf(folder).read_bytes(), folder / places["lm_head.weight"]
    shutil.copy(head, folder / "model-00001-of-00099.safetensors")
    assert find_gguf(folder).read_bytes() == clean
    head.unlink()
    with pytest.raises(EchodraftError, match=f"has no {head.name}"):
        find_gguf(folder)
    index.unlink()
    (folder / "model-00001-of-00099.safetensors").unlink()
    with pytest.raises(EchodraftError, match="for output is missing"):
        find_gguf(folder)


def test_another_architecture_is_refused(tmp_path, own_cache_folder):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(EchodraftError, match="--backend transformers"):
        find_gguf(tmp_path)


def test_the_tokenizer_alone_needs_no_weights(model, tokenizer, tmp_path, own_cache_folder):
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(hf_hub_download(SMALL_MODEL, name), tmp_path)
    assert open_tokenizer(tmp_path).fingerprint == tokenizer.fingerprint


def test_choosing_a_quantisation():
    files = [
        "m-Q8_0.gguf",
        "m-IQ4_K_M.gguf",
        "mmproj-Q8_0.gguf",
        *(f"big/m-Q4_K_M-0000{n}-of-00002.gguf" for n in (1, 2)),
    ]
    assert _choose_gguf(files, "q8_0", "repo") == files[:1]
    assert _choose_gguf(files, None, "repo") == files[3:]
    with pytest.raises(EchodraftError, match="no Q2_K file"):
        _choose_gguf(files, "Q2_K", "repo")
    with pytest.raises(EchodraftError, match="only 1 of the 2"):
        _choose_gguf(files[:4], None, "repo")


@pytest.mark.parametrize(
    ("files", "quant", "chosen"),
    [
        *(([f"{side}m-Q8_0", "z-Q8_0"], "Q8_0", "z-Q8_0") for side in ("dflash-", "mtp-", "eagle3-", "dspark-")),
        (["imatrix", "m"], None, "m"),
        (["m-Q4_K_M-imat", "m-Q8_0-imat"], None, "m-Q4_K_M-imat"),
        (["m-Q4_0_4_4", "m-Q4_0-imat", "m-Q4_0"], "Q4_0", "m-Q4_0"),
        (["m-imatrix-Q4_K_M", "m-imatrix-Q8_0"], "Q8_0", "m-imatrix-Q8_0"),
        (["m-Q8_0", "m-Q8_0-00001-of-00002", "m-Q8_0-00002-of-00002"], "Q8_0", "m-Q8_0"),
    ],
)
def test_the_model_is_told_from_the_files_beside_it(files, quant, chosen):
    assert _choose_gguf([f"{name}.gguf" for name in files], quant, "repo") == [f"{chosen}.gguf"]


def test_a_cached_quantisation_does_not_become_the_default(tmp_path, monkeypatch, logged):
    (snapshot := tmp_path / "models--some--repo/snapshots/abc").mkdir(parents=True)
    (snapshot / "m-IQ1_S.gguf").touch()
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.HfApi.list_repo_files", lambda *_: ["m-IQ1_S.gguf", "m-Q4_K_M.gguf"])
    monkeypatch.setattr("huggingface_hub.HfApi.snapshot_download", lambda *_, **__: snapshot)
    assert find_gguf("some/repo:IQ1_S").name == "m-IQ1_S.gguf"
    assert find_gguf("some/repo", vocabulary_only=True).name == "m-Q4_K_M.gguf"
    assert "all of it, since the tokenizer is inside" in logged()


def test_downloaded_models_work_offline(model, tmp_path):
    snapshot = Path(tmp_path, "models--some--repo-GGUF/snapshots/abc")
    snapshot.mkdir(parents=True)
    (snapshot / "tiny-Q8_0.gguf").symlink_to(model)
    offline = {"env": os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}}
    for name in (SMALL_MODEL, "some/repo-GGUF:Q8_0"):
        assert run("generate", "-m", name, "-p", "Hi", "-n", 1, "-c", 256, **offline).returncode == 0
    assert "some/other" in refusal("generate", "-m", "some/other", "-p", "Hi", **offline)
