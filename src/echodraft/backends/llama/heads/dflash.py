"""DFlash, which guesses a whole block of tokens in one pass."""

from collections.abc import Mapping, Sequence

from echodraft.backends.base import DraftLogits
from echodraft.backends.llama.context import Context
from echodraft.backends.llama.heads.base import LlamaHead, Row, Vector
from echodraft.backends.llama.library import api

_USUAL_BLOCK = 16
_LONGEST_BLOCK = 8  # on a CPU each row of the block takes time, and the later guesses are seldom reached


class DFlash(LlamaHead):
    """The model's hidden states go straight into its KV cache. A block is the last token and then mask tokens."""

    kind = "DFlash"

    def __init__(self, context: Context, target: Context, layers: Sequence[int] = ()) -> None:
        super().__init__(context, target, layers)
        self.depth = min(int(context.model.setting("block_size") or _USUAL_BLOCK), _LONGEST_BLOCK, context.max_rows) - 1
        self._blocks: dict[int, list[DraftLogits]] = {}
        api.llama_set_causal_attn(context.handle, context.model.setting("attention.causal") == "true")

    def _rows(self, slot: int, start: int, tokens: list[int], hidden: list[Vector]) -> list[Row]:
        return [Row(slot, start + at, None, vector) for at, vector in enumerate(hidden[1:])]

    def _step(self, steps: Mapping[int, tuple[int, int]]) -> dict[int, DraftLogits]:
        for slot, (place, token) in steps.items():
            if not place:
                self._draft_block(slot, token)
        return {slot: self._blocks[slot][place] for slot, (place, _) in steps.items()}

    def _draft_block(self, slot: int, token: int) -> None:
        self._read(slot)
        length = self._tracks[slot].length
        count = min(self.depth, self.context.config.n_ctx - length - 1)
        masks = [Row(slot, length + 1 + at, self.context.model.mask_token, None, True) for at in range(count)]
        # llama.cpp gives this head's logits from the block's first row on, whichever rows ask for them.
        self._process([Row(slot, length, token, None, True), *masks], unwanted=1)
        guesses = self._draft_logits([slot] * (1 + count))[1:]
        self._blocks[slot] = [each._replace(logits=each.logits.copy()) for each in guesses]
