"""`echodraft learn`, the heads that it makes, and loading them."""

import json
import signal
import stat
import subprocess
from contextlib import closing
from unittest.mock import Mock, patch

import numpy as np
import pytest
import safetensors.numpy
import tiny_families as tiny
from architectures.files import write_architecture
from helpers import COMMAND, ROOT, heed_interrupts, wait_until
from scripted import FixedCosts

import echodraft
from echodraft.backends.base import OUTPUT_STATES, Batch, BatchEntry
from echodraft.backends.llama.kernels import Kernels, instruction_set
from echodraft.backends.llama.opening import open_llama
from echodraft.backends.llama.weight_rows import map_token_matrices
from echodraft.config.engine import EngineConfig
from echodraft.drafting.learned.head_file import HeadLabel, HeadWeights, read_head, read_label, write_head
from echodraft.drafting.learned.source import LearnedHead
from echodraft.drafting.lookup import Lookup
from echodraft.drafting.planner import Planner
from echodraft.models.identity import content_identity
from echodraft.tools.learn import answers, network
from echodraft.tools.learn.network import Network, Targets
from echodraft.tools.learn.scoring import Replay

QUICKLY = ("--minutes", 0.05, "-t", 1, "-np", 8, "-c", 384, "--chat-template", "chatml", "--no-general-corpus")
MODELS = {
    "attention": tiny.llama,
    "hybrid": tiny.qwen35,
    "experts": lambda path: write_architecture(path, "granitemoe") or path,
}
pytestmark = pytest.mark.usefixtures("own_cache_folder")


@pytest.fixture
def cheap_rows(monkeypatch):
    """A tiny model's pass takes no longer than a step of its head, so passes are priced as a large model's."""
    monkeypatch.setattr("echodraft.engine.loading.load_costs", lambda *_: FixedCosts(0.02))
    monkeypatch.setattr("echodraft.tools.learn.run.CostModel.restore", lambda *_: FixedCosts(0.02))
    monkeypatch.setattr("echodraft.engine.runtime.save_costs", lambda *_: None)


@pytest.fixture
def always_pays(monkeypatch, cheap_rows):
    monkeypatch.setattr("echodraft.tools.learn.run._LEAST_GAIN", 0)


def random_weights(width=tiny.WIDTH, hidden=32):
    random = np.random.default_rng(0)
    shapes = [(width, 2 * width), (hidden, 2 * width), (hidden, 2 * width), (width, hidden), *[(width,)] * 4]
    arrays = [random.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5) for shape in shapes]
    weights = HeadWeights(*arrays, np.array([0.5], np.float32), np.arange(3, 259, 2, dtype=np.int32))
    return weights._replace(deviation=np.abs(weights.deviation) + 1)


def next_states(weights, inputs):
    gate = inputs @ weights.gate.T
    return (
        inputs @ weights.linear.T
        + weights.bias
        + (gate / (1 + np.exp(-gate)) * (inputs @ weights.up.T)) @ weights.down.T
    )


def opened(path, **settings):
    config = EngineConfig(model=path, n_ctx=256, threads=2, **settings)
    return closing(open_llama(config, Kernels(instruction_set=instruction_set())))


def learned(command, model, *more):
    done = command("learn", "-m", model, *QUICKLY, "--json", *more)
    assert done.exit_code == 0, done.said
    return json.loads(done.stdout)


def head_of(command, model, *more):
    done = command("generate", "-m", model, "-c", 128, "-n", 4, "--chat-template", "chatml", "--json", *more, "Hello")
    assert done.exit_code == 0, done.said
    return json.loads(done.stdout)["head"], done.said


@pytest.mark.parametrize("name", ["attention", "hybrid"])
def test_output_states_are_what_the_output_matrix_is_given(tmp_path, name):
    path = MODELS[name](tmp_path / "model.gguf")
    matrix = map_token_matrices(path, tiny.WIDTH).output.floats()
    with opened(path, slots=3) as backend:
        backend.expose_hidden_states([OUTPUT_STATES])
        entries = [BatchEntry(0, [5] * 9, 1), BatchEntry(1, [6, 7, 8], 0), BatchEntry(2, [9, 10, 11], 3)]
        output = backend.forward(Batch(entries))
        for logits, hidden in zip(output.logits, output.hidden, strict=True):
            assert np.allclose(hidden[OUTPUT_STATES] @ matrix.T, logits, atol=1e-4)


