"""The decoding loop, against the faults that users have reported in other engines."""

import json
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import END, OTHER_END, SIZE, ByteTokenizer, Insisting, Rig, knowing, noise, repeats, says

from echodraft import EchodraftError
from echodraft.chat.completion import steps_of
from echodraft.chat.text_stream import StopRules
from echodraft.config.sampling import SAMPLERS, SamplingParams
from echodraft.drafting.proposer import Proposer

A, B, C, D = b"ABCD"
TEXT = bytes(random.Random(0).choices(range(33, 127), k=300))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    prompt=st.lists(st.integers(0, 12), min_size=1, max_size=30),
    sampling=st.builds(
        lambda **values: SamplingParams(**values),
        temperature=st.sampled_from([0, 0.7, 1.5]),
        seed=st.integers(0, 99),
        top_k=st.sampled_from([0, 5]),
        top_p=st.sampled_from([1, 0.8]),
        min_p=st.sampled_from([0, 0.05]),
        repetition_penalty=st.sampled_from([1, 1.2]),
        frequency_penalty=st.sampled_from([0, 0.3]),
        presence_penalty=st.sampled_from([0, 0.5]),
        typical_p=st.sampled_from([1, 1, 0.7]),
        top_n_sigma=st.sampled_from([-1, 1]),
        xtc_probability=st.sampled_from([0, 0.3]),
        dry_multiplier=st.sampled_from([0, 0.8]),
        dynatemp_range=st.sampled_from([0, 0, 0.5]),
        samplers=st.permutations(list(SAMPLERS)),
    ),
    backend=st.fixed_dictionaries(
        {
            "max_rows": st.sampled_from([1, 3, 16, 512]),
            "rewinds": st.booleans(),
            "n_ctx": st.sampled_from([48, 4096]),
            "exact_rows": st.sampled_from([None, 3]),
        }
    ),
)
def test_drafted_output_equals_plain_output(prompt, sampling, backend):
    plain = Rig(repeats, n_ctx=backend["n_ctx"]).run(prompt, None, max_tokens=40, sampling=sampling)
    rig = Rig(repeats, **backend)
    for _ in range(2):  # the second time, the drafter knows the answer and the KV cache is reused
        drafted = rig.run(prompt, max_tokens=40, sampling=sampling)
        assert (drafted.tokens, drafted.finish_reason) == (plain.tokens, plain.finish_reason)
        assert drafted.stats.passes + drafted.stats.accepted == len(plain.tokens)
    assert bool(drafted.stats.drafted) == (backend["max_rows"] > 1 and len(plain.tokens) > 2)


def test_nothing_after_the_end_token_is_kept():
    prompt, answer = [A, B, END, C, D, A], [B, END, C, D]
    rig, drafter = Rig(says(prompt, answer)), knowing(answer)
    result = rig.run(prompt, drafter)
    assert (result.text, result.tokens, result.finish_reason) == ("B", [B], "stop")
    assert rig.backend.held[0] == [*prompt, B]
    assert drafter.output == [B, END]
    assert (result.stats.output_tokens, result.stats.accepted) == (1, 0)


@pytest.mark.parametrize(
    ("ends", "tokens"), [((), [A, OTHER_END, B, END, C]), ((END,), [A, OTHER_END, B]), ((END, OTHER_END), [A])]
)
def test_no_end_token_one_or_several(ends, tokens):
    answer = [A, OTHER_END, B, END, C]
    assert Rig(says([D], answer), end_tokens=ends).run([D], knowing(answer), max_tokens=5).tokens == tokens


@pytest.mark.parametrize("count", range(1, 13))
def test_max_tokens_is_exact(count):
    result = Rig(says(TEXT, TEXT)).run(TEXT, knowing(TEXT), max_tokens=count)
    assert (result.tokens, result.finish_reason) == (list(TEXT[:count]), "length")


@pytest.mark.parametrize("draft_length", [0, 1, 2, 3, 32])
def test_everything_ends_at_a_stop_string(draft_length):
    answer = b"abSTOP" + TEXT
    rig = Rig(says([A], answer))
    result = rig.run([A], knowing(answer, draft_length), stops=StopRules(["STOP", "never"]), top_logprobs=1)
    assert (result.text, result.finish_reason, "".join(rig.chunks)) == ("ab", "stop", "ab")
    assert result.tokens == list(b"abSTOP")
    assert result.stats.output_tokens == len(steps_of(rig.events)) == 6
    assert len(rig.backend.held[0]) <= 7


def test_text_that_only_begins_like_a_stop_string_is_delivered():
    assert Rig(says([A], b"aSTOaSTO")).run([A], stops=StopRules(["STOP"]), max_tokens=8).text == "aSTOaSTO"


@pytest.mark.parametrize(("limit", "text", "reason"), [(3, "abc", "length"), (5, "abcd", "stop"), (9, "abcd", "stop")])
def test_stop_and_length_in_one_pass(limit, text, reason):
    result = Rig(says([A], b"abcdefghij")).run([A], knowing(b"abcdefghij"), stops=StopRules(["e"]), max_tokens=limit)
    assert (result.text, result.finish_reason) == (text, reason)


