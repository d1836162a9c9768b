"""Output under llama.cpp's grammars."""

import itertools
import os
import random
import re
from functools import cache

import numpy as np
import pytest
from scripted import END, Rig, says

from echodraft.chat.grammar.compiler import GrammarCompiler
from echodraft.chat.grammar.vocabulary import Vocabulary
from echodraft.util.errors import EchodraftError

SUMS = """
root ::= sum "."  # a comment, with a "quote and a dot.
sum  ::= term ("+" term)*
term ::= [0-9]+ | "(" sum ")"
"""
MARKUP = 'root ::= node+\nnode ::= text | "<b>" node* "</b>"\ntext ::= [^<]+'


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
        ('root ::= "(" root ")" | word "s"\nword ::= [a-z]+', "((sisters))", "((sister))"),
        ('root ::= "(" root ")" | ("a" | "abc") "bd"', "(abd)", "(abc)"),
        ('root ::= "(" root ")" | [é]+ "è"', "(ééè)", "(éé)"),
        ('root ::= [a-z]+ ("s" root)? "."', "sisters..", "tree.."),
        ('root ::= [^.]+ ("s" root)? "."', "sö €😀 is so..", "so.."),
        ('root ::= root "+" term | term\nterm ::= [^+()]+ | "(" root ")"', "a+(b+é)+c", "a++b"),
        ('root ::= sum | "1"\nsum ::= root "+1"', "1+1+1", "1+"),
        ('root ::= "(" root ")" | [\\u0800-\\U00010000]{2,3}', "(€\U00010000)", "(€\U00010001)"),
        (MARKUP, "a<b>b<b></b><b>c</b>d</b>e", "a<b>b"),
        ('root ::= "<" .* ">"', "<a\nb>", "a"),
        (r'root ::= "\u00e9\x41\[." [\u00e0-\u00e5\x2d/]+ "\U0001F600"', "éA[.à-/😀", "éA[.e😀"),
        ('root ::= start\r\nstart ::= "a"\r\n', "a", "b"),
    ],
)
def test_a_grammar_allows_its_own_texts_and_no_others(grammar, allowed, barred):
    result = under(grammar, allowed)
    assert (result.text, result.finish_reason) == (allowed, "stop")
    assert under(grammar, barred).text != barred


def random_part(choose, depth):
    """Return a piece of GBNF, and a function that gives the places where it can end if it starts at some place."""
    kind = choose.choice(["text", "text", "class", "rule"] + ["series", "series", "choice", "repeat"] * 2 * bool(depth))
    if kind == "text":
        word = "".join(choose.choices("abé", k=choose.randrange(3)))
        return f'"{word}"', lambda text, at, rule: {at + len(word)} if text.startswith(word, at) else set()
    if kind == "class":
        spelled, letters = choose.choice([("[ab]", "ab"), ("[^a]", "béè"), ("[è-é]", "éè"), (".", "abéè")])
        return spelled, lambda text, at, rule: {at + 1} if text[at : at + 1] in set(letters) else set()
    if kind == "rule":  # after a letter, since llama.cpp refuses left recursion
        return '("è" root)', lambda text, at, rule: rule(at + 1) if text.startswith("è", at) else set()
    (one, first), (other, second) = random_part(choose, depth - 1), random_part(choose, depth - 1)
    if kind == "choice":
        return f"({one} | {other})", lambda *where: first(*where) | second(*where)
    if kind == "series":
        return f"({one} {other})", lambda text, at, rule: {
            e for m in first(text, at, rule) for e in second(text, m, rule)
        }
    sign, fewest, most = choose.choice([("*", 0, 5), ("+", 1, 5), ("?", 0, 1), ("{2}", 2, 2), ("{1,2}", 1, 2)])

    def repeated(text, at, rule):
        rounds = [{at}]
        for _ in range(most):
            rounds.append({end for start in rounds[-1] for end in first(text, start, rule)})
        return set().union(*rounds[fewest:])

    return f"({one}){sign}", repeated


