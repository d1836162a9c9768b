"""Whatever happens to the slots, each row's logits are those of a cold run with one slot.

SCHEDULE_SECONDS=3600 goes on with new seeds for that much processor time in all.
"""

import os
import random
import time
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import pytest
import tiny_families as tiny
from tiny_models import write_gguf

from echodraft.backends.base import Batch, BatchEntry, NoRoom
from echodraft.backends.llama.kernels import Kernels, instruction_set
from echodraft.backends.llama.opening import open_llama
from echodraft.chat.completion import steps_of
from echodraft.chat.request import ChatRequest
from echodraft.config.engine import EngineConfig
from echodraft.engine.loading import load_runtime

MODELS = {
    "attention": tiny.llama,
    "sliding": tiny.gemma4,
    "delta rule": tiny.qwen35,
    "convolution": lambda path: write_gguf(path, "hybrid"),
    "convolution and window": tiny.lfm2,
    "Mamba-2": tiny.mamba2,
    "Mamba": lambda path: write_gguf(path, "recurrent"),
}
KERNELS = ("own", "stock")
SECONDS = float(os.environ.get("SCHEDULE_SECONDS", 0)) / len(MODELS) / len(KERNELS)
N_CTX, STEPS = 512, 60
LAST_SEEDS = {"convolution and window": 8}  # that one loses a window's oldest cells, if llama.cpp splits the batch


def open_model(path, kernels, slots=1, max_rows=256, threads=1, **settings):
    chosen = Kernels(instruction_set=instruction_set() if kernels == "own" else None, **settings)
    return closing(
        open_llama(
            EngineConfig(model=path, n_ctx=N_CTX, threads=threads, slots=slots), kernels=chosen, max_rows=max_rows
        )
    )


def path_to(entry, row):
    if entry.parents is None:
        return list(range(row + 1))
    return [] if row < 0 else [*path_to(entry, entry.parents[row]), row]


class Checked:
    """A back end whose every row of logits is compared with that of a cold run."""

    def __init__(self, backend, cold):
        self.backend, self.cold, self.rows, self.trees = backend, cold, 0, 0
        self.starts = {}
        self.held = [[] for _ in range(backend.slots)]

    def forward(self, entries):
        for entry, found in zip(entries, self.backend.forward(Batch(entries)).logits, strict=True):
            before, first_output = self.held[entry.slot], len(entry.tokens) - entry.outputs
            self.held[entry.slot] = [*before, *entry.tokens]
            self.starts[entry.slot] = len(before)
            leaves = set(range(len(entry.tokens))) - set(entry.parents or range(len(entry.tokens) - 1))
            for path in (path_to(entry, leaf) for leaf in leaves if entry.outputs):
                outputs = [row - first_output for row in path if row >= first_output]
                self._compare([*before, *(entry.tokens[row] for row in path)], found[outputs])
            self.trees += not entry.is_chain

    def _compare(self, tokens, found):
        self.cold.truncate(0, 0)
        for start in range(0, known := len(tokens) - len(found), 256):
            self.cold.forward(Batch([BatchEntry(0, tokens[start : min(start + 256, known)], 0)]))
        (expected,) = self.cold.forward(Batch([BatchEntry(0, tokens[known:], len(found), 0)])).logits
        assert np.abs(found - expected).max() <= (0 if self.backend.exact else 0.03 * expected.std())
        self.rows += len(found)

    def truncate(self, slot, length):
        del self.held[slot][self.backend.truncate(slot, length) :]
        assert len(self.held[slot]) <= length
        return len(self.held[slot])

    def accept(self, slot, rows):
        held, start = self.held[slot], self.starts[slot]
        held[start:] = [held[start + row] for row in rows]
        del held[self.backend.accept(slot, rows) :]
        return len(self.held[slot])

    def restore(self, slot, tokens, state):
        self.held[slot] = tokens[: self.backend.restore(slot, state)]
        return len(self.held[slot])