def test_chunks_hold_whole_characters():
    answer = "añ€😀".encode()
    rig = Rig(says([A], answer))
    rig.run([A], None, max_tokens=len(answer))
    assert [chunk for chunk in rig.chunks if chunk] == ["a", "ñ", "€", "😀"]


def test_samples_follow_the_model_whatever_is_drafted():
    row = np.full(SIZE, -np.inf, np.float32)
    row[:3] = np.log([0.5, 0.3, 0.2])
    options = {"max_tokens": 3000, "sampling": SamplingParams(temperature=1, seed=7)}
    drafted = Rig(lambda _: row).run([0], Insisting(lambda _: [2, 2, 2]), **options)
    assert drafted.stats.accepted > 300
    assert drafted.tokens == Rig(lambda _: row).run([0], None, **options).tokens
    counts = Counter(drafted.tokens)
    assert [counts[token] / 3000 for token in range(3)] == pytest.approx([0.5, 0.3, 0.2], abs=0.03)


def test_json_stays_valid_with_a_near_miss_in_the_prompt():
    prompt = b'{"age": "12", "ok": tru} {"age": "12", "ok": tru}'
    schema = {
        "type": "object",
        "properties": {"age": {"type": "integer", "minimum": 10, "maximum": 99}, "ok": {"type": "boolean"}},
        "required": ["age", "ok"],
        "additionalProperties": False,
    }
    plain, drafted = (Rig(repeats).run(prompt, how, schema=schema) for how in (None, "own"))
    assert drafted.text == plain.text
    assert [type(value) for value in json.loads(drafted.text).values()] == [int, bool]


def test_tokens_that_a_grammar_forces_are_free_drafts():
    result = Rig(noise, slope=0.4).run([A], lark='start: "no prompt holds this sentence"')
    assert result.text == "no prompt holds this sentence"
    assert result.stats.accepted == result.stats.drafted > 20


def test_a_copied_passage_has_one_real_logprob_a_token():
    runs = [Rig(says(TEXT, TEXT)) for _ in range(2)]
    for rig, drafter in zip(runs, (None, knowing(TEXT)), strict=True):
        rig.run(TEXT, drafter, max_tokens=50, top_logprobs=2)
    plain, drafted = ([step.logprobs for step in steps_of(rig.events)] for rig in runs)
    assert drafted == plain
    assert len({entry.chosen for entry in drafted}) == 50


def test_a_prompt_just_short_of_the_context():
    rig = Rig(says(TEXT[:97], TEXT), n_ctx=100)
    result = rig.run(TEXT[:97], knowing(TEXT, 64))
    assert (result.tokens, result.finish_reason) == (list(TEXT[:3]), "length")
    assert len(rig.run([A], max_tokens=5).tokens) == 5
    with pytest.raises(EchodraftError, match="100 tokens"):
        rig.run(TEXT[:100])


def test_the_draft_shrinks_when_there_is_no_room():
    result = Rig(says(TEXT, TEXT), room=lambda rows: rows <= 5).run(TEXT, knowing(TEXT), max_tokens=60)
    assert result.tokens == list(TEXT[:60])
    assert 0 < result.stats.drafted <= 4 * result.stats.passes


def test_no_room_at_all_ends_with_length():
    rig = Rig(says([A], TEXT))
    rig.backend.room = lambda rows: len(rig.backend.held[0]) + rows <= 10
    result = rig.run([A], knowing(TEXT))
    assert (result.tokens, result.finish_reason) == (list(TEXT[:10]), "length")


def test_prompt_and_draft_longer_than_the_batch():
    result = Rig(says(TEXT[:100], TEXT), max_rows=16).run(TEXT[:100], knowing(TEXT, 64), max_tokens=100)
    assert result.tokens == list(TEXT[:100])
    assert result.stats.accepted > 80


def test_an_unrelated_request_does_not_spoil_the_next():
    long = bytes(random.Random(1).choices(range(33, 127), k=2000))
    rig = Rig(says(long, long[::-1]), slope=0.2)
    rig.run(long, max_tokens=200)
    rig.backend.logits = says(TEXT[:50], TEXT[:50])
    after = rig.run(TEXT[:50], max_tokens=50).stats
    first = Rig(says(TEXT[:50], TEXT[:50]), slope=0.2).run(TEXT[:50], max_tokens=50).stats
    assert first.accepted > 35
    assert after.accepted >= 0.85 * first.accepted


def test_drafts_shrink_to_nothing_and_resume_with_copying():
    fresh = bytes(random.Random(2).choices(range(33, 127), k=300))
    rig = Rig(says(TEXT, fresh + TEXT), slope=0.4)
    rig.run(TEXT, max_tokens=600)
    drafted = [len(entries[0].tokens) - 1 for entries in rig.backend.passes]
    assert sum(drafted[100:300]) <= 2
    assert len(drafted) < 300 + 70


def test_no_drafts_where_a_row_costs_a_pass():
    assert Rig(says(TEXT, TEXT), slope=1.0).run(TEXT).stats.drafted == 0