def test_a_step_on_our_kernels_is_the_network_that_was_trained(tmp_path):
    path, weights = tiny.llama(tmp_path / "model.gguf"), random_weights()
    matrices, tokens = map_token_matrices(path, tiny.WIDTH), [5, 9, 200]
    states = np.random.default_rng(1).standard_normal((3, tiny.WIDTH), np.float32)
    expected = next_states(weights, np.hstack([states, weights.normalised(matrices.embeddings.take(tokens).floats())]))
    with opened(path) as backend, closing(LearnedHead(weights, backend.context)) as head:
        found, logits = head.step(list(states), tokens)
    assert np.abs(found - expected).mean() < 0.12 * expected.std()  # its weights are rounded to 4 bits
    listed = matrices.output.take(weights.tokens).floats()
    assert np.allclose(logits, (found * weights.deviation + weights.mean) * 0.5 @ listed.T, atol=1e-4)


def test_a_head_that_was_loaded_on_a_busy_machine_runs_later(tmp_path):
    output = np.arange(100, 180, dtype=np.int32)
    states, top_logits = np.ones((len(output), tiny.WIDTH), np.float16), np.zeros((len(output), 1), np.float32)
    answer = answers.Answer(np.array([1, 2, 3], np.int32), np.zeros(1), output, states, output[:, None], top_logits)
    with opened(tiny.llama(tmp_path / "model.gguf")) as backend:
        with patch("echodraft.drafting.learned.source.time", Mock(perf_counter=iter(range(0, 10**6, 1000)).__next__)):
            head = LearnedHead(random_weights(), backend.context)
        with closing(head):
            assert head.step_seconds == 1000
            head.step = Mock(wraps=head.step)
            Replay(Planner(FixedCosts(0.02), 8), Lookup(), backend.vocabulary_size, 0, 0).score([answer], [head])
    assert head.step.call_count > 1


