"""A scripted model whose logits depend on all the history that it holds, so that a bad rollback shows."""

import zlib

import numpy as np

from echodraft.backends.base import Backend, NoRoom, Output, State, StateIdentity
from echodraft.backends.choosing import Opened
from echodraft.chat.completion import text_of
from echodraft.chat.request import ChatRequest
from echodraft.chat.results import result_of
from echodraft.config.engine import EngineConfig
from echodraft.drafting.cost import CostModel
from echodraft.drafting.draft import Draft
from echodraft.drafting.draft_model import DraftModel
from echodraft.drafting.lookup import Lookup
from echodraft.engine.handle import Delivery
from echodraft.engine.runtime import Runtime
from echodraft.models.tokenizer import Tokenizer

END, OTHER_END, SIZE = 256, 257, 258


class ByteTokenizer(Tokenizer):
    size, chat_template, bos_text, eos_text = SIZE, None, "", "<end>"
    names = (*(f"<{byte}>" for byte in range(256)), "<end>", "<other>")
    pieces = (*(bytes([byte]) for byte in range(256)), b"", b"")

    def __init__(self, end_tokens=(END,)):
        self.end_tokens = frozenset(end_tokens)

    def encode(self, text, *, control=False, start=False):
        return list(text.encode())


def noise(history):
    return np.random.default_rng(zlib.crc32(np.array(history, np.int32).tobytes())).random(SIZE, np.float32)


def says(prompt, answer, lead=6.0):
    """A model that gives `answer` after `prompt`, and noise after any other history."""
    whole = [*prompt, *answer]

    def logits(history):
        row = noise(history)
        if len(history) < len(whole) and history == whole[: len(history)]:
            row[whole[len(history)]] += lead
        return row

    return logits


def repeats(history):
    """A model that mostly goes on as it did after the last such token, with wobbles that the whole history decides."""
    row = 4 * noise(history)
    row[128:] = -30
    earlier = [at for at in range(len(history) - 1) if history[at] == history[-1]]
    if earlier and row[0] > 0.4:
        row[history[earlier[-1] + 1]] += 8
    return row