def test_random_grammars_allow_exactly_the_texts_that_they_derive():
    grammars, choose = Rig(says(b"a", b"a")).runtime.prompter._grammars, random.Random(0)
    texts = ["".join(letters) for length in range(5) for letters in itertools.product("abéè", repeat=length)]
    for _ in range(40 * int(os.environ.get("FUZZ_SCALE", 1))):
        (one, first), (other, second) = random_part(choose, 3), random_part(choose, 2)
        constraint = grammars.for_gbnf(gbnf := f'root ::= {one} ("è" root)? other\nother ::= {other}')
        for text in texts:

            @cache
            def rule(at, text=text, first=first, second=second):
                starts = first(text, at, rule)
                starts = starts | {end for start in starts if text.startswith("è", start) for end in rule(start + 1)}
                return {end for start in starts for end in second(text, start, rule)}

            tokens = [*text.encode(), END]
            assert (constraint.valid_length(tokens) == len(tokens)) == (len(text) in rule(0)), (gbnf, text)


PROSE = "Some sisters sell sea shells by the sea shore, and these shells (sold as souvenirs) pass as precious stones "


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('root ::= [^.]+ ("s" root)? "."', PROSE * 12 + "..."),
        ('root ::= [^\\n]+ (" and " root)? "\\n"', PROSE * 12 + "\n\n"),
        ('root ::= [^.] root | "."', PROSE * 12 + "."),
        ('root ::= word (" " root)?\nword ::= [^ ]+', PROSE * 30 + "end"),
        ('root ::= (.+ | "(" root ")")+', PROSE * 4),
    ],
    ids=lambda value: value[:30],
)
def test_a_recursive_grammar_with_a_wide_class_holds_a_long_text_in_a_real_vocabulary(tokenizer, grammar, text):
    constraint = GrammarCompiler(Vocabulary(tokenizer, tokenizer.pieces)).for_gbnf(grammar)
    for token in tokenizer.encode(text):
        assert constraint.allowed()[token]
        constraint.accept(token)
    assert constraint.allowed()[min(tokenizer.end_tokens)]


def test_a_recursive_grammar_allows_the_tokens_that_llguidance_allows_without_the_recursion(tokenizer):
    """The two grammars have one language, and each is followed by another engine."""
    grammars, text = GrammarCompiler(Vocabulary(tokenizer, tokenizer.pieces)), "Zoë's 😀 costs 3 €,and 東京 more,."
    recursive = grammars.for_gbnf('root ::= [^.,]+ "," root | "."')
    flat = grammars.for_gbnf('root ::= ([^.,]+ ",")* "."')
    for token in tokenizer.encode(text):
        assert np.array_equal(recursive.allowed(), flat.allowed())
        recursive.accept(token)
        flat.accept(token)
    assert set(np.flatnonzero(recursive.allowed())) == tokenizer.end_tokens


def test_a_real_model_answers_under_a_recursive_grammar_with_a_wide_class(engine):
    grammar = 'root ::= [^.]+ ("s" root)? "."'
    result = engine.generate("What do cats like?", chat=True, grammar=grammar, max_tokens=120)
    assert result.finish_reason == "stop"
    assert re.fullmatch(r"[^.]{10,}\.+", result.text)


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


def test_a_recursive_grammar_that_takes_too_many_steps_fails_before_it_stalls_others(monkeypatch):
    monkeypatch.setattr("echodraft.chat.grammar.gbnf.automaton._STEPS_FOR_A_TOKEN", 2000)
    with pytest.raises(EchodraftError, match="so many ways"):
        Rig(says(b"a", b"b" * 600)).run(b"a", grammar='root ::= ("b" root root "c"? | "b" root "d")?', max_tokens=600)


def test_a_grammar_does_not_replace_a_schema_silently():
    with pytest.raises(EchodraftError, match="JSON schema"):
        under('root ::= "a"', "a", schema={})
