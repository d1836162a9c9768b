"""The fields that describe a family of models: how it marks reasoning, and how it spells a call."""

import re
from dataclasses import dataclass, replace
from typing import Literal

ENVELOPE = '{"name": "NAME", "arguments": ARGUMENTS}'


@dataclass(frozen=True)
class Tags:
    """Arguments that are spelled one after another, as `open` KEY `key_end` VALUE `close`."""

    open: str
    key_end: str
    close: str
    ends: tuple[str, ...]  # of the call
    written: str  # one argument as the model writes it, with KEY, TYPE and VALUE
    key: str = r"(?P<key>.*)"  # what lies between `open` and `key_end`; a group `type` may say whether it is a string
    type_names: tuple[str, str] | None = None  # for a string and for the rest; None for JSON's own names
    on_own_lines: bool = False  # whether a line end on either side of the value is no part of it


@dataclass(frozen=True)
class CallSyntax:
    """One way to spell a call."""

    opener: str
    # "elements" are nested tags, "envelope" is a JSON object that holds the name too, and "python" a call in Python.
    arguments: Tags | Literal["json", "gemma", "elements", "envelope", "python"]
    written: str  # a call as the model writes it, with NAME, ARGUMENTS and INDEX
    head: str = r"(?P<name>.*)"  # what lies between the opener and the arguments
    head_ends: tuple[str, ...] = ("{",)
    closers: tuple[str, ...] = ()  # skipped after the arguments, in this order
    section: tuple[str, str] = ("", "")  # around all the calls of an answer
    list_marks: tuple[str, str] = ("", "")  # around calls that share one opener, which the first mark holds
    between: str = ""  # what separates two calls
    sign: str = ""  # a text by which a template shows this spelling, if the opener does not
    early_signs: tuple[str, ...] = ()  # texts before the opener, after which only a call can follow

    @property
    def names_itself(self) -> bool:
        """Whether the name is part of the JSON or the Python, and has no markup of its own."""
        return self.arguments in ("envelope", "python")

    @property
    def trigger(self) -> str:
        """The text after which a grammar takes a call over.

        It lacks a quote that ends the opener, since MiniMax M3's opener holds that of M2, which has none.
        """
        return self.opener.removesuffix('"')

    @property
    def beginning(self) -> str:
        """The text that shows that the model has begun a call in its own way, which may be without the opener."""
        opening = self.list_marks[0] + self.written.partition("NAME")[0]
        return self.opener if self.opener in opening else opening

    def name_in(self, head: str) -> str | None:
        found = re.fullmatch(self.head, head.strip(), re.DOTALL)
        return found["name"].strip() if found else None

    def unwrapped(self) -> "CallSyntax":
        """Return the spelling without the outer tag, which models leave out if a second tag holds the name."""
        _, wrapped, inner = self.written.partition("NAME")[0].partition("\n")
        if not (wrapped and isinstance(self.arguments, Tags)):
            return self
        return replace(self, opener=inner, head=self.head.removeprefix(inner))


def json_list(opener: str, closer: str = "") -> CallSyntax:
    closers = (closer,) if closer else ()
    return CallSyntax(
        opener, "envelope", ENVELOPE, closers=closers, list_marks=(f"{opener}[", f"]{closer}"), between=", "
    )


@dataclass(frozen=True)
class Format:
    name: str
    signs: tuple[str, ...]  # a chat template is of this family if it matches one of these patterns
    calls: tuple[CallSyntax, ...]  # all are read; a call that is required is spelled as the first
    reasoning: tuple[tuple[str, str], ...] = (("<think>", "</think>"),)
    ignored: tuple[str, ...] = ()  # markers that mean nothing to the reader
    answer_opener: str = ""  # what must come between the reasoning and the text
    answer_tags: tuple[str, str] | None = None  # that the model may put around the text after its reasoning
    calls_in_content: bool = False  # whether some templates expect earlier calls spelled out in a message's text
    bare_calls: bool = False  # whether an answer that begins with a call needs no opener
    channels: bool = False  # whether the output is Harmony's messages, each with a header

    def for_template(self, template: str) -> "Format":
        """Put first the way of calling, and of reasoning, that this model's own template shows."""
        calls = sorted(self.calls, key=lambda syntax: (syntax.sign or syntax.opener) not in template)
        reasoning = sorted(self.reasoning, key=lambda pair: pair[0] not in template)
        return replace(self, calls=tuple(calls), reasoning=tuple(reasoning))

    def opener_ending(self, prompt: str) -> str:
        """Return the marker with which the prompt's end opens the reasoning, or ""."""
        return next((opener for opener, _ in self.reasoning if prompt.rstrip().endswith(opener)), "")

    def closers_of(self, opener: str) -> tuple[str, ...]:
        return tuple(closer for each, closer in self.reasoning if each == opener)

    def by_opener(self) -> dict[str, list[CallSyntax]]:
        return {syntax.opener: [each for each in self.calls if each.opener == syntax.opener] for syntax in self.calls}

    def by_trigger(self) -> dict[str, CallSyntax]:
        """Return the spelling to which a call is held, for each way in which one can begin in free text."""
        return {syntaxes[0].trigger: syntaxes[0] for syntaxes in self.by_opener().values()}

    def section_marks(self) -> list[str]:
        return [mark.strip() for syntax in self.calls for mark in syntax.section if mark]

    def markers(self, *, calls: bool) -> list[str]:
        """List the texts that hold every control token that the parser must see."""
        found = [*(marker for pair in self.reasoning for marker in pair), *self.ignored, self.answer_opener]
        if not calls and not self.channels:
            return found
        for syntax in self.calls:
            found += [syntax.opener, syntax.written, syntax.head.replace("\\", ""), *syntax.closers, *syntax.section]
            if isinstance(syntax.arguments, Tags):
                found.append(syntax.arguments.written)
        return found