def test_the_gradients_are_those_of_the_loss(monkeypatch):
    monkeypatch.setattr(network, "_DROPOUT", 0)
    gradients = []
    monkeypatch.setattr(network._Parameter, "update", lambda self, *_: gradients.append(self.gradient.copy()))
    random, weights = np.random.default_rng(0), random_weights(8, 4)
    inputs, states, output, bias = (random.standard_normal(each, np.float32) for each in ((5, 16), (5, 8), (7, 8), 7))
    targets = Targets(states, output, bias, random.integers(0, 7, (5, 3)), random.random((5, 3), np.float32) / 3)

    def loss(changed):
        predicted = next_states(changed, inputs.astype(float))
        logits = predicted @ output.T + bias
        logs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        entropy = -(np.take_along_axis(logs, targets.columns, 1) * targets.probabilities).sum(axis=1).mean()
        return entropy + network._STATE_WEIGHT * np.square(predicted - states).mean()

    Network(weights, random).train(inputs, targets, 0.1)
    names = ("linear", "gate", "up", "down", "bias")
    for name, gradient in zip(names, [*np.split(gradients[0], [8, 12]), *gradients[1:]], strict=True):
        step = 1e-5 * random.standard_normal(gradient.shape)
        up, down = (loss(weights._replace(**{name: getattr(weights, name) + each})) for each in (step, -step))
        assert (gradient * step).sum() == pytest.approx((up - down) / 2, rel=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_head_is_installed_found_by_content_changes_no_bit_and_can_be_removed(tmp_path, command, always_pays, name):
    model = MODELS[name](tmp_path / "model.gguf", **({"mtp": False} if name == "hybrid" else {}))
    head, said = head_of(command, model)
    assert head is None
    assert "`echodraft learn` makes one" in said
    learned(command, model)
    moved = model.rename(tmp_path / "moved.gguf")
    head, said = head_of(command, moved)
    assert head == "learned"
    assert "echodraft learn" not in said
    head, said = head_of(command, moved, "--no-head")
    assert head is None
    assert "echodraft learn" not in said
    prompts = [[5, 6, 7, number] for number in range(10, 14)]
    with echodraft.load(moved, 256, slots=3, general_corpus=False) as engine:
        options = {"temperature": 0.7, "seed": 0, "logprobs": 1, "ignore_eos": True}
        plain, drafted = (
            list(engine.generate_many(prompts, max_tokens=40, draft=on, **options)) for on in (False, True)
        )
    assert [each.logprobs for each in drafted] == [each.logprobs for each in plain]
    assert sum(each.stats.accepted for each in drafted) > 0
    assert "head:model.gguf" in command("models").stdout
    assert command("models", "--remove", "head:model.gguf").exit_code == 0
    assert head_of(command, moved)[0] is None


def test_a_head_learns_what_lookup_cannot_and_a_second_run_has_more_to_learn_from(tmp_path, command, cheap_rows):
    model = tiny.llama(tmp_path / "model.gguf")
    first, second = learned(command, model), learned(command, model)
    assert second["learned_tokens"] > first["learned_tokens"] > 0
    assert second["tokens_a_pass"] > 1.1 * second["tokens_a_pass_without"]
    assert second["path"].endswith(".safetensors")


def test_a_head_that_does_not_pay_is_not_installed(tmp_path, command, cheap_rows, monkeypatch):
    monkeypatch.setattr("echodraft.tools.learn.run.CostModel.restore", lambda *_: FixedCosts(1.0))
    model = tiny.llama(tmp_path / "model.gguf")
    assert "so it is not installed" in command("learn", "-m", model, *QUICKLY).stdout
    assert head_of(command, model)[0] is None


def test_a_replay_pays_for_each_change_of_shape_and_for_no_other():
    output = np.array([*range(10, 20), *range(50, 60), *range(10, 20), *range(60, 70)], np.int32)
    states, top_logits = np.zeros((len(output), 4), np.float16), np.zeros((len(output), 1), np.float32)
    answer = answers.Answer(np.array([1, 2, 3], np.int32), np.zeros(1), output, states, output[:, None], top_logits)

    def score(reshaping):
        costs = FixedCosts(0.05)
        costs.reshaping, costs.last_rows = reshaping, 30
        return Replay(Planner(costs, 8), Lookup(), 100, 0, 0).score([answer], [])

    free, priced = score(0), score(1e-6)
    assert free.passes == priced.passes < free.tokens
    assert 2 <= round((priced.time - free.time) / 1e-6) < free.passes / 2


def test_a_head_from_own_prompts_is_private_and_used_only_when_named(tmp_path, command, always_pays):
    model, prompts = tiny.llama(tmp_path / "model.gguf"), tmp_path / "prompts.jsonl"
    prompts.write_text("\n".join(json.dumps({"prompt": f"Secret number {number}"}) for number in range(12)))
    path = tmp_path / learned(command, model, "-f", prompts)["path"]
    assert {stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)} == {0o600, 0o700}
    assert read_label(path).private
    assert head_of(command, model)[0] is None
    assert head_of(command, model, "-md", path)[0] == "learned"


def test_a_head_written_elsewhere_is_not_installed_and_replaces_only_a_head(tmp_path, command, always_pays):
    model = tiny.llama(tmp_path / "model.gguf")
    learned(command, model, "-o", "head.bin")
    assert head_of(command, model)[0] is None
    assert head_of(command, model, "-md", "head.bin")[0] == "learned"
    before = model.read_bytes()
    assert "is not a learned head" in command("learn", "-m", model, "-o", model).said
    assert model.read_bytes() == before