@dataclass
class Schedule:
    model: Checked
    choose: random.Random
    saved: list = field(default_factory=list)  # tokens, and their state

    def step(self):
        steps = self.run_pass, self.cut, self.save, self.restore
        self.choose.choices(steps, (12, 1, 2, 2))[0](self.choose.randrange(self.model.backend.slots))

    def run_pass(self, surely):
        backend, choose, entries = self.model.backend, self.choose, []
        for slot in (each for each in range(backend.slots) if each == surely or choose.random() < 0.7):
            if len(self.model.held[slot]) > N_CTX - 2:
                self.model.truncate(slot, 0)
            room = min(backend.max_rows - sum(len(each.tokens) for each in entries), N_CTX - len(self.model.held[slot]))
            known = min(choose.choice([1, 1, 1, 1, 2, 9, 60, 200]), room)
            drafted = min(choose.choice([0, 1, 2, 3, 7, 20]) * (known < 3), room - known, backend.max_draft)
            if known:
                outputs = drafted + 1 if known < 3 else choose.randrange(2)
                parents = None
                if 2 <= drafted <= backend.max_tree_rows - known and choose.random() < 0.6:
                    branching = [
                        choose.randint(max(known - 1, row - 4), row - 1) for row in range(known, known + drafted)
                    ]
                    parents = [*range(-1, known - 1), *branching]
                tokens = choose.choices(range(3, 259), k=known + drafted)
                entries.append(BatchEntry(slot, tokens, outputs, parents=parents))
        before = list(map(len, self.model.held))
        try:
            self.model.forward(entries)
        except NoRoom:
            for entry in entries:
                self.model.truncate(entry.slot, before[entry.slot])
            return
        for entry in entries:
            path = path_to(entry, len(entry.tokens) - 1 - choose.randint(0, entry.drafted))
            kept = self.model.accept(entry.slot, path)
            if backend.exact and backend.rewinds and not self._may_lose_its_window(entries):
                assert kept == before[entry.slot] + len(path)

    def _may_lose_its_window(self, entries):
        return self.model.backend.context.model.window and len(entries) > 1

    def cut(self, slot):
        self.model.truncate(slot, self.choose.randint(0, len(self.model.held[slot])))

    def save(self, slot):
        if tokens := list(self.model.held[slot]):
            self.saved.append((slot, tokens, self.model.backend.save(slot, checkpoint=self.choose.random() < 0.5)))

    def restore(self, slot):
        if self.saved:
            source, tokens, state = self.choose.choice(self.saved[-4:])
            if not state.checkpoint:
                assert self.model.restore(slot, tokens, state) == len(tokens)
            elif self.model.held[source][: len(tokens)] == tokens:
                self.model.restore(source, tokens, state)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", MODELS)
def test_random_schedules(tmp_path, name, kernels):
    path, deadline, rows = MODELS[name](tmp_path / "model.gguf"), time.process_time() + SECONDS, 0
    trees = 0
    with open_model(path, kernels) as cold:
        assert cold.exact == (kernels == "own")
        for seed in count():
            choose = random.Random(seed)
            print(f"seed {seed}")
            settings = {"slots": 1 + (seed + 2) % 4, "max_rows": choose.choice([24, 64, 256])}
            with open_model(path, kernels, **settings, shared_kv=choose.random() < 0.8) as backend:
                assert backend.slots == settings["slots"]
                schedule = Schedule(Checked(backend, cold), choose)
                for _ in range(STEPS):
                    schedule.step()
            rows += schedule.model.rows
            trees += schedule.model.trees
            if seed >= LAST_SEEDS.get(name, 2) and time.process_time() > deadline:
                break
    assert rows > 200
    assert (trees > 10) == (kernels == "own" and name != "Mamba")  # llama.cpp holds that one's state