LINES = [bytes(random.Random(line).choices(range(97, 123), k=12)).decode() for line in range(30)]


@pytest.mark.parametrize(
    ("shown", "share"),
    [
        ("\r\n".join(LINES), 0.9),
        ("\n".join(f"{number:6}\t{line}" for number, line in enumerate(LINES, 1)), 0.7),
        (json.dumps({"content": "\n".join(LINES)}), 0.9),
    ],
    ids=["crlf", "numbered", "escaped"],
)
def test_text_is_drafted_as_the_model_will_write_it(shown, share):
    answer = "\n".join(LINES)

    def gain(prompt):
        rig = Rig(says(prompt.encode(), answer.encode()), slope=0.2)
        assert rig.run(prompt, max_tokens=len(answer)).text == answer  # so the model saw the prompt as given
        return len(answer) / sum(0.8 + 0.2 * len(entries[0].tokens) for entries in rig.backend.passes[1:]) - 1

    assert gain(shown) >= share * gain(answer)


def test_three_of_five_is_reported_as_three_of_five():
    drafts = iter([list(b"bcdXY")])
    stats = Rig(says([A], b"abcdefghij")).run([A], Insisting(lambda _: next(drafts, [])), max_tokens=10).stats
    assert (stats.drafted, stats.accepted, stats.passes) == (5, 3, 7)


def test_an_id_outside_the_vocabulary_never_reaches_the_model():
    assert Rig(says([A], TEXT)).run([A], Insisting(lambda _: [SIZE + 5]), max_tokens=9).tokens == list(TEXT[:9])


def test_the_kv_cache_is_reused_only_by_its_owner():
    rig = Rig(repeats)
    assert [rig.run(TEXT, max_tokens=2, owner=owner).stats.cached_tokens for owner in "aab"] == [0, len(TEXT) - 1, 0]


@pytest.mark.parametrize("backend", [{}, {"rewinds": False}, {"exact_rows": 3}, {"max_rows": 8}])
def test_batched_requests_match_lone_ones_and_fail_alone(backend):
    prompts = [list(TEXT[start : start + 20]) * 2 for start in range(0, 80, 20)]
    rig, running = Rig(repeats, slots=4, **backend), []
    for prompt in prompts:
        running.append(rig.admit(prompt, max_tokens=40))
        rig.step()
    running[1].sampler.choose = lambda *_: 1 / 0
    while rig.step():
        pass
    assert isinstance(running[1].error, ZeroDivisionError)
    for index in (0, 2, 3):
        assert running[index].tokens[40:] == Rig(repeats).run(prompts[index], None, max_tokens=40).tokens
    assert max(len(entries) for entries in rig.backend.passes) >= 3


def test_the_budget_goes_to_the_likeliest_and_shrinks_as_the_batch_fills():
    def drafted_by_the_copier(others):
        rig = Rig(says(TEXT, TEXT), slots=8, slope=0.1)
        copier = rig.admit(TEXT, max_tokens=200)
        rest = [rig.admit([index + 1], max_tokens=400) for index in range(others)]
        while not copier.done:
            rig.step()
        assert all(other.stats.drafted < 10 for other in rest)
        return copier.stats.drafted / copier.stats.passes

    assert drafted_by_the_copier(0) > 1.3 * drafted_by_the_copier(7) > 1


def test_a_request_goes_on_drafting_while_another_is_prefilled():
    rig = Rig(says(TEXT[:100], TEXT[:100] * 3), slots=2, slope=0.1)
    copier = rig.admit(TEXT[:100], max_tokens=300)
    while copier.stats.output_tokens < 20:
        rig.step()
    before, newcomer = copier.stats.accepted, rig.admit(TEXT * 2)
    rig.step()
    assert not newcomer.stats.output_tokens
    assert copier.stats.accepted > before + 3


def test_a_proposer_hears_of_the_prefill_each_result_and_the_release():
    class Listener(Proposer):
        def prefilled(self, slot, tokens, *rest):
            heard.append(("prefilled", list(tokens)))
            super().prefilled(slot, tokens, *rest)

        def verified(self, slot, tokens, *rest):
            heard.append(("verified", tokens))
            super().verified(slot, tokens, *rest)

        def release(self, slot, *, finished):
            heard.append(("released", finished))

    rig, heard = Rig(says([A], [B, C, END])), []
    rig.runtime.decoder.proposer = Listener([], None)
    rig.run([A], Insisting(lambda _: [C, D]))
    assert heard == [("prefilled", [A]), ("verified", [B]), ("verified", [C, END]), ("released", True)]


def test_a_stop_string_may_name_a_control_token():
    result = Rig(says([A], [B, OTHER_END, C])).run([A], stops=StopRules(["<other>"]))
    assert (result.text, result.tokens, result.finish_reason) == ("B", [B, OTHER_END], "stop")


def test_kinds_tell_apart_words_their_continuations_and_punctuation():
    class Samples(ByteTokenizer):
        pieces = (b"", b";\n", b"  ", b"7", b" Oslo", b"Name", b" the", b"ing", b'":', b".", b",", b" (", b"_")

    assert len(set(Samples().kinds)) == len(Samples.pieces)
