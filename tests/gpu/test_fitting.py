"""A device is given little memory by the margin that --fit-target leaves of it."""

import re
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import pytest
import tiny_families as tiny
from on_device import EXPERTS, FLOATS, answer, device, load, tokens  # noqa: F401

from echodraft import EchodraftError
from echodraft.backends.llama import context as llama_context
from echodraft.backends.llama import model as llama_model
from echodraft.backends.llama.devices import Device
from echodraft.backends.llama.dry_run import DryRun
from echodraft.backends.llama.kernels import gpu_kernels
from echodraft.backends.llama.library import load_model, logged_errors
from echodraft.backends.llama.opening import open_llama
from echodraft.config.engine import EngineConfig
from echodraft.drafting.heads.opening import head_companion, open_head, uses_mtp_layers
from random_models import shapes, standin

MIB = 1 << 20
DENSE = shapes.TransformerShape("llama", 8, 64, 4096, 32, 16, 32, 512, tied=True, types=FLOATS)
MANY_EXPERTS = replace(EXPERTS, layers=6, feed_forward=128, experts=64)


@pytest.fixture
def free(monkeypatch):
    """Sets the MiB that the device has beyond the default margin."""
    return lambda mebibytes: monkeypatch.setattr(Device, "free_bytes", lambda _: int((1024 + mebibytes) * MIB))


@pytest.fixture
def allocated(monkeypatch):
    """A function that returns the MiB that real loads have allocated on a GPU, as llama.cpp logs them."""
    lines = []

    def loading(path, params, log):
        model = load_model(path, params, log)
        lines.extend(() if params.no_alloc else log)
        return model

    @contextmanager
    def logging(dry_log=None):
        with logged_errors(lines if dry_log is None else dry_log) as errors:
            yield errors

    monkeypatch.setattr(llama_model, "load_model", loading)
    monkeypatch.setattr(llama_context, "logged_errors", logging)
    pattern = r" (?!CPU)[A-Za-z]+\d+ +\w+ buffer size = +([\d.]+) MiB"
    return lambda: sum(map(float, re.findall(pattern, "".join(lines))))


def placement(engine):
    return engine._runtime.decoder.backend.context.config.engine


@pytest.mark.parametrize(
    ("write", "settings"),
    [
        (lambda path: shapes.write_model(path, DENSE), {}),
        (lambda path: shapes.write_model(path, DENSE), {"gpu_layers": 4}),
        (lambda path: shapes.write_model(path, replace(DENSE, architecture="gemma3", window=64)), {"slots": 2}),
        (lambda path: shapes.write_model(path, MANY_EXPERTS), {"n_cpu_moe": 4}),
        (lambda path: standin.write(path, standin.Shape(4, 256, 256, 1, 1, 16, 50_000)), {}),
        (lambda path: standin.write(path, standin.Shape(4, 256, 256, 1, 1, 16, 50_000)), {"head": False}),
    ],
)
def test_a_dry_run_counts_what_a_load_allocates(tmp_path, allocated, write, settings):
    config = EngineConfig(model=write(tmp_path / "model.gguf"), n_ctx=2048, threads=1, **settings)
    mtp = uses_mtp_layers(config.model, config.head)
    with closing(DryRun(config, mtp, [partial(head_companion, config.head)])) as dry:
        counted = dry.bytes_needed(2048, snapshots=3)[dry.model.devices[0].name] / MIB
    with closing(open_llama(config, gpu_kernels(config), mtp=mtp, snapshots=3)) as backend:
        open_head(backend, config.head)
    assert counted == pytest.approx(allocated(), rel=0.02)


def test_the_context_is_cut_first_and_to_what_fits(tmp_path, free, allocated):
    free(200)
    with load(shapes.write_model(tmp_path / "model.gguf", DENSE), n_ctx=None, exact=False) as engine:
        assert engine.n_ctx > 4096 and placement(engine).gpu_layers is None
        assert 190 < allocated() <= 200


def test_layers_go_to_the_cpu_when_the_shortest_context_does_not_fit(tmp_path, free, allocated, logged):
    free(35)
    with load(shapes.write_model(tmp_path / "model.gguf", DENSE), n_ctx=None, fit_ctx=512, ubatch_size=64) as engine:
        assert engine.n_ctx == 512 and 1 < placement(engine).gpu_layers < 9
        assert 29 < allocated() <= 35
        assert len(answer(engine, tokens(9), 3).tokens) == 3
    assert "so it runs as with -c 512 -ngl" in logged()


def test_experts_go_to_the_cpu_before_layers_do(tmp_path, free, allocated):
    free(30)
    with load(shapes.write_model(tmp_path / "model.gguf", MANY_EXPERTS), ubatch_size=64) as engine:
        assert placement(engine).gpu_layers is None and 0 < placement(engine).n_cpu_moe < 6
        assert 22 < allocated() <= 30
        assert len(answer(engine, tokens(9), 3).tokens) == 3


def test_a_draft_model_is_counted(tmp_path, free, allocated):
    free(300)
    path = shapes.write_model(tmp_path / "model.gguf", DENSE)
    load(path, n_ctx=None, draft_model=path, exact=False).close()
    assert 280 < allocated() <= 300


def test_a_device_with_no_room_is_left_alone(tmp_path, allocated, logged):
    with load(tiny.llama(tmp_path / "model.gguf"), fit_target=10**7) as engine:
        assert len(answer(engine, tokens(9), 3).tokens) == 3
    assert not allocated() and "so it runs on the CPU" in logged()


@pytest.mark.parametrize("settings", [{"gpu_layers": "all"}, {"fit": "off"}])
def test_what_the_user_has_set_is_left_alone(tmp_path, free, allocated, settings):
    free(10)
    load(shapes.write_model(tmp_path / "model.gguf", DENSE), exact=False, **settings).close()
    assert allocated() > 35


@pytest.mark.parametrize("op_offload", [True, False])
def test_experts_on_the_cpu_run_on_our_kernels_from_one_copy(tmp_path, op_offload):
    path = shapes.write_model(tmp_path / "model.gguf", EXPERTS)
    with load(path, cpu_moe=True, op_offload=op_offload) as engine:
        context = engine._runtime.decoder.backend.context
        context.hook.start_timing()
        answer(engine, tokens(2), 2)
        assert any("ffn_down_exps" in ops and not ops.startswith("ggml") for ops, *_ in context.hook.stop_timing())
        assert (context.config.weights is None) == op_offload


def test_weights_that_cannot_be_allocated_are_not_called_damaged(tmp_path, monkeypatch):
    def failing(*_):
        errors.append("llama_model_load: error loading model: unable to allocate CUDA0 buffer")

    errors = []
    monkeypatch.setattr("echodraft.backends.llama.library.logged_errors", contextmanager(lambda _: (yield errors)))
    monkeypatch.setattr("echodraft.backends.llama.api.llama_model_load_from_file", failing)
    with pytest.raises(EchodraftError, match="does not fit the free memory of CUDA0"):
        load_model(tiny.llama(tmp_path / "model.gguf"), None)


def test_an_engine_that_is_not_closed_is_freed_before_python_exits(tmp_path):
    program = """
import sys, echodraft
from echodraft.backends.llama import api
free = api.llama_free
engine = echodraft.load(sys.argv[1], 64, exact=False, general_corpus=False)
api.llama_free = lambda context: (print("freed"), free(context))
stream = engine.stream([5, 6], max_tokens=50, ignore_eos=True)
next(stream)
"""
    path = tiny.llama(tmp_path / "model.gguf")
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "freed\n", "")
