"""A run of `learn`: the model answers, a head is fitted to its answers, and replay says whether the head pays."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from echodraft.backends.base import OUTPUT_STATES, Batch, BatchEntry
from echodraft.backends.llama.backend import LlamaBackend
from echodraft.drafting.cost import CostModel
from echodraft.drafting.learned.head_file import HeadLabel, HeadWeights, read_head, write_head
from echodraft.drafting.learned.opening import NEEDS_OWN_KERNELS, load_learned_head, takes_learned_head
from echodraft.drafting.planner import Planner
from echodraft.engine.runtime import Runtime
from echodraft.models.identity import content_identity
from echodraft.models.learned_heads import HEAD_FILE, make_work_folder
from echodraft.tools.inputs.samples import check_prompts
from echodraft.tools.learn.answering import answer_prompts
from echodraft.tools.learn.answers import Answer, AnswerFolder
from echodraft.tools.learn.clock import Clock
from echodraft.tools.learn.examples import Examples
from echodraft.tools.learn.fitting import Fitting, first_weights, seconds_an_example
from echodraft.tools.learn.prompts import BASE_REQUEST, HELD_OUT_TEMPERATURE, Prompts
from echodraft.tools.learn.scoring import Replay, Score
from echodraft.util.errors import EchodraftError
from echodraft.util.locks import Lock, try_lock_beside
from echodraft.util.paths import storable_text
from echodraft.util.progress import logger, progress

_EPOCHS = 3.5  # with more, a head learns its examples by heart, and the time is better spent on new ones
_FEWEST_EPOCHS = 2  # for a new head. With time for fewer, the last run's head is trained further
_MOST_FOR_FITTING, _FOR_SCORING = 0.55, 0.02  # shares of the time
_MOST_EPOCHS = 5
_CHECKPOINT_EVERY_S = 60
_LEAST_GAIN = 1.02


class Outcome(NamedTuple):
    path: Path | None  # of the head, unless it was not worth keeping
    learned_tokens: int
    held_out_answers: int
    plain: Score  # of lookup alone
    with_head: Score
    is_earlier: bool = False  # whether an earlier run's head did better, and stays

    @property
    def gain(self) -> float:
        return self.plain.time / self.with_head.time

    @property
    def pays(self) -> bool:
        return self.gain >= _LEAST_GAIN


def learn_head(runtime: Runtime, prompts: Prompts, seconds: float, output: Path | None) -> Outcome:
    """The runtime must have had no request. With no `output`, a head that pays goes into the model's work folder."""
    backend = runtime.decoder.backend
    if not isinstance(backend, LlamaBackend) or not takes_learned_head(backend):
        raise EchodraftError(NEEDS_OWN_KERNELS)
    _expose_states(backend)
    if prompts.digest:
        check_prompts(runtime, BASE_REQUEST, [*prompts.learned_from, *prompts.held_out])
    with ExitStack() as stack:
        run = _Run(runtime, backend, prompts, seconds, stack)
        if run.clock.fitting_from is None:
            run.answer()
        held_out, learned_tokens = run.fit()
        outcome = run.finish(held_out, learned_tokens, output)
        run.clock.end()
        return outcome


def _expose_states(backend: LlamaBackend) -> None:
    backend.expose_hidden_states([OUTPUT_STATES])
    (hidden,) = backend.forward(Batch([BatchEntry(0, [0], 1)])).hidden
    backend.truncate(0, 0)
    if OUTPUT_STATES not in hidden:
        architecture = backend.context.model.header.architecture
        raise EchodraftError(f"llama.cpp does not show the hidden states of {architecture} models, which a head needs.")


