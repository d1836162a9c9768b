"""The architectures that have shown faults. slow/test_all_architectures.py sweeps them all."""

import os
import signal

import numpy as np
import pytest
from architectures import sweep
from helpers import ROOT
from test_schedules import open_model
from tiny_models import write_gguf

from echodraft import EchodraftError

MIXED_UP = {"plamo2", "rwkv6qwen2"}
STATE_NOT_HELD = {"bailingmoe3", "jamba", "kimi-linear"}
EXACT = {"chameleon", "cogvlm", "deepseek2", "falcon-h1", "gemma3n", "gpt-oss", "plamo2", "zaya1", *STATE_NOT_HELD}
REFUSED = {"bert", "llama-embed", "plm"}
OTHERS = {"minimax-m3"}
NAMES = sorted(MIXED_UP | EXACT | REFUSED | OTHERS)


@pytest.fixture(scope="module")
def results():
    return sweep.run_in_new_process(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_an_architecture(results, name):
    result = results[name]
    assert (result.unbuilt, result.faults) == ("", [])
    assert bool(result.refusal) == (name in REFUSED)
    assert result.one_slot == (name in MIXED_UP)
    assert not (name in EXACT and result.fallback_ops)
    assert name not in STATE_NOT_HELD or result.rollback == "Snapshots"
    assert name not in EXACT or result.runs_trees == (result.rollback != "Snapshots")


def test_the_docs_name_what_is_not_exact(results):
    page = (ROOT / "docs" / "exactness.md").read_text("utf-8")
    assert [name for name, result in results.items() if result.fallback_ops and f"`{name}`" not in page] == []


def test_a_model_whose_tokens_see_later_ones_is_refused(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "attention", lambda writer: writer.add_causal_attention(False))
    with pytest.raises(EchodraftError, match="not a causal language model"):
        open_model(path, "own")


def test_the_sweep_reports_a_process_that_dies(monkeypatch):
    def examine(*_):
        yield "a pass"
        os.write(2, b"assertion failed\n")
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(sweep, "examine", examine)
    assert sweep.run_forked("llama").faults == ["a pass: ended with status -9: assertion failed"]


def test_the_sweep_sees_one_wrong_bit_and_short_wrong_pieces():
    long, short = np.split(np.random.default_rng(0).standard_normal((101, 50), np.float32), [100])
    assert sweep.difference([(long, long), (np.nextafter(short, 9), short)], exact=True)
    assert not sweep.difference([(long + 1e-3, long), (short, short)], exact=False)
    assert sweep.difference([(long, long), (-short, short)], exact=False)
