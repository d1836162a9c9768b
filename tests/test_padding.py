"""Padded passes, on a back end whose every bit depends on the shapes of passes. tests/gpu has a real one."""

import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import Insisting, Rig, ScriptedBackend, repeats, runtime_on

from echodraft.backends.padding import Padding
from echodraft.backends.pass_width import best_width, is_bit_equal
from echodraft.chat.completion import steps_of
from echodraft.chat.text_stream import StopRules


class RoundsByShape(ScriptedBackend):
    """A token's rounding depends on its pass's rows and cells, and on the rounding of all the tokens before it."""

    def __init__(self, **options):
        super().__init__(repeats, **options)
        self.roundings = [[] for _ in range(self.slots)]

    def forward(self, batch):
        output = super().forward(batch)
        for entry, logits in zip(batch.entries, output.logits, strict=True):
            roundings = self.roundings[entry.slot]
            shape = batch.rows, self.cache_edge(entry.slot, len(self.held[entry.slot]))
            for _ in entry.tokens:
                roundings.append(zlib.crc32(repr((roundings[-1:], shape)).encode()))
            for row, rounding in zip(logits[::-1], roundings[::-1], strict=False):
                row *= np.float32(1 + rounding / 2**42)
        return output

    def truncate(self, slot, length):
        del self.roundings[slot][(kept := super().truncate(slot, length)) :]
        return kept

    def save(self, slot, *, checkpoint=False):
        state = super().save(slot, checkpoint=checkpoint)
        return replace(state, data=state.data | {"roundings": list(self.roundings[slot])})

    def restore(self, slot, state):
        self.roundings[slot] = list(state.data["roundings"])
        return super().restore(slot, state)


def rig_with(padding, **options):
    rig = Rig(repeats)
    rig.backend = RoundsByShape(n_ctx=150, **options)
    rig.runtime = runtime_on(rig.backend, padding=padding, end_tokens=())
    return rig


def bits(rig, prompt, drafter, **options):
    rig.run(prompt, drafter, top_logprobs=2, **options)
    return [(step.token, step.logprobs) for step in steps_of(rig.events)]


def mostly_knowing(answer, wrong_every):
    tokens = [7 if at % wrong_every == 0 else token for at, (token, _) in enumerate(answer)]
    return Insisting(lambda output: tokens[len(output) :] + [7] * 9)


turns = st.lists(
    st.tuples(st.integers(0, 140), st.lists(st.integers(97, 103), min_size=1, max_size=40), st.integers(1, 60)),
    min_size=1,
    max_size=4,
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(turns, st.sampled_from([2, 5, 16]), st.integers(2, 30), st.booleans())
def test_drafts_change_no_bit_of_a_conversation(turns, width, wrong_every, aligns):
    plain, drafted = (rig_with(Padding(width, aligns_prefill=aligns), max_rows=24) for _ in range(2))
    text = []
    for kept, more, limit in turns:
        prompt = [*text[:kept], *more][:140]
        expected = bits(plain, prompt, None, max_tokens=limit, stops=StopRules(["ab"]))
        found = bits(drafted, prompt, mostly_knowing(expected, wrong_every), max_tokens=limit, stops=StopRules(["ab"]))
        assert found == expected
        if aligns:
            assert (
                bits(rig_with(Padding(width), max_rows=24), prompt, None, max_tokens=limit, stops=StopRules(["ab"]))
                == expected
            )
        text = [*prompt, *(token for token, _ in expected)]


def test_without_padding_this_back_end_shows_drafts():
    expected = bits(rig_with(None), b"abc", None, max_tokens=9)
    assert bits(rig_with(None), b"abc", mostly_knowing(expected, 99), max_tokens=9) != expected


def test_spare_rows_carry_drafts_and_every_decoding_pass_has_one_width():
    expected = bits(rig_with(Padding(8)), b"abc", None, max_tokens=20)
    rig = rig_with(Padding(8))
    assert rig.run(b"abc", mostly_knowing(expected, 99), max_tokens=20).stats.passes == 4
    assert [len(entry.tokens) for (entry,) in rig.backend.passes] == [2, 8, 8, 8, 8]


@pytest.mark.parametrize("shares", [True, False])
def test_neighbouring_slots_share_passes_unless_they_must_take_turns(shares):
    rig = rig_with(Padding(8, shares_passes=shares), slots=4)
    generations = [rig.admit(b"abc" * (1 + each), max_tokens=10) for each in range(4)]
    while rig.step():
        pass
    assert [each.stats.output_tokens for each in generations] == [10] * 4
    assert max(map(len, rig.backend.passes)) == (4 if shares else 1)
    assert all(len({len(entry.tokens) for entry in entries}) == 1 for entries in rig.backend.passes)


def test_the_probe_tells_a_rounding_that_follows_a_rows_place():
    class ByPlace(RoundsByShape):
        def forward(self, batch):
            output = super().forward(batch)
            output.logits[0][4:] *= np.float32(1.001)
            return output

    assert is_bit_equal(RoundsByShape(n_ctx=150), 8, 100)
    assert [is_bit_equal(ByPlace(n_ctx=150), width, 100) for width in (4, 8)] == [True, False]


@pytest.mark.parametrize(
    ("row_cost", "widest", "expected"),
    [(0.0, 32, 32), (0.0, 8, 8), (0.01, 32, 16), (0.1, 32, 4), (1, 32, 2), (0, 1, 1)],
)
def test_the_width_follows_what_a_row_costs(row_cost, widest, expected):
    assert best_width({rows: 1 + row_cost * (rows - 1) for rows in (1, 2, 4, 8, 16, 32)}, widest) == expected