@pytest.mark.parametrize("name", [name for name in MODELS if name != "Mamba"])
def test_every_path_of_a_tree_is_accepted_in_turn(tmp_path, name):
    path, choose = MODELS[name](tmp_path / "model.gguf"), random.Random(0)
    with open_model(path, "own", threads=2) as backend, open_model(path, "own") as cold:
        parents = [-1, 0, 0, 1, 2, 0, 4, 3, 4, 8, 6, 1][: backend.max_tree_rows]
        model = Checked(backend, cold)
        model.forward([BatchEntry(0, choose.choices(range(3, 259), k=220), 0)])  # the trees will cross 256 cells
        for row in range(len(parents)):
            tree = BatchEntry(0, choose.choices(range(3, 259), k=len(parents)), len(parents), parents=parents)
            before = len(model.held[0])
            model.forward([tree])
            assert model.accept(0, path_to(tree, row)) == before + len(path_to(tree, row))
        model.forward([BatchEntry(0, [7], 1)])


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", ["convolution", "delta rule"])
def test_a_rollback_in_a_pass_of_three_uneven_slots(tmp_path, name, kernels):
    path = MODELS[name](tmp_path / "model.gguf")
    with open_model(path, kernels, slots=3) as backend, open_model(path, kernels) as cold:
        model = Checked(backend, cold)
        model.forward([BatchEntry(2, [5], 1)])
        model.forward([BatchEntry(0, [6], 1), BatchEntry(1, [7, 8, 9], 3)])
        assert model.truncate(1, 2) == 2 or kernels == "stock"
        model.forward([BatchEntry(0, [10, 11, 12], 3), BatchEntry(1, [13], 1), BatchEntry(2, [14], 1)])
        assert model.truncate(0, 2) == 2 or kernels == "stock"
        model.forward([BatchEntry(0, [15], 1)])


@pytest.mark.parametrize("kernels", KERNELS)
def test_another_slots_prompt_does_not_take_the_window_that_a_rejection_needs(tmp_path, kernels):
    path, tokens = tiny.lfm2(tmp_path / "model.gguf"), random.Random(0).choices(range(3, 259), k=600)
    with open_model(path, kernels, slots=2) as backend, open_model(path, kernels) as cold:
        model = Checked(backend, cold)
        for entry in (BatchEntry(0, tokens[:60], 1), BatchEntry(1, tokens[:150], 0), BatchEntry(1, tokens[150:300], 0)):
            model.forward([entry])
        model.forward([BatchEntry(0, tokens[60:68], 8), BatchEntry(1, tokens[400:600], 0)])
        assert model.truncate(0, 61) == 61 or kernels == "stock"
        model.forward([BatchEntry(0, [9], 1)])


@pytest.mark.parametrize("name", ["attention", "sliding", "delta rule"])
def test_random_requests_leave_the_prompt_cache_whole(tmp_path, name):
    """Requests of two owners and every policy start, are cancelled and displace each other, in little RAM."""
    path, choose = MODELS[name](tmp_path / "model.gguf"), random.Random(0)
    config = EngineConfig(model=path, n_ctx=N_CTX, threads=1, slots=2, general_corpus=False, cache_ram=1)
    texts, running, finished = [choose.choices(range(3, 259), k=120)], [], []
    with closing(load_runtime(config.replace(cache_dir=tmp_path / "kept"))) as runtime:
        decoder = runtime.decoder
        decoder.planner.costs.seconds = lambda rows, context: 0.01 * rows  # or prefill would beat copying
        for _ in range(300):
            if len(running) < 2 and choose.random() < 0.5:
                start = choose.choice(texts[-5:])[: choose.choice([50, 110, 400])]
                policy = choose.choice([{}, {}, {}, {"cold": True}, {"one_off": True}])
                request = ChatRequest([*start, *choose.choices(range(3, 259), k=40)], 5, ignores_end=True, **policy)
                running.append(runtime.prompter.prepare(request, runtime.lookup, choose.choice("aab")).generation)
                decoder.admit(running[-1])
            if running:
                decoder.step(running)
            else:
                runtime.scheduler.housekeeper.work()
            for generation in [each for each in running if each.done or choose.random() < 0.05]:
                running.remove(generation)
                decoder.release(generation, finished=generation.done)
                if generation.done:
                    finished.append(generation)
                    texts.append(generation.tokens)
            decoder.prompts.check_integrity()
    assert len([each for each in finished if each.stats.cached_tokens]) > 10
    with closing(load_runtime(config)) as runtime:
        for generation in finished:
            request = ChatRequest(generation.tokens[:-5], 5, ignores_end=True, draft=False, cold=True)
            assert [step.token for step in steps_of(runtime.submit(request).result())] == generation.tokens[-5:]
