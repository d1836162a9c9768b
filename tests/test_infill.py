"""Fill in the middle, of a file that is longer than the context."""

import pytest
from scripted import ByteTokenizer

from echodraft.chat.infill import Infill
from echodraft.chat.prompt_limits import ContextOverflow
from echodraft.chat.prompter import Prompter
from echodraft.chat.request import ChatRequest
from echodraft.drafting.lookup import Lookup

SOURCE = "".join(f"x{number} = {number}\n" for number in range(100_000))


class InfillTokenizer(ByteTokenizer):
    infill_tokens = {"prefix": 1, "suffix": 2, "middle": 3}  # noqa: RUF012


def generation_for(infill, n_ctx, max_tokens=100):
    return Prompter(InfillTokenizer(), n_ctx).prepare(ChatRequest(infill, max_tokens), Lookup()).generation


@pytest.mark.parametrize(
    ("n_ctx", "lengths", "kept"),
    [
        (503, (300, 100), (300, 100)),
        (503, (301, 100), (300, 100)),
        (503, (5000, 5000), (300, 100)),
        (503, (5000, 10), (390, 10)),
        (503, (10, 5000), (10, 390)),
        (8192, (7000, 1000), (7000, 1000)),
        (8192, (len(SOURCE), len(SOURCE)), (1536, 512)),
    ],
)
def test_the_text_nearest_the_cursor_is_kept_and_the_answer_has_room(n_ctx, lengths, kept):
    prefix, suffix = SOURCE[-lengths[0] :], SOURCE[: lengths[1]]
    generation = generation_for(Infill(prefix, suffix), n_ctx)
    assert bytes(generation.tokens).decode() == f"\x01{prefix[-kept[0] :]}\x02{suffix[: kept[1]]}\x03"
    assert generation.max_tokens == 100


def test_what_is_cut_off_is_drafted_from_and_nearby_files_fill_the_rest():
    infill = Infill("far = 1\n" + "a" * 9000, "b" * 600, [("near", "near = 1")])
    generation = generation_for(infill, 4096)
    assert bytes(generation.tokens).startswith(b"near = 1\n\n\x01aaa")
    assert any(bytes(reference).startswith(b"far = 1") for reference in generation.draft_inputs.references)


def test_a_text_that_may_not_be_trimmed_is_refused():
    with pytest.raises(ContextOverflow):
        generation_for(Infill(SOURCE[:600], "", trims=False), 512)
