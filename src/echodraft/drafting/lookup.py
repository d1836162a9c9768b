"""Prompt lookup: what a drafter knows, and one request's use of it."""

import copy
import weakref
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from echodraft import _core
from echodraft.drafting.draft import Draft
from echodraft.drafting.general import general_corpus
from echodraft.drafting.ngram_files.cache import Cache, StoredOutput
from echodraft.drafting.ngram_files.dynamic import DynamicFile, read_dynamic
from echodraft.drafting.ngram_files.storage import open_cache
from echodraft.drafting.rules import RULES, ClassicRule, KnownNoise, MixerRule, Rule, RuleRequest
from echodraft.models.tokenizer import Tokenizer
from echodraft.util.errors import EchodraftError
from echodraft.util.paths import PathLike

LEAD_TOKENS = 16  # of the prompt, kept with each output so that its first tokens have a context
_ROWS_WITH_RUNNERS_UP = 12  # of a pass. Each takes a scan of the vocabulary, and a longer draft is a copy


class Lookup:
    """The corpus, the earlier outputs and what was learned from them. Threads may share it.

    A `tokenizer` gives it token kinds and the `general` corpus. Cache files made for another are refused, unless
    `checks_caches` is off.
    """

    def __init__(
        self,
        static: PathLike | None = None,
        dynamic: PathLike | None = None,
        *,
        rule: str = "mixer",
        tokenizer: Tokenizer | None = None,
        general: bool = True,
        saves: bool = True,
        checks_caches: bool = True,
    ) -> None:
        if rule not in RULES:
            raise EchodraftError(f"rule must be {' or '.join(RULES)}, not {rule!r}.")
        identity = tokenizer if checks_caches else None
        self._file = DynamicFile(dynamic, identity) if dynamic is not None and saves else None
        self._corpus = Cache() if static is None else open_cache(static, identity).as_corpus()
        self._earlier = Cache() if dynamic is None else read_dynamic(dynamic, identity)
        self._kinds = tokenizer.kinds if tokenizer else b""
        self._general = general_corpus(tokenizer) if tokenizer and general and rule == "mixer" else None
        self.rule: Rule = self._mixer(self._earlier) if rule == "mixer" else ClassicRule(self._corpus, self._earlier)
        if self._file:
            weakref.finalize(self, self._file.save_or_warn)

    def start(
        self, prompt: Iterable[int], prediction: Iterable[int] | None = None, references: Sequence[Sequence[int]] = ()
    ) -> "LookupRequest":
        """`prediction` is a guess at the output, and `references` are other texts that it may copy."""
        tokens = prompt if isinstance(prompt, list) else _core.token_list(prompt)
        state = self.rule.start(tokens, () if prediction is None else prediction, references)
        return LookupRequest(self, state, _core.token_list(tokens[-LEAD_TOKENS:]))

    def remember(self, text: StoredOutput) -> None:
        """Add an output to the history. This is quick, and leaves the dynamic cache's file for a later save."""
        self.rule.remember(text)
        if self._file:
            self._file.add(text)

    def save(self) -> None:
        if self._file:
            self._file.save()

    def save_if_due(self) -> None:
        if self._file:
            self._file.save_if_due()

    def fork(self, *, dynamic: bool = True, without: Sequence[str] = ()) -> "Lookup":
        """Return a mixer that starts from the same files, learns apart and saves nothing. `without` mutes sources."""
        other = copy.copy(self)
        other.rule, other._file = self._mixer(self._earlier if dynamic else Cache(), without), None
        return other

    def _mixer(self, earlier: Cache, without: Sequence[str] = ()) -> Rule:
        return MixerRule(self._corpus, earlier, self._kinds, self._general, without)


class LookupRequest:
    __slots__ = ("_lead", "_state", "_text", "lookup")

    def __init__(self, lookup: Lookup, state: RuleRequest, lead: list[int]) -> None:
        self.lookup = lookup
        self._state: RuleRequest | None = state
        self._text = lead
        self._lead = len(lead)

    def draft(self, curve: _core.CostCurve, limit: int) -> list[int]:
        """Return the best draft for a pass that this request has to itself."""
        return (self._state or _finished()).draft(curve, limit)

    def propose(self, curve: _core.CostCurve, limit: int, forced: Sequence[int] = (), tree_limit: int = 0) -> Draft:
        """Return every token that might pay, for a planner to cut. A draft of up to `tree_limit` tokens may branch."""
        return Draft(*(self._state or _finished()).propose(curve, limit, forced, tree_limit))

    def extend(self, tokens: Iterable[int]) -> None:
        self._text += (self._state or _finished()).extend(tokens)

    def set_noise(self, noise: KnownNoise) -> None:
        (self._state or _finished()).set_noise(*noise)

    def add_draft_logits(
        self, guessed: Sequence[int], logits: NDArray[np.float32], tokens: NDArray[np.int32] | None = None
    ) -> None:
        """Give a network's logits, of `tokens` or of all, for the token after some guessed ones. Guess again next."""
        (self._state or _finished()).add_draft_logits(guessed, logits, tokens)

    def verified(self, chosen: Sequence[int], draft: Draft, logits: NDArray[np.float32]) -> None:
        """Extend by the tokens of a pass, and keep the model's runners-up at its first row and at those of `draft`."""
        self.extend(chosen)
        for guessed, row in zip([(), *draft.first(_ROWS_WITH_RUNNERS_UP - 1).paths()], logits, strict=False):
            (self._state or _finished()).add_runners_up(len(chosen), guessed, row)

    def finish(self) -> None:
        state, self._state = self._state, None
        if state and len(self._text) > self._lead:
            state.share_runners_up()
            self.lookup.remember(StoredOutput(np.array(self._text, np.int32), self._lead))


def _finished() -> RuleRequest:
    raise EchodraftError("This request has finished. Start a new one.")
