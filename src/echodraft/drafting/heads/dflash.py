"""DFlash and its successors, which guess a whole block of tokens in one pass."""

import numpy as np

from echodraft.backends.llama.attached_context import AttachedContext, Row, Vector
from echodraft.backends.llama.model import LlamaModel
from echodraft.drafting.heads.base import Head, Steps
from echodraft.drafting.source import DraftLogits

_USUAL_BLOCK = 16
_LONGEST_BLOCK = 8  # on a CPU each row of the block takes time, and the later guesses are seldom reached


class DFlash(Head):
    """The model's hidden states go straight into its KV cache. A block is the last token and then mask tokens."""

    kind = "DFlash"

    def __init__(self, context: AttachedContext, target: LlamaModel) -> None:
        super().__init__(context, target)
        block = int(context.model.setting("block_size") or _USUAL_BLOCK)
        self._block_rows = min(block, _LONGEST_BLOCK, context.max_rows)
        self.depth = self._block_rows - self._first_guess
        self._blocks: dict[int, list[DraftLogits]] = {}
        context.set_causal(context.model.setting("attention.causal") == "true")

    @property
    def _first_guess(self) -> int:
        """The row of a block that guesses the next token."""
        return 1

    def _rows(self, slot: int, start: int, tokens: list[int], hidden: list[Vector]) -> list[Row]:
        return [Row(slot, start + at, None, vector) for at, vector in enumerate(hidden[1:])]

    def _step(self, steps: Steps) -> dict[int, DraftLogits]:
        for slot, (place, token) in steps.items():
            if place == 0:
                self._blocks[slot] = self._run_block(self._block(slot, token))
        return {slot: self._guess(self._blocks[slot], place, token) for slot, (place, token) in steps.items()}

    def _block(self, slot: int, token: int) -> list[Row]:
        self._prefill(slot)
        length = self._backlogs[slot].end
        masks = [self.context.model.mask_token] * (min(self._block_rows, self.context.config.n_ctx - length) - 1)
        return [Row(slot, length + at, each, None) for at, each in enumerate([token, *masks])]

    def _run_block(self, rows: list[Row]) -> list[DraftLogits]:
        # llama.cpp gives this head's logits from the block's first row on, whichever rows ask for them.
        guesses = self._score_rows([row._replace(output=True) for row in rows], unwanted=self._first_guess)
        return [each._replace(logits=each.logits.copy()) for each in guesses[self._first_guess :]]

    def _guess(self, block: list[DraftLogits], place: int, token_before: int) -> DraftLogits:
        return block[place]


class DSpark(DFlash):
    """llama.cpp biases each place's logits by the head's own best guess for the place before."""

    kind = "DSpark"

    @property
    def _first_guess(self) -> int:
        return 1 if self.context.model.setting("sample_from_anchor") == "false" else 0


class DFlash2(DFlash):
    """In place of logits, each place has a few candidates, scored for each candidate of the place before."""

    kind = "DFlash 2"

    def __init__(self, context: AttachedContext, target: LlamaModel) -> None:
        super().__init__(context, target)
        context.expose_every_row()

    def _run_block(self, rows: list[Row]) -> list[DraftLogits]:
        """Each place's logits are a matrix, by the candidate before and its own."""
        count = self.context.model.selector_candidates
        places = self.context.transform(rows)[1:]
        return [
            DraftLogits(place[count : count + count * count].reshape(count, count), place[:count].astype(np.int32))
            for place in places
        ]

    def _guess(self, block: list[DraftLogits], place: int, token_before: int) -> DraftLogits:
        """After a token that was no candidate, it goes on as after its own best guesses."""
        before = 0
        for earlier in block[:place]:
            before = int(earlier.logits[before].argmax())
        if place:
            matching = np.flatnonzero(block[place - 1].tokens == token_before)
            before = int(matching[0]) if len(matching) else before
        return block[place]._replace(logits=block[place].logits[before])
