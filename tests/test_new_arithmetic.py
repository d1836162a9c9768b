"""What users saved with a release still opens after our kernels have come to round differently, and they are told."""

import json
import shutil

import pytest
from helpers import ROOT
from test_prompt_files import clock, headers, idle  # noqa: F401 (clock is a fixture)
from tiny_models import write_gguf

import echodraft
from echodraft.backends.llama import api, format_1_identities, kernels, state_identity
from echodraft.backends.llama import setup as identities

VERIFY = ("verify", "-m", "tiny.gguf", "-c", 64, "-t", 1, "--no-general-corpus")


@pytest.fixture
def next_release(monkeypatch):
    def upgrade():
        raised = kernels.ARITHMETIC + 1
        for module in (kernels, identities, state_identity):
            monkeypatch.setattr(module, "ARITHMETIC", raised)

    return upgrade


def load(model, **options):
    engine = echodraft.load(model, 256, threads=1, general_corpus=False, **options)
    engine._runtime.decoder.planner.costs.seconds = lambda rows, context: 0.01 * rows  # or reading beats copying
    return engine


@pytest.mark.parametrize("more", [{}, {"flash_attn": "on"}, {"flash_attn": "off"}], ids=str)
@pytest.mark.parametrize(("kind", "chosen"), [("attention", "stock"), ("hybrid", "auto")])
def test_a_released_prompt_file_is_read_again(tmp_path, monkeypatch, clock, logged, next_release, kind, chosen, more):  # noqa: F811
    # The release that wrote the files saw this processor, and ignored -fa.
    monkeypatch.setattr(api, "llama_print_system_info", lambda: b"any processor")
    monkeypatch.setenv("ECHODRAFT_ISA", "scalar")
    next_release()
    model, folder = write_gguf(tmp_path / "tiny.gguf", kind), tmp_path / "kept"
    folder.mkdir()
    shutil.copy(ROOT / f"tests/fixtures/prompt-1-arithmetic-3-{kind}.prompt", folder / f"{'0' * 24}.prompt")
    (before,) = headers(folder)
    with load(model, kernels=chosen, cache_dir=folder, **more) as engine:
        assert "1 saved prompts" in logged()
        engine._runtime.scheduler.close()
        engine._runtime.decoder.backend.restore = None
        idle(engine._runtime.scheduler.housekeeper, clock, 100)
    (after,) = headers(folder)
    assert after["tokens"] == before["tokens"]
    assert after["identity"] != before["identity"]
    with load(model, kernels=chosen, cache_dir=folder, **more) as warm:
        assert warm.generate([*before["tokens"], 5, 6], 2).stats.cached_tokens == len(before["tokens"])


def test_todays_prompt_file_will_be_read_again_and_another_models_will_not(tmp_path, logged, next_release):
    model, folder = write_gguf(tmp_path / "tiny.gguf", "attention"), tmp_path / "kept"
    with load(model, cache_dir=folder) as engine:
        engine.generate(list(range(3, 43)), 2)
    next_release()
    with load(write_gguf(tmp_path / "other.gguf", "sliding"), cache_dir=folder):
        assert "Ignoring 1 saved prompts" in logged()
    with load(model, cache_dir=folder):
        assert f"1 saved prompts in {folder} will be prefilled again" in logged()


@pytest.fixture
def saved(command, tmp_path):
    """A reference of today's, with three outputs."""
    write_gguf(tmp_path / "tiny.gguf", "attention")
    rows = [{"prompt": "Hello"}, {"prompt": "Good morning"}, {"prompt": "Bye"}]
    (tmp_path / "prompts.json").write_text(json.dumps(rows))
    assert command(*VERIFY, "-f", "prompts.json", "-n", 8, "--save", "saved.json").exit_code == 0
    return tmp_path / "saved.json"


def change_two_outputs(path):
    reference = json.loads(path.read_text())
    reference["cases"][0]["tokens"][3] += 1
    del reference["cases"][2]["tokens"][5:]
    path.write_text(json.dumps(reference))


def test_a_reference_is_private(saved):
    assert saved.stat().st_mode & 0o777 == 0o600