class _Run:
    def __init__(
        self, runtime: Runtime, backend: LlamaBackend, prompts: Prompts, seconds: float, stack: ExitStack
    ) -> None:
        model, name = backend.context.model, storable_text(runtime.config.model_name)
        self._runtime, self._backend, self._prompts = runtime, backend, prompts
        self._matrices = model.token_matrices
        self._label = HeadLabel(content_identity(model.path), name, private=prompts.digest is not None)
        self._folder = make_work_folder(model.path, model.header.weight_bytes, name, prompts.digest)
        self._checkpoint = self._folder / "latest.safetensors"
        if try_lock_beside(self._checkpoint, stack) is Lock.BUSY:
            raise EchodraftError(f"Another `echodraft learn` is at work on {name}. Wait for it to end.")
        self._answers = AnswerFolder(self._folder)
        # Passes in many slots teach the cost curve little of a lone request's, so the curve is put back.
        self._costs = CostModel.restore(runtime.decoder.planner.costs.state(), backend.tile)
        stack.callback(setattr, runtime.decoder.planner, "costs", self._costs)
        self.clock = Clock(self._folder, seconds)
        self._was_fitting = self.clock.fitting_from is not None
        with threadpool_limits(backend.threads, "blas"):
            self._example_s = seconds_an_example(model.width)
        if self.clock.resumed_at:
            logger.info(f"Going on from minute {self.clock.resumed_at / 60:.1f} of an interrupted run.")

    def answer(self) -> None:
        """Stop once the time that is left is what fitting to all the answers needs."""
        clock = self.clock
        seconds_a_token = _EPOCHS * self._example_s
        earlier_tokens = sum(len(answer.output) for answer in self._answers.read(held_out=False))
        shown = clock.spent
        try:
            with (
                progress("The model is answering prompts", clock.seconds, shown) as advance,
                closing(answer_prompts(self._runtime, self._prompts, self._answers)) as answering,
            ):
                for new_tokens in answering:
                    advance(clock.spent - shown)
                    shown = clock.spent
                    clock.save_if_due()
                    fitting_s = min((earlier_tokens + new_tokens) * seconds_a_token, _MOST_FOR_FITTING * clock.seconds)
                    if clock.spent + fitting_s >= (1 - _FOR_SCORING) * clock.seconds:
                        break
            clock.fitting_from = clock.spent
        finally:
            clock.save()

    def fit(self) -> tuple[list[Answer], int]:
        """Leave the head in the checkpoint. Returns the held-out answers, and how many tokens it learned from."""
        held_out, learned_from = list(self._answers.read(held_out=True)), list(self._answers.read(held_out=False))
        if not held_out or not learned_from:
            self.clock.end()
            raise EchodraftError("In that time the model wrote too little to learn from. Give more --minutes.")
        examples, random = Examples(learned_from, self._matrices), np.random.default_rng(len(learned_from))
        title = f"Fitting a head to {len(examples.chosen):,} tokens"
        with (
            threadpool_limits(self._backend.threads, "blas"),
            progress(title, self.clock.seconds, self.clock.spent) as advance,
        ):
            fitting = Fitting(self._earlier_weights(examples) or first_weights(examples, random), examples, random)
            try:
                for seconds in self._steps(fitting):
                    advance(seconds)
            finally:
                self._save(fitting)
        return held_out, len(examples.chosen)

    def finish(self, held_out: list[Answer], learned_tokens: int, output: Path | None) -> Outcome:
        backend, installed = self._backend, self._folder / HEAD_FILE
        planner = Planner(self._costs, self._runtime.config.longest_draft, rewinds=backend.rewinds)
        replay = Replay(
            planner,
            self._runtime.lookup,
            backend.vocabulary_size,
            tree_limit=max(backend.max_tree_rows - 1, 0),
            temperature=HELD_OUT_TEMPERATURE,
            weight_bytes=backend.context.model.header.weight_bytes,
        )

        def score(path: Path) -> Score:
            with closing(load_learned_head(path, backend)) as head:
                return replay.score(held_out, [head])

        plain = replay.score(held_out, [])
        outcome = Outcome(output or installed, learned_tokens, len(held_out), plain, score(self._checkpoint))
        if not output and installed.exists():
            with suppress(EchodraftError):  # a damaged one is replaced
                earlier = outcome._replace(with_head=score(installed), is_earlier=True)
                if earlier.gain > outcome.gain:
                    return earlier
        if not output and not outcome.pays and not installed.exists():
            return outcome._replace(path=None)
        write_head(output or installed, read_head(self._checkpoint), self._label)
        return outcome

    def _earlier_weights(self, examples: Examples) -> HeadWeights | None:
        epochs = (self.clock.seconds - self.clock.spent) / (len(examples.rows) * self._example_s)
        if self._was_fitting or epochs < _FEWEST_EPOCHS:
            with suppress(EchodraftError):  # missing or damaged
                return read_head(self._checkpoint)
        return None

    def _steps(self, fitting: Fitting) -> Iterator[float]:
        """Yield each step's time. The rate of learning falls to 0 as the time, or the epochs allowed, run out."""
        clock, end = self.clock, (1 - _FOR_SCORING) * self.clock.seconds
        span = max(end - (clock.fitting_from or 0), 1e-3)
        saved_at = clock.spent
        while (left := min((end - clock.spent) / span, 1 - fitting.epochs / _MOST_EPOCHS)) > 0:
            started = time.monotonic()
            fitting.step(left)
            if clock.spent > saved_at + _CHECKPOINT_EVERY_S:
                self._save(fitting)
                saved_at = clock.spent
            yield time.monotonic() - started

    def _save(self, fitting: Fitting) -> None:
        write_head(self._checkpoint, fitting.weights(), self._label)
        self.clock.save()