class ScriptedBackend(Backend):
    vocabulary_size = SIZE
    identity, max_draft = "scripted", 255
    state_identity = StateIdentity({"content": "scripted"}, {"release": 1}, format_1_texts=["scripted"])
    threads = 1

    def __init__(self, logits, *, n_ctx=4096, max_rows=512, slots=1, rewinds=True, room=None):
        super().__init__()
        self.logits, self.n_ctx, self.max_rows, self.slots, self.rewinds = logits, n_ctx, max_rows, slots, rewinds
        self.max_outputs = max_rows
        self.room = room or (lambda rows: True)
        self.held = [[] for _ in range(slots)]
        self.snapshots, self.drafting = [0] * slots, [False] * slots
        self.window = n_ctx if rewinds else 0
        self.passes = []

    def length(self, slot):
        return len(self.held[slot])

    def _run(self, batch):
        entries = batch.entries
        if not self.room(batch.rows):
            raise NoRoom
        self.passes.append(entries)
        results = []
        for entry in entries:
            held = self.held[entry.slot]
            if entry.drafted and (entry.drafted < len(entry.tokens) or not self.drafting[entry.slot]):
                self.snapshots[entry.slot] = len(held)
            self.drafting[entry.slot] = entry.drafted > 0
            held += entry.tokens
            assert len(held) <= self.n_ctx
            assert all(0 <= token < SIZE for token in entry.tokens)
            results.append(np.array([self.logits(held[: len(held) - back]) for back in reversed(range(entry.outputs))]))
        return Output(results, [{} for _ in entries])

    def cache_edge(self, slot, length):
        return min(-(-length // 32) * 32, self.n_ctx)

    def truncate(self, slot, length):
        if not self.rewinds and length < len(self.held[slot]):
            length = self.snapshots[slot] = self.snapshots[slot] if self.snapshots[slot] <= length else 0
            self.drafting[slot] = False
        del self.held[slot][length:]
        return len(self.held[slot])

    def state_bytes(self, slot, *, checkpoint=False):
        return 1024 * (1 if checkpoint else len(self.held[slot]))

    def save(self, slot, *, checkpoint=False):
        data = {"data": np.array(self.held[slot], np.int32).tobytes(), "ages": b""}
        return State(len(self.held[slot]), self.state_bytes(slot, checkpoint=checkpoint), data, checkpoint)

    def restore(self, slot, state):
        tokens = np.frombuffer(state.data["data"], np.int32).tolist()
        assert not state.checkpoint or self.held[slot][: state.length] == tokens
        self.held[slot], self.snapshots[slot], self.drafting[slot] = tokens, 0, False
        return state.length

    def close(self):
        pass


class FixedCosts(CostModel):
    reshaping = 0.0

    def __init__(self, slope, pass_s=1.0):
        super().__init__()
        self.slope, self.pass_s = slope, pass_s

    def seconds(self, rows, context):
        return self.pass_s * (1 + self.slope * (rows - 1))

    def observe(self, rows, context, seconds):
        pass

    def curve(self, rows, longest, context):
        return [1 + self.slope * k / (1 + self.slope * (rows - 1)) for k in range(longest + 1)]


class Insisting:
    """Stands in for prompt lookup: it always drafts whatever `rule` makes of the output so far."""

    def __init__(self, rule):
        self.rule, self.output = rule, []

    def start(self, *args, **kwargs):
        return self

    def propose(self, curve, limit, forced=(), tree_limit=0):
        tokens = self.rule(self.output)[:limit]
        return Draft(tokens, [1.0] * len(tokens), [1e9] * len(tokens), [0] * len(tokens))

    def verified(self, tokens, draft, logits):
        self.output += tokens

    def save_if_due(self):
        pass

    def set_noise(self, noise):
        pass

    def finish(self):
        pass


def knowing(answer, length=32):
    return Insisting(lambda output: list(answer[len(output) : len(output) + length]))


def runtime_on(backend, *, slope=0.02, end_tokens=(END,), exact_rows=None, padding=None, draft_model=None, **settings):
    """The whole product on a given back end, with a cost curve that does not depend on the clock."""
    opened = Opened(backend, "scripted", exact_rows, own_kernels=False, exact=True, padding=padding)
    config = EngineConfig(**settings)
    lookup = Lookup(config.static, config.dynamic, rule=config.rule)
    sources = [DraftModel(draft_model, FixedCosts(slope, getattr(draft_model, "pass_s", 1.0)))] if draft_model else []
    costs = FixedCosts(slope, getattr(backend, "pass_s", 1.0))
    return Runtime(config, opened, ByteTokenizer(end_tokens), lookup, costs, sources)


class Rig:
    def __init__(self, logits, **options):
        """The options are those of `ScriptedBackend` and of `runtime_on`."""
        own = {name: options.pop(name) for name in ScriptedBackend.__init__.__kwdefaults__.keys() & options}
        self.backend = ScriptedBackend(logits, **own)
        self.runtime = runtime_on(self.backend, **options)
        self.admitted = []

    def prepare(self, prompt, drafter="own", owner=None, lark=None, **options):
        options = {"max_tokens": 256} | options
        request = ChatRequest(list(prompt) if isinstance(prompt, bytes) else prompt, draft=bool(drafter), **options)
        lookup = self.runtime.lookup if drafter in ("own", None) else drafter
        completion = self.runtime.prompter.prepare(request, lookup, owner)
        if lark:
            completion.generation.constraint = self.runtime.prompter._grammars.constraint(lark)
        return completion

    def run(self, prompt, drafter="own", **options):
        passes = list(self.runtime.submit(self.prepare(prompt, drafter, **options), delivery=Delivery(stream=True)))
        self.chunks = [text_of(events) for events in passes]
        self.events = [event for events in passes for event in events]
        return result_of(self.events, self.runtime.tokenizer)

    def admit(self, prompt, drafter="own", **options):
        """With `step`, this drives the loop by hand, for tests that need each request in a given pass."""
        self.admitted.append(generation := self.prepare(prompt, drafter, **options).generation)
        self.runtime.decoder.admit(generation)
        return generation

    def step(self):
        if running := [generation for generation in self.admitted if not generation.done]:
            self.runtime.decoder.step(running)
            self.runtime.decoder.prompts.check_integrity()
        return bool(running)