def test_changed_outputs_fail_under_the_same_arithmetic_and_give_status_4_under_another(command, saved, next_release):
    change_two_outputs(saved)
    done = command(*VERIFY, "--check", saved)
    assert (done.exit_code, done.stdout.splitlines()[-1]) == (1, "FAILED.")
    next_release()
    done = command(*VERIFY, "--check", saved)
    assert done.exit_code == 4
    assert "2 of 3 outputs changed" in done.stdout
    assert "Passed" not in done.stdout
    done = command(*VERIFY, "--check", saved, "--json", "--save", "new.json")
    found = json.loads(done.stdout)
    assert (done.exit_code, found["passed"], found["changed_from_reference"], found["excused"]) == (4, False, 2, 2)
    assert command(*VERIFY, "--check", "new.json").exit_code == 0


def test_a_new_arithmetic_that_changes_no_output_passes(command, saved, next_release):
    next_release()
    done = command(*VERIFY, "--check", saved)
    assert (done.exit_code, done.stdout.splitlines()[-1]) == (0, "Passed.")


def test_a_new_arithmetic_does_not_explain_a_change_under_llama_cpps_kernels(command, saved, next_release):
    assert command(*VERIFY, "--kernels", "stock", "-f", "prompts.json", "-n", 8, "--save", saved).exit_code == 0
    change_two_outputs(saved)
    next_release()
    assert command(*VERIFY, "--check", saved).exit_code == 1


def test_a_reference_of_format_2_that_is_saved_again_keeps_its_order_of_samplers(command, saved, next_release):
    reference = json.loads(saved.read_text()) | {"echodraft_reference": 2, "temperature": 3.0}
    for case in reference["cases"]:
        case["options"] = {"min_p": 0.5}
    saved.write_text(json.dumps(reference))
    next_release()
    assert command(*VERIFY, "--check", saved, "--save", "new.json").exit_code == 4
    assert command(*VERIFY, "--check", "new.json").exit_code == 0


@pytest.mark.parametrize(("old", "new", "cause"), [('"seed":0', '"seed":"0"', "seed: "), ("}]", "},]", "valid JSON")])
def test_a_damaged_reference_is_refused_with_the_cause(command, saved, old, new, cause):
    saved.write_text(saved.read_text().replace(old, new))
    done = command(*VERIFY, "--check", saved)
    assert (done.exit_code, cause in done.said) == (1, True)


def test_a_released_reference_is_checked_after_the_change(command, tmp_path, next_release):
    write_gguf(tmp_path / "tiny.gguf", "attention")
    next_release()
    done = command(*VERIFY, "--check", ROOT / "tests/fixtures/reference-3-arithmetic-3.json", "--json")
    outputs = [result["tokens"] for result in json.loads(done.stdout)["results"]]
    assert (done.exit_code, outputs) == (0, [[227, 34, 111, 111, 111, 118, 6, 205], [174, 162, 25, 25]])


@pytest.mark.parametrize("released", [False, True])
def test_a_prompt_file_of_another_build_of_llama_cpp_is_read_again(tmp_path, monkeypatch, logged, released):
    model, folder = write_gguf(tmp_path / "tiny.gguf", "attention"), tmp_path / "kept"
    if released:  # the fixture names an invented processor, which stands for one of the known builds here
        folder.mkdir()
        shutil.copy(ROOT / "tests/fixtures/prompt-1-arithmetic-3-attention.prompt", folder / f"{'0' * 24}.prompt")
        monkeypatch.setattr(format_1_identities, "_builds", lambda: {b"any processor"})
    else:
        with load(model, cache_dir=folder) as engine:
            engine.generate(list(range(3, 43)), 2)
    monkeypatch.setattr(api, "llama_print_system_info", lambda: b"CUDA : ARCHS = 900 | CPU : AVX2 = 1 | ")
    with load(model, cache_dir=folder):
        assert f"1 saved prompts in {folder} will be prefilled again" in logged()


def test_the_portable_wheels_build_is_known_on_any_machine(monkeypatch):
    monkeypatch.setattr(api, "llama_print_system_info", lambda: b"another")
    portable = "SSE3 = 1 | SSSE3 = 1 | AVX = 1 | AVX2 = 1 | F16C = 1 | FMA = 1 | BMI2 = 1 | LLAMAFILE = 1 | OPENMP = 1"
    assert f"CPU : {portable} | REPACK = 1 | ".encode() in format_1_identities._builds()
