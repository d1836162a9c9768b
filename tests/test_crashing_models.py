"""A file or a setting on which llama.cpp would end the process gives an error. Each case has a process of its own."""

import subprocess
import sys

import pytest
import tiny_families as tiny
from helpers import refusal, run
from tiny_models import write_gguf

from echodraft.backends.llama.trial import run_apart
from echodraft.config.engine import EngineConfig
from echodraft.engine.trial_load import try_model

pytestmark = pytest.mark.usefixtures("own_cache_folder")
GENERATE = ("generate", "-p", "Hi", "-n", 2, "-c", 64, "-t", 1, "--no-general-corpus")


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("llama.block_count=int:9999", "LLAMA_MAX_LAYERS"),  # as the file is read
        ("llama.rope.scaling.type=str:cubic", "rope_scaling_type"),
        ("llama.attention.layer_norm_rms_epsilon=float:-1", "eps"),  # only in a pass
    ],
)
def test_an_override_that_fails_an_assertion_is_named(tmp_path, override, cause):
    said = refusal(*GENERATE, "-m", tiny.llama(tmp_path / "model.gguf"), "--override-kv", override)
    assert cause in said
    assert "It runs without override_kv (--override-kv)" in said


def test_a_file_that_fails_an_assertion_is_refused_as_the_model_and_as_a_draft_model(tmp_path):
    good, bad = tiny.llama(tmp_path / "good.gguf"), tiny.llama(tmp_path / "bad.gguf", {"expert_used_count": 2})
    for models in (("-m", bad), ("-m", good, "-md", bad)):
        said = refusal(*GENERATE, *models)
        assert f"crashes on {bad}" in said
        assert "damaged" in said


def test_two_mtp_layers_are_an_error_that_names_the_way_out(tmp_path):
    path = tiny.qwen35(tmp_path / "model.gguf", mtp=2)
    said = refusal(*GENERATE, "-m", path)
    assert "single MTP block" in said
    assert "--no-head" in said
    assert run(*GENERATE, "-m", path, "--no-head").returncode == 0


def test_a_vocabulary_that_fails_an_assertion_is_refused_where_only_that_is_read(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "attention", added=["twice", "twice"])
    (tmp_path / "text.txt").write_text("Some text.")
    assert "crashes on" in refusal("replay", "-m", path, "-f", tmp_path / "text.txt")


def test_a_program_catches_the_error_and_no_file_of_its_folder_is_imported(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/pickle.py").write_text("raise SystemExit")
    (tmp_path / "program.py").write_text(
        "import sys, echodraft\n"
        "try:\n"
        "    echodraft.load(sys.argv[1], override_kv={'llama.block_count': 0})\n"
        "except echodraft.EchodraftError as error:\n"
        "    print(error)\n"
    )
    command = [sys.executable, tmp_path / "program.py", tiny.llama(tmp_path / "model.gguf")]
    assert "crashes on" in subprocess.check_output(command, cwd=tmp_path / "work", text=True)


def test_a_model_is_tried_again_only_when_something_has_changed(tmp_path, monkeypatch):
    outcomes = []

    def recording(job):
        outcomes.append(run_apart(job))
        return outcomes[-1]

    monkeypatch.setattr("echodraft.backends.llama.trial.run_apart", recording)
    path = tiny.llama(tmp_path / "model.gguf")
    try_model(path, EngineConfig(), True)
    try_model(path, EngineConfig(n_ctx=99, threads=2), True)
    assert len(outcomes) == 1
    try_model(path, EngineConfig(override_kv={"general.name": "other"}), True)
    try_model(tiny.llama(path, {"rope.freq_base": 500.0}), EngineConfig(), True)
    assert [outcome.passed for outcome in outcomes] == [True] * 3