def test_bad_arguments_are_refused(tmp_path, command):
    (tmp_path / "one.txt").write_text("Only one prompt.")
    model = tiny.qwen35(tmp_path / "model.gguf")
    for arguments, cause in (
        (("--minutes", 0), "above 0"),
        (("--minutes", "nan"), "above 0"),
        (("-f", "one.txt"), "at least two"),
        (("-p", "{text}"), "needs -f"),
        (("-o", "missing/head.safetensors"), "does not exist"),
        ((), "comes with a draft head"),
    ):
        done = command("learn", "-m", model, *arguments)
        assert done.exit_code == 1
        assert cause in done.said


def test_a_damaged_or_foreign_head_gets_one_message(tmp_path, command, always_pays):
    model, other = tiny.llama(tmp_path / "model.gguf"), tiny.gemma4(tmp_path / "other.gguf")
    installed = tmp_path / learned(command, model)["path"]
    whole, named = installed.read_bytes(), tmp_path / "head.safetensors"
    label = HeadLabel(content_identity(model), "model", private=False)
    write_head(tmp_path / "narrow", random_weights(32), label)
    write_head(tmp_path / "nan", random_weights()._replace(bias=np.full(tiny.WIDTH, np.nan, np.float32)), label)
    for content, target, cause in (
        (whole, other, "was learned for model.gguf"),
        (whole[: len(whole) // 2], model, "is damaged"),
        (b"", model, "is damaged"),
        (whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], model, "checksum"),
        (safetensors.numpy.save({"weight": np.ones(3)}), model, "not a draft head"),
        (whole.replace(b'"echodraft.head":"1"', b'"echodraft.head":"2"'), model, "a later echodraft"),
        ((tmp_path / "narrow").read_bytes(), model, "does not have the shape"),
        ((tmp_path / "nan").read_bytes(), model, "not numbers"),
    ):
        named.write_bytes(content)
        done = command("generate", "-m", target, "-md", named, "-c", 128, "Hello")
        assert done.exit_code == 1
        assert cause in done.said
    named.write_bytes(whole)
    assert "own kernels" in command("generate", "-m", model, "-md", named, "--kernels", "stock", "Hello").said
    installed.write_bytes(whole[:1000])
    head, said = head_of(command, model)
    assert head is None
    assert said.count("is damaged") == 1


def test_an_interrupted_run_goes_on_and_two_cannot_run_at_once(tmp_path, command, always_pays, own_cache_folder):
    model = tiny.llama(tmp_path / "model.gguf")
    arguments = [*COMMAND, "learn", "-m", model, *QUICKLY, "--minutes", 10]
    with subprocess.Popen(
        list(map(str, arguments)), stderr=subprocess.PIPE, text=True, preexec_fn=heed_interrupts
    ) as process:
        try:
            wait_until(lambda: len(list(own_cache_folder.glob("heads/*/answer-*"))) > 3)
            assert "Another `echodraft learn`" in command("learn", "-m", model, *QUICKLY).said
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    kept = {path: path.read_bytes() for path in own_cache_folder.glob("heads/*/answer-*")}
    (clock,) = own_cache_folder.glob("heads/*/clock.json")
    minutes = json.loads(clock.read_text())["spent"] / 60 + 0.05
    done = command("learn", "-m", model, *QUICKLY, "--minutes", minutes)
    assert "Going on from minute" in done.said
    assert "every load of this model will use it" in done.stdout
    assert {path: path.read_bytes() for path in kept} == kept
    assert not clock.exists()


def test_the_oldest_answers_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "MOST_BYTES", 30_000)
    for number in range(20):
        if number in (0, 18):  # a second run counts what the first one left
            folder = answers.AnswerFolder(tmp_path)
        answer = answers.Answer(*[np.full(1000, number, np.uint8)] * 6)
        folder.add(number, answer, held_out=number == 0, was_cut=False)
    assert [answer.output[0] for answer in folder.read(held_out=False)] == [16, 17, 18, 19]
    assert (folder.next_number(), folder.has_whole_held_out(0)) == (20, True)


def test_a_head_of_format_1_opens():
    weights = read_head(ROOT / "tests/fixtures/head-1.safetensors")
    for found, expected in zip(weights, random_weights(8, 4), strict=True):
        assert np.allclose(found, expected, atol=1e-3)
