"""Output under llama.cpp's grammars."""

import pytest
from scripted import END, Rig, says

from echodraft.errors import EchodraftError

SUMS = """
root ::= sum "."  # a comment, with a "quote and a dot.
sum  ::= term ("+" term)*
term ::= [0-9]+ | "(" sum ")"
"""


def under(grammar, wish, **options):
    return Rig(says(b"a", [*wish.encode(), END])).run(b"a", grammar=grammar, max_tokens=60, **options)


@pytest.mark.parametrize(
    ("grammar", "allowed", "barred"),
    [
        ('root ::= "a"{3} [b-d]?', "aaac", "aac"),
        ('root ::= word "s"\nword ::= [a-z]+', "sisters", "Sisters"),
        ('root ::= ([a-z]+)? ("1"?)+ "!"', "ab11!", "1a!"),
        (SUMS, "1+(2+(30)).", "1+(2))."),
        ('root ::= "(" root ")" | "x"', "((x))", "((x)"),
        ('root ::= "<" .* ">"', "<a\nb>", "a"),
        (r'root ::= "\u00e9\x41\[." [\u00e0-\u00e5\x2d/]+ "\U0001F600"', "éA[.à-/😀", "éA[.e😀"),
        ('root ::= start\r\nstart ::= "a"\r\n', "a", "b"),
    ],
)
def test_a_grammar_allows_its_own_texts_and_no_others(grammar, allowed, barred):
    result = under(grammar, allowed)
    assert (result.text, result.finish_reason) == (allowed, "stop")
    assert under(grammar, barred).text != barred


def test_drafts_are_accepted_under_a_grammar():
    text = "1+22+(333)+" * 4 + "1."
    drafted, plain = under(SUMS, text), under(SUMS, text, drafter=None)
    assert drafted.text == plain.text == text
    assert drafted.stats.accepted > 10


@pytest.mark.parametrize("grammar", ['root ::= "a"{999999999}', 'root ::= "a" root', 'root ::= (("a"{999}){999}){999}'])
def test_text_that_is_forced_without_end_stops_at_the_limit(grammar):
    assert under(grammar, "b").text == "a" * 60


@pytest.mark.parametrize(
    "grammar",
    [
        "root ::= (a",
        "root ::= other",
        'other ::= "a"',
        "root ::= " + "(" * 9000,
        "root ::= " + "[" * 30_000,
        'root ::= "a"' + "?" * 40_000,
        "root ::= " + ".?" * 3000,
        r'root ::= "\ud800"',
        r'root ::= "\UFFFFFFFF"',
        "root ::= [z-a]",
    ],
    ids=lambda grammar: grammar[:24],
)
def test_a_bad_grammar_is_refused_by_name(grammar):
    with pytest.raises(EchodraftError, match="The grammar"):
        under(grammar, "a")


def test_a_grammar_with_ever_more_parses_fails_before_it_stalls_others():
    with pytest.raises(EchodraftError, match="max is 512"):
        Rig(says(b"a", b"b" * 600)).run(b"a", grammar='root ::= root root | "b" | ""', max_tokens=600)


def test_a_grammar_does_not_replace_a_schema_silently():
    with pytest.raises(EchodraftError, match="JSON schema"):
        under('root ::= "a"', "a", schema={})
