"""DFlash, which guesses a whole block of tokens in one pass."""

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
        self.depth = min(block, _LONGEST_BLOCK, context.max_rows) - 1
        self._blocks: dict[int, list[DraftLogits]] = {}
        context.set_causal(context.model.setting("attention.causal") == "true")

    def _rows(self, slot: int, start: int, tokens: list[int], hidden: list[Vector]) -> list[Row]:
        return [Row(slot, start + at, None, vector) for at, vector in enumerate(hidden[1:])]

    def _step(self, steps: Steps) -> dict[int, DraftLogits]:
        for slot, (place, token) in steps.items():
            if place == 0:
                self._draft_block(slot, token)
        return {slot: self._blocks[slot][place] for slot, (place, _) in steps.items()}

    def _draft_block(self, slot: int, token: int) -> None:
        self._prefill(slot)
        length = self._backlogs[slot].end
        count = min(self.depth, self.context.config.n_ctx - length - 1)
        masks = [Row(slot, length + 1 + at, self.context.model.mask_token, None, output=True) for at in range(count)]
        # llama.cpp gives this head's logits from the block's first row on, whichever rows ask for them.
        guesses = self._score_rows([Row(slot, length, token, None, output=True), *masks], unwanted=1)[1:]
        self._blocks[slot] = [each._replace(logits=each.logits.copy()) for each in guesses]
